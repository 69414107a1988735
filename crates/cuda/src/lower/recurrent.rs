//! Lowers the recurrent ops, and gives each its place in a row's state.

use anyhow::{Result, ensure};
use tokmill_program::{DeltaRule, DeltaShape, PAGE_TOKENS, Value, Weight};

use super::activation::OutputActivation;
use super::buffer::Form;
use super::builder::Builder;
use super::parts::{Linear, PLANE_CHANNELS};
use super::steps::{CausalConv, GatedDelta, StateOffsets, Step};
use crate::abi::{DELTA_COLUMNS, Ptr, STATE_CHUNK};

/// A thread holds a convolution's weights, and a warp 16 columns of the delta rule's state, in registers.
const MOST_TAPS: usize = 8;
const WIDEST_KEY: usize = 256;

/// The bytes of a row's state: its snapshot, and the inputs that are kept for replay.
#[derive(Clone, Copy, Default)]
pub struct StateBytes {
    pub snapshot: usize,
    pub inputs: usize,
}

/// The channels of a key as `gated_delta` holds it.
pub fn padded_key(shape: &DeltaShape) -> usize {
    shape.key_dim.next_multiple_of(64)
}

/// The blocks that share a value head.
pub fn column_blocks(shape: &DeltaShape) -> usize {
    shape.value_dim.div_ceil(DELTA_COLUMNS as usize)
}

impl StateBytes {
    fn take(&mut self, snapshot_bytes: usize, entries: usize, entry_bytes: usize) -> StateOffsets {
        let offsets = StateOffsets { snapshot: self.snapshot, inputs: self.inputs, entries, entry_bytes };
        self.snapshot += snapshot_bytes.next_multiple_of(STATE_CHUNK as usize);
        self.inputs += entries * entry_bytes;
        offsets
    }

    pub fn causal_conv(
        &mut self,
        b: &mut Builder,
        value: Value,
        x: Value,
        Linear { weight, bias }: Linear,
        activation: OutputActivation,
    ) -> Result<()> {
        let taps = weight.cols;
        ensure!(taps <= MOST_TAPS, "a causal convolution has {taps} taps; the cuda platform takes up to {MOST_TAPS}");
        let width = weight.rows.next_multiple_of(PLANE_CHANNELS);
        let mut by_tap = vec![0.0; taps * width];
        for channel in 0..weight.rows {
            for (tap, factor) in weight.row(channel).into_iter().enumerate() {
                by_tap[tap * width + channel] = factor;
            }
        }
        // A span that moves back to before all drafts still finds the inputs before its start.
        let state = self.take((taps - 1) * 2 * width, taps - 1 + b.settings.drafts, 2 * width);
        let x = b.in_form(x, Form::Planes);
        let step = CausalConv {
            x,
            taps,
            weight: b.placer.vector(by_tap),
            bias: bias.map_or(Ptr::default(), |bias| b.placer.table(bias)),
            activation,
            state,
            out: b.result(value, Form::Planes),
        };
        b.push(value, Step::CausalConv(step));
        Ok(())
    }

    /// With a `skip`, it is Mamba.
    pub fn gated_delta(
        &mut self,
        b: &mut Builder,
        value: Value,
        inputs: [Value; 3],
        rule: &DeltaRule,
        skip: Option<&Weight>,
    ) -> Result<()> {
        let shape @ DeltaShape { key_dim, value_dim, value_heads, .. } = rule.shape;
        ensure!(
            key_dim <= WIDEST_KEY && key_dim.is_multiple_of(8) && value_dim.is_multiple_of(8),
            "the model's recurrent heads have keys of {key_dim} channels and values of {value_dim}; the cuda platform \
             takes multiples of 8, and keys up to {WIDEST_KEY}"
        );
        let columns = value_heads * column_blocks(&shape) * DELTA_COLUMNS as usize;
        // Blocks share a queue, and some may add a span's inputs to it before others have replayed the earlier ones.
        let replayed = PAGE_TOKENS - 1 + b.settings.drafts;
        let added = (PAGE_TOKENS - 1).max(1 + b.settings.drafts);
        let entry_bytes = (2 * (shape.key_width() + shape.value_width() + 2 * value_heads)).next_multiple_of(16);
        let state = self.take(columns * padded_key(&shape) * size_of::<f32>(), replayed + added, entry_bytes);
        let inputs = inputs.map(|input| b.in_form(input, Form::Planes));
        let [rate, decay_bias] = [&rule.rate, &rule.decay_bias].map(|weight| b.placer.table(weight));
        let skip = skip.map_or(Ptr::default(), |skip| b.placer.table(skip));
        let step = GatedDelta { shape, inputs, rate, decay_bias, skip, state, out: b.result(value, Form::Planes) };
        b.push(value, Step::GatedDelta(step));
        Ok(())
    }
}
