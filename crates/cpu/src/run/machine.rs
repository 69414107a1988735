//! A loaded program with its memory, which executes its instructions for one batch after another.

use std::collections::HashMap;

use anyhow::Result;
use memmap2::MmapMut;
use tokmill_program::interpreter::Matrix as Rows;
use tokmill_program::{LayerCache, Value};
use tokmill_runtime::head::Keys;
use tokmill_runtime::sparse::Selector;

use super::batch::{Batch, Lent, StepBatch};
use super::cache::Cache;
use super::profiler::Profiler;
use crate::compile::lower::Lowered;
use crate::compile::plan::{AttentionLayer, Instruction, Kernel, Plan, Recurrent};
use crate::host::disjoint::Disjoint;
use crate::host::memory::reserve;
use crate::layout::matrix::{Matrix, stride};
use crate::ops::adapters::{Updates, add_to_table_row};
use crate::ops::attention::attend::{Attend, SPREAD_VALUES};
use crate::ops::attention::store::store;
use crate::ops::attention::summaries::Summaries;
use crate::ops::collectives::{all_gather, all_reduce};
use crate::ops::group_norm::group_norm;
use crate::ops::heads::{concat, head_linear};
use crate::ops::linear::linears;
use crate::ops::math::pairwise;
use crate::ops::recurrent::sequence::{Sequence, keep_inputs};
use crate::ops::rowwise::cos_sin;
use crate::ops::workers::Workers;

const ATTENTION_SCRATCH_BYTES: usize = SPREAD_VALUES * size_of::<f32>();

pub struct Machine {
    plan: Plan,
    /// Holds the plan's buffers.
    arena: MmapMut,
    pub state: State,
}

/// All that an instruction uses beside its buffers.
pub struct State {
    weights: MmapMut,
    pub cache: Cache,
    pub selector: Selector,
    attention_scratch: MmapMut,
    conv_scratch: Vec<f32>,
}

/// An instruction's buffers in one pass.
struct Operands<'a> {
    inputs: Vec<Matrix<'a>>,
    /// The origin of each input's rows.
    input_origins: Vec<Value>,
    outputs: Vec<&'a mut [f32]>,
    /// Those of the first output.
    width: usize,
    origin: Value,
}

impl Machine {
    /// What `load` takes beside the cache.
    pub fn bytes(lowered: &Lowered) -> usize {
        lowered.weights.bytes + lowered.plan.arena_bytes + ATTENTION_SCRATCH_BYTES
    }

    pub fn load(Lowered { plan, weights }: Lowered, cache: Cache, workers: &mut Workers) -> Result<Self> {
        let state = State {
            weights: weights.load(&mut workers.threads)?,
            cache,
            selector: Selector::default(),
            attention_scratch: reserve(ATTENTION_SCRATCH_BYTES, "attention")?,
            conv_scratch: Vec::new(),
        };
        Ok(Self { arena: reserve(plan.arena_bytes, "activations")?, plan, state })
    }

    /// Swaps its pages and activations for untouched memory. So too its weights, unless they are kept.
    pub fn release(&mut self, keep_weights: bool) -> Result<()> {
        self.state.cache.clear()?;
        self.arena = reserve(self.arena.len(), "activations")?;
        if !keep_weights {
            self.state.weights = reserve(self.state.weights.len(), "the weights")?;
        }
        Ok(())
    }

    /// The program has the same ops and shapes, but its weights may be in other formats.
    pub fn replace_weights(&mut self, Lowered { plan, weights }: Lowered, workers: &mut Workers) -> Result<()> {
        // The old ones go first, so that the two are never in memory together.
        self.state.weights = reserve(0, "no weights")?;
        self.state.weights = weights.load(&mut workers.threads)?;
        self.plan = plan;
        Ok(())
    }

    /// `label` stands for every instruction's name in the profile. It fails only if another rank has gone.
    pub fn run(
        &mut self,
        workers: &mut Workers,
        batch: &Batch,
        profiler: &mut Profiler,
        label: Option<&'static str>,
    ) -> Result<()> {
        let Self { plan, arena, state } = self;
        for instruction in &plan.instructions {
            let operands = Operands::new(plan, instruction, batch, bytemuck::cast_slice_mut(arena));
            // Attention may have keys to store, and no queries.
            if !operands.outputs[0].is_empty() || matches!(instruction.kernel, Kernel::Attention(_)) {
                let execute = || state.execute(workers, batch, instruction, operands);
                profiler.time(label.unwrap_or(instruction.name), execute)?;
            }
        }
        Ok(())
    }

