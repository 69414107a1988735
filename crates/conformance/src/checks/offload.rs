//! Weights that stay in host memory change no bit.

use anyhow::{Result, ensure};
use tokmill_program::Op;
use tokmill_runtime::{Options, Parts, Platform};

use super::trainers::scores;
use crate::driver::Driver;
use crate::programs::model::Model;

/// With a part of the weights there, and with all of them. They also last through a sleep, and can be replaced.
pub fn same_bits(platform: &dyn Platform, model: Model) -> Result<String> {
    let programs = [model, Model { seed: model.seed + 1, ..model }].map(|model| model.program());
    let bytes: usize = programs[0].ops().iter().flat_map(Op::weights).map(|weight| weight.bytes().len()).sum();
    let start = |program, offloaded: usize| {
        Driver::new(
            platform,
            program,
            &Options { offloaded_bytes: offloaded as u64, updatable: true, ..model.options() },
        )
    };
    let expected = [scores(&mut start(&programs[0], 0)?)?, scores(&mut start(&programs[1], 0)?)?];
    for offloaded in [bytes / 3, 2 * bytes] {
        let mut driver = start(&programs[0], offloaded)?;
        driver.runner.sleep(true)?;
        driver.runner.wake(Parts { weights: true, kv: true })?;
        ensure!(scores(&mut driver)? == expected[0], "scores differ with {offloaded} bytes offloaded");
        driver.runner.load_weights(&programs[1])?;
        ensure!(scores(&mut driver)? == expected[1], "new weights' scores differ with {offloaded} bytes offloaded");
    }
    Ok(format!("{} picks bit-equal", 4 * expected[0].len()))
}
