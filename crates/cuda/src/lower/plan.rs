//! Lowers a program, decoder or encoder, to a plan: steps in order, and an address for every buffer and weight.

use std::ops::Index;

use anyhow::Result;
use tokmill_program::shard::Shard;
use tokmill_program::{Attention, Op, Program, Value};
use tokmill_runtime::Precision;
use tokmill_runtime::buffers::{self, Need};
use tokmill_runtime::head::Keys;

use super::arena::Arena;
use super::attention::{Attentions, is_by_matmuls};
use super::buffer::{Buffer, BufferId, Form};
use super::builder::{Builder, Kind, Settings};
use super::fuse::{Rules, ShardRules};
use super::heads::HeadLayout;
use super::matmuls::{Matmuls, Residual};
use super::matrices::{Matrix, Placer, Transfers, WeightMemory};
use super::node::{Addend, Epilogue, Node};
use super::recurrent::StateBytes;
use super::steps::{Attend, Step};
use super::updates::{AdapterSlots, UpdatedMatrix};
use crate::abi::{Ptr, Target};

/// A decoder's step runs its ops in three phases, by the rows that they have. An encoder has only the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Source,
    Tokens,
    Picks,
}

/// What the first `embed` of a step prepares for all layers.
pub struct Prologue {
    pub squares: BufferId,
    pub norms: usize,
    pub cos_sin: BufferId,
    /// For each pair of each rope.
    pub frequencies: Ptr<f32>,
    pub rope_scales: Ptr<f32>,
    pub axes: Ptr<f32>,
}

pub struct Plan {
    pub target: Target,
    pub kv: Precision,
    pub keys: Keys,
    /// In order of their phases.
    pub steps: Vec<(Phase, Step)>,
    /// The phase of each value.
    pub phases: Vec<Phase>,
    pub buffers: Vec<Buffer>,
    /// What is written before it runs: the inputs of an encoder or of a draft head, or a decoder's source.
    pub inputs: Vec<BufferId>,
    pub output: BufferId,
    /// See [`Settings::copies`].
    pub copies: Vec<BufferId>,
    pub prologue: Prologue,
    pub state: StateBytes,
    /// The length of each expert's queue. They are zero between layers.
    pub queue_lengths: Ptr<u32>,
    /// See [`Attentions::encoder_parts`].
    pub encoder_parts: Vec<(Attention, usize)>,
    /// Other weights fit the plan if they are placed like these.
    pub matrices: Vec<Matrix>,
    pub updated: Vec<UpdatedMatrix>,
}

impl Index<BufferId> for Plan {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }
}

