//! Ops that work on one row at a time, in plain Rust that the compiler vectorises.
//!
//! Rust never reorders or fuses float arithmetic, so sums are written out in 16 lanes and every path agrees.

use tokmill_program::{Activation, Rope, Weight};

use crate::memory::Matrix;
use crate::simd::LANES;
use crate::workers::Workers;

/// An op whose output row depends on the same row of its inputs alone.
pub enum Rowwise {
    Norm {
        gain: Vec<f32>,
        eps: f32,
    },
    /// Its second input holds each token's [`turns`].
    Rope,
    SwiGlu,
    Add,
    Mul,
    Scale(f32),
    Route {
        normalize: bool,
    },
    LayerNorm(Affine),
    Activate(Activation),
}

pub struct Affine {
    pub gain: Vec<f32>,
    pub bias: Vec<f32>,
    pub eps: f32,
}

impl From<&tokmill_program::Affine> for Affine {
    fn from(affine: &tokmill_program::Affine) -> Self {
        Self { gain: affine.gain.row(0), bias: affine.bias.row(0), eps: affine.eps }
    }
}

impl Rowwise {
    pub fn run(&self, workers: &mut Workers, inputs: &[Matrix], out: &mut [f32], width: usize) {
        let (first, last) = (inputs[0], inputs[inputs.len() - 1]);
        workers.fill_rows(
            out,
            width,
            #[inline(always)]
            |row, out| {
                let (a, b) = (first.row(row), last.row(row));
                match self {
                    Rowwise::Norm { gain, eps } => norm(a, gain, *eps, out),
                    Rowwise::Rope => rotate(a, b, out),
                    Rowwise::SwiGlu => pairwise(a, b, out, swiglu),
                    Rowwise::Add => pairwise(a, b, out, |a, b| a + b),
                    Rowwise::Mul => pairwise(a, b, out, |a, b| a * b),
                    Rowwise::Scale(factor) => pairwise(a, a, out, |a, _| a * factor),
                    Rowwise::Route { normalize } => route(a, *normalize, out),
                    Rowwise::LayerNorm(affine) => layer_norm(a, affine, out),
                    Rowwise::Activate(Activation::Gelu) => pairwise(a, a, out, |x, _| gelu(x)),
                    Rowwise::Activate(Activation::GeluTanh) => pairwise(a, a, out, |x, _| gelu_tanh(x)),
                    Rowwise::Activate(Activation::Silu) => pairwise(a, a, out, |x, _| swiglu(x, 1.0)),
                    Rowwise::Activate(Activation::Tanh) => pairwise(a, a, out, |x, _| 2.0 * sigmoid(2.0 * x) - 1.0),
                }
            },
        );
    }
}

pub fn add_positions(workers: &mut Workers, x: Matrix, table: &Weight, positions: &[usize], out: &mut [f32]) {
    workers.fill_rows(out, x.width, |row, out| pairwise(x.row(row), &table.row(positions[row]), out, |a, b| a + b));
}

/// `e^x` for `x <= 0`, within two units in the last place. It is 0 below -60, which keeps slow subnormal numbers out
/// of later products.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts; the first is short enough that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let rounded = x * std::f32::consts::LOG2_E + ROUND;
    let rest = x - (rounded - ROUND) * LN_2[0] - (rounded - ROUND) * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    if x < -60.0 { 0.0 } else { series * f32::from_bits(rounded.to_bits() << 23) }
}

/// Folds each of 16 lanes from left to right, and then the lanes in order.
#[inline(always)]
pub fn reduce(values: &[f32], start: f32, map: impl Fn(f32) -> f32, fold: impl Fn(f32, f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for vector in vectors {
        for (lane, &value) in lanes.iter_mut().zip(vector) {
            *lane = fold(*lane, map(value));
        }
    }
    rest.iter().map(|&value| map(value)).chain(lanes).fold(start, fold)
}

#[inline(always)]
pub fn pairwise(a: &[f32], b: &[f32], out: &mut [f32], f: impl Fn(f32, f32) -> f32) {
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        *out = f(*a, *b);
    }
}

#[inline(always)]
fn swiglu(gate: f32, up: f32) -> f32 {
    let small = exp(-gate.abs());
    gate * if gate < 0.0 { small } else { 1.0 } / (1.0 + small) * up
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// By formula 7.1.26 of Abramowitz and Stegun, whose `erf` is off by 1.5e-7 at most.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2 * x.abs());
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(std::f32::consts::SQRT_2 * std::f32::consts::FRAC_2_SQRT_PI * (x + 0.044715 * x * x * x))
}

#[inline(always)]
fn layer_norm(x: &[f32], Affine { gain, bias, eps }: &Affine, out: &mut [f32]) {
    let mean = reduce(x, 0.0, |x| x, |a, b| a + b) / x.len() as f32;
    let shrink = (reduce(x, 0.0, |x| (x - mean) * (x - mean), |a, b| a + b) / x.len() as f32 + eps).sqrt().recip();
    for ((out, x), (gain, bias)) in out.iter_mut().zip(x).zip(gain.iter().zip(bias)) {
        *out = (x - mean) * shrink * gain + bias;
    }
}

#[inline(always)]
fn norm(x: &[f32], gain: &[f32], eps: f32, out: &mut [f32]) {
    for (x, out) in x.chunks(gain.len()).zip(out.chunks_mut(gain.len())) {
        let shrink = (reduce(x, 0.0, |x| x * x, |a, b| a + b) / x.len() as f32 + eps).sqrt().recip();
        pairwise(x, gain, out, |x, gain| x * shrink * gain);
    }
}

/// A position's cosines, then its sines.
pub fn turns(rope: &Rope, position: usize, out: &mut [f32]) {
    let pairs = rope.frequencies.len();
    for pair in 0..pairs {
        (out[pair], out[pairs + pair]) = rope.turn(position, pair);
    }
}

#[inline(always)]
fn rotate(x: &[f32], turns: &[f32], out: &mut [f32]) {
    let pairs = turns.len() / 2;
    let (cos, sin) = turns.split_at(pairs);
    for (x, out) in x.chunks(2 * pairs).zip(out.chunks_mut(2 * pairs)) {
        let ((a, b), (out_a, out_b)) = (x.split_at(pairs), out.split_at_mut(pairs));
        for ((out_a, out_b), ((a, b), (cos, sin))) in
            out_a.iter_mut().zip(out_b).zip(a.iter().zip(b).zip(cos.iter().zip(sin)))
        {
            (*out_a, *out_b) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
}

fn route(logits: &[f32], normalize: bool, out: &mut [f32]) {
    let chosen = out.as_chunks_mut::<2>().0;
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let power = |&expert: &usize| exp(logits[expert] - logits[ranked[0]]);
    let total: f32 = ranked[..if normalize { chosen.len() } else { logits.len() }].iter().map(power).sum();
    // NaN may sort last, where it would go unnoticed.
    let total = if logits.iter().any(|logit| logit.is_nan()) { f32::NAN } else { total };
    for (pair, expert) in chosen.iter_mut().zip(&ranked) {
        *pair = [*expert as f32, power(expert) / total];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        for x in (0..=600_000).map(|step| step as f32 / -10_000.0) {
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) - exact).abs() <= exact * f64::from(f32::EPSILON), "{x}");
        }
        assert_eq!([0.0, -61.0, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
