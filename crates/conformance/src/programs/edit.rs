//! Makes one program from another, and prints one.

use std::fmt::Write;

use tokmill_program::{Format, Op, Program, Value, Weight};

/// The same program with each weight replaced.
pub fn with_weights(program: &Program, replace: impl Fn(&Weight) -> Weight) -> Program {
    let mut changed = Program::default();
    for mut op in program.ops().iter().cloned() {
        for weight in op.weights_mut() {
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
