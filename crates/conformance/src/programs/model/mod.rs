//! Small random decoders, in the op order that real families emit, scaled so that every op moves the logprobs.

mod latent;
mod mamba;

use std::sync::Arc;

use tokmill_program::{
    Activation, Attention, Axis, DeltaRule, DeltaShape, Expert, ExpertActivation, ExpertGroups, Kv, Op, Program, Rope,
    Router, Scoring, TokenId, Value, Weight,
};
use tokmill_runtime::{Fusion, Precision};

use crate::programs::weights::Storage;
use crate::random::Random;

pub const VOCAB: usize = 1001;
/// The rows of an embedding or a head. Those past [`VOCAB`] are large, so a softmax that counts them is far off.
pub const PADDED_VOCAB: usize = 1031;
/// The token whose embedding is NaN, unless the head is tied. No text holds it.
pub const POISON: TokenId = VOCAB as TokenId - 1;
/// Large enough to matter.
pub const EPS: f32 = 0.1;
/// The standard deviation of the logits.
pub const LOGIT_SPREAD: f32 = 2.0;

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub seed: u64,
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The channels of a value, if they differ from those of a key.
    pub value_dim: Option<usize>,
    /// The channels of a head that the rope rotates, if not all.
    pub rotary_dim: Option<usize>,
    /// The width of the gated MLP, or of each expert.
    pub mlp: usize,
    pub mixture: Option<Mixture>,
    /// The sliding window of each layer.
    pub windows: [Option<usize>; 4],
    /// The layers that have the gated delta rule in place of attention.
    pub recurrent: [Option<Recurrent>; 4],
    /// A sigmoid gates attention's result.
    pub gated_attention: bool,
    pub sinks: bool,
    /// From this layer on, attention reads the keys and values of the last earlier one with its window.
    pub first_sharing: usize,
    /// For latent attention: the channels of a head's query that are not rotated, and those of its result.
    pub latent: Option<[usize; 2]>,
    /// The width of an expert that every token goes to, beside the routed ones.
    pub shared_expert: Option<usize>,
    pub rope_scale: f32,
    /// The rope's pairs take the three axes in turn.
    pub rope_axes: bool,
    /// How many of the first layers are followed by a part of the embeddings.
    pub deepstack: usize,
    /// The layers in which the tokens of an embedding see each other both ways.
    pub bidirectional: [bool; 4],
    /// A projection of the token's row in a second table is added to its embedding.
    pub second_table: bool,
    /// The base of the rope's frequencies in the layers that slide. In the others it is 10,000.
    pub sliding_rope_base: f32,
    /// Multiply the keys and values of the even KV heads, and of the odd ones. The logits stay as they are.
    pub kv_gains: [f32; 2],
    /// A norm follows each branch too, and all gains are in f32.
    pub branch_norms: bool,
    /// The MLP's gate is a GELU, and so two ops.
    pub geglu: bool,
    pub biases: bool,
    pub head_norms: bool,
    /// Granite's multipliers on the embedding, attention scores, branches and logits.
    pub multipliers: bool,
    pub tied: bool,
    pub storage: Storage,
    /// A tied embedding is stored like the matrices, as in GGUF files.
    pub quantised_table: bool,
    pub weights: Precision,
    pub kv: Precision,
    /// It runs with cache groups.
    pub grouped: bool,
    pub fusion: Fusion,
}

/// Rounding flips a near-tie between two experts, and a flip looks like a fault. So these models have no near-ties:
/// each expert has a residual channel that only the embedding writes, positive for `top_k` of them and negative for the
/// rest. A router reads those channels strongly, which settles the choice, and others weakly, which moves the shares.
#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub experts: usize,
    pub top_k: usize,
    pub normalize: bool,
    /// The router is zero: all experts tie exactly, and every token goes to the first `top_k`.
    pub ties: bool,
    pub activation: ExpertActivation,
    pub biases: bool,
    /// With a sigmoid, the choice has a bias, and a shared expert has no gate.
    pub scoring: Scoring,
    /// With groups, the logits come straight from a table. Nothing rounds them, so the bias can be large.
    pub groups: Option<ExpertGroups>,
    pub scales: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Recurrent {
    pub shape: DeltaShape,
    /// Of the convolution before it.
    pub taps: usize,
    pub is_mamba: bool,
}

