//! What the codes of a low-bit weight stand for.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::codebooks::{IQ3_S, IQ3_XXS};
use crate::fp8::fp8_to_f32;

/// Kernels take a row this many values at a time. A block is a whole number of runs.
pub const RUN: usize = 32;
/// A scale that a checkpoint shares among more values than this is repeated.
pub const MAX_BLOCK: usize = 8 * RUN;

/// A value is `scale * factor * level - offset`.
///
/// A row is cut into blocks, each with a scale, and a block may be cut into groups, each with a factor. A level is what
/// a code stands for, less the [zero point](Zero).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scheme {
    pub codes: Codes,
    /// The values in a block: a power of two from [`RUN`] to [`MAX_BLOCK`]. A row's last block may be partial.
    pub block: usize,
    pub scale: Number,
    pub zero: Zero,
    pub factors: Option<Factors>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Codes {
    /// Unsigned integers of so many bits, from 2 to 8.
    Int(u8),
    /// E2M1. This and the rest are 4 bits, which choose one of 16 [levels](Self::levels).
    Fp4,
    Iq4,
    Iq3S,
    Iq3Xxs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Zero {
    /// The middle code of integers stands for 0. Levels from a table are signed as they are.
    Symmetric,
    /// Each block names the integer code that stands for 0, in a byte.
    Point,
    /// Each block has an f16 offset. If it has groups, each multiplies that by a second factor.
    Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Factors {
    /// The values in a group: a run, or half of one.
    pub group: usize,
    /// One of the types of one byte.
    pub number: Number,
    /// How few bits can hold one: its byte is `least + spacing * n`, for an `n` of so many.
    pub bits: u8,
    pub least: i8,
    pub spacing: u8,
}

/// The type of a scale or a factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Number {
    F32,
    F16,
    Bf16,
    E4M3,
    /// A power of two: the exponent of an f32.
    E8M0,
    I8,
}

impl Scheme {
    /// The scale is that of the whole tensor.
    pub const NVFP4: Self = Self {
        codes: Codes::Fp4,
        block: MAX_BLOCK,
        scale: Number::F32,
        zero: Zero::Symmetric,
        factors: Some(Factors { group: RUN / 2, number: Number::E4M3, bits: 8, least: 0, spacing: 1 }),
    };
    pub const MXFP4: Self =
        Self { codes: Codes::Fp4, block: RUN, scale: Number::E8M0, zero: Zero::Symmetric, factors: None };

    #[inline(always)]
    pub const fn block_runs(self) -> usize {
        self.block / RUN
    }

    /// The parts of a run that differ in their factors.
    #[inline(always)]
    pub const fn run_parts(self) -> usize {
        match self.factors {
            Some(factors) => RUN / factors.group,
            None => 1,
        }
    }

    /// How many factors each of those parts has.
    #[inline(always)]
    pub const fn part_factors(self) -> usize {
        match (self.factors, self.zero) {
            (None, _) => 0,
            (Some(_), Zero::Offset) => 2,
            (Some(_), _) => 1,
        }
    }

    #[inline(always)]
    pub const fn run_factors(self) -> usize {
        self.run_parts() * self.part_factors()
    }
}

impl Codes {
    #[inline(always)]
    pub const fn bits(self) -> usize {
        if let Self::Int(bits) = self { bits as usize } else { 4 }
    }

    /// What each code stands for, in [units](Self::unit). Integers have no table.
    ///
    /// E2M1 is defined by the OCP Microscaling Formats specification. The other tables are part of ggml's formats, and
    /// are as `gguf.quants` 0.19 has them. Of IQ3's codes, the low three bits are a digit of a codebook's entry.
    #[inline(always)]
    pub const fn levels(self) -> Option<[i8; 16]> {
        match self {
            Self::Int(_) => None,
            Self::Fp4 => Some([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]),
            Self::Iq4 => Some([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
            Self::Iq3S => Some([1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15]),
            Self::Iq3Xxs => Some([4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62]),
        }
    }

    /// The only combinations that the low three bits of four neighbouring codes can have, if not all can occur. An entry
    /// is four octal digits, the first code's lowest.
    pub const fn codebook(self) -> Option<&'static [u16]> {
        match self {
            Self::Iq3S => Some(&IQ3_S),
            Self::Iq3Xxs => Some(&IQ3_XXS),
            Self::Int(_) | Self::Fp4 | Self::Iq4 => None,
        }
    }

    /// A power of two that makes the levels integers.
    #[inline(always)]
    pub const fn unit(self) -> f32 {
        match self {
            Self::Fp4 => 0.5,
            Self::Iq3Xxs => 0.25,
            Self::Int(_) | Self::Iq4 | Self::Iq3S => 1.0,
        }
    }
}

impl Zero {
    /// What it takes for each block.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Symmetric => 0,
            Self::Point => 1,
            Self::Offset => 2,
        }
    }
}

impl Number {
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::E4M3 | Self::E8M0 | Self::I8 => 1,
        }
    }

    /// The bits of the little-endian number that `bytes` start with.
    #[inline(always)]
    pub fn read(self, bytes: &[u8]) -> u32 {
        bytes[..self.bytes()].iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte))
    }

    #[inline]
    pub fn decode(self, bits: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(bits),
            Self::F16 => f16::from_bits(bits as u16).to_f32(),
            Self::Bf16 => bf16::from_bits(bits as u16).to_f32(),
            Self::E4M3 => fp8_to_f32(bits as u8),
            Self::E8M0 => match bits {
                0 => f32::MIN_POSITIVE / 2.0,
                0xff => f32::NAN,
                exponent => f32::from_bits(exponent << 23),
            },
            Self::I8 => f32::from(bits as i8),
        }
    }

    pub fn all_finite(self, bytes: &[u8]) -> bool {
        bytes.chunks_exact(self.bytes()).all(|number| self.decode(self.read(number)).is_finite())
    }
}
