//! Widths that nothing divides, held to a far tighter bound than platforms in general: activations here are f32.

use std::sync::Arc;

use half::f16;
use tokmill_cpu::{Cpu, Kernels};
use tokmill_program::{Attention, BlockScales, Expert, Format, Op, Program, Quant, Rope, Value, Weight};
use tokmill_runtime::{
    Admission, Batching, Fusion, Interpreter, Options, PageId, Pick, Platform, Precision, Row, Runner, Sampling, Span,
    Step,
};

use crate::cpu;

const VOCAB: usize = 83;
const HIDDEN: usize = 37;
const TOKENS: usize = 300;

/// Builds a program whose weights all have one format.
struct Builder {
    program: Program,
    format: fn([usize; 2]) -> Format,
    state: u32,
}

impl Builder {
    fn bits(&mut self) -> u32 {
        self.state ^= self.state << 13;
        self.state ^= self.state >> 17;
        self.state ^= self.state << 5;
        self.state
    }

    /// Random signs and fractions, with magnitudes from 1/32 to 1/8. FP8 gets there through its scales.
    fn weight(&mut self, shape: [usize; 2]) -> Weight {
        let format = (self.format)(shape);
        let (free, fixed) = match format {
            Format::F32 => (0x80ff_ffff_u32, 0x3d00_0000),
            Format::F16 => (0x87ff, 0x2800),
            Format::Bf16 => (0x80ff, 0x3d00),
            _ => (0xbf, 0),
        };
        let mut bytes = Vec::new();
        for _ in 0..shape[0] * shape[1] {
            bytes.extend(&(self.bits() & free | fixed).to_le_bytes()[..format.bytes(1)]);
        }
        Weight::new(&self.state.to_string(), shape, format, Arc::new(bytes), 0)
    }

    fn linear(&mut self, x: Value, outputs: usize) -> Value {
        let weight = self.weight([outputs, self.program.width(x)]);
        let bias = Some(self.weight([1, outputs]));
        self.program.push(Op::Linear { x, weight, bias })
    }

    fn norm(&mut self, x: Value) -> Value {
        let gain = self.weight([1, self.program.width(x)]);
        let x = self.program.push(Op::Norm { x, gain, eps: 1e-5 });
        self.program.push(Op::Scale { x, factor: 12.0 })
    }

    /// An embedding, `middle` and a head.
    fn build(format: fn([usize; 2]) -> Format, middle: impl Fn(&mut Self, Value) -> Value) -> Program {
        let mut builder = Self { program: Program::default(), format, state: 1 };
        let table = builder.weight([VOCAB, HIDDEN]);
        let x = builder.program.push(Op::Embed { table });
        let x = builder.norm(x);
        let x = middle(&mut builder, x);
        let x = builder.program.push(Op::Select { x });
        let x = builder.norm(x);
        builder.linear(x, VOCAB);
        builder.program
    }
}

fn mlp(b: &mut Builder, x: Value) -> Value {
    let gate = b.linear(x, 1101);
    let up = b.linear(x, 1101);
    let active = b.program.push(Op::SwiGlu { gate, up });
    let down = b.linear(active, HIDDEN);
    b.program.push(Op::Add { a: x, b: down })
}

fn options() -> Options {
    Options { pages: Some(19), ..Options::new(Batching::new(TOKENS, TOKENS, TOKENS), 400, VOCAB) }
}

fn compile(platform: &dyn Platform, program: &Program, weights: Precision) -> Box<dyn Runner> {
    platform.compile(program, &Options { weights, ..options() }).unwrap()
}

/// Submits a step that scores `len` positions of one text.
fn submit(runner: &mut dyn Runner, start: usize, len: usize) {
    let mut step = Step::default();
    let mut span = Span { row: Row(0), start, len, picks: len, ..Span::default() };
    if start == 0 {
        let tokens = (0..=TOKENS).map(|at| (at * at / 3 % VOCAB) as u32).collect();
        let sampling = Sampling { logprobs: Some(0), ..Sampling::default() };
        step.admissions.push(Admission {
            row: span.row,
            tokens,
            prompt_len: TOKENS + 1,
            sampling,
            ..Admission::default()
        });
        span.new_pages.extend((0..19).rev().map(PageId));
    }
    step.spans.push(span);
    runner.forward(step).unwrap();
    runner.sample(Vec::new()).unwrap();
}

