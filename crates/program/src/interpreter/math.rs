//! The arithmetic of the ops that decoders and encoders share.

use crate::{
    Activation, Affine, Attention, Expert, ExpertActivation, ExpertGroups, Kv, Op, Router, Scoring, Slice, Value,
    Weight,
};

/// One vector for each row.
pub type Matrix = Vec<Vec<f32>>;

/// An op that takes each row by itself. `position` gives a row's.
pub fn row_by_row(op: &Op, values: &[Matrix], position: impl Fn(usize) -> usize) -> Matrix {
    let of = |value: &Value| values[value.0].iter();
    let placed = |value| of(value).enumerate().map(|(row, x)| (x, position(row)));
    match op {
        Op::Norm { x, gain, eps } => of(x).map(|x| norm(x, gain, *eps)).collect(),
        Op::Linear { x, weight, bias } => linear(&values[x.0], weight, bias.as_ref()),
        Op::HeadLinear { x, matrices } => {
            let mut out = vec![Vec::new(); values[x.0].len()];
            for (head, matrix) in matrices.iter().enumerate() {
                let heads: Matrix = of(x).map(|x| x[head * matrix.cols..][..matrix.cols].to_vec()).collect();
                out.iter_mut().zip(linear(&heads, matrix, None)).for_each(|(out, head)| out.extend(head));
            }
            out
        }
        Op::Concat { slices, heads } => {
            let mut out = vec![Vec::new(); values[slices[0].x.0].len()];
            for (head, Slice { x, channels }) in (0..*heads).flat_map(|head| slices.iter().map(move |it| (head, it))) {
                out.iter_mut()
                    .zip(of(x))
                    .for_each(|(out, x)| out.extend(&x[head * x.len() / heads..][channels.clone()]));
            }
            out
        }
        Op::Rope { x, rope } => {
            placed(x).map(|(x, at)| rotate(x, rope.head_dim, rope.frequencies.len(), |i| rope.turn(at, i))).collect()
        }
        Op::SwiGlu { gate, up } => of(gate).zip(of(up)).map(|(gate, up)| pairwise(gate, up, swiglu)).collect(),
        Op::Add { a, b } => of(a).zip(of(b)).map(|(a, b)| pairwise(a, b, |a, b| a + b)).collect(),
        Op::Mul { a, b } => of(a).zip(of(b)).map(|(a, b)| pairwise(a, b, |a, b| a * b)).collect(),
        Op::ScaleRows { x, by } => of(x).zip(of(by)).map(|(x, by)| x.iter().map(|x| x * by[0]).collect()).collect(),
        Op::Scale { x, factor } => of(x).map(|x| x.iter().map(|x| x * factor).collect()).collect(),
        Op::Clamp { x, bounds } => {
            let bounds = bounds.row(0);
            of(x).map(|x| x.iter().map(|x| x.clamp(bounds[0], bounds[1])).collect()).collect()
        }
        Op::Route { logits, top_k, normalize, router } => {
            of(logits).map(|x| route(x, *top_k, *normalize, router)).collect()
        }
        Op::Experts { x, route, experts, activation } => {
            of(x).zip(of(route)).map(|(x, route)| mixture(x, route, experts, *activation)).collect()
        }
        Op::Positions { x, table } => placed(x).map(|(x, at)| pairwise(x, &table.row(at), |a, b| a + b)).collect(),
        Op::LayerNorm { x, affine } => of(x).flat_map(|x| group_norm(std::slice::from_ref(x), 1, affine)).collect(),
        Op::Activate { x, function } => of(x).map(|x| x.iter().map(|x| activate(*x, *function)).collect()).collect(),
        Op::Modulate { x, by } => of(x).map(|x| pairwise(x, &values[by.0][0], |a, b| a * b)).collect(),
        Op::Rotate { x, cos_sin } => of(x)
            .zip(of(cos_sin))
            .map(|(x, t)| rotate(x, t.len(), t.len() / 2, |i| (t[i], t[t.len() / 2 + i])))
            .collect(),
        _ => unreachable!("{} has no place in this kind of program", op.name()),
    }
}

