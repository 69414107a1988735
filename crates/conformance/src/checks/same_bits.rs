//! Same request, same bits: scenarios reach the same tokens by different routes, and their logprobs must be equal.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail, ensure};
use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::{Logprobs, Platform};

use crate::driver::scoring::{around_powers_of_two, reporting};
use crate::driver::{Driver, ROWS, RequestId, STEP_TOKENS, Seen};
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
        groups(ledger, &[(owner, 20, 9), (owner, 3, 5)])?;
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
        groups(ledger, &[(first, 263, 19), (first, 255, 3), (first, 131, 9), (second, 128, 5), (second, 2, 2)])?;
        generation(ledger, first, 264)
    })
}

/// A few steps, for tools that slow kernels down: two groups of decoding rows over more than one span.
pub fn brief(platform: &dyn Platform, model: Model) -> Result<String> {
    Ledger::check(platform, model, |ledger| {
        let owner = ledger.driver.add_owner(&texts(&[2100])[0]);
        ledger.baseline("alone", |driver| (0..2).try_for_each(|_| driver.step(vec![owner.work(1040, 1)])))?;
        groups(ledger, &[(owner, 130, 3), (owner, 5, 2)])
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
        let len = |index: usize, id| if index % 19 == 1 { driver.unscored(id).min(70) / 2 } else { 1 };
        driver.step((0..count).map(|index| rows[index].work(len(index, rows[index]).max(1), 1)).collect())?;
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
fn soil(driver: &mut Driver, pages: usize) -> Result<()> {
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
        let work = rows.iter().map(|id| (id, driver.random.within(1..longest + 1))).map(|(id, len)| id.work(len, len));
        let work = work.collect();
        driver.step(work)?;
    }
    for id in rows {
        driver.release(id);
    }
    Ok(())
}

/// Each group is an owner, how many of its pages are shared, and how many rows share them. A group's first row goes
/// on with the owner's text, and each other one with a text of its own.
fn groups(ledger: &mut Ledger, groups: &[(RequestId, usize, usize)]) -> Result<()> {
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
        members.iter().try_for_each(|member| {
            let id = join(driver, member);
            driver.score(id).map(|()| driver.release(id))
        })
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
        driver.score(id).map(|()| driver.release(id))
    })?;
    ledger.compare("generated again", |driver| generate(driver, second, TOKENS / 2))?;
    ledger.compare("after preemption", |driver| generate(driver, second, TOKENS / 2))
}

/// Remembers the first logprobs of each token in its context, and holds all later ones to them.
struct Ledger {
    driver: Driver,
    first: HashMap<u64, (&'static str, Seen)>,
    compared: usize,
    /// A failed scenario does not stop the rest: which ones fail says where the fault is.
    failures: Vec<String>,
    passed: Vec<&'static str>,
}

impl Ledger {
    fn check(platform: &dyn Platform, model: Model, scenarios: impl FnOnce(&mut Self) -> Result<()>) -> Result<String> {
        let run = || {
            let driver = Driver::for_model(platform, &model, &model.program())?;
            let mut ledger = Self { driver, first: HashMap::new(), compared: 0, failures: vec![], passed: vec![] };
            if let Err(error) = scenarios(&mut ledger) {
                ledger.failures.push(format!("{error:#}"));
            }
            ensure!(ledger.failures.is_empty(), "{}\npassed: {:?}", ledger.failures.join("\n"), ledger.passed);
            Ok(format!("{} picks bit-equal", ledger.compared))
        };
        run().with_context(|| format!("{model:?}"))
    }

    /// Runs a scenario that may reach new tokens.
    fn baseline(&mut self, name: &'static str, scenario: impl FnOnce(&mut Driver) -> Result<()>) -> Result<()> {
        self.run(name, true, scenario)
    }

    /// Runs a scenario whose every pick has been seen before.
    fn compare(&mut self, name: &'static str, scenario: impl FnOnce(&mut Driver) -> Result<()>) -> Result<()> {
        self.run(name, false, scenario)
    }

    fn run(&mut self, name: &'static str, new: bool, scenario: impl FnOnce(&mut Driver) -> Result<()>) -> Result<()> {
        let picks = scenario(&mut self.driver).and_then(|()| self.driver.finish_keyed()).context(name)?;
        let mut faults = Vec::new();
        let mut sizes = Vec::new();
        for (key, seen) in &picks {
            let (distance, text) = match self.difference(name, new, *key, seen) {
                Ok(None) => continue,
                Ok(Some(difference)) => difference,
                Err(error) => (f32::INFINITY, error.to_string()),
            };
            faults.push((distance, text));
            sizes.push(seen.layout.tokens());
        }
        sizes.dedup();
        match faults.iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
            None => self.passed.push(name),
            Some((distance, worst)) => self.failures.push(format!(
                "{name}: {} of {} picks differ, by up to {distance:e}, in steps of {sizes:?} tokens\n  \
                 first: {}\n  worst: {worst}",
                faults.len(),
                picks.len(),
                faults[0].1
            )),
        }
        Ok(())
    }

    /// How far a pick is from the first of its kind, with a description, unless they are equal.
    fn difference(&mut self, name: &'static str, new: bool, key: u64, seen: &Seen) -> Result<Option<(f32, String)>> {
        let pick = &seen.pick;
        if self.driver.request(seen.request).tokens[0] == POISON {
            let reported = pick.corrupted && pick.logprobs.is_none() && !(seen.drawn && pick.token != 0);
            ensure!(reported, "NaN logits must give a corrupted pick, but got {pick:?}: {seen}");
            return Ok(None);
        }
        let got = seen.logprobs()?;
        let (first_name, first) = match self.first.entry(key) {
            Entry::Occupied(entry) => &*entry.into_mut(),
            Entry::Vacant(_) if !new => bail!("the same seed gave other tokens, here {pick:?}: {seen}"),
            Entry::Vacant(entry) => {
                entry.insert((name, seen.clone()));
                return Ok(None);
            }
        };
        self.compared += 1;
        let expected = first.logprobs()?;
        let values = |all: &Logprobs| all.top.iter().map(|entry| entry.1).chain([all.logprob]).collect::<Vec<_>>();
        Ok((got != expected).then(|| {
            let distance = values(got).iter().zip(values(expected)).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            (distance, format!("{seen}\n      {got:?}\n    against \"{first_name}\": {first}\n      {expected:?}"))
        }))
    }
}
