//! How packed weights lie on the device. `kernels/slab.cuh` reads them.
//!
//! A slab is 16 channels by [`SLAB_INPUTS`] inputs. A matrix is cut into stripes of [`STRIPE_CHANNELS`], and a stripe has
//! its slabs for the first inputs, then those for the next.
//!
//! A slab is laid out for the lanes of a warp: lane `4g + q` has rows `g` and `g + 8`, and of each 8 inputs the *pair*
//! `2q`, `2q + 1`. So it has 16 pairs of each row, four in each *run* of 32 inputs.

use tokmill_program::Weight;
use tokmill_program::quant::Scheme;

use super::low_bit::LowBitFormat;
use crate::abi::{LOSSLESS_SLAB_BYTES, SLAB_INPUTS, STRIPE_CHANNELS};

pub const SLAB_CHANNELS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SlabFormat {
    LowBit(LowBitFormat),
    /// bf16 in about 12 bits. `kernels/lossless.cuh` has the layout.
    Lossless,
}

impl SlabFormat {
    pub const FP8: Self = Self::LowBit(LowBitFormat::FP8);

    pub const fn low_bit(scheme: Scheme) -> Self {
        Self::LowBit(LowBitFormat::new(scheme))
    }

    /// The one that holds a weight's own codes and scales, if there is one.
    pub fn of(weight: &Weight) -> Option<Self> {
        LowBitFormat::of(weight).map(Self::LowBit)
    }

    /// Those of a slab.
    pub fn bytes(self) -> usize {
        match self {
            Self::LowBit(format) => format.sections().end,
            Self::Lossless => LOSSLESS_SLAB_BYTES as usize,
        }
    }

    /// Those of all the slabs of 16 channels.
    pub fn group_bytes(self, inputs: usize) -> usize {
        inputs.div_ceil(SLAB_INPUTS as usize) * self.bytes()
    }

    /// The word of a matrix at which the slab with this channel and this input starts.
    pub fn first_word(self, channel: usize, input: usize, inputs: usize) -> usize {
        let [stripe, slab] = [STRIPE_CHANNELS, SLAB_INPUTS].map(|size| size as usize);
        let before = channel / stripe * inputs.div_ceil(slab) + input / slab;
        (before * stripe + channel % stripe) / SLAB_CHANNELS * self.bytes() / 4
    }

    /// What `slab.cuh` is compiled with.
    pub fn constants(self) -> Vec<(&'static str, u32)> {
        let mut constants = match self {
            Self::LowBit(format) => format.constants(),
            Self::Lossless => vec![("LOSSLESS", 1)],
        };
        constants.push(("SLAB_BYTES", self.bytes() as u32));
        constants
    }
}

/// A channel's row in its slab, as `stored_channel` in `common.cuh`.
pub fn slab_row(channel: usize) -> usize {
    channel & 1 | (channel & 2) << 2 | (channel & 12) >> 1
}