fn score(platform: &dyn Platform, program: &Program, weights: Precision) -> Vec<Pick> {
    let mut runner = compile(platform, program, weights);
    let mut picks = Vec::new();
    for len in [1, 2, 3, 4, 5, 6, 7, 13, 257, 1, 1] {
        submit(&mut *runner, picks.len(), len);
        picks.extend(runner.wait().unwrap().picks);
    }
    picks
}

fn assert_within(bound: f32, program: &Program) {
    assert_paths_within(|_| bound, program, Precision::Auto);
}

/// For programs in which one matmul has an even number of inputs.
fn assert_bf16_within_rounding(program: &Program) {
    // Pairs round its inputs by 0.17% each, on logits of about 1, and this is the largest of 300 errors.
    assert_paths_within(|path| if path.has_pairs() { 3.0 * 0.0017 } else { F32_ROUNDING }, program, Precision::Auto);
}

fn assert_paths_within(bound: impl Fn(Kernels) -> f32, program: &Program, weights: Precision) {
    let expected = score(&Interpreter, program, Precision::Auto);
    for kernels in Kernels::available() {
        let picks = score(&cpu(kernels, 2), program, weights);
        assert_eq!(picks.len(), TOKENS);
        for (at, (got, expected)) in picks.iter().zip(&expected).enumerate() {
            let [got, expected] = [got, expected].map(|pick| pick.logprobs.as_ref().unwrap().logprob);
            assert!((got - expected).abs() <= bound(kernels), "{kernels:?} at {at}: {got}, not {expected}");
        }
    }
}

fn fp8_blocks([rows, cols]: [usize; 2]) -> Format {
    let values = (0..rows.div_ceil(5) * cols.div_ceil(7)).map(|block| 0.1 + 0.03 * (block % 11) as f32).collect();
    Format::Fp8(BlockScales::new([5, 7], values))
}

/// A few dozen roundings of f32. Rounding anything to f16 or bf16 would cost a hundred times more.
const F32_ROUNDING: f32 = 1e-5;

#[test]
fn weights_of_every_format_keep_their_precision() {
    for format in [|_| Format::F32, |_| Format::F16, |_| Format::Bf16, fp8_blocks] {
        assert_within(F32_ROUNDING, &Builder::build(format, mlp));
    }
}

#[test]
fn bf16_pairs_take_rows_of_several_segments() {
    // A matrix unit takes only the second, which is whole runs.
    for width in [2102, 2080] {
        let wide = |b: &mut Builder, x| {
            let x = b.linear(x, width);
            b.linear(x, HIDDEN)
        };
        assert_bf16_within_rounding(&Builder::build(|_| Format::Bf16, wide));
    }
}

#[test]
fn int8_takes_rows_that_are_not_whole_runs() {
    // Six roundings of 0.7% each, on logits of about 1, and the largest of 300 errors.
    let program = Builder::build(|_| Format::Bf16, mlp);
    assert_paths_within(|_| 3.0 * 0.007 * 6f32.sqrt(), &program, Precision::Int8);
    assert_ne!(score(&Cpu, &program, Precision::Int8), score(&Cpu, &program, Precision::Auto));
}

#[test]
fn experts_take_any_width() {
    let mixture = |b: &mut Builder, x| {
        let logits = b.linear(x, 5);
        let route = b.program.push(Op::route(logits, 3, false));
        let experts = [(); 5].map(|()| {
            let [gate, up, down] = [[70, HIDDEN], [70, HIDDEN], [HIDDEN, 70]].map(|shape| b.weight(shape));
            Expert::new(gate, up, down)
        });
        b.program.push(Op::experts(x, route, experts.into()))
    };
    assert_within(F32_ROUNDING, &Builder::build(|_| Format::F16, mixture));
    assert_bf16_within_rounding(&Builder::build(|_| Format::Bf16, mixture));
}

