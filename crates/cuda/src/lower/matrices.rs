//! Gives weights their formats and their places in memory, and lists the transfers that put them there.

use tokmill_program::{BlockScales, Format, Quant, Weight};
use tokmill_runtime::Precision;

use super::arena::Arena;
use super::parts::{Linear, PLANE_CHANNELS, Parts, Placement};
use super::slab::{SLAB_CHANNELS, SlabFormat};
use super::updates::AdapterSlots;
use crate::abi::{LINE, Planes, Ptr, Target, Updates};

const INT8: SlabFormat = SlabFormat::low_bit(Quant::Q8_0.scheme());

/// What a matmul multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operands {
    Bf16,
    /// Both in FP8, with a scale for each channel of the weight.
    Fp8,
    /// The same with a scale for each plane of 16 channels.
    Fp8Blocks,
    /// Inputs in bf16, by a weight that is unpacked to it on the way.
    Packed(SlabFormat),
}

impl Operands {
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8 | Self::Fp8Blocks)
    }

    /// See [`Placement::channel`].
    pub fn turn(self) -> usize {
        if let Self::Packed(_) = self { 2 } else { 16 }
    }
}

/// The weight of one matmul. Each expert's copy, and its scales, bias and order, follow those of the one before.
#[derive(Clone, Copy, PartialEq)]
pub struct Matrix {
    /// Its rows are the padded output channels.
    pub values: Planes,
    /// Input channels, unpadded.
    pub inputs: usize,
    /// Unless it is 0, each run of this many channels is a head, and has such inputs of its own.
    pub head_channels: usize,
    pub operands: Operands,
    pub scales: Ptr<f32>,
    pub bias: Ptr<f32>,
    /// If present, the order in which it has its padded inputs.
    pub order: Ptr<f32>,
    /// Its values are in host memory.
    pub is_offloaded: bool,
    pub updates: Updates,
}

impl Matrix {
    pub fn new(values: Planes, inputs: usize, operands: Operands) -> Self {
        let none = Ptr::default();
        Self {
            values,
            inputs,
            head_channels: 0,
            operands,
            scales: none,
            bias: none,
            order: none,
            is_offloaded: false,
            updates: Updates::default(),
        }
    }

    pub fn channels(&self) -> usize {
        self.values.rows as usize
    }

    /// Those of its input.
    pub fn planes(&self) -> usize {
        self.inputs.div_ceil(if self.operands.is_fp8() { LINE as usize } else { PLANE_CHANNELS })
    }

    /// Of one copy.
    pub fn bytes(&self) -> usize {
        match self.operands {
            Operands::Packed(format) => self.channels() / SLAB_CHANNELS * format.group_bytes(self.inputs),
            _ => self.channels() * self.planes() * LINE as usize,
        }
    }
}

/// Fills one copy of a matrix.
pub struct Transfer {
    pub parts: Vec<(Weight, Placement)>,
    pub to: Planes,
    pub conversion: Conversion,
}

#[derive(Clone, Copy)]
pub enum Conversion {
    ToBf16,
    /// With the place for each channel's scale.
    ToFp8(Ptr<f32>),
    KeepFp8,
    Pack(SlabFormat),
}

#[derive(Default)]
pub struct Transfers {
    pub matrices: Vec<Transfer>,
    pub vectors: Vec<(Ptr<f32>, Vec<f32>)>,
}

/// The memory that weights go to.
pub struct WeightMemory {
    pub device: Arena,
    pub host: Arena,
    /// The bytes of experts, and of other matrices, that are still to go to the host. A matrix goes whole.
    pub experts_to_offload: u64,
    pub others_to_offload: u64,
    /// Of all experts so far, wherever they went.
    pub expert_bytes: u64,
}

impl WeightMemory {
    /// It offloads nothing.
    pub fn new(device: u64, host: u64) -> Self {
        let [device, host] = [device, host].map(Arena::new);
        Self { device, host, experts_to_offload: 0, others_to_offload: 0, expert_bytes: 0 }
    }

    /// Also tells whether they are in host memory.
    fn take(&mut self, bytes: usize, of_experts: bool) -> (Ptr<u8>, bool) {
        self.expert_bytes += if of_experts { bytes as u64 } else { 0 };
        let left = if of_experts { &mut self.experts_to_offload } else { &mut self.others_to_offload };
        if *left == 0 {
            return (self.device.take(bytes), false);
        }
        *left = left.saturating_sub(bytes as u64);
        (self.host.take(bytes), true)
    }
}

pub struct Placer<'a> {
    pub memory: &'a mut WeightMemory,
    pub target: Target,
    pub precision: Precision,
    pub lossless_weights: bool,
    pub transfers: &'a mut Transfers,
    /// All that it has placed.
    pub matrices: Vec<Matrix>,
    pub adapters: Option<AdapterSlots<'a>>,
}

