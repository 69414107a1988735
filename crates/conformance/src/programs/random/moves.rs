//! A random program grows by *moves*. Each takes the newest value, the stream, and gives the next one.

use tokmill_program::{Grid, Op, Value, Weight, Window};
use tokmill_runtime::Feature;

use super::blocks::{
    Block, HeadDims, concat, experts, head_linear, latent_attention, loose_attention, loose_gated_delta, mamba,
    shared_attention,
};
use super::builder::{Builder, CONTEXT, Rows};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    Linear,
    Norm,
    HeadNorm,
    LayerNorm,
    Activate,
    Scale,
    SoftCap,
    Add,
    Mul,
    SwiGlu,
    Rotate,
    MlpBlock,
    /// Ops whose result nothing reads.
    DeadEnd,

    Rope,
    Positions,
    /// Adds another `Embed` or `Input`.
    Fresh,
    Experts,
    ExpertsBlock,
    Attention(HeadDims),
    AttentionBlock(HeadDims),
    /// To a decoder's source, or to other rows of an encoder.
    CrossAttentionBlock(HeadDims),

    ScaleRows,
    SharedExpertBlock,
    CausalConv,
    GatedDelta(HeadDims),
    GatedDeltaBlock(HeadDims),

    HeadLinear,
    Concat,
    LatentAttention(HeadDims),
    SharedAttention,
    Mamba(HeadDims),
    Clamp,

    GroupNorm,
    Modulate,
    Join,
    Conv,
}

use Move::*;

pub const ON_ANY_ROWS: &[Move] =
    &[Linear, Norm, HeadNorm, LayerNorm, Activate, Scale, SoftCap, Add, Mul, SwiGlu, Rotate, MlpBlock, DeadEnd];
/// For a decoder's tokens, and for encoders.
pub const WITH_POSITIONS: &[Move] = &[Rope, Positions, Fresh, Experts, ExpertsBlock];
pub const FOR_ENCODERS: &[Move] = &[GroupNorm, Modulate, Join, Conv];

