//! A model as a flat list of ops.

use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::caches::PAGE_TOKENS;
use crate::experts::Expert;
use crate::op::{Attention, Kv, Op, Slice, Value};
use crate::shard::{Shard, Spread};
use crate::weight::Weight;

/// Ops in execution order. A *decoder* has an [`Op::Embed`], and keeps KV from step to step. An *encoder* has
/// [`Op::Input`]s instead, and keeps nothing. Only a [draft head](crate::Head)'s decoder has both.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    ops: Vec<Op>,
    widths: Vec<usize>,
    origins: Vec<Value>,
    pub(crate) shard: Option<Arc<Shard>>,
}

impl Program {
    /// Appends an op. It panics if the op is not legal here, since the caller has already checked the checkpoint.
    ///
    /// Any op may read any earlier value whose width fits, with these exceptions:
    ///
    /// - `Select` and `Source` are for decoders. `GroupNorm`, `Modulate`, `Join` and `Conv` are for encoders.
    /// - So are `Gather` and `Pool`, whose ids and ranges are an `Input` itself, and a window that reaches both ways.
    /// - A decoder's values have a row for each token, for each selected token, or for each vector of the source.
    ///   An op reads one kind of rows, except that attention that is not causal takes its keys and values from the
    ///   source. `Rope`, `Positions`, `Attention`, `Route` and `Select` need the tokens' rows.
    /// - `AddEmbedding`, `CausalConv`, `GatedDelta` and `Mamba` need the tokens' rows too, in a decoder without a source.
    /// - Only `Experts` reads a `Route`.
    pub fn push(&mut self, op: Op) -> Value {
        let value = Value(self.ops.len());
        let (width, shapes_agree) = self.shape_of(&op);
        assert!(shapes_agree, "the shapes of op {} ({}) disagree", value.0, op.name());
        assert!(self.may_follow(&op), "op {} ({}) is not legal in this place", value.0, op.name());
        let origin = match op {
            Op::Embed { .. } | Op::Select { .. } => self.first(|other| other.name() == op.name()).unwrap_or(value),
            Op::Input { .. } => self.first(|op| matches!(op, Op::Embed { .. })).unwrap_or(value),
            Op::Join { .. } | Op::Conv { .. } => value,
            _ => op.inputs().first().map_or(value, |x| self.origin(*x)),
        };
        self.origins.push(origin);
        self.widths.push(width);
        self.ops.push(op);
        value
    }

