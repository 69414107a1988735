//! Weights that are packed without loss change no bit.

use anyhow::{Result, ensure};
use tokmill_runtime::{Options, Parts, Platform};

use super::trainers::scores;
use crate::driver::Driver;
use crate::programs::model::Model;

/// They also last through a sleep, and can be replaced.
pub fn same_bits(platform: &dyn Platform, model: Model) -> Result<String> {
    let programs = [model, Model { seed: model.seed + 1, ..model }].map(|model| model.program());
    let start = |program, lossless_weights| {
        Driver::new(platform, program, &Options { lossless_weights, updatable: true, ..model.options() })
    };
    let expected = [scores(&mut start(&programs[0], false)?)?, scores(&mut start(&programs[1], false)?)?];
    let mut driver = start(&programs[0], true)?;
    driver.runner.sleep(true)?;
    driver.runner.wake(Parts { weights: true, kv: true })?;
    ensure!(scores(&mut driver)? == expected[0], "scores differ with packed weights");
    driver.runner.load_weights(&programs[1])?;
    ensure!(scores(&mut driver)? == expected[1], "new weights' scores differ when they are packed");
    Ok(format!("{} picks bit-equal", 2 * expected[0].len()))
}
