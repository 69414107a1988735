//! Reads vLLM's `--speculative-config`. Drafts change speed alone, so a key or a method that we lack gets a notice.

use serde::Deserialize;
use serde_json::{Map, Value};
use tokmill_engine::{Method, SpeculativeConfig};
use tokmill_models::HeadMethod;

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
        if let (Some(method), None) = (&parsed.method, &parsed.model) {
            let is_apart = HeadMethod::named(method).is_some_and(|method| method != HeadMethod::Mtp);
            anyhow::ensure!(!is_apart && method != "draft_model", "the method {method} needs a model");
        }
        Ok(parsed)
    }

    pub fn split(self) -> (SpeculativeConfig, Option<Repository>) {
        let Self { num_speculative_tokens, prompt_lookup_min, prompt_lookup_max, revision, .. } = self;
        self.others.keys().for_each(|key| tracing::warn!("{key:?} in --speculative-config has no effect"));
        let names_lookup = self.model.as_deref().is_some_and(|model| LOOKUPS.contains(&model));
        let method = match self.method.as_deref() {
            _ if names_lookup => Some(Method::Lookup),
            None | Some("draft_model") => None,
            Some(name) => Some(HeadMethod::named(name).map(Method::Head).unwrap_or_else(|| {
                if !LOOKUPS.contains(&name) {
                    tracing::warn!("the speculative method {name:?} is not supported; drafting with ngram instead");
                }
                Method::Lookup
            })),
        };
        let model = self.model.filter(|_| method != Some(Method::Lookup));
        let config =
            SpeculativeConfig { method, num_speculative_tokens, prompt_lookup_min, prompt_lookup_max, model: None };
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
        let lookups = ["{}", r#"{"model": "[ngram]"}"#, r#"{"method": "medusa", "model": "head"}"#];
        assert_eq!(model(r#"{"method": "eagle3", "model": "head"}"#).unwrap(), "head");
        assert_eq!(lookups.map(model), [None, None, None]);
        let wrong = [
            "ngram",
            "[]",
            r#"{"method": "draft_model"}"#,
            r#"{"method": "dflash"}"#,
            r#"{"num_speculative_tokens": -1}"#,
        ];
        assert!(wrong.iter().all(|text| Speculative::parse(text).is_err()));
    }
}
