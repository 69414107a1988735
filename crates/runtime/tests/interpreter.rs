//! Each op of the interpreter, against values worked out from its definition.

use std::f32::consts::FRAC_PI_2;
use std::sync::Arc;

use tokmill_program::interpreter::row_by_row;
use tokmill_program::{Attention, DeltaRule, DeltaShape, Expert, Format, Op, Program, Rope, Value, Weight};
use tokmill_runtime::{Admission, Batching, Interpreter, Options, PageId, Platform, Row, Sampling, Span, Step};

fn matrix<const COLS: usize>(rows: &[[f32; COLS]]) -> Weight {
    let bytes: Vec<u8> = rows.as_flattened().iter().flat_map(|value| value.to_le_bytes()).collect();
    Weight::new("w", [rows.len(), COLS], Format::F32, Arc::new(bytes), 0)
}

fn linear<const COLS: usize>(p: &mut Program, x: Value, rows: &[[f32; COLS]]) -> Value {
    p.push(Op::Linear { x, weight: matrix(rows), bias: None })
}

/// Runs `build`'s ops over one input for each position, and asserts the last op's result at the last position.
#[track_caller]
fn assert_yields<const COLS: usize>(
    inputs: &[[f32; COLS]],
    expected: &[f32],
    build: impl Fn(&mut Program, Value) -> Value,
) {
    let (mut program, width, len) = (Program::default(), expected.len(), inputs.len());
    let x = program.push(Op::Embed { table: matrix(inputs) });
    let x = build(&mut program, x);
    let x = program.push(Op::Select { x });
    // The result becomes the logits, with a zero after it that the softmax's shift can be read from.
    let copy = (0..(width + 1) * width).flat_map(|index| f32::from(index / width == index % width).to_le_bytes());
    let weight = Weight::new("copy", [width + 1, width], Format::F32, Arc::new(copy.collect::<Vec<_>>()), 0);
    program.push(Op::Linear { x, weight, bias: None });

    let options = Options::new(Batching::new(1, 1, len), 16, width + 1);
    let mut runner = Interpreter.compile(&program, &options).unwrap();
    let sampling = Sampling { logprobs: Some(width + 1), ..Sampling::default() };
    let state = (1..=Interpreter.state_pages(&program, &options).unwrap().working as u32).map(PageId).collect();
    let tokens = (0..len as u32).collect();
    let admission = Admission { row: Row(0), tokens, prompt_len: len, sampling, state, ..Admission::default() };
    let span = Span { row: Row(0), start: 0, len, new_pages: vec![PageId(0)], picks: 1, ..Span::default() };
    runner.forward(Step { admissions: vec![admission], spans: vec![span], ..Step::default() }).unwrap();
    runner.sample(Vec::new()).unwrap();

    let mut top = runner.wait().unwrap().picks.remove(0).logprobs.unwrap().top;
    top.sort_by_key(|entry| entry.0);
    let got: Vec<f32> = top[..width].iter().map(|entry| entry.1 - top[width].1).collect();
    assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "got {got:?}, expected {expected:?}");
}

fn silu(x: f32) -> f32 {
    x * x.exp() / (x.exp() + 1.0)
}

#[test]
fn linear_sums_every_column_and_adds_its_bias() {
    let (weight, bias) = (matrix(&[[1.0; 11], [-0.5; 11]]), Some(matrix(&[[1.0, 2.0]])));
    assert_yields(&[[0.5; 11]], &[6.5, -0.75], |p, x| {
        p.push(Op::Linear { x, weight: weight.clone(), bias: bias.clone() })
    });
}

#[test]
fn norm_treats_each_head_alone() {
    // The mean squares are 5 and 0, so with eps the roots are 3 and 2.
    let norm = |p: &mut Program, x| p.push(Op::Norm { x, gain: matrix(&[[6.0, 2.0]]), eps: 4.0 });
    assert_yields(&[[1.0, -3.0, 0.0, 0.0]], &[2.0, -2.0, 0.0, 0.0], norm);
}

#[test]
fn rope_pairs_the_halves_of_a_head() {
    let rope = Arc::new(Rope::new(vec![FRAC_PI_2, 0.0], 2.0));
    let turn = |p: &mut Program, x| p.push(Op::Rope { x, rope: rope.clone() });
    assert_yields(&[[1.0, 2.0, 3.0, 4.0]; 2], &[-6.0, 4.0, 2.0, 8.0], turn);
}

