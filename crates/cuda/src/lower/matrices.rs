//! Gives weights their places on the device, and lists the transfers that put them there.

use tokmill_program::{BlockScales, Format, Weight};
use tokmill_runtime::Precision;

use super::arena::Arena;
use crate::abi::{BF16, FP8, FP8_BLOCKS, LINE, Planes, Ptr, Target};

/// Widths of activations are padded to a whole plane of bf16.
pub const PLANE_CHANNELS: usize = LINE as usize / 2;

/// The operands of a `Linear` op.
#[derive(Clone, Copy)]
pub struct Linear<'p> {
    pub weight: &'p Weight,
    pub bias: Option<&'p Weight>,
}

impl<'p> Linear<'p> {
    pub fn unbiased(weight: &'p Weight) -> Self {
        Self { weight, bias: None }
    }
}

/// The weight of one matmul. Each expert's copy, and its scales, follow those of the one before.
#[derive(Clone, Copy, PartialEq)]
pub struct Matrix {
    /// Its rows are the padded output channels.
    pub values: Planes,
    /// Input channels, unpadded.
    pub inputs: usize,
    pub operands: u32,
    pub scales: Ptr<f32>,
    pub bias: Ptr<f32>,
}

impl Matrix {
    pub fn channels(&self) -> usize {
        self.values.rows as usize
    }

    pub fn planes(&self) -> usize {
        self.inputs.div_ceil(if self.operands == BF16 { PLANE_CHANNELS } else { LINE as usize })
    }

    pub fn bytes(&self) -> usize {
        self.channels() * self.planes() * LINE as usize
    }
}

/// Where a tensor's rows go among a matrix's channels.
#[derive(Clone, Copy)]
pub struct Placement {
    pub first_channel: usize,
    /// Channels from one group of 16 rows to the next: 32 interleaves gate and up.
    pub group_stride: usize,
}

impl Placement {
    pub const WHOLE: Self = Self { first_channel: 0, group_stride: 16 };
    const GATE_AND_UP: [Self; 2] =
        [Self { first_channel: 0, group_stride: 32 }, Self { first_channel: 16, group_stride: 32 }];

    fn channel(self, row: usize) -> usize {
        self.first_channel + row / 16 * self.group_stride + row % 16
    }
}

pub struct Transfer {
    pub weight: Weight,
    pub to: Planes,
    pub placement: Placement,
    pub conversion: Conversion,
}

#[derive(Clone, Copy)]
pub enum Conversion {
    ToBf16,
    /// With the place for each channel's scale.
    ToFp8(Ptr<f32>),
    KeepFp8,
}

#[derive(Default)]
pub struct Transfers {
    pub matrices: Vec<Transfer>,
    pub vectors: Vec<(Ptr<f32>, Vec<f32>)>,
}

pub struct Placer<'a> {
    pub arena: &'a mut Arena,
    pub target: Target,
    pub precision: Precision,
    pub transfers: &'a mut Transfers,
    /// All that it has placed.
    pub matrices: Vec<Matrix>,
}

/// The tensors of one matrix, or of one expert's copy of it.
pub type Parts<'p> = Vec<(Linear<'p>, Placement)>;

pub fn alone(linear: Linear<'_>) -> Parts<'_> {
    vec![(linear, Placement::WHOLE)]
}

/// One after another, each from the start of a plane.
pub fn stacked<'p>(linears: impl IntoIterator<Item = Linear<'p>>) -> Parts<'p> {
    let mut parts = Parts::new();
    let mut first_channel = 0;
    for linear in linears {
        parts.push((linear, Placement { first_channel, ..Placement::WHOLE }));
        first_channel += linear.weight.rows.next_multiple_of(PLANE_CHANNELS);
    }
    parts
}

