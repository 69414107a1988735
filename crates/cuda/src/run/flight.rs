//! The host's side of a step in flight: its masks on the way in, and its picks and times on the way out.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_program::TokenId;
use tokmill_runtime::head::Record;
use tokmill_runtime::{Draft, Logprobs, Mask, Pick, Row, Span, StepOutput};

use super::logits::LogitReports;
use super::patches::Writer;
use super::reports::Reports;
use super::routes::RouteReports;
use super::rows::HostRow;
use crate::abi::{Draw, NONE, Picked, SampleArgs};
use crate::driver::{Event, Gpu, Pinned};
use crate::launch::Scratch;

/// What is awaited of a span.
pub struct Awaited {
    row: Row,
    pub draws: Range<usize>,
    /// How many of its draws have a mask, if any has.
    masks: Option<usize>,
    draft: Option<Draft>,
    wants_logprobs: bool,
}

pub struct Flight {
    pub spans: Vec<Awaited>,
    pub picks: usize,
    pub picked: Pinned<Picked>,
    /// For each draw, what the drafter expects of it, or NONE.
    pub guesses: Pinned<u32>,
    /// The same as picks, if a head's drafts are recorded.
    pub drafts_picked: Option<Pinned<Picked>>,
    pub reports: Reports,
    pub routes: RouteReports,
    pub logits: LogitReports,
    /// While profiling, each kernel's name and the index of its stamp.
    pub timed: Vec<(&'static str, usize)>,
    pub stamps: Pinned<u64>,
    pub drafted: Event,
    pub done: Event,
}

impl Flight {
    pub fn new(gpu: &Arc<Gpu>, scratch: &Scratch, record: &Record) -> Result<Self> {
        Ok(Self {
            spans: Vec::new(),
            picks: 0,
            picked: Pinned::new(gpu, scratch.picks)?,
            guesses: Pinned::new(gpu, scratch.picks)?,
            drafts_picked: record.is_kept().then(|| Pinned::new(gpu, scratch.picks)).transpose()?,
            reports: Reports::default(),
            routes: RouteReports::default(),
            logits: LogitReports::default(),
            timed: Vec::new(),
            stamps: Pinned::new(gpu, scratch.stamp_count)?,
            drafted: Event::new(gpu)?,
            done: Event::new(gpu)?,
        })
    }

    pub fn begin(&mut self, spans: &[Span], rows: &[HostRow]) {
        self.picks = 0;
        let awaited = |&Span { row, picks, draft, .. }: &Span| {
            self.picks += picks;
            let wants_logprobs = rows[row.0 as usize].wants_logprobs;
            Awaited { row, draws: self.picks - picks..self.picks, masks: None, draft, wants_logprobs }
        };
        self.spans = spans.iter().map(awaited).collect();
        self.guesses.write(0, &vec![NONE; self.picks.min(self.guesses.len())]);
        self.timed.clear();
    }

    /// The drafter must have finished.
    fn guesses(&self, span: &Awaited) -> Vec<TokenId> {
        let most = span.draft.map_or(0, |draft| draft.tokens.max(1));
        let guesses = self.guesses.read(span.draws.start..span.draws.start + most);
        guesses.into_iter().take_while(|&guess| guess != NONE).collect()
    }

    pub fn drafts(&self) -> Result<Vec<Vec<TokenId>>> {
        self.drafted.wait()?;
        let drafts = |span: &Awaited| self.guesses(span).into_iter().take(span.draws.len().saturating_sub(1)).collect();
        Ok(self.spans.iter().map(drafts).collect())
    }

    pub fn write_masks(&mut self, masks: Vec<Mask>, tables: &SampleArgs, writer: &mut Writer) -> Result<()> {
        let words = tables.stride as usize / 32;
        for Mask { row, allowed, .. } in masks {
            let span = self.spans.iter_mut().find(|span| span.row == row).context("a mask's row has no span")?;
            // Of a span without drafts, only the last pick can be a draw.
            let first = if span.draft.is_some() { span.draws.start } else { span.draws.end.saturating_sub(1) };
            let end = span.draws.end.min(first + allowed.len());
            span.masks = Some(allowed.len());
            for (draw, mut allowed) in (first.max(span.draws.start)..end).zip(allowed) {
                allowed.resize(words, 0);
                writer.write(tables.masks.at(draw * words), &allowed)?;
                const { assert!(offset_of!(Draw, last) == offset_of!(Draw, masked) + 4) };
                let masked = tables.draws.at(draw).word(offset_of!(Draw, masked));
                writer.write(masked, &[1, u32::from(draw + 1 == end)])?;
            }
        }
        writer.apply()
    }

    /// Waits for the step. The output lacks its kernels.
    pub fn output(&self, record: &Record) -> Result<StepOutput> {
        self.done.wait()?;
        let mut wants_logprobs = vec![false; self.picks];
        self.spans.iter().for_each(|span| wants_logprobs[span.draws.clone()].fill(span.wants_logprobs));
        let mut picks: Vec<_> = self.picked.read(0..self.picks).iter().zip(wants_logprobs).map(pick).collect();
        self.reports.read(&mut picks);
        self.routes.read(&mut picks);
        self.logits.read(&mut picks);
        let mut output = StepOutput::default();
        for span in &self.spans {
            let own = picks[span.draws.clone()].iter_mut().map(std::mem::take).collect();
            let first = output.picks.len();
            output.add_span(own, span.draft, &self.guesses(span), span.masks);
            if let Some(verdict) = output.verdicts.last_mut().filter(|_| span.draft.is_some_and(|draft| draft.by_head))
            {
                let of_lookup = self.guesses.read(span.draws.end - 1..span.draws.end);
                verdict.foreseen = of_lookup == [output.picks[first].token];
                self.record(span, record);
            }
        }
        Ok(output)
    }

    fn record(&self, span: &Awaited, record: &Record) {
        let drafts = self.drafts_picked.iter().flat_map(|picked| picked.read(span.draws.start..span.draws.end - 1));
        for (earlier, picked) in drafts.enumerate() {
            record.add(picked.position as usize, earlier, &pick((&picked, span.wants_logprobs)));
        }
    }
}

fn pick((picked, wants_logprobs): (&Picked, bool)) -> Pick {
    let corrupted = picked.corrupted != 0;
    let logprobs = (wants_logprobs && !corrupted).then(|| Logprobs {
        logprob: picked.logprob,
        rank: picked.rank,
        top: picked.top[..picked.top_count as usize].iter().map(|other| (other.token, other.logprob)).collect(),
        ..Logprobs::default()
    });
    Pick { token: picked.token, logprobs, corrupted, ..Pick::default() }
}
