//! Decoders in the shapes of large real models. All their weights lie in one run of zeros, so they cost little memory.

use std::sync::Arc;

use tokmill_program::{Attention, Expert, Format, Op, Program, Rope, Storage, Value, Weight};

pub struct Shape {
    pub hidden: usize,
    pub attention: Attention,
    inner: usize,
    experts: usize,
    vocab: usize,
}

/// Llama 3 70B, and Qwen3 30B-A3B with Granite's odd vocabulary.
pub fn shapes() -> [Shape; 2] {
    [
        Shape { hidden: 8192, attention: Attention::new(64, 8, 128), inner: 28_672, experts: 0, vocab: 128_256 },
        Shape { hidden: 2048, attention: Attention::new(32, 4, 128), inner: 768, experts: 128, vocab: 49_155 },
    ]
}

struct Builder {
    program: Program,
    zeros: Arc<dyn Storage>,
    weights: usize,
}

impl Builder {
    /// Each starts at a byte of its own, so that no two pass for one.
    fn weight(&mut self, rows: usize, cols: usize) -> Weight {
        self.weights += 1;
        Weight::new(&self.weights.to_string(), [rows, cols], Format::Bf16, self.zeros.clone(), self.weights)
    }

    fn linear(&mut self, x: Value, rows: usize) -> Value {
        let weight = self.weight(rows, self.program.width(x));
        self.program.push(Op::Linear { x, weight, bias: None })
    }

    fn norm(&mut self, x: Value) -> Value {
        let gain = self.weight(1, self.program.width(x));
        self.program.push(Op::Norm { x, gain, eps: 1e-6 })
    }

    fn layer(&mut self, x: Value, &Shape { hidden, attention, inner, experts, .. }: &Shape) -> Value {
        let normed = self.norm(x);
        let [q, k, v] =
            [attention.heads, attention.kv_heads, attention.kv_heads].map(|it| self.linear(normed, it * 128));
        let rope = Arc::new(Rope::new(vec![1.0; 64], 1.0));
        let [q, k] = [q, k].map(|x| self.program.push(Op::Rope { x, rope: rope.clone() }));
        let mixed = self.program.push(Op::attention([q, k, v], attention));
        let b = self.linear(mixed, hidden);
        let x = self.program.push(Op::Add { a: x, b });

        let normed = self.norm(x);
        let b = if experts == 0 {
            let [gate, up] = [inner; 2].map(|rows| self.linear(normed, rows));
            let gated = self.program.push(Op::SwiGlu { gate, up });
            self.linear(gated, hidden)
        } else {
            let logits = self.linear(normed, experts);
            let route = self.program.push(Op::route(logits, 8, true));
            let expert =
                |_| Expert::new(self.weight(inner, hidden), self.weight(inner, hidden), self.weight(hidden, inner));
            let experts = (0..experts).map(expert).collect();
            self.program.push(Op::experts(normed, route, experts))
        };
        self.program.push(Op::Add { a: x, b })
    }
}

/// Its table is also its head.
pub fn program(shape: &Shape, layers: usize) -> Program {
    let zeros = Arc::new(vec![0; 2 * (shape.vocab + 1) * shape.hidden]);
    let mut builder = Builder { program: Program::default(), zeros, weights: 0 };
    let table = builder.weight(shape.vocab, shape.hidden);
    let x = builder.program.push(Op::Embed { table: table.clone() });
    let x = (0..layers).fold(x, |x, _| builder.layer(x, shape));
    let x = builder.program.push(Op::Select { x });
    let x = builder.norm(x);
    builder.program.push(Op::Linear { x, weight: table, bias: None });
    builder.program
}
