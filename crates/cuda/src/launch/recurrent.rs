//! Recurrent states' memory on the device, and the launches that use it.

use std::mem::offset_of;

use tokmill_runtime::{MAX_SNAPSHOTS, StatePages};

use super::pass::{Batch, Pass};
use super::scratch::Scratch;
use crate::abi::*;
use crate::lower::steps::{CausalConv, GatedDelta, StateOffsets};
use crate::lower::{Arena, PLANE_CHANNELS, Plan, column_blocks, padded_key};

/// The pages that one launch clears.
pub const CLEARED_PAGES: usize = 4096;
/// What a page gains if its keys and values are too few to hold a chunk.
const LEAST_PAGE_BYTES: usize = 16 * STATE_CHUNK as usize;

pub struct States {
    pub pages: StatePages,
    /// Where each of a page's chunks lies, and the copy of that list on the device.
    pub chunks: Vec<StateChunk>,
    pub device_chunks: Ptr<StateChunk>,
    /// All but its stamp.
    pub resume: ResumeArgs,
    /// The list for [`Self::clear`].
    pub cleared: Ptr<u32>,
}

impl States {
    /// States use the memory of `arrays`, which are those of keys and values, each with the bytes that a page has
    /// there. `array` adds one to the pool.
    pub fn lay_out(
        (plan, scratch): (&Plan, &Scratch),
        mut arrays: Vec<(Ptr<u8>, usize)>,
        array: impl FnOnce(usize) -> Ptr<u8>,
        arena: &mut Arena,
    ) -> Option<Self> {
        const CHUNK: usize = STATE_CHUNK as usize;
        if plan.state.snapshot == 0 {
            return None;
        }
        if arrays.iter().all(|(_, bytes)| *bytes < CHUNK) {
            arrays.push((array(LEAST_PAGE_BYTES), LEAST_PAGE_BYTES));
        }
        let chunks_of = |(first, bytes): (Ptr<u8>, usize)| {
            (0..bytes / CHUNK)
                .map(move |chunk| StateChunk { first: first.at(chunk * CHUNK), page_stride: bytes as u64 })
        };
        let chunks: Vec<StateChunk> = arrays.into_iter().flat_map(chunks_of).collect();
        let [snapshot, inputs] =
            [plan.state.snapshot, plan.state.inputs].map(|bytes| bytes.div_ceil(chunks.len() * CHUNK));
        let pages = StatePages { snapshot, working: snapshot + inputs };
        let rows = scratch.step.rows.count as usize;
        let row_stride = pages.working + (1 + MAX_SNAPSHOTS) * snapshot;
        let resume = ResumeArgs {
            stamp: Ptr::default(),
            step: scratch.step,
            rows: arena.take(rows),
            tables: arena.take(rows * row_stride),
            row_stride: row_stride as u32,
            working_pages: pages.working as u32,
            snapshot_pages: snapshot as u32,
            spans: arena.take(rows),
            span_of: arena.take(scratch.tokens),
        };
        let device_chunks = arena.take(chunks.len());
        Some(Self { pages, chunks, device_chunks, resume, cleared: arena.take(CLEARED_PAGES) })
    }

    /// A kernel that includes `state.cuh`.
    fn variant(&self, file: &'static str, mut constants: Vec<(&'static str, u32)>) -> Variant {
        constants.push(("PAGE_CHUNKS", self.chunks.len() as u32));
        Variant::with(file, constants)
    }

    /// Clears this many pages of the list.
    pub fn clear(&self, count: usize) -> Launch {
        let args = ClearArgs { chunks: self.device_chunks, pages: self.cleared };
        let launch = Launch::new(self.variant("state.cu", Vec::new()), "clear_pages", 0, STATE_CHUNK / 16, args);
        Launch { grid: [count as u32, self.chunks.len() as u32], ..launch }
    }

    pub fn resume(&self, tokens: usize, stamp: Ptr<u64>) -> Launch {
        Launch::new(
            self.variant("state.cu", Vec::new()),
            "resume",
            tokens.div_ceil(256),
            256,
            ResumeArgs { stamp, ..self.resume },
        )
    }

    /// The kept inputs start on the page after the snapshot's last.
    fn inputs_offset(&self, offsets: StateOffsets) -> u32 {
        (self.pages.snapshot * self.chunks.len() * STATE_CHUNK as usize + offsets.inputs) as u32
    }
}

