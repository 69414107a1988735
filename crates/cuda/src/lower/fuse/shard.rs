//! The nodes of a shard. Fusions decide how a token is rounded, so the rules run on the whole program, and each of its
//! nodes is then given this rank's values and weights.

use std::collections::HashMap;
use std::ptr;

use anyhow::{Context, Result, ensure};
use tokmill_program::shard::{Cut, Shard};
use tokmill_program::{Format, Kv, Op, Program, Value, Weight};

use super::Rules;
use crate::lower::node::{Addend, Epilogue, ExpertMlp, Heads, Lookup, Mixture, Node, SharedExpert};
use crate::lower::parts::{GateAndUp, Linear};

const REMEDY: &str = "choose a smaller --tensor-parallel-size";

pub struct ShardRules<'p> {
    program: &'p Program,
    shard: &'p Shard,
    whole: Rules<'p>,
    /// For each value of the whole program, the one that computes this rank's piece. That of an `Embed` is its `AllReduce`.
    own: Vec<Value>,
    /// This rank's piece of each weight of the whole program, by that one's address.
    weights: HashMap<*const Weight, &'p Weight>,
}

impl<'p> ShardRules<'p> {
    pub fn new(program: &'p Program, shard: &'p Shard, whole: Rules<'p>) -> Result<Self> {
        let mut own: Vec<Value> = shard.whole.values().map(|value| shard.op_for(value)).collect();
        let mut weights = HashMap::new();
        for (op, own) in shard.whole.ops().iter().zip(&own) {
            for (whole, piece) in op.weights().into_iter().zip(program[*own].weights()) {
                ensure!(
                    keeps_its_kernel(whole, piece),
                    "the ranks would part the FP8 blocks of {}; {REMEDY}",
                    whole.name
                );
                weights.insert(ptr::from_ref(whole), piece);
            }
        }
        for sum in program.values().filter(|&value| matches!(program[value], Op::AllReduce { .. })) {
            own[shard.parts[sum.0].of.0] = sum;
        }
        Ok(Self { program, shard, whole, own, weights })
    }

