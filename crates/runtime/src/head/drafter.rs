//! The definition of a head's passes in a step, which a device follows.
//!
//! They all come before the target's forward pass, and read only the states that earlier steps have kept.

use std::ops::Range;

use anyhow::Result;
use tokmill_program::interpreter::{Matrix, best_first};
use tokmill_program::{BlockShape, Drafting, Head, HeadPart, TokenId, Vocabulary};

use super::pass::{HeadCompute, HeadPass, Keys};
use super::record::Record;
use super::states::HeadStates;
use crate::{Row, Rows, Span};

/// The logit of a token that a head lacks. The sampler takes only finite ones.
const ABSENT: f32 = -1e30;

/// It holds no weights.
pub(crate) struct HeadDrafter {
    pub states: HeadStates,
    block: Option<BlockShape>,
    has_bias: bool,
    reads_target_cache: bool,
    vocabulary: Vocabulary,
    vocab: usize,
    record: Record,
}

impl HeadDrafter {
    pub fn new(head: &Head, vocab: usize, pages: usize) -> Result<Self> {
        Ok(Self {
            states: HeadStates::new(head, pages),
            block: head.block(),
            has_bias: matches!(head.drafting, Drafting::Block { bias: Some(_), .. }),
            reads_target_cache: head.reads_target_cache(),
            vocabulary: head.vocabulary.clone(),
            vocab,
            record: Record::open()?,
        })
    }

    /// Keeps the state of each token of the target's latest forward pass.
    pub fn keep_states(&mut self, rows: &Rows, spans: &[Span], compute: &mut dyn HeadCompute) -> Result<()> {
        let inputs = &compute.taps();
        let outputs = compute.run(HeadPass { part: HeadPart::Projection, rows, spans, inputs, keys: Keys::Usual })?;
        for ((row, position), state) in Rows::places(spans).zip(&outputs[0]) {
            self.states.write(rows[row].slot(position), state);
        }
        Ok(())
    }

    /// Catches up on the rows of these spans, and puts their drafts after their newest tokens.
    pub fn draft(&self, rows: &mut Rows, spans: &[&Span], compute: &mut dyn HeadCompute) -> Result<()> {
        match self.block {
            None => self.draft_chains(rows, spans, compute),
            Some(block) => self.draft_blocks(block, rows, spans, compute),
        }
    }

    fn draft_chains(&self, rows: &mut Rows, spans: &[&Span], compute: &mut dyn HeadCompute) -> Result<()> {
        let first_pass = |span: &&Span| {
            let Range { start, end } = if self.reads_target_cache { span.start..span.start } else { span.lacking() };
            let picks = span.drafts().min(1);
            part_of(span.row, start.max(1)..end + picks, picks)
        };
        let mut pass: Vec<Span> = spans.iter().filter_map(first_pass).collect();
        let mut states: Matrix =
            Rows::places(&pass).map(|(row, at)| self.states.read(rows[row].slot(at - 1))).collect();
        let mut drafting: Vec<&Span> = spans.iter().copied().filter(|span| span.drafts() > 0).collect();
        while !pass.is_empty() {
            let outputs = self.run_chains(rows, &pass, std::mem::take(&mut states), compute)?;
            pass.clear();
            for (pick, span) in drafting.iter().enumerate() {
                self.draw(rows, span.row, &outputs[0][pick], outputs.get(2).map(|scores| &scores[pick][..]));
                let drafts = rows[span.row].drafts;
                if drafts < span.drafts() {
                    let position = if self.reads_target_cache { span.start } else { span.start + drafts };
                    pass.extend(part_of(span.row, position..position + 1, 1));
                    states.push(outputs[1][pick].clone());
                }
            }
            drafting.retain(|span| rows[span.row].drafts < span.drafts());
        }
        Ok(())
    }

    fn run_chains(
        &self,
        rows: &mut Rows,
        spans: &[Span],
        states: Matrix,
        compute: &mut dyn HeadCompute,
    ) -> Result<Vec<Matrix>> {
        let (part, inputs) = (HeadPart::Decoder, &[states]);
        if !self.reads_target_cache {
            return compute.run(HeadPass { part, rows, spans, inputs, keys: Keys::AfterFirst });
        }
        // For this pass, the latest draft takes the newest token's place.
        spans.iter().for_each(|span| rows.swap_with_last(span.row, span.start));
        let outputs = compute.run(HeadPass { part, rows, spans, inputs, keys: Keys::Earlier });
        spans.iter().for_each(|span| rows.swap_with_last(span.row, span.start));
        outputs
    }

