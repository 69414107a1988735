//! The host's part of a sparse step. It knows how many pages each token keeps; only the device knows which.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_program::sparse::{Kept, KeptByHead, Sparse, position_among};
use tokmill_program::{Admission, PAGE_TOKENS, Pick};

use crate::abi::{Draw, RUN_PAGES, SparseToken};
use crate::driver::{Gpu, Pinned};
use crate::items::Reader;
use crate::patches::Writer;
use crate::sparse::{SparseRoom, Summarize};

#[derive(Clone)]
struct SparseRow {
    settings: Sparse,
    prompt_len: usize,
    /// Pages that have a state.
    with_state: u32,
}

pub struct Selection {
    rows: Vec<Option<SparseRow>>,
}

/// What a step's sparse layers do.
#[derive(Default)]
pub struct Selected<'a> {
    /// In place of the step's own, if any token is sparse.
    pub readers: Option<Vec<Reader<'a>>>,
    pub summarize: Summarize,
    pub reports: Reports,
}

/// Where the device tells what it kept: the tokens that asked, each with its words in the memory.
#[derive(Default)]
pub struct Reports {
    memory: Option<Pinned<u32>>,
    tokens: Vec<(SparseToken, Range<usize>)>,
}

impl Selection {
    pub fn new(rows: usize) -> Self {
        Self { rows: vec![None; rows] }
    }

    pub fn admit(&mut self, new: &Admission) {
        let row = |settings| SparseRow { settings, prompt_len: new.prompt_len, with_state: 0 };
        self.rows[new.row.0 as usize] = new.sampling.sparse.clone().map(row);
    }

    /// `spans` has a reader for each span of the step.
    pub fn plan<'a>(
        &mut self,
        spans: &[Reader<'a>],
        room: &SparseRoom,
        gpu: &Arc<Gpu>,
        writer: &mut Writer,
    ) -> Result<Selected<'a>> {
        let (mut readers, mut tokens, mut filled) = (Vec::new(), Vec::new(), Vec::new());
        let mut reads_new_fields = false;
        for span in spans {
            let [first, end] = [span.positions.start, span.positions.end].map(|at| at as usize / PAGE_TOKENS);
            filled.extend(span.pages[first..end].iter().map(|page| page.0));
            let before = tokens.len();
            self.split(span, room.kv_heads(), &mut readers, &mut tokens);
            reads_new_fields |= tokens[before..].iter().any(|token| token.pages > span.settled / PAGE_TOKENS as u32);
        }
        ensure!(tokens.len() <= self.rows.len(), "a step of {} sparse positions is past the limit", tokens.len());
        let mut runs = 0;
        for token in &mut tokens {
            token.first_run = runs;
            runs += token.pages.div_ceil(RUN_PAGES);
        }
        let reports = self.reports(&mut tokens, room.layers.len() * room.kv_heads(), gpu)?;
        writer.write(room.counts, &[tokens.len() as u32, runs, filled.len() as u32])?;
        writer.write(room.tokens, &tokens)?;
        writer.write(room.filled, &filled)?;
        let summarize = match (filled.is_empty(), reads_new_fields) {
            (true, _) => Summarize::Never,
            (false, false) => Summarize::AtTheEnd,
            (false, true) => Summarize::InEachLayer,
        };
        Ok(Selected { readers: (!tokens.is_empty()).then_some(readers), summarize, reports })
    }

    /// Gives each sparse position of a span a reader of its own, and each run of dense ones another.
    fn split<'a>(
        &mut self,
        span: &Reader<'a>,
        kv_heads: usize,
        readers: &mut Vec<Reader<'a>>,
        tokens: &mut Vec<SparseToken>,
    ) {
        let (first_table, first_of_span) = (self.rows.len(), tokens.len());
        let Some(row) = &mut self.rows[span.row as usize] else { return readers.push(span.clone()) };
        let mut is_open = false;
        for (token, position) in (span.first_token..).zip(span.positions.clone()) {
            let Some(kept) = row.settings.kept(row.prompt_len, position as usize) else {
                match readers.last_mut().filter(|_| is_open) {
                    Some(run) => run.positions.end += 1,
                    None => {
                        readers.push(Reader { first_token: token, positions: position..position + 1, ..span.clone() })
                    }
                }
                is_open = true;
                continue;
            };
            is_open = false;
            let (table, pages) = ((first_table + tokens.len() * kv_heads) as u32, position / PAGE_TOKENS as u32);
            let among = position_among(kept, position as usize) as u32;
            let positions = among..among + 1;
            readers.push(Reader { row: table, chosen: true, first_token: token, positions, settled: 0, pages: &[] });
            let [policy, first, last] = [row.settings.policy, row.settings.first, row.settings.last].map(|n| n as u32);
            let with_state = std::mem::replace(&mut row.with_state, pages);
            let head_of_chain = if row.settings.stateful { first_of_span } else { tokens.len() };
            let (row, kept, unset) = (span.row, kept as u32, SparseToken::default());
            tokens.push(SparseToken {
                token,
                row,
                position,
                policy,
                pages,
                kept,
                first,
                last,
                table,
                with_state,
                ..unset
            });
            tokens[head_of_chain].chain += 1;
        }
    }

    fn reports(&self, tokens: &mut [SparseToken], heads: usize, gpu: &Arc<Gpu>) -> Result<Reports> {
        let asks =
            |token: &&mut SparseToken| self.rows[token.row as usize].as_ref().is_some_and(|row| row.settings.report);
        let asking: Vec<_> = tokens.iter_mut().filter(asks).collect();
        if asking.is_empty() {
            return Ok(Reports::default());
        }
        let words = |token: &SparseToken| heads * (1 + token.kept as usize);
        let (memory, mut end) = (Pinned::new(gpu, asking.iter().map(|token| words(token)).sum())?, 0);
        let place = |token: &mut SparseToken| {
            token.report = memory.ptr().at(end);
            end += words(token);
            (*token, end - words(token)..end)
        };
        Ok(Reports { tokens: asking.into_iter().map(place).collect(), memory: Some(memory) })
    }
}

impl Reports {
    /// Adds them to the picks of their step, which has ended.
    pub fn read(&self, draws: &[Draw], picks: &mut [Pick]) {
        let Some(memory) = &self.memory else { return };
        for (draw, pick) in draws.iter().zip(picks) {
            let report = self.tokens.iter().find(|(token, _)| token.token == draw.token);
            if let (Some((token, words)), Some(logprobs)) = (report, &mut pick.logprobs) {
                let head = |words: &[u32]| KeptByHead { mass: f32::from_bits(words[0]), pages: words[1..].into() };
                let heads = memory.read(words.clone()).chunks(1 + token.kept as usize).map(head).collect();
                logprobs.kept = Some(Kept { heads });
            }
        }
    }
}
