//! Hands the device the vectors that stand in for tokens, or that make up a source.

use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Result, ensure};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Span;

use super::patches::Writer;
use super::rows::HostRow;
use crate::abi::{Counts, Given, Ptr, RowSpan, Token};
use crate::launch::Decoder;

/// Writes the vectors that a row has at some positions to rows of `width` from `to` on. Returns which of them it wrote.
fn write_vectors(
    row: &HostRow,
    positions: Range<usize>,
    to: Ptr<f32>,
    width: usize,
    writer: &mut Writer,
) -> Result<Vec<u32>> {
    let mut flags = vec![0; positions.len()];
    for embedding in &row.embeddings {
        let shared = embedding.positions.start.max(positions.start)..embedding.positions.end.min(positions.end);
        if !shared.is_empty() {
            let first = shared.start - positions.start;
            flags[first..][..shared.len()].fill(1);
            writer.write(to.at(first * width), embedding.at(shared))?;
        }
    }
    Ok(flags)
}

/// Those of a pass's text. A span that has any is in its prompt, so the host knows where it starts.
pub fn write(spans: &[RowSpan], rows: &[HostRow], given: Given, writer: &mut Writer) -> Result<()> {
    let width = given.width as usize;
    let mut flags = Vec::new();
    for &RowSpan { row, start, len, .. } in spans {
        let positions = start as usize..(start + len) as usize;
        let to = given.values.at(flags.len() * width);
        flags.extend(write_vectors(&rows[row as usize], positions, to, width, writer)?);
    }
    writer.write(given.flags, &flags)
}

/// Those of a step's sources, with their slots. Returns how many there are.
pub fn write_sources(spans: &[Span], rows: &[HostRow], decoder: &Decoder, writer: &mut Writer) -> Result<usize> {
    let Decoder { plan, scratch, .. } = decoder;
    let source = &plan[plan.inputs[0]];
    let mut tokens = Vec::new();
    for span in spans {
        let row = &rows[span.row.0 as usize];
        let positions = span.in_source(decoder.source_len);
        ensure!(tokens.len() + positions.len() <= scratch.tokens, "a step's sources are past the limits");
        write_vectors(row, positions.clone(), source.ptr().at(tokens.len() * source.width), source.width, writer)?;
        for (page, place) in positions.map(|position| row.tables.slot(0, position)) {
            tokens.push(Token { slot: page.0 * PAGE_TOKENS as u32 + place as u32, ..Token::default() });
        }
    }
    writer.write(scratch.places(0), &tokens)?;
    writer.write(scratch.step.counts.word(offset_of!(Counts, tokens)), &[tokens.len() as u32])?;
    writer.apply()?;
    Ok(tokens.len())
}