    /// The width of an op's result, and whether its inputs and weights fit each other.
    fn shape_of(&self, op: &Op) -> (usize, bool) {
        let of = |value: &Value| self.width(*value);
        match op {
            Op::Embed { table } => (table.cols, true),
            Op::AddEmbedding { x, part } => (of(x), *part > 0 && of(x) == self.embedding_width()),
            Op::Norm { x, gain, .. } => (of(x), of(x).is_multiple_of(gain.rows * gain.cols)),
            Op::Linear { x, weight, bias } => {
                (weight.rows, of(x) == weight.cols && bias.as_ref().is_none_or(|bias| bias.cols == weight.rows))
            }
            Op::Rope { x, rope } => {
                let pairs = rope.frequencies.len();
                let has_axes = rope.axes.is_empty() || rope.axes.len() == pairs;
                (of(x), of(x).is_multiple_of(rope.head_dim) && 2 * pairs <= rope.head_dim && has_axes)
            }
            Op::HeadLinear { x, matrices } => {
                let (rows, cols) = matrices.first().map_or((0, 0), |first| (first.rows, first.cols));
                let are_alike = matrices.iter().all(|matrix| (matrix.rows, matrix.cols) == (rows, cols));
                (matrices.len() * rows, are_alike && of(x) == matrices.len() * cols)
            }
            Op::Concat { slices, heads } => {
                let fits =
                    |Slice { x, channels }: &Slice| of(x).is_multiple_of(*heads) && channels.end <= of(x) / heads;
                let width = heads * slices.iter().map(|slice| slice.channels.len()).sum::<usize>();
                (width, width > 0 && slices.iter().all(fits))
            }
            Op::Attention { q, kv, shape, sinks } => {
                let Attention { heads, kv_heads, head_dim, value_dim, is_latent, .. } = *shape;
                let has_kv = match kv {
                    Kv::Pair { k, v } => !is_latent && [of(k), of(v)] == [kv_heads * head_dim, kv_heads * value_dim],
                    Kv::Latent { k } => is_latent && kv_heads == 1 && of(k) == head_dim && value_dim <= head_dim,
                    Kv::Shared { attention } => match self[*attention] {
                        Op::Attention { kv: Kv::Pair { .. } | Kv::Latent { .. }, shape: own, .. } => {
                            own.causal && *shape == Attention { heads, scale: shape.scale, ..own }
                        }
                        _ => false,
                    },
                    Kv::Target { .. } => shape.causal,
                };
                let has_sinks = sinks.as_ref().is_none_or(|sinks| sinks.cols == heads);
                (heads * value_dim, has_kv && has_sinks && heads.is_multiple_of(kv_heads) && of(q) == heads * head_dim)
            }
            Op::SwiGlu { gate: a, up: b }
            | Op::Add { a, b }
            | Op::Mul { a, b }
            | Op::Modulate { x: a, by: b }
            | Op::Join { a, b } => (of(a), of(a) == of(b)),
            Op::CausalConv { x, weight, bias } => {
                (of(x), of(x) == weight.rows && weight.cols > 1 && bias.as_ref().is_none_or(|bias| bias.cols == of(x)))
            }
            Op::GatedDelta { qkv, rule, .. } | Op::Mamba { qkv, rule, .. } => {
                let (shape, inputs, weights) = (rule.shape, op.inputs(), op.weights());
                let mut by_head = inputs[1..].iter().map(of).chain(weights.iter().map(|weight| weight.cols));
                let has_gates = by_head.all(|width| width == shape.value_heads);
                let has_heads = of(qkv) == 2 * shape.key_width() + shape.value_width();
                (shape.value_width(), has_gates && has_heads && shape.value_heads.is_multiple_of(shape.key_heads))
            }
            Op::ScaleRows { x, by } => (of(x), of(by) == 1),
            Op::Clamp { x, bounds } => (of(x), (bounds.rows, bounds.cols) == (1, 2)),
            Op::Scale { x, .. } | Op::Select { x } | Op::Activate { x, .. } => (of(x), true),
            Op::Route { logits, top_k, router, .. } => {
                let has_weights = op.weights().iter().all(|weight| weight.cols == of(logits));
                let has_groups = router.groups.is_none_or(|groups| groups.allow(of(logits), *top_k));
                (2 * top_k, has_weights && has_groups && (1..=of(logits)).contains(top_k))
            }
            Op::Experts { x, experts, activation, .. } => {
                let inner = experts.first().map_or(0, |first| first.up.rows);
                let shapes = &[(inner, of(x)), (inner, of(x)), (of(x), inner)][usize::from(!activation.is_gated())..];
                let fits = |expert: &Expert| {
                    let biases = expert.biases.iter().map(|bias| bias.cols);
                    let has_biases = experts[0].biases.is_empty() && expert.biases.is_empty()
                        || biases.eq(expert.matrices().map(|matrix| matrix.rows));
                    has_biases && expert.matrices().map(|matrix| (matrix.rows, matrix.cols)).eq(shapes.iter().copied())
                };
                (of(x), experts.iter().all(fits))
            }
            Op::Input { width } | Op::Source { width, .. } => (*width, true),
            Op::Positions { x, table } => (of(x), of(x) == table.cols),
            Op::LayerNorm { x, affine } => (of(x), of(x) == affine.gain.cols),
            Op::GroupNorm { x, groups, affine } => (of(x), of(x) == affine.gain.cols && of(x).is_multiple_of(*groups)),
            Op::Rotate { x, cos_sin } => (of(x), of(x).is_multiple_of(of(cos_sin)) && of(cos_sin).is_multiple_of(2)),
            Op::Conv { x, weight, window, .. } => (weight.rows, of(x) * window.taps() == weight.cols),
            Op::Gather { ids, channel, table } => (table.cols, *channel < of(ids)),
            Op::Pool { ranges, x, .. } => (of(x), of(ranges) == 2),
            Op::AllGather { x, cut } => (cut.width(), (0..cut.ranks()).any(|rank| cut.len(rank) == of(x))),
            Op::AllReduce { x } => (of(x), true),
            Op::ShardedExperts { x, experts, spread, .. } => {
                let Expert { up, down, .. } = &experts[0];
                let inner = if let Spread::Channels(inner) = spread { inner.width() } else { up.rows };
                (down.rows, up.cols == of(x) && down.cols == inner)
            }
        }
    }

