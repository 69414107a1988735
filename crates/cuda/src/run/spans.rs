//! The host's part in planning a pass. It lists the spans, and from bounds on their positions it tells which kernels
//! the pass may need. The device works out the rest, in `plan.cu` and `items.cu`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_runtime::{Role, Span};

use super::embeddings;
use super::patches::Writer;
use super::prefixes::{self, Reader};
use super::reports::Reports;
use super::rows::HostRow;
use crate::abi::{Counts, DRAFTS, GUESSES_ASIDE, HeadSpan, NEVER_CUT_KEYS, NONE, PAGE_TOKENS, RowSpan, SPAN_KEYS};
use crate::driver::Gpu;
use crate::launch::{Decoder, Size, Summarize, bucket};

/// A span of a pass, and the step's span that it serves. In the target's pass, they are the same.
pub struct Part<'a> {
    pub span: Span,
    pub served: &'a Span,
    /// The draw of the step that its first pick guesses, or is.
    pub first_guess: usize,
    pub of_head: HeadSpan,
}

pub const NOT_OF_HEAD: HeadSpan = HeadSpan { least_start: 0, ahead: 0, mask: NONE, from_pick: NONE };

impl<'a> Part<'a> {
    /// A span of the step itself.
    pub fn of(served: &'a Span, first_guess: usize) -> Self {
        let span = Span { new_pages: Vec::new(), snapshots: Vec::new(), ..*served };
        Self { span, served, first_guess, of_head: NOT_OF_HEAD }
    }
}

pub struct Written {
    pub size: Size,
    pub picks: usize,
    pub reports: Reports,
}

pub fn write(
    parts: &[Part],
    (role, decoder): (Role, &Decoder),
    rows: &[HostRow],
    gpu: &Arc<Gpu>,
    writer: &mut Writer,
) -> Result<Written> {
    let (scratch, mut counts, mut readers) = (&decoder.scratch, Counts::default(), Vec::new());
    for &Part { ref span, served, first_guess, of_head } in parts {
        let row = &rows[span.row.0 as usize];
        let lowest = span.start.saturating_sub(row.unsure.unwrap_or(0));
        let mut generated = (lowest.max(row.prompt_len)..span.end()).filter(|_| decoder.sparse.is_some());
        let first_sparse = generated.find(|&position| row.kept(position).is_some());
        let span = RowSpan {
            row: span.row.0,
            start: span.start as u32,
            newest: served.start as u32,
            len: span.len as u32,
            picks: span.picks as u32,
            first_draw: counts.picks,
            first_guess: first_guess as u32,
            lookup: span.draft.map_or(0, |draft| if draft.by_head { GUESSES_ASIDE } else { DRAFTS }),
            // A new row may read pages that another span of the pass fills. So may any row in a drafter's first pass.
            settled: (role == Role::Target && row.unsure.is_some() || of_head.from_pick != NONE).into(),
            selects: first_sparse.map_or(0, |first| span.len.min(span.end() - first) as u32),
            of_head,
            ..RowSpan::default()
        };
        counts.picks += span.picks;
        let adapter = row.adapter.map(|slot| slot.0);
        readers.push(Reader { span, lowest: lowest as u32, adapter, pages: &row.tables[0] });
    }
    if let Some(tile_tokens) = decoder.sharing_tile_tokens() {
        counts.group_slots = prefixes::form(&mut readers, tile_tokens, scratch.slots as u32);
    }
    for Reader { span, .. } in &mut readers {
        (span.first_token, span.first_sparse) = (counts.tokens, counts.sparse);
        counts.spans += 1;
        counts.tokens += span.len;
        counts.sparse += span.selects;
    }
    let fits = counts.tokens as usize <= scratch.tokens && counts.picks.max(counts.sparse) as usize <= scratch.picks;
    ensure!(fits, "a step of {counts:?} is past the limits");
    let heads = decoder.sparse.as_ref().map_or(0, |sparse| sparse.kv_heads());
    let reports = Reports::place(&mut readers, rows, heads, gpu)?;
    writer.write(scratch.step.counts, &[counts])?;
    let spans: Vec<_> = readers.iter().map(|reader| reader.span).collect();
    writer.write(scratch.step.spans, &spans)?;
    if scratch.given.width > 0 {
        embeddings::write(&spans, rows, scratch, writer)?;
    }
    writer.apply()?;
    Ok(Written { size: size(&readers, counts, decoder), picks: counts.picks as usize, reports })
}

fn size(readers: &[Reader], counts: Counts, decoder: &Decoder) -> Size {
    let any = |test: fn(&RowSpan, u32) -> bool| readers.iter().any(|reader| test(&reader.span, reader.lowest));
    let may_fill = any(|span, lowest| (span.start + span.len) / PAGE_TOKENS > lowest / PAGE_TOKENS);
    let may_score_new_page = any(|span, lowest| {
        let crosses = span.len > 1 && (span.start + span.len - 1) / PAGE_TOKENS > lowest / PAGE_TOKENS;
        span.selects > 0 && (span.settled == 0 || crosses)
    });
    let may_cluster = counts.sparse == 0 && !any(|span, _| span.shared > 0);
    let extents: Vec<_> = readers.iter().map(|Reader { span, .. }| [span.len, span.start + span.len]).collect();
    let clustered_items = if may_cluster { decoder.clustered_items(&extents) } else { 0 };
    let never_cut = if clustered_items > 0 { SPAN_KEYS } else { NEVER_CUT_KEYS };
    Size {
        clustered_items,
        tokens: bucket(counts.tokens as usize),
        resumes: any(|span, _| !span.shared.is_multiple_of(SPAN_KEYS)),
        merges: any(|span, _| span.shared > 0) || extents.iter().any(|&[_, end]| end > never_cut),
        selects: counts.sparse > 0,
        summarize: match (decoder.sparse.is_some() && may_fill, may_score_new_page) {
            (false, _) => Summarize::Never,
            (true, false) => Summarize::AtTheEnd,
            (true, true) => Summarize::InEachLayer,
        },
    }
}
