//! Lowers the two ends of a step: placing and drafting its tokens, and drawing the next ones.

use anyhow::{Result, ensure};
use tokmill_runtime::MAX_BIASES;
use tokmill_runtime::drafts::{Drafter, Lookup};

use crate::abi::{Draw, Entry, Picked, Place, RowSpan, Settings};
use crate::kernels::{ACCEPT, ADJUST, PICK, PLACE, args};
use crate::launch::{Grid, Launch, Rows};
use crate::lower::{Held, Lowering};
use crate::plan::Buffer;
use crate::products::{Product, Stack};
use crate::rows::{history_stride, mask_words, table_stride};

/// The tokens of a workgroup that adjusts logits.
const CHUNK: usize = 1024;
/// The most picks whose logits are held at once. A step with more reads the head again for each such round.
const ROUND: usize = 64;

impl Lowering<'_> {
    pub fn place(&mut self) {
        let (options, batching, plan) = (self.options, self.options.batching, &mut self.plan);
        let (history_stride, table_stride) = (history_stride(options), table_stride(options));
        plan.reserve::<u32>(Buffer::History, batching.rows * history_stride);
        plan.reserve::<u32>(Buffer::Tables, batching.rows * table_stride);
        plan.reserve::<Settings>(Buffer::Settings, batching.rows);
        plan.reserve::<Entry>(Buffer::Biases, batching.rows * 2 * MAX_BIASES);
        plan.reserve::<RowSpan>(Buffer::Spans, batching.rows);
        plan.reserve::<Place>(Buffer::Places, batching.step_tokens);
        plan.reserve::<u32>(Buffer::Masks, batching.picks * mask_words(options));
        plan.reserve::<Draw>(Buffer::Draws, batching.picks);
        plan.reserve::<u32>(Buffer::Guesses, batching.picks);
        plan.reserve::<Picked>(Buffer::Picked, batching.picks);
        // A kernel is given these two even in a model without experts.
        plan.reserve::<Entry>(Buffer::Routes, 1);
        plan.reserve::<u32>(Buffer::Order, 1);
        let (shortest, longest) = match options.drafter {
            Some(Drafter::Lookup(Lookup { shortest, longest, .. })) => (shortest, longest),
            _ => (1, 0),
        };
        plan.forward.push(Launch {
            name: "place",
            kernel: PLACE,
            constants: Vec::new(),
            args: args![history_stride, table_stride, shortest, longest],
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
    pub fn sample(&mut self, x: Held, stack: &Stack, bias: Buffer, factor: f32) -> Result<()> {
        let (options, vocab, stride) = (self.options, self.options.vocab, stack.width());
        ensure!((1..=stride).contains(&vocab), "the tokenizer has {vocab} tokens, and the head {stride}");
        let round = (self.binding_bytes / size_of::<[f32; 2]>() / stride).clamp(1, ROUND.min(options.batching.picks));
        let (scores, history_stride) = (round * stride, history_stride(options));
        self.plan.reserve::<f32>(Buffer::Logits, 2 * scores);
        for first_pick in (0..options.batching.picks).step_by(round) {
            let (rows, out) = (first_pick..first_pick + round, Held { buffer: Buffer::Logits, stride, ..x });
            self.plan.sample.extend(Product { name: "head", x, rows, stack, bias, factor, out }.launches());
            let picks = Rows::Round { first: first_pick, most: round };
            self.plan.sample.push(Launch {
                name: "adjust",
                kernel: ADJUST,
                constants: vec![("CHUNK", CHUNK)],
                args: args![first_pick, vocab, stride, scores, history_stride, mask_words: mask_words(options)],
                buffers: vec![
                    Buffer::Spans,
                    Buffer::Draws,
                    Buffer::Settings,
                    Buffer::Biases,
                    Buffer::History,
                    Buffer::Masks,
                    Buffer::Logits,
                ],
                grid: Grid::Rows(picks, vocab.div_ceil(CHUNK)),
            });
            self.plan.sample.push(Launch {
                name: "pick",
                kernel: PICK,
                constants: vec![("AHEAD", if vocab > 4 * CHUNK { 4 } else { 1 })],
                args: args![first_pick, vocab, stride, scores],
                buffers: vec![Buffer::Draws, Buffer::Settings, Buffer::Logits, Buffer::Picked],
                grid: Grid::Rows(picks, 1),
            });
        }
        self.plan.sample.push(Launch {
            name: "accept",
            kernel: ACCEPT,
            constants: Vec::new(),
            args: args![history_stride],
            buffers: vec![Buffer::Spans, Buffer::Draws, Buffer::Guesses, Buffer::Picked, Buffer::History],
            grid: Grid::Spans,
        });
        Ok(())
    }
}
