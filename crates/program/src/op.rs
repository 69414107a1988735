//! The ops of a program. Each yields a value of `[rows, width]`.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::shard::{Cut, Spread};
use crate::{Expert, ExpertActivation, Reduction, Rope, Router, Weight, Window};

/// The result of an op: its index in the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Value(pub usize);

/// [`Program::push`](crate::Program::push) says where each may stand.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    /// Each token's row of `table`. If a vector stands in for the token, a program's first `Embed` gives that vector, and any
    /// other the row of the runner's *placeholder* token.
    ///
    /// In a shard, `table` has only [some tokens](crate::shard::Shard::tokens), and any other gets -0. So does a vector,
    /// on all ranks but the first.
    Embed {
        table: Weight,
    },
    /// Adds to each token that a vector stands in for a further part of its embedding, counted from 1. Qwen's *DeepStack*.
    AddEmbedding {
        x: Value,
        part: usize,
    },
    /// RMS norm of each run of `gain.cols` channels: the whole row, or one head at a time. If `gain` has several rows,
    /// the runs take them in turn.
    Norm {
        x: Value,
        gain: Weight,
        eps: f32,
    },
    /// `x * weight^T + bias`.
    Linear {
        x: Value,
        weight: Weight,
        bias: Option<Weight>,
    },
    /// A `Linear` for each head: `x` is cut into as many equal parts as there are matrices, which are of one shape.
    HeadLinear {
        x: Value,
        matrices: Vec<Weight>,
    },
    /// Each input is cut into `heads` equal parts. A head of the result is a slice of that head of each, end to end.
    Concat {
        slices: Vec<Slice>,
        heads: usize,
    },
    /// Rotates each head by its token's position.
    Rope {
        x: Value,
        rope: Arc<Rope>,
    },
    /// A decoder stores `kv` in the row's pages, and attends to those. An encoder attends within each item.
    Attention {
        q: Value,
        kv: Kv,
        shape: Attention,
        /// One more score for each head, which `shape.scale` does not multiply. It takes its share of the softmax, and
        /// has no value.
        sinks: Option<Weight>,
    },
    /// Convolves each channel over a row's newest tokens. `weight` has a row for each channel, oldest token first.
    CausalConv {
        x: Value,
        weight: Weight,
        bias: Option<Weight>,
    },
    /// Linear attention by the gated delta rule. `qkv` has all queries, then all keys, then all values.
    /// `decay` and `strength` have a channel for each value head.
    GatedDelta {
        qkv: Value,
        decay: Value,
        strength: Value,
        rule: DeltaRule,
    },
    /// Mamba-2: the state and the decay of [`DeltaRule`], without its delta. `qkv` has C, B and x, which are taken as they
    /// are. `step` and `skip` have a channel for each value head. In f32:
    ///
    /// ```text
    /// dt = softplus(step + decay_bias)
    /// S = S * exp(-rate * dt) + k * (dt * v)^T
    /// result = S^T q + skip * v
    /// ```
    Mamba {
        qkv: Value,
        step: Value,
        rule: DeltaRule,
        skip: Weight,
    },
    /// `silu(gate) * up`.
    SwiGlu {
        gate: Value,
        up: Value,
    },
    Add {
        a: Value,
        b: Value,
    },
    /// `a * b`, channel by channel.
    Mul {
        a: Value,
        b: Value,
    },
    /// Multiplies each row by its one value in `by`.
    ScaleRows {
        x: Value,
        by: Value,
    },
    Scale {
        x: Value,
        factor: f32,
    },
    /// Limits each value to a range. `bounds` has two values, the lower one first. NaN stays NaN.
    Clamp {
        x: Value,
        bounds: Weight,
    },
    /// The `top_k` best experts as (expert, share) pairs, best first. Ties go to the lower expert. A share is the expert's
    /// score, which is usually a softmax over `logits`. With `normalize`, it is divided by the sum of the chosen scores.
    Route {
        logits: Value,
        top_k: usize,
        normalize: bool,
        router: Router,
    },
    /// The sum, in rank order, of each routed expert's result times its share.
    Experts {
        x: Value,
        route: Value,
        experts: Vec<Expert>,
        activation: ExpertActivation,
    },
    /// Keeps the tokens whose logits the step asks for. Later ops see those tokens alone.
    Select {
        x: Value,
    },

    /// An encoder's next input. In a [draft head](crate::Head), it has a row for each token.
    Input {
        width: usize,
    },
    /// What a decoder attends across to: the [`Embedding`](crate::Embedding) at a row's first `len` positions. The row's
    /// text starts on the next page, and counts its positions from there.
    Source {
        width: usize,
        len: usize,
    },
    /// Adds to each row the row of `table` for its position.
    Positions {
        x: Value,
        table: Weight,
    },
    LayerNorm {
        x: Value,
        affine: Affine,
    },
    /// The same over all of an item's rows, for each of `groups` runs of channels.
    GroupNorm {
        x: Value,
        groups: usize,
        affine: Affine,
    },
    Activate {
        x: Value,
        function: Activation,
    },
    /// Multiplies each row by its item's one row of `by`.
    Modulate {
        x: Value,
        by: Value,
    },
    /// As `Rope`, with each row's cosines and then its sines in `cos_sin`, which is as wide as a head.
    Rotate {
        x: Value,
        cos_sin: Value,
    },
    /// Each item's rows of `a`, and then those of `b`.
    Join {
        a: Value,
        b: Value,
    },
    /// `Linear` of the rows that a window covers, laid end to end.
    Conv {
        x: Value,
        weight: Weight,
        bias: Option<Weight>,
        window: Window,
    },
    /// For each row of the input `ids`, the row of `table` that one of its channels names. Past the last, that is the last.
    Gather {
        ids: Value,
        channel: usize,
        table: Weight,
    },
    /// Each row of the input `ranges` is a start and an end among its item's rows of `x`. Those are reduced to one.
    Pool {
        ranges: Value,
        x: Value,
        reduction: Reduction,
    },

    /// In a [shard](crate::shard): the whole value, of which each rank has its piece of `cut` in `x`.
    AllGather {
        x: Value,
        cut: Cut,
    },
    /// In a shard: the sum of every rank's `x`. Each term but one is -0, so the sum is exact in any order.
    AllReduce {
        x: Value,
    },
    /// In a shard: this rank's part of an `Experts`. The ranks exchange values in the middle of it, as `spread` says.
    ShardedExperts {
        x: Value,
        route: Value,
        experts: Vec<Expert>,
        activation: ExpertActivation,
        spread: Spread,
    },
}

