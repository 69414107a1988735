//! The keys of a file's own architecture, such as `llama.block_count`, by the rest of their names.

use std::ops::Deref;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokmill_gguf::{Header, quote};

use crate::files::Json;

pub const KV_HEADS: &str = "attention.head_count_kv";
pub const MLP_WIDTH: &str = "feed_forward_length";
/// The layers at the end that are a draft head, and no part of the model.
pub const DRAFT_LAYERS: &str = "nextn_predict_layers";

pub struct Keys<'a> {
    header: &'a Header,
    /// Those that have one value, or the same for every layer.
    settings: Json,
    /// Tells whether some tensor's name ends so.
    pub has_tensor: &'a dyn Fn(&str) -> bool,
}

impl<'a> Keys<'a> {
    pub fn new(header: &'a Header, architecture: &str, has_tensor: &'a dyn Fn(&str) -> bool) -> Self {
        let mut keys =
            Self { header, settings: Json::within(&header.settings, &format!("{architecture}.")), has_tensor };
        // Granite 4 without Mamba layers is stored as a plain Granite, but keeps the hybrid's list.
        if let Some(heads) = keys.shared_by_all_layers(KV_HEADS) {
            keys.settings.set(KV_HEADS, heads);
        }
        keys
    }

    fn shared_by_all_layers(&self, key: &str) -> Option<f64> {
        let (first, others) = self.list(key)?.split_first()?;
        others.iter().all(|other| other == first).then_some(*first).filter(|&value| value > 0.0)
    }

    /// The keys that have a list of values, and no one value that stands for it.
    pub fn lists(&self) -> impl Iterator<Item = &str> {
        let prefix = self.name("");
        self.header
            .lists
            .keys()
            .filter_map(move |key| key.strip_prefix(&prefix))
            .filter(|&key| !self.settings.keys().any(|single| single == key))
    }

    pub fn list(&self, key: &str) -> Option<&[f64]> {
        self.header.numbers(&self.name(key)).ok().filter(|list| !list.is_empty())
    }

    /// A layer's entry, if the key has a list, or else its one value.
    pub fn of_layer(&self, key: &str, layer: usize) -> Result<usize> {
        let Some(list) = self.list(key) else { return self.size(key) };
        list.get(layer).map(|&size| size as usize).with_context(|| format!("{} lacks layer {layer}", self.name(key)))
    }

    /// A positive number. Writers put 0 for what a model does not have.
    pub fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        self.get::<f64>(key)?.filter(|&number| number != 0.0).map(|_| self.positive(key)).transpose()
    }

    pub fn nonzero_size(&self, key: &str) -> Result<Option<usize>> {
        self.nonzero(key)?.map(|_| self.size(key)).transpose()
    }

    pub fn vocab(&self) -> Result<usize> {
        Ok(self.header.texts("tokenizer.ggml.tokens")?.len())
    }

    pub fn head_dim(&self) -> Result<usize> {
        let usual = self.size("embedding_length")? / self.size("attention.head_count")?;
        Ok(self.optional_size("attention.key_length")?.unwrap_or(usual))
    }

    /// As a config has it.
    pub fn rope_scaling(&self) -> Result<Value> {
        let factor = self.nonzero("rope.scaling.factor")?.or(self.nonzero("rope.scale_linear")?).unwrap_or(1.0);
        let key = "rope.scaling.type";
        Ok(match self.get::<String>(key)?.as_deref().unwrap_or("linear") {
            "none" => Value::Null,
            "linear" => json!({"rope_type": "linear", "factor": factor}),
            "yarn" => json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": self.nonzero_size("rope.scaling.original_context_length")?,
                "beta_fast": self.optional_positive("rope.scaling.yarn_beta_fast")?,
                "beta_slow": self.optional_positive("rope.scaling.yarn_beta_slow")?,
                "truncate": self.get::<bool>("rope.scaling.yarn_truncate")?,
            }),
            kind => bail!("{} is {}, but the supported kinds are none, linear and yarn", self.name(key), quote(kind)),
        })
    }

    /// Refuses a key that has none of these values. True counts as 1.
    pub fn only(&self, key: &str, values: &[f64]) -> Result<()> {
        let Some(value) = self.get::<Value>(key)? else { return Ok(()) };
        let number = value.as_f64().or(value.as_bool().map(f64::from));
        let is_neutral = number.is_some_and(|number| values.contains(&number));
        ensure!(is_neutral, "{} is {:.64}, which is not supported", self.name(key), value.to_string());
        Ok(())
    }
}

impl Deref for Keys<'_> {
    type Target = Json;

    fn deref(&self) -> &Json {
        &self.settings
    }
}
