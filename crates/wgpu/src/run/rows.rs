//! Writes what a running request owns on the device: its tokens, its page tables and its sampling settings.

use anyhow::{Context, Result};
use tokmill_runtime::{Admission, MAX_BIASES, Options, PageTables, Row, RowState, Span};

use super::load::Loaded;
use crate::kernels::abi::{Entry, NONE, Settings};
use crate::plan::{Buffer, Plan, history_stride, table_stride};

pub struct Rows {
    options: Options,
    pool_pages: usize,
    cache_groups: usize,
    /// The host keeps only their page tables and embeddings.
    states: Vec<RowState>,
}

impl Rows {
    pub fn new(options: &Options, plan: &Plan) -> Self {
        Self {
            // A drafter may hold a program, and with it a checkpoint's files.
            options: Options { drafter: None, ..options.clone() },
            pool_pages: plan.pages,
            cache_groups: plan.cache_groups,
            states: vec![RowState::default(); options.batching.rows],
        }
    }

    pub fn state(&self, row: Row) -> &RowState {
        &self.states[row.0 as usize]
    }

    pub fn admit(&mut self, new: &Admission, loaded: &Loaded) -> Result<()> {
        let options = &self.options;
        new.check(options)?;
        let row = new.row.0 as usize;
        let tables = PageTables::new(self.cache_groups);
        self.states[row] = RowState { tables, embeddings: new.embeddings.clone(), ..RowState::default() };

        let sampling = &new.sampling;
        let settings = Settings {
            seed_low: sampling.seed as u32,
            seed_high: (sampling.seed >> 32) as u32,
            temperature: sampling.temperature_or_zero(),
            reach: (sampling.min_p.ln() * sampling.temperature).abs().min(f32::MAX),
            top_k: sampling.top_k_or_zero(options.vocab) as u32,
            top_p: sampling.top_p,
            repetition: sampling.repetition_penalty,
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
            prompt_len: new.prompt_len as u32,
            biases: sampling.bias.len() as u32,
            suppressed: sampling.suppress.len() as u32,
            suppress_until: new.suppress_until(options) as u32,
            logprobs: sampling.logprobs.map_or(NONE, |count| count as u32),
            is_processed: sampling.processed_logprobs.into(),
        };
        let biases = sampling.bias.iter().copied().chain(sampling.suppress.iter().map(|&token| (token, 0.0)));
        let biases: Vec<_> = biases.map(|(index, score)| Entry { score, index }).collect();
        let history = [&[new.tokens.len() as u32], &new.tokens[..]].concat();
        loaded.write(Buffer::History, row * history_stride(options), &history);
        loaded.write(Buffer::Settings, row, &[settings]);
        loaded.write(Buffer::Biases, row * 2 * MAX_BIASES, &biases);
        if options.embeddings {
            loaded.write(Buffer::PooledFrom, row, &[sampling.pooled_from.unwrap_or(NONE)]);
        }
        Ok(())
    }

    /// Adds a span's pages to its row's tables.
    pub fn map(&mut self, span: &Span, loaded: &Loaded) -> Result<()> {
        let row = span.row.0 as usize;
        let tables = &mut self.states.get_mut(row).context("a span's row does not exist")?.tables;
        let first_new = tables.map(span, &self.options, self.pool_pages)?;
        for group in 0..self.cache_groups {
            let new: Vec<u32> = tables[group][first_new..].iter().map(|page| page.0).collect();
            let table = (row * self.cache_groups + group) * table_stride(&self.options);
            loaded.write(Buffer::Tables, table + first_new, &new);
        }
        Ok(())
    }
}
