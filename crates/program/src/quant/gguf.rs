//! The block formats of GGUF files, in which each block's scales lie beside its codes.

use half::f16;
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::codebooks::{IQ3_S, IQ3_XXS};
use super::scheme::{Codes, Factors, MAX_BLOCK, Number, RUN, Scheme, Zero};

/// The sign bit of an f16.
const NEGATIVE: u16 = 0x8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quant {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Iq3S,
    Iq3Xxs,
    Mxfp4,
}

impl Quant {
    pub const ALL: [Self; 15] = {
        use Quant::*;
        [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Iq3S, Iq3Xxs, Mxfp4]
    };

    #[inline(always)]
    pub const fn scheme(self) -> Scheme {
        use Codes::Int;
        use Zero::{Offset, Symmetric};
        const fn plain(codes: Codes, zero: Zero) -> Scheme {
            Scheme { codes, block: RUN, scale: Number::F16, zero, factors: None }
        }
        const fn grouped(codes: Codes, zero: Zero, group: usize, (bits, least, spacing): (u8, i8, u8)) -> Scheme {
            let factors = Factors { group, number: Number::I8, bits, least, spacing };
            Scheme { block: MAX_BLOCK, factors: Some(factors), ..plain(codes, zero) }
        }
        const fn unsigned(bits: u8) -> (u8, i8, u8) {
            (bits, 0, 1)
        }
        const fn signed(bits: u8) -> (u8, i8, u8) {
            (bits, -1 << (bits - 1), 1)
        }
        const ODD: (u8, i8, u8) = (4, 1, 2);
        match self {
            Self::Q8_0 => plain(Int(8), Symmetric),
            Self::Q4_0 => plain(Int(4), Symmetric),
            Self::Q4_1 => plain(Int(4), Offset),
            Self::Q5_0 => plain(Int(5), Symmetric),
            Self::Q5_1 => plain(Int(5), Offset),
            Self::Q2K => grouped(Int(2), Offset, 16, unsigned(4)),
            Self::Q3K => grouped(Int(3), Symmetric, 16, signed(6)),
            Self::Q4K => grouped(Int(4), Offset, 32, unsigned(6)),
            Self::Q5K => grouped(Int(5), Offset, 32, unsigned(6)),
            Self::Q6K => grouped(Int(6), Symmetric, 16, signed(8)),
            Self::Iq4Nl => plain(Codes::Iq4, Symmetric),
            Self::Iq4Xs => grouped(Codes::Iq4, Symmetric, 32, signed(6)),
            Self::Iq3S => grouped(Codes::Iq3S, Symmetric, 32, ODD),
            Self::Iq3Xxs => grouped(Codes::Iq3Xxs, Symmetric, 32, ODD),
            Self::Mxfp4 => Scheme::MXFP4,
        }
    }

    /// The values in a block, and its bytes.
    #[inline(always)]
    pub const fn block(self) -> (usize, usize) {
        let bytes = match self {
            Self::Q8_0 => 34,
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q2K => 84,
            Self::Q3K | Self::Iq3S => 110,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Iq4Xs => 136,
            Self::Iq3Xxs => 98,
            Self::Mxfp4 => 17,
        };
        (self.scheme().block, bytes)
    }

