//! The stage of the quantised matmul that differs from scheme to scheme: it unpacks a run of weights into registers.

use tokmill_program::quant::{Codes, Number, Scheme, Zero};

use super::vector::Register;
use crate::layout::blocks::{BlockLayout, Field, QUADS, VECTOR_BYTES};
use crate::layout::element::FP8_GAIN;
use crate::layout::matrix::LANES;
use crate::layout::rounded::Run;

/// Evaluates `$body` with `$scheme` as a constant, so that the loops inlined into it have no branch on that. Integers
/// from safetensors come in many variants, and only their width is a constant.
macro_rules! specialize {
    ($scheme:ident => $body:expr) => {
        specialize!($scheme => $body; Q4K Q6K Q8_0 Q4_0 Q5_0 Q5K Iq4Xs Iq4Nl Q4_1 Q5_1 Q2K Q3K Iq3S Iq3Xxs Mxfp4)
    };
    ($scheme:ident => $body:expr; $($quant:ident)*) => {{
        use tokmill_program::quant::{Codes, Quant, Scheme};
        $(if $scheme == const { Quant::$quant.scheme() } {
            let $scheme = const { Quant::$quant.scheme() };
            $body
        } else)* if $scheme == Scheme::NVFP4 {
            let $scheme = Scheme::NVFP4;
            $body
        } else if $scheme.codes == Codes::Int(4) && $scheme.factors.is_none() {
            let $scheme = Scheme { codes: Codes::Int(4), factors: None, ..$scheme };
            $body
        } else if $scheme.codes == Codes::Int(8) && $scheme.factors.is_none() {
            let $scheme = Scheme { codes: Codes::Int(8), factors: None, ..$scheme };
            $body
        } else {
            unreachable!("no reader gives {:?}", $scheme)
        }
    }};
}
pub(super) use specialize;

/// One run of as many output channels as a register has lanes. A weight is `steps[part] * code - floors[part]`, where
/// the part is the whole run, or a half. The codes are unsigned bytes: those of a table are its levels, less the lowest.
#[derive(Clone, Copy)]
pub struct Column<R> {
    pub codes: [R; QUADS],
    steps: [R; 2],
    floors: [R; 2],
}

/// What unpacking makes of a type of code.
#[derive(Clone, Copy)]
struct Unsigned {
    table: Option<[u8; 16]>,
    /// The one that stands for 0 in a symmetric scheme.
    zero: u8,
    largest: u8,
}

impl Unsigned {
    #[inline(always)]
    const fn of(codes: Codes) -> Self {
        match codes {
            Codes::Int(bits) => Self { table: None, zero: 1 << (bits - 1), largest: u8::MAX >> (8 - bits) },
            Codes::Fp4 => const { Self::raised(Codes::Fp4) },
            Codes::Iq4 => const { Self::raised(Codes::Iq4) },
            Codes::Iq3S => const { Self::raised(Codes::Iq3S) },
            Codes::Iq3Xxs => const { Self::raised(Codes::Iq3Xxs) },
        }
    }

    /// In each table, the lowest level is the largest in magnitude.
    const fn raised(codes: Codes) -> Self {
        let levels = codes.levels().expect("these codes have a table");
        let mut zero = 0;
        let mut at = 0;
        while at < 16 {
            if levels[at].unsigned_abs() > zero {
                zero = levels[at].unsigned_abs();
            }
            at += 1;
        }
        let mut table = [0; 16];
        while at > 0 {
            at -= 1;
            table[at] = zero.wrapping_add_signed(levels[at]);
        }
        Self { table: Some(table), zero, largest: 2 * zero }
    }
}

/// Whether the sums of pairs in a part's dot product fit 16 bits. One pair is within 128 codes: see `Run::fill`.
#[inline(always)]
pub const fn is_narrow(scheme: Scheme) -> bool {
    Unsigned::of(scheme.codes).largest as usize * 128 * QUADS / scheme.run_parts() <= i16::MAX as usize
}

