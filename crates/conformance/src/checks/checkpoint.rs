//! A checkpoint's files may be overwritten while it is served, so nothing may refer to them once they are loaded.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_program::{Op, Program, Storage, Weight};
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::{Feature, Fusion, Options, Platform, Precision};

use crate::driver::{Driver, options};
use crate::programs::edit::with_weights;
use crate::programs::encoders::EncoderCase;
use crate::programs::layers::Layers;
use crate::programs::model::{Model, VOCAB};
use crate::programs::texts::texts;

/// Counts the weights that are still in use.
#[derive(Default)]
struct Checkpoint(Arc<()>);

struct File {
    bytes: Vec<u8>,
    _checkpoint: Arc<()>,
}

impl AsRef<[u8]> for File {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Storage for File {}

impl Checkpoint {
    /// The same program, with its weights in this checkpoint.
    fn holding(&self, program: &Program) -> Program {
        with_weights(program, |weight| {
            let file = File { bytes: weight.bytes().to_vec(), _checkpoint: self.0.clone() };
            Weight::new(&weight.name, [weight.rows, weight.cols], weight.format.clone(), Arc::new(file), 0)
        })
    }

    fn expect_unused(&self, call: &str) -> Result<String> {
        let kept = Arc::strong_count(&self.0) - 1;
        ensure!(kept == 0, "{kept} of the checkpoint's weights are still referred to after {call}");
        Ok(format!("no weight is referred to after {call}"))
    }

    /// The runner must be alive when the weights are counted, and must still work.
    fn expect_unused_by(&self, mut driver: Driver, call: &str) -> Result<String> {
        let measured = self.expect_unused(call)?;
        driver.score_each(&texts(&[3]))?;
        for seen in driver.finish()? {
            seen.logprobs()?;
        }
        Ok(measured)
    }
}

pub fn after_compile(platform: &dyn Platform, models: &[Model]) -> Result<String> {
    let mut measured = String::new();
    for model in models {
        let checkpoint = Checkpoint::default();
        let driver = Driver::new(platform, &checkpoint.holding(&model.program()), &model.options())?;
        measured = checkpoint.expect_unused_by(driver, "compile")?;
    }
    Ok(measured)
}

pub fn with_positions(platform: &dyn Platform) -> Result<String> {
    let options = options(VOCAB, Precision::Auto, Precision::Auto);
    let mut layers = Layers::new();
    let table = layers.weight([VOCAB, 64], 0.0, 1.0);
    let x = layers.push(Op::Embed { table });
    let x = layers.positions(x, options.context);
    let x = layers.push(Op::Select { x });
    let x = layers.layer_norm(x);
    layers.linear(x, VOCAB);

    let checkpoint = Checkpoint::default();
    let driver = Driver::new(platform, &checkpoint.holding(&layers.program), &options)?;
    checkpoint.expect_unused_by(driver, "compile")
}

pub fn of_a_draft_model(platform: &dyn Platform, model: Model, draft: Model) -> Result<String> {
    let checkpoint = Checkpoint::default();
    let options = Options { drafter: Some(Drafter::Model(checkpoint.holding(&draft.program()))), ..model.options() };
    let driver = Driver::new(platform, &model.program(), &options)?;
    drop(options);
    checkpoint.expect_unused_by(driver, "compile")
}

pub fn after_new_weights(platform: &dyn Platform, model: Model) -> Result<String> {
    let checkpoint = Checkpoint::default();
    let options = Options { updatable: true, ..model.options() };
    let mut driver = Driver::new(platform, &checkpoint.holding(&model.program()), &options)?;
    checkpoint.expect_unused("compile")?;

    let update = checkpoint.holding(&Model { seed: model.seed + 1, ..model }.program());
    driver.runner.check_weights(&update)?;
    driver.runner.load_weights(&update)?;
    drop(update);
    checkpoint.expect_unused_by(driver, "load_weights")
}

pub fn after_compile_encoder(platform: &dyn Platform, cases: &[EncoderCase]) -> Result<String> {
    Feature::Encoders.require(platform)?;
    let mut measured = String::new();
    for case in cases {
        let checkpoint = Checkpoint::default();
        let _encoder = platform.compile_encoder(&checkpoint.holding(&case.program), &case.largest(), Fusion::On)?;
        measured = checkpoint.expect_unused("compile_encoder")?;
    }
    Ok(measured)
}