    /// The program's result, followed by rows that the latest pass did not have.
    pub fn output(&self) -> Matrix<'_> {
        self.buffer(self.plan.output)
    }

    fn buffer(&self, buffer: usize) -> Matrix<'_> {
        let Plan { buffers, offsets, capacities, .. } = &self.plan;
        let arena: &[f32] = bytemuck::cast_slice(&self.arena);
        Matrix { values: &arena[offsets[buffer]..][..capacities[buffer]], width: buffers[buffer].width }
    }

    /// A value that the plan keeps, after a pass in which its origin had `rows(origin)` rows.
    pub fn copy(&self, value: Value, rows: impl Fn(Value) -> usize) -> Rows {
        let matrix = self.buffer(value.0);
        (0..rows(self.plan.buffers[value.0].origin)).map(|row| matrix.row(row).to_vec()).collect()
    }

    /// To a draft head.
    pub fn lend(&self) -> Lent<'_> {
        let mut kernels = self.plan.instructions.iter().map(|instruction| &instruction.kernel);
        let table =
            kernels.find_map(|kernel| if let Kernel::Embed { table, .. } = kernel { Some(table) } else { None });
        Lent { table: table.expect("a decoder has a table"), weights: &self.state.weights, cache: &self.state.cache }
    }

    /// Stores a layer's keys and values for a step's tokens, which another program has computed.
    pub fn store(&mut self, workers: &mut Workers, layer: usize, step: &StepBatch, keys: &Rows, values: &Rows) {
        let Cache { layout, parts, .. } = &mut self.state.cache;
        let LayerCache { group, part } = layout.layers[layer];
        let slots: Vec<_> = step.tokens.iter().map(|(row, position)| row.tables.slot(group, *position)).collect();
        let padded = [keys, values].map(|rows| {
            let width = rows[0].len();
            let mut values = vec![0.0; rows.len() * stride(width)];
            values.chunks_mut(stride(width)).zip(rows).for_each(|(own, row)| own[..width].copy_from_slice(row));
            (values, width)
        });
        let [k, v] = padded.each_ref().map(|(values, width)| Matrix { values, width: *width });
        store(workers, &layout.parts[part].kv, &mut parts[part].kv, &slots, k, v);
    }
}

impl<'a> Operands<'a> {
    fn new(plan: &Plan, instruction: &Instruction, batch: &Batch, arena: &'a mut [f32]) -> Self {
        let arena = Disjoint::new(arena);
        let len = |buffer: usize| {
            let len = plan.buffers[buffer].len(batch.rows(plan.buffers[buffer].origin));
            assert!(len <= plan.capacities[buffer], "a batch is past the limits");
            len
        };
        let input = |&buffer: &usize| Matrix {
            // SAFETY: all buffers of an instruction are in use together, so the plan keeps them apart, and none of them
            // is both an input and an output. Each stays within its capacity.
            values: unsafe { arena.read(plan.offsets[buffer], len(buffer)) },
            width: plan.buffers[buffer].width,
        };
        // SAFETY: as above, and no output is listed twice.
        let output = |&buffer: &usize| unsafe { arena.part(plan.offsets[buffer], len(buffer)) };
        let first_output = plan.buffers[instruction.outputs[0]];
        Self {
            inputs: instruction.inputs.iter().map(input).collect(),
            input_origins: instruction.inputs.iter().map(|&buffer| plan.buffers[buffer].origin).collect(),
            outputs: instruction.outputs.iter().map(output).collect(),
            width: first_output.width,
            origin: first_output.origin,
        }
    }
}

