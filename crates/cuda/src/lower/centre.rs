//! Rewrites a decoder's layer norms as RMS norms, which can be folded into matmuls.
//!
//! The two agree on a row whose mean is zero. So every weight that writes to the residual stream loses its mean over the
//! stream's channels, and a norm's bias moves into the matmuls that read the norm.

use std::borrow::Cow;

use tokmill_program::{Op, Program, Value, Weight};
use tokmill_runtime::{Fusion, Options};

/// Whether an op's result has a mean of zero if its inputs and its table have.
fn keeps_mean(op: &Op) -> bool {
    matches!(op, Op::Add { .. } | Op::Scale { .. } | Op::Select { .. } | Op::Positions { .. })
}

/// Which values flow into a layer norm, if the program has one and nothing else would notice the rewrite.
fn stream(program: &Program, options: &Options) -> Option<Vec<bool>> {
    let is_layer_norm = |value: Value| matches!(program[value], Op::LayerNorm { .. });
    let mut in_stream = vec![false; program.ops().len()];
    for value in program.values().rev() {
        if is_layer_norm(value) || keeps_mean(&program[value]) && in_stream[value.0] {
            program[value].inputs().into_iter().for_each(|input| in_stream[input.0] = true);
        }
    }
    // Vectors that stand in for tokens keep their mean. A source takes all of them.
    let embeds_tokens_alone = !options.embeddings || program.source_len() > 0;
    let users = program.users();
    let allows_it = |value: Value| {
        let mut own_users = users[value.0].iter();
        if in_stream[value.0] {
            let can_be_centred = match &program[value] {
                Op::Embed { .. } => embeds_tokens_alone,
                op => keeps_mean(op) || matches!(op, Op::Linear { .. }),
            };
            can_be_centred
                && own_users.all(|&user| is_layer_norm(user) || in_stream[user.0] && keeps_mean(&program[user]))
        } else if is_layer_norm(value) {
            value != program.output() && own_users.all(|&user| matches!(program[user], Op::Linear { .. }))
        } else {
            true
        }
    };
    (in_stream.contains(&true) && program.values().all(allows_it)).then_some(in_stream)
}

pub fn centre<'p>(program: &'p Program, options: &Options) -> Cow<'p, Program> {
    let Some(in_stream) = stream(program, options).filter(|_| options.fusion == Fusion::On) else {
        return Cow::Borrowed(program);
    };
    let mut centred = Program::default();
    for (mut op, in_stream) in program.ops().iter().cloned().zip(in_stream) {
        match &mut op {
            Op::LayerNorm { x, affine } => op = Op::Norm { x: *x, gain: affine.gain.clone(), eps: affine.eps },
            Op::Embed { table } | Op::Positions { table, .. } if in_stream => *table = centred_rows(table),
            Op::Linear { x, weight, bias } => {
                if let Op::LayerNorm { affine, .. } = &program[*x] {
                    *bias = Some(shifted(weight, bias.as_ref(), &affine.bias.row(0)));
                }
                if in_stream {
                    (*weight, *bias) = (centred_columns(weight), bias.as_ref().map(centred_rows));
                }
            }
            _ => {}
        }
        centred.push(op);
    }
    Cow::Owned(centred)
}

fn like(weight: &Weight, values: impl Iterator<Item = f32>) -> Weight {
    Weight::from_values(&format!("{}, centred", weight.name), [weight.rows, weight.cols], values)
}

fn centred_rows(weight: &Weight) -> Weight {
    let centred = |row: Vec<f32>| {
        let mean = row.iter().sum::<f32>() / row.len() as f32;
        row.into_iter().map(move |value| value - mean)
    };
    like(weight, (0..weight.rows).flat_map(|row| centred(weight.row(row))))
}

fn centred_columns(weight: &Weight) -> Weight {
    let (rows, mut means) = (|| (0..weight.rows).map(|row| weight.row(row)), vec![0.0; weight.cols]);
    rows().for_each(|row| means.iter_mut().zip(row).for_each(|(mean, value)| *mean += value / weight.rows as f32));
    like(weight, rows().flat_map(|row| row.into_iter().zip(&means).map(|(value, mean)| value - mean)))
}

/// `weight * shift + bias`.
fn shifted(weight: &Weight, bias: Option<&Weight>, shift: &[f32]) -> Weight {
    let bias = bias.map_or(vec![0.0; weight.rows], |bias| bias.row(0)).into_iter().enumerate();
    let values = bias.map(|(row, bias)| bias + weight.row(row).iter().zip(shift).map(|(a, b)| a * b).sum::<f32>());
    Weight::from_values(&format!("{}, bias", weight.name), [1, weight.rows], values)
}

#[cfg(test)]
mod tests {
    use tokmill_runtime::{Device, Feature, Interpreter, Platform, Runner, Unavailable};

    use super::*;

    struct Centred;

    impl Platform for Centred {
        fn name(&self) -> &'static str {
            "the interpreter of centred programs"
        }

        fn features(&self) -> Vec<Feature> {
            Interpreter.features()
        }

        fn probe(&self) -> Result<Device, Unavailable> {
            Interpreter.probe()
        }

        fn compile(&self, program: &Program, options: &Options) -> anyhow::Result<Box<dyn Runner>> {
            let centred = centre(program, options);
            assert!(centred.ops().iter().all(|op| !matches!(op, Op::LayerNorm { .. })));
            Interpreter.compile(&centred, options)
        }
    }

    #[test]
    fn a_centred_decoder_has_the_same_logprobs() {
        tokmill_conformance::Check::named("embeddings_short_source").assert(&Centred);
    }
}
