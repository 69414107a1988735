//! What one pass computes: the spans of a decoder's step, or an encoder's items.

use std::ops::Range;
use std::sync::Arc;

use tokmill_program::{Adapter, Attention, Extent, Op, PAGE_TOKENS, Program, TokenId, Value};
use tokmill_runtime::{Options, PageId, RowState, Rows, Span, Tensor};

use crate::ops::attention::attend::Queries;

pub enum Batch<'a> {
    Step(StepBatch<'a>),
    Items(ItemBatch<'a>),
}

/// Where one attention op stores its keys and values, and where its queries find them.
pub struct Paging<'a> {
    /// For each row of the keys: its page, and its place there.
    pub slots: Vec<(PageId, usize)>,
    pub queries: Vec<Queries<'a>>,
}

impl<'a> Batch<'a> {
    /// How many rows the values of an origin have.
    pub fn rows(&self, origin: Value) -> usize {
        match self {
            Self::Step(step) => step.shape.rows(origin, step.tokens.len(), step.picks, step.source.len()),
            Self::Items(items) => items.extent.rows(origin),
        }
    }

    /// The position of each of those rows, in its text or its item.
    pub fn positions(&self, origin: Value) -> Vec<usize> {
        match self {
            Self::Step(step) => step.tokens.iter().map(|(_, at)| at - step.shape.text_start).collect(),
            Self::Items(items) => items.ranges(origin).iter().flat_map(|rows| 0..rows.len()).collect(),
        }
    }

    /// Their coordinates in an M-RoPE.
    pub fn coordinates(&self, origin: Value) -> Vec<[usize; 3]> {
        match self {
            Self::Step(step) if step.takes_embeddings => {
                let in_text = |coordinate| coordinate - step.shape.text_start;
                step.tokens.iter().map(|(row, at)| row.coordinates.of(*at).map(in_text)).collect()
            }
            _ => self.positions(origin).into_iter().map(|position| [position; 3]).collect(),
        }
    }

    /// Their adapters. It is empty if no row of the pass has one.
    pub fn adapters(&self, origin: Value) -> &[Option<&'a Adapter>] {
        let Self::Step(StepBatch { shape, adapters: [tokens, picks, source], .. }) = self else { return &[] };
        shape.rows(origin, tokens, picks, source)
    }

    /// For an op that a program may have only if it is a decoder.
    pub fn step(&self) -> &StepBatch<'a> {
        let Self::Step(step) = self else { unreachable!("only decoders have this op") };
        step
    }

    /// For one that it may have only if it is an encoder.
    pub fn items(&self) -> &ItemBatch<'a> {
        let Self::Items(items) = self else { unreachable!("only encoders have this op") };
        items
    }
}

/// Which of a decoder's values have which rows.
#[derive(Clone, Copy)]
pub struct DecoderShape {
    select: Option<Value>,
    source: Option<Value>,
    source_len: usize,
    text_start: usize,
}

impl DecoderShape {
    pub fn new(program: &Program) -> Self {
        Self {
            select: program.first(|op| matches!(op, Op::Select { .. })),
            source: program.first(|op| matches!(op, Op::Source { .. })),
            source_len: program.source_len(),
            text_start: program.text_start(),
        }
    }

    /// The one of three counts or lists that applies to an origin.
    pub fn rows<T>(&self, origin: Value, tokens: T, picks: T, source_rows: T) -> T {
        match Some(origin) {
            origin if origin == self.select => picks,
            origin if origin == self.source => source_rows,
            _ => tokens,
        }
    }
}

