//! What the Python module needs of this crate: the command, and loading as `serve` does. It is no part of the Rust API.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Map, Value};
use tokmill_frontend::pooling::PoolingFrontend;
use tokmill_frontend::{Frontend, ModelConfig};
use tokmill_models::HubOptions;
use tokmill_server::Served;
use tokmill_stages::{Kind, Settings, Stages};

pub use crate::cli::keywords::UnknownKeyword;
pub use crate::cli::{new_runtime, run as run_command};

/// A trainer may name a new adapter at every step, and nothing unloads the old ones.
const IDLE_ADAPTERS: usize = 16;

pub struct Loaded {
    pub stages: Stages,
    pub reader: Reader,
    /// Where its chat template is.
    pub template_path: PathBuf,
    pub config: ModelConfig,
    pub media_domains: Vec<String>,
    /// For adapters.
    pub hub: HubOptions,
}

/// What takes a model's queries.
pub enum Reader {
    Text(Arc<Frontend>),
    Pooling(Arc<PoolingFrontend>),
}

/// `keywords` name the flags of `serve`, `model` among them. `launcher` starts the command, for a model of several ranks.
pub fn load(keywords: Map<String, Value>, launcher: Vec<OsString>) -> Result<Loaded> {
    let (setup, media_domains) = crate::cli::keywords::parse(keywords)?;
    ensure!(setup.lora.modules.is_empty(), "--lora-modules is for a server; give a LoRARequest with each call");
    let mut setup = setup.in_process();
    setup.parallel.launcher = launcher;
    // One call may bring any number of prompts.
    setup.engine.max_waiting = usize::MAX;
    let adapters = &mut setup.lora.config;
    adapters.max_cpu_loras.get_or_insert(IDLE_ADAPTERS.max(adapters.max_loras.unwrap_or(0)));
    let hub = HubOptions { revision: None, ..setup.hub.clone() };

    let found = setup.find()?;
    let is_pooling = found.kind == Kind::Pooling;
    ensure!(!(is_pooling && found.engine.sleep_mode), "--enable-sleep-mode needs a text model");
    let found = if is_pooling { found } else { found.for_text()? };
    let settings = Settings { memory_share: found.engine.memory_share, ..Settings::default() };
    let (Served { path, config, .. }, spec) = found.split();
    let finish_text = (!is_pooling).then(|| Frontend::load(&path, config.clone(), &media_domains)).transpose()?;
    let stages = Stages::start(&[spec], settings)?;
    let reader = match finish_text {
        Some(finish) => Reader::Text(finish(&stages)?),
        None => Reader::Pooling(PoolingFrontend::new(&path, config.clone(), stages.poolers[0].clone())?.into()),
    };
    Ok(Loaded { stages, reader, template_path: path, config, media_domains, hub })
}
