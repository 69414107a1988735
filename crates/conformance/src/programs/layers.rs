//! Emits layers with seeded random weights, for the programs that are not plain text models.

use tokmill_program::{Activation, Affine, Attention, Op, Program, Value, Weight, Window};

use crate::programs::weights::Storage;
use crate::random::Random;

pub struct Layers {
    pub program: Program,
    pub random: Random,
}

impl Layers {
    pub fn new() -> Self {
        Self { program: Program::default(), random: Random::new(11) }
    }

    pub fn push(&mut self, op: Op) -> Value {
        self.program.push(op)
    }

    pub fn weight(&mut self, [rows, cols]: [usize; 2], middle: f32, rms: f32) -> Weight {
        let values: Vec<_> = (0..rows * cols).map(|_| middle + self.random.centred(rms)).collect();
        Storage::Bf16.store(&format!("weight{}", self.random.bits()), cols, &values)
    }

    /// Its results lean to one side, which only a true layer norm takes out again.
    fn matrix_and_bias(&mut self, rows: usize, cols: usize) -> (Weight, Option<Weight>) {
        (self.weight([rows, cols], 0.0, (cols as f32).powf(-0.5)), Some(self.weight([1, rows], 0.2, 0.3)))
    }

    pub fn linear(&mut self, x: Value, width: usize) -> Value {
        let (weight, bias) = self.matrix_and_bias(width, self.program.width(x));
        self.push(Op::Linear { x, weight, bias })
    }

    pub fn conv(&mut self, x: Value, width: usize, window: Window) -> Value {
        let (weight, bias) = self.matrix_and_bias(width, self.program.width(x) * window.taps());
        self.push(Op::Conv { x, weight, bias, window })
    }

    pub fn affine(&mut self, x: Value) -> Affine {
        let [gain, bias] = [1.0, 0.0].map(|middle| self.weight([1, self.program.width(x)], middle, 0.2));
        Affine { gain, bias, eps: 1e-5 }
    }

    pub fn layer_norm(&mut self, x: Value) -> Value {
        let affine = self.affine(x);
        self.push(Op::LayerNorm { x, affine })
    }

    pub fn norm(&mut self, x: Value, width: usize) -> Value {
        let gain = self.weight([1, width], 1.0, 0.2);
        self.push(Op::Norm { x, gain, eps: 1e-5 })
    }

    pub fn activate(&mut self, x: Value, function: Activation) -> Value {
        self.push(Op::Activate { x, function })
    }

    pub fn positions(&mut self, x: Value, count: usize) -> Value {
        let table = self.weight([count, self.program.width(x)], 0.1, 0.5);
        self.push(Op::Positions { x, table })
    }

    /// With its projections. `cos_sin` brings head norms too.
    pub fn attention(&mut self, x: Value, from: Value, shape: Attention, cos_sin: Option<Value>) -> Value {
        let [mut q, mut k, v] = [(x, shape.heads), (from, shape.kv_heads), (from, shape.kv_heads)]
            .map(|(x, heads)| self.linear(x, heads * shape.head_dim));
        if let Some(cos_sin) = cos_sin {
            [q, k] = [q, k].map(|x| self.norm(x, shape.head_dim));
            [q, k] = [q, k].map(|x| self.push(Op::Rotate { x, cos_sin }));
        }
        let mixed = self.push(Op::attention([q, k, v], shape));
        self.linear(mixed, self.program.width(x))
    }

    pub fn mlp(&mut self, x: Value, function: Activation) -> Value {
        let hidden = self.linear(x, 200);
        let hidden = self.activate(hidden, function);
        self.linear(hidden, self.program.width(x))
    }

    /// Adds a branch of the layer-normed stream to it.
    pub fn residual(&mut self, x: Value, branch: impl FnOnce(&mut Self, Value) -> Value) -> Value {
        let normed = self.layer_norm(x);
        let b = branch(self, normed);
        self.push(Op::Add { a: x, b })
    }
}
