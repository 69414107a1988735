//! Stores numbers in each format that a checkpoint can have.

use std::f32::consts::SQRT_2;
use std::sync::Arc;

use half::{bf16, f16};
use tokmill_program::quant::{Codes, Groups, Number, Packing, Scheme, Zero};
use tokmill_program::{BlockScales, Format, Quant, Weight};

use crate::random::Random;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Bf16,
    /// bf16, of which some values are far smaller than their neighbours: a few anywhere, and many in the first rows.
    Outliers,
    F16,
    F32,
    Fp8PerTensor,
    Fp8PerChannel,
    Fp8Blocks,
    /// Where the rows are not whole blocks, Q5_0 takes its place, as in real files.
    Quantised(Quant),
    /// With its scales apart, as in safetensors.
    Grouped {
        scheme: Scheme,
        packing: Packing,
        is_reordered: bool,
    },
    /// A model's matrices take these in turn.
    Mixed(&'static [Storage]),
}

const fn integers(bits: u8, block: usize, scale: Number, zero: Zero) -> Scheme {
    Scheme { codes: Codes::Int(bits), block, scale, zero, factors: None }
}

const fn grouped(scheme: Scheme, packing: Packing) -> Storage {
    Storage::Grouped { scheme, packing, is_reordered: false }
}

pub const GPTQ_DESC_ACT: Storage = Storage::Grouped {
    scheme: integers(4, 64, Number::F16, Zero::Symmetric),
    packing: Packing::Gptq,
    is_reordered: true,
};
pub const AWQ: Storage = grouped(integers(4, 128, Number::F16, Zero::Point), Packing::Awq);
pub const NVFP4: Storage = grouped(Scheme::NVFP4, Packing::Rows);

/// Each type of code and of scale, and each packing. There are as many as a layer has matrices.
pub const GROUPED: [Storage; 7] = [
    GPTQ_DESC_ACT,
    AWQ,
    NVFP4,
    grouped(integers(8, 32, Number::F32, Zero::Point), Packing::Gptq),
    grouped(integers(4, 128, Number::Bf16, Zero::Symmetric), Packing::Rows),
    grouped(integers(8, 256, Number::Bf16, Zero::Symmetric), Packing::Rows),
    grouped(Scheme::MXFP4, Packing::Rows),
];

impl Storage {
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8PerTensor | Self::Fp8PerChannel | Self::Fp8Blocks)
    }

    pub fn is_low_bit(self) -> bool {
        matches!(self, Self::Quantised(_) | Self::Grouped { .. } | Self::Mixed(_))
    }

    /// That of the next matrix, where `turn` counts those of a mix.
    pub fn in_turn(self, turn: &mut usize) -> Self {
        let Self::Mixed(all) = self else { return self };
        *turn += 1;
        all[(*turn - 1) % all.len()]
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
            Self::Outliers => {
                let is_tiny = |at: usize| at.is_multiple_of(if at < 20 * cols { 37 } else { 1021 });
                let shrunk =
                    values.iter().enumerate().map(|(at, value)| if is_tiny(at) { value * 1e-6 } else { *value });
                return Self::Bf16.store(name, cols, &Vec::from_iter(shrunk));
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
            Self::Grouped { scheme, packing, is_reordered } => {
                let mut random = Random::new(values[values.len() / 2].to_bits().into());
                bytes.extend(random_bytes(&mut random, values.len() * scheme.codes.bits() / 8));
                let order = is_reordered.then(|| random.shuffled(0..cols).into_iter().map(|col| col as u32).collect());
                Format::Groups(Arc::new(Groups { packing, order, ..random_groups(&mut random, scheme, cols, values) }))
            }
            Self::Mixed(_) => panic!("a mix is resolved by `in_turn`"),
        };
        Weight::new(name, [rows, cols], format, Arc::new(bytes), 1)
    }
}

/// A random matrix in each low-bit layout, and in FP8. With 256 columns or a multiple, every GGUF type fits.
pub fn packed_weights(rows: usize, cols: usize) -> Vec<Weight> {
    let mut random = Random::new(1);
    let values: Vec<f32> = (0..rows * cols).map(|_| random.centred(0.02)).collect();
    let others = GROUPED.into_iter().chain([Storage::Fp8Blocks, Storage::Fp8PerChannel]);
    let all = Quant::ALL.map(Storage::Quantised).into_iter().chain(others);
    all.map(|storage| storage.store(&format!("{storage:?}"), cols, &values)).collect()
}

fn random_bytes(random: &mut Random, count: usize) -> Vec<u8> {
    (0..count).map(|_| random.between(0.0, 256.0) as u8).collect()
}

fn rms(values: &[f32]) -> f32 {
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}

/// A scale's bytes, which are near its value.
fn encode(number: Number, scale: f32) -> Vec<u8> {
    match number {
        Number::F32 => scale.to_le_bytes().into(),
        Number::F16 => f16::from_f32(scale).to_le_bytes().into(),
        Number::Bf16 => bf16::from_f32(scale).to_le_bytes().into(),
        Number::E8M0 => vec![((scale * SQRT_2).to_bits() >> 23) as u8],
        Number::E4M3 | Number::I8 => unreachable!("only factors have these types"),
    }
}

/// Random codes and factors, scaled to the rms of `values`.
fn random_block(quant: Quant, values: &[f32]) -> Vec<u8> {
    let scheme = quant.scheme();
    let mut bytes = random_bytes(&mut Random::new(values[0].to_bits().into()), quant.block().1);
    // An offset takes the middle code to zero on average. The K-quants subtract theirs, and the others add it.
    let middle = ((1 << scheme.codes.bits()) - 1) as f32 / if scheme.factors.is_some() { 2.0 } else { -2.0 };
    let mut rms_with = |scale: f32| {
        for (&at, scale) in quant.scales_at().iter().zip([scale, scale * middle]) {
            bytes[at..at + scheme.scale.bytes()].copy_from_slice(&encode(scheme.scale, scale));
        }
        rms(&quant.unpack(&bytes).values())
    };
    let scale = rms(values) / rms_with(1.0);
    rms_with(scale);
    bytes
}

/// With which random codes have about the rms of `values`. Scales differ by up to two times and factors by up to four,
/// so a value read with another block's is far off.
fn random_groups(random: &mut Random, scheme: Scheme, cols: usize, values: &[f32]) -> Groups {
    /// The E4M3 numbers from 0.5 to 2.
    const FACTORS: [f32; 2] = [48.0, 64.0];
    let codes = (1 << scheme.codes.bits()) as f32;
    let level_rms = scheme.codes.levels().map_or(codes / 12f32.sqrt(), |levels| rms(&levels.map(f32::from)));
    let mut scales = Vec::new();
    let mut zero_points = Vec::new();
    for block in values.chunks(cols).flat_map(|row| row.chunks(scheme.block)) {
        let scale = rms(block) / (level_rms * scheme.codes.unit()) * random.between(0.65, 1.3);
        scales.extend(encode(scheme.scale, scale));
        if scheme.zero == Zero::Point {
            zero_points.push((codes * random.between(0.375, 0.625)) as u8);
        }
    }
    if scheme == Scheme::NVFP4 {
        // Its tensor has one scale.
        scales = scales[..size_of::<f32>()].repeat(scales.len() / size_of::<f32>());
    }
    let groups = scheme.factors.map_or(0, |factors| values.len() / factors.group);
    let factors = (0..groups).map(|_| random.between(FACTORS[0], FACTORS[1]) as u8).collect();
    Groups { scheme, packing: Packing::Rows, scales, zero_points, factors, order: None }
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
