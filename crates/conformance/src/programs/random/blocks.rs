//! The patterns that fusion rules look for: residual blocks with attention, an MLP or experts.
//!
//! Half of them are *broken* in a place or two: a value has one more op after it or one more user, or an op reads
//! something else than usual. A rule that fires there all the same gives a wrong result.

use tokmill_program::{
    Activation, Attention, DeltaRule, DeltaShape, Expert, ExpertActivation, Kv, Op, Router, Scoring, Slice, Value,
};
use tokmill_runtime::Feature;

use super::builder::{Builder, Rows};
use crate::programs::model::EPS;
use crate::programs::weights::Storage;

/// The standard deviation of attention scores. A few keys take most of each softmax, so one wrong key shows.
const SHARPNESS: f32 = 1.7;

/// The widths of keys and values.
pub type HeadDims = (usize, usize);

pub struct Block<'a, 'b> {
    builder: &'a mut Builder<'b>,
    is_broken: bool,
    /// Values inside the block that are also added to its result.
    leaks: Vec<Value>,
}

impl<'a, 'b> Block<'a, 'b> {
    /// Adds a branch of the normed stream to the stream.
    pub fn residual(builder: &'a mut Builder<'b>, x: Value, branch: impl FnOnce(&mut Self, Value) -> Value) -> Value {
        let is_broken = builder.random.one_in(2);
        let mut block = Self { builder, is_broken, leaks: Vec::new() };
        let normed = if block.breaks() { x } else { block.builder.any_norm(x) };
        let normed = block.pass(normed);
        let branch = branch(&mut block, normed);
        let mut branch = block.pass(branch);
        if block.builder.random.one_in(3) {
            branch = block.builder.any_norm(branch);
            branch = block.pass(branch);
        }
        if block.builder.random.one_in(4) {
            branch = block.builder.scale(branch);
        }
        let width = block.builder.width(x);
        let stream = if block.breaks() { block.builder.operand(x, width) } else { x };
        let mut sum = block.builder.add(stream, branch);
        for leak in block.leaks {
            if block.builder.rows(leak) == block.builder.rows(sum) {
                let leak = block.builder.fitted(leak, width);
                sum = block.builder.add(sum, leak);
            }
        }
        sum
    }

    /// Whether to break the pattern here.
    fn breaks(&mut self) -> bool {
        self.is_broken && self.builder.random.one_in(7)
    }

    /// Hands a value on to the pattern's next op.
    fn pass(&mut self, x: Value) -> Value {
        if !self.breaks() {
            return x;
        }
        match self.builder.random.within(0..4) {
            0 => self.builder.scale(x),
            1 => self.builder.activate(x),
            _ => {
                self.leaks.push(x);
                x
            }
        }
    }

    fn project(&mut self, x: Value, width: usize) -> Value {
        let x = if self.breaks() { self.builder.any_like(x) } else { x };
        let projected = self.builder.linear(x, width);
        self.pass(projected)
    }

    /// With its projections. Keys and values come from `from`.
    pub fn attention(&mut self, x: Value, from: Value, dims: HeadDims) -> Value {
        let shape = any_shape(self.builder, x, from, dims);
        let q = self.project(x, shape.heads * shape.head_dim);
        let k = self.project(from, shape.kv_heads * shape.head_dim);
        let v = self.project(from, shape.kv_heads * shape.value_dim);

        let has_norms = self.builder.random.one_in(2);
        let has_rope = self.builder.rows(from) != Rows::Source && !self.builder.random.one_in(4);
        let rope = self.builder.any_rope(shape.head_dim);
        let [q, k] = [q, k].map(|mut x| {
            if has_norms && !self.breaks() {
                // Some families norm all heads together.
                let width = if self.breaks() { self.builder.width(x) } else { shape.head_dim };
                x = self.builder.norm(x, width);
                x = self.pass(x);
            }
            if has_rope && !self.breaks() {
                let rope = if self.breaks() { self.builder.any_rope(shape.head_dim) } else { rope.clone() };
                x = self.builder.push(Op::Rope { x, rope });
                x = self.pass(x);
            }
            if self.breaks() { self.builder.norm(x, shape.head_dim) } else { x }
        });
        let mixed = attend(self.builder, [q, k, v], shape);
        let mixed = self.pass(mixed);
        self.builder.linear(mixed, self.builder.width(x))
    }