impl Model {
    pub fn attention_layers(&self) -> usize {
        self.recurrent[..self.layers].iter().filter(|layer| layer.is_none()).count()
    }

    /// If so, a platform may round the activations that they multiply to FP8 too.
    pub fn has_fp8_weights(&self) -> bool {
        self.storage.is_fp8() || self.weights == Precision::Fp8
    }

    /// The standard deviation of attention scores. A few keys take most of each softmax, so one wrong key shows.
    /// It also multiplies the rounding errors of queries and keys, so models in FP8 have less of it.
    pub fn sharpness(&self) -> f32 {
        if self.has_fp8_weights() || self.kv == Precision::Fp8 { 1.5 } else { 2.5 }
    }

    pub fn program(&self) -> Program {
        let mut builder =
            Builder { model: *self, program: Program::default(), random: Random::new(self.seed), weights: 0, turn: 0 };
        builder.decoder();
        builder.program
    }

    fn rope(&self, base: f32) -> Arc<Rope> {
        let channels = self.rotary_dim.unwrap_or(self.head_dim);
        let frequencies = (0..channels / 2).map(|pair| base.powf(-2.0 * pair as f32 / channels as f32)).collect();
        let pairs_with_axes = if self.rope_axes { channels / 2 } else { 0 };
        let axes = [Axis::Time, Axis::Row, Axis::Column].into_iter().cycle().take(pairs_with_axes).collect();
        Arc::new(Rope { frequencies, scale: self.rope_scale, head_dim: self.head_dim, axes })
    }

    fn multiplier(&self, factor: f32) -> f32 {
        if self.multipliers { factor } else { 1.0 }
    }

    pub fn routing_channels(&self) -> Vec<usize> {
        let experts = self.mixture.map_or(0, |mixture| mixture.experts);
        (0..experts).map(|expert| expert * self.hidden / experts).collect()
    }
}

struct Builder {
    model: Model,
    program: Program,
    random: Random,
    weights: usize,
    /// Of a mix of storages.
    turn: usize,
}

impl Builder {
    fn decoder(&mut self) {
        let model = self.model;
        let embedding_scale = model.multiplier(12.0);
        let branch_scale = model.multiplier(0.22);
        let table = self.embedding(1.0 / embedding_scale);
        let full_rope = model.rope(1e4);
        let sliding_rope = model.rope(model.sliding_rope_base);
        let mut x = self.program.push(Op::Embed { table: table.clone() });
        x = self.scale(x, embedding_scale);
        if model.second_table {
            x = self.add_second_table(x);
        }
        for (layer, (window, recurrent)) in
            model.windows.into_iter().zip(model.recurrent).take(model.layers).enumerate()
        {
            let normed = self.norm(x, model.hidden, 1.0);
            let rope = if window.is_some() { &sliding_rope } else { &full_rope };
            let branch = match recurrent {
                Some(recurrent) if recurrent.is_mamba => self.mamba(normed, recurrent, 1.5 / branch_scale),
                Some(recurrent) => self.gated_delta(normed, recurrent, 1.5 / branch_scale),
                None if let Some(widths) = model.latent => {
                    self.latent_attention(normed, rope, widths, 1.5 / branch_scale)
                }
                None => self.attention(normed, rope, layer, 1.5 / branch_scale),
            };
            x = self.add_branch(x, branch, branch_scale);
            let normed = self.norm(x, model.hidden, 1.0);
            let branch = match model.mixture {
                Some(mixture) => self.experts(normed, mixture, 1.2 / branch_scale),
                None => self.mlp(normed, model.mlp, 1.2 / branch_scale),
            };
            x = self.add_branch(x, branch, branch_scale);
            if layer < model.deepstack {
                x = self.program.push(Op::AddEmbedding { x, part: layer + 1 });
            }
        }
        x = self.program.push(Op::Select { x });
        let logit_scale = model.multiplier(1.0 / 6.0);
        // Gains of both signs keep a tied head from predicting its own input.
        let gain =
            self.values(model.hidden, LOGIT_SPREAD * embedding_scale / logit_scale / (model.hidden as f32).sqrt());
        let gain = self.plain(model.hidden, &gain);
        x = self.program.push(Op::Norm { x, gain, eps: EPS });
        let weight = if model.tied {
            table
        } else {
            let values = self.vocabulary(1.0 / embedding_scale);
            self.plain(model.hidden, &values)
        };
        x = self.program.push(Op::Linear { x, weight, bias: None });
        self.scale(x, logit_scale);
    }

