//! What a rank holds and gathers, for shapes of real models. Their weights are zeros that are never touched.

use std::collections::HashMap;
use std::sync::Arc;

use tokmill_program::shard::Split;
use tokmill_program::{Attention, Expert, Format, Op, Program, Rope, Storage, Value, Weight};
use tokmill_runtime::{Batching, Options, Platform};

use crate::CPU;

struct Shape {
    hidden: usize,
    attention: Attention,
    inner: usize,
    experts: usize,
    vocab: usize,
}

/// Llama 3 70B, and Qwen3 30B-A3B with Granite's odd vocabulary.
fn shapes() -> [Shape; 2] {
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
fn program(shape: &Shape, layers: usize) -> Program {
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

fn weight_bytes(program: &Program) -> usize {
    let by_name: HashMap<_, _> =
        program.ops().iter().flat_map(Op::weights).map(|it| (&it.name, it.bytes().len())).collect();
    by_name.values().sum()
}

fn page_bytes(program: &Program) -> u64 {
    let options = Options::new(Batching::new(1, 1, 1), 16, 1);
    let [without, with] = [0, 1].map(|pages| CPU.runner_bytes(program, &options, pages).unwrap());
    with - without
}

#[test]
fn a_rank_holds_its_share_of_the_weights_and_of_the_kv() {
    for shape in shapes() {
        let whole = program(&shape, 2);
        for (ranks, expert_parallel) in [(2, false), (4, true), (8, false), (8, true)] {
            for rank in [0, ranks - 1] {
                let shard = Split { ranks, expert_parallel }.shard(rank, &whole, &[], &[]);
                let weights = (weight_bytes(&shard) * ranks) as f64 / weight_bytes(&whole) as f64;
                println!("width {}, rank {rank} of {ranks}: {weights:.4} of an even share", shape.hidden);
                assert!((0.99..1.1).contains(&weights), "rank {rank} of {ranks} has {weights} times its share");
                let kv_parts = ranks.min(shape.attention.kv_heads) as u64;
                assert_eq!(page_bytes(&shard) * kv_parts, page_bytes(&whole));
            }
        }
    }
}

#[test]
fn a_dense_layer_gathers_four_times_and_whole_experts_exchange_once() {
    let gathers = |shape: &Shape, layers, expert_parallel| {
        let shard = Split { ranks: 8, expert_parallel }.shard(3, &program(shape, layers), &[], &[]);
        shard.ops().iter().filter(|op| matches!(op, Op::AllGather { .. } | Op::ShardedExperts { .. })).count()
    };
    let [dense, mixture] = shapes();
    let each_layer = |shape, expert_parallel| gathers(shape, 3, expert_parallel) - gathers(shape, 2, expert_parallel);
    assert_eq!([each_layer(&dense, false), each_layer(&mixture, false), each_layer(&mixture, true)], [4, 4, 3]);
}

#[test]
fn a_size_that_does_not_divide_is_refused_with_those_that_do() {
    let whole = program(&shapes()[1], 1);
    let error = Split { ranks: 6, expert_parallel: false }.check(&whole).unwrap_err().to_string();
    assert!(error.ends_with("32 attention heads and 4 KV heads; the sizes that do are 1, 2, 4, 8, 16, 32"), "{error}");
}