/// Some channels of each head of a value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slice {
    pub x: Value,
    pub channels: Range<usize>,
}

/// An attention's keys and values.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kv {
    Pair {
        k: Value,
        v: Value,
    },
    /// For a shape that [`is_latent`](Attention::is_latent).
    Latent {
        k: Value,
    },
    /// Those that an earlier attention of a decoder has cached, in the same shape and with the same window. The op stores
    /// nothing. That attention counts as an input, since it must run first, but its result is not read.
    Shared {
        attention: Value,
    },
    /// In a [draft head](crate::Head): those of one of its target's attention ops, by its index among them.
    Target {
        layer: usize,
    },
}

/// `(x - mean) / sqrt(variance + eps) * gain + bias`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Affine {
    pub gain: Weight,
    pub bias: Weight,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
    Sigmoid,
    Silu,
    /// `max(x, 0)^2`.
    SquaredRelu,
    Tanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    /// The channels of a query, and of a key.
    pub head_dim: usize,
    /// The channels of a value, and so of a head's result.
    pub value_dim: usize,
    /// Multiplies `q . k` before the softmax.
    pub scale: f32,
    /// How many tokens a query sees up to its own, which is included. `None` is all. Without `causal`, it also sees as
    /// far ahead.
    pub window: Option<usize>,
    /// Without this, a query sees its item both ways, or all of its row's source.
    pub causal: bool,
    /// There is one KV head, and its value is the first `value_dim` channels of its key. So only the key is cached.
    pub is_latent: bool,
    /// In a decoder's causal attention, a token that an embedding stands in for also sees that embedding's later tokens.
    /// The window limits only how far back it sees.
    pub bidirectional_embeddings: bool,
}

