//! What a trainer relies on: sleep and new weights leave no trace, and pages remember their tokens' experts.

use anyhow::{Result, ensure};
use tokmill_runtime::{Interpreter, Options, Parts, Pick, Platform, Sampling};

use crate::driver::Driver;
use crate::driver::scoring::reporting;
use crate::programs::model::Model;
use crate::programs::texts::texts;

pub fn scores(driver: &mut Driver) -> Result<Vec<Pick>> {
    driver.score_each(&texts(&[70, 3]))?;
    Ok(driver.finish()?.into_iter().map(|seen| seen.pick).collect())
}

pub fn sleep_and_update(platform: &dyn Platform, model: Model) -> Result<String> {
    let programs = [model, Model { seed: model.seed + 1, ..model }].map(|model| model.program());
    let options = Options { updatable: true, ..model.options() };
    let new = scores(&mut Driver::new(platform, &programs[1], &options)?)?;
    let mut driver = Driver::new(platform, &programs[0], &options)?;
    let expected = [scores(&mut driver)?, new];
    ensure!(expected[0] != expected[1], "the two sets of weights give the same scores");

    let mut serving = 0;
    // Each round may sleep, with or without parking, and may then load the other weights.
    for (park, swap) in
        [(Some(true), false), (None, true), (Some(true), false), (Some(false), true), (Some(true), true)]
    {
        if let Some(park) = park {
            // A second sleep must do no harm.
            driver.runner.sleep(park)?;
            driver.runner.sleep(park)?;
            driver.runner.wake(Parts { weights: true, kv: false })?;
        }
        if swap {
            serving = 1 - serving;
            driver.runner.check_weights(&programs[serving])?;
            driver.runner.load_weights(&programs[serving])?;
        }
        driver.runner.wake(Parts { weights: true, kv: true })?;
        ensure!(
            scores(&mut driver)? == expected[serving],
            "scores differ after a sleep of {park:?} and a swap of {swap}"
        );
    }
    Ok(format!("{} picks bit-equal", 5 * expected[0].len()))
}

/// The models have no near-ties between chosen experts and the rest, but may among the chosen, so ranks are sorted.
pub fn experts(platform: &dyn Platform, model: Model) -> Result<String> {
    let text = &texts(&[100])[0];
    let top_k = model.mixture.map_or(1, |mixture| mixture.top_k);
    let reported = |platform: &dyn Platform| {
        let options = Options { records_experts: true, ..model.options() };
        let mut driver = Driver::new(platform, &model.program(), &options)?;
        let writer = driver.add_text(text);
        let reader = driver.add_replay(text, 90, Sampling { experts: true, ..reporting(0) });
        driver.share(reader, writer, 4);
        driver.step(vec![writer.work(70, 3), reader.work(30, 10)])?;
        for _ in 0..5 {
            driver.step(vec![writer.work(1, 1), reader.work(1, 1)])?;
        }
        let mut experts: Vec<_> = driver.finish()?.into_iter().map(|seen| seen.pick.experts).collect();
        for chosen in experts.iter_mut().flat_map(|experts| experts.chunks_mut(top_k)) {
            chosen.sort_unstable();
        }
        anyhow::Ok(experts)
    };
    let got = reported(platform)?;
    let expected = reported(&Interpreter)?;
    ensure!(got.concat().len() == 99 * model.layers * top_k, "{} experts were reported", got.concat().len());
    ensure!(got == expected, "the experts are {got:?}, and the interpreter's {expected:?}");
    Ok("99 tokens' experts are the interpreter's".into())
}
