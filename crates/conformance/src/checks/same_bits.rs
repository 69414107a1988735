//! Same request, same bits: scenarios reach the same tokens by different routes, and their logprobs must be equal.

use anyhow::Result;
use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::Platform;

use crate::driver::ledger::Ledger;
use crate::driver::scoring::{around_powers_of_two, reporting};
use crate::driver::{Driver, ROWS, RequestId, STEP_TOKENS};
use crate::programs::model::{Model, POISON};
use crate::programs::texts::{Text, texts};

/// Texts of up to a few hundred tokens, in steps of every awkward size up to a power of two and in crowds.
pub fn short(platform: &dyn Platform, model: Model, up_to: usize) -> Result<String> {
    let texts = texts(&[340, 41, 67, 50, 58, 45, 83]);
    let sizes = [around_powers_of_two(up_to), vec![STEP_TOKENS]].concat();
    Ledger::check(platform, model, |ledger| {
        ledger.baseline("alone", |driver| driver.score_each(&texts))?;
        ledger.compare("token by token", |driver| driver.sweep(&texts[1..], &[1; 40]))?;
        ledger.compare("chunked differently", |driver| driver.sweep(&texts, &sizes))?;
        ledger.compare("in a crowd", |driver| crowd(driver, &texts))?;
        ledger.compare("over pages filled in the same step", |driver| burst(driver, &texts[0]))?;
        ledger.compare("on and beside pages of NaN", |driver| beside_poison(driver, &texts[1..]))?;
        if ledger.driver.has_window_groups() {
            ledger.compare("with NaN behind the window", |driver| poison_behind_the_window(driver, &texts[0]))?;
        }
        let owner = ledger.driver.add_owner(&texts[0]);
        ledger.compare("on reused pages", |driver| driver.score(owner))?;
        shared_prefixes(ledger, &[(owner, 20, 9), (owner, 3, 5)])?;
        generation(ledger, owner, 2)
    })
}

/// Texts past two attention spans, and groups of rows that share more than one span or two.
pub fn long(platform: &dyn Platform, model: Model) -> Result<String> {
    let texts = texts(&[4300, 2100]);
    let sizes = [1100, 7, 513, 425, 1, 1, 1, 1, 1, 999, 1000, 45, 1, 1, 1, 140, 1, 2, 1];
    Ledger::check(platform, model, |ledger| {
        let [first, second] = [0, 1].map(|text| ledger.driver.add_owner(&texts[text]));
        ledger.baseline("alone", |driver| driver.score(first).and_then(|()| driver.score(second)))?;
        ledger.compare("chunked differently", |driver| driver.sweep(&texts, &sizes))?;
        shared_prefixes(
            ledger,
            &[(first, 263, 19), (first, 255, 3), (first, 131, 9), (second, 128, 5), (second, 2, 2)],
        )?;
        generation(ledger, first, 264)
    })
}

/// A few steps, for tools that slow kernels down: two groups of decoding rows over more than one span.
pub fn brief(platform: &dyn Platform, model: Model) -> Result<String> {
    Ledger::check(platform, model, |ledger| {
        let owner = ledger.driver.add_owner(&texts(&[2100])[0]);
        ledger.baseline("alone", |driver| (0..2).try_for_each(|_| driver.step(vec![owner.work(1040, 1)])))?;
        shared_prefixes(ledger, &[(owner, 130, 3), (owner, 5, 2)])
    })
}

/// Decodes with every awkward number of rows, at different positions, and then with prefills among them.
fn crowd(driver: &mut Driver, texts: &[Text]) -> Result<()> {
    let mut rows: Vec<_> = texts.iter().cycle().take(ROWS).map(|text| driver.add_text(text)).collect();
    let head_starts = rows.iter().step_by(10).map(|id| id.work(driver.random.within(2..18), 0)).collect();
    driver.step(head_starts)?;
    for count in [vec![ROWS], around_powers_of_two(256)].concat() {
        rows = driver.random.shuffled(rows);
        driver.step(rows[..count].iter().map(|id| id.work(1, 1)).collect())?;
    }
    for count in [3, 20, 150] {
        rows = driver.random.shuffled(rows);
        let mut work = Vec::new();
        for (index, &id) in rows[..count].iter().enumerate() {
            let prefills = index % 19 == 1;
            let len = if prefills { (driver.unscored(id).min(70) / 2).max(1) } else { 1 };
            work.push(id.work(len, 1));
        }
        driver.step(work)?;
    }
    for id in rows {
        driver.release(id);
    }
    Ok(())
}

/// Rows read pages that another span of the same step fills, from before and after it in the step.
fn burst(driver: &mut Driver, text: &[TokenId]) -> Result<()> {
    soil(driver, 30)?;
    let [before, writer, after, decoder, twin] = [(); 5].map(|()| driver.add_text(text));
    for (id, n) in [(before, 12), (after, 5), (decoder, 12), (twin, 12)] {
        driver.share(id, writer, n);
    }
    driver.step(vec![
        before.work(21, 21),
        decoder.work(1, 1),
        writer.work(200, 9),
        after.work(40, 40),
        twin.work(1, 1),
    ])?;
    let all = [before, writer, after, decoder, twin];
    driver.step(all.map(|id| id.work(1, 1)).into())?;
    for id in all {
        driver.release(id);
    }
    Ok(())
}

