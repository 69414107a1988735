//! The buffers of a plan, and the lengths of the rows in them.

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Options;

/// Rows of activations and of weights are padded with zeros to a multiple of this, so kernels have no ragged edges.
pub const ALIGN: usize = 64;

pub fn padded(width: usize) -> usize {
    width.next_multiple_of(ALIGN)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Buffer {
    // What rows own.
    History,
    /// `[row][cache group][place]`.
    Tables,
    Settings,
    Biases,
    /// Each row's first pooled token.
    PooledFrom,
    // What the host writes for a step.
    Spans,
    /// Those of one of the plan's tilings.
    Tiles(usize),
    /// For a tiling that is not causal: the place of each query's last key.
    LastKeys(usize),
    Masks,
    /// For each token, whether a vector stands in for it.
    HasVector,
    /// Those vectors, for embeddings of this width.
    Vectors(usize),
    /// The step's rows of sources.
    Source,
    SourcePlaces,
    // What the host writes and reads for an encoder's pass.
    /// The rows of its input with this number.
    Input(usize),
    /// One of the plan's indices.
    Index(usize),
    /// Its rows have no padding.
    Output,
    // What the first and the last kernels of a step work out.
    /// `[cache group][token]`. The groups differ in the page alone.
    Places,
    Draws,
    Guesses,
    Picked,
    /// Activations, and whatever else one launch leaves for a later one.
    Scratch(usize),
    /// An index into the plan's constants.
    Constant(usize),
    /// Some KV heads of one part of every page.
    Pool {
        part: usize,
        first_head: usize,
    },
    /// For a binding that a launch's arguments make it ignore.
    Unused,
}

/// A row's length, and then its tokens.
pub fn history_stride(options: &Options) -> usize {
    1 + options.context
}

/// The places of one page table.
pub fn table_stride(options: &Options) -> usize {
    options.context.div_ceil(PAGE_TOKENS)
}

pub fn mask_words(options: &Options) -> usize {
    options.vocab.div_ceil(32)
}