#[test]
fn attention_groups_neighbouring_heads_and_its_window_counts_the_query() {
    let attend = |window| {
        move |p: &mut Program, x| {
            // The queries are 1, 0, 1, 0. Both heads have the same key, and opposite values.
            let q = linear(p, x, &[[1.0, 0.0, 0.0], [0.0; 3], [1.0, 0.0, 0.0], [0.0; 3]]);
            let k = linear(p, x, &[[0.0, 1.0, 0.0]; 2]);
            let v = linear(p, x, &[[0.0, 0.0, 1.0], [0.0, 0.0, -1.0]]);
            let shape = Attention { scale: 2f32.ln(), window, ..Attention::new(4, 2, 1) };
            p.push(Op::attention([q, k, v], shape))
        }
    };
    let inputs = [[1.0, 2.0, 9.0], [1.0, 1.0, 0.0], [1.0, 0.0, 6.0]];
    assert_yields(&inputs, &[6.0, 5.0, -6.0, -5.0], attend(None));
    assert_yields(&inputs, &[2.0, 3.0, -2.0, -3.0], attend(Some(2)));
}

#[test]
fn swiglu_gates_with_its_first_input() {
    assert_yields(&[[1.0, -2.0]], &[silu(1.0) * 3.0 + 1.0, silu(-2.0) * -6.0 - 2.0], |p, x| {
        let up = p.push(Op::Scale { x, factor: 3.0 });
        let b = p.push(Op::SwiGlu { gate: x, up });
        p.push(Op::Add { a: x, b })
    });
}

#[test]
fn routing_breaks_ties_by_id_and_normalises_on_request() {
    let logits = [vec![[2.0, 5.0, 1.0, 2.0].map(f32::ln).to_vec()]];
    for (normalize, expected) in [(false, [1.0, 0.5, 0.0, 0.2]), (true, [1.0, 5.0 / 7.0, 0.0, 2.0 / 7.0])] {
        let got = row_by_row(&Op::route(Value(0), 2, normalize), &logits, |row| row).concat();
        assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "got {got:?}, expected {expected:?}");
    }
}

#[test]
fn a_partial_rope_leaves_the_rest_of_each_head() {
    let rope = Arc::new(Rope { head_dim: 3, ..Rope::new(vec![FRAC_PI_2], 1.0) });
    let inputs = [[0.0; 6], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]];
    assert_yields(&inputs, &[-2.0, 1.0, 3.0, -5.0, 4.0, 6.0], |p, x| p.push(Op::Rope { x, rope: rope.clone() }));
}

#[test]
fn values_may_be_narrower_than_keys() {
    assert_yields(&[[1.0, 0.0], [0.0, 1.0]], &[3.0], |p, x| {
        let q = linear(p, x, &[[0.0; 2]; 2]);
        let v = linear(p, x, &[[2.0, 4.0]]);
        p.push(Op::attention([q, x, v], Attention { value_dim: 1, ..Attention::new(1, 1, 2) }))
    });
}

#[test]
fn a_causal_conv_weighs_the_newest_tokens_last() {
    let conv = |p: &mut Program, x| p.push(Op::CausalConv { x, weight: matrix(&[[0.5, 0.25, 1.0]]), bias: None });
    assert_yields(&[[2.0]], &[2.0], conv);
    assert_yields(&[[8.0], [2.0], [4.0], [1.0]], &[3.0], conv);
}

#[test]
fn the_delta_rule_decays_its_state_and_corrects_what_it_recalls() {
    // With gates of zero, the strength is 1/2, and so is what is kept. The state goes 0, 4, and then 2 + (6 - 2) / 2.
    assert_yields(&[[9.0, 9.0, 8.0], [9.0, 9.0, 6.0]], &[4.0], |p, qkv| {
        let gate = linear(p, qkv, &[[0.0; 3]]);
        let shape = DeltaShape { key_heads: 1, value_heads: 1, key_dim: 1, value_dim: 1, heads_alternate: false };
        let rule = DeltaRule { shape, rate: matrix(&[[1.0]]), decay_bias: matrix(&[[0.0]]) };
        p.push(Op::GatedDelta { qkv, decay: gate, strength: gate, rule })
    });
}

#[test]
fn experts_are_weighted_by_their_shares() {
    let expert = |gate| Expert::new(matrix(&[[gate]]), matrix(&[[2.0]]), matrix(&[[0.5]]));
    assert_yields(&[[1.0]], &[0.6 * silu(3.0) + 0.3 * silu(1.0)], |p, x| {
        let logits = linear(p, x, &[3.0, 1.0, 6.0].map(|share: f32| [share.ln()]));
        let route = p.push(Op::route(logits, 2, false));
        p.push(Op::experts(x, route, [1.0, 2.0, 3.0].map(expert).into()))
    });
}
