//! A pooling model on an engine. Each text is a request for one token, whose logits are the text's vector.

use std::sync::Arc;

use anyhow::Result;
use tokmill_engine::{Config, Engine, Error, Prepared, Prompt, Request, SpeculativeConfig, TokenId};
use tokmill_models::Model;
use tokmill_text::Tokenizer;

use super::{BatchSize, PoolOptions, Pooled, Runner, Sequence, StartRunner};
use crate::execution::Residency;
use crate::memory_plan::Planner;
use crate::spec::ModelSpec;

pub struct Decoder {
    pub engine: Engine,
    residency: Residency,
    trailing_padding: Option<TokenId>,
}

impl Decoder {
    pub fn plan<'a>(
        name: &'static str,
        spec: &ModelSpec<'a>,
        model: Model,
        tokenizer: Arc<Tokenizer>,
        trailing_padding: Option<TokenId>,
        planner: &mut Planner<'a>,
    ) -> Result<StartRunner<'a>> {
        let flags = &spec.engine;
        let config = Config {
            max_model_len: flags.max_model_len.map(|_| model.context),
            max_num_seqs: flags.max_num_seqs,
            max_num_batched_tokens: flags.max_num_batched_tokens,
            pages: flags.pages,
            offloaded_weight_bytes: flags.offloaded_weight_bytes,
            prefix_caching: flags.prefix_caching,
            offload_bytes: flags.offload_bytes,
            policy: flags.policy,
            weights: flags.weights,
            kv: flags.kv,
            speculative: SpeculativeConfig { num_speculative_tokens: Some(0), ..SpeculativeConfig::default() },
            max_waiting: flags.max_waiting,
            ..Config::default()
        };
        let prepared = Prepared::of(model, tokenizer, spec.platform, &config);
        let planned = planner.prepared_engine(name, spec.platform, prepared, &config)?;
        Ok(Box::new(move |allocation| {
            let (engine, residency) = planned.start(allocation)?;
            Ok(Runner::Decoder(Self { engine, residency, trailing_padding }))
        }))
    }

    /// The engine keeps a place for the token that it draws.
    pub fn max_tokens(&self) -> usize {
        self.engine.info().max_model_len - 1
    }

    pub fn batch_size(&self) -> BatchSize {
        let info = self.engine.info();
        BatchSize { sequences: info.max_num_seqs, tokens: info.max_num_batched_tokens }
    }

    pub async fn pool(&self, sequences: Vec<Sequence>, options: &PoolOptions) -> Result<Pooled, Error> {
        let prompt = |Sequence { mut ids, .. }: Sequence| {
            ids.truncate(1 + ids.iter().rposition(|&id| Some(id) != self.trailing_padding).unwrap_or(0));
            Prompt { tokens: ids, ..Prompt::default() }
        };
        let guard = self.residency.acquire().await?;
        let request = Request {
            max_tokens: Some(1),
            temperature: 0.0,
            logits: true,
            tenant: options.tenant,
            cache_salt: options.cache_salt.clone(),
            priority: options.priority,
            hold: Some(Arc::new(guard)),
            ..Request::default()
        };
        let generations = self.engine.submit_all(request, sequences.into_iter().map(prompt).collect())?;
        let mut pooled = Pooled::default();
        for mut generation in generations {
            while generation.next().await.transpose()?.is_some() {}
            pooled.vectors.push(generation.record(0).logits.clone());
            pooled.cached_tokens += generation.usage().cached_tokens;
        }
        Ok(pooled)
    }
}