    fn draft_blocks(
        &self,
        block: BlockShape,
        rows: &mut Rows,
        spans: &[&Span],
        compute: &mut dyn HeadCompute,
    ) -> Result<()> {
        let context: Vec<Span> = spans.iter().filter_map(|span| part_of(span.row, span.lacking(), 0)).collect();
        if !context.is_empty() {
            let inputs = &[Rows::places(&context).map(|(row, at)| self.states.read(rows[row].slot(at))).collect()];
            compute.run(HeadPass { part: HeadPart::Context, rows, spans: &context, inputs, keys: Keys::Usual })?;
        }

        let block_of =
            |span: &&Span| part_of(span.row, span.start..span.start + block.positions(span.drafts()), span.drafts());
        let blocks: Vec<Span> = spans.iter().filter(|span| span.drafts() > 0).filter_map(block_of).collect();
        if blocks.is_empty() {
            return Ok(());
        }
        for span in &blocks {
            (1..span.len).for_each(|_| rows.push_draft(span.row, block.mask));
        }
        let pass = HeadPass { part: HeadPart::Decoder, rows, spans: &blocks, inputs: &[], keys: Keys::WholeSpan };
        let mut all = compute.run(pass)?.swap_remove(0).into_iter();
        let mut logits: Vec<Matrix> = blocks.iter().map(|span| all.by_ref().take(span.picks).collect()).collect();
        blocks.iter().for_each(|span| rows.drop_drafts(span.row));

        // From left to right, since a draft's bias and penalties depend on those before it.
        for draft in 0..blocks.iter().map(|span| span.picks).fold(0, usize::max) {
            let open = blocks.iter().zip(&mut logits).filter(|(span, _)| draft < span.picks);
            let newest = |span: &Span| part_of(span.row, span.start + draft..span.start + draft + 1, 1);
            let (pass, mut logits): (Vec<Span>, Vec<_>) =
                open.filter_map(|(span, logits)| Some((newest(span)?, &mut logits[draft]))).unzip();
            if self.has_bias {
                let biases = compute.run(HeadPass {
                    part: HeadPart::Bias,
                    rows,
                    spans: &pass,
                    inputs: &[],
                    keys: Keys::Usual,
                })?;
                for (logits, biases) in logits.iter_mut().zip(&biases[0]) {
                    logits.iter_mut().zip(biases).for_each(|(logit, bias)| *logit += bias);
                }
            }
            pass.iter().zip(logits).for_each(|(span, logits)| self.draw(rows, span.row, logits, None));
        }
        Ok(())
    }

    /// Draws a row's next draft, with the settings and the noise that the target will use there.
    fn draw(&self, rows: &mut Rows, row: Row, logits: &[f32], cluster_scores: Option<&[f32]>) {
        let position = rows[row].tokens.len();
        let pick = rows.pick(row, position, &self.by_token(logits, cluster_scores), &[]);
        self.record.add(position, rows[row].drafts, &pick);
        rows.push_draft(row, pick.token);
    }

    /// A logit for each token that can be drawn.
    fn by_token(&self, logits: &[f32], cluster_scores: Option<&[f32]>) -> Vec<f32> {
        let mut all = vec![ABSENT; self.vocab];
        let mut set = |token: TokenId, logit| all.get_mut(token as usize).into_iter().for_each(|own| *own = logit);
        match &self.vocabulary {
            Vocabulary::All => all.copy_from_slice(&logits[..self.vocab]),
            Vocabulary::Some(tokens) => tokens.iter().zip(logits).for_each(|(&token, &logit)| set(token, logit)),
            Vocabulary::Clusters { kept, members, .. } => {
                let scores = cluster_scores.expect("a head with clusters drafts in a chain");
                let size = members.len() / scores.len();
                for cluster in best_first(scores).into_iter().take(*kept) {
                    members[cluster * size..][..size].iter().for_each(|&token| set(token, logits[token as usize]));
                }
            }
        }
        all
    }
}

fn part_of(row: Row, positions: Range<usize>, picks: usize) -> Option<Span> {
    (!positions.is_empty()).then(|| Span {
        row,
        start: positions.start,
        len: positions.len(),
        picks,
        ..Span::default()
    })
}
