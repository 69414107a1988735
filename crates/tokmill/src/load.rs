//! From a model's name to a running engine, for the commands and the Rust API alike.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokmill_engine::Engine;
use tokmill_models::HubOptions;
use tokmill_server::Server;

use crate::platform::{self, PLATFORMS};

pub struct Setup {
    pub platform: Option<String>,
    pub hub: HubOptions,
    pub draft_model: Option<DraftModel>,
    pub engine: tokmill_engine::Config,
    pub server: tokmill_server::Config,
}

/// A folder, a GGUF file, or a name on the hub.
pub struct DraftModel {
    pub name: String,
    pub revision: Option<String>,
}

impl Setup {
    /// For replies that this process reads itself, at whatever pace suits it.
    pub fn in_process(mut self) -> Self {
        self.engine.read_deadline = Duration::MAX;
        self.engine.max_unread_bytes = usize::MAX;
        self
    }

    pub fn load(mut self) -> Result<Arc<Server>> {
        let platform = platform::choose(PLATFORMS, self.platform.as_deref(), |warning| {
            // A program that embeds the engine may collect no logs, and this must not go unseen.
            if tracing::enabled!(tracing::Level::WARN) {
                tracing::warn!("{warning}");
            } else {
                eprintln!("tokmill: {warning}");
            }
        })?;
        let path = tokmill_models::resolve(&self.server.model, &self.hub)?;
        if let Some(DraftModel { name, revision }) = self.draft_model {
            let path = tokmill_models::resolve(&name, &HubOptions { revision, ..self.hub });
            self.engine.speculative.model = Some(path.context("the draft model cannot be used")?);
        }
        Server::new(&path, self.server, || Engine::start(&path, platform, &self.engine))
    }
}
