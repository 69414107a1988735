//! Stores numbers in each format that a checkpoint can have.

use std::sync::Arc;

use half::{bf16, f16};
use tokmill_program::{BlockScales, Format, Quant, Weight};

use crate::random::Random;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Bf16,
    F16,
    F32,
    Fp8PerTensor,
    Fp8PerChannel,
    Fp8Blocks,
    /// Where the rows are not whole blocks, Q5_0 takes its place, as in real files.
    Quantised(Quant),
}

impl Storage {
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8PerTensor | Self::Fp8PerChannel | Self::Fp8Blocks)
    }

    /// Quantised checkpoints keep their embeddings, norms, biases, routers and heads in bf16.
    pub fn unquantised(self) -> Self {
        if matches!(self, Self::F16 | Self::F32) { self } else { Self::Bf16 }
    }

    /// A matrix of `cols` columns. It starts at an odd address, since a checkpoint promises no alignment.
    pub fn store(self, name: &str, cols: usize, values: &[f32]) -> Weight {
        let rows = values.len() / cols;
        let mut bytes = vec![0];
        let format = match self {
            Self::Bf16 => {
                bytes.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()));
                Format::Bf16
            }
            Self::F16 => {
                bytes.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()));
                Format::F16
            }
            Self::F32 => {
                bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
                Format::F32
            }
            Self::Fp8PerTensor => quantise(values, cols, [rows, cols], &mut bytes),
            Self::Fp8PerChannel => quantise(values, cols, [1, cols], &mut bytes),
            Self::Fp8Blocks => quantise(values, cols, [128, 128], &mut bytes),
            Self::Quantised(quant) => {
                let quant = if cols.is_multiple_of(quant.block().0) { quant } else { Quant::Q5_0 };
                bytes.extend(values.chunks(quant.block().0).flat_map(|values| random_block(quant, values)));
                Format::Blocks(quant)
            }
        };
        Weight::new(name, [rows, cols], format, Arc::new(bytes), 1)
    }
}

/// Random codes and factors, scaled to the rms of `values`.
fn random_block(quant: Quant, values: &[f32]) -> Vec<u8> {
    let mut random = Random::new(values[0].to_bits().into());
    let mut bytes: Vec<u8> = (0..quant.block().1).map(|_| random.between(0.0, 256.0) as u8).collect();
    let mut squares_with = |scale: f32| {
        // Where a second scale subtracts, it takes the middle code to zero on average.
        for (&at, scale) in quant.scales_at().iter().zip([scale, scale * ((1 << quant.bits()) - 1) as f32 / 2.0]) {
            bytes[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        }
        quant.unpack(&bytes).values().map(|value| value * value).sum::<f32>()
    };
    let scale = (values.iter().map(|value| value * value).sum::<f32>() / squares_with(1.0)).sqrt();
    squares_with(scale);
    bytes
}

/// Scales differ by up to eight times, so a value read with another block's scale is far off.
fn quantise(values: &[f32], cols: usize, block: [usize; 2], bytes: &mut Vec<u8>) -> Format {
    let tightest = values.iter().fold(f32::MIN_POSITIVE, |max, value| max.max(value.abs())) / 448.0;
    let mut random = Random::new(values[0].to_bits().into());
    let across = cols.div_ceil(block[1]);
    let count = (values.len() / cols).div_ceil(block[0]) * across;
    let scales: Arc<[f32]> = (0..count).map(|_| tightest * random.between(0.0, 3.0).exp2()).collect();
    for (index, value) in values.iter().enumerate() {
        let scale = scales[index / cols / block[0] * across + index % cols / block[1]];
        // E4M3 is the top of an f16 that is 256 times smaller.
        let bits = f16::from_f32(value / scale / 256.0).to_bits();
        bytes.push((bits >> 8 & 0x80 | ((bits & 0x7fff) + 0x40) >> 7) as u8);
    }
    Format::Fp8(BlockScales::new(block, scales))
}
