//! Holds every pick of a token to the bits of its first.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail, ensure};
use tokmill_runtime::{Logprobs, Platform};

use crate::driver::{Driver, Seen};
use crate::programs::model::{Model, POISON};

/// Remembers the first logprobs of each token in its context, and holds all later ones to them.
pub struct Ledger {
    pub driver: Driver,
    first: HashMap<u64, (&'static str, Seen)>,
    compared: usize,
    /// A failed scenario does not stop the rest: which ones fail says where the fault is.
    failures: Vec<String>,
    passed: Vec<&'static str>,
}

impl Ledger {
    pub fn check(
        platform: &dyn Platform,
        model: Model,
        scenarios: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<String> {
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
    pub fn baseline(&mut self, name: &'static str, scenario: impl FnOnce(&mut Driver) -> Result<()>) -> Result<()> {
        self.run(name, true, scenario)
    }

    /// Runs a scenario whose every pick has been seen before.
    pub fn compare(&mut self, name: &'static str, scenario: impl FnOnce(&mut Driver) -> Result<()>) -> Result<()> {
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
