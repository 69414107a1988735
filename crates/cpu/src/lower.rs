//! Turns a program into instructions over the slots of one arena.
//!
//! Linear ops that share an input become one instruction, and rope angles are computed once a step. Nothing else is
//! fused: on a CPU the other ops are a few percent of a step. A slot is reused once its value has been read for the
//! last time.

use std::collections::HashMap;
use std::sync::Arc;

use tokmill_program::{Batching, Op, Options, Precision, Program, Rope, Routing, Value, Weight};

use crate::experts::Experts;
use crate::kv::Layer;
use crate::memory::stride;
use crate::rowwise::Rowwise;
use crate::simd::Kernels;
use crate::weights::{Packed, Weights};

pub enum Kernel {
    /// Reads the checkpoint's own bytes, so only the rows in use are ever in memory, unless those may change.
    Embed(Weight),
    Turns(Arc<Rope>),
    Rowwise(Rowwise),
    /// The weight and bias of each output.
    Linear(Vec<(Packed, Option<Vec<f32>>)>),
    /// An index into [`Plan::layers`].
    Attention(usize),
    /// With its index among the layers that have experts.
    Experts(Experts, usize),
    Select,
}

pub struct Instruction {
    pub name: &'static str,
    pub kernel: Kernel,
    /// Indices into [`Plan::buffers`]. A program's value has its own index there.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub width: usize,
    /// It comes after a select, so it has rows for a step's picks, not for its tokens.
    selected: bool,
    rows_each: usize,
    pub slot: usize,
}

impl Buffer {
    /// Its values in a step of this size.
    pub fn len(&self, tokens: usize, picks: usize) -> usize {
        (if self.selected { picks } else { tokens }) * self.rows_each * stride(self.width)
    }
}

#[derive(Default)]
pub struct Plan {
    pub instructions: Vec<Instruction>,
    pub buffers: Vec<Buffer>,
    /// The number of values in each slot of the arena.
    pub slots: Vec<usize>,
    pub layers: Vec<Layer>,
    pub logits: usize,
    /// What pages record of the experts.
    pub routing: Option<Routing>,
}

pub fn lower(program: &Program, options: &Options, kernels: Kernels) -> (Plan, Weights) {
    let mut plan = Plan { logits: program.logits().0, routing: options.routing(program), ..Plan::default() };
    for (index, op) in program.ops().iter().enumerate() {
        let selected = matches!(op, Op::Select { .. }) || op.inputs().iter().any(|x| plan.buffers[x.0].selected);
        plan.buffers.push(Buffer { width: program.width(Value(index)), selected, rows_each: 1, slot: 0 });
    }
    let (mut weights, exempt) = (Weights::new(kernels), deciders(program, options.weights));
    let mut linears = HashMap::<Value, usize>::new();
    let mut turns = Vec::<(&Rope, usize)>::new();
    for (index, op) in program.ops().iter().enumerate() {
        let mut inputs: Vec<usize> = op.inputs().iter().map(|x| x.0).collect();
        let mut outputs = vec![index];
        let kernel = match op {
            Op::Embed { table } => Kernel::Embed(if options.updatable { table.detached() } else { table.clone() }),
            Op::Norm { gain, eps, .. } => Kernel::Rowwise(Rowwise::Norm { gain: gain.row(0), eps: *eps }),
            Op::Linear { x, weight, bias } => {
                let weight = weights
                    .place(weight, if exempt.contains(&Value(index)) { Precision::Auto } else { options.weights });
                let linear = (weight, bias.as_ref().map(|bias| bias.row(0)));
                let shared = *linears.entry(*x).or_insert(plan.instructions.len());
                if let Some(Instruction { kernel: Kernel::Linear(all), outputs, .. }) =
                    plan.instructions.get_mut(shared)
                {
                    all.push(linear);
                    outputs.push(index);
                    continue;
                }
                Kernel::Linear(vec![linear])
            }
            Op::Rope { rope, .. } => {
                let known = turns.iter().find(|(known, _)| *known == &**rope).map(|(_, buffer)| *buffer);
                inputs.push(known.unwrap_or_else(|| {
                    let buffer = plan.add(Buffer { width: 2 * rope.frequencies.len(), ..plan.buffers[index] });
                    let kernel = Kernel::Turns(rope.clone());
                    plan.instructions.push(Instruction { name: "rope", kernel, inputs: vec![], outputs: vec![buffer] });
                    turns.push((rope, buffer));
                    buffer
                }));
                Kernel::Rowwise(Rowwise::Rope)
            }
            Op::Attention { shape, .. } => {
                plan.layers.push(Layer::new(*shape, options.kv));
                Kernel::Attention(plan.layers.len() - 1)
            }
            Op::SwiGlu { .. } => Kernel::Rowwise(Rowwise::SwiGlu),
            Op::Add { .. } => Kernel::Rowwise(Rowwise::Add),
            Op::Scale { factor, .. } => Kernel::Rowwise(Rowwise::Scale(*factor)),
            Op::Route { normalize, .. } => Kernel::Rowwise(Rowwise::Route { normalize: *normalize }),
            Op::Experts { x, route, experts } => {
                let matrices =
                    experts.iter().map(|e| [&e.gate, &e.up, &e.down].map(|w| weights.place(w, options.weights)));
                let hidden = experts.iter().map(|expert| expert.gate.rows).max().unwrap_or(1);
                let experts = Experts { matrices: matrices.collect(), hidden };
                let each_choice = Buffer { rows_each: program.width(*route) / 2, ..plan.buffers[index] };
                outputs
                    .extend(experts.scratch(program.width(*x)).map(|width| plan.add(Buffer { width, ..each_choice })));
                Kernel::Experts(experts, plan.instructions.iter().filter(|earlier| earlier.name == op.name()).count())
            }
            Op::Select { .. } => Kernel::Select,
        };
        plan.instructions.push(Instruction { name: op.name(), kernel, inputs, outputs });
    }
    plan.assign_slots(options.batching);
    (plan, weights)
}

/// The ops that are not quantised, since rounding there changes decisions directly: those behind each choice of experts,
/// and in FP8, which is the coarser, the one behind the logits.
fn deciders(program: &Program, precision: Precision) -> Vec<Value> {
    let routers = program.ops().iter().filter(|op| matches!(op, Op::Route { .. })).flat_map(Op::inputs);
    let unscaled = |value: Value| if let Op::Scale { x, .. } = program[value] { x } else { value };
    routers.chain((precision == Precision::Fp8).then(|| program.logits())).map(unscaled).collect()
}

impl Plan {
    fn add(&mut self, buffer: Buffer) -> usize {
        self.buffers.push(buffer);
        self.buffers.len() - 1
    }

    fn assign_slots(&mut self, batching: Batching) {
        let mut last_use = vec![0; self.buffers.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction.inputs.iter().chain(&instruction.outputs).for_each(|&buffer| last_use[buffer] = index);
        }
        last_use[self.logits] = usize::MAX;
        let mut busy_until = Vec::new();
        for (index, instruction) in self.instructions.iter().enumerate() {
            for &output in &instruction.outputs {
                let len = self.buffers[output].len(batching.step_tokens, batching.picks);
                let free = (0..self.slots.len()).find(|&slot| self.slots[slot] == len && busy_until[slot] < index);
                let slot = free.unwrap_or_else(|| {
                    self.slots.push(len);
                    busy_until.push(0);
                    self.slots.len() - 1
                });
                (self.buffers[output].slot, busy_until[slot]) = (slot, last_use[output]);
            }
        }
    }
}
