//! An exponential in plain arithmetic, which the compiler vectorises and every processor rounds alike.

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