    fn add_second_table(&mut self, stream: Value) -> Value {
        const WIDTH: usize = 40;
        let table = self.values(PADDED_VOCAB * WIDTH, 1.0);
        let table = self.plain(WIDTH, &table);
        let row = self.program.push(Op::Embed { table });
        let weight = self.matrix(self.model.hidden, WIDTH, 1.0);
        let branch = self.program.push(Op::Linear { x: row, weight, bias: None });
        self.program.push(Op::Add { a: stream, b: branch })
    }

    fn add_branch(&mut self, stream: Value, mut branch: Value, factor: f32) -> Value {
        if self.model.branch_norms {
            branch = self.norm(branch, self.model.hidden, 0.8);
        }
        let branch = self.scale(branch, factor);
        self.program.push(Op::Add { a: stream, b: branch })
    }

    fn attention(&mut self, x: Value, rope: &Arc<Rope>, layer: usize, gain: f32) -> Value {
        let model @ Model { heads, kv_heads, head_dim, .. } = self.model;
        let shares = layer >= model.first_sharing;
        let score_scale = model.multiplier(0.125);
        let q_gain = model.sharpness() / score_scale / model.rope_scale.powi(2);
        let gains = if model.head_norms { [3.0, 0.5] } else { [q_gain, 1.0] };
        let value_dim = model.value_dim.unwrap_or(head_dim);
        // Queries undo the gain of their keys, and the output matrix that of its values.
        let kv_gain = |kv_head: usize| model.kv_gains[kv_head % 2];
        let undo_gain = |head: usize| 1.0 / kv_gain(head / (heads / kv_heads));
        let mut q = self.projection(x, heads * head_dim, gains[0], model.biases, |row| undo_gain(row / head_dim));
        let mut k = self.projection(x, kv_heads * head_dim, gains[1], model.biases, |row| kv_gain(row / head_dim));
        let v = self.projection(x, kv_heads * value_dim, 1.0, model.biases, |row| kv_gain(row / value_dim));
        if model.head_norms {
            q = self.norm(q, head_dim, q_gain);
            k = self.norm(k, head_dim, 1.0);
        }
        let [q, k] = [q, k].map(|x| self.program.push(Op::Rope { x, rope: rope.clone() }));
        let shape = Attention {
            scale: score_scale / (head_dim as f32).sqrt(),
            window: model.windows[layer],
            value_dim,
            bidirectional_embeddings: model.bidirectional[layer],
            ..Attention::new(heads, kv_heads, head_dim)
        };
        // They range from no share of the softmax to most of it.
        let sinks = model.sinks.then(|| Vec::from_iter((0..heads).map(|_| self.random.between(0.0, 8.0))));
        let sinks = sinks.map(|sinks| self.plain(heads, &sinks));
        let can_share = |&value: &Value| matches!(self.program[value], Op::Attention { kv: Kv::Pair { .. }, shape: own, .. } if shares && own == shape);
        let kv = self.program.values().rfind(can_share).map_or(Kv::Pair { k, v }, |attention| Kv::Shared { attention });
        let mut mixed = self.program.push(Op::Attention { q, kv, shape, sinks });
        if model.gated_attention {
            let gate = self.sigmoid_gate(x, heads * value_dim);
            mixed = self.program.push(Op::Mul { a: mixed, b: gate });
        }
        let weight = self.output_matrix(heads * value_dim, gain, |col| undo_gain(col / value_dim));
        self.program.push(Op::Linear { x: mixed, weight, bias: None })
    }

    fn sigmoid_gate(&mut self, x: Value, width: usize) -> Value {
        let x = self.projection(x, width, 1.5, false, |_| 1.0);
        self.program.push(Op::Activate { x, function: Activation::Sigmoid })
    }

