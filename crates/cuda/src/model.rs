//! Where a model's weights lie on the device, and the transfers that put them there.

use anyhow::{Result, ensure};
use tokmill_program::sparse::Sparsity;
use tokmill_program::{Attention, BlockScales, Format, Precision, Weight};

use crate::abi::{BF16, FP8, FP8_BLOCKS, LINE, Planes};
use crate::fuse::{self, Decoder, Linear};
use crate::launch::Target;
use crate::memory::{Arena, Ptr};

/// Widths of activations are padded to a whole plane of bf16.
pub const PLANE_CHANNELS: usize = LINE as usize / 2;

#[derive(PartialEq)]
pub struct Model {
    /// Of the residual stream, unpadded.
    pub width: usize,
    pub table: Matrix,
    pub embed_factor: f32,
    pub frequencies: Ptr<f32>,
    pub pairs: usize,
    pub rope_scale: f32,
    pub blocks: Vec<Block>,
    pub norm: Norm,
    pub head: Matrix,
    pub logits_factor: f32,
}

#[derive(PartialEq)]
pub struct Block {
    pub norm: Norm,
    pub branch: Branch,
    pub factor: f32,
}

#[derive(PartialEq)]
pub enum Branch {
    Attention(AttentionWeights),
    Mlp(Mlp),
    Experts(Routing, Mlp),
}

#[derive(PartialEq)]
pub struct AttentionWeights {
    pub qkv: Matrix,
    /// The first channel of the queries, the keys and the values.
    pub starts: [usize; 3],
    pub head_norms: Option<[Norm; 2]>,
    pub shape: Attention,
    pub out: Matrix,
}

#[derive(PartialEq)]
pub struct Mlp {
    pub gate_up: Matrix,
    pub down: Matrix,
}

#[derive(PartialEq)]
pub struct Routing {
    pub router: Matrix,
    pub experts: usize,
    pub top_k: usize,
    pub normalize: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Norm {
    pub gain: Ptr<f32>,
    pub eps: f32,
}

/// The weight of one product. Each expert's copy, and its scales, follow those of the one before.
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
    const WHOLE: Self = Self { first_channel: 0, group_stride: 16 };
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

/// Refuses what the kernels cannot compute.
pub fn check(decoder: &Decoder) -> Result<()> {
    for block in &decoder.blocks {
        match block.branch {
            fuse::Branch::Attention { shape: Attention { heads, kv_heads, head_dim, .. }, .. } => {
                ensure!(
                    head_dim <= 128 && head_dim.is_multiple_of(8),
                    "the model's heads have {head_dim} channels; the cuda platform takes multiples of 8 up to 128"
                );
                let group = heads / kv_heads;
                ensure!(group <= 128, "{group} query heads share a KV head; the cuda platform takes up to 128");
            }
            fuse::Branch::Experts { top_k, .. } => {
                ensure!(top_k <= 32, "a token goes to {top_k} experts; the cuda platform takes up to 32");
            }
            fuse::Branch::Mlp { .. } => {}
        }
    }
    Ok(())
}

impl Model {
    pub fn lay_out(
        decoder: &Decoder,
        target: Target,
        precision: Precision,
        arena: &mut Arena,
        transfers: &mut Transfers,
    ) -> Self {
        let mut layout = Layout { arena, target, precision, transfers };
        let table = layout.bf16(Linear { weight: decoder.table, bias: None });
        let tied = decoder.head.weight.name == decoder.table.name && decoder.head.bias.is_none();
        Self {
            width: decoder.table.cols,
            table,
            embed_factor: decoder.embed_factor,
            frequencies: layout.vector(decoder.rope.frequencies.clone()),
            pairs: decoder.rope.frequencies.len(),
            rope_scale: decoder.rope.scale,
            blocks: decoder.blocks.iter().map(|block| layout.block(block)).collect(),
            norm: layout.norm(decoder.norm),
            head: if tied { table } else { layout.bf16(decoder.head) },
            logits_factor: decoder.logits_factor,
        }
    }

    pub fn padded_width(&self) -> usize {
        self.width.next_multiple_of(PLANE_CHANNELS)
    }

    /// The shape of the sparse layers, if there are any.
    pub fn sparse_shape(&self, sparsity: &Sparsity) -> Option<Attention> {
        let mut shapes = self.attentions().map(|attention| attention.shape).enumerate();
        shapes.find(|(layer, shape)| sparsity.applies_to(*layer, shape)).map(|(_, shape)| shape)
    }

    pub fn attentions(&self) -> impl Iterator<Item = &AttentionWeights> {
        self.blocks.iter().filter_map(|block| if let Branch::Attention(a) = &block.branch { Some(a) } else { None })
    }
}

struct Layout<'a> {
    arena: &'a mut Arena,
    target: Target,
    precision: Precision,
    transfers: &'a mut Transfers,
}

/// The tensors of one matrix, or of one expert's copy of it.
type Parts<'p> = Vec<(Linear<'p>, Placement)>;

impl Layout<'_> {
    fn vector(&mut self, values: Vec<f32>) -> Ptr<f32> {
        let to = self.arena.take(values.len().next_multiple_of(PLANE_CHANNELS));
        self.transfers.vectors.push((to, values));
        to
    }

    fn norm(&mut self, norm: fuse::Norm) -> Norm {
        Norm { gain: self.vector(norm.gain.row(0)), eps: norm.eps }
    }

    fn block(&mut self, block: &fuse::Block) -> Block {
        let branch = match block.branch {
            fuse::Branch::Attention { qkv, head_norms, shape, out } => {
                let [q, k, _] = qkv.map(|part| part.weight.rows.next_multiple_of(16));
                let starts = [0, q, q + k];
                let placements = starts.map(|first_channel| Placement { first_channel, ..Placement::WHOLE });
                Branch::Attention(AttentionWeights {
                    qkv: self.quantizable(vec![qkv.into_iter().zip(placements).collect()]),
                    starts,
                    head_norms: head_norms.map(|norms| norms.map(|norm| self.norm(norm))),
                    shape,
                    out: self.quantizable(vec![vec![(out, Placement::WHOLE)]]),
                })
            }
            fuse::Branch::Mlp { gate, up, down } => Branch::Mlp(self.mlp(&[[gate, up, down]])),
            fuse::Branch::Experts { router, top_k, normalize, experts } => {
                let routing = Routing { router: self.bf16(router), experts: experts.len(), top_k, normalize };
                let copies =
                    experts.iter().map(|e| [&e.gate, &e.up, &e.down].map(|weight| Linear { weight, bias: None }));
                Branch::Experts(routing, self.mlp(&copies.collect::<Vec<_>>()))
            }
        };
        Block { norm: self.norm(block.norm), branch, factor: block.factor }
    }

    fn mlp(&mut self, copies: &[[Linear; 3]]) -> Mlp {
        let gate_up = copies.iter().map(|copy| copy.iter().copied().zip(Placement::GATE_AND_UP).collect());
        let down = copies.iter().map(|copy| vec![(copy[2], Placement::WHOLE)]);
        Mlp { gate_up: self.quantizable(gate_up.collect()), down: self.quantizable(down.collect()) }
    }

    /// Embeddings, heads and routers are never quantised.
    fn bf16(&mut self, linear: Linear) -> Matrix {
        self.matrix(vec![vec![(linear, Placement::WHOLE)]], BF16, false)
    }

    /// Stored FP8 stays as it is if the kernels can apply its scales, and is expanded otherwise.
    fn quantizable(&mut self, copies: Vec<Parts>) -> Matrix {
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
        // Whatever the product writes is whole planes, so the next product never reads stale padding.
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