impl State {
    fn execute(
        &mut self,
        workers: &mut Workers,
        batch: &Batch,
        instruction: &Instruction,
        mut operands: Operands,
    ) -> Result<()> {
        let Operands { ref inputs, ref input_origins, width, origin, .. } = operands;
        let out = &mut *operands.outputs[0];
        let weights = &self.weights[..];
        // An op's result has the index of its value among the buffers.
        let updates =
            |output: usize| Updates { adapters: batch.adapters(origin), op: Value(instruction.outputs[output]) };
        match &instruction.kernel {
            Kernel::Embed { table, is_first, tokens } => {
                let (step, updates) = (batch.step(), updates(0));
                workers.fill_rows(out, width, |token, out| {
                    let (row, position) = step.tokens[token];
                    let id = match row.embedding(position).filter(|_| step.takes_embeddings) {
                        Some(given) if *is_first && tokens.start == 0 => return out.copy_from_slice(given),
                        Some(_) if *is_first => return out.fill(-0.0),
                        Some(_) => step.placeholder as usize,
                        None => row.tokens[position] as usize,
                    };
                    if !tokens.contains(&id) {
                        return out.fill(-0.0);
                    }
                    table.read_row(weights, id - tokens.start, out);
                    if let Some(update) = updates.of(token, 0) {
                        add_to_table_row(update, id - tokens.start, out);
                    }
                });
            }
            Kernel::TargetEmbed { tokens } => workers.fill_rows(out, width, |token, out| {
                let ((row, position), target) = (batch.step().tokens[token], batch.target());
                let id = row.tokens[position] as usize;
                if !tokens.contains(&id) {
                    return out.fill(-0.0);
                }
                target.table.read_row(target.weights, id - tokens.start, out);
            }),
            Kernel::AddEmbedding(part) => {
                let step = batch.step();
                workers.fill_rows(out, width, |token, out| {
                    let (row, position) = step.tokens[token];
                    match row.embedding_part(*part, position).filter(|_| step.takes_embeddings) {
                        Some(given) => pairwise(inputs[0].row(token), given, out, |a, b| a + b),
                        None => out.copy_from_slice(inputs[0].row(token)),
                    }
                });
            }
            Kernel::Source => workers.fill_rows(out, width, |index, out| {
                let (row, position) = batch.step().source[index];
                out.copy_from_slice(row.embedding(position).expect("a row has its source"));
            }),
            Kernel::Input(input) => {
                if let Some(given) = batch.given() {
                    workers.fill_rows(out, width, |row, out| out.copy_from_slice(&given.inputs[*input][row]));
                    return Ok(());
                }
                let places = batch.items().places(origin);
                workers.fill_rows(out, width, |row, out| {
                    let (item, position) = places[row];
                    out.copy_from_slice(&batch.items().items[item][*input].values[position * width..][..width]);
                });
            }
            Kernel::Select => {
                let picked = batch.step().picked();
                workers.fill_rows(out, width, |pick, out| out.copy_from_slice(inputs[0].row(picked[pick])));
            }
            Kernel::Positions(table) => {
                let positions = batch.positions(origin);
                workers.fill_rows(out, width, |row, out| {
                    table.read_row(weights, positions[row], out);
                    for (out, x) in out.iter_mut().zip(inputs[0].row(row)) {
                        *out += x;
                    }
                });
            }
            Kernel::CosSin(rope) => {
                let positions = batch.positions(origin);
                let coordinates = batch.coordinates(origin);
                workers.fill_rows(out, width, |row, out| cos_sin(rope, positions[row], coordinates[row], out));
            }
            Kernel::Rowwise(op) => op.run(workers, inputs, out, width),
            Kernel::Linear(all) => {
                linears(workers, weights, inputs[0], all, &mut operands.outputs);
                for (output, (linear, out)) in all.iter().zip(operands.outputs).enumerate() {
                    updates(output).add(workers, inputs[0], (out, linear.weight.outputs), |row| [row, 0, row]);
                }
            }
            Kernel::HeadLinear(matrices) => {
                let buffers = operands.outputs.try_into().expect("an output and its scratch");
                head_linear(workers, weights, matrices, inputs[0], updates(0), buffers);
            }
            Kernel::Concat { channels, heads } => concat(workers, inputs, channels, *heads, out),
            Kernel::Attention(layer) => self.attend(workers, batch, layer, operands),
            Kernel::Recurrent { layer, op } => {
                let state = self.cache.layout.states.ops[*layer];
                let memory = self.cache.state_memory();
                let sequences = Sequence::all(batch.step().rows, &batch.step().spans, inputs, &memory, state);
                match op {
                    Recurrent::CausalConv(conv) => conv.run(workers, &sequences, inputs[0], out),
                    Recurrent::GatedDelta(rule) => rule.run(workers, &sequences, out),
                }
                keep_inputs(workers, &sequences);
            }
            Kernel::Route { layer, route } => {
                route.run(workers, inputs[0], out, width);
                if let Some(routes) = &mut self.cache.routes {
                    for ((row, position), route) in batch.step().tokens.iter().zip(out.chunks(stride(width))) {
                        routes.record(row.slot(*position), *layer, &route[..width]);
                    }
                }
            }
            Kernel::Experts(experts) => {
                let buffers = operands.outputs.try_into().expect("an output and its scratch");
                experts.run(workers, weights, inputs[0], inputs[1], updates(0), buffers)?;
            }
            Kernel::GroupNorm { groups, affine } => {
                for rows in batch.items().ranges(origin) {
                    let out = &mut out[rows.start * stride(width)..rows.end * stride(width)];
                    group_norm(workers, inputs[0].slice(rows), *groups, affine, out);
                }
            }
            Kernel::Modulate => {
                let places = batch.items().places(origin);
                let factors = batch.items().ranges(input_origins[1]);
                workers.fill_rows(out, width, |row, out| {
                    let (item, _) = places[row];
                    pairwise(inputs[0].row(row), inputs[1].row(factors[item].start), out, |a, b| a * b);
                });
            }
            Kernel::Join => {
                let [a, b] = [0, 1].map(|input| batch.items().ranges(input_origins[input]));
                let mut rows = Vec::new();
                for (a, b) in a.into_iter().zip(b) {
                    rows.extend(a.map(|row| inputs[0].row(row)));
                    rows.extend(b.map(|row| inputs[1].row(row)));
                }
                workers.fill_rows(out, width, |row, out| out.copy_from_slice(rows[row]));
            }
            Kernel::Gather { table, channel } => workers.fill_rows(out, width, |row, out| {
                table.read_row(weights, (inputs[0].row(row)[*channel] as usize).min(table.outputs - 1), out);
            }),
            Kernel::Pool(reduction) => {
                let places = batch.items().places(origin);
                let items = batch.items().ranges(input_origins[1]);
                workers.fill_rows(out, width, |row, out| {
                    let x = inputs[1].slice(items[places[row].0].clone());
                    reduction.fold(reduction.rows(inputs[0].row(row), x.rows()), |position| x.row(position), out);
                });
            }
            Kernel::Conv(conv) => {
                let items = batch.items();
                let from = items.ranges(input_origins[0]);
                for (item, (from, to)) in from.into_iter().zip(items.ranges(origin)).enumerate() {
                    let grid = items.extent.grid(item, input_origins[0]);
                    let out = &mut out[to.start * stride(width)..to.end * stride(width)];
                    conv.run(workers, weights, inputs[0].slice(from), grid, &mut self.conv_scratch, out);
                }
            }
            Kernel::AllGather(cut) => all_gather(workers, inputs[0], cut, out)?,
            Kernel::AllReduce => all_reduce(workers, inputs[0], out)?,
        }
        Ok(())
    }

