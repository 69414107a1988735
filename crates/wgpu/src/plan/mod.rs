//! What a program needs of the device, as plain data: buffers, their contents, and the launches of a pass.

mod buffer;
mod capacity;
mod index;
mod launch;
mod piece;
mod tiling;
mod weights;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tokmill_program::{Rope, Value};

pub use self::buffer::{ALIGN, Buffer, history_stride, mask_words, padded, table_stride};
pub use self::capacity::Capacity;
pub use self::index::Index;
pub use self::launch::{Grid, Groups, Launch, Rows};
pub use self::piece::{Piece, starts};
pub use self::tiling::{BLOCK_KEYS, MOST_QUERIES, Pairing, Queries, Tiling};
pub use self::weights::{LANES, Layout};

pub enum Content {
    Floats(Vec<f32>),
    Weights(Piece),
    /// The cosines and sines of this many positions.
    CosSin(Arc<Rope>, usize),
    /// Any of those as it was read back from the device.
    Parked(Vec<u32>),
}

/// What a decoder attends across to.
#[derive(Clone, Copy)]
pub struct Source {
    pub value: Value,
    pub len: usize,
}

#[derive(Default)]
pub struct Plan {
    pub pages: usize,
    /// The bytes of a page over all its parts, and the most pages that the pool's buffers could hold.
    pub page_bytes: usize,
    pub most_pages: usize,
    pub cache_groups: usize,
    pub source: Option<Source>,
    pub text_start: usize,
    pub tilings: Vec<Tiling>,
    pub indices: Vec<Index>,
    /// The buffers that the host fills with rows of activations, and their widths.
    pub inputs: BTreeMap<Buffer, usize>,
    /// The most workgroups along x in one dispatch.
    pub most_workgroups: usize,
    pub bytes: BTreeMap<Buffer, usize>,
    pub constants: Vec<Content>,
    /// A decoder's first one drafts.
    pub forward: Vec<Launch>,
    /// An encoder has none.
    pub sample: Vec<Launch>,
}

impl Plan {
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.forward.iter().chain(&self.sample)
    }

    /// Of all its buffers.
    pub fn total_bytes(&self) -> u64 {
        self.bytes.values().sum::<usize>() as u64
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
            Content::Parked(words) => self.reserve::<u32>(buffer, words.len()),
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
