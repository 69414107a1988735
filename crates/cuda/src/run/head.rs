//! Starts a draft head's passes, as `tokmill_runtime::head` defines them. They follow from a step's spans alone.

use std::ops::Range;

use anyhow::Result;
use tokmill_program::BlockShape;
use tokmill_runtime::{Role, Span};

use super::flight::Flight;
use super::patches::Writer;
use super::replay::Graphs;
use super::rows::HostRow;
use super::spans::{self, NOT_OF_HEAD, Part, Written};
use crate::abi::{HeadSpan, Picked, Ptr};
use crate::driver::{Kernels, Stream};
use crate::launch::{DraftHead, Size, bucket};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pass {
    /// With the bucket of its tokens.
    Context(usize),
    /// With the bucket of its picks, or 0.
    Decode(Size, usize),
    /// With its picks, and where the drafts go.
    Draw(usize, u64),
}

pub struct HeadRunner {
    pub head: DraftHead,
    graphs: Graphs<Pass>,
}

impl HeadRunner {
    pub fn new(head: DraftHead) -> Self {
        Self { head, graphs: Graphs::default() }
    }

    /// Catches up on the rows of the spans that are the head's, and puts their drafts after their newest tokens.
    pub fn draft(
        &mut self,
        spans: &[Span],
        rows: &[HostRow],
        flight: &Flight,
        writer: &mut Writer,
        on: (&Stream, &Kernels),
    ) -> Result<()> {
        let served = spans.iter().zip(&flight.spans).filter(|(span, _)| span.is_of_head());
        let served = served.map(|(span, awaited)| Part::of(span, awaited.draws.start)).collect();
        let picked = flight.drafts_picked.as_ref().map_or(Ptr::default(), |picked| picked.ptr());
        let mut passes = Passes { runner: self, rows, guesses: flight.guesses.ptr(), picked, writer, on };
        match passes.runner.head.block.as_ref().map(|block| block.shape) {
            None => passes.chains(served),
            Some(shape) => passes.blocks(shape, served),
        }
    }
}

/// Those of one step.
struct Passes<'a, 'w> {
    runner: &'a mut HeadRunner,
    rows: &'a [HostRow],
    guesses: Ptr<u32>,
    picked: Ptr<Picked>,
    writer: &'a mut Writer<'w>,
    on: (&'a Stream, &'a Kernels),
}

/// A span of a head's pass that serves the same span as `part`, unless it would be empty.
fn computing<'a>(part: &Part<'a>, positions: Range<usize>, picks: usize, of_head: HeadSpan) -> Option<Part<'a>> {
    let span = Span { row: part.span.row, start: positions.start, len: positions.len(), picks, ..Span::default() };
    (!positions.is_empty()).then_some(Part { span, of_head, ..*part })
}

impl Passes<'_, '_> {
    fn chains(&mut self, mut served: Vec<Part>) -> Result<()> {
        let reads_target_cache = self.runner.head.reads_target_cache();
        let mut parts = Vec::new();
        for part in &served {
            let (span, picks) = (part.served, part.served.drafts().min(1));
            let lacking = if reads_target_cache { span.start..span.start } else { span.lacking() };
            let positions = lacking.start.max(1)..lacking.end + picks;
            parts.extend(computing(part, positions, picks, HeadSpan { least_start: 1, ..NOT_OF_HEAD }));
        }
        let mut drafts = 0;
        while let Some(Written { size, picks, .. }) = self.write(&parts)? {
            self.replay(Pass::Decode(size, if picks > 0 { bucket(picks) } else { 0 }))?;
            if picks > 0 {
                self.replay(Pass::Draw(picks, self.guesses.0))?;
            }
            served.retain(|part| part.served.drafts() > drafts);
            drafts += 1;
            parts.clear();
            let ahead = if reads_target_cache { drafts } else { 0 };
            for (pick, part) in (0..).zip(&served).filter(|(_, part)| part.served.drafts() > drafts) {
                let position = part.served.start + drafts - ahead;
                let of_head = HeadSpan { ahead: ahead as u32, from_pick: pick, ..NOT_OF_HEAD };
                let next = computing(part, position..position + 1, 1, of_head);
                parts.extend(next.map(|next| Part { first_guess: next.first_guess + drafts, ..next }));
            }
        }
        Ok(())
    }

    fn blocks(&mut self, shape: BlockShape, mut served: Vec<Part>) -> Result<()> {
        let context = served.iter().filter_map(|part| computing(part, part.served.lacking(), 0, NOT_OF_HEAD));
        if let Some(Written { size, .. }) = self.write(&Vec::from_iter(context))? {
            self.replay(Pass::Context(size.tokens))?;
        }
        served.retain(|part| part.served.drafts() > 0);
        let blocks = served.iter().filter_map(|part| {
            let (start, drafts) = (part.served.start, part.served.drafts());
            computing(
                part,
                start..start + shape.positions(drafts),
                drafts,
                HeadSpan { mask: shape.mask, ..NOT_OF_HEAD },
            )
        });
        let Some(Written { size, picks, .. }) = self.write(&Vec::from_iter(blocks))? else { return Ok(()) };
        self.replay(Pass::Decode(size, bucket(picks)))?;

        // A bias or a penalty makes a draft depend on those before it. Without either, all are drawn at once.
        let has_bias = self.runner.head.block.as_ref().is_some_and(|block| block.bias.is_some());
        for round in 0.. {
            let (mut parts, mut first_pick) = (Vec::new(), 0);
            for part in &served {
                let (start, drafts) = (part.served.start, part.served.drafts());
                let at_once = if has_bias || self.rows[part.span.row.0 as usize].is_penalised { 1 } else { drafts };
                let drawn = round * at_once..drafts.min((round + 1) * at_once);
                let of_head = HeadSpan { from_pick: (first_pick + drawn.start) as u32, ..NOT_OF_HEAD };
                let next = computing(part, start + drawn.start..start + drawn.end, drawn.len(), of_head);
                parts.extend(next.map(|next| Part { first_guess: next.first_guess + drawn.start, ..next }));
                first_pick += drafts;
            }
            let Some(Written { picks, .. }) = self.write(&parts)? else { break };
            self.replay(Pass::Draw(picks, self.guesses.0))?;
        }
        Ok(())
    }

    /// Gives the device a pass's spans, unless it has none.
    fn write(&mut self, parts: &[Part]) -> Result<Option<Written>> {
        let of_head = (Role::Draft, &self.runner.head.decoder);
        (!parts.is_empty()).then(|| spans::write(parts, of_head, self.rows, self.on.0.gpu(), self.writer)).transpose()
    }

    fn replay(&mut self, pass: Pass) -> Result<()> {
        let HeadRunner { head, graphs } = self.runner;
        let launches = || match pass {
            Pass::Context(tokens) => head.context(tokens),
            Pass::Decode(size, picks) => head.decode(size, picks),
            Pass::Draw(picks, _) => head.draw(picks, self.guesses, self.picked),
        };
        graphs.replay(pass, self.on, 0, launches).map(drop)
    }
}
