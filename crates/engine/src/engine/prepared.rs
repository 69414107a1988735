//! A model with its settings checked, before it takes any of the device's memory.

use std::path::Path;
use std::sync::Arc;
use std::thread;

use anyhow::{Result, anyhow};
use tokmill_models::Model;
use tokmill_program::TokenId;
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::{Device, Options, Platform, Unavailable};
use tokmill_scheduler::CacheGroups;
use tokmill_text::Tokenizer;

use crate::adapters::Adapters;
use crate::error::catch_panic;
use crate::settings::{Config, Info, usable_vocab};
use crate::step_loop::Companion;

/// The shortest context that is worth serving, if none is asked for and the model's own is longer.
const LEAST_CONTEXT: usize = 8192;

pub struct Prepared {
    pub(crate) model: Model,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) device: Device,
    pub(crate) options: Options,
    pub(crate) config: Config,
    pub(crate) adapters: Option<Arc<Adapters>>,
    /// What sleeps and takes new weights along with the engine.
    pub companion: Option<Arc<dyn Companion>>,
}

impl Prepared {
    pub fn new(path: &Path, platform: &dyn Platform, config: &Config) -> Result<Self> {
        // Checking the weights, building a large tokenizer and starting a GPU driver each take a good part of a second.
        let (model, tokenizer, device) = thread::scope(|scope| {
            let model = scope.spawn(|| catch_panic(|| tokmill_models::load_with(path, &config.hf_overrides)));
            let tokenizer = scope.spawn(|| catch_panic(|| load_tokenizer(config.tokenizer.as_deref().unwrap_or(path))));
            let device = platform.probe();
            (model.join().expect("panics are caught"), tokenizer.join().expect("panics are caught"), device)
        });
        let mut model = model?;
        let (tokenizer, ends) = tokenizer?;
        let tokenizer = Arc::new(tokenizer);
        model.eos.extend(ends);
        model.eos.sort_unstable();
        model.eos.dedup();
        Self::on_device(model, tokenizer, platform, device, config)
    }

    /// The same for a model that has been loaded already.
    pub fn of(model: Model, tokenizer: Arc<Tokenizer>, platform: &dyn Platform, config: &Config) -> Result<Self> {
        Self::on_device(model, tokenizer, platform, platform.probe(), config)
    }

    fn on_device(
        model: Model,
        tokenizer: Arc<Tokenizer>,
        platform: &dyn Platform,
        device: Result<Device, Unavailable>,
        config: &Config,
    ) -> Result<Self> {
        let device = device.map_err(|why| anyhow!("cannot use {}: {}; {}", platform.name(), why.reason, why.remedy))?;
        let mut options = config.options(&model, &tokenizer, platform, &device)?;
        let read_adapters = |lora| Adapters::new(lora, model.checkpoint.base_model(&model.program)).map(Arc::new);
        let adapters = config.lora.as_ref().map(read_adapters).transpose()?;
        options.adapters = adapters.as_ref().map(|adapters| adapters.limits());
        let state = platform.state_pages(&model.program, &options)?;
        options.state = state;
        let groups = options.caches(&model.program).groups.len();
        options.pages = config.pages.map(|blocks| blocks * groups + state.working + state.snapshot);
        Ok(Self { model, tokenizer, device, options, config: config.clone(), adapters, companion: None })
    }

    /// The longest sequence, if the pool allows it.
    pub fn context(&self) -> usize {
        self.options.context
    }

    /// What it takes with the smallest pool that will do, and no head that was not asked for.
    pub fn least_bytes(&self, platform: &dyn Platform) -> Result<u64> {
        let context = self.config.max_model_len.unwrap_or(self.options.context.min(LEAST_CONTEXT));
        let plain = self.without_unasked_head();
        platform.runner_bytes(&self.model.program, plain.as_ref().unwrap_or(&self.options), self.pages_for(context))
    }

    fn pages_for(&self, context: usize) -> usize {
        self.options.pages.unwrap_or(self.cache_groups().pages_for(context) + self.options.state.snapshot + 1)
    }

    /// `None` if there is no such head.
    fn without_unasked_head(&self) -> Option<Options> {
        let Some(Drafter::Head(_, lookup)) = self.options.drafter else { return None };
        let plain = || Options { drafter: Some(Drafter::Lookup(lookup)), ..self.options.clone() };
        self.config.speculative.is_unnamed().then(plain)
    }

    /// A head that was not asked for may neither stop the start nor shorten the context.
    pub(super) fn fit_head(&mut self, platform: &dyn Platform) -> Result<()> {
        let Some(plain) = self.without_unasked_head().filter(|_| self.device.total_memory > 0) else { return Ok(()) };
        let needed = platform.runner_bytes(&self.model.program, &self.options, self.pages_for(self.options.context))?;
        // A pool of a set size was allowed only its least bytes.
        let share = if self.options.pages.is_some() { self.config.memory_share } else { self.options.memory_share };
        if needed > (self.device.total_memory as f64 * share) as u64 {
            let flag = if self.options.pages.is_some() { "--num-gpu-blocks-override" } else { "--max-model-len" };
            tracing::warn!(
                "the checkpoint's MTP layer is left unused: it does not fit beside the KV cache; lower {flag}, or \
                 raise --gpu-memory-utilization"
            );
            self.options = plain;
        }
        Ok(())
    }

    fn cache_groups(&self) -> CacheGroups {
        CacheGroups::new(&self.options.caches(&self.model.program).groups, self.options.batching.step_tokens)
            .with_state(self.options.state)
            .with_whole_embeddings(self.config.whole_embeddings(&self.options, &self.model.program))
    }

    /// What an engine works with if its pool has this many pages.
    pub(super) fn info(&self, pages: usize) -> Result<Info> {
        let Self { model, tokenizer, device, options, config, .. } = self;
        let groups = self.cache_groups();
        let mut eos = model.eos.clone();
        eos.extend(tokenizer.eos().filter(|id| !eos.contains(id)));
        let vocab = usable_vocab(model, tokenizer);
        eos.retain(|&id| (id as usize) < vocab);
        Ok(Info {
            device: device.description.clone(),
            replicas: config.replicas,
            max_model_len: config.fit_context(options.context, &groups, pages)?,
            max_num_seqs: options.batching.rows,
            max_num_batched_tokens: options.batching.step_tokens,
            pages: pages.saturating_sub(options.state.working + options.state.snapshot) / groups.count(),
            vocab,
            eos,
            generation: model.generation.clone(),
            sparse_layers: options.sparsity.layers(&model.program),
            sleep_mode: config.sleep_mode,
            routing: options.routing(&model.program),
        })
    }

    /// In place of [`Config::memory_share`], unless the device does not tell its memory.
    pub fn allow(&mut self, bytes: u64) {
        if self.device.total_memory > 0 {
            self.options.memory_share = bytes as f64 / self.device.total_memory as f64;
        }
    }
}

/// With the tokens that end a reply.
fn load_tokenizer(path: &Path) -> Result<(Tokenizer, Vec<TokenId>)> {
    let tokenizer = Tokenizer::load(path)?;
    let ends = tokmill_text::end_tokens(path, &tokenizer);
    Ok((tokenizer, ends))
}
