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
    // What the host writes for a step.
    Spans,
    /// Those of one of the plan's tilings.
    Tiles(usize),
    Masks,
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
