//! What a program needs of the device: buffers, and the launches of a step.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tokmill_program::Rope;

use crate::attention::Tiling;
use crate::launch::Launch;
use crate::tiles::Piece;

/// Rows of activations and of weights are padded with zeros to a multiple of this, so kernels have no ragged edges.
pub const ALIGN: usize = 64;

pub fn padded(width: usize) -> usize {
    width.next_multiple_of(ALIGN)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Buffer {
    // What rows own.
    History,
    Tables,
    Settings,
    Biases,
    // What the host writes for a step.
    Spans,
    Tiles,
    Masks,
    // What a step works out.
    Places,
    Draws,
    Guesses,
    Routes,
    Order,
    Picked,
    // Activations, which every layer reuses.
    Stream,
    Normed,
    /// The products of `Normed`.
    Wide,
    Queries,
    Blocks,
    /// The result of attention, or of an activation.
    Inner,
    /// The product of `Inner`, which joins the stream.
    Branch,
    Logits,
    /// An index into [`Plan::constants`].
    Constant(usize),
    /// Some heads of one layer's KV.
    Pool(usize),
}

pub enum Content {
    Floats(Vec<f32>),
    Weights(Piece),
    /// The cosines and sines of this many positions.
    Turns(Arc<Rope>, usize),
}

#[derive(Default)]
pub struct Plan {
    pub pages: usize,
    /// The bytes of a page over all layers, and the most pages that the pool's buffers could hold.
    pub page_bytes: usize,
    pub most_pages: usize,
    pub tiling: Tiling,
    pub bytes: BTreeMap<Buffer, usize>,
    pub constants: Vec<Content>,
    /// The first one drafts.
    pub forward: Vec<Launch>,
    pub sample: Vec<Launch>,
}

impl Plan {
    /// Makes a buffer hold at least this many values.
    pub fn reserve<T>(&mut self, buffer: Buffer, count: usize) {
        let bytes = self.bytes.entry(buffer).or_default();
        *bytes = (count.max(1) * size_of::<T>()).max(*bytes);
    }

    pub fn constant(&mut self, content: Content) -> Buffer {
        let buffer = Buffer::Constant(self.constants.len());
        match &content {
            Content::Floats(values) => self.reserve::<f32>(buffer, values.len()),
            Content::Weights(piece) => self.reserve::<u8>(buffer, piece.bytes()),
            Content::Turns(rope, positions) => self.reserve::<[f32; 2]>(buffer, positions * rope.frequencies.len()),
        }
        self.constants.push(content);
        buffer
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (half, launches) in [("forward", &self.forward), ("sample", &self.sample)] {
            writeln!(f, "# {half}")?;
            for launch in launches {
                write!(f, "{launch}")?;
            }
        }
        writeln!(f, "# bytes")?;
        for (buffer, bytes) in &self.bytes {
            writeln!(f, "{buffer:?}: {bytes}")?;
        }
        Ok(())
    }
}