// Everything here is inlined into a function that has a path's instructions enabled. A closure would not be.
#[allow(clippy::needless_range_loop)]
impl<R: Register> Column<R> {
    #[inline(always)]
    pub unsafe fn empty() -> Self {
        // SAFETY: the contract of `Register`.
        let zero = unsafe { R::splat(0) };
        Self { codes: [zero; QUADS], steps: [zero; 2], floors: [zero; 2] }
    }

    #[inline(always)]
    pub unsafe fn unpack(layout: BlockLayout, block: *const u8, run: *const u8, lane: usize) -> Self {
        let scheme = layout.0;
        let unsigned = Unsigned::of(scheme.codes);
        // SAFETY: the contract of `Register`; `blocks` says what lies at these addresses.
        unsafe {
            let mut column = Self::empty();
            let mut scale: R = floats(scheme.scale, block, lane);
            if scheme.codes.unit() != 1.0 {
                scale = scale.mul(R::splat(scheme.codes.unit().to_bits()));
            }
            let zeros = block.add(layout.zeros_at());
            for part in 0..scheme.run_parts() {
                let own = run.add(part * scheme.part_factors() * LANES);
                let step = match scheme.factors {
                    Some(factors) => scale.mul(floats(factors.number, own, lane)),
                    None => scale,
                };
                column.steps[part] = step;
                column.floors[part] = match (scheme.zero, scheme.factors) {
                    (Zero::Symmetric, _) => step.mul(R::splat(f32::from(unsigned.zero).to_bits())),
                    (Zero::Point, _) => step.mul(R::widen_u8(zeros.add(lane)).int_as_float()),
                    (Zero::Offset, None) => floats(Number::F16, zeros, lane),
                    (Zero::Offset, Some(factors)) => {
                        floats::<R>(Number::F16, zeros, lane).mul(floats(factors.number, own.add(LANES), lane))
                    }
                };
            }
            let vectors = run.add(layout.factors_bytes() + 4 * lane);
            for quad in 0..QUADS {
                let [low, high] = layout.fields(quad);
                column.codes[quad] = extract(vectors, low);
                if high.bits > 0 {
                    column.codes[quad] = column.codes[quad].or(extract(vectors, high));
                }
                if let Some(table) = unsigned.table {
                    column.codes[quad] = column.codes[quad].look_up(table);
                }
            }
            column
        }
    }

    /// Adds to `total` the product of a part with `x`'s codes, given `dot`, that of the codes alone.
    #[inline(always)]
    pub unsafe fn add_part(&self, scheme: Scheme, part: usize, dot: R, x: &Run, total: R) -> R {
        // SAFETY: the contract of `Register`.
        unsafe {
            let minus_sum = R::splat(x.minus_sums[if scheme.run_parts() == 1 { 2 } else { part }].to_bits());
            dot.mul_add(self.steps[part], self.floors[part].mul_add(minus_sum, total))
        }
    }
}

/// A vector of scales or factors, from one of its lanes on. They are finite, since a checkpoint with others is refused.
#[inline(always)]
unsafe fn floats<R: Register>(number: Number, vector: *const u8, lane: usize) -> R {
    // SAFETY: the contract of `Register`; the caller has the vector.
    unsafe {
        match number {
            Number::F32 => R::load(vector.add(4 * lane)),
            Number::F16 => R::from_f16(vector.add(2 * lane)),
            Number::Bf16 => R::widen_u16(vector.add(2 * lane)).shift(16),
            Number::E4M3 => R::from_fp8(vector.add(lane)).mul(R::splat(FP8_GAIN.to_bits())),
            // The smallest, which is 2 to the -127, becomes 0.
            Number::E8M0 => R::widen_u8(vector.add(lane)).shift(23),
            Number::I8 => R::from_i8(vector.add(lane)),
        }
    }
}

#[inline(always)]
unsafe fn extract<R: Register>(vectors: *const u8, field: Field) -> R {
    // SAFETY: the contract of `Register`; the field's vector is part of the run.
    unsafe {
        let stored = R::load(vectors.add(field.vector * VECTOR_BYTES));
        stored.shift(field.to as i32 - field.from as i32).and(R::splat(field.mask() << field.to))
    }
}