    fn attend(&mut self, workers: &mut Workers, batch: &Batch, attention: &AttentionLayer, mut operands: Operands) {
        let AttentionLayer { layer, ref shape, ref sinks, stores, target_layer } = *attention;
        let q = operands.inputs[0];
        let lent = target_layer.map(|layer| (batch.target().cache, layer));
        let LayerCache { group, part } = {
            let (cache, layer) = lent.unwrap_or((&self.cache, layer));
            cache.layout.layers[layer]
        };
        let paging = match batch {
            Batch::Step(step) => step.paging(group, shape),
            Batch::Items(items) => items.paging(operands.input_origins[0], operands.input_origins[1]),
        };
        let Cache { layout, parts, .. } = &mut self.cache;
        if stores {
            // Latent values are read from the keys.
            let [k, v] = [1, operands.inputs.len() - 1].map(|input| operands.inputs[input]);
            store(workers, &layout.parts[part].kv, &mut parts[part].kv, &paging.slots, k, v);
        }

        let mut selections = HashMap::new();
        if layout.sparsity.applies_to(layer, shape) {
            let (step, own) = (batch.step(), &mut parts[part]);
            let mut summaries = Summaries::new(&layout.sparsity, &layout.parts[part].kv, &own.kv, &mut own.fields);
            summaries.fill(workers, group, step.rows, &step.spans);
            let mut tasks = self.selector.tasks(layer, group, shape.kv_heads, step.rows, &step.spans);
            summaries.select(workers, shape, step.rows, q, &mut tasks);
            selections = self.selector.finish(layer, step.rows, tasks);
        }

        let cache = lent.map_or(&self.cache, |(cache, _)| cache);
        let attend = Attend {
            shape,
            sinks: sinks.as_deref(),
            visible: batch.given().map_or(Keys::Usual, |given| given.keys),
            layout: &cache.layout.parts[part].kv,
            pages: &cache.parts[part].kv,
            selections: &selections,
            q,
            out: Disjoint::new(operands.outputs[0]),
            kernels: workers.kernels,
        };
        attend.run(workers, paging.queries, bytemuck::cast_slice_mut(&mut self.attention_scratch));
    }
}
