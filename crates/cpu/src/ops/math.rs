//! Scalar functions and sums, in plain Rust that the compiler vectorises.
//!
//! Rust never reorders or fuses float arithmetic, so sums are written out in 16 lanes and every path agrees.

use crate::layout::matrix::LANES;

/// `e^x` for `x <= 0`, within two units in the last place. It is 0 below -60, which keeps slow subnormal numbers out
/// of later multiplications.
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
