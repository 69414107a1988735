//! Lowers the two ends of a step: placing and drafting its tokens, and drawing the next ones.

use anyhow::{Result, ensure};
use tokmill_program::Op;
use tokmill_runtime::drafts::{Drafter, Lookup};
use tokmill_runtime::{MAX_BIASES, Options};

use super::builder::{Builder, Held};
use super::schedule::Head;
use crate::kernels::abi::{Draw, Entry, Picked, Place, RowSpan, Settings};
use crate::kernels::{ACCEPT, ADJUST, PICK, PLACE, POOL_TOKENS, args};
use crate::plan::{Buffer, Grid, Launch, Rows, Source, history_stride, mask_words, padded, table_stride};

/// The tokens of a workgroup that adjusts logits.
const CHUNK: usize = 1024;
/// The most picks whose logits are held at once. A step with more reads the head again for each such round.
const ROUND: usize = 64;

impl Builder<'_> {
    pub fn place(&mut self, options: &Options) {
        let batching = options.batching;
        let plan = &mut self.plan;
        let source = self.program.first(|op| matches!(op, Op::Source { .. }));
        plan.source = source.map(|value| Source { value, len: self.program.source_len() });
        plan.text_start = self.program.text_start();
        let groups = plan.cache_groups;
        plan.reserve::<u32>(Buffer::History, batching.rows * history_stride(options));
        plan.reserve::<u32>(Buffer::Tables, batching.rows * groups * table_stride(options));
        plan.reserve::<Settings>(Buffer::Settings, batching.rows);
        plan.reserve::<Entry>(Buffer::Biases, batching.rows * 2 * MAX_BIASES);
        plan.reserve::<RowSpan>(Buffer::Spans, batching.rows);
        plan.reserve::<Place>(Buffer::Places, groups * batching.step_tokens);
        plan.reserve::<u32>(Buffer::Masks, batching.picks * mask_words(options));
        plan.reserve::<Draw>(Buffer::Draws, batching.picks);
        plan.reserve::<u32>(Buffer::Guesses, batching.picks);
        plan.reserve::<Picked>(Buffer::Picked, batching.picks);
        // No match is at least one token long and at most none.
        let (shortest, longest) = match options.drafter {
            Some(Drafter::Lookup(Lookup { shortest, longest, .. })) => (shortest, longest),
            _ => (1, 0),
        };
        self.launches.push(Launch {
            name: "place",
            kernel: PLACE,
            constants: Vec::new(),
            args: args![
                history_stride: history_stride(options), table_stride: table_stride(options), shortest, longest, groups,
                places_stride: batching.step_tokens,
            ],
            buffers: vec![
                Buffer::Spans,
                Buffer::Tables,
                Buffer::History,
                Buffer::Places,
                Buffer::Draws,
                Buffer::Guesses,
            ],
            grid: Grid::Spans,
        });
    }

    /// The head, and all that follows it.
    pub fn sample(&mut self, head: &Head, options: &Options) -> Result<()> {
        let program = self.program;
        let output = program.output();
        let width = program.width(output);
        let vocab = options.vocab;
        ensure!((1..=width).contains(&vocab), "the tokenizer has {vocab} tokens, and the head {width}");
        let factor = match head.scale.map(|scale| &program[scale]) {
            Some(&Op::Scale { factor, .. }) => factor,
            _ => 1.0,
        };
        let matmul = head.matmul.map(|linear| self.dense_matmul(&[linear], factor)).transpose()?;

        let picks = options.batching.picks;
        let round = (self.limits.binding_bytes / size_of::<[f32; 2]>() / padded(width)).clamp(1, ROUND.min(picks));
        for first in (0..picks).step_by(round) {
            let rows = Rows::Round { first, most: round };
            let logits = if let (Some(linear), Some(matmul)) = (head.matmul, &matmul) {
                let out = self.matmul("head", matmul, self.held[&program[linear].inputs()[0]], rows);
                self.held.insert(head.scale.unwrap_or(linear), out);
                for run in &head.runs {
                    self.run(run, rows);
                }
                self.held[&output]
            } else {
                self.copy(self.held[&output], rows, width)
            };
            self.draw(logits, options);
        }
        self.launches.push(Launch {
            name: "accept",
            kernel: ACCEPT,
            constants: Vec::new(),
            args: args![history_stride: history_stride(options)],
            buffers: vec![Buffer::Spans, Buffer::Draws, Buffer::Guesses, Buffer::Picked, Buffer::History],
            grid: Grid::Spans,
        });
        Ok(())
    }

    /// Draws or scores the tokens of one round.
    fn draw(&mut self, logits: Held, options: &Options) {
        let Held { buffer, stride, rows, .. } = logits;
        let vocab = options.vocab;
        let first_pick = rows.first();
        // The scores follow the logits in their buffer, because adjust.wgsl has no binding to spare.
        let scores = self.capacity(rows) * stride;
        let Buffer::Scratch(id) = buffer else { unreachable!("every value is in scratch") };
        self.scratch_bytes[id] = 2 * scores * size_of::<f32>();

        self.launches.push(Launch {
            name: "adjust",
            kernel: ADJUST,
            constants: vec![("CHUNK", CHUNK)],
            args: args![
                first_pick, vocab, stride, scores, history_stride: history_stride(options), mask_words: mask_words(options),
            ],
            buffers: vec![Buffer::Spans, Buffer::Draws, Buffer::Settings, Buffer::Biases, Buffer::History, Buffer::Masks, buffer],
            grid: Grid::Rows(rows, vocab.div_ceil(CHUNK)),
        });
        if options.embeddings {
            self.plan.reserve::<u32>(Buffer::PooledFrom, options.batching.rows);
            self.launches.push(Launch {
                name: "pool tokens",
                kernel: POOL_TOKENS,
                constants: Vec::new(),
                args: args![first_pick, vocab, stride, scores],
                buffers: vec![Buffer::Draws, Buffer::PooledFrom, buffer],
                grid: Grid::Rows(rows, 1),
            });
        }
        self.launches.push(Launch {
            name: "pick",
            kernel: PICK,
            constants: vec![("AHEAD", if vocab > 4 * CHUNK { 4 } else { 1 })],
            args: args![first_pick, vocab, stride, scores],
            buffers: vec![Buffer::Draws, Buffer::Settings, buffer, Buffer::Picked],
            grid: Grid::Rows(rows, 1),
        });
    }
}
