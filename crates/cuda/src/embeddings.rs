//! Hands the device the vectors that stand in for tokens.

use std::mem::offset_of;

use anyhow::{Result, ensure};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Span;

use crate::abi::{Counts, Given, RowSpan, Token};
use crate::pass::Placed;
use crate::patches::Writer;
use crate::rows::HostRow;

/// Those of a pass's text. A span that has any is in its prompt, so the host knows where it starts.
pub fn write(spans: &[RowSpan], rows: &[HostRow], given: Given, writer: &mut Writer) -> Result<()> {
    let mut flags = Vec::new();
    for &RowSpan { row, start, len, .. } in spans {
        let (first, start, end) = (flags.len(), start as usize, (start + len) as usize);
        flags.resize(first + len as usize, 0u32);
        for embedding in &rows[row as usize].embeddings {
            let shared = embedding.positions.start.max(start)..embedding.positions.end.min(end);
            if !shared.is_empty() {
                let token = first + shared.start - start;
                flags[token..][..shared.len()].fill(1);
                writer.write(given.values.at(token * given.width as usize), embedding.at(shared))?;
            }
        }
    }
    writer.write(given.flags, &flags)
}

/// Those of a step's sources, with their slots. Returns how many there are.
pub fn write_sources(spans: &[Span], rows: &[HostRow], placed: &Placed, writer: &mut Writer) -> Result<usize> {
    let (scratch, mut tokens, mut parts) = (&placed.scratch, Vec::new(), Vec::new());
    for span in spans {
        let (positions, pages) = (span.in_source(placed.model.source_len), &rows[span.row.0 as usize].pages);
        parts.push(RowSpan {
            row: span.row.0,
            start: positions.start as u32,
            len: positions.len() as u32,
            ..RowSpan::default()
        });
        let slot = |at: usize| pages[at / PAGE_TOKENS].0 * PAGE_TOKENS as u32 + (at % PAGE_TOKENS) as u32;
        tokens.extend(positions.map(|at| Token { slot: slot(at), ..Token::default() }));
    }
    ensure!(tokens.len() <= scratch.normed.rows as usize, "a step's sources are past the limits");
    write(&parts, rows, scratch.given, writer)?;
    writer.write(scratch.tokens, &tokens)?;
    writer.write(scratch.step.counts.word(offset_of!(Counts, tokens)), &[tokens.len() as u32])?;
    writer.apply().map(|()| tokens.len())
}