impl Plan {
    /// It takes its addresses from `weights` and `scratch`, and adds to `transfers` what fills the first.
    pub fn new(
        program: &Program,
        settings: &Settings,
        weights: &mut WeightMemory,
        scratch: &mut Arena,
        transfers: &mut Transfers,
    ) -> Result<Self> {
        let Settings { target, kv, lossless_weights, .. } = *settings;
        let placer = Placer {
            memory: weights,
            target,
            precision: settings.weights,
            lossless_weights,
            transfers,
            matrices: Vec::new(),
            adapters: settings.adapters.map(|limits| AdapterSlots::new(program, limits, scratch)),
        };
        let mut builder = Builder::new(program, settings, placer);
        let (matmuls, attentions) = (Matmuls::new(&mut builder), Attentions::new(&mut builder));
        let mut lowering = Lowering { builder, matmuls, attentions, state: StateBytes::default() };

        let rules = rules_for(program, settings, |value| value);
        let nodes = schedule(program, &rules, settings)?;
        let phases: Vec<Phase> = program.values().map(|value| phase(program, value)).collect();
        // A read in a later phase comes after all those of the value's own.
        let mut last_reader = vec![(Phase::Source, 0); phases.len()];
        for (index, (value, node)) in nodes.iter().enumerate() {
            for input in rules.inputs(*value, node) {
                last_reader[input.0] = last_reader[input.0].max((phases[value.0], index));
            }
        }
        let mut is_stacked = vec![false; phases.len()];
        let mut copies = vec![None; settings.copies.len()];
        for (index, (value, node)) in nodes.iter().enumerate() {
            if is_stacked[value.0] {
                // An earlier matmul has computed it.
            } else if let Some(linears) = rules.projections(&nodes[index..]) {
                linears.iter().for_each(|(value, _)| is_stacked[value.0] = true);
                lowering.builder.projections(program[*value].inputs()[0], &linears);
            } else {
                lowering.lower(*value, node, rules.users(*value), |input| last_reader[input.0].1 == index)?;
            }
            for (copy, &(_, form)) in copies.iter_mut().zip(&settings.copies).filter(|(_, wanted)| wanted.0 == *value) {
                *copy = Some(lowering.builder.copy(*value, form));
            }
        }
        let copies = copies.into_iter().map(|copy| copy.expect("each has a node")).collect();

        let Lowering { mut builder, matmuls, attentions, state } = lowering;
        let output = builder.in_form(program.output(), Form::Plain);
        let written = program.values().filter(|value| matches!(program[*value], Op::Input { .. } | Op::Source { .. }));
        let inputs = written.map(|value| builder.in_form(value, Form::Plain)).collect();
        let pairs = || attentions.ropes.iter().flat_map(|rope| rope.frequencies.iter().map(|&it| (it, rope.scale)));
        let prologue = Prologue {
            squares: matmuls.squares,
            norms: matmuls.norms,
            cos_sin: attentions.cos_sin,
            frequencies: builder.placer.vector(pairs().map(|pair| pair.0).collect()),
            rope_scales: builder.placer.vector(pairs().map(|pair| pair.1).collect()),
            axes: builder.axes(&Vec::from_iter(attentions.ropes.iter().map(|rope| &**rope))),
        };
        let mut steps: Vec<_> = builder.steps.into_iter().map(|(origin, step)| (phases[origin.0], step)).collect();
        // The first `embed` prepares for all other steps, of which a draft head may have had some before it.
        if let Some(first) = steps.iter().position(|(_, step)| matches!(step, Step::Embed(_))) {
            steps[..=first].rotate_right(1);
        }
        steps.sort_by_key(|(phase, _)| *phase);
        let Placer { matrices, adapters, .. } = builder.placer;
        let updated = adapters.map_or(Vec::new(), |slots| slots.matrices);
        let buffers = builder.buffers;
        let mut plan = Self {
            target,
            kv,
            keys: settings.keys(),
            steps,
            phases,
            buffers,
            inputs,
            output,
            copies,
            prologue,
            state,
            queue_lengths: scratch.take(matmuls.experts),
            encoder_parts: attentions.encoder_parts,
            matrices,
            updated,
        };
        plan.place_buffers(scratch);
        Ok(plan)
    }

    fn place_buffers(&mut self, scratch: &mut Arena) {
        let mut lives = vec![(usize::MAX, 0); self.buffers.len()];
        let mut touch = |buffer: BufferId, step: usize| {
            let owner = self[buffer].view.map_or(buffer, |(within, _)| within);
            let (first, last) = &mut lives[owner.0];
            (*first, *last) = (step.min(*first), step.max(*last));
        };
        for (index, (_, step)) in self.steps.iter().enumerate() {
            step.buffers().into_iter().for_each(|buffer| touch(buffer, index));
        }
        for &buffer in self.inputs.iter().chain(&self.copies).chain([&self.prologue.squares, &self.prologue.cos_sin]) {
            touch(buffer, 0);
        }
        for &buffer in self.copies.iter().chain([&self.output]) {
            touch(buffer, self.steps.len());
        }
        let need =
            |(buffer, (first, last)): (&Buffer, (usize, usize))| Need { bytes: buffer.bytes, life: first..=last };
        let placement = buffers::place(&self.buffers.iter().zip(lives).map(need).collect::<Vec<_>>(), Arena::ALIGNMENT);
        let base = scratch.take::<u8>(placement.bytes);
        for (index, buffer) in self.buffers.iter_mut().enumerate() {
            buffer.address = base.at(placement.offsets[buffer.view.map_or(index, |(within, _)| within.0)]).0;
        }
    }

