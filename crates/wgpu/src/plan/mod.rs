//! What a program needs of the device, as plain data: buffers, their contents, and the launches of a step.

mod buffer;
mod launch;
mod tiling;
mod weights;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tokmill_program::Rope;

pub use self::buffer::{ALIGN, Buffer, history_stride, mask_words, padded, table_stride};
pub use self::launch::{Grid, Groups, Launch, Rows};
pub use self::tiling::{BLOCK_KEYS, MOST_QUERIES, Tiling};
pub use self::weights::{LANES, Layout, Piece, starts};

pub enum Content {
    Floats(Vec<f32>),
    Weights(Piece),
    /// The cosines and sines of this many positions.
    CosSin(Arc<Rope>, usize),
}

#[derive(Default)]
pub struct Plan {
    pub pages: usize,
    /// The bytes of a page over all its parts, and the most pages that the pool's buffers could hold.
    pub page_bytes: usize,
    pub most_pages: usize,
    pub cache_groups: usize,
    pub tilings: Vec<Tiling>,
    pub bytes: BTreeMap<Buffer, usize>,
    pub constants: Vec<Content>,
    /// The first one drafts.
    pub forward: Vec<Launch>,
    pub sample: Vec<Launch>,
}

impl Plan {
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.forward.iter().chain(&self.sample)
    }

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
            Content::CosSin(rope, positions) => self.reserve::<[f32; 2]>(buffer, positions * rope.frequencies.len()),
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
