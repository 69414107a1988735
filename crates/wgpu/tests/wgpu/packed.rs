//! Low-bit weights, held to a bound that rounding them to bf16 would break. Without attention, all else is in f32.

use tokmill_conformance::weights::{AWQ, GPTQ_DESC_ACT, Storage};
use tokmill_program::{Expert, Op, PAGE_TOKENS, Program};
use tokmill_runtime::{Admission, Batching, Interpreter, Options, PageId, Platform, Row, Runner, Sampling, Span, Step};

use crate::Cramped;

const VOCAB: usize = 256;
/// Its last run is partial.
const HIDDEN: usize = 72;
const INNER: usize = 64;
const TOKENS: usize = 600;
const PAGES: usize = TOKENS.div_ceil(PAGE_TOKENS);

/// Each reordered matrix has an order of its own, and the head is tied to the embedding.
fn program() -> Program {
    let mut count = 0;
    let mut weight = |storage: Storage, rows: usize, cols: usize| {
        count += 1;
        let values: Vec<f32> = (0..rows * cols).map(|at| ((at + count).pow(2) % 1009) as f32 / 1500.0 - 0.33).collect();
        storage.store(&count.to_string(), cols, &values)
    };
    let mut program = Program::default();
    let table = weight(GPTQ_DESC_ACT, VOCAB, HIDDEN);
    let embedded = program.push(Op::Embed { table: table.clone() });
    let linear =
        |rows| program.push(Op::Linear { x: embedded, weight: weight(GPTQ_DESC_ACT, rows, HIDDEN), bias: None });
    let [a, b, logits] = [HIDDEN, HIDDEN, 4].map(linear);
    let x = program.push(Op::Add { a, b });
    let route = program.push(Op::route(logits, 2, true));
    let expert = |[gate, up, down]: [Storage; 3]| {
        Expert::new(weight(gate, INNER, HIDDEN), weight(up, INNER, HIDDEN), weight(down, HIDDEN, INNER))
    };
    let formats =
        [[AWQ, AWQ, GPTQ_DESC_ACT], [GPTQ_DESC_ACT; 3], [AWQ, GPTQ_DESC_ACT, GPTQ_DESC_ACT], [GPTQ_DESC_ACT; 3]];
    let x = program.push(Op::experts(x, route, formats.map(expert).into()));
    let x = program.push(Op::Select { x });
    program.push(Op::Linear { x, weight: table, bias: None });
    program
}

/// Those of one text, in steps of these sizes.
fn logprobs(runner: &mut dyn Runner, sizes: &[usize]) -> Vec<f32> {
    let mut logprobs = Vec::new();
    for &len in sizes {
        let mut step = Step::default();
        let mut span = Span { row: Row(0), start: logprobs.len(), len, picks: len, ..Span::default() };
        if span.start == 0 {
            step.admissions.push(Admission {
                tokens: (0..=TOKENS).map(|at| (at * at / 3 % VOCAB) as u32).collect(),
                prompt_len: TOKENS + 1,
                sampling: Sampling { logprobs: Some(0), ..Sampling::default() },
                ..Admission::default()
            });
            span.new_pages.extend((0..PAGES as u32).map(PageId));
        }
        step.spans.push(span);
        runner.forward(step).unwrap();
        runner.sample(Vec::new()).unwrap();
        logprobs.extend(runner.wait().unwrap().picks.into_iter().map(|pick| pick.logprobs.unwrap().logprob));
    }
    logprobs
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn reordered_inputs_and_unlike_experts_keep_their_values_when_cut_into_pieces() {
    let program = program();
    let options = Options { pages: Some(PAGES), ..Options::new(Batching::new(1, TOKENS, TOKENS), TOKENS + 1, VOCAB) };
    let expected = logprobs(&mut *Interpreter.compile(&program, &options).unwrap(), &[TOKENS]);
    // This cuts the embedding and the experts' last matrices in two.
    let mut runner = Cramped::pieces(12_000).compile(&program, &options).unwrap();
    let whole = logprobs(&mut *runner, &[TOKENS]);
    let errors = whole.iter().zip(&expected).map(|(got, expected)| (got - expected).abs());
    let largest = errors.max_by(f32::total_cmp).unwrap();
    assert!(largest < 1e-4, "{largest}");
    assert_eq!(logprobs(&mut *runner, &[1, 1, 6, 40]), whole[..48]);
}