/// Leaves the pages that are handed out next full of NaN.
pub fn soil(driver: &mut Driver, pages: usize) -> Result<()> {
    let id = driver.add_text(&vec![POISON; pages * PAGE_TOKENS]);
    driver.step(vec![id.work(pages * PAGE_TOKENS, 1)])?;
    driver.release(id);
    Ok(())
}

/// As soon as a request gives pages back, another fills them with NaN.
fn poison_behind_the_window(driver: &mut Driver, text: &[TokenId]) -> Result<()> {
    let id = driver.add_text(text);
    for len in [51, 1, 1, 15, 1, 70, 1, 7, 1, 1, 33, 1, 2, 1] {
        driver.step(vec![id.work(len, len)])?;
        soil(driver, 2 + len / PAGE_TOKENS)?;
    }
    driver.release(id);
    Ok(())
}

/// Sound requests take pages full of NaN, and share their steps with requests whose activations are NaN.
fn beside_poison(driver: &mut Driver, texts: &[Text]) -> Result<()> {
    soil(driver, 40)?;
    let mut rows = Vec::new();
    for text in texts {
        rows.extend([driver.add_text(text), driver.add_text(&[&[POISON], &text[1..]].concat())]);
    }
    for longest in [4, 1, 19, 1, 1, 9, 1] {
        let mut work = Vec::new();
        for id in &rows {
            let len = driver.random.within(1..longest + 1);
            work.push(id.work(len, len));
        }
        driver.step(work)?;
    }
    for id in rows {
        driver.release(id);
    }
    Ok(())
}

/// Each group is an owner, how many of its pages are shared, and how many rows share them. A group's first row goes
/// on with the owner's text, and each other one with a text of its own.
fn shared_prefixes(ledger: &mut Ledger, groups: &[(RequestId, usize, usize)]) -> Result<()> {
    const DECODES: usize = 4;
    let mut members = Vec::new();
    for &(owner, pages, count) in groups {
        for member in 0..count {
            let shared = pages * PAGE_TOKENS;
            let own = DECODES + ledger.driver.random.within(2..16);
            let mut text = ledger.driver.request(owner).tokens[..shared + own].to_vec();
            if member > 0 {
                text[shared..].copy_from_slice(&ledger.driver.random.tokens(own, POISON));
            }
            members.push((owner, pages, text));
        }
    }
    let join = |driver: &mut Driver, (owner, pages, text): &(RequestId, usize, Text)| {
        let id = driver.add_text(text);
        driver.share(id, *owner, *pages);
        id
    };
    ledger.baseline("alone over cached pages", |driver| {
        for member in &members {
            let id = join(driver, member);
            driver.score(id)?;
            driver.release(id);
        }
        Ok(())
    })?;
    ledger.compare("in groups that share pages", |driver| {
        soil(driver, members.len())?;
        let mut rows: Vec<_> = members.iter().map(|member| join(driver, member)).collect();
        driver.step(rows.iter().map(|&id| id.work(driver.unscored(id) - DECODES, 1)).collect())?;
        // The groups are in order at first, then mixed up, and at last they lose rows.
        for decode in 0..DECODES {
            let count = if decode + 1 < DECODES { rows.len() } else { rows.len() / 2 };
            driver.step(rows[..count].iter().map(|id| id.work(1, 1)).collect())?;
            rows = driver.random.shuffled(rows);
        }
        for id in rows {
            driver.release(id);
        }
        Ok(())
    })
}

/// Generates after the first `pages` of a text, scores the result as a prompt, and generates it again, preempted.
fn generation(ledger: &mut Ledger, owner: RequestId, pages: usize) -> Result<()> {
    const TOKENS: usize = 20;
    let generate = |driver: &mut Driver, id: RequestId, count: usize| {
        for _ in 0..count {
            while driver.remaining(id) > STEP_TOKENS {
                driver.step(vec![id.work(STEP_TOKENS, 0)])?;
            }
            driver.step(vec![id.work(driver.remaining(id), 1)])?;
        }
        driver.release(id);
        Ok(())
    };
    let prompt = ledger.driver.request(owner).tokens[..pages * PAGE_TOKENS + 5].to_vec();
    let [first, second] = [(); 2].map(|()| ledger.driver.add(&prompt, reporting(7)));
    for id in [first, second] {
        ledger.driver.share(id, owner, pages);
    }
    ledger.baseline("generated", |driver| generate(driver, first, TOKENS))?;
    let generated = ledger.driver.request(first).tokens.clone();
    ledger.compare("prefilled after it was generated", |driver| {
        let id = driver.add_text(&generated);
        driver.share(id, owner, pages);
        driver.score(id)?;
        driver.release(id);
        Ok(())
    })?;
    ledger.compare("generated again", |driver| generate(driver, second, TOKENS / 2))?;
    ledger.compare("after preemption", |driver| generate(driver, second, TOKENS / 2))
}
