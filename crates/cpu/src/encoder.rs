//! Runs a program without KV, on its caller's thread and a pool of others.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use memmap2::MmapMut;
use tokmill_program::{Extent, Grid, Op, PAGE_TOKENS, Program, Value, Window};
use tokmill_runtime::{Batching, Encoder, Options, PageId, Tensor};

use crate::attention::{Attend, Queries, SPREAD_VALUES};
use crate::kv::Layer;
use crate::linear::linears;
use crate::lower::lower;
use crate::memory::{Matrix, reserve, stride};
use crate::plan::{Instruction, Kernel, Plan};
use crate::pool::Disjoint;
use crate::rowwise::{Affine, add_positions, pairwise};
use crate::simd::Kernels;
use crate::weights::{Packed, Weights};
use crate::workers::Workers;

/// The places of a window that are gathered and multiplied at a time. More fills more threads; fewer stays in the cache.
const BAND: usize = 1056;
/// The rows in one task of a group norm's sums. Changes the bits.
const SUMMED_ROWS: usize = 256;

/// An encoder that has no memory yet.
pub struct Lowered {
    plan: Plan,
    weights: Weights,
    /// Of each attention's pages. Those of one shape use the first one's.
    kv_bytes: Vec<usize>,
}

impl Lowered {
    pub fn new(program: &Program, largest: &Extent, kernels: Kernels) -> Self {
        let options = Options::new(Batching::new(0, 0, 0), 0, 0);
        let (mut plan, weights) = lower(program, &options, kernels);
        plan.assign_slots(|origin| largest.rows(origin));
        let mut kv_bytes = vec![0; plan.layers.len()];
        let keys = program.ops().iter().filter_map(|op| if let Op::Attention { k, .. } = op { Some(*k) } else { None });
        for (layer, k) in plan.layers.iter().zip(keys) {
            let bytes = &mut kv_bytes[first_alike(&plan, layer)];
            *bytes = ((largest.rows(k) / PAGE_TOKENS + largest.items()) * layer.page_bytes()).max(*bytes);
        }
        Self { plan, weights, kv_bytes }
    }

    pub fn bytes(&self) -> usize {
        self.weights.bytes + self.plan.arena_bytes() + self.kv_bytes.iter().sum::<usize>() + 4 * SPREAD_VALUES
    }

    pub fn load(self, largest: &Extent, mut workers: Workers) -> Result<CpuEncoder> {
        let state = State {
            weights: self.weights.load(&mut workers.pool)?,
            kv: self.kv_bytes.iter().map(|&bytes| reserve(bytes, "keys and values")).collect::<Result<_>>()?,
            attention_scratch: reserve(4 * SPREAD_VALUES, "attention")?,
            gathered: Vec::new(),
            workers,
        };
        let arena = reserve(self.plan.arena_bytes(), "activations")?;
        Ok(CpuEncoder { largest: largest.clone(), plan: self.plan, arena, state })
    }
}

fn first_alike(plan: &Plan, layer: &Layer) -> usize {
    plan.layers.iter().position(|other| other.shape == layer.shape).expect("it is like itself")
}

pub struct CpuEncoder {
    largest: Extent,
    plan: Plan,
    arena: MmapMut,
    state: State,
}

struct State {
    weights: MmapMut,
    kv: Vec<MmapMut>,
    attention_scratch: MmapMut,
    /// A band of a convolution's input.
    gathered: Vec<f32>,
    workers: Workers,
}

impl Encoder for CpuEncoder {
    fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        let Self { plan, arena, state, .. } = self;
        let extent = Tensor::extent(items, &self.largest);
        ensure!(self.largest.holds(&extent), "a batch is past the limits");
        plan.run(
            arena,
            |origin| extent.rows(origin),
            |instruction, inputs, outputs| {
                state.execute(plan, instruction, (items, &extent), inputs, outputs);
            },
        );
        let (result, starts) = (plan.result(arena), extent.starts(Value(plan.logits)));
        Ok(starts
            .windows(2)
            .map(|rows| (rows[0]..rows[1]).flat_map(|row| result.row(row)).copied().collect())
            .collect())
    }
}

