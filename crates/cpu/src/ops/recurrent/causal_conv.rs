//! Convolves each channel over a row's newest tokens. A task has some channels of one span.
//!
//! The state is the inputs of the tokens before, as `[token][channel]`, oldest first. A sum takes its taps in that order.

use std::ops::Range;

use tokmill_program::Weight;

use super::sequence::Sequence;
use crate::host::disjoint::Disjoint;
use crate::layout::matrix::{Matrix, stride};
use crate::ops::workers::Workers;

/// The channels in a task. More spends less on handing out tasks; fewer spreads one span over more threads.
const TASK_CHANNELS: usize = 512;

pub struct CausalConv {
    /// `[tap][channel]`.
    taps: Vec<Vec<f32>>,
    bias: Vec<f32>,
}

impl CausalConv {
    pub fn new(weight: &Weight, bias: Option<&Weight>) -> Self {
        let mut taps = vec![Vec::new(); weight.cols];
        for channel in 0..weight.rows {
            for (tap, value) in taps.iter_mut().zip(weight.row(channel)) {
                tap.push(value);
            }
        }
        Self { taps, bias: bias.map_or(vec![0.0; weight.rows], |bias| bias.row(0)) }
    }

    pub fn run(&self, workers: &mut Workers, sequences: &[Sequence], x: Matrix, out: &mut [f32]) {
        let kernels = workers.kernels;
        let out = Disjoint::new(out);
        let tasks_each = x.width.div_ceil(TASK_CHANNELS);
        workers.threads.run(sequences.len() * tasks_each, &|task| {
            let sequence = &sequences[task / tasks_each];
            let first = task % tasks_each * TASK_CHANNELS;
            let channels = first..x.width.min(first + TASK_CHANNELS);
            let history = self.state_at(sequence, sequence.span.start, channels.clone());
            self.save(sequence, channels.clone());
            kernels.vectorize(
                #[inline(always)]
                || {
                    for token in 0..sequence.span.len {
                        let row = sequence.first_row + token;
                        // SAFETY: this task alone has these channels of this span.
                        let out = unsafe { out.part(row * stride(x.width) + first, channels.len()) };
                        out.copy_from_slice(&self.bias[channels.clone()]);
                        for (index, tap) in self.taps.iter().enumerate() {
                            let input = match (token + index).checked_sub(self.taps.len() - 1) {
                                Some(token) => &x.row(sequence.first_row + token)[first..],
                                None => &history[(token + index) * channels.len()..],
                            };
                            for ((out, tap), input) in out.iter_mut().zip(&tap[first..]).zip(input) {
                                *out += tap * input;
                            }
                        }
                    }
                },
            );
        });
    }

    /// Where a snapshot has some channels of the token with this index.
    fn stored_at(&self, sequence: &Sequence, index: usize, channels: &Range<usize>) -> usize {
        sequence.state.snapshot_at + index * self.taps[0].len() + channels.start
    }

    /// These channels of the inputs just before a position.
    fn state_at(&self, sequence: &Sequence, position: usize, channels: Range<usize>) -> Vec<f32> {
        let tokens = self.taps.len() - 1;
        let since_snapshot = position - sequence.replay.first;
        let mut state = vec![0.0; tokens * channels.len()];
        for (index, to) in state.chunks_mut(channels.len()).enumerate() {
            if since_snapshot + index >= tokens {
                sequence.read_input(0, position + index - tokens, channels.clone(), to);
            } else if let Some(pages) = sequence.replay.from {
                // SAFETY: of the tasks of this step, only this one may write these channels of that snapshot.
                unsafe { sequence.memory.read(pages, self.stored_at(sequence, since_snapshot + index, &channels), to) };
            }
        }
        state
    }

    fn save(&self, sequence: &Sequence, channels: Range<usize>) {
        // All are read before any is written, since one may take the place of the snapshot that they come from.
        let saves = &sequence.replay.saves;
        let states: Vec<_> = saves.iter().map(|&(at, _)| self.state_at(sequence, at, channels.clone())).collect();
        for ((_, pages), state) in saves.iter().zip(states) {
            for (index, from) in state.chunks(channels.len()).enumerate() {
                // SAFETY: one span alone saves to these pages, and this task alone has these channels of it.
                unsafe { sequence.memory.write(pages, self.stored_at(sequence, index, &channels), from) };
            }
        }
    }
}
