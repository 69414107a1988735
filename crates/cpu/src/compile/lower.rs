//! Turns a decoder or an encoder into a [`Plan`], with an instruction for each op.
//!
//! There are two fusion rules, and neither changes a bit: linear ops that share an input become one instruction, and
//! equal ropes share their cosines and sines. Nothing else is fused, since on a CPU the other ops are a few percent of a step.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tokmill_program::shard::Spread;
use tokmill_program::{Expert, ExpertActivation, Kv, Op, Program, Rope, Value, Weight};
use tokmill_runtime::Fusion;

use super::plan::{AttentionLayer, Buffer, Instruction, Kernel, Plan, Recurrent};
use super::weights::Weights;
use crate::ops::conv::Conv;
use crate::ops::experts::Experts;
use crate::ops::linear::Linear;
use crate::ops::recurrent::causal_conv::CausalConv;
use crate::ops::recurrent::gated_delta::GatedDelta;
use crate::ops::route::Route;
use crate::ops::rowwise::Rowwise;

/// A program that has no memory yet.
pub struct Lowered {
    pub plan: Plan,
    pub weights: Weights,
}

/// `kept` are the values that are read after a pass, beside the program's output. `most_rows` gives the most that an origin has in any pass.
pub fn lower(
    program: &Program,
    weights: Weights,
    fusion: Fusion,
    kept: &[Value],
    most_rows: impl Fn(Value) -> usize,
) -> Lowered {
    let buffer = |value| Buffer { width: program.width(value), origin: program.origin(value), rows_each: 1 };
    let mut lowering = Lowering {
        program,
        fusion,
        instructions: Vec::new(),
        buffers: program.values().map(buffer).collect(),
        weights,
        linears: HashMap::new(),
        cos_sins: Vec::new(),
    };
    for value in program.values() {
        lowering.lower_op(value);
    }
    let plan = Plan::new(lowering.instructions, lowering.buffers, program.output().0, kept, most_rows);
    Lowered { plan, weights: lowering.weights }
}

struct Lowering<'a> {
    program: &'a Program,
    fusion: Fusion,
    instructions: Vec<Instruction>,
    buffers: Vec<Buffer>,
    weights: Weights,
    /// For a value, the instruction that has the linear ops that read it.
    linears: HashMap<Value, usize>,
    /// The ropes so far, each with the buffer of its cosines and sines.
    cos_sins: Vec<(Arc<Rope>, usize)>,
}