impl<B: Batch> Pass<'_, B> {
    pub fn causal_conv(&mut self, step: &CausalConv, states: &States) {
        let tokens = self.rows(step.out);
        let width = self.plan[step.out].width.next_multiple_of(PLANE_CHANNELS);
        // With many tokens, a thread reads its weights once for several. With few, they are spans, and each has its wait.
        let tokens_each = if tokens > 256 { CONV_TOKENS } else { 1 };
        let args = CausalConvArgs {
            stamp: self.stamp(),
            live: self.batch.live(self.plan[step.out].rows.origin),
            spans: states.resume.spans,
            span_of: states.resume.span_of,
            chunks: states.device_chunks,
            offset: step.state.snapshot as u32,
            ring_offset: states.inputs_offset(step.state),
            ring_len: step.state.entries as u32,
            width: width as u32,
            tokens_each,
            weight: step.weight,
            bias: step.bias,
            x: self.planes(step.x),
            out: self.planes(step.out),
        };
        let constants = vec![
            ("TAPS", step.taps as u32),
            ("BIAS", (!step.bias.is_null()).into()),
            ("ACTIVATION", step.activation.function),
        ];
        let variant = states.variant("causal_conv.cu", constants);
        let launch = Launch::new(variant, "causal_conv", 0, 128, args);
        self.push(Launch { grid: [(width / 8).div_ceil(128) as u32, (tokens as u32).div_ceil(tokens_each)], ..launch });
    }

    pub fn gated_delta(&mut self, step: &GatedDelta, states: &States) {
        let shape = &step.shape;
        // Fewer leave room for the next kernel to start beside this one.
        let tiles = if self.rows(step.out) > 64 { 4 } else { 1 };
        let [qkv, decay, strength] = step.inputs.map(|input| self.planes(input));
        let args = GatedDeltaArgs {
            stamp: self.stamp(),
            span_count: states.resume.step.counts.word(offset_of!(Counts, spans)),
            spans: states.resume.spans,
            chunks: states.device_chunks,
            offset: step.state.snapshot as u32,
            queue_offset: states.inputs_offset(step.state),
            entry_bytes: step.state.entry_bytes as u32,
            tiles,
            rate: step.rate,
            decay_bias: step.decay_bias,
            skip: step.skip,
            qkv,
            decay,
            strength,
            out: self.planes(step.out),
        };
        let units = self.rows(step.out) * shape.value_heads * column_blocks(shape);
        // More blocks than fit at once, so that those of short spans flow around those of a long one.
        let blocks = units.min(32 * self.plan.target.multiprocessors as usize);
        let sizes = [
            ("KEY_HEADS", shape.key_heads),
            ("VALUE_HEADS", shape.value_heads),
            ("HEADS_ALTERNATE", shape.heads_alternate.into()),
            ("KEY_CHANNELS", shape.key_dim),
            ("VALUE_CHANNELS", shape.value_dim),
            ("KEY_DIM", padded_key(shape)),
            ("QUEUE_LEN", step.state.entries),
            ("MAMBA", (!step.skip.is_null()).into()),
        ];
        let variant = states.variant("gated_delta.cu", sizes.map(|(name, size)| (name, size as u32)).into());
        let launch = Launch::new(variant, "gated_delta", blocks, 128, args);
        let queries_and_keys = 2 * PAGE_TOKENS * 2 * padded_key(shape) as u32;
        self.push(Launch { shared_bytes: tiles * (DELTA_TILE_BYTES + queries_and_keys), ..launch });
    }
}
