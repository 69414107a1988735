//! Programs without KV: against the interpreter, and against themselves in other batches.

use anyhow::{Result, ensure};
use tokmill_program::Weight;
use tokmill_runtime::{Encoder, Feature, Fusion, Interpreter, Platform, Tensor, require_encoder};

use crate::programs::edit::with_weights;
use crate::programs::encoders::EncoderCase;
use crate::programs::weights::Storage;

/// How far one row's error may exceed the tolerance of a whole item.
const WORST_ROW: f32 = 4.0;

pub fn check(platform: &dyn Platform, case: &EncoderCase, fusion: Fusion) -> Result<String> {
    require_encoder(&case.program, platform)?;
    let mut encoder = platform.compile_encoder(&case.program, &case.largest(), fusion)?;
    let alone = case.items.chunks(1).map(|item| Ok(encoder.run(item)?.remove(0))).collect::<Result<Vec<_>>>()?;
    let measured = matches_the_interpreter(case, &alone)?;
    keeps_its_bits(&mut *encoder, case, &alone)?;
    Ok(measured)
}

/// After new weights, and after it has been parked with them, it must equal an encoder that was compiled for them.
pub fn new_weights(platform: &dyn Platform, case: &EncoderCase) -> Result<String> {
    [Feature::Encoders, Feature::Sleep].iter().try_for_each(|feature| feature.require(platform))?;
    let negated = |weight: &Weight| {
        let values: Vec<f32> = (0..weight.rows).flat_map(|row| weight.row(row)).map(|value| -value).collect();
        Storage::Bf16.store(&weight.name, weight.cols, &values)
    };
    let mut encoder = platform.compile_encoder(&with_weights(&case.program, negated), &case.largest(), Fusion::On)?;
    let before = encoder.run(&case.items)?;
    encoder.park()?;
    encoder.wake()?;
    encoder.check_weights(&case.program)?;
    encoder.load_weights(&case.program)?;
    encoder.park()?;
    encoder.wake()?;
    let fresh = platform.compile_encoder(&case.program, &case.largest(), Fusion::On)?.run(&case.items)?;
    ensure!(encoder.run(&case.items)? == fresh && before != fresh, "its results are not those of the new weights");
    Ok("the same bits as a fresh encoder".into())
}

fn matches_the_interpreter(case: &EncoderCase, results: &[Vec<f32>]) -> Result<String> {
    let EncoderCase { program, items, tolerance, .. } = case;
    let expected = Interpreter.compile_encoder(program, &case.largest(), Fusion::Off)?.run(items)?;
    let width = program.width(program.output());
    let mut worst_item = 0f32;
    let mut worst_row = 0f32;
    for (index, (got, wanted)) in results.iter().zip(&expected).enumerate() {
        ensure!(got.len() == wanted.len(), "item {index} has {} values, not {}", got.len(), wanted.len());
        let size = wanted.iter().map(|value| value * value).sum::<f32>() / wanted.len() as f32;
        let error = |(a, b): (&[f32], &[f32])| {
            (a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / a.len() as f32 / size).sqrt()
        };
        let overall = error((got, wanted));
        let rows = got.chunks(width).zip(wanted.chunks(width)).map(error);
        let (row, in_row) = rows.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).expect("an item has rows");
        ensure!(
            overall <= *tolerance && in_row <= WORST_ROW * tolerance,
            "item {index} is off by {overall} of its size, and its row {row} by {in_row}; the tolerance is {tolerance}"
        );
        worst_item = worst_item.max(overall);
        worst_row = worst_row.max(in_row);
    }
    Ok(format!("off by {worst_item:.4} of {tolerance:.4}, and {worst_row:.4} in the worst row"))
}

/// `alone` has each item's result from a batch of its own.
fn keeps_its_bits(encoder: &mut dyn Encoder, case: &EncoderCase, alone: &[Vec<f32>]) -> Result<()> {
    let batch_size = case.largest().items();
    // A batch that is not finite must leave nothing behind, and must not reach its neighbours.
    let spoil = |tensor: &Tensor| Tensor::new(tensor.grid, vec![f32::NAN; tensor.values.len()]);
    let mut spoilt = case.items[..batch_size].to_vec();
    spoilt[0] = case.items[0].iter().map(spoil).collect();
    ensure!(encoder.run(&spoilt)?[1..] == alone[1..batch_size], "one item's NaN changes another's result");

    let reversed: Vec<_> = case.items.iter().rev().cloned().collect();
    for parks in [false, true] {
        if parks {
            encoder.park()?;
            encoder.wake()?;
        }
        let batches = reversed.chunks(batch_size).map(|batch| encoder.run(batch)).collect::<Result<Vec<_>>>()?;
        ensure!(batches.concat().iter().eq(alone.iter().rev()), "results differ in another batch (parked: {parks})");
    }
    Ok(())
}