impl State {
    fn execute(
        &mut self,
        plan: &Plan,
        instruction: &Instruction,
        (items, extent): (&[Vec<Tensor>], &Extent),
        inputs: &[Matrix],
        mut outputs: Vec<&mut [f32]>,
    ) {
        let (workers, width) = (&mut self.workers, plan.buffers[instruction.outputs[0]].width);
        let starts = extent.starts(Value(instruction.outputs[0]));
        let input_starts = |index: usize| extent.starts(Value(instruction.inputs[index]));
        // A row's item, and its position there.
        let locate = |row: usize| {
            let item = starts.partition_point(|&start| start <= row) - 1;
            (item, row - starts[item])
        };
        match &instruction.kernel {
            Kernel::Input(index) => workers.fill_rows(outputs[0], width, |row, out| {
                let (item, at) = locate(row);
                out.copy_from_slice(&items[item][*index].values[at * width..][..width]);
            }),
            Kernel::Positions(table) => {
                let positions: Vec<_> = (0..inputs[0].rows()).map(|row| locate(row).1).collect();
                add_positions(workers, inputs[0], table, &positions, outputs[0]);
            }
            Kernel::Mul => workers.fill_rows(outputs[0], width, |row, out| {
                pairwise(inputs[0].row(row), inputs[1].row(locate(row).0), out, |a, b| a * b);
            }),
            Kernel::Join => {
                let (a, b) = (input_starts(0), input_starts(1));
                workers.fill_rows(outputs[0], width, |row, out| {
                    let (item, at) = locate(row);
                    let past = (a[item] + at).checked_sub(a[item + 1]);
                    out.copy_from_slice(
                        past.map_or_else(|| inputs[0].row(a[item] + at), |at| inputs[1].row(b[item] + at)),
                    );
                });
            }
            Kernel::Rowwise(op) => op.run(workers, inputs, outputs[0], width),
            Kernel::Linear(all) => linears(workers, &self.weights, inputs[0], all, outputs),
            Kernel::GroupNorm(groups, affine) => {
                for rows in starts.windows(2) {
                    let part = rows[0] * stride(width)..rows[1] * stride(width);
                    let x = Matrix { values: &inputs[0].values[part.clone()], width };
                    group_norm(workers, x, *groups, affine, &mut outputs[0][part]);
                }
            }
            Kernel::Conv(linear, window) => {
                for (item, first) in input_starts(0)[..items.len()].iter().enumerate() {
                    let x = Matrix { values: &inputs[0].values[first * inputs[0].stride()..], ..inputs[0] };
                    let out = &mut outputs[0][starts[item] * stride(width)..starts[item + 1] * stride(width)];
                    self.convolve(x, extent.grid(item, Value(instruction.inputs[0])), *window, linear, out);
                }
            }
            &Kernel::Attention(index) => {
                let (layer, mut taken) = (&plan.layers[index], 0..);
                let lens = || starts.windows(2).map(|rows| rows[1] - rows[0]);
                let tables: Vec<Vec<_>> =
                    lens().map(|len| taken.by_ref().take(len.div_ceil(PAGE_TOKENS)).map(PageId).collect()).collect();
                let slot = |(item, at): (usize, usize)| (tables[item][at / PAGE_TOKENS], at % PAGE_TOKENS);
                let slots: Vec<_> = (0..inputs[0].rows()).map(locate).map(slot).collect();
                let pages = &mut self.kv[first_alike(plan, layer)];
                layer.store(workers, pages, &slots, inputs[1], inputs[2]);
                let (selections, out) = (&HashMap::new(), Disjoint::new(outputs[0]));
                let attend = Attend { layer, pages, selections, q: inputs[0], out, kernels: workers.kernels };
                let queries =
                    tables.iter().zip(lens()).map(|(pages, keys)| Queries { pages, positions: 0..keys, keys });
                attend.run(workers, queries, bytemuck::cast_slice_mut(&mut self.attention_scratch));
            }
            _ => unreachable!("{} has no place in an encoder", instruction.name),
        }
    }

    fn convolve(
        &mut self,
        x: Matrix,
        grid: Grid,
        window: Window,
        linear: &[(Packed, Option<Vec<f32>>); 1],
        out: &mut [f32],
    ) {
        let (width, out_stride) = (x.width * window.taps(), stride(linear[0].0.outputs));
        for (band, out) in out.chunks_mut(BAND * out_stride).enumerate() {
            self.gathered.resize(out.len() / out_stride * stride(width), 0.0);
            self.workers.fill_rows(&mut self.gathered, width, |place, out| {
                for (row, out) in window.covers(grid, band * BAND + place).zip(out.chunks_mut(x.width)) {
                    match row {
                        Some(row) => out.copy_from_slice(x.row(row)),
                        None => out.fill(0.0),
                    }
                }
            });
            linears(&mut self.workers, &self.weights, Matrix { values: &self.gathered, width }, linear, vec![out]);
        }
    }
}

/// Of one item.
fn group_norm(workers: &mut Workers, x: Matrix, groups: usize, Affine { gain, bias, eps }: &Affine, out: &mut [f32]) {
    let channels = x.width / groups;
    // For each task and group: the sum of the values, and of their squares.
    let mut sums = vec![[0f64; 2]; x.rows().div_ceil(SUMMED_ROWS) * groups];
    workers.pool.chunks(&mut sums, groups, |task, sums| {
        for row in (task * SUMMED_ROWS..x.rows()).take(SUMMED_ROWS) {
            for ([sum, squares], values) in sums.iter_mut().zip(x.row(row).chunks(channels)) {
                values.iter().map(|&x| f64::from(x)).for_each(|x| (*sum, *squares) = (*sum + x, *squares + x * x));
            }
        }
    });
    let line = |channel: usize| {
        let [mean, square] = [0, 1].map(|which| {
            sums[channel / channels..].iter().step_by(groups).map(|sums| sums[which]).sum::<f64>()
                / (x.rows() * channels) as f64
        });
        (mean as f32, gain[channel] / ((square - mean * mean).max(0.0) as f32 + eps).sqrt(), bias[channel])
    };
    let lines: Vec<_> = (0..x.width).map(line).collect();
    workers.fill_rows(out, x.width, |row, out| {
        for ((out, x), (mean, slope, bias)) in out.iter_mut().zip(x.row(row)).zip(&lines) {
            *out = (x - mean) * slope + bias;
        }
    });
}
