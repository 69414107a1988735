//! The ops that carry a state from each token to the next.

use super::math::{activate, dot};
use crate::{Activation, DeltaRule, Op, Weight};

/// Takes one token through a recurrent op, and returns its result. `inputs` are the token's rows of [`Op::inputs`], and
/// `state` has [`Op::state_len`] values, which are zero before the first token.
pub fn advance(op: &Op, state: &mut [f32], inputs: &[Vec<f32>]) -> Vec<f32> {
    match op {
        Op::CausalConv { weight, bias, .. } => causal_conv(weight, bias.as_ref(), state, &inputs[0]),
        Op::GatedDelta { rule, .. } => gated_delta(rule, state, [&inputs[0], &inputs[1], &inputs[2]]),
        Op::Mamba { rule, skip, .. } => mamba(rule, &skip.row(0), state, [&inputs[0], &inputs[1]]),
        _ => unreachable!("{} has no state", op.name()),
    }
}

/// The state is the inputs of the tokens before, oldest first.
fn causal_conv(weight: &Weight, bias: Option<&Weight>, state: &mut [f32], x: &[f32]) -> Vec<f32> {
    let inputs = [state, x].concat();
    state.copy_from_slice(&inputs[x.len()..]);
    let bias = bias.map_or(vec![0.0; x.len()], |bias| bias.row(0));
    let of_channel = |channel: usize| {
        let taps = weight.row(channel);
        taps.iter().zip(inputs.chunks(x.len())).map(|(tap, input)| tap * input[channel]).sum::<f32>() + bias[channel]
    };
    (0..x.len()).map(of_channel).collect()
}

/// The state is `[value head][value channel][key channel]`.
fn gated_delta(rule: &DeltaRule, state: &mut [f32], [qkv, decay, strength]: [&[f32]; 3]) -> Vec<f32> {
    let shape = rule.shape;
    let (queries, rest) = qkv.split_at(shape.key_width());
    let (keys, values) = rest.split_at(shape.key_width());
    let (rates, decay_biases) = (rule.rate.row(0), rule.decay_bias.row(0));
    let mut result = Vec::new();
    for (head, matrix) in state.chunks_mut(shape.key_dim * shape.value_dim).enumerate() {
        let first = shape.key_head(head) * shape.key_dim;
        let [q, k] = [queries, keys].map(|all| unit(&all[first..][..shape.key_dim]));
        let kept = (-rates[head] * softplus(decay[head] + decay_biases[head])).exp();
        let strength = activate(strength[head], Activation::Sigmoid);
        for (column, value) in matrix.chunks_mut(shape.key_dim).zip(&values[head * shape.value_dim..]) {
            column.iter_mut().for_each(|entry| *entry *= kept);
            let delta = strength * (value - dot(column, &k));
            column.iter_mut().zip(&k).for_each(|(entry, k)| *entry += k * delta);
            result.push(dot(column, &q) / (shape.key_dim as f32).sqrt());
        }
    }
    result
}

/// Its state lies as the delta rule's does.
fn mamba(rule: &DeltaRule, skips: &[f32], state: &mut [f32], [qkv, step]: [&[f32]; 2]) -> Vec<f32> {
    let shape = rule.shape;
    let (queries, rest) = qkv.split_at(shape.key_width());
    let (keys, values) = rest.split_at(shape.key_width());
    let (rates, biases) = (rule.rate.row(0), rule.decay_bias.row(0));
    let mut result = Vec::new();
    for (head, matrix) in state.chunks_mut(shape.key_dim * shape.value_dim).enumerate() {
        let [q, k] = [queries, keys].map(|all| &all[shape.key_head(head) * shape.key_dim..][..shape.key_dim]);
        let dt = softplus(step[head] + biases[head]);
        let kept = (-rates[head] * dt).exp();
        for (column, value) in matrix.chunks_mut(shape.key_dim).zip(&values[head * shape.value_dim..]) {
            column.iter_mut().zip(k).for_each(|(entry, k)| *entry = *entry * kept + k * (dt * value));
            result.push(dot(column, q) + skips[head] * value);
        }
    }
    result
}

fn unit(x: &[f32]) -> Vec<f32> {
    let length = (dot(x, x) + 1e-6).sqrt();
    x.iter().map(|x| x / length).collect()
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