    /// Gated by `SwiGlu`, gated by any activation and a `Mul`, or not gated.
    pub fn mlp(&mut self, x: Value) -> Value {
        let inner = self.builder.any_width();
        let first = self.project(x, inner);
        let hidden = match self.builder.random.within(0..5) {
            0 | 1 => {
                let second = self.project(x, inner);
                let (gate, up) = if self.breaks() { (second, first) } else { (first, second) };
                self.builder.push(Op::SwiGlu { gate, up })
            }
            2 | 3 => {
                let up = self.project(x, inner);
                let gate = self.builder.activate(first);
                let gate = self.pass(gate);
                self.builder.mul(gate, up)
            }
            _ => self.builder.activate(first),
        };
        let hidden = self.pass(hidden);
        self.builder.linear(hidden, self.builder.width(x))
    }

    pub fn experts(&mut self, x: Value) -> Value {
        experts(self.builder, x)
    }

    /// Routed experts beside one that every token goes to.
    pub fn shared_expert(&mut self, x: Value) -> Value {
        let routed = experts(self.builder, x);
        let routed = self.pass(routed);
        let shared = self.mlp(x);
        let shared = self.pass(shared);
        let by = self.builder.sigmoid_gate(x, 1);
        let by = self.pass(by);
        let shared = self.builder.push(Op::ScaleRows { x: shared, by });
        self.builder.add(routed, shared)
    }

    /// With its convolution, its gated norm and its projections.
    pub fn gated_delta(&mut self, x: Value, dims: HeadDims) -> Value {
        let shape = any_delta_shape(self.builder, dims);
        let mut qkv = self.project(x, 2 * shape.key_width() + shape.value_width());
        if !self.breaks() {
            qkv = self.builder.causal_conv(qkv);
            qkv = self.pass(qkv);
        }
        if !self.breaks() {
            qkv = self.builder.push(Op::Activate { x: qkv, function: Activation::Silu });
            qkv = self.pass(qkv);
        }
        let gates = [(); 2].map(|()| self.project(x, shape.value_heads));
        let mixed = delta_rule(self.builder, qkv, gates, shape);
        if self.breaks() {
            self.leaks.push(mixed);
        }
        // Its result is small, and a norm's eps must be so too.
        let gain = self.builder.weight([1, shape.value_dim], 1.0, 0.25);
        let eps = 0.5 * self.builder.size(mixed).powi(2);
        let up = self.builder.push(Op::Norm { x: mixed, gain, eps });
        let up = self.pass(up);
        let gate = self.project(x, shape.value_width());
        let gated = self.builder.push(Op::SwiGlu { gate, up });
        let gated = self.pass(gated);
        self.builder.linear(gated, self.builder.width(x))
    }
}

/// Attention over whatever earlier values have the right widths, so that they seldom come straight from a `Linear`.
pub fn loose_attention(builder: &mut Builder, x: Value, dims: HeadDims) -> Value {
    let shape = any_shape(builder, x, x, dims);
    let mut prepared = |width: usize, from: Option<Value>| {
        let operand = match from {
            Some(from) => builder.fitted(from, width),
            None => builder.operand(x, width),
        };
        match builder.random.within(0..4) {
            0 => builder.activate(operand),
            1 => builder.layer_norm(operand),
            2 => builder.scale(operand),
            _ => operand,
        }
    };
    let v = prepared(shape.kv_heads * shape.value_dim, Some(x));
    let q = prepared(shape.heads * shape.head_dim, None);
    let k = prepared(shape.kv_heads * shape.head_dim, None);
    attend(builder, [q, k, v], shape)
}

/// Latent attention over whatever earlier values have the right widths.
pub fn latent_attention(builder: &mut Builder, x: Value, (head_dim, value_dim): HeadDims) -> Value {
    let heads = builder.random.choose(&[1, 2, 5]);
    let [q, k] = [builder.operand(x, heads * head_dim), builder.fitted(x, head_dim)];
    let usual = Attention::new(heads, 1, head_dim);
    let scale = usual.scale * SHARPNESS / (builder.size(q) * builder.size(k));
    let window = builder.random.choose(&[None, Some(21)]);
    let shape = Attention { value_dim, scale, window, is_latent: true, ..usual };
    builder.push(Op::Attention { q, kv: Kv::Latent { k }, shape, sinks: None })
}