    pub fn steps_of(&self, phase: Phase) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |(own, _)| *own == phase).map(|(_, step)| step)
    }

    pub fn head_layout(&self, shape: &Attention) -> HeadLayout {
        HeadLayout::new(shape, self.keys, self.kv, self.target)
    }

    /// A decoder's embedding.
    pub fn table(&self) -> Option<Matrix> {
        let table = |step: &Step| if let Step::Embed(it) = step { it.takes_vectors.then_some(it.table) } else { None };
        self.steps_of(Phase::Tokens).find_map(table)
    }

    /// In the order of their layers.
    pub fn attentions(&self) -> Vec<Attend> {
        let attend = |(_, step): &(Phase, Step)| if let Step::Attend(attend) = step { Some(*attend) } else { None };
        let mut all: Vec<Attend> = self.steps.iter().filter_map(attend).collect();
        all.sort_by_key(|attend| attend.layer);
        all
    }
}

pub fn phase(program: &Program, value: Value) -> Phase {
    match program[program.origin(value)] {
        Op::Source { .. } => Phase::Source,
        Op::Select { .. } => Phase::Picks,
        _ => Phase::Tokens,
    }
}

/// `in_program` gives the value of `program` that stands for a copied one.
fn rules_for<'p>(program: &'p Program, settings: &'p Settings, in_program: impl Fn(Value) -> Value) -> Rules<'p> {
    // No reply depends on how a head is fused.
    let pinned = settings.copies.iter().filter(|_| settings.of_head.is_some()).map(|&(value, _)| in_program(value));
    Rules::new(program, settings.fusion, settings.target_layers(), pinned.collect())
}

/// Every node that an unused or a copied value needs, the output among them, each right after its inputs. That keeps row-wise
/// ops together, and values short-lived.
fn schedule<'p>(program: &'p Program, rules: &Rules<'p>, settings: &'p Settings) -> Result<Vec<(Value, Node<'p>)>> {
    let of_shard = |shard: &'p Shard| {
        ShardRules::new(program, shard, rules_for(&shard.whole, settings, |value| shard.parts[value.0].of))
    };
    let of_shard = program.shard().map(of_shard).transpose()?;
    let is_wanted = |&value: &Value| rules.is_unused(value) || settings.copies.iter().any(|copy| copy.0 == value);
    let mut nodes = Vec::new();
    let mut is_done = vec![false; program.ops().len()];
    let mut wanted: Vec<Value> = program.values().rev().filter(is_wanted).collect();
    while let Some(&value) = wanted.last() {
        let node = match &of_shard {
            Some(rules) => rules.node(value)?,
            None if is_by_matmuls(program, value, settings.kind) => rules.unfused(value),
            None => rules.node(value),
        };
        match rules.inputs(value, &node).into_iter().find(|input| !is_done[input.0]) {
            Some(input) => wanted.push(input),
            None => {
                wanted.pop();
                is_done[value.0] = true;
                nodes.push((value, node));
            }
        }
    }
    Ok(nodes)
}

struct Lowering<'a> {
    builder: Builder<'a>,
    matmuls: Matmuls,
    attentions: Attentions,
    state: StateBytes,
}