impl Attention {
    /// Causal, with the usual scale, and values as wide as keys.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        let scale = (head_dim as f64).powf(-0.5) as f32;
        Self {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale,
            window: None,
            causal: true,
            is_latent: false,
            bidirectional_embeddings: false,
        }
    }

    /// The keys that the query at a position sees, but for later ones of its embedding. Without `causal`, there are `len`.
    pub fn sees(&self, position: usize, len: usize) -> Range<usize> {
        let window = self.window.unwrap_or(usize::MAX);
        let end = if self.causal { position + 1 } else { position.saturating_add(window).min(len) };
        (position + 1).saturating_sub(window)..end
    }

    /// Whether its window reaches both ways.
    pub fn has_two_way_window(&self) -> bool {
        !self.causal && self.window.is_some()
    }
}

/// Each value head has a matrix `S` of `key_dim` by `value_dim`, which starts as zero. A token's `q` and `k` are divided
/// by their lengths (with 1e-6 under the root), and `q` by the root of `key_dim` too. Then, in f32:
///
/// ```text
/// S = S * exp(-rate * softplus(decay + decay_bias))
/// S = S + k * (sigmoid(strength) * (v - S^T k))^T
/// result = S^T q
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeltaRule {
    pub shape: DeltaShape,
    /// Both have a value for each value head.
    pub rate: Weight,
    pub decay_bias: Weight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Value heads take the key heads in turn, as in GGUF files. Otherwise neighbours share one.
    pub heads_alternate: bool,
}

impl DeltaShape {
    /// The head whose query and key a value head uses.
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.heads_alternate {
            value_head % self.key_heads
        } else {
            value_head / (self.value_heads / self.key_heads)
        }
    }

    /// The channels of all queries, and of all keys.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }
}

impl Op {
    /// Without sinks.
    pub fn attention([q, k, v]: [Value; 3], shape: Attention) -> Self {
        Op::Attention { q, kv: Kv::Pair { k, v }, shape, sinks: None }
    }

    /// By a softmax alone.
    pub fn route(logits: Value, top_k: usize, normalize: bool) -> Self {
        Op::Route { logits, top_k, normalize, router: Router::default() }
    }

