//! The engine's settings, and their checks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokmill_models::{Generation as SamplingDefaults, Model};
use tokmill_program::shard::Split;
use tokmill_program::{Op, Program, TokenId};
use tokmill_runtime::{Batching, Device, Feature, Options, Platform, Precision, Routing, Runner, Slots};
use tokmill_scheduler::{CacheChange, CacheGroups, Scheduler};
use tokmill_text::Tokenizer;

use super::lora::LoraConfig;
use super::sparse::SparseConfig;
use super::speculative::SpeculativeConfig;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// In order of arrival; priorities are ignored.
    #[default]
    Fcfs,
    /// Lowest priority first, then in order of arrival.
    Priority,
}

#[derive(Clone, Debug)]
pub struct Config {
    /// Changes to the model's `config.json`.
    pub hf_overrides: tokmill_models::ConfigOverrides,
    /// No request brings embeddings, though the model has a vision tower.
    pub language_model_only: bool,
    /// The most tokens that one embedding of a request stands in for.
    pub longest_embedding: usize,
    /// A folder or a GGUF file whose tokenizer replaces the model's.
    pub tokenizer: Option<std::path::PathBuf>,
    /// Unset, it is the model's context, or the longest sequence that the KV pool serves if that is less.
    pub max_model_len: Option<usize>,
    /// Unset, it is what suits the device.
    pub max_num_seqs: Option<usize>,
    /// Unset, it is what suits the device.
    pub max_num_batched_tokens: Option<usize>,
    /// The size of the KV pool, in 16 tokens of all layers: that is a page for each cache group. A recurrent model
    /// gets pages for one state and one snapshot on top. Unset, it is fitted to `memory_share`.
    pub pages: Option<usize>,
    pub memory_share: f64,
    /// Of the weights, to be kept in host memory.
    pub offloaded_weight_bytes: usize,
    /// Pack bf16 weights into fewer bits, where the platform can.
    pub lossless_weights: bool,
    pub prefix_caching: bool,
    /// Host memory, in bytes, for pages that leave the prefix cache.
    pub offload_bytes: usize,
    /// The same for pages on their way to or from another worker. Without it, there are no such transfers.
    pub transfer_bytes: Option<usize>,
    /// Gets what enters and leaves the prefix cache, in numbered batches. A batch that finds it full is dropped.
    pub cache_watcher: Option<tokio::sync::mpsc::Sender<(u64, Vec<CacheChange>)>>,
    pub policy: Policy,
    /// Decides the seeds of requests that bring none.
    pub seed: Option<u64>,
    pub weights: Precision,
    pub kv: Precision,
    pub sparse: SparseConfig,
    pub speculative: SpeculativeConfig,
    /// With it, requests may have adapters.
    pub lora: Option<LoraConfig>,
    /// Allows [`crate::Engine::control`].
    pub sleep_mode: bool,
    /// Requests may ask which experts their tokens went to. `sleep_mode` allows that too.
    pub routed_experts: bool,
    /// Report the distribution that a token was drawn from, not the model's own.
    pub processed_logprobs: bool,
    /// How many requests may be open beyond `max_num_seqs`.
    pub max_waiting: usize,
    /// A request waits for its reader, without a row or pages, when this much of its output is unread.
    pub max_unread_bytes: usize,
    /// The engine is dead when a step takes this long.
    pub step_deadline: Duration,
    /// How the platform spreads a runner over devices.
    pub split: Split,
    /// The runners to compile, each with a scheduler and a cache of its own. The limits here are those of each.
    pub replicas: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            hf_overrides: Default::default(),
            language_model_only: false,
            longest_embedding: 0,
            tokenizer: None,
            max_model_len: None,
            max_num_seqs: None,
            max_num_batched_tokens: None,
            pages: None,
            memory_share: 0.9,
            offloaded_weight_bytes: 0,
            lossless_weights: false,
            prefix_caching: true,
            offload_bytes: 0,
            transfer_bytes: None,
            cache_watcher: None,
            policy: Policy::Fcfs,
            seed: None,
            weights: Precision::Auto,
            kv: Precision::Auto,
            sparse: SparseConfig::default(),
            speculative: SpeculativeConfig::default(),
            lora: None,
            sleep_mode: false,
            routed_experts: false,
            processed_logprobs: false,
            max_waiting: 8192,
            max_unread_bytes: 64 << 20,
            step_deadline: Duration::from_secs(300),
            split: Split { ranks: 1, expert_parallel: false },
            replicas: 1,
        }
    }
}

