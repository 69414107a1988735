//! `--override-generation-config`: a server's own defaults for sampling.

use serde::Deserialize;
use tokmill_engine::{Error, Request};

use crate::query::Fields;

/// They come after a request's own fields, and before the model's defaults.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct SamplingOverrides {
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    skip_special_tokens: Option<bool>,
    /// As in vLLM, this one also bounds what a request asks for.
    max_new_tokens: Option<usize>,
}

impl SamplingOverrides {
    /// Refuses the values that would make every request fail.
    pub fn check(&self) -> Result<(), Error> {
        if self.max_new_tokens == Some(0) {
            return Err(Error::invalid("max_new_tokens", "max_new_tokens is 0; it must be at least 1"));
        }
        if self.top_k.is_some_and(|top_k| top_k < -1) {
            return Err(Error::invalid("top_k", "top_k must be at least 1, or 0 or -1 to keep all tokens"));
        }
        let usual = Request::default();
        let request = Request {
            temperature: self.temperature.unwrap_or(usual.temperature),
            top_p: self.top_p.unwrap_or(usual.top_p),
            min_p: self.min_p.unwrap_or(usual.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(usual.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(usual.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(usual.frequency_penalty),
            ..usual
        };
        request.check_sampling()
    }

    pub(crate) fn apply(&self, fields: &mut Fields) {
        fields.temperature = fields.temperature.or(self.temperature);
        fields.top_k = fields.top_k.or(self.top_k);
        fields.top_p = fields.top_p.or(self.top_p);
        fields.min_p = fields.min_p.or(self.min_p);
        fields.repetition_penalty = fields.repetition_penalty.or(self.repetition_penalty);
        fields.presence_penalty = fields.presence_penalty.or(self.presence_penalty);
        fields.frequency_penalty = fields.frequency_penalty.or(self.frequency_penalty);
        fields.skip_special_tokens = fields.skip_special_tokens.or(self.skip_special_tokens);
        if let Some(limit) = self.max_new_tokens {
            fields.max_tokens = Some(fields.max_tokens.map_or(limit, |asked| asked.min(limit)));
        }
    }
}