    /// Where in a block its scale starts, and its offset if it has one.
    #[inline(always)]
    pub const fn scales_at(self) -> &'static [usize] {
        match self {
            Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K => &[0, 2],
            Self::Q2K => &[80, 82],
            Self::Q3K => &[108],
            Self::Q6K => &[208],
            _ => &[0],
        }
    }

    pub fn unpack(self, bytes: &[u8]) -> Block {
        let mut block = Block::empty(self.scheme());
        block.scale = block.scheme.scale.read(&bytes[self.scales_at()[0]..]);
        if let Some(&at) = self.scales_at().get(1) {
            // The K-quants store what is subtracted, and the others what is added.
            let sign = if block.scheme.factors.is_some() { 0 } else { NEGATIVE };
            block.zero = u16::from_le_bytes([bytes[at], bytes[at + 1]]) ^ sign;
        }
        self.unpack_codes(bytes, &mut block.codes);
        self.unpack_factors(bytes, &mut block.factors);
        block
    }

    fn unpack_codes(self, bytes: &[u8], codes: &mut [u8; MAX_BLOCK]) {
        match self {
            Self::Q8_0 => codes.iter_mut().zip(&bytes[2..34]).for_each(|(code, signed)| *code = signed ^ 0x80),
            Self::Mxfp4 => spread::<16, 4>(&bytes[1..17], 0, codes),
            Self::Q4_0 | Self::Iq4Nl => spread::<16, 4>(&bytes[2..18], 0, codes),
            Self::Q4_1 => spread::<16, 4>(&bytes[4..20], 0, codes),
            Self::Q5_0 => {
                spread::<1, 1>(&bytes[2..6], 4, codes);
                spread::<16, 4>(&bytes[6..22], 0, codes);
            }
            Self::Q5_1 => {
                spread::<1, 1>(&bytes[4..8], 4, codes);
                spread::<16, 4>(&bytes[8..24], 0, codes);
            }
            Self::Q2K => spread::<32, 2>(&bytes[16..80], 0, codes),
            Self::Q3K => {
                spread::<32, 1>(&bytes[..32], 2, codes);
                spread::<32, 2>(&bytes[32..96], 0, codes);
            }
            Self::Q4K => spread::<32, 4>(&bytes[16..144], 0, codes),
            Self::Q5K => {
                spread::<32, 1>(&bytes[16..48], 4, codes);
                spread::<32, 4>(&bytes[48..176], 0, codes);
            }
            Self::Q6K => {
                spread::<64, 4>(&bytes[..128], 0, codes);
                spread::<32, 2>(&bytes[128..192], 4, codes);
            }
            Self::Iq4Xs => spread::<16, 4>(&bytes[8..136], 0, codes),
            Self::Iq3S => {
                let ninth_bit = |at: usize| usize::from(bytes[66 + at / 8] >> (at % 8) & 1);
                digits(|at| IQ3_S[usize::from(bytes[2 + at]) | ninth_bit(at) << 8], codes);
                spread::<1, 1>(&bytes[74..106], 3, codes);
            }
            Self::Iq3Xxs => {
                digits(|at| IQ3_XXS[usize::from(bytes[2 + at])], codes);
                // Seven signs of eight are stored. The last makes the count of negative values even.
                let signs: [u8; MAX_BLOCK / 8] = std::array::from_fn(|at| {
                    let seven = Number::F32.read(&bytes[66 + at / 4 * 4..]) >> (at % 4 * 7) & 0x7f;
                    (seven | seven.count_ones() << 7) as u8
                });
                spread::<1, 1>(&signs, 3, codes);
            }
        }
    }

    fn unpack_factors(self, bytes: &[u8], factors: &mut [u8]) {
        let nibble = |start: usize, at: usize| bytes[start + at / 2] >> (at % 2 * 4) & 15;
        let mut fill = |count: usize, factor: &dyn Fn(usize) -> u8| (0..count).for_each(|at| factors[at] = factor(at));
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Iq4Nl | Self::Mxfp4 => {}
            Self::Q2K => fill(32, &|at| nibble(0, at)),
            Self::Q3K => fill(16, &|at| {
                let low = bytes[96 + at % 8] >> (at / 8 * 4) & 15;
                let high = bytes[104 + at % 4] >> (at / 4 * 2) & 3;
                (low | high << 4).wrapping_sub(32)
            }),
            // Six bits each. The first four runs' have a byte to themselves, whose top bits complete the last four's.
            Self::Q4K | Self::Q5K => {
                for (run, which) in (0..4).flat_map(|run| [(run, 0), (run, 1)]) {
                    let own = bytes[4 + 4 * which + run];
                    factors[2 * run + which] = own & 63;
                    factors[2 * (run + 4) + which] = nibble(12 + run, which) | own >> 6 << 4;
                }
            }
            Self::Q6K => factors[..16].copy_from_slice(&bytes[192..208]),
            Self::Iq4Xs => fill(8, &|at| {
                let high = bytes[2 + at / 4] >> (at % 4 * 2) & 3;
                (nibble(4, at) | high << 4).wrapping_sub(32)
            }),
            Self::Iq3S => fill(8, &|at| 1 + 2 * nibble(106, at)),
            Self::Iq3Xxs => fill(8, &|at| 1 + 2 * nibble(69 + 4 * at, 1)),
        }
    }

    /// Up to one run of values as Q8_0, followed by zeros. If one is not finite, neither is the scale.
    pub fn nearest_q8(values: &[f32]) -> Block {
        let mut block = Block::empty(Self::Q8_0.scheme());
        // As integers, magnitudes keep their order and NaN is the largest.
        let wanted = f32::from_bits(values.iter().fold(0, |largest, x| x.abs().to_bits().max(largest))) / 127.0;
        // Rounded up, so that no code is clipped.
        let scale = f16::from_f32(wanted);
        let scale = f16::from_bits(scale.to_bits() + u16::from(scale.to_f32() < wanted));
        block.scale = scale.to_bits().into();
        let shrink = scale.to_f32().max(f32::MIN_POSITIVE).recip();
        block.codes[..RUN].fill(0x80);
        block.codes.iter_mut().zip(values).for_each(|(code, value)| *code = (value * shrink + 128.5) as u8);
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

/// Gives each four codes the digits of their entry in a codebook.
fn digits(entry: impl Fn(usize) -> u16, codes: &mut [u8]) {
    for (at, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        *codes = [0, 3, 6, 9].map(|shift| (entry(at) >> shift & 7) as u8);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn q8_is_within_half_a_step_at_any_magnitude() {
        for largest in [0.0, 1e-9, 3e-6, 0.02, 1.0, 5e6f32] {
            let values: Vec<f32> = (0..27).map(|index| largest * (index as f32).cos()).collect();
            let block = Quant::nearest_q8(&values);
            let step = Number::F16.decode(block.scale);
            assert!(step <= largest / 126.0 + f16::MIN_POSITIVE_SUBNORMAL.to_f32());
            let mut pairs = block.values().into_iter().zip(values.iter().chain(&[0.0; 5]));
            assert!(pairs.all(|(got, wanted)| (got - wanted).abs() <= 0.501 * step), "{largest}");
        }
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(!Number::F16.decode(Quant::nearest_q8(&[1.0, bad]).scale).is_finite());
        }
    }
}