pub struct StepBatch<'a> {
    shape: DecoderShape,
    pub rows: &'a Rows,
    /// The parts of the step's spans that are text.
    pub spans: Vec<Span>,
    /// The row and position of each of their tokens.
    pub tokens: Vec<(&'a RowState, usize)>,
    /// The same for each vector of a source.
    pub source: Vec<(&'a RowState, usize)>,
    picks: usize,
    /// The adapter of each token, of each pick, and of each vector of a source. All are empty if no row has one.
    adapters: [Vec<Option<&'a Adapter>>; 3],
    /// Whether vectors may stand in for tokens. A draft model sees the tokens.
    pub takes_embeddings: bool,
    pub placeholder: TokenId,
}

impl<'a> StepBatch<'a> {
    pub fn new(shape: DecoderShape, rows: &'a Rows, spans: &[Span], options: &Options) -> Self {
        let places = |span: &Span, positions: Range<usize>| {
            let row = &rows[span.row];
            positions.map(move |position| (row, position))
        };
        let source = spans.iter().flat_map(|span| places(span, span.in_source(shape.source_len))).collect();
        let spans: Vec<Span> = spans.iter().filter_map(|span| span.in_text(shape.text_start)).collect();
        let tokens = spans.iter().flat_map(|span| places(span, span.start..span.end())).collect();
        let picks = spans.iter().map(|span| span.picks).sum();
        let Options { embeddings: takes_embeddings, placeholder, .. } = *options;
        Self { shape, rows, spans, tokens, source, picks, adapters: Default::default(), takes_embeddings, placeholder }
    }

    /// Gives each row the adapter in its slot. A draft model has no slots.
    pub fn with_adapters(self, slots: &'a [Option<Arc<Adapter>>]) -> Self {
        if slots.is_empty() || self.tokens.iter().chain(&self.source).all(|(row, _)| row.adapter.is_none()) {
            return self;
        }
        let adapter = |&(row, _): &(&RowState, usize)| {
            row.adapter.map(|slot| slots[slot.0 as usize].as_deref().expect("a row's slot holds an adapter"))
        };
        let tokens: Vec<_> = self.tokens.iter().map(adapter).collect();
        let picks = self.picked().into_iter().map(|token| tokens[token]).collect();
        Self { adapters: [tokens, picks, self.source.iter().map(adapter).collect()], ..self }
    }

    /// The tokens that `Select` keeps.
    pub fn picked(&self) -> Vec<usize> {
        let mut picked = Vec::new();
        let mut end = 0;
        for span in &self.spans {
            end += span.len;
            picked.extend(end - span.picks..end);
        }
        picked
    }

    /// Causal attention is over the text, which starts after the source. Any other is over the source.
    pub fn paging(&self, group: usize, shape: &Attention) -> Paging<'a> {
        let stored = if shape.causal { &self.tokens } else { &self.source };
        let first = if shape.causal { self.shape.text_start } else { 0 };
        let is_bidirectional = self.takes_embeddings && shape.bidirectional_embeddings;
        let queries = |span: &Span| Queries {
            pages: &self.rows[span.row].tables[group][first / PAGE_TOKENS..],
            positions: span.start - first..span.end() - first,
            keys: self.shape.source_len,
            bidirectional: is_bidirectional.then(|| &self.rows[span.row]),
        };
        Paging {
            slots: stored.iter().map(|(row, position)| row.tables.slot(group, *position)).collect(),
            queries: self.spans.iter().map(queries).collect(),
        }
    }
}

pub struct ItemBatch<'a> {
    pub items: &'a [Vec<Tensor>],
    pub extent: &'a Extent,
    /// All the pages that there are, in order.
    pub pages: &'a [PageId],
}

impl<'a> ItemBatch<'a> {
    /// Each item's rows.
    pub fn ranges(&self, origin: Value) -> Vec<Range<usize>> {
        self.extent.starts(origin).windows(2).map(|starts| starts[0]..starts[1]).collect()
    }

    /// Each row's item, and its position there.
    pub fn places(&self, origin: Value) -> Vec<(usize, usize)> {
        let of_item = |(item, rows): (usize, Range<usize>)| (0..rows.len()).map(move |position| (item, position));
        self.ranges(origin).into_iter().enumerate().flat_map(of_item).collect()
    }

    /// Each item takes the next pages, which it needs for this one op alone.
    pub fn paging(&self, queries: Value, keys: Value) -> Paging<'a> {
        let mut paging = Paging { slots: Vec::new(), queries: Vec::new() };
        let mut free = self.pages;
        for (queries, keys) in self.ranges(queries).into_iter().zip(self.ranges(keys)) {
            let pages = free.split_off(..keys.len().div_ceil(PAGE_TOKENS)).expect("the largest batch fits");
            paging.slots.extend((0..keys.len()).map(|key| (pages[key / PAGE_TOKENS], key % PAGE_TOKENS)));
            paging.queries.push(Queries { pages, positions: 0..queries.len(), keys: keys.len(), bidirectional: None });
        }
        paging
    }
}
