//! Tells a head's method from its `config.json`, in its authors' layout or in that of the `speculators` library.

use std::fmt;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::files::Json;

/// The values of `method` in vLLM's `--speculative-config` that name a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadMethod {
    /// The checkpoint's own layer, or Gemma 4's assistant.
    Mtp,
    Eagle3,
    DFlash,
    DSpark,
}

const NAMES: [(&str, HeadMethod); 4] = [
    ("mtp", HeadMethod::Mtp),
    ("eagle3", HeadMethod::Eagle3),
    ("dflash", HeadMethod::DFlash),
    ("dspark", HeadMethod::DSpark),
];

const CLASSES: [(&str, HeadMethod); 11] = [
    ("Gemma4AssistantForCausalLM", HeadMethod::Mtp),
    ("LlamaForCausalLMEagle3", HeadMethod::Eagle3),
    ("Eagle3LlamaForCausalLM", HeadMethod::Eagle3),
    ("Eagle3Qwen3ForCausalLM", HeadMethod::Eagle3),
    ("Eagle3Qwen3vlForCausalLM", HeadMethod::Eagle3),
    ("Eagle3Qwen2_5vlForCausalLM", HeadMethod::Eagle3),
    ("Qwen3Eagle3Model", HeadMethod::Eagle3),
    ("DFlashDraftModel", HeadMethod::DFlash),
    ("Qwen3DSparkModel", HeadMethod::DSpark),
    ("DSparkDraftModel", HeadMethod::DSpark),
    ("Qwen3OmniDSparkModel", HeadMethod::DSpark),
];

/// What the classes of other heads have in their names.
const OTHER_CLASSES: [&str; 4] = ["eagle", "dflash", "dspark", "assistant"];

impl HeadMethod {
    /// vLLM also has a name for each family's MTP, such as `qwen3_next_mtp`.
    pub fn named(name: &str) -> Option<Self> {
        let name = if name.ends_with("_mtp") { "mtp" } else { name };
        NAMES.iter().find(|(own, _)| *own == name).map(|&(_, method)| method)
    }

    /// `None` if the config does not say that it is a head's.
    pub(super) fn of(json: &Json) -> Result<Option<Self>> {
        let key = "speculators_model_type";
        if let Some(name) = json.get::<String>(key)? {
            match Self::named(&name) {
                None | Some(Self::Mtp) => {
                    bail!("{} is `{name}`, but the supported ones are eagle3, dflash and dspark", json.name(key))
                }
                method => return Ok(method),
            }
        }
        let classes: Vec<String> = json.get("architectures")?.unwrap_or_default();
        let class = classes.first().map_or("", String::as_str);
        if let Some(&(_, method)) = CLASSES.iter().find(|(own, _)| *own == class) {
            return Ok(Some(method));
        }
        if OTHER_CLASSES.iter().any(|part| class.to_lowercase().contains(part)) {
            let supported = CLASSES.map(|(class, _)| class).join(", ");
            bail!("{} is `{class}`, but the supported heads are {supported}", json.name("architectures"));
        }
        // EAGLE-3's authors save theirs as a Llama.
        Ok(json.optional_size("draft_vocab_size")?.map(|_| Self::Eagle3))
    }
}

impl fmt::Display for HeadMethod {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(NAMES.iter().find(|(_, method)| method == self).map_or("", |(name, _)| name))
    }
}

/// Whether a folder's config says that it holds a draft head, supported or not.
pub fn is_head(folder: &Path) -> bool {
    Json::read(&folder.join("config.json")).is_ok_and(|json| !matches!(HeadMethod::of(&json), Ok(None)))
}

/// The same config with every setting at its top level.
pub(super) fn flatten(mut json: Json) -> Result<Json> {
    if json.object("transformer_layer_config")?.is_some() {
        // That library's defaults.
        json.set_default("norm_before_residual", true);
        json.set_default("sample_from_anchor", false);
    }
    for key in ["transformer_layer_config", "eagle_config", "dflash_config"] {
        let nested = json.get::<serde_json::Map<String, Value>>(key)?.unwrap_or_default();
        json.fields_mut().extend(nested.into_iter().filter(|(_, value)| !value.is_null()));
    }
    Ok(json)
}
