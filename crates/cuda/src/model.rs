//! Where a decoder's weights lie on the device.

use anyhow::{Result, ensure};
use tokmill_program::{Attention, PAGE_TOKENS};
use tokmill_runtime::sparse::Sparsity;

use crate::abi::{BF16, SWIGLU};
use crate::fuse::{self, Decoder, Heads, Hidden, Linear, Turns};
use crate::matrices::{Matrix, Norm, PLANE_CHANNELS, Placer, stacked};
use crate::memory::Ptr;

#[derive(PartialEq)]
pub struct Model {
    /// Of the residual stream, unpadded.
    pub width: usize,
    pub table: Matrix,
    pub embed_factor: f32,
    /// A learned row for each position, or null.
    pub positions: Ptr<f32>,
    pub source_len: usize,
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
    /// If present, this makes the keys and values from the source, and `qkv` the queries alone.
    pub source: Option<Matrix>,
    /// The first channel of the queries, the keys and the values.
    pub starts: [usize; 3],
    pub head_norms: Option<[Norm; 2]>,
    pub rotates: bool,
    pub shape: Attention,
    pub out: Matrix,
}

#[derive(PartialEq)]
pub struct Mlp {
    pub gate_up: Matrix,
    /// Its epilogue.
    pub activation: u32,
    pub down: Matrix,
}

#[derive(PartialEq)]
pub struct Routing {
    pub router: Matrix,
    pub experts: usize,
    pub top_k: usize,
    pub normalize: bool,
}

/// Refuses what the kernels cannot compute.
pub fn check(decoder: &Decoder) -> Result<()> {
    for block in &decoder.blocks {
        if let fuse::Branch::Experts { top_k, .. } = block.branch {
            ensure!(top_k <= 32, "a token goes to {top_k} experts; the cuda platform takes up to 32");
        }
    }
    Ok(())
}

impl Model {
    pub fn lay_out(decoder: &Decoder, layout: &mut Placer) -> Self {
        let frequencies = decoder.rope.map_or(Vec::new(), |rope| rope.frequencies.clone());
        let table = layout.bf16(Linear { weight: decoder.table, bias: None });
        let tied = decoder.head.weight.name == decoder.table.name && decoder.head.bias.is_none();
        Self {
            width: decoder.table.cols,
            table,
            embed_factor: decoder.embed_factor,
            positions: decoder.positions.map_or(Ptr::default(), |table| layout.table(table)),
            source_len: decoder.source_len,
            pairs: frequencies.len(),
            frequencies: layout.vector(frequencies),
            rope_scale: decoder.rope.map_or(1.0, |rope| rope.scale),
            blocks: decoder.blocks.iter().map(|block| layout.block(block)).collect(),
            norm: layout.norm(decoder.norm),
            head: if tied { table } else { layout.bf16(decoder.head) },
            logits_factor: decoder.logits_factor,
        }
    }

    pub fn text_start(&self) -> usize {
        self.source_len.next_multiple_of(PAGE_TOKENS)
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

impl Mlp {
    /// Of a row between its two products.
    pub fn hidden_bytes(&self) -> usize {
        self.gate_up.channels() * if self.activation == SWIGLU { 1 } else { 2 }
    }
}

impl Placer<'_> {
    fn block(&mut self, block: &fuse::Block) -> Block {
        let branch = match block.branch {
            fuse::Branch::Attention { heads: Heads { shape, qkv: qkv @ [q, k, v], norms, turns, .. }, out } => {
                let (parts, starts, source) = if shape.causal {
                    let (parts, starts) = stacked(qkv);
                    (parts, starts, None)
                } else {
                    let (parts, [keys, values]) = stacked([k, v]);
                    (stacked([q]).0, [0, keys, values], Some(self.matrix(vec![parts], BF16, false)))
                };
                Branch::Attention(AttentionWeights {
                    qkv: self.quantizable(vec![parts]),
                    source,
                    starts,
                    head_norms: norms.map(|norms| norms.map(|norm| self.norm(norm))),
                    rotates: turns != Turns::None,
                    shape,
                    out: self.quantizable(vec![stacked([out]).0]),
                })
            }
            fuse::Branch::Mlp { hidden, down } => Branch::Mlp(self.mlp(&[(hidden, down)])),
            fuse::Branch::Experts { router, top_k, normalize, experts } => {
                let routing = Routing { router: self.bf16(router), experts: experts.len(), top_k, normalize };
                let copies =
                    experts.iter().map(|e| [&e.gate, &e.up, &e.down].map(|weight| Linear { weight, bias: None }));
                let copies = copies.map(|[gate, up, down]| (Hidden::Gated([gate, up]), down));
                Branch::Experts(routing, self.mlp(&copies.collect::<Vec<_>>()))
            }
        };
        Block { norm: self.norm(block.norm), branch, factor: block.factor }
    }

    fn mlp(&mut self, copies: &[(Hidden, Linear)]) -> Mlp {
        let (gate_up, down) = copies.iter().map(|(hidden, down)| (hidden.parts().0, stacked([*down]).0)).unzip();
        Mlp { gate_up: self.quantizable(gate_up), activation: copies[0].0.parts().1, down: self.quantizable(down) }
    }
}