    fn may_follow(&self, op: &Op) -> bool {
        let inputs = op.inputs();
        let is_route = |value: &Value| matches!(self[*value], Op::Route { .. });
        let reads_routes_rightly = match op {
            Op::Experts { x, route, .. } | Op::ShardedExperts { x, route, .. } => !is_route(x) && is_route(route),
            _ => !inputs.iter().any(is_route),
        };
        let is_encoder = matches!(self.ops.first(), Some(Op::Input { .. }));
        let has_tokens = |value: &Value| matches!(self[self.origin(*value)], Op::Embed { .. });
        let has_source = |value: &Value| matches!(self[self.origin(*value)], Op::Source { .. });
        let has_its_rows = match op {
            Op::Input { .. } => self.source_len() == 0,
            Op::Embed { .. } => !is_encoder,
            Op::Source { .. } => !is_encoder && self.source_len() == 0 && !self.is_recurrent(),
            Op::AddEmbedding { .. } | Op::CausalConv { .. } | Op::GatedDelta { .. } | Op::Mamba { .. } => {
                inputs.iter().all(has_tokens) && self.source_len() == 0
            }
            Op::Select { x } => has_tokens(x),
            Op::GroupNorm { .. } | Op::Modulate { .. } | Op::Join { .. } | Op::Conv { .. } => is_encoder,
            Op::Gather { ids: given, .. } | Op::Pool { ranges: given, .. } => matches!(self[*given], Op::Input { .. }),
            Op::Attention { shape, .. } if shape.has_two_way_window() && !is_encoder => false,
            Op::Attention { q, kv: Kv::Shared { .. } | Kv::Target { .. }, .. } => has_tokens(q),
            _ if is_encoder => true,
            Op::Attention { q, shape, .. } if !shape.causal => has_tokens(q) && inputs[1..].iter().all(has_source),
            Op::Rope { .. } | Op::Positions { .. } | Op::Attention { .. } | Op::Route { .. } => {
                inputs.iter().all(has_tokens)
            }
            _ => inputs.iter().all(|input| self.origin(*input) == self.origin(inputs[0])),
        };
        reads_routes_rightly && has_its_rows
    }

    /// Drops the ops after a value, which becomes the output.
    pub fn end_at(&mut self, value: Value) {
        self.ops.truncate(value.0 + 1);
        self.widths.truncate(value.0 + 1);
        self.origins.truncate(value.0 + 1);
    }

    /// A decoder's embedding, which is that of its first [`Op::Embed`].
    pub fn table(&self) -> Option<&Weight> {
        self.ops.iter().find_map(|op| if let Op::Embed { table } = op { Some(table) } else { None })
    }

    /// The ops that every token of a decoder's pass goes through.
    pub fn before_select(&self) -> Self {
        let mut program = self.clone();
        self.first(|op| matches!(op, Op::Select { .. })).into_iter().for_each(|select| program.end_at(select));
        program
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Those of each op in turn, to replace them with others of their shapes.
    pub fn weights_mut(&mut self) -> impl Iterator<Item = &mut Weight> {
        self.ops.iter_mut().flat_map(Op::weights_mut)
    }

    /// The same ops, with only the [outline](Weight::outline) of each weight.
    pub fn outline(&self) -> Self {
        let mut outline = self.clone();
        outline.weights_mut().for_each(|weight| *weight = weight.outline());
        outline
    }

    /// What it is part of, if it is one rank's share of a program.
    pub fn shard(&self) -> Option<&Shard> {
        self.shard.as_deref()
    }

    /// Each op's result, in order.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.ops.len()).map(Value)
    }