    /// The first head remembers hundreds of tokens, and the last a few.
    fn gated_delta(&mut self, x: Value, Recurrent { shape, taps, .. }: Recurrent, gain: f32) -> Value {
        let heads = shape.value_heads;
        let channels = 2 * shape.key_width() + shape.value_width();
        let [qkv, gate, decay, strength] =
            [channels, shape.value_width(), heads, heads].map(|width| self.projection(x, width, 1.0, false, |_| 1.0));
        let weight = self.values(channels * taps, 1.5 / (taps as f32).sqrt());
        let weight = self.plain(taps, &weight);
        let qkv = self.program.push(Op::CausalConv { x: qkv, weight, bias: None });
        let qkv = self.program.push(Op::Activate { x: qkv, function: Activation::Silu });

        let rates: Vec<f32> = (0..heads).map(|head| 0.005 * 100f32.powf(head as f32 / heads as f32)).collect();
        let rate = self.store(Storage::F32, heads, &rates);
        let decay_bias = self.values(heads, 0.7);
        let rule = DeltaRule { shape, rate, decay_bias: self.plain(heads, &decay_bias) };
        let mixed = self.program.push(Op::GatedDelta { qkv, decay, strength, rule });

        // A result is about 1 / key_dim in size. With an eps of that size, the norm does not magnify a chance zero.
        let gains: Vec<f32> = (0..shape.value_dim).map(|_| self.random.between(0.6, 1.4)).collect();
        let gains = self.plain(shape.value_dim, &gains);
        let up = self.program.push(Op::Norm { x: mixed, gain: gains, eps: (shape.key_dim as f32).powi(-2) });
        let gated = self.program.push(Op::SwiGlu { gate, up });
        let weight = self.output_matrix(shape.value_width(), gain, |_| 1.0);
        self.program.push(Op::Linear { x: gated, weight, bias: None })
    }

    fn mlp(&mut self, x: Value, width: usize, gain: f32) -> Value {
        let [gate, up] = [(); 2].map(|()| self.projection(x, width, 1.0, false, |_| 1.0));
        let x = if let Some(Mixture { activation: ExpertActivation::Ungated(function), .. }) = self.model.mixture {
            self.program.push(Op::Activate { x: up, function })
        } else if self.model.geglu {
            let gate = self.program.push(Op::Activate { x: gate, function: Activation::GeluTanh });
            self.program.push(Op::Mul { a: gate, b: up })
        } else {
            self.program.push(Op::SwiGlu { gate, up })
        };
        let weight = self.output_matrix(width, gain, |_| 1.0);
        self.program.push(Op::Linear { x, weight, bias: None })
    }

    fn experts(&mut self, x: Value, mixture: Mixture, gain: f32) -> Value {
        let Model { hidden, mlp, .. } = self.model;
        let mut router = self.values(mixture.experts * hidden, 0.1 / (hidden as f32).sqrt());
        for (row, channel) in router.chunks_mut(hidden).zip(self.random.shuffled(self.model.routing_channels())) {
            row[channel] = 1.5;
        }
        if mixture.ties {
            router.fill(0.0);
        }
        let weight = self.plain(hidden, &router);
        let Mixture { experts: count, top_k, normalize, scoring, groups, .. } = mixture;
        let logits = if groups.is_some() {
            let table = self.values(PADDED_VOCAB * count, 1.0);
            Op::Embed { table: self.plain(count, &table) }
        } else {
            Op::Linear { x, weight, bias: None }
        };
        let logits = self.program.push(logits);
        let bias =
            (scoring == Scoring::Sigmoid).then(|| self.values(count, if groups.is_some() { 0.15 } else { 0.005 }));
        let scales = mixture.scales.then(|| Vec::from_iter((0..count).map(|_| self.random.between(0.5, 1.5))));
        let [bias, scales] = [bias, scales].map(|values| values.map(|values| self.store(Storage::F32, count, &values)));
        let route =
            self.program.push(Op::Route { logits, top_k, normalize, router: Router { scoring, bias, groups, scales } });
        let expert = |_| {
            let gate = self.matrix(mlp, hidden, 1.0);
            let up = self.matrix(mlp, hidden, 1.0);
            let down = self.output_matrix(mlp, gain * (mixture.top_k as f32).sqrt(), |_| 1.0);
            let mut expert = Expert::new(gate, up, down);
            expert.gate.take_if(|_| !mixture.activation.is_gated());
            if mixture.biases {
                let mut biases = [mlp, mlp, hidden].map(|len| self.values(len, 0.5));
                self.model.routing_channels().into_iter().for_each(|channel| biases[2][channel] = 0.0);
                expert.biases = biases.map(|bias| self.plain(bias.len(), &bias)).into();
            }
            expert
        };
        let experts = (0..mixture.experts).map(expert).collect();
        let routed = self.program.push(Op::Experts { x, route, experts, activation: mixture.activation });
        let Some(width) = self.model.shared_expert else { return routed };
        let mut shared = self.mlp(x, width, gain);
        if scoring == Scoring::Softmax {
            let by = self.sigmoid_gate(x, 1);
            shared = self.program.push(Op::ScaleRows { x: shared, by });
        }
        self.program.push(Op::Add { a: routed, b: shared })
    }