impl Lowering<'_> {
    fn lower_op(&mut self, value: Value) {
        let op = &self.program[value];
        let mut inputs: Vec<usize> = op.inputs().iter().map(|input| input.0).collect();
        let mut outputs = vec![value.0];
        let kernel = match op {
            Op::Embed { table } if self.weights.is_borrowed(table) => {
                Kernel::TargetEmbed { tokens: self.tokens(value) }
            }
            Op::Embed { table } => Kernel::Embed {
                table: self.weights.place(table),
                is_first: self.earlier_alike(value) == 0,
                tokens: self.tokens(value),
            },
            Op::AddEmbedding { part, .. } => Kernel::AddEmbedding(*part),
            Op::Source { .. } => Kernel::Source,
            Op::Input { .. } => Kernel::Input(self.earlier_alike(value)),
            Op::Select { .. } => Kernel::Select,
            Op::Positions { table, .. } => Kernel::Positions(self.weights.place(table)),
            Op::Linear { x, weight, bias } => {
                let linear = self.linear(weight, bias.as_ref());
                if let Some(shared) = self.linear_instruction(*x)
                    && let Kernel::Linear(all) = &mut shared.kernel
                {
                    all.push(linear);
                    shared.outputs.push(value.0);
                    return;
                }
                self.linears.insert(*x, self.instructions.len());
                Kernel::Linear(vec![linear])
            }
            Op::Conv { weight, bias, window, .. } => {
                Kernel::Conv(Conv { linear: self.linear(weight, bias.as_ref()), window: *window })
            }
            Op::Attention { kv, shape, sinks, .. } => {
                let sinks = sinks.as_ref().map(|sinks| sinks.row(0));
                let stores = matches!(kv, Kv::Pair { .. } | Kv::Latent { .. });
                let target_layer = if let Kv::Target { layer } = kv { Some(*layer) } else { None };
                let layer = self.earlier_alike(value);
                Kernel::Attention(AttentionLayer { layer, shape: *shape, sinks, stores, target_layer })
            }
            Op::HeadLinear { matrices, .. } => {
                for width in [matrices[0].cols, matrices[0].rows] {
                    outputs.push(self.add_buffer(Buffer { width, rows_each: matrices.len(), ..self.buffers[value.0] }));
                }
                Kernel::HeadLinear(matrices.iter().map(|matrix| self.weights.place(matrix)).collect())
            }
            Op::Concat { slices, heads } => {
                Kernel::Concat { channels: slices.iter().map(|slice| slice.channels.clone()).collect(), heads: *heads }
            }
            Op::Route { logits, normalize, router, .. } => {
                let route = Route::new(router, self.program.width(*logits), *normalize);
                Kernel::Route { layer: self.earlier_alike(value), route }
            }
            Op::Experts { route, experts, activation, .. } | Op::ShardedExperts { route, experts, activation, .. } => {
                let spread = if let Op::ShardedExperts { spread, .. } = op { Some(spread.clone()) } else { None };
                let experts = self.experts(experts, *activation, spread);
                let top_k = self.program.width(*route) / 2;
                for width in experts.scratch(self.program.width(value)) {
                    outputs.push(self.add_buffer(Buffer { width, rows_each: top_k, ..self.buffers[value.0] }));
                }
                Kernel::Experts(experts)
            }
            Op::Rope { x, rope } => {
                inputs.push(self.cos_sin(rope, self.program.origin(*x)));
                Kernel::Rowwise(Rowwise::Rope { head_dim: rope.head_dim })
            }
            Op::Rotate { cos_sin, .. } => Kernel::Rowwise(Rowwise::Rope { head_dim: self.program.width(*cos_sin) }),
            Op::Norm { gain, eps, .. } => {
                Kernel::Rowwise(Rowwise::Norm { gains: gain.values(0..gain.rows), width: gain.cols, eps: *eps })
            }
            Op::LayerNorm { affine, .. } => Kernel::Rowwise(Rowwise::LayerNorm(affine.into())),
            Op::Activate { function, .. } => Kernel::Rowwise(Rowwise::Activate(*function)),
            Op::SwiGlu { .. } => Kernel::Rowwise(Rowwise::SwiGlu),
            Op::Add { .. } => Kernel::Rowwise(Rowwise::Add),
            Op::Mul { .. } => Kernel::Rowwise(Rowwise::Mul),
            Op::Scale { factor, .. } => Kernel::Rowwise(Rowwise::Scale(*factor)),
            Op::Clamp { bounds, .. } => {
                Kernel::Rowwise(Rowwise::Clamp { low: bounds.row(0)[0], high: bounds.row(0)[1] })
            }
            Op::ScaleRows { .. } => Kernel::Rowwise(Rowwise::ScaleRows),
            Op::CausalConv { weight, bias, .. } => {
                self.recurrent(value, Recurrent::CausalConv(CausalConv::new(weight, bias.as_ref())))
            }
            Op::GatedDelta { rule, .. } => self.recurrent(value, Recurrent::GatedDelta(GatedDelta::new(rule, None))),
            Op::Mamba { rule, skip, .. } => {
                self.recurrent(value, Recurrent::GatedDelta(GatedDelta::new(rule, Some(skip))))
            }
            Op::GroupNorm { groups, affine, .. } => Kernel::GroupNorm { groups: *groups, affine: affine.into() },
            Op::Modulate { .. } => Kernel::Modulate,
            Op::Join { .. } => Kernel::Join,
            Op::Gather { channel, table, .. } => Kernel::Gather { table: self.weights.place(table), channel: *channel },
            Op::Pool { reduction, .. } => Kernel::Pool(*reduction),
            Op::AllGather { cut, .. } => Kernel::AllGather(cut.clone()),
            Op::AllReduce { .. } => Kernel::AllReduce,
        };
        self.instructions.push(Instruction { name: op.name(), kernel, inputs, outputs });
    }

    /// How many ops of the same kind come before this one.
    fn earlier_alike(&self, value: Value) -> usize {
        self.program.ops()[..value.0].iter().filter(|op| op.name() == self.program[value].name()).count()
    }

    /// Those that the table of an `Embed` stands for.
    fn tokens(&self, embed: Value) -> Range<usize> {
        self.program.shard().map_or(0..usize::MAX, |shard| shard.tokens(embed))
    }

    fn recurrent(&self, value: Value, op: Recurrent) -> Kernel {
        let layer = self.program.ops()[..value.0].iter().filter(|op| op.state_len().is_some()).count();
        Kernel::Recurrent { layer, op }
    }

    fn add_buffer(&mut self, buffer: Buffer) -> usize {
        self.buffers.push(buffer);
        self.buffers.len() - 1
    }

    fn linear(&mut self, weight: &Weight, bias: Option<&Weight>) -> Linear {
        Linear { weight: self.weights.place(weight), bias: bias.map(|bias| bias.row(0)) }
    }

    /// The instruction that a linear op of `x` may join.
    fn linear_instruction(&mut self, x: Value) -> Option<&mut Instruction> {
        let index = *self.linears.get(&x).filter(|_| self.fusion == Fusion::On)?;
        Some(&mut self.instructions[index])
    }

    fn experts(&mut self, experts: &[Expert], activation: ExpertActivation, spread: Option<Spread>) -> Experts {
        let own = match (&spread, self.program.shard()) {
            (Some(Spread::Experts(owners)), Some(shard)) => owners.piece(shard.rank)[0].clone(),
            _ => 0..experts.len(),
        };
        let place = |expert: &Expert| expert.linears().map(|(weight, bias)| self.linear(weight, bias)).collect();
        Experts { linears: experts.iter().map(place).collect(), own, hidden: experts[0].up.rows, activation, spread }
    }

    /// The buffer that has a rope's cosines and sines for the rows of `origin`.
    fn cos_sin(&mut self, rope: &Arc<Rope>, origin: Value) -> usize {
        let is_equal = |(known, buffer): &&(Arc<Rope>, usize)| known == rope && self.buffers[*buffer].origin == origin;
        if let Some(&(_, buffer)) = self.cos_sins.iter().find(is_equal).filter(|_| self.fusion == Fusion::On) {
            return buffer;
        }
        let buffer = self.add_buffer(Buffer { width: 2 * rope.frequencies.len(), origin, rows_each: 1 });
        let kernel = Kernel::CosSin(rope.clone());
        self.instructions.push(Instruction { name: "rope", kernel, inputs: Vec::new(), outputs: vec![buffer] });
        self.cos_sins.push((rope.clone(), buffer));
        buffer
    }
}
