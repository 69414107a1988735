//! A recurrent row that starts from a snapshot has the bits of one that started from the first token.

use anyhow::Result;
use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::Platform;

use crate::checks::same_bits::soil;
use crate::driver::ledger::Ledger;
use crate::driver::{Driver, RequestId, Work};
use crate::programs::model::Model;
use crate::programs::texts::texts;

pub fn same_bits(platform: &dyn Platform, model: Model) -> Result<String> {
    let texts = texts(&[130]);
    let text = &texts[0];
    Ledger::check(platform, model, |ledger| {
        ledger.baseline("alone", |driver| driver.score_each(&texts))?;
        ledger.compare("from the snapshots of one span", |driver| from_one_span(driver, text))?;
        ledger.compare("after its snapshot was overwritten", |driver| overwritten(driver, text))?;
        ledger.compare("from the working pages of a row that ended", |driver| adopted(driver, text))?;
        ledger.compare("restored in place", |driver| in_place(driver, text))
    })
}

fn reader(driver: &mut Driver, text: &[TokenId], owner: RequestId, position: usize) -> RequestId {
    let id = driver.add_text(text);
    driver.share(id, owner, position / PAGE_TOKENS);
    id
}

fn finish(driver: &mut Driver, ids: &[RequestId]) -> Result<()> {
    for &id in ids {
        driver.score(id)?;
        driver.release(id);
    }
    Ok(())
}

/// The first snapshot is one token into the span, and the last at its end. Some readers' first spans are shorter than
/// a convolution, some read the same snapshot at once, and one takes a snapshot in its first span.
fn from_one_span(driver: &mut Driver, text: &[TokenId]) -> Result<()> {
    soil(driver, 10)?;
    let owner = driver.add_text(text);
    driver.step(vec![owner.work(15, 15)])?;
    driver.step(vec![Work { snapshots: vec![16, 32, 64, 80], ..owner.work(65, 65) }])?;
    let mut work = vec![owner.work(3, 3)];
    for (position, len) in [(16, 1), (32, 2), (64, 16), (80, 1), (80, 40), (32, 35)] {
        work.push(reader(driver, text, owner, position).work(len, len));
    }
    work[6].snapshots = vec![48];
    let mut ids: Vec<RequestId> = work.iter().map(|work| work.request).collect();
    driver.step(work)?;
    driver.step(ids.iter().map(|id| id.work(1, 1)).collect())?;
    // To read a snapshot does not change it.
    let late = [reader(driver, text, owner, 80), reader(driver, text, ids[6], 48)];
    ids.splice(..0, late);
    finish(driver, &ids)
}

/// Only a row's first span reads the snapshot, even if that span reaches no further multiple of 16.
fn overwritten(driver: &mut Driver, text: &[TokenId]) -> Result<()> {
    let owner = driver.add_text(text);
    driver.step(vec![Work { snapshots: vec![32], ..owner.work(40, 1) }])?;
    let id = reader(driver, text, owner, 32);
    driver.step(vec![id.work(2, 2)])?;
    driver.drop_snapshots(owner);
    soil(driver, 2)?;
    driver.step(vec![id.work(1, 1)])?;
    finish(driver, &[id, owner])
}

/// Rows end past a multiple of 16, on one, and after single tokens that cross one.
fn adopted(driver: &mut Driver, text: &[TokenId]) -> Result<()> {
    for lengths in [&[43][..], &[20, 28], &[30, 1, 1, 1], &[63, 1]] {
        let owner = driver.add_text(text);
        for &len in lengths {
            driver.step(vec![owner.work(len, len)])?;
        }
        let position = driver.adopt_state(owner);
        soil(driver, 2)?;
        let id = reader(driver, text, owner, position);
        finish(driver, &[id])?;
        driver.release(owner);
    }
    Ok(())
}

fn in_place(driver: &mut Driver, text: &[TokenId]) -> Result<()> {
    let id = driver.add_text(text);
    for len in [21, 1, 3, 16, 39, 2] {
        driver.step(vec![id.work(len, len)])?;
        driver.suspend(id);
        // Another request takes the row.
        soil(driver, 2)?;
    }
    finish(driver, &[id])
}