fn weights<'p>(copies: &[Parts<'p>]) -> impl Iterator<Item = &'p Weight> {
    copies.iter().flatten().map(|(part, _)| part.weight)
}

impl Placer<'_> {
    pub fn vector(&mut self, values: Vec<f32>) -> Ptr<f32> {
        let to = self.memory.device.take(values.len().next_multiple_of(PLANE_CHANNELS));
        self.transfers.vectors.push((to, values));
        to
    }

    /// All its rows, in f32.
    pub fn table(&mut self, weight: &Weight) -> Ptr<f32> {
        self.vector(weight.values(0..weight.rows))
    }

    pub fn bf16(&mut self, copies: Vec<Parts>) -> Matrix {
        self.matrix(copies, Operands::Bf16)
    }

    /// Packed if its tensors are stored so, and otherwise in bf16.
    pub fn as_stored(&mut self, copies: Vec<Parts>) -> Matrix {
        let operands = packing(&copies).map_or_else(|| self.floats(&copies), Operands::Packed);
        self.matrix(copies, operands)
    }

    /// As `as_stored`, but floats become 8-bit integers.
    pub fn coarse(&mut self, copies: Vec<Parts>) -> Matrix {
        let format = packing(&copies).unwrap_or(INT8);
        self.matrix(copies, Operands::Packed(format))
    }

    /// A matrix that has been placed, for another op that has the same weight. Adapters update the two apart.
    pub fn again(&mut self, matrix: Matrix, copies: &[Parts]) -> Matrix {
        Matrix { updates: self.updates(&matrix, copies), ..matrix }
    }

    /// As `as_stored`, with a head for each part. Inputs are reordered only as whole rows, so heads in another order are bf16.
    pub fn heads(&mut self, parts: Parts) -> Matrix {
        let heads = parts.len();
        let is_reordered = parts.iter().any(|(part, _)| part.weight.format.order().is_some());
        let matrix = if is_reordered { self.bf16(vec![parts]) } else { self.as_stored(vec![parts]) };
        Matrix { head_channels: matrix.channels() / heads, ..matrix }
    }

    /// As `as_stored`, for a matmul that may run in FP8, and whose floats are rounded to the precision that was asked for.
    pub fn quantizable(&mut self, copies: Vec<Parts>) -> Matrix {
        let all_fp8 = |test: fn(&Weight, &BlockScales) -> bool| {
            let passes = |weight: &Weight| matches!(&weight.format, Format::Fp8(scales) if test(weight, scales));
            self.target.hopper && weights(&copies).all(passes)
        };
        let operands = if all_fp8(|weight, block| block.cols >= weight.cols) {
            Operands::Fp8
        } else if all_fp8(|_, block| block.cols.is_multiple_of(LINE as usize) && block.rows.is_multiple_of(16)) {
            Operands::Fp8Blocks
        } else {
            match (packing(&copies), self.precision) {
                (Some(format), _) => Operands::Packed(format),
                (None, Precision::Fp8) if self.target.hopper => Operands::Fp8,
                (None, Precision::Fp8) => Operands::Packed(SlabFormat::FP8),
                (None, Precision::Int8) => Operands::Packed(INT8),
                (None, Precision::Auto) => self.floats(&copies),
            }
        };
        self.matrix(copies, operands)
    }

    /// How to keep weights as bf16. Either way gives the same bits.
    fn floats(&self, copies: &[Parts]) -> Operands {
        let (channels, inputs) = size(copies);
        let is_smaller = SlabFormat::Lossless.group_bytes(inputs) < SLAB_CHANNELS * 2 * inputs;
        // A multiprocessor unpacks at least a plane of channels, and with too few at work memory is no longer the limit.
        let is_wide = copies.len() > 1 || 5 * channels / PLANE_CHANNELS >= 2 * self.target.multiprocessors as usize;
        let are_in_order = weights(copies).all(|weight| weight.format.order().is_none());
        let packs = self.lossless_weights && is_smaller && is_wide && are_in_order;
        if packs { Operands::Packed(SlabFormat::Lossless) } else { Operands::Bf16 }
    }

    fn matrix(&mut self, copies: Vec<Parts>, operands: Operands) -> Matrix {
        let (channels, inputs) = size(&copies);
        let values = Planes { data: Ptr::default(), rows: channels as u32 };
        let mut matrix = Matrix::new(values, inputs, operands);
        (matrix.values.data, matrix.is_offloaded) = self.memory.take(copies.len() * matrix.bytes(), copies.len() > 1);

        let keeps_fp8 = operands.is_fp8() && packing(&copies) == Some(SlabFormat::FP8);
        if keeps_fp8 {
            matrix.scales = self.vector(copies.iter().flat_map(|parts| stored_scales(parts, &matrix)).collect());
        } else if operands == Operands::Fp8 {
            matrix.scales = self.memory.device.take(copies.len() * channels);
        }
        if copies.iter().flatten().any(|(part, _)| part.bias.is_some()) {
            matrix.bias = self.vector(copies.iter().flat_map(|parts| biases(parts, &matrix)).collect());
        }
        if matches!(operands, Operands::Packed(_)) && weights(&copies).any(|weight| weight.format.order().is_some()) {
            matrix.order = self.vector(copies.iter().flat_map(|parts| padded_order(parts[0].0.weight)).collect());
        }
        matrix.updates = self.updates(&matrix, &copies);
        for (copy, parts) in copies.into_iter().enumerate() {
            let to = Planes { data: matrix.values.data.at(copy * matrix.bytes()), ..values };
            let conversion = match operands {
                Operands::Bf16 => Conversion::ToBf16,
                Operands::Packed(format) => Conversion::Pack(format),
                _ if keeps_fp8 => Conversion::KeepFp8,
                _ => Conversion::ToFp8(matrix.scales.at(copy * channels)),
            };
            let parts = parts.into_iter().map(|(part, placement)| (part.weight.clone(), placement)).collect();
            self.transfers.matrices.push(Transfer { parts, to, conversion });
        }
        self.matrices.push(matrix);
        matrix
    }

    fn updates(&mut self, matrix: &Matrix, copies: &[Parts]) -> Updates {
        let mut sizes = Updates {
            inputs: matrix.inputs.next_multiple_of(PLANE_CHANNELS) as u32,
            channels: matrix.channels() as u32,
            ..Updates::default()
        };
        if self.adapters.is_some() && copies[0].len() > 1 {
            sizes.part_of_group = self.vector(parts_of_groups(&copies[0], matrix));
        }
        self.adapters.as_mut().map_or(Updates::default(), |slots| slots.take(copies, matrix.operands.turn(), sizes))
    }
}