impl Lowering<'_> {
    /// `is_last_read` tells whether no later node reads an input.
    fn lower(
        &mut self,
        value: Value,
        node: &Node,
        users: &[Value],
        is_last_read: impl Fn(Value) -> bool,
    ) -> Result<()> {
        let b = &mut self.builder;
        let residual = |addend: Addend| Residual { addend, in_place: is_last_read(addend.to) };
        match *node {
            Node::Alone => return self.lower_op(value, users),
            Node::Embed(lookup) => self.matmuls.embed(b, value, lookup),
            Node::Matmul { x, ref epilogue } => {
                let in_place = matches!(*epilogue, Epilogue::Residual(_, addend) if is_last_read(addend.to));
                self.matmuls.linear(b, value, x, epilogue, in_place);
            }
            Node::Experts { mixture, addend } => self.matmuls.experts(b, value, mixture, addend.map(residual))?,
            Node::Attention(ref heads) => self.attentions.lower(b, value, heads)?,
            Node::CausalConv { x, taps, activation } => self.state.causal_conv(b, value, x, taps, activation)?,
            Node::FoldedNorm { x, selects } => {
                if selects {
                    b.select_folded(value);
                }
                b.gather_folded(value, x);
            }
        }
        Ok(())
    }

    fn lower_op(&mut self, value: Value, users: &[Value]) -> Result<()> {
        let b = &mut self.builder;
        match b.program[value] {
            Op::Input { .. } | Op::Source { .. } => _ = b.result(value, Form::Plain),
            Op::AddEmbedding { x, part } => b.add_embedding(value, x, part),
            Op::Norm { x, ref gain, eps } => b.norm(value, x, gain, eps),
            Op::LayerNorm { x, ref affine } => b.layer_norm(value, x, affine),
            Op::GroupNorm { x, groups, ref affine } => {
                let Kind::Encoder(items) = b.settings.kind else { unreachable!("only encoders have group norms") };
                b.group_norm(value, x, groups, affine, items);
            }
            Op::Activate { function, .. } => b.activate(value, function),
            Op::SwiGlu { .. } => b.elementwise(value, |x| format!("silu({}) * {}", x[0], x[1])),
            Op::Add { .. } => b.elementwise(value, |x| x.join(" + ")),
            Op::Mul { .. } => b.elementwise(value, |x| x.join(" * ")),
            Op::Scale { factor, .. } => b.elementwise(value, |x| format!("{} * {factor:e}f", x[0])),
            Op::Clamp { x, ref bounds } => b.clamp(value, x, bounds),
            Op::Positions { x, ref table } => b.positions(value, x, table),
            Op::ScaleRows { x, by } => b.scale_rows(value, x, by),
            Op::GatedDelta { qkv, decay, strength, ref rule } => {
                self.state.gated_delta(b, value, [qkv, decay, strength], rule, None)?
            }
            Op::Mamba { qkv, step, ref rule, ref skip } => {
                self.state.gated_delta(b, value, [qkv, step, step], rule, Some(skip))?
            }
            Op::HeadLinear { x, ref matrices } => b.head_linear(value, x, matrices),
            Op::Concat { ref slices, heads } => b.concat(value, slices, heads)?,
            Op::Modulate { x, by } => b.modulate(value, x, by),
            Op::Rope { .. } => b.rope(value),
            Op::Rotate { x, cos_sin } => b.rotate(value, x, cos_sin),
            Op::Select { x } => b.select(value, x),
            Op::Join { a, b: second } => b.join(value, [a, second]),
            Op::Conv { .. } => b.conv(value),
            Op::Gather { ids, channel, ref table } => b.gather(value, ids, channel, table),
            Op::Pool { ranges, x, reduction } => b.pool(value, ranges, x, reduction),
            Op::AllGather { x, ref cut } => b.all_gather(value, x, cut, users),
            // Experts route for themselves, so this is a route that nothing follows.
            Op::Route { .. } => {}
            Op::Embed { .. }
            | Op::Linear { .. }
            | Op::Attention { .. }
            | Op::AllReduce { .. }
            | Op::Experts { .. }
            | Op::ShardedExperts { .. }
            | Op::CausalConv { .. } => {
                unreachable!("these have nodes of their own")
            }
        }
        Ok(())
    }
}
