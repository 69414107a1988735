//! What a running request owns on the device, and what the host keeps of it.

use anyhow::Result;
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::sparse::Sparse;
use tokmill_runtime::{AdapterSlot, Admission, Coordinates, Embedding, MAX_BIASES, Options, PageTables, Span};

use super::patches::Writer;
use crate::abi::{Bias, NONE, RowTables, Settings};
use crate::launch::Decoder;

#[derive(Clone, Default)]
pub struct HostRow {
    pub tables: PageTables,
    pub prompt_len: usize,
    pub sparse: Option<Sparse>,
    /// Those that later spans need.
    pub embeddings: Vec<Embedding>,
    pub coordinates: Coordinates,
    pub adapter: Option<AdapterSlot>,
    /// Its draws depend on its earlier tokens.
    pub is_penalised: bool,
    pub wants_logprobs: bool,
    pub wants_experts: bool,
    pub wants_logits: bool,
    /// The drafts of its latest span, or `None` before its first. A later span moves back by at most this much.
    pub unsure: Option<usize>,
}

impl HostRow {
    pub fn admit(new: Admission, decoder: &Decoder, options: &Options, writer: &mut Writer) -> Result<Self> {
        new.check(options)?;
        let tables = &decoder.scratch.step.rows;
        let suppress_until = new.suppress_until(options) as u32;
        let (row, sampling, stride) = (new.row.0 as usize, new.sampling, tables.table_stride as usize);
        let narrow = |count: usize| count.try_into().unwrap_or(u32::MAX);
        let mut settings = Settings {
            seed: sampling.seed,
            temperature: sampling.temperature_or_zero(),
            top_k: sampling.top_k_or_zero(options.vocab) as u32,
            top_p: sampling.top_p,
            log_min_p: sampling.min_p.ln(),
            repetition: sampling.repetition_penalty,
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
            prompt_len: new.prompt_len as u32,
            biases: sampling.bias.len() as u32,
            suppressed: sampling.suppress.len() as u32,
            suppress_until,
            pooled_from: sampling.pooled_from.unwrap_or(NONE),
            logprobs: sampling.logprobs.map_or(NONE, |count| count as u32),
            processed: sampling.processed_logprobs.into(),
            adapter: new.adapter.map_or(NONE, |slot| slot.0),
            ..Settings::default()
        };
        if let Some(sparse) = &sampling.sparse {
            (settings.policy, settings.stateful) = (sparse.policy as u32, sparse.stateful.into());
            (settings.first_pages, settings.last_pages) = (narrow(sparse.first), narrow(sparse.last));
            let kept = |place| sparse.kept(0, place * PAGE_TOKENS).unwrap_or(0) as u32;
            writer.write(tables.budgets.at(row * stride), &(0..stride).map(kept).collect::<Vec<_>>())?;
        }
        let biases: Vec<Bias> = sampling.bias.iter().map(|&(token, value)| Bias { token, value }).collect();
        writer.write(tables.history.at(row * tables.context as usize), &new.tokens)?;
        writer.write(tables.lengths.at(row), &[new.tokens.len() as u32])?;
        writer.write(tables.settings.at(row), &[settings])?;
        writer.write(tables.biases.at(row * MAX_BIASES), &biases)?;
        writer.write(tables.suppress.at(row * MAX_BIASES), &sampling.suppress)?;
        let (wants_logprobs, sparse) = (sampling.logprobs.is_some(), sampling.sparse);
        Ok(Self {
            tables: PageTables::new(decoder.caches.groups.len()),
            prompt_len: new.prompt_len,
            sparse,
            coordinates: Coordinates::new(&new.embeddings),
            embeddings: new.embeddings,
            adapter: new.adapter,
            is_penalised: [settings.repetition, settings.presence, settings.frequency] != [1.0, 0.0, 0.0],
            wants_logprobs,
            wants_experts: sampling.experts,
            wants_logits: sampling.logits,
            unsure: None,
        })
    }

    /// Adds a span's pages to the row's tables. The pool has `pages`.
    pub fn map(
        &mut self,
        span: &Span,
        tables: &RowTables,
        options: &Options,
        pages: usize,
        writer: &mut Writer,
    ) -> Result<()> {
        let first = self.tables.map(span, options, pages)?;
        self.embeddings.retain(|embedding| embedding.positions.end > span.start);
        for group in 0..self.tables.groups() {
            let new: Vec<u32> = self.tables[group][first..].iter().map(|page| page.0).collect();
            writer.write(tables.group(group).at(span.row.0 as usize * tables.table_stride as usize + first), &new)?;
        }
        Ok(())
    }

    /// How many pages a position keeps, unless it reads them all.
    pub fn kept(&self, position: usize) -> Option<usize> {
        self.sparse.as_ref()?.kept(self.prompt_len, position)
    }
}