impl Move {
    /// A move that needs a missing feature leaves the stream as it is.
    pub fn apply(self, builder: &mut Builder, x: Value) -> Value {
        let width = builder.width(x);
        match self {
            Linear => {
                let width = builder.any_width();
                builder.linear(x, width)
            }
            Norm => builder.norm(x, width),
            HeadNorm => {
                let head_dim = any_divisor(builder, width, |_| true).unwrap_or(width);
                builder.norm(x, head_dim)
            }
            LayerNorm => builder.layer_norm(x),
            Activate => builder.activate(x),
            Scale => builder.scale(x),
            SoftCap => builder.soft_cap(x),
            Add => {
                let other = builder.operand(x, width);
                builder.add(x, other)
            }
            Mul => {
                // Products of products have tails so long that a few channels hide all others.
                let other = builder.operand(x, width);
                let product = builder.mul(x, other);
                if builder.size(product) > 2.0 { builder.soft_cap(product) } else { product }
            }
            SwiGlu => {
                let up = builder.operand(x, width);
                builder.push(Op::SwiGlu { gate: x, up })
            }
            Rotate => {
                let Some(head_dim) = any_divisor(builder, width, |head_dim| head_dim % 2 == 0) else { return x };
                let from = builder.any_like(x);
                let cos_sin = builder.linear_of_size(from, head_dim, 0.7);
                builder.push(Op::Rotate { x, cos_sin })
            }
            MlpBlock => Block::residual(builder, x, Block::mlp),
            DeadEnd => {
                builder.random.choose(&[Linear, Norm, Activate, Add]).apply(builder, x);
                x
            }

            Rope => {
                let may_be_odd = builder.has(Feature::PartialRope);
                let Some(head_dim) = any_divisor(builder, width, |it| it % 2 == 0 || may_be_odd) else { return x };
                let rope = builder.any_rope(head_dim);
                builder.push(Op::Rope { x, rope })
            }
            Positions => {
                let count = match builder.rows(x) {
                    Rows::Grids(grids) => grids.iter().map(|grid| grid.rows()).sum(),
                    _ => CONTEXT,
                };
                let table = builder.weight([count, width], 0.1, 0.6 * builder.size(x));
                builder.push(Op::Positions { x, table })
            }
            Fresh => {
                let own_width = builder.any_width();
                let fresh = builder.fresh(builder.rows(x), own_width);
                let fresh = builder.fitted(fresh, width);
                builder.add(x, fresh)
            }
            Experts | ExpertsBlock if !builder.has(Feature::Experts) => x,
            Experts => experts(builder, x),
            ExpertsBlock => Block::residual(builder, x, Block::experts),
            Attention(dims) => loose_attention(builder, x, dims),
            AttentionBlock(dims) => Block::residual(builder, x, |block, x| block.attention(x, x, dims)),
            CrossAttentionBlock(dims) => {
                let from = match builder.rows(x) {
                    Rows::Grids(grids) => other_rows(builder, grids.len(), width),
                    _ => match builder.earlier(|rows| *rows == Rows::Source).last() {
                        Some(&source) => source,
                        None => return x,
                    },
                };
                Block::residual(builder, x, |block, x| block.attention(x, from, dims))
            }

            ScaleRows => {
                let from = builder.any_like(x);
                let by = builder.sigmoid_gate(from, 1);
                builder.push(Op::ScaleRows { x, by })
            }
            SharedExpertBlock if !builder.has(Feature::Experts) => x,
            SharedExpertBlock => Block::residual(builder, x, Block::shared_expert),
            CausalConv | GatedDelta(_) | GatedDeltaBlock(_) if !builder.has(Feature::State) => x,
            CausalConv => builder.causal_conv(x),
            GatedDelta(dims) => loose_gated_delta(builder, x, dims),
            GatedDeltaBlock(dims) => Block::residual(builder, x, |block, x| block.gated_delta(x, dims)),

            HeadLinear if builder.has(Feature::HeadLinear) => head_linear(builder, x),
            Concat if builder.has(Feature::Concat) => concat(builder, x),
            LatentAttention(dims) if builder.has(Feature::LatentAttention) => latent_attention(builder, x, dims),
            SharedAttention if builder.has(Feature::SharedKv) => shared_attention(builder, x),
            Mamba(dims) if builder.has(Feature::Mamba) => mamba(builder, x, dims),
            Clamp if builder.has(Feature::Clamp) => {
                let bounds =
                    Weight::from_values(&builder.next_name(), [1, 2], [-1.0, 1.5].map(|it| it * builder.size(x)));
                builder.push(Op::Clamp { x, bounds })
            }
            HeadLinear | Concat | Clamp | Mamba(_) | SharedAttention | LatentAttention(_) => x,

            GroupNorm => {
                let channels = any_divisor(builder, width, |_| true).unwrap_or(width);
                let affine = builder.affine(x);
                builder.push(Op::GroupNorm { x, groups: width / channels, affine })
            }
            Modulate => {
                let one_row = Rows::Grids(vec![Grid::line(1); builder.probes.len()]);
                let own_width = builder.any_width();
                let by = builder.fresh(one_row, own_width);
                let by = builder.fitted(by, width);
                builder.push(Op::Modulate { x, by })
            }
            Join => {
                let other = other_rows(builder, builder.probes.len(), width);
                let (a, b) = if builder.random.one_in(2) { (x, other) } else { (other, x) };
                builder.push(Op::Join { a, b })
            }
            Conv => conv(builder, x),
        }
    }
}

/// Of eight or more.
fn any_divisor(builder: &mut Builder, width: usize, is_allowed: impl Fn(usize) -> bool) -> Option<usize> {
    let divisors: Vec<usize> = (8..=width).filter(|&it| width.is_multiple_of(it) && is_allowed(it)).collect();
    (!divisors.is_empty()).then(|| builder.random.choose(&divisors))
}

/// A new `Input` with a few rows in each item.
fn other_rows(builder: &mut Builder, items: usize, width: usize) -> Value {
    let grids = (0..items).map(|_| Grid::line(builder.random.within(1..20))).collect();
    builder.fresh(Rows::Grids(grids), width)
}

fn conv(builder: &mut Builder, x: Value) -> Value {
    let Rows::Grids(grids) = builder.rows(x) else { unreachable!("only encoders have convolutions") };
    let square = Window { size: [3, 3], stride: [1, 1], padding: [1, 1], zoom: 1 };
    let line = Window { size: [1, 3], padding: [0, 1], ..square };
    let mut windows = vec![square, line];
    if grids[0].rows() > 60 {
        windows.extend([Window { stride: [2, 2], ..square }, Window { stride: [1, 2], ..line }]);
    } else {
        windows.push(Window { zoom: 2, ..square });
    }
    let window = builder.random.choose(&windows);
    let width = builder.any_width();
    let weight = builder.matrix(width, builder.width(x) * window.taps(), 1.2 / builder.size(x));
    let bias = builder.random.one_in(2).then(|| builder.weight([1, width], 0.1, 0.3));
    builder.push(Op::Conv { x, weight, bias, window })
}
