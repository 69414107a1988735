//! Finds the files of a model's adapters, and the base model and chat template of an adapter that is served by itself.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokmill_engine::{AdapterSource, LoraConfig};
use tokmill_frontend::ModelConfig;
use tokmill_models::{AdapterConfig, HubOptions, Usage};

#[derive(Default)]
pub struct LoraSetup {
    pub is_enabled: bool,
    pub modules: Vec<LoraModule>,
    /// All but its adapters.
    pub config: LoraConfig,
}

#[derive(Clone)]
pub struct LoraModule {
    pub name: String,
    /// A folder, or a name on the hub.
    pub root: String,
}

impl LoraSetup {
    /// `own` is the folder of the adapter that MODEL names, if it names one.
    pub fn find(self, served: &ModelConfig, own: Option<PathBuf>, hub: &HubOptions) -> Result<Option<LoraConfig>> {
        if !self.is_enabled && own.is_none() {
            return Ok(None);
        }
        let find = |LoraModule { name, root }| {
            ensure!(!served.names().contains(&name), "{name:?} names both the model and an adapter; rename one");
            let path = tokmill_models::resolve_adapter(&root, &HubOptions { revision: None, ..hub.clone() });
            Ok(AdapterSource { path: path.with_context(|| format!("cannot use the adapter {name:?}"))?, name, root })
        };
        let modules = self.modules.into_iter().map(find).collect::<Result<_>>()?;
        let default = own.map(|path| AdapterSource { name: served.name().into(), root: served.model.clone(), path });
        Ok(Some(LoraConfig { modules, default, ..self.config }))
    }
}

/// The text of the chat template in an adapter's folder that has no tokenizer.
pub fn lone_template(adapter: &Path) -> Result<Option<String>> {
    let [own, settings] = ["chat_template.jinja", "tokenizer_config.json"].map(|file| adapter.join(file));
    if own.exists() {
        return tokmill_text::read_text(&own).map(Some);
    }
    if !settings.exists() {
        return Ok(None);
    }
    #[derive(Deserialize)]
    struct Settings {
        chat_template: Option<String>,
    }
    let read = serde_json::from_str(&tokmill_text::read_text(&settings)?).map(|it: Settings| it.chat_template);
    read.with_context(|| format!("cannot take one chat template from {}; give --chat-template", settings.display()))
}

/// The files of the model that an adapter was trained on.
pub fn find_base(adapter: &Path, hub: &HubOptions, usage: &Usage) -> Result<PathBuf> {
    const REMEDY: &str = "serve the base model, with --lora-modules NAME=ADAPTER";
    let config = AdapterConfig::read(adapter);
    let config = config.with_context(|| format!("cannot use the adapter in {}", adapter.display()))?;
    let name = config.base_model.with_context(|| format!("the adapter has no base_model_name_or_path; {REMEDY}"))?;
    tracing::info!("the adapter's base model is {name:?}");
    let path = tokmill_models::resolve(&name, &HubOptions { revision: config.base_revision, ..hub.clone() }, usage);
    path.with_context(|| format!("cannot use the adapter's base_model_name_or_path; {REMEDY}"))
}
