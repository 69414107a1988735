//! Cuts a stack of matrices into pieces, each of which is one buffer and has one [`Layout`].
//!
//! | Part of a piece | For each | Holds |
//! |---|---|---|
//! | Tiles | Expert that it has | Some of the stack's channels |
//! | Slots, unless it has all experts | Expert of the layer | Which of the piece's experts that is, or `NONE` |
//! | Orders, if its layout is reordered | Expert that it has | The column of each value of a row |

use std::ops::Range;

use anyhow::{Result, ensure};
use tokmill_program::Weight;
use tokmill_program::quant::RUN;

use super::buffer::{ALIGN, padded};
use super::weights::{LANES, Layout, QUAD};
use crate::kernels::abi::NONE;
use crate::kernels::{Args, Constants, args};

const WORD: usize = size_of::<u32>();

#[derive(Clone)]
pub struct Piece {
    pub layout: Layout,
    pub channels: Range<usize>,
    /// The whole stack of each expert that it has. A dense layer has one expert.
    experts: Vec<Vec<Weight>>,
    /// Whole quads of them.
    slots: Vec<u32>,
}

/// Where each matrix of a stack starts among the channels, and then where the stack ends.
pub fn starts(stack: &[Weight]) -> Vec<usize> {
    (0..=stack.len()).map(|count| stack[..count].iter().map(|weight| padded(weight.rows)).sum()).collect()
}

impl Piece {
    /// None mixes layouts, or one expert's orders, or has more than `most_bytes`.
    pub fn cut(experts: &[Vec<Weight>], most_bytes: usize) -> Result<Vec<Self>> {
        let stack = &experts[0];
        for (weight, first) in experts.iter().flat_map(|own| own.iter().zip(stack)) {
            let is_alike = (weight.rows, weight.cols) == (first.rows, first.cols);
            ensure!(is_alike, "the wgpu platform needs experts of one shape, but has {weight:?} and {first:?}");
        }
        let is_alike = |a: &Weight, b: &Weight| Layout::of(a) == Layout::of(b) && a.format.order() == b.format.order();
        let starts = starts(stack);
        let places = Vec::from_iter(0..stack.len());
        let mut pieces = Vec::new();
        for alike in places.chunk_by(|&a, &b| experts.iter().all(|own| is_alike(&own[a], &own[b]))) {
            let place = alike[0];
            for whole in Self::by_layout(experts, place, starts[place]..starts[place + alike.len()]) {
                let least_bytes = whole.experts.len() * whole.layout.tile_bytes() * ALIGN / LANES;
                let most = most_bytes.saturating_sub(whole.table_bytes()) / least_bytes * ALIGN;
                let weight = &stack[place];
                ensure!(most > 0, "{ALIGN} rows of {weight:?} do not fit in the {most_bytes} bytes of a binding");
                let piece = |first| Self { channels: first..whole.channels.end.min(first + most), ..whole.clone() };
                pieces.extend(whole.channels.clone().step_by(most).map(piece));
            }
        }
        Ok(pieces)
    }

    /// One for each layout that the experts have at this place of their stacks.
    fn by_layout(experts: &[Vec<Weight>], place: usize, channels: Range<usize>) -> Vec<Self> {
        let mut pieces: Vec<Self> = Vec::new();
        for (expert, stack) in experts.iter().enumerate() {
            let layout = Layout::of(&stack[place]);
            let at = pieces.iter().position(|piece| piece.layout == layout).unwrap_or_else(|| {
                let slots = vec![NONE; experts.len().next_multiple_of(QUAD / WORD)];
                pieces.push(Self { layout, channels: channels.clone(), experts: Vec::new(), slots });
                pieces.len() - 1
            });
            let piece = &mut pieces[at];
            piece.slots[expert] = piece.experts.len() as u32;
            piece.experts.push(stack.clone());
        }
        if let [only] = &mut pieces[..] {
            only.slots.clear();
        }
        pieces
    }

    /// Of each expert.
    pub fn tiles(&self) -> usize {
        self.channels.len() / LANES
    }

    /// Where its tiles end, and its slots and orders start.
    pub fn tables_at(&self) -> usize {
        self.experts.len() * self.tiles() * self.layout.tile_bytes()
    }

    fn table_bytes(&self) -> usize {
        let orders = if self.layout.is_reordered { self.experts.len() * self.layout.runs * RUN } else { 0 };
        (self.slots.len() + orders) * WORD
    }

    pub fn bytes(&self) -> usize {
        self.tables_at() + self.table_bytes()
    }

    /// For a kernel that includes weights.wgsl.
    pub fn constants(&self) -> Constants {
        [self.layout.constants(), vec![("SLOT_QUADS", self.slots.len() * WORD / QUAD)]].concat()
    }

    /// Likewise.
    pub fn args(&self) -> Args {
        args![
            runs: self.layout.runs, tile_quads: self.layout.tile_quads(), tiles: self.tiles(),
            first_channel: self.channels.start, tables_at: self.tables_at() / QUAD,
        ]
    }

    /// Fills a tile of zeros.
    pub fn pack(&self, index: usize, tile: &mut [u8]) {
        let channel = self.channels.start + index % self.tiles() * LANES;
        let (weight, first) = locate(&self.experts[index / self.tiles()], channel);
        self.layout.pack(weight, first..weight.rows.min(first + LANES), tile);
    }

    /// Its slots and its orders. The padding of a row's last run keeps its place.
    pub fn tables(&self) -> Vec<u32> {
        let mut tables = self.slots.clone();
        for order in self.experts.iter().filter_map(|stack| locate(stack, self.channels.start).0.format.order()) {
            tables.extend(order);
            tables.extend(order.len() as u32..(self.layout.runs * RUN) as u32);
        }
        tables
    }

    /// Lets go of the checkpoint's pages.
    pub fn evict(&self) {
        self.experts.iter().flatten().for_each(Weight::evict);
    }
}

/// The matrix that has one of a stack's channels, and its row there.
fn locate(stack: &[Weight], channel: usize) -> (&Weight, usize) {
    let (weight, start) = stack.iter().zip(starts(stack)).rfind(|(_, start)| *start <= channel).expect("one is at 0");
    (weight, channel - start)
}
