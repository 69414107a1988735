//! Pins the launches of real models' shapes, so that a lost fusion shows without a GPU.

use std::sync::Arc;

use tokmill_program::{Attention, Expert, Format, Op, Program, Rope, Storage, Value, Weight};
use tokmill_runtime::{Batching, Options};

use crate::lower::lower;

const VOCAB: usize = 151_936;

/// Emits a model whose weights are never read, except for the gains.
struct Model {
    program: Program,
    zeros: Arc<dyn Storage>,
    weights: usize,
}

impl Model {
    fn new() -> Self {
        // Zeros take no memory until they are touched.
        Self { program: Program::default(), zeros: Arc::new(vec![0u8; VOCAB * 4096 * 2]), weights: 0 }
    }

    fn push(&mut self, op: Op) -> Value {
        self.program.push(op)
    }

    fn weight(&mut self, rows: usize, cols: usize) -> Weight {
        self.weights += 1;
        Weight::new(&self.weights.to_string(), [rows, cols], Format::Bf16, self.zeros.clone(), 0)
    }

    fn linear(&mut self, x: Value, width: usize) -> Value {
        let weight = self.weight(width, self.program.width(x));
        self.push(Op::Linear { x, weight, bias: None })
    }

    fn norm(&mut self, x: Value, width: usize) -> Value {
        let gain = self.weight(1, width);
        self.push(Op::Norm { x, gain, eps: 1e-6 })
    }

    fn scale(&mut self, x: Value, factor: Option<f32>) -> Value {
        factor.map_or(x, |factor| self.push(Op::Scale { x, factor }))
    }

    /// With its projections, head norms and rope.
    fn attention(&mut self, x: Value, shape: Attention) -> Value {
        let rope = Arc::new(Rope::new(vec![1.0; shape.head_dim / 2], 1.0));
        let [q, k, v] =
            [shape.heads, shape.kv_heads, shape.kv_heads].map(|heads| self.linear(x, heads * shape.head_dim));
        let [q, k] = [q, k].map(|x| self.norm(x, shape.head_dim));
        let [q, k] = [q, k].map(|x| self.push(Op::Rope { x, rope: rope.clone() }));
        let attended = self.push(Op::Attention { q, k, v, shape });
        self.linear(attended, self.program.width(x))
    }

    fn swiglu(&mut self, x: Value, width: usize) -> Value {
        let [gate, up] = [(); 2].map(|()| self.linear(x, width));
        let inner = self.push(Op::SwiGlu { gate, up });
        self.linear(inner, self.program.width(x))
    }

    fn experts(&mut self, x: Value, count: usize, top_k: usize, width: usize) -> Value {
        let hidden = self.program.width(x);
        let logits = self.linear(x, count);
        let route = self.push(Op::Route { logits, top_k, normalize: true });
        let expert =
            |_| Expert::new(self.weight(width, hidden), self.weight(width, hidden), self.weight(hidden, width));
        let experts = (0..count).map(expert).collect();
        self.push(Op::Experts { x, route, experts })
    }
}

/// One layer of Qwen3. With `multiplier`, it has Granite's scales and a tied head.
fn pre_norm(hidden: usize, kv_heads: usize, multiplier: Option<f32>, mlp: fn(&mut Model, Value) -> Value) -> Program {
    let mut model = Model::new();
    let table = model.weight(VOCAB, hidden);
    let mut x = model.push(Op::Embed { table: table.clone() });
    x = model.scale(x, multiplier);
    for is_attention in [true, false] {
        let normed = model.norm(x, hidden);
        let branch = match is_attention {
            true => model.attention(normed, Attention::new(32, kv_heads, 128)),
            false => mlp(&mut model, normed),
        };
        let b = model.scale(branch, multiplier);
        x = model.push(Op::Add { a: x, b });
    }
    x = model.push(Op::Select { x });
    x = model.norm(x, hidden);
    let weight = if multiplier.is_some() { table } else { model.weight(VOCAB, hidden) };
    x = model.push(Op::Linear { x, weight, bias: None });
    model.scale(x, multiplier);
    model.program
}

fn options() -> Options {
    Options::new(Batching::new(64, 64, 512), 4096, VOCAB)
}

fn listing(program: &Program, options: &Options) -> String {
    lower(program, options, [i32::MAX as usize; 2], 1000).unwrap().to_string()
}

#[test]
fn a_dense_model_keeps_its_launches() {
    let program = pre_norm(4096, 8, None, |model, x| model.swiglu(x, 12288));
    insta::assert_snapshot!("dense", listing(&program, &options()));
}

#[test]
fn a_mixture_of_experts_with_multipliers_keeps_its_launches() {
    let program = pre_norm(2048, 4, Some(0.25), |model, x| model.experts(x, 128, 8, 768));
    insta::assert_snapshot!("experts", listing(&program, &options()));
}