/// Other queries to the keys and values of the first attention that has any. Without one, the stream stays as it is.
pub fn shared_attention(builder: &mut Builder, x: Value) -> Value {
    let stores = |op: &Op| matches!(op, Op::Attention { kv: Kv::Pair { .. } | Kv::Latent { .. }, .. });
    let Some(attention) = builder.program.first(stores) else { return x };
    let Op::Attention { q: earlier, shape, .. } = builder.program[attention] else { unreachable!("it was chosen so") };
    let heads = shape.kv_heads * builder.random.choose(&[1, 3]);
    let q = builder.linear_of_size(x, heads * shape.head_dim, builder.size(earlier));
    let mixed = builder.push(Op::Attention {
        q,
        kv: Kv::Shared { attention },
        shape: Attention { heads, ..shape },
        sinks: None,
    });
    let mixed = builder.linear(mixed, builder.width(x));
    builder.add(x, mixed)
}

pub fn head_linear(builder: &mut Builder, x: Value) -> Value {
    let heads = builder.random.choose(&[1, 2, 3]);
    let [rows, cols] = [(); 2].map(|()| builder.any_width());
    let x = builder.fitted(x, heads * cols);
    let gain = 1.0 / builder.size(x);
    let matrices = (0..heads).map(|_| builder.matrix(rows, cols, gain)).collect();
    builder.push(Op::HeadLinear { x, matrices })
}

/// Of the stream and up to two earlier values, which are cut anywhere.
pub fn concat(builder: &mut Builder, x: Value) -> Value {
    let heads = builder.random.choose(&[1, 2, 3]);
    let slice = |index| {
        let width = builder.any_width();
        let x = if index == 0 { builder.fitted(x, heads * width) } else { builder.operand(x, heads * width) };
        Slice { x, channels: builder.random.choose(&[0, 3, 8])..width - builder.random.choose(&[0, 1, 8]) }
    };
    let slices = (0..4 - heads).map(slice).collect();
    builder.push(Op::Concat { slices, heads })
}

fn any_shape(builder: &mut Builder, x: Value, from: Value, (head_dim, value_dim): HeadDims) -> Attention {
    let value_dim = if builder.has(Feature::ValueWidth) { value_dim } else { head_dim.min(value_dim) };
    let head_dim = if builder.has(Feature::ValueWidth) { head_dim } else { value_dim };
    let mut counts = vec![(1, 1), (2, 1), (2, 2), (3, 1), (4, 2), (5, 1), (6, 2), (3, 3), (18, 1)];
    counts.retain(|(heads, _)| heads * head_dim <= 1200 && heads * value_dim >= 16);
    let (heads, kv_heads) = builder.random.choose(&counts);
    let causal = match builder.rows(from) {
        Rows::Tokens => true,
        rows => rows == builder.rows(x) && builder.random.one_in(2),
    };
    let window = builder.random.choose(&[None, None, None, Some(2), Some(16), Some(21), Some(33)]).filter(|_| causal);
    Attention { value_dim, window, causal, ..Attention::new(heads, kv_heads, head_dim) }
}

fn attend(builder: &mut Builder, [q, k, v]: [Value; 3], shape: Attention) -> Value {
    let scale = shape.scale * SHARPNESS / (builder.size(q) * builder.size(k));
    let sinks = builder.varies(Feature::Sinks).then(|| builder.weight([1, shape.heads], 2.0, 1.0));
    builder.push(Op::Attention { q, kv: Kv::Pair { k, v }, shape: Attention { scale, ..shape }, sinks })
}

/// The delta rule with no convolution before it, and no norm after it.
pub fn loose_gated_delta(builder: &mut Builder, x: Value, dims: HeadDims) -> Value {
    let shape = any_delta_shape(builder, dims);
    let qkv = builder.fitted(x, 2 * shape.key_width() + shape.value_width());
    let decay = builder.operand(x, shape.value_heads);
    let strength = if builder.random.one_in(2) { decay } else { builder.activate(decay) };
    let mixed = delta_rule(builder, qkv, [decay, strength], shape);
    let mixed = builder.linear(mixed, builder.width(x));
    builder.add(x, mixed)
}

