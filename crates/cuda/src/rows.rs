//! What a running request owns on the device, and what the host keeps of it.

use anyhow::{Result, ensure};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::sampler::GREEDY_BELOW;
use tokmill_runtime::sparse::Sparse;
use tokmill_runtime::{Admission, Embedding, MAX_BIASES, Options, PageId, Span};

use crate::abi::{Bias, NONE, RowTables, Settings};
use crate::memory::Arena;
use crate::patches::Writer;

impl RowTables {
    /// `sparse_heads` is the KV heads of a sparse layer, if there is one.
    pub fn lay_out(options: &Options, sparse_heads: Option<usize>, arena: &mut Arena) -> Self {
        let (rows, table_stride) = (options.batching.rows, options.context.div_ceil(PAGE_TOKENS));
        Self {
            count: rows as u32,
            context: options.context as u32,
            table_stride: table_stride as u32,
            history: arena.take(rows * options.context),
            lengths: arena.take(rows),
            pages: arena.take((rows + options.batching.picks * sparse_heads.unwrap_or(0)) * table_stride),
            settings: arena.take(rows),
            biases: arena.take(rows * MAX_BIASES),
            suppress: arena.take(rows * MAX_BIASES),
            budgets: arena.take(sparse_heads.map_or(0, |_| rows * table_stride)),
        }
    }
}

#[derive(Clone, Default)]
pub struct HostRow {
    pub pages: Vec<PageId>,
    pub prompt_len: usize,
    pub sparse: Option<Sparse>,
    /// Those that later spans need.
    pub embeddings: Vec<Embedding>,
    pub wants_logprobs: bool,
    pub wants_experts: bool,
    /// The drafts of its latest span, or `None` before its first. A later span moves back by at most this much.
    pub unsure: Option<usize>,
}

impl HostRow {
    pub fn admit(new: Admission, tables: &RowTables, vocab: usize, writer: &mut Writer) -> Result<Self> {
        let (row, sampling, stride) = (new.row.0 as usize, new.sampling, tables.table_stride as usize);
        ensure!(new.tokens.len() <= tables.context as usize, "row {row} is longer than the context");
        assert!(sampling.bias.len().max(sampling.suppress.len()) <= MAX_BIASES);
        let narrow = |count: usize| count.try_into().unwrap_or(u32::MAX);
        let mut settings = Settings {
            seed: sampling.seed,
            temperature: if sampling.temperature < GREEDY_BELOW { 0.0 } else { sampling.temperature },
            top_k: if sampling.top_k < vocab { sampling.top_k as u32 } else { 0 },
            top_p: sampling.top_p,
            log_min_p: sampling.min_p.ln(),
            repetition: sampling.repetition_penalty,
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
            prompt_len: new.prompt_len as u32,
            biases: sampling.bias.len() as u32,
            suppressed: sampling.suppress.len() as u32,
            suppress_until: narrow(new.prompt_len.saturating_add(sampling.min_tokens)),
            pooled_from: sampling.pooled_from.unwrap_or(NONE),
            logprobs: sampling.logprobs.map_or(NONE, |count| count as u32),
            processed: sampling.processed_logprobs.into(),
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
            pages: Vec::new(),
            prompt_len: new.prompt_len,
            sparse,
            embeddings: new.embeddings,
            wants_logprobs,
            wants_experts: sampling.experts,
            unsure: None,
        })
    }

    /// Adds a span's pages to the row's table.
    pub fn map(&mut self, span: &Span, tables: &RowTables, writer: &mut Writer) -> Result<()> {
        let (stride, mapped) = (tables.table_stride as usize, self.pages.len());
        self.pages.extend(&span.new_pages);
        self.embeddings.retain(|embedding| embedding.positions.end > span.start);
        let fits = (span.end().div_ceil(PAGE_TOKENS)..=stride).contains(&self.pages.len())
            && span.end() + span.picks.min(1) <= tables.context as usize;
        ensure!(fits, "{span:?} outruns its pages or the context");
        let new: Vec<u32> = span.new_pages.iter().map(|page| page.0).collect();
        writer.write(tables.pages.at(span.row.0 as usize * stride + mapped), &new)
    }

    /// How many pages a position keeps, unless it reads them all.
    pub fn kept(&self, position: usize) -> Option<usize> {
        self.sparse.as_ref()?.kept(self.prompt_len, position)
    }
}