/// Real models have a few channels that are hundreds of times as large as the rest.
#[test]
fn a_large_input_of_a_k_quant_coarsens_only_its_own_32_values() {
    for quant in [Quant::Q4K, Quant::Q5K] {
        let beside_an_outlier = |b: &mut Builder, x| {
            let x = b.linear(x, 256);
            let gain = Weight::from_values("gain", [1, 256], (0..256).map(|at| if at == 5 { 300.0 } else { 1.0 }));
            let x = b.program.push(Op::Norm { x, gain, eps: 1e-5 });
            let mut bytes = Vec::new();
            for _ in 0..HIDDEN {
                let mut block: Vec<u8> = (0..quant.block().1).map(|_| b.bits() as u8).collect();
                let middle_code = (1 << (quant.scheme().codes.bits() - 1)) as f32;
                block[..2].copy_from_slice(&f16::from_f32(1e-4).to_le_bytes());
                block[2..4].copy_from_slice(&f16::from_f32(1e-4 * middle_code).to_le_bytes());
                // The factors of the first 32 weights are zero, so the result is all from the other inputs.
                block[4] &= !63;
                block[8] &= !63;
                bytes.extend(block);
            }
            let weight = Weight::new("blocks", [HIDDEN, 256], Format::Blocks(quant), Arc::new(bytes), 0);
            b.program.push(Op::Linear { x, weight, bias: None })
        };
        // One rounding of 0.7%, on logits of about 1, and the largest of 300 errors. With a scale for all 256 values,
        // most of them would round to zero.
        assert_within(4.0 * 0.007, &Builder::build(|_| Format::F32, beside_an_outlier));
    }
}

#[test]
fn attention_takes_any_head_size_group_and_window() {
    for (heads, kv_heads, head_dim, window) in [(3, 3, 2, Some(1)), (50, 1, 10, Some(21)), (10, 2, 82, None)] {
        let attention = |b: &mut Builder, x| {
            let frequencies = (1..=head_dim / 2).map(|pair| 1.0 / pair as f32).collect();
            let rope = Arc::new(Rope::new(frequencies, 1.1));
            let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| b.linear(x, heads * head_dim));
            let [q, k] = [q, k].map(|x| b.program.push(Op::Rope { x, rope: rope.clone() }));
            let shape = Attention { scale: 0.5, window, ..Attention::new(heads, kv_heads, head_dim) };
            b.program.push(Op::attention([q, k, v], shape))
        };
        // Keys and values have 11 significant bits, and logprobs spread over a few units.
        assert_within(4.0 / 2048.0, &Builder::build(|_| Format::F32, attention));
    }
}

#[test]
fn a_nan_in_fp8_weights_corrupts_the_pick() {
    let with_nan = |b: &mut Builder, x| {
        let format = fp8_blocks([1, HIDDEN]);
        let bytes: Vec<u8> = (0..HIDDEN).map(|at| if at == 9 { 0xff } else { 0x38 }).collect();
        let weight = Weight::new("nan", [1, HIDDEN], format, Arc::new(bytes), 0);
        b.program.push(Op::Linear { x, weight, bias: None })
    };
    assert!(score(&Cpu, &Builder::build(fp8_blocks, with_nan), Precision::Auto).iter().all(|pick| pick.corrupted));
}

#[test]
fn only_steps_submitted_while_profiling_report_their_kernels() {
    let mut runner = compile(&Cpu, &Builder::build(|_| Format::Bf16, mlp), Precision::Auto);
    for (start, on) in [false, true, false].into_iter().enumerate() {
        runner.profile(on).unwrap();
        submit(&mut *runner, start, 1);
    }
    let [before, during, after] = [(); 3].map(|()| runner.wait().unwrap().kernels);
    assert!(before.is_empty() && after.is_empty());
    let names: Vec<_> = during.iter().map(|kernel| kernel.name).collect();
    assert_eq!(names.join(" "), "embed norm scale linear swiglu linear add select norm scale linear sample");
    assert!(during.windows(2).all(|pair| pair[0].start + pair[0].duration <= pair[1].start));
    assert!(runner.wait().is_err());
}

#[test]
fn without_fusion_each_op_runs_by_itself() {
    let program = Builder::build(|_| Format::Bf16, mlp);
    let mut runner = Cpu.compile(&program, &Options { fusion: Fusion::Off, ..options() }).unwrap();
    runner.profile(true).unwrap();
    submit(&mut *runner, 0, 1);
    let kernels = runner.wait().unwrap().kernels;
    let expected: Vec<_> = program.ops().iter().map(Op::name).chain(["sample"]).collect();
    assert_eq!(kernels.iter().map(|kernel| kernel.name).collect::<Vec<_>>(), expected);
}
