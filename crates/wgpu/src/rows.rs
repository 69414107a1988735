//! Writes what a running request owns on the device: its tokens, its page table and its sampling settings.

use anyhow::{Context, Result, ensure};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::sampler::GREEDY_BELOW;
use tokmill_runtime::{Admission, MAX_BIASES, MAX_TOP_LOGPROBS, Options, Span};

use crate::abi::{Entry, NONE, Settings};
use crate::gpu::Gpu;
use crate::load::Loaded;
use crate::plan::Buffer;

/// A row's length, and then its tokens.
pub fn history_stride(options: &Options) -> usize {
    1 + options.context
}

pub fn table_stride(options: &Options) -> usize {
    options.context.div_ceil(PAGE_TOKENS)
}

pub fn mask_words(options: &Options) -> usize {
    options.vocab.div_ceil(32)
}

pub struct Rows {
    options: Options,
    pool_pages: usize,
    /// The length of each row's page table, once it has had a request.
    mapped: Vec<Option<usize>>,
}

impl Rows {
    pub fn new(options: &Options, pool_pages: usize) -> Self {
        Self { options: options.clone(), pool_pages, mapped: vec![None; options.batching.rows] }
    }

    pub fn admit(&mut self, new: &Admission, gpu: &Gpu, Loaded { buffers, .. }: &Loaded) -> Result<()> {
        let (row, sampling, options) = (new.row.0 as usize, &new.sampling, &self.options);
        ensure!((1..=options.context).contains(&new.tokens.len()), "row {row} is empty, or longer than the context");
        ensure!(sampling.bias.len().max(sampling.suppress.len()) <= MAX_BIASES, "row {row} has too many biases");
        *self.mapped.get_mut(row).context("there is no such row")? = Some(0);
        let settings = Settings {
            seed_low: sampling.seed as u32,
            seed_high: (sampling.seed >> 32) as u32,
            temperature: if sampling.temperature < GREEDY_BELOW { 0.0 } else { sampling.temperature },
            reach: (sampling.min_p.ln() * sampling.temperature).abs().min(f32::MAX),
            top_k: if sampling.top_k < options.vocab { sampling.top_k as u32 } else { 0 },
            top_p: sampling.top_p,
            repetition: sampling.repetition_penalty,
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
            prompt_len: new.prompt_len as u32,
            biases: sampling.bias.len() as u32,
            suppressed: sampling.suppress.len() as u32,
            suppress_until: new.prompt_len.saturating_add(sampling.min_tokens).min(options.context) as u32,
            logprobs: sampling.logprobs.map_or(NONE, |count| count.min(MAX_TOP_LOGPROBS) as u32),
            is_processed: sampling.processed_logprobs.into(),
        };
        let biases = sampling.bias.iter().copied().chain(sampling.suppress.iter().map(|&token| (token, 0.0)));
        let biases: Vec<_> = biases.map(|(index, score)| Entry { score, index }).collect();
        let history = [&[new.tokens.len() as u32], &new.tokens[..]].concat();
        gpu.write(&buffers[&Buffer::History], row * history_stride(options), &history);
        gpu.write(&buffers[&Buffer::Settings], row, &[settings]);
        gpu.write(&buffers[&Buffer::Biases], row * 2 * MAX_BIASES, &biases);
        Ok(())
    }

    /// Adds a span's pages to its row's table.
    pub fn map(&mut self, span: &Span, gpu: &Gpu, Loaded { buffers, .. }: &Loaded) -> Result<()> {
        let (row, stride) = (span.row.0 as usize, table_stride(&self.options));
        let mapped = self.mapped.get_mut(row).and_then(Option::as_mut).context("a span's row has no request")?;
        let (first, new) = (*mapped, span.new_pages.iter().map(|page| page.0).collect::<Vec<_>>());
        *mapped += new.len();
        let has_pages = (span.end().div_ceil(PAGE_TOKENS)..=stride).contains(mapped);
        let fits = span.end() + span.picks.min(1) <= self.options.context && span.picks <= span.len;
        ensure!(has_pages && fits, "{span:?} outruns its pages or the context");
        ensure!(new.iter().all(|&page| (page as usize) < self.pool_pages), "{span:?} has a page outside the pool");
        gpu.write(&buffers[&Buffer::Tables], row * stride + first, &new);
        Ok(())
    }
}
