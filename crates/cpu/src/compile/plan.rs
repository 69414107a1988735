//! A lowered program: instructions, and the buffers that they read and write.

use std::ops::Range;
use std::sync::Arc;

use tokmill_program::shard::Cut;
use tokmill_program::{Attention, Reduction, Rope, Value};
use tokmill_runtime::buffers::{Need, place};

use crate::kernels::vector::CACHE_LINE;
use crate::layout::matrix::stride;
use crate::layout::packed::Packed;
use crate::ops::conv::Conv;
use crate::ops::experts::Experts;
use crate::ops::linear::Linear;
use crate::ops::recurrent::causal_conv::CausalConv;
use crate::ops::recurrent::gated_delta::GatedDelta;
use crate::ops::route::Route;
use crate::ops::rowwise::{Affine, Rowwise};

pub enum Kernel {
    /// The program's first one takes the vectors that stand in for tokens.
    Embed {
        table: Packed,
        is_first: bool,
        /// Those of the table's rows. In a shard, they are not all.
        tokens: Range<usize>,
    },
    /// A draft head's, from its target's table.
    TargetEmbed {
        tokens: Range<usize>,
    },
    /// With the part of the embedding.
    AddEmbedding(usize),
    Source,
    /// With its index among the program's inputs.
    Input(usize),
    Select,
    Positions(Packed),
    /// The cosines and sines of each row's position, for [`Rowwise::Rope`].
    CosSin(Arc<Rope>),
    Rowwise(Rowwise),
    /// One for each output.
    Linear(Vec<Linear>),
    /// Its outputs are its result, and then its scratch.
    HeadLinear(Vec<Packed>),
    Concat {
        channels: Vec<Range<usize>>,
        heads: usize,
    },
    Attention(AttentionLayer),
    /// `layer` counts the program's recurrent ops.
    Recurrent {
        layer: usize,
        op: Recurrent,
    },
    /// `layer` counts the program's routers.
    Route {
        layer: usize,
        route: Route,
    },
    /// Its outputs are its result, and then its scratch.
    Experts(Experts),
    GroupNorm {
        groups: usize,
        affine: Affine,
    },
    Modulate,
    Join,
    Conv(Conv),
    Gather {
        table: Packed,
        channel: usize,
    },
    Pool(Reduction),
    AllGather(Cut),
    AllReduce,
}

pub struct AttentionLayer {
    /// It counts the program's attention ops.
    pub layer: usize,
    pub shape: Attention,
    pub sinks: Option<Vec<f32>>,
    /// Otherwise an earlier layer has stored its keys and values.
    pub stores: bool,
    /// In a draft head: the target's layer that has.
    pub target_layer: Option<usize>,
}

pub enum Recurrent {
    CausalConv(CausalConv),
    GatedDelta(GatedDelta),
}

pub struct Instruction {
    /// In profiles.
    pub name: &'static str,
    pub kernel: Kernel,
    /// Indices into [`Plan::buffers`]. A program's value has its own index there.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub width: usize,
    /// The value that decides its rows: see [`Program::origin`](tokmill_program::Program::origin).
    pub origin: Value,
    /// Its rows for each of those.
    pub rows_each: usize,
}

impl Buffer {
    /// Its f32 values in a pass in which its origin has this many rows.
    pub fn len(&self, origin_rows: usize) -> usize {
        origin_rows * self.rows_each * stride(self.width)
    }
}

pub struct Plan {
    pub instructions: Vec<Instruction>,
    pub buffers: Vec<Buffer>,
    /// The buffer of the program's result.
    pub output: usize,
    /// Where each buffer starts in the arena, in f32 values. Buffers overlap only if no instruction needs both.
    pub offsets: Vec<usize>,
    /// The most values that each buffer may hold.
    pub capacities: Vec<usize>,
    pub arena_bytes: usize,
}

impl Plan {
    /// `most_rows` gives the most that an origin has in any pass.
    pub fn new(
        instructions: Vec<Instruction>,
        buffers: Vec<Buffer>,
        output: usize,
        kept: &[Value],
        most_rows: impl Fn(Value) -> usize,
    ) -> Self {
        let capacities: Vec<usize> = buffers.iter().map(|buffer| buffer.len(most_rows(buffer.origin))).collect();
        let mut first_use = vec![usize::MAX; buffers.len()];
        let mut last_use = vec![0; buffers.len()];
        for (index, instruction) in instructions.iter().enumerate() {
            for &buffer in instruction.inputs.iter().chain(&instruction.outputs) {
                first_use[buffer] = first_use[buffer].min(index);
                last_use[buffer] = index;
            }
        }
        for buffer in kept.iter().map(|value| value.0).chain([output]) {
            last_use[buffer] = instructions.len();
        }

        let need = |buffer: usize| Need {
            bytes: capacities[buffer] * size_of::<f32>(),
            life: first_use[buffer]..=last_use[buffer],
        };
        let placement = place(&(0..buffers.len()).map(need).collect::<Vec<_>>(), CACHE_LINE);
        let offsets = placement.offsets.iter().map(|bytes| bytes / size_of::<f32>()).collect();
        Self { instructions, buffers, output, offsets, capacities, arena_bytes: placement.bytes }
    }
}