    pub fn node(&self, value: Value) -> Result<Node<'p>> {
        let of = self.shard.parts[value.0].of;
        if self.own[of.0] != value {
            // It only moves a value.
            return Ok(Node::Alone);
        }
        let node = self.whole.node(of);
        let outer = self.whole.inputs(of, &node);
        let (name, ranks) = (self.shard.whole[of].name(), self.shard.ranks);
        self.translate(value, node, &outer).with_context(|| {
            format!("the cuda platform cannot cut op {} ({name}) for {ranks} ranks and keep its bits; {REMEDY}", of.0)
        })
    }

    /// `outer` are the whole node's inputs. It fails if the shard moves a value that lies inside the node.
    fn translate(&self, value: Value, node: Node<'p>, outer: &[Value]) -> Option<Node<'p>> {
        let own = |whole: Value| self.own[whole.0];
        Some(match node {
            Node::Alone => Node::Alone,
            Node::Embed(Lookup { op, factor, positions, norm }) => Node::Embed(Lookup {
                op: self.shard.op_for(op),
                factor,
                positions: positions.map(|table| self.weight(table)),
                norm: norm.map(own),
            }),
            Node::Matmul { x, epilogue } => {
                let linear = |whole| Some(self.linear(whole)).filter(|it| it.weight.rows == self.program.width(value));
                let epilogue = match epilogue {
                    Epilogue::Bf16(GateAndUp { gate, up }, activation) => {
                        let gate = if let Some(gate) = gate { Some(linear(gate)?) } else { None };
                        Epilogue::Bf16(GateAndUp { gate, up: linear(up)? }, activation)
                    }
                    Epilogue::F32(whole, factor) => Epilogue::F32(linear(whole)?, factor),
                    Epilogue::Residual(whole, addend) => {
                        Epilogue::Residual(linear(whole)?, self.addend(value, addend)?)
                    }
                };
                let mut reads = self.reads(value, outer).into_iter();
                Node::Matmul { x: reads.find(|&read| self.of(read) == x && self.cut(read).is_whole())?, epilogue }
            }
            Node::Experts { mixture, addend } => {
                let addend = if let Some(addend) = addend { Some(self.addend(value, addend)?) } else { None };
                Node::Experts { mixture: self.mixture(value, mixture)?, addend }
            }
            Node::Attention(heads) => Node::Attention(self.heads(value, heads, outer)?),
            Node::CausalConv { x, taps, activation } => {
                Node::CausalConv { x: self.find(value, x, outer)?, taps: self.linear(taps), activation }
            }
            Node::FoldedNorm { x, selects } => Node::FoldedNorm { x: own(x), selects },
        })
    }

    fn addend(&self, sum: Value, Addend { to, factor, norm }: Addend) -> Option<Addend> {
        let to = self.program[sum].inputs().into_iter().find(|&input| self.of(input) == to)?;
        keeps_fours(self.cut(sum)).then_some(Addend { to, factor, norm: norm.map(|norm| self.own[norm.0]) })
    }

    fn mixture(&self, value: Value, Mixture { op, shared }: Mixture<'p>) -> Option<Mixture<'p>> {
        let op = self.own[op.0];
        let shared = shared.map(|SharedExpert { mlp: ExpertMlp { first, down }, routers }| {
            let first = GateAndUp { gate: first.gate.map(|gate| self.linear(gate)), up: self.linear(first.up) };
            let routers = routers.map(|both| both.map(|router| self.linear(router)));
            SharedExpert { mlp: ExpertMlp { first, down: self.linear(down) }, routers }
        });
        let is_cut_as_usual = |SharedExpert { mlp: ExpertMlp { first, down }, .. }: SharedExpert| {
            let inner = Cut::of_channels(down.weight.cols, self.shard.ranks).len(self.shard.rank);
            let mut firsts = first.gate.iter().chain([&first.up]);
            down.weight.rows == self.program.width(value) && firsts.all(|linear| linear.weight.rows == inner)
        };
        let fits = self.cut(op) == self.cut(value) || self.cut(op).is_whole() && keeps_fours(self.cut(value));
        (fits && shared.is_none_or(is_cut_as_usual)).then_some(Mixture { op, shared })
    }

    fn heads(&self, value: Value, whole: Heads<'p>, outer: &[Value]) -> Option<Heads<'p>> {
        let op @ Op::Attention { shape, kv, .. } = &self.program[value] else { unreachable!("the node is attention") };
        let inputs = op.inputs();
        let below = |input: usize, wanted: Value| self.find(inputs[input], wanted, outer);
        let kv = match whole.kv {
            Kv::Pair { k, v } => Kv::Pair { k: below(1, k)?, v: below(2, v)? },
            Kv::Latent { k } => Kv::Latent { k: below(1, k)? },
            Kv::Shared { .. } | Kv::Target { .. } => *kv,
        };
        let leads = if let Some([q, k]) = whole.leads { Some([below(0, q)?, below(1, k)?]) } else { None };
        let weight = |whole: Option<&Weight>| whole.map(|whole| self.weight(whole));
        let (sinks, gains) = (weight(whole.sinks), whole.gains.map(weight));
        Some(Heads { shape: *shape, sinks, q: below(0, whole.q)?, kv, leads, gains, ..whole })
    }

    /// The forms of the `outer` values that lie below a value, with no move on the way.
    fn reads(&self, value: Value, outer: &[Value]) -> Vec<Value> {
        if outer.contains(&self.of(value)) {
            vec![value]
        } else if self.own[self.of(value).0] == value {
            self.program[value].inputs().into_iter().flat_map(|input| self.reads(input, outer)).collect()
        } else {
            Vec::new()
        }
    }

    fn find(&self, value: Value, wanted: Value, outer: &[Value]) -> Option<Value> {
        self.reads(value, outer).into_iter().find(|&read| self.of(read) == wanted)
    }

    fn of(&self, value: Value) -> Value {
        self.shard.parts[value.0].of
    }

    fn cut(&self, value: Value) -> &Cut {
        &self.shard.parts[value.0].cut
    }

    fn weight(&self, whole: &Weight) -> &'p Weight {
        self.weights[&ptr::from_ref(whole)]
    }

    fn linear(&self, Linear { weight, bias }: Linear) -> Linear<'p> {
        Linear { weight: self.weight(weight), bias: bias.map(|bias| self.weight(bias)) }
    }
}

/// Whether each piece is one run that starts at a multiple of four channels, which a thread finishes together.
fn keeps_fours(cut: &Cut) -> bool {
    (0..cut.ranks()).all(|rank| matches!(cut.piece(rank), [run] if run.start.is_multiple_of(4)))
}

/// The FP8 matmul takes only blocks of a multiple of 16 rows.
fn keeps_its_kernel(whole: &Weight, piece: &Weight) -> bool {
    let (Format::Fp8(of_whole), Format::Fp8(of_piece)) = (&whole.format, &piece.format) else { return true };
    of_whole.cols >= whole.cols || of_whole.rows.is_multiple_of(16) == of_piece.rows.is_multiple_of(16)
}
