//! Linear attention by the gated delta rule, or by Mamba-2's. A task has one value head of one span.
//!
//! The columns of a head's matrix do not depend on each other. So a tile of 32 columns goes through all the span's tokens
//! while it stays in the first-level cache, and then the next tile does. A token takes one pass over the tile, which
//! updates it, and reads it with that token's query and the next one's key. A lane is a column, and it sums the key
//! channels in order, with no fused multiply-add, so every path gives the same bits.

use std::cell::RefCell;

use tokmill_program::{DeltaRule, DeltaShape, Weight};

use super::sequence::Sequence;
use crate::host::disjoint::Disjoint;
use crate::layout::matrix::stride;
use crate::layout::state::COLUMNS;
use crate::ops::math::{reduce, sigmoid};
use crate::ops::workers::Workers;

/// The op's inputs.
const QKV: usize = 0;
const DECAY: usize = 1;
const STRENGTH: usize = 2;

/// One key channel of a tile, or a value for each of its columns.
type Columns = [f32; COLUMNS];

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
struct Scratch {
    /// The next four have a part for each token that is replayed or new. Queries and keys are scaled as the rule says.
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<Columns>,
    gates: Vec<Gates>,
    tile: Vec<Columns>,
}

#[derive(Clone, Copy)]
struct Gates {
    /// The share of the state that outlasts the token.
    kept: f32,
    strength: f32,
}

pub struct GatedDelta {
    shape: DeltaShape,
    rates: Vec<f32>,
    decay_biases: Vec<f32>,
    /// Mamba-2 has these. It has no delta and no lengths to set, and its strength is its step.
    skips: Option<Vec<f32>>,
}

impl GatedDelta {
    pub fn new(rule: &DeltaRule, skip: Option<&Weight>) -> Self {
        let skips = skip.map(|skip| skip.row(0));
        Self { shape: rule.shape, rates: rule.rate.row(0), decay_biases: rule.decay_bias.row(0), skips }
    }

    pub fn run(&self, workers: &mut Workers, sequences: &[Sequence], out: &mut [f32]) {
        let kernels = workers.kernels;
        let out = Disjoint::new(out);
        let heads = self.shape.value_heads;
        workers.threads.run(sequences.len() * heads, &|task| {
            let sequence = &sequences[task / heads];
            let head = task % heads;
            SCRATCH.with_borrow_mut(|scratch| {
                kernels.vectorize(
                    #[inline(always)]
                    || {
                        self.gather(sequence, head, scratch);
                        for tile in 0..self.tiles() {
                            // SAFETY: this task alone has this head of this span.
                            unsafe { self.run_tile(sequence, head, tile, scratch, &out) };
                        }
                    },
                );
            });
        });
    }

    fn tiles(&self) -> usize {
        self.shape.value_dim.div_ceil(COLUMNS)
    }

    /// Prepares one head's inputs for all its tiles.
    #[inline(always)]
    fn gather(&self, sequence: &Sequence, head: usize, scratch: &mut Scratch) {
        let DeltaShape { key_dim, value_dim, .. } = self.shape;
        let query_at = self.shape.key_head(head) * key_dim;
        let key_at = self.shape.key_width() + query_at;
        let value_at = 2 * self.shape.key_width() + head * value_dim;
        let positions = sequence.replay.first..sequence.span.end();
        scratch.queries.resize(positions.len() * key_dim, 0.0);
        scratch.keys.resize(positions.len() * key_dim, 0.0);
        scratch.values.resize(positions.len() * self.tiles(), [0.0; COLUMNS]);
        scratch.gates.clear();
        let is_delta = self.skips.is_none();
        for (token, position) in positions.enumerate() {
            if position >= sequence.span.start {
                let query = &mut scratch.queries[token * key_dim..][..key_dim];
                sequence.read_input(QKV, position, query_at..query_at + key_dim, query);
                if is_delta {
                    set_length(query, (key_dim as f32).sqrt().recip());
                }
            }
            let key = &mut scratch.keys[token * key_dim..][..key_dim];
            sequence.read_input(QKV, position, key_at..key_at + key_dim, key);
            if is_delta {
                set_length(key, 1.0);
            }

            let padded = scratch.values[token * self.tiles()..][..self.tiles()].as_flattened_mut();
            let (value, padding) = padded.split_at_mut(value_dim);
            sequence.read_input(QKV, position, value_at..value_at + value_dim, value);
            padding.fill(0.0);

            let [decay, strength] = [DECAY, if is_delta { STRENGTH } else { DECAY }].map(|input| {
                let mut gate = [0.0];
                sequence.read_input(input, position, head..head + 1, &mut gate);
                gate[0]
            });
            let step = softplus(decay + self.decay_biases[head]);
            let kept = (-self.rates[head] * step).exp();
            // Less is as good as nothing, and would fill the state with slow subnormal numbers.
            let kept = if kept < 1e-20 { 0.0 } else { kept };
            scratch.gates.push(Gates { kept, strength: if is_delta { sigmoid(strength) } else { step } });
        }
    }