/// The key and the value of each row that an attention op brings.
pub fn keys_and_values<'a>(kv: Kv, shape: &Attention, values: &'a [Matrix]) -> Vec<[&'a [f32]; 2]> {
    match kv {
        Kv::Pair { k, v } => values[k.0].iter().zip(&values[v.0]).map(|(k, v)| [&k[..], v]).collect(),
        Kv::Latent { k } => values[k.0].iter().map(|k| [&k[..], &k[..shape.value_dim]]).collect(),
        Kv::Shared { .. } | Kv::Target { .. } => Vec::new(),
    }
}

/// The query heads of one KV head against the whole keys and values that they see.
pub fn attend(
    queries: &[f32],
    kv_head: usize,
    seen: &[[&[f32]; 2]],
    shape: &Attention,
    sinks: Option<&Weight>,
) -> Vec<f32> {
    let key_channels = kv_head * shape.head_dim..(kv_head + 1) * shape.head_dim;
    let value_channels = kv_head * shape.value_dim..(kv_head + 1) * shape.value_dim;
    let sinks = sinks.map(|sinks| sinks.row(0));
    let head = |(head, q): (usize, &[f32])| {
        let mut scores: Vec<_> = seen.iter().map(|[k, _]| dot(q, &k[key_channels.clone()]) * shape.scale).collect();
        scores.extend(sinks.as_ref().map(|sinks| sinks[head]));
        let mut sum = vec![0.0; shape.value_dim];
        for (share, [_, v]) in softmax(&scores).into_iter().zip(seen) {
            sum.iter_mut().zip(&v[value_channels.clone()]).for_each(|(sum, v)| *sum += share * v);
        }
        sum
    };
    (kv_head * shape.heads / shape.kv_heads..).zip(queries.chunks(shape.head_dim)).flat_map(head).collect()
}

pub fn group_norm(x: &[Vec<f32>], groups: usize, Affine { gain, bias, eps }: &Affine) -> Matrix {
    let (mut out, gain, bias, width) = (x.to_vec(), gain.row(0), bias.row(0), gain.cols / groups);
    for channels in (0..groups).map(|group| group * width..(group + 1) * width) {
        let all = || x.iter().flat_map(|row| &row[channels.clone()]).map(|&x| f64::from(x));
        let mean = all().sum::<f64>() / (x.len() * width) as f64;
        let variance = all().map(|x| (x - mean).powi(2)).sum::<f64>() / (x.len() * width) as f64;
        for (row, channel) in (0..x.len()).flat_map(|row| channels.clone().map(move |channel| (row, channel))) {
            out[row][channel] =
                (x[row][channel] - mean as f32) / (variance as f32 + eps).sqrt() * gain[channel] + bias[channel];
        }
    }
    out
}

pub fn activate(x: f32, function: Activation) -> f32 {
    use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
    match function {
        Activation::Gelu => x / 2.0 * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
        Activation::GeluTanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::SquaredRelu => x.clamp(0.0, f32::INFINITY).powi(2),
        Activation::Tanh => x.tanh(),
    }
}

/// Sums in eight lanes, which lets the compiler use vectors.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let lanes = a.iter().zip(b).fold([0.0; 8], |sum, (a, b)| std::array::from_fn(|i| sum[i] + a[i] * b[i]));
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

fn pairwise(a: &[f32], b: &[f32], f: impl Fn(f32, f32) -> f32) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| f(*a, *b)).collect()
}

fn swiglu(gate: f32, up: f32) -> f32 {
    activate(gate, Activation::Silu) * up
}

pub fn softmax(scores: &[f32]) -> Vec<f32> {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let powers: Vec<f32> = scores.iter().map(|score| (score - max).exp()).collect();
    let sum: f32 = powers.iter().sum();
    powers.into_iter().map(|power| power / sum).collect()
}

