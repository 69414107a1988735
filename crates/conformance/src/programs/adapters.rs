//! Random adapters for the small decoders.

use std::collections::BTreeMap;

use half::bf16;
use tokmill_program::{Adapter, Factor, LowRank, Op, Program, Site};

use crate::programs::model::Model;
use crate::random::Random;

/// An update's size against that of its matrix.
const SHARE: f32 = 0.4;

/// The matrices take these ranks in turn, where 0 is no update. Routes stay as they are, so that they have no near-ties.
pub fn random_adapter(model: &Model, program: &Program, ranks: &[usize], seed: u8) -> Adapter {
    let mut random = Random::new(seed.into());
    let mut ranks = ranks.iter().copied().cycle();
    let users = program.users();
    let mut updates = BTreeMap::new();
    for op in program.values().filter(|op| !users[op.0].iter().any(|&user| matches!(program[user], Op::Route { .. }))) {
        for (matrix, weight) in program[op].matrices().into_iter().enumerate() {
            let Some(rank) = ranks.next().filter(|&rank| rank > 0) else { continue };
            let mut factor = |len: usize, is_of_outputs: bool| {
                let mut values: Vec<f32> = (0..rank * len).map(|_| random.centred(1.0)).collect();
                for vector in values.chunks_mut(len).filter(|_| is_of_outputs && len == model.hidden) {
                    model.routing_channels().into_iter().for_each(|channel| vector[channel] = 0.0);
                }
                Factor::of_rows(values.into_iter().map(bf16::from_f32).collect(), len)
            };
            let is_table = matches!(program[op], Op::Embed { .. });
            let (a, b) = (factor(weight.cols, is_table), factor(weight.rows, !is_table));
            let last_row = weight.row(weight.rows.min(100) - 1);
            let rms = (last_row.iter().map(|value| value * value).sum::<f32>() / weight.cols as f32).sqrt();
            updates.insert(Site { op, matrix }, LowRank { a, b, scale: SHARE * rms / (rank as f32).sqrt() });
        }
    }
    Adapter { updates, digest: [seed; 32] }
}

/// The program with an adapter merged into its weights.
pub fn merged(program: &Program, adapter: &Adapter) -> Program {
    let mut merged = Program::default();
    for value in program.values() {
        merged.push(adapter.merge(value, &program[value]).unwrap_or_else(|| program[value].clone()));
    }
    merged
}