    /// With a SiLU gate.
    pub fn experts(x: Value, route: Value, experts: Vec<Expert>) -> Self {
        Op::Experts { x, route, experts, activation: ExpertActivation::SWIGLU }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Op::Embed { .. } => "embed",
            Op::AddEmbedding { .. } => "add embedding",
            Op::Norm { .. } => "norm",
            Op::Linear { .. } => "linear",
            Op::HeadLinear { .. } => "head linear",
            Op::Concat { .. } => "concat",
            Op::Rope { .. } => "rope",
            Op::Attention { .. } => "attention",
            Op::CausalConv { .. } => "causal conv",
            Op::GatedDelta { .. } => "gated delta",
            Op::Mamba { .. } => "mamba",
            Op::ScaleRows { .. } => "scale rows",
            Op::SwiGlu { .. } => "swiglu",
            Op::Add { .. } => "add",
            Op::Scale { .. } => "scale",
            Op::Clamp { .. } => "clamp",
            Op::Route { .. } => "route",
            Op::Experts { .. } => "experts",
            Op::Select { .. } => "select",
            Op::Input { .. } => "input",
            Op::Source { .. } => "source",
            Op::Positions { .. } => "positions",
            Op::LayerNorm { .. } => "layer norm",
            Op::GroupNorm { .. } => "group norm",
            Op::Activate { .. } => "activate",
            Op::Mul { .. } => "mul",
            Op::Modulate { .. } => "modulate",
            Op::Rotate { .. } => "rotate",
            Op::Join { .. } => "join",
            Op::Conv { .. } => "conv",
            Op::Gather { .. } => "gather",
            Op::Pool { .. } => "pool",
            Op::AllGather { .. } => "all gather",
            Op::AllReduce { .. } => "all reduce",
            Op::ShardedExperts { .. } => "sharded experts",
        }
    }

    pub fn weights(&self) -> Vec<&Weight> {
        match self {
            Op::Embed { table } | Op::Positions { table, .. } | Op::Norm { gain: table, .. } => vec![table],
            Op::Gather { table, .. } => vec![table],
            Op::LayerNorm { affine, .. } | Op::GroupNorm { affine, .. } => vec![&affine.gain, &affine.bias],
            Op::Linear { weight, bias, .. } | Op::Conv { weight, bias, .. } | Op::CausalConv { weight, bias, .. } => {
                [weight].into_iter().chain(bias).collect()
            }
            Op::Mamba { rule, skip, .. } => vec![&rule.rate, &rule.decay_bias, skip],
            Op::GatedDelta { rule, .. } => vec![&rule.rate, &rule.decay_bias],
            Op::Experts { experts, .. } | Op::ShardedExperts { experts, .. } => {
                experts.iter().flat_map(|it| it.matrices().chain(&it.biases)).collect()
            }
            Op::HeadLinear { matrices, .. } => matrices.iter().collect(),
            Op::Clamp { bounds, .. } => vec![bounds],
            Op::Route { router, .. } => router.bias.iter().chain(&router.scales).collect(),
            Op::Attention { sinks, .. } => sinks.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// The same, to replace them with others of their shapes.
    pub fn weights_mut(&mut self) -> Vec<&mut Weight> {
        match self {
            Op::Embed { table } | Op::Positions { table, .. } | Op::Norm { gain: table, .. } => vec![table],
            Op::Gather { table, .. } => vec![table],
            Op::LayerNorm { affine, .. } | Op::GroupNorm { affine, .. } => vec![&mut affine.gain, &mut affine.bias],
            Op::Linear { weight, bias, .. } | Op::Conv { weight, bias, .. } | Op::CausalConv { weight, bias, .. } => {
                [weight].into_iter().chain(bias).collect()
            }
            Op::Mamba { rule, skip, .. } => vec![&mut rule.rate, &mut rule.decay_bias, skip],
            Op::GatedDelta { rule, .. } => vec![&mut rule.rate, &mut rule.decay_bias],
            Op::Experts { experts, .. } | Op::ShardedExperts { experts, .. } => experts
                .iter_mut()
                .flat_map(|it| it.gate.iter_mut().chain([&mut it.up, &mut it.down]).chain(&mut it.biases))
                .collect(),
            Op::HeadLinear { matrices, .. } => matrices.iter_mut().collect(),
            Op::Clamp { bounds, .. } => vec![bounds],
            Op::Route { router, .. } => router.bias.iter_mut().chain(&mut router.scales).collect(),
            Op::Attention { sinks, .. } => sinks.iter_mut().collect(),
            other => {
                assert!(other.weights().is_empty(), "{} has weights", other.name());
                Vec::new()
            }
        }
    }

    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Op::Embed { .. } | Op::Input { .. } | Op::Source { .. } => vec![],
            Op::Norm { x, .. } | Op::Linear { x, .. } | Op::Rope { x, .. } | Op::Scale { x, .. } => vec![x],
            Op::Select { x } | Op::Route { logits: x, .. } | Op::Positions { x, .. } | Op::Conv { x, .. } => vec![x],
            Op::LayerNorm { x, .. } | Op::GroupNorm { x, .. } | Op::Activate { x, .. } | Op::Clamp { x, .. } => vec![x],
            Op::Mul { a, b } | Op::Modulate { x: a, by: b } | Op::Rotate { x: a, cos_sin: b } | Op::Join { a, b } => {
                vec![a, b]
            }
            Op::SwiGlu { gate: a, up: b } | Op::Add { a, b } | Op::Experts { x: a, route: b, .. } => vec![a, b],
            Op::Attention { q, kv: Kv::Pair { k, v }, .. } => vec![q, k, v],
            Op::Attention { q, kv: Kv::Target { .. }, .. } => vec![q],
            Op::Attention { q, kv: Kv::Latent { k } | Kv::Shared { attention: k }, .. } => vec![q, k],
            Op::Concat { ref slices, .. } => slices.iter().map(|slice| slice.x).collect(),
            Op::CausalConv { x, .. } | Op::AddEmbedding { x, .. } | Op::HeadLinear { x, .. } => vec![x],
            Op::GatedDelta { qkv, decay, strength, .. } => vec![qkv, decay, strength],
            Op::Mamba { qkv, step, .. } => vec![qkv, step],
            Op::ScaleRows { x, by } => vec![x, by],
            Op::Gather { ids, .. } => vec![ids],
            Op::Pool { ranges, x, .. } => vec![ranges, x],
            Op::AllGather { x, .. } | Op::AllReduce { x } => vec![x],
            Op::ShardedExperts { x, route, .. } => vec![x, route],
        }
    }

    /// The same, to point them at other values.
    pub fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Op::Embed { .. } | Op::Input { .. } | Op::Source { .. } => vec![],
            Op::Norm { x, .. } | Op::Linear { x, .. } | Op::Rope { x, .. } | Op::Scale { x, .. } => vec![x],
            Op::Select { x } | Op::Route { logits: x, .. } | Op::Positions { x, .. } | Op::Conv { x, .. } => vec![x],
            Op::LayerNorm { x, .. } | Op::GroupNorm { x, .. } | Op::Activate { x, .. } | Op::Clamp { x, .. } => vec![x],
            Op::Mul { a, b } | Op::Modulate { x: a, by: b } | Op::Rotate { x: a, cos_sin: b } | Op::Join { a, b } => {
                vec![a, b]
            }
            Op::SwiGlu { gate: a, up: b } | Op::Add { a, b } | Op::Experts { x: a, route: b, .. } => vec![a, b],
            Op::Attention { q, kv: Kv::Pair { k, v }, .. } => vec![q, k, v],
            Op::Attention { q, kv: Kv::Target { .. }, .. } => vec![q],
            Op::Attention { q, kv: Kv::Latent { k } | Kv::Shared { attention: k }, .. } => vec![q, k],
            Op::Concat { slices, .. } => slices.iter_mut().map(|slice| &mut slice.x).collect(),
            Op::CausalConv { x, .. } | Op::AddEmbedding { x, .. } | Op::HeadLinear { x, .. } => vec![x],
            Op::GatedDelta { qkv, decay, strength, .. } => vec![qkv, decay, strength],
            Op::Mamba { qkv, step, .. } => vec![qkv, step],
            Op::ScaleRows { x, by } => vec![x, by],
            Op::Gather { ids, .. } => vec![ids],
            Op::Pool { ranges, x, .. } => vec![ranges, x],
            Op::AllGather { x, .. } | Op::AllReduce { x } => vec![x],
            Op::ShardedExperts { x, route, .. } => vec![x, route],
        }
    }

    /// The values that a recurrent op carries from each token to the next. Other ops have no state.
    pub fn state_len(&self) -> Option<usize> {
        match self {
            Op::CausalConv { weight, .. } => Some((weight.cols - 1) * weight.rows),
            Op::GatedDelta { rule, .. } | Op::Mamba { rule, .. } => Some(rule.shape.key_dim * rule.shape.value_width()),
            _ => None,
        }
    }
}