fn norm(x: &[f32], gain: &Weight, eps: f32) -> Vec<f32> {
    let gains = gain.values(0..gain.rows);
    let normed = |(run, gain): (&[f32], &[f32])| {
        let rms = (dot(run, run) / run.len() as f32 + eps).sqrt();
        pairwise(run, gain, |x, gain| x / rms * gain)
    };
    x.chunks(gain.cols).zip(gains.chunks(gain.cols).cycle()).flat_map(normed).collect()
}

pub fn linear(x: &[Vec<f32>], weight: &Weight, bias: Option<&Weight>) -> Matrix {
    let mut out = vec![bias.map_or(vec![0.0; weight.rows], |bias| bias.row(0)); x.len()];
    for channel in 0..weight.rows {
        let row = weight.row(channel);
        out.iter_mut().zip(x).for_each(|(out, x)| out[channel] += dot(x, &row));
    }
    out
}

/// Rotates the first `pairs` pairs of each head. `cos_sin` gives a pair's cosine and sine.
pub fn rotate(x: &[f32], head_dim: usize, pairs: usize, cos_sin: impl Fn(usize) -> (f32, f32)) -> Vec<f32> {
    let mut out = x.to_vec();
    for head in out.chunks_mut(head_dim) {
        for pair in 0..pairs {
            let ((cos, sin), a, b) = (cos_sin(pair), head[pair], head[pair + pairs]);
            (head[pair], head[pair + pairs]) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
    out
}

fn route(logits: &[f32], top_k: usize, normalize: bool, router: &Router) -> Vec<f32> {
    let scores = match router.scoring {
        Scoring::Softmax => softmax(logits),
        Scoring::Sigmoid => logits.iter().map(|&logit| activate(logit, Activation::Sigmoid)).collect(),
    };
    let mut merits = match &router.bias {
        _ if router.ranks_by_logits() => logits.to_vec(),
        Some(bias) => pairwise(&scores, &bias.row(0), |score, bias| score + bias),
        None => scores.clone(),
    };
    if let Some(ExpertGroups { count, kept }) = router.groups {
        let size = merits.len() / count;
        let best_two = |group: &[f32]| best_first(group)[..2].iter().map(|&expert| group[expert]).sum();
        let sums: Vec<f32> = merits.chunks(size).map(best_two).collect();
        best_first(&sums)[kept..].iter().for_each(|group| merits[group * size..][..size].fill(f32::NEG_INFINITY));
    }
    let chosen = &best_first(&merits)[..top_k];
    // The least addend keeps sigmoids that are all zero from making NaN.
    let total = if normalize { chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20 } else { 1.0 };
    let scales = router.scales.as_ref().map_or(vec![1.0; logits.len()], |scales| scales.row(0));
    chosen.iter().flat_map(|&expert| [expert as f32, scores[expert] / total * scales[expert]]).collect()
}

/// The indices of values. Ties go to the lower one.
pub fn best_first(values: &[f32]) -> Vec<usize> {
    let mut ranked: Vec<usize> = (0..values.len()).collect();
    ranked.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    ranked
}

fn mixture(x: &[f32], route: &[f32], experts: &[Expert], activation: ExpertActivation) -> Vec<f32> {
    let apply = |x: &[f32], (weight, bias)| linear(&[x.to_vec()], weight, bias).remove(0);
    route.as_chunks().0.iter().fold(vec![0.0; x.len()], |sum, &[expert, share]| {
        let linears: Vec<_> = experts[expert as usize].linears().collect();
        let (&down, first) = linears.split_last().expect("an expert has matrices");
        let inner: Matrix = first.iter().map(|&linear| apply(x, linear)).collect();
        let active = pairwise(&inner[0], &inner[inner.len() - 1], |gate, up| match activation {
            ExpertActivation::Gated(function) => activate(gate, function) * up,
            ExpertActivation::Ungated(function) => activate(up, function),
            ExpertActivation::Clamped { alpha, limit } => {
                let gate = gate.clamp(f32::NEG_INFINITY, limit);
                gate * activate(alpha * gate, Activation::Sigmoid) * (up.clamp(-limit, limit) + 1.0)
            }
        });
        pairwise(&sum, &apply(&active, down), |sum, out| sum + share * out)
    })
}