    /// The result of the first op that passes a test.
    pub fn first(&self, test: impl Fn(&Op) -> bool) -> Option<Value> {
        self.ops.iter().position(test).map(Value)
    }

    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }

    /// The op that decides which rows a value has. In a decoder, that is the first `Embed`, the first `Select`, or `Source`.
    pub fn origin(&self, value: Value) -> Value {
        self.origins[value.0]
    }

    /// Whether a value has the rows that a [`Op::Pool`] makes.
    pub fn is_pooled(&self, value: Value) -> bool {
        self.first(|op| matches!(op, Op::Pool { ranges, .. } if *ranges == self.origin(value))).is_some()
    }

    /// The last op's result: a decoder's logits, which have the selected tokens' rows, or an encoder's result.
    pub fn output(&self) -> Value {
        Value(self.ops.len() - 1)
    }

    /// For each value, the ops that read it, in order. One that reads it twice is there twice.
    pub fn users(&self) -> Vec<Vec<Value>> {
        let mut users = vec![Vec::new(); self.ops.len()];
        for user in self.values() {
            for input in self[user].inputs() {
                users[input.0].push(user);
            }
        }
        users
    }

    /// The width of its first [`Op::Embed`], and so of the vectors that may stand in for tokens. An encoder has 0.
    pub fn embedding_width(&self) -> usize {
        self.first(|op| matches!(op, Op::Embed { .. })).map_or(0, |embed| self.width(embed))
    }

    /// How many such vectors a token brings: one for `Embed`, and those that `AddEmbedding` reads.
    pub fn embedding_parts(&self) -> usize {
        let part = |op: &Op| if let Op::AddEmbedding { part, .. } = op { *part } else { 0 };
        1 + self.ops.iter().map(part).fold(0, usize::max)
    }

    /// The rows of its [`Op::Source`], or 0.
    pub fn source_len(&self) -> usize {
        self.ops.iter().find_map(|op| if let Op::Source { len, .. } = op { Some(*len) } else { None }).unwrap_or(0)
    }

    /// The position in a row of its first token of text.
    pub fn text_start(&self) -> usize {
        self.source_len().next_multiple_of(PAGE_TOKENS)
    }

    /// Whether the tokens of an embedding see each other both ways in any layer.
    pub fn has_bidirectional_embeddings(&self) -> bool {
        self.attentions().any(|shape| shape.bidirectional_embeddings)
    }

    /// Whether it is a draft head's decoder whose attention is all of [`Kv::Target`], so that it has no cache.
    pub fn reads_target_cache(&self) -> bool {
        self.first(|op| matches!(op, Op::Attention { kv: Kv::Target { .. }, .. })).is_some()
    }

    /// Whether any op has a state.
    pub fn is_recurrent(&self) -> bool {
        self.ops.iter().any(|op| op.state_len().is_some())
    }

    /// The attention ops in order. In a decoder these are its *layers*.
    pub fn attentions(&self) -> impl Iterator<Item = Attention> {
        self.ops.iter().filter_map(|op| if let Op::Attention { shape, .. } = op { Some(*shape) } else { None })
    }

    /// For each attention op, the index among them of the one that stores its keys and values: usually its own.
    pub fn cache_owners(&self) -> Vec<usize> {
        let layers: Vec<_> = self.values().filter(|&value| matches!(self[value], Op::Attention { .. })).collect();
        let owner = |&layer: &Value| match self[layer] {
            Op::Attention { kv: Kv::Shared { attention }, .. } => attention,
            _ => layer,
        };
        layers.iter().map(|layer| layers.partition_point(|&other| other < owner(layer))).collect()
    }
}

impl Index<Value> for Program {
    type Output = Op;

    fn index(&self, value: Value) -> &Op {
        &self.ops[value.0]
    }
}
