//! Reads vLLM's `--speculative-config`. Drafts change speed alone, so what we lack of it gets a notice and no refusal.

use serde::Deserialize;
use serde_json::{Map, Value};
use tokmill_engine::SpeculativeConfig;

use crate::load::Repository;

/// vLLM's names for drafting from the request's own tokens. It takes some of them as a `model` too.
const LOOKUPS: [&str; 4] = ["ngram", "[ngram]", "ngram_gpu", "suffix"];

#[derive(Clone, Default, Deserialize)]
#[serde(expecting = r#"a JSON object such as {"method": "ngram"}"#)]
pub struct Speculative {
    method: Option<String>,
    model: Option<String>,
    revision: Option<String>,
    num_speculative_tokens: Option<usize>,
    prompt_lookup_min: Option<usize>,
    prompt_lookup_max: Option<usize>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Speculative {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let parsed: Self = serde_json::from_str(text)?;
        let lacks_model = parsed.method.as_deref() == Some("draft_model") && parsed.model.is_none();
        anyhow::ensure!(!lacks_model, "the method draft_model needs a model");
        Ok(parsed)
    }

    pub fn split(self) -> (SpeculativeConfig, Option<Repository>) {
        let Self { num_speculative_tokens, prompt_lookup_min, prompt_lookup_max, revision, .. } = self;
        self.others.keys().for_each(|key| tracing::warn!("{key:?} in --speculative-config has no effect"));
        let model = match self.method.as_deref() {
            None | Some("draft_model") => self.model.filter(|model| !LOOKUPS.contains(&model.as_str())),
            Some(method) => {
                if !LOOKUPS.contains(&method) {
                    tracing::warn!("the speculative method {method:?} is not supported; drafting with ngram instead");
                }
                None
            }
        };
        let config = SpeculativeConfig { num_speculative_tokens, prompt_lookup_min, prompt_lookup_max, model: None };
        (config, model.map(|name| Repository { name, revision }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_drafts_only_if_the_method_allows_it() {
        let model = |text| Speculative::parse(text).unwrap().split().1.map(|model| model.name);
        assert_eq!(model(r#"{"model": "small", "draft_tensor_parallel_size": 1}"#).unwrap(), "small");
        assert_eq!(model(r#"{"method": "draft_model", "model": "small"}"#).unwrap(), "small");
        let lookups = ["{}", r#"{"model": "[ngram]"}"#, r#"{"method": "eagle3", "model": "head"}"#];
        assert_eq!(lookups.map(model), [None, None, None]);
        let wrong = ["ngram", "[]", r#"{"method": "draft_model"}"#, r#"{"num_speculative_tokens": -1}"#];
        assert!(wrong.iter().all(|text| Speculative::parse(text).is_err()));
    }
}
