//! Writes the vectors that a step's rows bring: those of sources, and those that stand in for tokens.

use anyhow::{Context, Result};
use tokmill_runtime::Span;

use super::load::Loaded;
use super::pass::Sizes;
use super::rows::Rows;
use crate::kernels::abi::Place;
use crate::plan::Buffer;

/// It adds their count to `sizes`.
pub fn write_sources(spans: &[Span], rows: &Rows, loaded: &Loaded, sizes: &mut Sizes) -> Result<()> {
    let Some(source) = loaded.plan.source.filter(|_| loaded.plan.inputs.contains_key(&Buffer::Source)) else {
        return Ok(());
    };
    let mut vectors = Vec::new();
    let mut places = Vec::new();
    for span in spans {
        let row = rows.state(span.row);
        for position in span.in_source(source.len) {
            vectors.push(row.embedding(position).with_context(|| format!("{:?} has no source", span.row))?);
            places.push(Place { row: span.row.0, position: position as u32, page: row.slot(position).0.0, token: 0 });
        }
    }
    sizes.rows.insert(source.value, places.len());
    loaded.write(Buffer::SourcePlaces, 0, &places);
    loaded.write_rows(Buffer::Source, vectors.into_iter().map(Some))
}

/// A span that has any is in its prompt, so the host knows where it starts.
pub fn write_stand_ins(spans: &[Span], rows: &Rows, loaded: &Loaded) -> Result<()> {
    let plan = &loaded.plan;
    if !plan.bytes.contains_key(&Buffer::HasVector) {
        return Ok(());
    }
    let mut vectors = Vec::new();
    for text in spans.iter().filter_map(|span| span.in_text(plan.text_start)) {
        let row = rows.state(text.row);
        vectors.extend((text.start..text.end()).map(|position| row.embedding(position)));
    }
    let flags: Vec<u32> = vectors.iter().map(|vector| vector.is_some().into()).collect();
    loaded.write(Buffer::HasVector, 0, &flags);

    let end = vectors.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    for &buffer in plan.inputs.keys().filter(|buffer| matches!(buffer, Buffer::Vectors(_))) {
        loaded.write_rows(buffer, vectors[..end].iter().copied())?;
    }
    Ok(())
}