    /// # Safety
    /// Nothing else may be using this head's part of the span's results, nor of the snapshots that it saves.
    #[inline(always)]
    unsafe fn run_tile(
        &self,
        sequence: &Sequence,
        head: usize,
        tile: usize,
        scratch: &mut Scratch,
        out: &Disjoint<f32>,
    ) {
        let DeltaShape { key_dim, value_dim, .. } = self.shape;
        let Sequence { replay, span, memory, .. } = sequence;
        let stored_at = sequence.state.snapshot_at + (head * self.tiles() + tile) * key_dim * COLUMNS;
        let state = &mut scratch.tile;
        state.resize(key_dim, [0.0; COLUMNS]);
        match replay.from {
            // SAFETY: of the tasks of this step, only this one may write this head of that snapshot.
            Some(pages) => unsafe { memory.read(pages, stored_at, state.as_flattened_mut()) },
            None => state.fill([0.0; COLUMNS]),
        }
        let key = |token: usize| &scratch.keys[token * key_dim..][..key_dim];
        let mut recalled = recall(state, key(0));
        for (token, position) in (replay.first..span.end() + 1).enumerate() {
            for &(_, pages) in replay.saves.iter().filter(|save| save.0 == position) {
                // SAFETY: the caller's contract.
                unsafe { memory.write(pages, stored_at, state.as_flattened()) };
            }
            if position == span.end() {
                break;
            }
            let Gates { kept, strength } = scratch.gates[token];
            let value = scratch.values[token * self.tiles() + tile];
            let replaced = if self.skips.is_none() { kept } else { 0.0 };
            let mut deltas = value;
            for (delta, recalled) in deltas.iter_mut().zip(recalled) {
                *delta = strength * (*delta - replaced * recalled);
            }
            // After the last token, nothing uses what is recalled.
            let next_key = key((token + 1).min(scratch.gates.len() - 1));
            if position < span.start {
                [recalled] = update(state, kept, key(token), deltas, [next_key]);
                continue;
            }
            let query = &scratch.queries[token * key_dim..][..key_dim];
            let mut result;
            [recalled, result] = update(state, kept, key(token), deltas, [next_key, query]);
            if let Some(skips) = &self.skips {
                result.iter_mut().zip(value).for_each(|(result, value)| *result += skips[head] * value);
            }
            let row = sequence.first_row + position - span.start;
            let at = row * stride(self.shape.value_width()) + head * value_dim + tile * COLUMNS;
            let columns = COLUMNS.min(value_dim - tile * COLUMNS);
            // SAFETY: the caller's contract.
            unsafe { out.part(at, columns) }.copy_from_slice(&result[..columns]);
        }
    }
}

/// `S^T x`.
#[inline(always)]
fn recall(state: &[Columns], x: &[f32]) -> Columns {
    let mut sums = [0.0; COLUMNS];
    for (entries, x) in state.iter().zip(x) {
        for (sum, entry) in sums.iter_mut().zip(entries) {
            *sum += entry * x;
        }
    }
    sums
}

/// `S = kept * S + key * deltas^T`, and then `S^T x` for each of `probes`.
///
/// The order of those sums also keeps the compiler from vectorising across the key channels, with slow gathers.
#[inline(always)]
fn update<const N: usize>(
    state: &mut [Columns],
    kept: f32,
    key: &[f32],
    deltas: Columns,
    probes: [&[f32]; N],
) -> [Columns; N] {
    let mut sums = [[0.0; COLUMNS]; N];
    for (channel, (entries, key)) in state.iter_mut().zip(key).enumerate() {
        let mut row = *entries;
        for (entry, delta) in row.iter_mut().zip(deltas) {
            *entry = *entry * kept + key * delta;
        }
        *entries = row;
        for (sums, probe) in sums.iter_mut().zip(probes) {
            let x = probe[channel];
            for (sum, entry) in sums.iter_mut().zip(row) {
                *sum += entry * x;
            }
        }
    }
    sums
}

#[inline(always)]
fn set_length(x: &mut [f32], length: f32) {
    let factor = length / (reduce(x, 0.0, |x| x * x, |a, b| a + b) + 1e-6).sqrt();
    for x in x {
        *x *= factor;
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