/// The figures that a running engine works with.
#[derive(Clone, Debug)]
pub struct Info {
    pub device: String,
    /// The limits below are those of each.
    pub replicas: usize,
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    pub max_num_batched_tokens: usize,
    /// As in [`Config::pages`].
    pub pages: usize,
    /// Ids from this one up are refused, and never drawn.
    pub vocab: usize,
    pub eos: Vec<TokenId>,
    /// Front ends apply these to the fields that a request leaves unset.
    pub generation: SamplingDefaults,
    pub sparse_layers: Vec<usize>,
    pub sleep_mode: bool,
    /// Present if requests may ask for their experts.
    pub routing: Option<Routing>,
}

/// How many token ids a prompt may use.
pub(crate) fn usable_vocab(model: &Model, tokenizer: &Tokenizer) -> usize {
    // Whisper's timestamps are tokens that older tokenizers lack.
    let has_source = model.program.source_len() > 0;
    if has_source { model.vocab } else { tokenizer.vocab_size().min(model.vocab) }
}

impl Config {
    /// Checks the settings, and fills the unset ones from the model and the device.
    pub(crate) fn options(
        &self,
        model: &Model,
        tokenizer: &Tokenizer,
        platform: &dyn Platform,
        device: &Device,
    ) -> Result<Options> {
        let batching = platform.batching(device, &model.program);
        let vocab = usable_vocab(model, tokenizer);
        let logits = if model.is_pooled { model.program.width(model.program.output()) } else { vocab };
        // Far above any real setting, and low enough that no platform's sizes overflow.
        for (flag, value, most) in [
            ("--max-model-len", self.max_model_len, usize::MAX),
            ("--max-num-seqs", self.max_num_seqs, 1 << 16),
            ("--max-num-batched-tokens", self.max_num_batched_tokens, 1 << 24),
            ("--num-gpu-blocks-override", self.pages, 1 << 24),
        ] {
            let value = value.unwrap_or(1);
            ensure!(value > 0, "{flag} is 0; it must be at least 1");
            ensure!(value <= most, "{flag} is {value}; it must be at most {most}");
        }
        self.split.check(&model.program)?;
        ensure!(
            self.replicas == 1 || self.cache_watcher.is_none(),
            "--kv-events-config describes one cache, and --data-parallel-size makes several; run a server for each replica"
        );
        let Self { memory_share, weights, kv, .. } = *self;
        ensure!(
            memory_share > 0.0 && memory_share <= 1.0,
            "--gpu-memory-utilization is {memory_share}; it must be above 0 and at most 1"
        );
        let context = model.context;
        let wanted = self.max_model_len.unwrap_or(context);
        ensure!(
            wanted <= context,
            "--max-model-len is {wanted}, but the model's context is {context} tokens; lower it"
        );
        let rows = self.max_num_seqs.unwrap_or(batching.rows.min(self.max_num_batched_tokens.unwrap_or(usize::MAX)));
        let step_tokens = self.max_num_batched_tokens.unwrap_or(batching.step_tokens.max(rows));
        ensure!(
            rows <= step_tokens,
            "--max-num-batched-tokens is {step_tokens}; it must be at least --max-num-seqs, {rows}"
        );
        let batching = Batching::new(rows, batching.picks.clamp(rows, step_tokens), step_tokens);
        let mut options = Options {
            memory_share,
            offloaded_bytes: self.offloaded_weight_bytes as u64,
            weights,
            lossless_weights: self.lossless_weights,
            kv,
            sparsity: self.sparse.load(&model.program, wanted)?,
            drafter: self.speculative.drafter(model, tokenizer, vocab, platform)?,
            cache_groups: platform.features().contains(&Feature::CacheGroups),
            most_drafts: 0,
            updatable: self.sleep_mode,
            records_experts: self.sleep_mode || self.routed_experts,
            embeddings: model.takes_embeddings && !self.language_model_only,
            placeholder: model.placeholder,
            adapters: self.lora.as_ref().map(|lora| lora.limits(0)).transpose()?,
            ..Options::new(batching, wanted, logits)
        };
        // A step has room for one whole embedding beside the decodes of the other rows, even if all its tokens are scored.
        let least = rows - 1 + self.whole_embeddings(&options, &model.program);
        if self.max_num_batched_tokens.is_some_and(|asked| asked < least) {
            tracing::warn!(
                "--max-num-batched-tokens is raised to {least}: a step of this model must hold a whole picture beside \
                 --max-num-seqs decodes; --language-model-only avoids that"
            );
        }
        options.batching = Batching::new(rows, batching.picks.max(least), step_tokens.max(least));
        if let Some(drafter) = &options.drafter {
            options.most_drafts = self.speculative.tokens(drafter);
        }
        let has_experts = model.program.ops().iter().any(|op| matches!(op, Op::Route { .. }));
        ensure!(
            !(self.routed_experts && has_experts) || options.routing(&model.program).is_some(),
            "--enable-return-routed-experts needs a model whose layers all route to as many experts; leave it out"
        );
        options.require(&model.program, platform)?;
        if self.moves_pages() {
            Feature::Moves.require(platform)?;
        }
        Ok(options)
    }

