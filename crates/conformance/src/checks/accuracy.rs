//! A platform's logprobs against the interpreter's.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use tokmill_runtime::{Interpreter, Logprobs, Platform, Precision};

use crate::driver::scoring::around_powers_of_two;
use crate::driver::{Driver, STEP_TOKENS, Seen};
use crate::programs::model::{LOGIT_SPREAD, Model};
use crate::programs::texts::{Text, texts};

/// Steps of every awkward size up to a power of two, then a full one, over a text of `length` tokens and shorter ones.
pub fn sweep(platform: &dyn Platform, model: Model, length: usize, up_to: usize) -> Result<String> {
    let sizes = [around_powers_of_two(up_to), vec![STEP_TOKENS, 1, 1]].concat();
    compare(platform, model, &texts(&[length, 2, 18, 49]), &sizes)
}

/// A few steps, for tools that slow kernels down. The last ones decode.
pub fn brief(platform: &dyn Platform, model: Model) -> Result<String> {
    compare(platform, model, &texts(&[3, 18, 230]), &[1, 5, 33, 150, 1, 1])
}

/// One text over more than two attention spans, decoded across the places where a span may end.
pub fn long(platform: &dyn Platform, model: Model) -> Result<String> {
    let sizes = [1022, 1, 1, 1, 1021, 1, 1, 1, 300, 1100, 299, 346, 1, 1, 1, 200, 1, 1];
    compare(platform, model, &texts(&[sizes.iter().sum::<usize>() + 1]), &sizes)
}

/// What rounding to bf16 changes a value by, as a root mean square.
pub const BF16: f32 = 0.0017;

/// The most that the mean error of a logprob may be: its rms error if a platform rounds wherever it can.
///
/// Rounding to 8 significant bits (bf16) changes a value by 0.17% rms, and to 4 bits (FP8) by 16 times that. In bf16 a
/// platform may round each op's result, and the weights of an f16 or f32 checkpoint: about 16 independent roundings on
/// the way through a layer. In FP8 it rounds both operands of a matmul, or keys and values: about 4, or 2. Beside quantised
/// blocks it may round the 4 matmuls' inputs to 8-bit integers, which is 4 times as coarse as bf16. Half of the
/// roundings reach the attention scores, where the sharpness multiplies them. A layer's error passes through the scores
/// of the next, so errors add up linearly over layers. The logits' spread turns the relative error into a logprob's.
///
/// FP8's tolerance is several times wider, so its checks catch wrong scales and layouts, not subtle faults.
pub fn tolerance(model: &Model) -> f32 {
    /// A branch's size against that of the residual stream once it has joined.
    const BRANCH_SHARE: f32 = 0.7;
    let (rounding, count) = match (model.has_fp8_weights(), model.kv) {
        (true, _) => (16.0 * BF16, 4.0),
        (false, Precision::Fp8) => (16.0 * BF16, 2.0),
        _ if model.storage.is_low_bit() || model.weights == Precision::Int8 => (4.0 * BF16, 4.0),
        _ => (BF16, 16.0),
    };
    let per_layer = BRANCH_SHARE * rounding * (count / 2.0 * (1.0 + model.sharpness().powi(2))).sqrt();
    per_layer * model.layers as f32 * LOGIT_SPREAD
}

/// How far one logprob may exceed the mean's tolerance. Among thousands of near-normal errors the largest is five times
/// their mean, and sharp attention makes some positions more sensitive than others.
pub const LARGEST_OVER_MEAN: f32 = 6.0;

pub struct Difference<'a> {
    seen: &'a Seen,
    expected: &'a Logprobs,
    /// In the scored token's logprob.
    scored: f32,
    /// In that, or in the logprob at any rank. Near-ties may swap the alternatives' ids, but not their values.
    largest: f32,
}

impl<'a> Difference<'a> {
    pub fn new(seen: &'a Seen, expected: &'a Logprobs) -> Result<Self> {
        let got = seen.logprobs()?;
        let error = |a: f32, b: f32| if a.is_nan() { f32::INFINITY } else { (a - b).abs() };
        let scored = error(got.logprob, expected.logprob);
        let largest = got.top.iter().zip(&expected.top).map(|(a, b)| error(a.1, b.1)).fold(scored, f32::max);
        Ok(Self { seen, expected, scored, largest })
    }

    fn describe(&self) -> String {
        format!("{}\n    got      {:?}\n    expected {:?}", self.seen, self.seen.pick, self.expected)
    }
}

fn mean(differences: &[Difference]) -> f32 {
    differences.iter().map(|difference| difference.scored).sum::<f32>() / differences.len() as f32
}

fn worst<'a>(differences: &'a [Difference]) -> &'a Difference<'a> {
    differences.iter().max_by(|a, b| a.largest.total_cmp(&b.largest)).expect("there are picks")
}

fn compare(platform: &dyn Platform, model: Model, texts: &[Text], sizes: &[usize]) -> Result<String> {
    let program = model.program();
    let run = || {
        let mut driver = Driver::for_model(platform, &model, &program)?;
        driver.sweep(texts, sizes)?;
        let picks = driver.finish_keyed()?;
        let mut oracle = Driver::for_model(&Interpreter, &Model { grouped: false, ..model }, &program)?;
        oracle.score_each(texts)?;
        let expected: HashMap<u64, Seen> = oracle.finish_keyed()?.into_iter().collect();
        let differences = picks.iter().map(|(key, seen)| Difference::new(seen, expected[key].logprobs()?));
        judge(&differences.collect::<Result<Vec<_>>>()?, tolerance(&model))
    };
    run().with_context(|| format!("{model:?}"))
}

pub fn judge(differences: &[Difference], tolerance: f32) -> Result<String> {
    let limit = tolerance * LARGEST_OVER_MEAN;
    let count = differences.len();
    let average = mean(differences);
    let largest = worst(differences).largest;
    let summary =
        format!("mean error {average:.4} of {tolerance:.4}, largest {largest:.3} of {limit:.3}, {count} picks");
    let steps: Vec<_> = differences.chunk_by(|a, b| a.seen.layout.number == b.seen.layout.number).collect();
    // The mean of a step's few picks strays further than the mean of all.
    let is_bad = |step: &[Difference]| {
        worst(step).largest > limit || mean(step) > tolerance * (1.0 + LARGEST_OVER_MEAN / (step.len() as f32).sqrt())
    };
    if average <= tolerance && !steps.iter().any(|step| is_bad(step)) {
        return Ok(summary);
    }
    let over: Vec<_> = differences.iter().filter(|difference| difference.largest > limit).collect();
    let first = over.first().map_or("none".into(), |difference| difference.describe());
    let describe = |step: &&[Difference]| {
        let tokens = step[0].seen.layout.tokens();
        let mark = if is_bad(step) { "!" } else { "" };
        format!("{mark}{tokens}: {:.3}/{:.2}", mean(step), worst(step).largest)
    };
    bail!(
        "{summary}, {} over the limit\n  first: {first}\n  worst: {}\n  mean/largest by step size: {}",
        over.len(),
        worst(differences).describe(),
        steps.iter().map(describe).collect::<Vec<_>>().join(", ")
    )
}