/// In turns of 16 channels, so that one thread has a gate and its up.
pub fn interleaved(gate_and_up: [Linear<'_>; 2]) -> Parts<'_> {
    gate_and_up.into_iter().zip(Placement::GATE_AND_UP).collect()
}

impl Placer<'_> {
    pub fn vector(&mut self, values: Vec<f32>) -> Ptr<f32> {
        let to = self.arena.take(values.len().next_multiple_of(PLANE_CHANNELS));
        self.transfers.vectors.push((to, values));
        to
    }

    /// All its rows, in f32.
    pub fn table(&mut self, weight: &Weight) -> Ptr<f32> {
        self.vector((0..weight.rows).flat_map(|row| weight.row(row)).collect())
    }

    pub fn bf16(&mut self, copies: Vec<Parts>) -> Matrix {
        self.matrix(copies, BF16, false)
    }

    /// Stored FP8 stays as it is if the kernels can apply its scales, and is expanded otherwise.
    pub fn quantizable(&mut self, copies: Vec<Parts>) -> Matrix {
        let all = |test: fn(&Weight, &BlockScales) -> bool| {
            let passes = |weight: &Weight| matches!(&weight.format, Format::Fp8(scales) if test(weight, scales));
            self.target.hopper && copies.iter().flatten().all(|(part, _)| passes(part.weight))
        };
        if all(|weight, block| block.cols >= weight.cols) {
            self.matrix(copies, FP8, true)
        } else if all(|_, block| block.cols.is_multiple_of(LINE as usize) && block.rows.is_multiple_of(16)) {
            self.matrix(copies, FP8_BLOCKS, true)
        } else {
            self.matrix(copies, if self.precision == Precision::Fp8 { FP8 } else { BF16 }, false)
        }
    }

    fn matrix(&mut self, copies: Vec<Parts>, operands: u32, stored_fp8: bool) -> Matrix {
        let (last, placement) = *copies[0].last().expect("a matrix has a part");
        // Whatever the matmul writes is whole planes, so the next matmul never reads stale padding.
        let unit = PLANE_CHANNELS * placement.group_stride / 16;
        let channels = (placement.channel(last.weight.rows - 1) + 1).next_multiple_of(unit);
        let values = Planes { data: Ptr::default(), rows: channels as u32 };
        let mut matrix =
            Matrix { values, inputs: last.weight.cols, operands, scales: Ptr::default(), bias: Ptr::default() };
        matrix.values.data = self.arena.take(copies.len() * matrix.bytes());
        if stored_fp8 {
            matrix.scales = self.vector(copies.iter().flat_map(|parts| stored_scales(parts, &matrix)).collect());
        } else if operands == FP8 {
            matrix.scales = self.arena.take(copies.len() * channels);
        }
        if copies[0].iter().any(|(part, _)| part.bias.is_some()) {
            let mut bias = vec![0.0; channels];
            for (part, placement) in &copies[0] {
                let values = part.bias.into_iter().flat_map(|bias| bias.row(0));
                values.enumerate().for_each(|(row, value)| bias[placement.channel(row)] = value);
            }
            matrix.bias = self.vector(bias);
        }
        for (copy, parts) in copies.into_iter().enumerate() {
            let to = Planes { data: matrix.values.data.at(copy * matrix.bytes()), ..values };
            let conversion = match (stored_fp8, operands) {
                (true, _) => Conversion::KeepFp8,
                (false, FP8) => Conversion::ToFp8(matrix.scales.at(copy * channels)),
                (false, _) => Conversion::ToBf16,
            };
            let transfer =
                |(part, placement): (Linear, _)| Transfer { weight: part.weight.clone(), to, placement, conversion };
            self.transfers.matrices.extend(parts.into_iter().map(transfer));
        }
        self.matrices.push(matrix);
        matrix
    }
}

/// A checkpoint's scales as the kernels read them: `[channel]`, or for blocks `[plane][channel / 16]`.
fn stored_scales(parts: &Parts, matrix: &Matrix) -> Vec<f32> {
    let (planes, run) = if matrix.operands == FP8 { (1, 1) } else { (matrix.planes(), 16) };
    let runs = matrix.channels() / run;
    let mut scales = vec![0.0; planes * runs];
    for (Linear { weight, .. }, placement) in parts {
        let Format::Fp8(block) = &weight.format else { unreachable!("{weight:?} is stored as FP8") };
        for row in (0..weight.rows).step_by(run) {
            let of_row = &block.values[row / block.rows * weight.cols.div_ceil(block.cols)..];
            for plane in 0..planes {
                scales[plane * runs + placement.channel(row) / run] = of_row[plane * LINE as usize / block.cols];
            }
        }
    }
    scales
}
