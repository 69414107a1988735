//! The fields for sampling and stopping, with the model's defaults where they are unset.

use std::collections::BTreeMap;

use tokmill_engine::{Request, TokenId};
use tokmill_text::TextOptions;

use super::sparse;
use crate::Frontend;
use crate::error::{Result, invalid, require, shorten};
use crate::query::{Fields, TextOr, seed};

impl Frontend {
    /// What a query that sets no field gets.
    pub fn default_settings(&self) -> Result<Request> {
        self.settings(&mut Fields::default(), None)
    }

    /// A request with all but its prompt and grammar.
    pub(super) fn settings(&self, fields: &mut Fields, logprobs: Option<usize>) -> Result<Request> {
        self.config.sampling_overrides.apply(fields);
        let info = self.engine.info();
        let defaults = self.config.sampling.as_ref().unwrap_or(&info.generation);
        require!(
            fields.best_of.is_none_or(|best_of| best_of <= fields.n.unwrap_or(1)),
            "best_of",
            "best_of is not supported; ask for n choices with logprobs and pick one"
        );
        if let Some(limit) = self.config.max_logprobs {
            for (field, count) in [("logprobs", logprobs), ("prompt_logprobs", fields.prompt_logprobs)] {
                let count = count.unwrap_or(0);
                require!(count <= limit, field, "{field} is {count}; the server's --max-logprobs is {limit}");
            }
        }
        let top_k = fields.top_k.unwrap_or(defaults.top_k.unwrap_or(0) as i64);
        require!(top_k >= -1, "top_k", "top_k is {top_k}; it must be at least 1, or 0 or -1 to keep all tokens");
        let top_p = fields.top_p.or(defaults.top_p).unwrap_or(1.0);
        // The smallest nucleus is the likeliest token alone.
        let (top_k, top_p) = if top_p == 0.0 { (1, 1.0) } else { (top_k, top_p) };
        let stop = match fields.stop.take() {
            Some(TextOr::Text(stop)) => vec![stop],
            Some(TextOr::List(stops)) => stops,
            None => Vec::new(),
        };
        Ok(Request {
            n: fields.n.unwrap_or(1),
            max_tokens: fields.max_tokens.or(defaults.max_new_tokens),
            min_tokens: fields.min_tokens.unwrap_or(0),
            seed: fields.seed.as_ref().map(seed).transpose()?.flatten(),
            temperature: fields.temperature.or(defaults.temperature).unwrap_or(1.0),
            top_k: top_k.max(0) as usize,
            top_p,
            min_p: fields.min_p.or(defaults.min_p).unwrap_or(0.0),
            repetition_penalty: fields.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0),
            presence_penalty: fields.presence_penalty.unwrap_or(0.0),
            frequency_penalty: fields.frequency_penalty.unwrap_or(0.0),
            logit_bias: logit_bias(fields.logit_bias.take().unwrap_or_default())?,
            logprobs,
            prompt_logprobs: fields.prompt_logprobs,
            ignore_eos: fields.ignore_eos.unwrap_or(false),
            stop_token_ids: fields.stop_token_ids.take().unwrap_or_default(),
            text: TextOptions {
                skip_special_tokens: fields.skip_special_tokens.unwrap_or(true),
                keep: Vec::new(),
                parser: None,
                stop,
                include_stop_str: fields.include_stop_str_in_output.unwrap_or(false),
            },
            allowed_token_ids: fields.allowed_token_ids.take(),
            bad_words: fields.bad_words.take().unwrap_or_default(),
            priority: fields.priority.unwrap_or(0),
            cache_salt: fields.cache_salt.take(),
            tenant: fields.tenant,
            attend: sparse::attend(fields.sparse.take())?,
            experts: fields.return_routed_experts.unwrap_or(self.config.routed_experts && info.routing.is_some()),
            ..Request::default()
        })
    }
}

fn logit_bias(biases: BTreeMap<String, f32>) -> Result<Vec<(TokenId, f32)>> {
    let parse = |(key, bias): (String, f32)| match key.trim().parse() {
        Ok(id) => Ok((id, bias)),
        Err(_) => Err(invalid("logit_bias", format!("logit_bias: {:?} is not a token id", shorten(&key)))),
    };
    biases.into_iter().map(parse).collect()
}
