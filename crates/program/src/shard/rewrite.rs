//! Emits one rank's ops. Every choice here is the same on all ranks, so they all gather at the same places.

use std::sync::Arc;

use super::cut::Cut;
use super::heads::Heads;
use super::hints::{channel_wise, hints};
use super::{Part, Shard, Split, Spread};
use crate::{Expert, Op, Program, Slice, Value, Weight};

/// The shard, and where it has each `kept` value in the cut that is asked for. Its output is whole.
pub(super) fn rewrite(
    split: Split,
    rank: usize,
    whole: &Program,
    sparse_layers: &[usize],
    kept: &[(Value, Cut)],
) -> (Program, Vec<Value>) {
    let mut layers = 0..;
    let heads_of = |op: &Op| {
        let layer = matches!(op, Op::Attention { .. }).then(|| layers.next()).flatten();
        Heads::of(op, split.ranks, layer.is_some_and(|layer| sparse_layers.contains(&layer)))
    };
    let heads: Vec<_> = whole.ops().iter().map(heads_of).collect();
    let mut rewriter = Rewriter {
        split,
        rank,
        whole,
        hints: hints(whole, split.ranks, &heads, kept),
        shard: Program::default(),
        parts: Vec::new(),
        forms: vec![Vec::new(); whole.ops().len()],
    };
    for value in whole.values() {
        match &heads[value.0] {
            Some(heads) => rewriter.emit_heads(value, heads),
            None => rewriter.emit(value),
        }
        for (_, cut) in kept.iter().filter(|(kept, _)| *kept == value) {
            rewriter.take(value, cut);
        }
    }
    rewriter.take_whole(whole.output());
    let kept = kept.iter().map(|(value, cut)| rewriter.take(*value, cut)).collect();

    let Rewriter { mut shard, parts, .. } = rewriter;
    shard.shard = Some(Arc::new(Shard { rank, ranks: split.ranks, whole: whole.outline(), parts }));
    (shard, kept)
}

struct Rewriter<'a> {
    split: Split,
    rank: usize,
    whole: &'a Program,
    hints: Vec<Option<Cut>>,
    shard: Program,
    parts: Vec<Part>,
    /// For each value of the whole program, those of the shard that have it, or a piece of it.
    forms: Vec<Vec<Value>>,
}