/// The padded channels of one copy, and its inputs.
fn size(copies: &[Parts]) -> (usize, usize) {
    let (last, placement) = copies[0].last().expect("a matrix has a part");
    (placement.end(last.weight.rows), last.weight.cols)
}

/// The format that holds all these tensors as they are stored, if one does.
fn packing(copies: &[Parts]) -> Option<SlabFormat> {
    let first = SlabFormat::of(copies[0][0].0.weight);
    first.filter(|_| weights(copies).all(|weight| SlabFormat::of(weight) == first))
}

fn biases(parts: &Parts, matrix: &Matrix) -> Vec<f32> {
    let mut all = vec![0.0; matrix.channels()];
    for (part, placement) in parts {
        let values = part.bias.into_iter().flat_map(|bias| bias.row(0));
        values.enumerate().for_each(|(row, value)| all[placement.channel(row, matrix.operands.turn())] = value);
    }
    all
}

/// The part of each 16 channels. Where a gate and its up share those, the kernel tells them apart by itself.
fn parts_of_groups(parts: &Parts, matrix: &Matrix) -> Vec<f32> {
    let mut all = vec![0.0; matrix.channels() / 16];
    for (index, (part, placement)) in parts.iter().enumerate() {
        for row in (0..part.weight.rows).step_by(16) {
            all[placement.channel(row, matrix.operands.turn()) / 16] = index as f32;
        }
    }
    all
}

fn padded_order(weight: &Weight) -> impl Iterator<Item = f32> {
    let order = weight.format.order().unwrap_or_default();
    (0..weight.cols.next_multiple_of(PLANE_CHANNELS)).map(|at| order.get(at).map_or(at as f32, |&col| col as f32))
}

/// A checkpoint's scales as the kernels read them: `[channel]`, or for blocks `[plane][channel / 16]`.
fn stored_scales(parts: &Parts, matrix: &Matrix) -> Vec<f32> {
    let (planes, run) = if matrix.operands == Operands::Fp8 { (1, 1) } else { (matrix.planes(), 16) };
    let runs = matrix.channels() / run;
    let mut scales = vec![0.0; planes * runs];
    for (Linear { weight, .. }, placement) in parts {
        let Format::Fp8(block) = &weight.format else { unreachable!("{weight:?} is stored as FP8") };
        for row in (0..weight.rows).step_by(run) {
            let of_row = &block.values[row / block.rows * weight.cols.div_ceil(block.cols)..];
            for plane in 0..planes {
                scales[plane * runs + placement.channel(row, matrix.operands.turn()) / run] =
                    of_row[plane * LINE as usize / block.cols];
            }
        }
    }
    scales
}