    fn projection(
        &mut self,
        x: Value,
        width: usize,
        gain: f32,
        biased: bool,
        row_gain: impl Fn(usize) -> f32,
    ) -> Value {
        let hidden = self.model.hidden;
        let mut values = self.values(width * hidden, gain / (hidden as f32).sqrt());
        for (index, value) in values.iter_mut().enumerate() {
            *value *= row_gain(index / hidden);
        }
        let weight = self.store(self.model.storage, hidden, &values);
        let bias = biased.then(|| self.values(width, 0.3 * gain)).map(|values| self.plain(width, &values));
        self.program.push(Op::Linear { x, weight, bias })
    }

    fn norm(&mut self, x: Value, width: usize, gain: f32) -> Value {
        let gains: Vec<f32> = (0..width).map(|_| gain * self.random.between(0.6, 1.4)).collect();
        let storage = if self.model.branch_norms { Storage::F32 } else { self.model.storage.unquantised() };
        let gain = self.store(storage, width, &gains);
        self.program.push(Op::Norm { x, gain, eps: EPS })
    }

    fn scale(&mut self, x: Value, factor: f32) -> Value {
        if self.model.multipliers { self.program.push(Op::Scale { x, factor }) } else { x }
    }

    fn embedding(&mut self, rms: f32) -> Weight {
        let model = self.model;
        let mut table = self.vocabulary(rms);
        let top_k = model.mixture.map_or(0, |mixture| mixture.top_k);
        for row in table.chunks_mut(model.hidden) {
            for (rank, channel) in self.random.shuffled(model.routing_channels()).into_iter().enumerate() {
                row[channel] = self.random.between(0.6, 1.6) * if rank < top_k { rms } else { -rms };
            }
        }
        if !model.tied {
            table[POISON as usize * model.hidden..][..model.hidden].fill(f32::NAN);
        }
        let storage = if model.quantised_table { model.storage } else { model.storage.unquantised() };
        self.store(storage, model.hidden, &table)
    }

    fn vocabulary(&mut self, rms: f32) -> Vec<f32> {
        let hidden = self.model.hidden;
        [self.values(VOCAB * hidden, rms), self.values((PADDED_VOCAB - VOCAB) * hidden, 8.0 * rms)].concat()
    }

    /// A matrix that multiplies its input's size by `gain`.
    fn matrix(&mut self, rows: usize, cols: usize, gain: f32) -> Weight {
        let values = self.values(rows * cols, gain / (cols as f32).sqrt());
        self.store(self.model.storage, cols, &values)
    }

    /// A matrix that writes to the residual stream, but not to its routing channels.
    fn output_matrix(&mut self, cols: usize, gain: f32, col_gain: impl Fn(usize) -> f32) -> Weight {
        let mut values = self.values(self.model.hidden * cols, gain / (cols as f32).sqrt());
        for (index, value) in values.iter_mut().enumerate() {
            *value *= col_gain(index % cols);
        }
        for channel in self.model.routing_channels() {
            values[channel * cols..][..cols].fill(0.0);
        }
        self.store(self.model.storage, cols, &values)
    }

    fn values(&mut self, count: usize, rms: f32) -> Vec<f32> {
        (0..count).map(|_| self.random.centred(rms)).collect()
    }

    fn plain(&mut self, cols: usize, values: &[f32]) -> Weight {
        self.store(self.model.storage.unquantised(), cols, values)
    }

    fn store(&mut self, storage: Storage, cols: usize, values: &[f32]) -> Weight {
        self.weights += 1;
        storage.in_turn(&mut self.turn).store(&format!("weight{}", self.weights), cols, values)
    }
}
