//! Makes one program from another, and prints one.

use std::fmt::Write;

use tokmill_program::{Format, Op, Program, Value, Weight};

/// The same program with each weight replaced.
pub fn with_weights(program: &Program, replace: impl Fn(&Weight) -> Weight) -> Program {
    let mut changed = Program::default();
    for mut op in program.ops().iter().cloned() {
        for weight in weights_mut(&mut op) {
            *weight = replace(weight);
        }
        changed.push(op);
    }
    changed
}

/// The same ops in another order, in which each must follow its inputs.
pub fn reordered(program: &Program, order: &[Value]) -> Program {
    let mut changed = Program::default();
    for &value in order {
        let mut op = program[value].clone();
        for input in op.inputs_mut() {
            *input = Value(order.iter().position(|old| old == input).expect("every op has a place"));
        }
        changed.push(op);
    }
    changed
}

/// A line for each op, such as `5: [64] linear(4) Bf16 Bf16`.
pub fn listing(program: &Program) -> String {
    let mut text = String::new();
    for value in program.values() {
        let op = &program[value];
        let inputs: Vec<String> = op.inputs().iter().map(|input| input.0.to_string()).collect();
        let width = program.width(value);
        let inputs = inputs.join(", ");
        writeln!(text, "{:3}: [{width}] {}({inputs}) {}", value.0, op.name(), settings(op)).expect("a string grows");
    }
    text
}

fn settings(op: &Op) -> String {
    let describe = |weight: &Weight| match &weight.format {
        Format::Fp8(_) => format!("{weight:?} Fp8"),
        format => format!("{weight:?} {format:?}"),
    };
    let weights = || op.weights().into_iter().map(describe).collect::<Vec<_>>().join(", ");
    match op {
        Op::Rope { rope, .. } => format!("{} pairs in heads of {}", rope.frequencies.len(), rope.head_dim),
        Op::Attention { shape, .. } => format!("{shape:?} {}", weights()),
        Op::GatedDelta { rule, .. } | Op::Mamba { rule, .. } => format!("{:?}", rule.shape),
        Op::Scale { factor, .. } => factor.to_string(),
        Op::Route { top_k, normalize, router, .. } => format!("top {top_k}, normalize: {normalize}, {router:?}"),
        Op::Concat { slices, heads } => format!("{heads} heads of {slices:?}"),
        Op::Experts { experts, activation, .. } => {
            format!("{} like {}, {activation:?}", experts.len(), describe(&experts[0].up))
        }
        Op::Source { len, .. } => format!("{len} rows"),
        Op::GroupNorm { groups, .. } => format!("{groups} groups"),
        Op::Activate { function, .. } => format!("{function:?}"),
        Op::Conv { window, .. } => format!("{window:?}, {}", weights()),
        _ => weights(),
    }
}

fn weights_mut(op: &mut Op) -> Vec<&mut Weight> {
    match op {
        Op::Embed { table } | Op::Positions { table, .. } | Op::Norm { gain: table, .. } => vec![table],
        Op::Gather { table, .. } => vec![table],
        Op::LayerNorm { affine, .. } | Op::GroupNorm { affine, .. } => vec![&mut affine.gain, &mut affine.bias],
        Op::Linear { weight, bias, .. } | Op::Conv { weight, bias, .. } | Op::CausalConv { weight, bias, .. } => {
            [weight].into_iter().chain(bias).collect()
        }
        Op::Mamba { rule, skip, .. } => vec![&mut rule.rate, &mut rule.decay_bias, skip],
        Op::GatedDelta { rule, .. } => vec![&mut rule.rate, &mut rule.decay_bias],
        Op::Experts { experts, .. } => experts
            .iter_mut()
            .flat_map(|it| it.gate.iter_mut().chain([&mut it.up, &mut it.down]).chain(&mut it.biases))
            .collect(),
        Op::HeadLinear { matrices, .. } => matrices.iter_mut().collect(),
        Op::Clamp { bounds, .. } => vec![bounds],
        Op::Route { router, .. } => router.bias.iter_mut().chain(&mut router.scales).collect(),
        Op::Attention { sinks, .. } => sinks.iter_mut().collect(),
        other => {
            assert!(other.weights().is_empty(), "{} has weights", other.name());
            Vec::new()
        }
    }
}