    /// The most tokens of an embedding, if no span may end inside one. Otherwise 0.
    pub(crate) fn whole_embeddings(&self, options: &Options, program: &Program) -> usize {
        if options.keeps_embeddings_whole(program) { self.longest_embedding.min(options.context) } else { 0 }
    }

    fn moves_pages(&self) -> bool {
        self.offload_bytes > 0 || self.transfer_bytes.is_some()
    }

    /// Gives the runner and the scheduler the host memory that pages move to, if any is asked for.
    pub(crate) fn add_slots(
        &self,
        runner: &mut dyn Runner,
        scheduler: &mut Scheduler,
    ) -> Result<Option<Arc<dyn Slots>>> {
        if !self.moves_pages() {
            return Ok(None);
        }
        let offloads = self.offload_bytes > 0;
        let bytes = self.offload_bytes.saturating_add(self.transfer_bytes.unwrap_or(0));
        let setting = if offloads { "--kv-offloading-size" } else { "kv_buffer_size" };
        let slots = runner
            .add_slots(bytes.max(1))
            .with_context(|| format!("cannot keep {bytes} bytes of pages; lower {setting}"))?;
        ensure!(slots.count() >= 2, "{bytes} bytes do not hold two pages of {}; raise {setting}", slots.page_bytes());
        scheduler.add_slots(slots.count(), offloads);
        Ok(Some(slots))
    }

    /// The longest sequence to accept, such that any accepted request fits in a pool of `pages` by itself.
    pub(crate) fn fit_context(&self, context: usize, groups: &CacheGroups, pages: usize) -> Result<usize> {
        let held = groups.longest_sequence(pages, context);
        if held < context {
            let flag = if self.pages.is_some() { "--num-gpu-blocks-override" } else { "--gpu-memory-utilization" };
            ensure!(held > 0, "no memory is left for the KV cache; raise {flag}");
            ensure!(
                self.max_model_len.is_none(),
                "--max-model-len is {context}, but the KV cache holds {held} tokens; lower it, or raise {flag}"
            );
            tracing::warn!(
                "the KV cache limits the context to {held} of the model's {context} tokens; {flag} raises it"
            );
        }
        Ok(held)
    }
}
