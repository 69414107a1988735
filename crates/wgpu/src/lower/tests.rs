//! Pins the launches of real models' shapes, so that a lost fusion shows without a GPU.

use std::sync::Arc;

use anyhow::Result;
use tokmill_conformance::weights;
use tokmill_program::{Activation, Attention, Expert, Format, Op, Program, Rope, Storage, Value, Weight};
use tokmill_runtime::{Batching, Fusion, Options};

use super::{Limits, decoder, encoder};
use crate::plan::{Buffer, Capacity, Launch, Piece, Plan};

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
        let attended = self.push(Op::attention([q, k, v], shape));
        self.linear(attended, self.program.width(x))
    }

    fn swiglu(&mut self, x: Value, width: usize) -> Value {
        let [gate, up] = [(); 2].map(|()| self.linear(x, width));
        let inner = self.push(Op::SwiGlu { gate, up });
        self.linear(inner, self.program.width(x))
    }

    fn geglu(&mut self, x: Value, width: usize) -> Value {
        let [gate, up] = [(); 2].map(|()| self.linear(x, width));
        let gate = self.push(Op::Activate { x: gate, function: Activation::GeluTanh });
        let inner = self.push(Op::Mul { a: gate, b: up });
        self.linear(inner, self.program.width(x))
    }

    fn embed(&mut self, hidden: usize) -> Value {
        let table = self.weight(VOCAB, hidden);
        self.push(Op::Embed { table })
    }

    fn head(&mut self, x: Value) -> Value {
        let selected = self.push(Op::Select { x });
        let normed = self.norm(selected, self.program.width(x));
        self.linear(normed, VOCAB)
    }

    fn experts(&mut self, x: Value, count: usize, top_k: usize, width: usize) -> Value {
        let hidden = self.program.width(x);
        let logits = self.linear(x, count);
        let route = self.push(Op::route(logits, top_k, true));
        let expert =
            |_| Expert::new(self.weight(width, hidden), self.weight(width, hidden), self.weight(hidden, width));
        let experts = (0..count).map(expert).collect();
        self.push(Op::experts(x, route, experts))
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

/// Layers of Gemma 3 with these windows, and a soft cap on the logits.
fn sandwich_norm(windows: &[Option<usize>]) -> Program {
    const HIDDEN: usize = 2560;
    let mut model = Model::new();
    let mut x = model.embed(HIDDEN);
    x = model.scale(x, Some(50.0));
    for &window in windows {
        for is_attention in [true, false] {
            let normed = model.norm(x, HIDDEN);
            let branch = match is_attention {
                true => model.attention(normed, Attention { window, ..Attention::new(8, 4, 256) }),
                false => model.geglu(normed, 10240),
            };
            let b = model.norm(branch, HIDDEN);
            x = model.push(Op::Add { a: x, b });
        }
    }
    x = model.head(x);
    x = model.scale(x, Some(1.0 / 30.0));
    x = model.push(Op::Activate { x, function: Activation::Tanh });
    model.scale(x, Some(30.0));
    model.program
}

fn options() -> Options {
    Options::new(Batching::new(64, 64, 512), 4096, VOCAB)
}

fn try_plan(program: &Program, options: &Options) -> Result<Plan> {
    let limits = Limits { binding_bytes: i32::MAX as usize, piece_bytes: i32::MAX as usize, ..Limits::NONE };
    decoder(program, options, limits, 1000)
}

fn plan(program: &Program, options: &Options) -> Plan {
    try_plan(program, options).unwrap()
}

/// The launches by name, a line each, without their variants for steps of other sizes.
fn outline(plan: &Plan) -> String {
    let name = |launch: &Launch| match launch.name {
        "row-wise" => format!("[{}]", launch.kernel.name),
        name => name.into(),
    };
    let mut launches: Vec<_> = plan.launches().collect();
    launches.dedup_by_key(|launch| (launch.name, launch.buffers.clone()));
    launches.into_iter().map(name).collect::<Vec<_>>().join("\n")
}

#[test]
fn a_dense_model_keeps_its_launches() {
    let program = pre_norm(4096, 8, None, |model, x| model.swiglu(x, 12288));
    insta::assert_snapshot!("dense", plan(&program, &options()));
}

#[test]
fn a_mixture_of_experts_with_multipliers_keeps_its_launches() {
    let program = pre_norm(2048, 4, Some(0.25), |model, x| model.experts(x, 128, 8, 768));
    insta::assert_snapshot!("experts", plan(&program, &options()));
}

#[test]
fn runs_of_row_wise_ops_that_match_no_rule_become_one_kernel_each() {
    insta::assert_snapshot!("sandwich_norm", outline(&plan(&sandwich_norm(&[None]), &options())));
}

#[test]
fn without_fusion_each_op_runs_by_itself() {
    let program = pre_norm(2048, 4, Some(0.25), |model, x| model.experts(x, 128, 8, 768));
    insta::assert_snapshot!("unfused", outline(&plan(&program, &Options { fusion: Fusion::Off, ..options() })));
}

#[test]
fn encoders_keep_their_launches() {
    let outline = |(program, largest)| {
        let capacity = Capacity::new(&program, &largest, 1);
        outline(&encoder(&program, &capacity, Fusion::On, Limits::NONE).unwrap())
    };
    let outlines: Vec<_> = tokmill_conformance::encoders().into_iter().map(outline).collect();
    insta::assert_snapshot!("encoders", outlines.join("\n\n"));
}

#[test]
fn layers_share_their_scratch() {
    let scratch = |layers: usize| -> usize {
        let plan = plan(&sandwich_norm(&vec![None; layers]), &options());
        plan.bytes.iter().filter(|(buffer, _)| matches!(buffer, Buffer::Scratch(_))).map(|(_, bytes)| bytes).sum()
    };
    assert_eq!(scratch(12), scratch(3));
}

#[test]
fn a_page_holds_the_layers_of_one_cache_group() {
    let program = sandwich_norm(&[Some(1024), Some(1024), None, Some(1024), Some(1024), None]);
    let single = plan(&program, &options());
    let grouped = plan(&program, &Options { cache_groups: true, ..options() });
    assert_eq!((single.cache_groups, grouped.cache_groups), (1, 3));
    assert_eq!(single.page_bytes, 3 * grouped.page_bytes);
}

#[test]
fn ops_that_the_logits_do_not_need_are_left_out() {
    let mut model = Model::new();
    let x = model.embed(256);
    model.swiglu(x, 512);
    model.head(x);
    assert_eq!(outline(&plan(&model.program, &options())), "place\nembed\nnorm\nhead\nadjust\npick\naccept");
}

#[test]
fn heads_that_no_kernel_takes_are_refused_with_their_width() {
    for head_dim in [20, 520] {
        let mut model = Model::new();
        let x = model.embed(256);
        let attended = model.attention(x, Attention::new(2, 1, head_dim));
        model.head(attended);
        let error = try_plan(&model.program, &options()).err().expect("it is refused");
        assert!(error.to_string().contains(&format!("values of {head_dim}")), "{error}");
    }
}

#[test]
fn reordered_matrices_and_unlike_experts_take_about_the_bytes_of_their_files() {
    let values = vec![1.0; 512 * 512];
    let stored = |storage: weights::Storage| storage.store("", 512, &values);
    let mixed = [weights::GPTQ_DESC_ACT, weights::AWQ, weights::NVFP4].map(|storage| vec![stored(storage)]);
    for experts in [&mixed[..1], &mixed[..]] {
        let bytes: usize = Piece::cut(experts, usize::MAX).unwrap().iter().map(Piece::bytes).sum();
        let bits = 8.0 * bytes as f32 / (experts.len() * values.len()) as f32;
        assert!((4.0..4.6).contains(&bits), "{bits}");
    }
}
