//! What a model is called, and how its queries are read.

use std::sync::Arc;

use serde_json::{Map, Value};
use tokmill_engine::SamplingDefaults;
use tokmill_fleet::Peers;

use crate::overrides::SamplingOverrides;

/// All but its first two fields are for a text model.
#[derive(Clone, Default)]
pub struct ModelConfig {
    /// The hub name or folder, as the user gave it.
    pub model: String,
    /// What requests may call the model; if there are none, `model`. Replies use the first.
    pub names: Vec<String>,
    /// A template's text or path, in place of the model's.
    pub chat_template: Option<String>,
    /// Requests' own `chat_template_kwargs` override these.
    pub chat_template_kwargs: Map<String, Value>,
    /// These two override what is detected from the template.
    pub tool_call_parser: Option<String>,
    pub reasoning_parser: Option<String>,
    /// In place of the model's `generation_config.json`.
    pub sampling: Option<SamplingDefaults>,
    pub sampling_overrides: SamplingOverrides,
    /// Replies have their experts unless they ask otherwise.
    pub routed_experts: bool,
    /// These three lower the built-in limits on a request.
    pub max_logprobs: Option<usize>,
    pub max_images: Option<usize>,
    pub max_sounds: Option<usize>,
    /// Without them, `kv_transfer_params` is ignored.
    pub peers: Option<Arc<Peers>>,
}

impl ModelConfig {
    pub fn new(model: &str) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    pub fn names(&self) -> &[String] {
        if self.names.is_empty() { std::slice::from_ref(&self.model) } else { &self.names }
    }

    /// Whether a request may call the model this. An empty name is none.
    pub fn is_called(&self, name: &str) -> bool {
        name.is_empty() || self.names().iter().any(|own| own == name)
    }

    pub fn name(&self) -> &str {
        &self.names()[0]
    }
}