/// Mamba-2 after a convolution, and before a norm that may have gains for each group.
pub fn mamba(builder: &mut Builder, x: Value, dims: HeadDims) -> Value {
    let shape = any_delta_shape(builder, dims);
    let qkv = builder.fitted(x, 2 * shape.key_width() + shape.value_width());
    let qkv = builder.causal_conv(qkv);
    let step = builder.operand(x, shape.value_heads);
    let [rate, decay_bias, skip] =
        [(2.0, 1.0), (-3.0, 0.7), (1.0, 0.3)].map(|(middle, rms)| builder.weight([1, shape.value_heads], middle, rms));
    let mixed = builder.push(Op::Mamba { qkv, step, rule: DeltaRule { shape, rate, decay_bias }, skip });
    let groups = if builder.varies(Feature::GroupGains) { shape.value_heads } else { 1 };
    let gain = builder.weight([groups, shape.value_dim], 1.0, 0.25);
    let normed = builder.push(Op::Norm { x: mixed, gain, eps: EPS });
    let mixed = builder.linear(normed, builder.width(x));
    builder.add(x, mixed)
}

fn any_delta_shape(builder: &mut Builder, (key_dim, value_dim): HeadDims) -> DeltaShape {
    let (key_heads, value_heads) = builder.random.choose(&[(1, 1), (1, 3), (2, 2), (2, 4)]);
    DeltaShape { key_heads, value_heads, key_dim, value_dim, heads_alternate: builder.random.one_in(2) }
}

fn delta_rule(builder: &mut Builder, qkv: Value, [decay, strength]: [Value; 2], shape: DeltaShape) -> Value {
    let rate = builder.weight([1, shape.value_heads], 0.12, 0.065);
    let decay_bias = builder.weight([1, shape.value_heads], 0.0, 0.7);
    builder.push(Op::GatedDelta { qkv, decay, strength, rule: DeltaRule { shape, rate, decay_bias } })
}

/// With a router that has no near-ties.
pub fn experts(builder: &mut Builder, x: Value) -> Value {
    let top_k = builder.top_k;
    let count = builder.random.choose(&[top_k, 5, 8, 11]);
    let logits = if count == top_k {
        // Every expert is chosen, so this can be the usual router.
        builder.linear(x, count)
    } else {
        let choices = builder.clear_choices(builder.rows(x), count);
        let nudge = builder.linear_of_size(x, count, 0.1);
        builder.add(choices, nudge)
    };
    let normalize = builder.random.one_in(2);
    let mut router = Router::default();
    if builder.varies(Feature::Routers) {
        router.scoring = builder.random.choose(&[Scoring::Softmax, Scoring::Sigmoid]);
        router.bias = (router.scoring == Scoring::Sigmoid).then(|| builder.weight([1, count], 0.0, 0.03));
        router.scales = builder.random.one_in(2).then(|| builder.weight([1, count], 1.0, 0.25));
    }
    let route = builder.push(Op::Route { logits, top_k, normalize, router });

    let width = builder.width(x);
    let inner = builder.any_width();
    let gain = 1.0 / builder.size(x);
    let mut matrix = |rows: usize, cols: usize, gain: f32| {
        let values = builder.values(rows * cols, 0.0, gain / (cols as f32).sqrt());
        Storage::Bf16.store(&builder.next_name(), cols, &values)
    };
    let down_gain = 1.7 * (top_k as f32).sqrt();
    let expert =
        |_| Expert::new(matrix(inner, width, gain), matrix(inner, width, gain), matrix(width, inner, down_gain));
    let mut experts: Vec<Expert> = (0..count).map(expert).collect();
    let mut activation = ExpertActivation::SWIGLU;
    if builder.varies(Feature::ExpertActivations) {
        let clamped = ExpertActivation::Clamped { alpha: 1.7, limit: 1.2 };
        activation = builder.random.choose(&[
            ExpertActivation::Gated(Activation::GeluTanh),
            ExpertActivation::Ungated(Activation::SquaredRelu),
            clamped,
        ]);
        experts.iter_mut().filter(|_| !activation.is_gated()).for_each(|expert| expert.gate = None);
    }
    if builder.varies(Feature::ExpertBiases) {
        for expert in &mut experts {
            expert.biases = expert.matrices().map(|matrix| builder.weight([1, matrix.rows], 0.1, 0.3)).collect();
        }
    }
    builder.push(Op::Experts { x, route, experts, activation })
}
