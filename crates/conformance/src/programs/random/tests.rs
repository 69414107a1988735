//! The seeds that always run have between them what the generator is there for.

use std::collections::BTreeSet;

use tokmill_program::{Kv, Op, Program};
use tokmill_runtime::Feature;

use crate::{random_decoders, random_encoders};

/// The ops that a program has, and what is unusual about them.
fn traits(program: &Program) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let mut note = |name: &str, is_so: bool| found.extend(is_so.then(|| name.to_string()));
    let users = program.users();
    let count = |name: &str| program.ops().iter().filter(|op| op.name() == name).count();
    note("several embeds", count("embed") > 1);
    note("several selects", count("select") > 1);
    note("no attention", count("attention") == 0);
    for value in program.values() {
        let op = &program[value];
        let is_used_by = |name: &str| users[value.0].iter().any(|&user| program[user].name() == name);
        note(op.name(), true);
        note("no user", users[value.0].is_empty() && value != program.output());
        note("odd width", program.width(value) % 2 == 1 && program.width(value) < 1000);
        match op {
            Op::Activate { function, .. } => {
                note(&format!("{function:?}"), true);
                note("activation after select", matches!(program[program.origin(value)], Op::Select { .. }));
            }
            Op::Rope { rope, .. } => {
                note("partial rope", rope.is_partial());
                note("rope outside attention", !is_used_by("attention"));
            }
            Op::Norm { x, gain, .. } => {
                note("head norm", gain.cols < program.width(*x));
                note("norm after a branch", is_used_by("add") && program[*x].name() == "linear");
            }
            Op::Experts { .. } => note("experts without an add", !is_used_by("add")),
            Op::Attention { kv: Kv::Latent { .. }, .. } => note("latent attention", true),
            Op::Attention { kv: Kv::Shared { .. }, .. } => note("shared attention", true),
            Op::Linear { .. } => note("linear with several users", users[value.0].len() > 1),
            Op::Attention { q, kv: Kv::Pair { k, v }, shape, .. } => {
                note(&format!("keys {} and values {}", shape.head_dim, shape.value_dim), true);
                note("window", shape.window.is_some());
                note("not causal", !shape.causal);
                note("no rope", shape.causal && [q, k].iter().all(|x| program[**x].name() != "rope"));
                note("values not from a linear", program[*v].name() != "linear");
            }
            _ => {}
        }
    }
    found
}

fn assert_have(programs: impl Iterator<Item = Program>, own_traits: &str) {
    const COMMON: &str = "norm, linear, rope, attention, swiglu, add, mul, scale, route, experts, positions, layer norm, \
        rotate, Gelu, GeluTanh, Silu, Tanh, no attention, no user, odd width, partial rope, rope outside attention, \
        head norm, norm after a branch, experts without an add, linear with several users, keys 576 and values 512, \
        keys 192 and values 128, keys 256 and values 256, window, not causal, no rope, values not from a linear";
    let found: BTreeSet<String> = programs.flat_map(|program| traits(&program)).collect();
    let missing: Vec<&str> =
        COMMON.split(", ").chain(own_traits.split(", ")).filter(|it| !found.contains(*it)).collect();
    assert!(missing.is_empty(), "no program has {missing:?}");
}

#[test]
fn the_decoders_have_every_op_and_oddity() {
    let programs = random_decoders(&Feature::all()).into_iter().map(|(program, _)| program);
    assert_have(
        programs,
        "mamba, head linear, concat, latent attention, shared attention, \
         causal conv, gated delta, scale rows, Sigmoid, source, several embeds, several selects, activation after select",
    );
}

#[test]
fn the_encoders_have_every_op_and_oddity() {
    let programs = random_encoders(&Feature::all()).into_iter().map(|(program, _)| program);
    assert_have(programs, "scale rows, group norm, modulate, join, conv, clamp");
}

#[test]
fn programs_leave_out_what_a_platform_lacks() {
    for (program, options) in random_decoders(&[]) {
        assert_eq!(options.features(&program), []);
    }
}
