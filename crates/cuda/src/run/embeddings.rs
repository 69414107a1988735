//! Hands the device the vectors that stand in for tokens, or that make up a source.

use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Result, ensure};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Span;

use super::patches::Writer;
use super::rows::HostRow;
use crate::abi::{Counts, Given, GivenToken, Ptr, RowSpan, Token};
use crate::launch::{Decoder, Scratch};

/// Writes a part of the vectors that a row has at some positions to rows of `width` from `to` on.
fn write_vectors(
    row: &HostRow,
    part: usize,
    positions: Range<usize>,
    (to, width): (Ptr<f32>, usize),
    writer: &mut Writer,
) -> Result<()> {
    for embedding in &row.embeddings {
        let shared = embedding.positions.start.max(positions.start)..embedding.positions.end.min(positions.end);
        if !shared.is_empty() {
            writer.write(to.at((shared.start - positions.start) * width), embedding.part(part, shared))?;
        }
    }
    Ok(())
}

/// Those of a pass's text. A span that has any is in its prompt, so the host knows where it starts. A span that may move
/// back is past all of them, where every token has the same lags.
pub fn write(spans: &[RowSpan], rows: &[HostRow], scratch: &Scratch, writer: &mut Writer) -> Result<()> {
    let Given { values, width, capacity, .. } = scratch.given;
    let (width, capacity) = (width as usize, capacity as usize);
    let mut tokens = Vec::new();
    for &RowSpan { row, start, len, .. } in spans {
        let (row, positions) = (&rows[row as usize], start as usize..(start + len) as usize);
        for part in 0..scratch.embedding_parts {
            let to = values.at((part * capacity + tokens.len()) * width);
            write_vectors(row, part, positions.clone(), (to, width), writer)?;
        }
        tokens.extend(positions.map(|position| {
            let own = row.embeddings.iter().find(|embedding| embedding.positions.contains(&position));
            GivenToken {
                has_vectors: own.is_some().into(),
                ahead: own.map_or(0, |embedding| embedding.positions.end - position - 1) as u32,
                lags: row.coordinates.of(position).map(|coordinate| (position - coordinate) as u32),
            }
        }));
    }
    writer.write(scratch.given.tokens, &tokens)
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
        let to = source.ptr().at(tokens.len() * source.width);
        write_vectors(row, 0, positions.clone(), (to, source.width), writer)?;
        for (page, place) in positions.map(|position| row.tables.slot(0, position)) {
            tokens.push(Token { slot: page.0 * PAGE_TOKENS as u32 + place as u32, ..Token::default() });
        }
    }
    writer.write(scratch.places(0), &tokens)?;
    writer.write(scratch.step.counts.word(offset_of!(Counts, tokens)), &[tokens.len() as u32])?;
    writer.apply()?;
    Ok(tokens.len())
}
