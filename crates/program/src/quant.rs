//! The block formats of GGUF files, in which a run of a row's values is small integers that share their scales.

use half::f16;

/// Values that share a pair of [`Block::factors`]. It is a whole block of the first three formats.
pub const RUN: usize = 32;
const MAX_BLOCK: usize = 8 * RUN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    /// These three are `scale * (code - zero)`.
    Q8_0,
    Q4_0,
    Q5_0,
    /// These two are `scales[0] * factors[0] * code - scales[1] * factors[1]`.
    Q4K,
    Q5K,
    /// `scale * factor * (code - zero)`, with a factor for each half of a run.
    Q6K,
}

/// A block with its bit fields taken apart. What its format lacks is zero.
pub struct Block {
    pub quant: Quant,
    pub scales: [f16; 2],
    pub factors: [[i8; 2]; MAX_BLOCK / RUN],
    pub codes: [u8; MAX_BLOCK],
}

impl Quant {
    pub const ALL: [Self; 6] = [Self::Q8_0, Self::Q4_0, Self::Q5_0, Self::Q4K, Self::Q5K, Self::Q6K];

    /// The values in a block, and its bytes.
    #[inline(always)]
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::Q8_0 => (RUN, 34),
            Self::Q4_0 => (RUN, 18),
            Self::Q5_0 => (RUN, 22),
            Self::Q4K => (MAX_BLOCK, 144),
            Self::Q5K => (MAX_BLOCK, 176),
            Self::Q6K => (MAX_BLOCK, 210),
        }
    }

    /// In a code.
    #[inline(always)]
    pub const fn bits(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4K => 4,
            Self::Q5_0 | Self::Q5K => 5,
            Self::Q6K => 6,
            Self::Q8_0 => 8,
        }
    }

    /// The code that stands for 0, if there is one.
    #[inline(always)]
    pub const fn zero(self) -> Option<u8> {
        if matches!(self, Self::Q4K | Self::Q5K) { None } else { Some(1 << (self.bits() - 1)) }
    }

    /// Where a block's f16 scales start.
    #[inline(always)]
    pub const fn scales_at(self) -> &'static [usize] {
        match self {
            Self::Q4K | Self::Q5K => &[0, 2],
            Self::Q6K => &[208],
            _ => &[0],
        }
    }

    pub fn unpack(self, bytes: &[u8]) -> Block {
        let mut block = Block::empty(self);
        for (scale, &at) in block.scales.iter_mut().zip(self.scales_at()) {
            *scale = f16::from_le_bytes([bytes[at], bytes[at + 1]]);
        }
        let Block { factors, codes, .. } = &mut block;
        match self {
            Self::Q8_0 => codes.iter_mut().zip(&bytes[2..34]).for_each(|(code, signed)| *code = signed ^ 0x80),
            Self::Q4_0 => spread::<16, 4>(&bytes[2..18], 0, codes),
            Self::Q5_0 => {
                spread::<1, 1>(&bytes[2..6], 4, codes);
                spread::<16, 4>(&bytes[6..22], 0, codes);
            }
            Self::Q4K => spread::<32, 4>(&bytes[16..144], 0, codes),
            Self::Q5K => {
                spread::<32, 1>(&bytes[16..48], 4, codes);
                spread::<32, 4>(&bytes[48..176], 0, codes);
            }
            Self::Q6K => {
                spread::<64, 4>(&bytes[..128], 0, codes);
                spread::<32, 2>(&bytes[128..192], 4, codes);
                factors.as_flattened_mut().iter_mut().zip(&bytes[192..]).for_each(|(to, from)| *to = *from as i8);
            }
        }
        if self.zero().is_none() {
            // Six bits each. The first four runs' have a byte to themselves, whose top bits complete the last four's.
            for (run, which) in (0..4).flat_map(|run| [(run, 0), (run, 1)]) {
                let (own, shared) = (bytes[4 + 4 * which + run], bytes[12 + run]);
                factors[run][which] = (own & 63) as i8;
                factors[run + 4][which] = (shared >> (4 * which) & 15 | own >> 6 << 4) as i8;
            }
        }
        block
    }
}

/// Each `WIDTH` bytes give the next `WIDTH` codes their lowest field of `BITS` bits, the codes after those their next
/// field, and so on. A field goes to a code's bit `to` and up.
fn spread<const WIDTH: usize, const BITS: usize>(bytes: &[u8], to: usize, codes: &mut [u8]) {
    let fields = bytes.as_chunks::<WIDTH>().0.iter().flat_map(|group| (0..8).step_by(BITS).map(move |at| (group, at)));
    for ((group, at), codes) in fields.zip(codes.as_chunks_mut::<WIDTH>().0) {
        codes.iter_mut().zip(group).for_each(|(code, byte)| *code |= (byte >> at & ((1 << BITS) - 1)) << to);
    }
}

impl Block {
    fn empty(quant: Quant) -> Self {
        Self { quant, scales: [f16::ZERO; 2], factors: Default::default(), codes: [0; MAX_BLOCK] }
    }

    /// Up to one run of values as Q8_0, followed by zeros. If one is not finite, neither is the scale.
    pub fn nearest_q8(values: &[f32]) -> Self {
        let mut block = Self::empty(Quant::Q8_0);
        // As integers, magnitudes keep their order and NaN is the largest.
        let wanted = f32::from_bits(values.iter().fold(0, |largest, x| x.abs().to_bits().max(largest))) / 127.0;
        // Rounded up, so that no code is clipped.
        let scale = f16::from_f32(wanted);
        block.scales[0] = f16::from_bits(scale.to_bits() + u16::from(scale.to_f32() < wanted));
        let shrink = block.scales[0].to_f32().max(f32::MIN_POSITIVE).recip();
        block.codes[..RUN].fill(0x80);
        block.codes.iter_mut().zip(values).for_each(|(code, value)| *code = (value * shrink + 128.5) as u8);
        block
    }

    pub fn values(&self) -> impl Iterator<Item = f32> + use<> {
        let Self { quant, scales, factors, codes } = *self;
        let [scale, second] = scales.map(f16::to_f32);
        (0..quant.block().0).map(move |index| {
            let factors = factors[index / RUN].map(f32::from);
            let code = f32::from(codes[index]) - f32::from(quant.zero().unwrap_or(0));
            match quant {
                Quant::Q8_0 | Quant::Q4_0 | Quant::Q5_0 => scale * code,
                Quant::Q4K | Quant::Q5K => scale * factors[0] * code - second * factors[1],
                Quant::Q6K => scale * factors[index % RUN / (RUN / 2)] * code,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn q8_is_within_half_a_step_at_any_magnitude() {
        for largest in [0.0, 1e-9, 3e-6, 0.02, 1.0, 5e6f32] {
            let values: Vec<f32> = (0..27).map(|index| largest * (index as f32).cos()).collect();
            let block = Block::nearest_q8(&values);
            let step = block.scales[0].to_f32();
            assert!(step <= largest / 126.0 + f16::MIN_POSITIVE_SUBNORMAL.to_f32());
            let mut pairs = block.values().zip(values.iter().chain(&[0.0; 5]));
            assert!(pairs.all(|(got, wanted)| (got - wanted).abs() <= 0.501 * step), "{largest}");
        }
        assert!([f32::NAN, f32::INFINITY].iter().all(|&bad| !Block::nearest_q8(&[1.0, bad]).scales[0].is_finite()));
    }
}