impl Rewriter<'_> {
    fn emit(&mut self, value: Value) {
        let ranks = self.split.ranks;
        let mut op = self.whole[value].clone();
        if let Some((inputs, run)) = channel_wise(&op) {
            return self.emit_channel_wise(value, &inputs, run);
        }
        match &mut op {
            Op::Embed { table } => {
                // By tokens, so that a table which is also the output head is held once.
                let cut = Cut::of_channels(table.rows, ranks);
                assert!(!cut.is_whole() || ranks == 1, "a table has a row for each rank");
                *table = table.select_rows(cut.piece(self.rank));
                let x = self.push(op, value, self.all_of(value));
                self.forms[value.0].clear();
                self.push(Op::AllReduce { x }, value, self.all_of(value));
            }
            Op::Linear { x, weight, bias } => {
                let cut = self.cut_of_product(value);
                *x = self.take_whole(*x);
                self.keep_outputs(&cut, weight, bias.as_mut());
                self.push(op, value, cut);
            }
            Op::HeadLinear { x, matrices } if matrices.len().is_multiple_of(ranks) => {
                let heads = Cut::even(matrices.len(), ranks);
                let cut = heads.times(matrices[0].rows);
                *x = self.take(*x, &heads.times(matrices[0].cols));
                *matrices = matrices[heads.piece(self.rank)[0].clone()].to_vec();
                self.push(op, value, cut);
            }
            Op::Concat { slices, heads } if heads.is_multiple_of(ranks) => {
                for Slice { x, .. } in slices {
                    *x = self.take(*x, &Cut::even(self.whole.width(*x), ranks));
                }
                *heads /= ranks;
                self.push(op, value, Cut::even(self.whole.width(value), ranks));
            }
            Op::Experts { x, route, experts, activation } => {
                let [x, route] = [*x, *route].map(|input| self.take_whole(input));
                let (spread, cut) = self.spread(value, experts);
                let experts = std::mem::take(experts);
                self.push(Op::ShardedExperts { x, route, experts, activation: *activation, spread }, value, cut);
            }
            _ => {
                for input in op.inputs_mut() {
                    *input = self.take_whole(*input);
                }
                self.push(op, value, self.all_of(value));
            }
        }
    }

    /// It works on pieces if it would otherwise have to gather one of its `inputs`.
    fn emit_channel_wise(&mut self, value: Value, inputs: &[Value], run: usize) {
        let mut op = self.whole[value].clone();
        let ungathered = inputs.iter().find(|&&input| self.find(input, &self.all_of(input)).is_none());
        let cut = ungathered.map(|input| self.parts[self.forms[input.0][0].0].cut.clone());
        // A state takes as many pages on every rank.
        let cut = cut.filter(|cut| cut.in_heads(run).is_some() && (op.state_len().is_none() || cut.has_equal_pieces()));
        let cut = cut.unwrap_or_else(|| self.all_of(value));

        for (index, input) in op.inputs_mut().into_iter().enumerate() {
            *input = if index < inputs.len() { self.take(*input, &cut) } else { self.take_whole(*input) };
        }
        match &mut op {
            Op::Norm { gain, .. } if gain.rows > 1 => {
                let runs = cut.in_heads(run).expect("it parts no run");
                let rows = runs.channels(self.rank).map(|run| run % gain.rows..run % gain.rows + 1);
                *gain = gain.select_rows(&rows.collect::<Vec<_>>());
            }
            Op::CausalConv { weight, bias, .. } => self.keep_outputs(&cut, weight, bias.as_mut()),
            _ => {}
        }
        self.push(op, value, cut);
    }

    fn emit_heads(&mut self, value: Value, heads: &Heads) {
        let mut op = self.whole[value].clone();
        let (inputs, cut) = heads.cuts(&op);
        for (index, input) in op.inputs_mut().into_iter().enumerate() {
            *input = match inputs.get(index) {
                Some((_, cut)) => self.take(*input, cut),
                // The attention whose keys it shares.
                None => self.forms[input.0][0],
            };
        }
        // Each has a value for each head.
        for vector in op.weights_mut() {
            *vector = vector.select_values(heads.heads.piece(self.rank));
        }
        let counts = (heads.heads.len(self.rank), heads.groups.len(self.rank));
        match &mut op {
            Op::Attention { shape, .. } => (shape.heads, shape.kv_heads) = counts,
            Op::GatedDelta { rule, .. } | Op::Mamba { rule, .. } => {
                (rule.shape.value_heads, rule.shape.key_heads) = counts
            }
            _ => unreachable!("{} has no heads", op.name()),
        }
        self.push(op, value, cut);
    }

    /// Leaves the rank's share of the experts. Returns how they are spread, and the cut of their result.
    fn spread(&self, value: Value, experts: &mut Vec<Expert>) -> (Spread, Cut) {
        let Split { ranks, expert_parallel } = self.split;
        if expert_parallel && experts.len() >= ranks {
            let owners = Cut::even(experts.len(), ranks);
            *experts = experts[owners.piece(self.rank)[0].clone()].to_vec();
            return (Spread::Experts(owners), self.all_of(value));
        }
        let inner = Cut::of_channels(experts[0].up.rows, ranks);
        let outer = self.cut_of_product(value);
        for Expert { gate, up, down, biases } in experts {
            let mut biases = biases.iter_mut();
            for matrix in gate.iter_mut().chain([up]) {
                self.keep_outputs(&inner, matrix, biases.next());
            }
            self.keep_outputs(&outer, down, biases.next());
        }
        (Spread::Channels(inner), outer)
    }

    fn cut_of_product(&self, value: Value) -> Cut {
        self.hints[value.0].clone().unwrap_or_else(|| Cut::of_channels(self.whole.width(value), self.split.ranks))
    }

    fn keep_outputs(&self, cut: &Cut, matrix: &mut Weight, bias: Option<&mut Weight>) {
        *matrix = matrix.select_rows(cut.piece(self.rank));
        if let Some(bias) = bias {
            *bias = bias.select_values(cut.piece(self.rank));
        }
    }

    fn all_of(&self, value: Value) -> Cut {
        Cut::whole(self.whole.width(value), self.split.ranks)
    }

    fn find(&self, value: Value, cut: &Cut) -> Option<Value> {
        self.forms[value.0].iter().copied().find(|form| self.parts[form.0].cut == *cut)
    }

    fn take_whole(&mut self, value: Value) -> Value {
        self.take(value, &self.all_of(value))
    }

    /// The rank's piece of a value of the whole program. If it has another piece, that is gathered and cut again.
    fn take(&mut self, value: Value, cut: &Cut) -> Value {
        if let Some(found) = self.find(value, cut) {
            return found;
        }
        let op = if cut.is_whole() {
            let x = self.forms[value.0][0];
            Op::AllGather { x, cut: self.parts[x.0].cut.clone() }
        } else {
            let x = self.take_whole(value);
            let slices = cut.piece(self.rank).iter().map(|run| Slice { x, channels: run.clone() });
            Op::Concat { slices: slices.collect(), heads: 1 }
        };
        self.push(op, value, cut.clone())
    }

    fn push(&mut self, op: Op, of: Value, cut: Cut) -> Value {
        let value = self.shard.push(op);
        assert_eq!(self.shard.width(value), cut.len(self.rank), "a piece of op {} has the wrong width", of.0);
        self.parts.push(Part { of, cut });
        self.forms[of.0].push(value);
        value
    }
}
