//! Chooses how to cut the products whose results go on to heads or to a router.
//!
//! A hint only saves gathers. The rewrite is right with any, since it gathers a value that is not cut as an op needs it.

use super::cut::Cut;
use super::heads::Heads;
use crate::{Op, Program, Value};

/// An op whose result can be cut as its inputs are: those inputs, and the runs of channels that must stay together.
pub(super) fn channel_wise(op: &Op) -> Option<(Vec<Value>, usize)> {
    Some(match op {
        Op::Norm { x, gain, .. } => (vec![*x], gain.cols),
        Op::Rope { x, rope } => (vec![*x], rope.head_dim),
        Op::ScaleRows { x, .. } => (vec![*x], 1),
        Op::SwiGlu { .. } | Op::Add { .. } | Op::Mul { .. } | Op::Scale { .. } | Op::Clamp { .. } => (op.inputs(), 1),
        Op::Activate { .. } | Op::Select { .. } | Op::CausalConv { .. } => (op.inputs(), 1),
        _ => return None,
    })
}

/// The cut that suits each value, if any does. `heads` has those of each op, and `kept` the values that are read after a pass.
pub(super) fn hints(
    program: &Program,
    ranks: usize,
    heads: &[Option<Heads>],
    kept: &[(Value, Cut)],
) -> Vec<Option<Cut>> {
    let whole = |value| Cut::whole(program.width(value), ranks);
    let mut hints: Vec<Option<Cut>> = vec![None; program.ops().len()];
    for (value, cut) in kept.iter().filter(|(_, cut)| !cut.is_whole()) {
        hints[value.0] = Some(cut.clone());
    }

    // From heads to what is made of their results, so that a gate on those is cut alike.
    for value in program.values() {
        let op = &program[value];
        if let Some(heads) = &heads[value.0] {
            hints[value.0] = Some(heads.cuts(op).1).filter(|cut| !cut.is_whole());
        } else if let Some((inputs, _)) = channel_wise(op).filter(|_| hints[value.0].is_none()) {
            hints[value.0] = inputs.iter().find_map(|input| hints[input.0].clone());
        }
    }

    for value in program.values().rev() {
        let op = &program[value];
        let wanted = match (op, &heads[value.0], &hints[value.0]) {
            (_, Some(heads), _) => heads.cuts(op).0,
            // A router is small, and with a copy of it a rank needs no word from the others on where tokens go.
            (Op::Route { logits, .. }, ..) => vec![(*logits, whole(*logits))],
            // The parts of a latent key.
            (Op::Concat { .. }, _, Some(cut)) if cut.is_whole() => {
                op.inputs().into_iter().map(|input| (input, whole(input))).collect()
            }
            (_, _, Some(cut)) => {
                let inputs = channel_wise(op).map_or(Vec::new(), |(inputs, _)| inputs);
                inputs.into_iter().map(|input| (input, cut.clone())).collect()
            }
            _ => Vec::new(),
        };
        for (input, cut) in wanted {
            hints[input.0].get_or_insert(cut);
        }
    }
    hints
}
