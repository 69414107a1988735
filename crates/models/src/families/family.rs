//! What a family's file declares.

use anyhow::Result;
use tokmill_program::Value;

use crate::config::{Config, TensorNames};
use crate::files::Json;
use crate::layers::Builder;

pub struct Family {
    /// The `model_type` in `config.json`.
    pub name: &'static str,
    /// An object of what transformers assumes in this family for the keys that a config leaves out. A key that other
    /// families refuse, such as `logits_scaling`, is allowed by being here.
    pub defaults: fn() -> serde_json::Value,
    /// Emits the whole forward pass, and returns the logits.
    pub build: fn(&Config, &mut Builder) -> Result<Value>,
}

/// A model that holds a family's decoder beside other parts.
pub struct Multimodal {
    /// The `model_type` in `config.json`.
    pub name: &'static str,
    /// From the whole config to that of the decoder alone.
    pub text_config: fn(Json) -> Result<Json>,
    pub tensors: TensorNames,
}

/// A `text_config`, with the keys that the whole model's config decides for it.
pub fn nested_text_config(whole: &Json, is_tied_by_default: bool) -> Result<Json> {
    let mut text = whole.require_object("text_config")?;
    text.set("tie_word_embeddings", whole.get("tie_word_embeddings")?.unwrap_or(is_tied_by_default));
    if let Some(scheme) = whole.get::<serde_json::Value>("quantization_config")? {
        text.set("quantization_config", scheme);
    }
    // These describe the text model that it was trained from.
    text.set("architectures", ());
    text.set("eos_token_id", whole.ids("eos_token_id")?);
    Ok(text)
}
