//! What a program needs of the device: buffers, and the launches of a step.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokmill_program::Rope;

use crate::abi::Size;
use crate::attention::Tiling;
use crate::kernels::{Constants, Kernel};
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

#[derive(Clone, Copy)]
pub enum Arg {
    Count(usize),
    Float(f32),
}

impl From<usize> for Arg {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<bool> for Arg {
    fn from(flag: bool) -> Self {
        Self::Count(flag.into())
    }
}

impl From<f32> for Arg {
    fn from(float: f32) -> Self {
        Self::Float(float)
    }
}

/// The fields of a kernel's `args`, written as in a struct expression.
macro_rules! args {
    (@ $name:ident) => { $name };
    (@ $name:ident $value:expr) => { $value };
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        vec![$((stringify!($name), $crate::plan::Arg::from($crate::plan::args!(@ $name $($value)?)))),*]
    };
}
pub(crate) use args;

/// The workgroups in a step of some size. With none, the step does without the launch.
pub type Grid = Box<dyn Fn(&Size) -> [usize; 3] + Send + Sync>;

pub struct Launch {
    /// What a profile calls it.
    pub name: &'static str,
    pub kernel: Kernel,
    /// Each set of these is compiled anew, so what differs between layers is in `args`.
    pub constants: Constants,
    pub args: Vec<(&'static str, Arg)>,
    /// In the order of its bindings.
    pub buffers: Vec<Buffer>,
    pub grid: Grid,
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
