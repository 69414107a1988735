//! Scalar functions and sums, in plain Rust that the compiler vectorises.
//!
//! Rust never reorders or fuses float arithmetic, so sums are written out in 16 lanes and every path agrees.

pub use tokmill_runtime::exp;

use crate::layout::matrix::LANES;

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
pub fn swiglu(gate: f32, up: f32) -> f32 {
    let small = exp(-gate.abs());
    gate * if gate < 0.0 { small } else { 1.0 } / (1.0 + small) * up
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// By formula 7.1.26 of Abramowitz and Stegun, whose `erf` is off by 1.5e-7 at most.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2 * x.abs());
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(std::f32::consts::SQRT_2 * std::f32::consts::FRAC_2_SQRT_PI * (x + 0.044715 * x * x * x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}
