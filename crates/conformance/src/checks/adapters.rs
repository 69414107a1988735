//! Rows with adapters: each is as accurate as a merged model, and none depends on its slot or on the rows beside it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Adapter, Program};
use tokmill_runtime::{AdapterLimits, AdapterSlot, Interpreter, Options, Platform};

use super::accuracy::{Difference, judge, tolerance};
use crate::driver::{Driver, RequestId, Seen};
use crate::programs::adapters::{merged, random_adapter};
use crate::programs::model::Model;
use crate::programs::texts::{Text, texts};

const LIMITS: AdapterLimits = AdapterLimits { slots: 3, rank: 20 };
const TEXT_TOKENS: usize = 70;

/// One that updates every matrix, and one with gaps and with ranks up to the limit.
fn adapters(model: &Model, program: &Program) -> [Arc<Adapter>; 2] {
    [(&[3][..], 1), (&[LIMITS.rank, 0, 1, 16, 0], 2)]
        .map(|(ranks, seed)| random_adapter(model, program, ranks, seed).into())
}

fn start(platform: &dyn Platform, model: &Model, program: &Program) -> Result<Driver> {
    Driver::new(platform, program, &Options { adapters: Some(LIMITS), ..model.options() })
}

fn add(driver: &mut Driver, text: &Text, slot: Option<u32>) -> RequestId {
    let id = driver.add_text(text);
    driver.adapt(id, slot.map(AdapterSlot));
    id
}

/// Scores a text for each of these slots, all in the same steps, with spans of these lengths in turn. The last step is
/// still in flight on return.
fn score(driver: &mut Driver, text: &Text, slots: &[Option<u32>], lengths: &[usize]) -> Result<Vec<RequestId>> {
    let ids: Vec<_> = slots.iter().map(|&slot| add(driver, text, slot)).collect();
    let mut lengths = lengths.iter().cycle();
    loop {
        let spans = ids.iter().zip(&mut lengths).map(|(&id, &len)| (id, len.min(driver.unscored(id))));
        let work: Vec<_> = spans.filter(|&(_, len)| len > 0).map(|(id, len)| id.work(len, len)).collect();
        if work.is_empty() {
            ids.iter().for_each(|&id| driver.release(id));
            return Ok(ids);
        }
        driver.step(work)?;
    }
}

fn by_request(driver: &mut Driver) -> Result<HashMap<RequestId, Vec<Seen>>> {
    let mut picks = HashMap::<_, Vec<_>>::new();
    driver.finish()?.into_iter().for_each(|seen| picks.entry(seen.request).or_default().push(seen));
    Ok(picks)
}

fn alone(driver: &mut Driver, text: &Text, slot: Option<u32>) -> Result<Vec<Seen>> {
    score(driver, text, &[slot], &[TEXT_TOKENS])?;
    driver.finish()
}

pub fn accuracy(platform: &dyn Platform, model: Model) -> Result<String> {
    let (program, text) = (model.program(), &texts(&[TEXT_TOKENS])[0]);
    let adapters = adapters(&model, &program);
    let mut driver = start(platform, &model, &program)?;
    for (slot, adapter) in (0..).zip(&adapters) {
        driver.load_adapter(AdapterSlot(slot), adapter)?;
    }
    let ids = score(&mut driver, text, &[Some(0), Some(1), None], &[1, 33, 5, 1])?;
    let picks = by_request(&mut driver)?;
    let mut measured = Vec::new();
    for (id, adapter) in ids.iter().zip(&adapters) {
        let expected = alone(&mut Driver::for_model(&Interpreter, &model, &merged(&program, adapter))?, text, None)?;
        let compare = |id: &RequestId| {
            let pairs = picks[id].iter().zip(&expected);
            let differences = pairs.map(|(seen, expected)| Difference::new(seen, expected.logprobs()?));
            judge(&differences.collect::<Result<Vec<_>>>()?, tolerance(&model))
        };
        measured.push(compare(id).with_context(|| format!("{adapter:?} on {model:?}"))?);
        // FP8's tolerance is too wide for this.
        ensure!(model.has_fp8_weights() || compare(&ids[2]).is_err(), "{adapter:?} changes too little to be seen");
    }
    Ok(measured.join("; "))
}

pub fn same_bits(platform: &dyn Platform, model: Model) -> Result<String> {
    let (program, text) = (model.program(), &texts(&[TEXT_TOKENS])[0]);
    let adapters = adapters(&model, &program);
    let mut driver = start(platform, &model, &program)?;
    // By adapter, and last without one, from a runner that has no slots.
    let mut expected = Vec::new();
    for adapter in &adapters {
        driver.load_adapter(AdapterSlot(0), adapter)?;
        expected.push(alone(&mut driver, text, Some(0))?);
    }
    expected.push(alone(&mut Driver::for_model(platform, &model, &program)?, text, None)?);

    // Each round's loads follow a step in flight that reads the slots' earlier adapters.
    let mut requests = Vec::new();
    for (held, rows, lengths) in [
        ([0, 1, 0], 4, &[1, 17, 2][..]),
        ([1, 0, 1], 9, &[30, 1]),
        ([0, 0, 1], 5, &[1, 1, 60]),
        ([1, 1, 0], 5, &[TEXT_TOKENS, 3, TEXT_TOKENS, TEXT_TOKENS, TEXT_TOKENS]),
    ] {
        for (slot, index) in (0..).zip(held) {
            driver.load_adapter(AdapterSlot(slot), &adapters[index])?;
        }
        let slots: Vec<_> = [Some(2), None, Some(0), Some(1)].into_iter().cycle().take(rows).collect();
        let ids = score(&mut driver, text, &slots, lengths)?;
        requests.extend(ids.into_iter().zip(slots).map(|(id, slot)| (id, slot.map_or(2, |slot| held[slot as usize]))));
    }
    let picks = by_request(&mut driver)?;
    for (id, index) in &requests {
        ensure!(picks[id].len() == expected[*index].len(), "picks are missing");
        for (seen, first) in picks[id].iter().zip(&expected[*index]) {
            ensure!(seen.pick == first.pick, "{:?} was {:?} alone: {seen}, on {model:?}", seen.pick, first.pick);
        }
    }
    ensure!(expected[0][5].pick != expected[1][5].pick, "two adapters give the same scores");
    Ok(format!("{} picks bit-equal", requests.len() * expected[0].len()))
}
