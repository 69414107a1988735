//! From a model's name to a running engine, for the commands and the Rust API alike.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokmill_engine::Engine;
use tokmill_models::HubOptions;
use tokmill_server::Server;

use crate::platform::{self, PLATFORMS};

pub struct Setup {
    pub platform: Option<String>,
    pub hub: HubOptions,
    pub engine: tokmill_engine::Config,
    pub server: tokmill_server::Config,
}

impl Setup {
    /// For replies that this process reads itself, at whatever pace suits it.
    pub fn in_process(mut self) -> Self {
        self.engine.read_deadline = Duration::MAX;
        self.engine.max_unread_bytes = usize::MAX;
        self
    }

    pub fn load(self) -> Result<Arc<Server>> {
        let platform = platform::choose(PLATFORMS, self.platform.as_deref(), |warning| {
            // A program that embeds the engine may collect no logs, and this must not go unseen.
            if tracing::enabled!(tracing::Level::WARN) {
                tracing::warn!("{warning}");
            } else {
                eprintln!("tokmill: {warning}");
            }
        })?;
        let folder = tokmill_models::resolve(&self.server.model, &self.hub)?;
        Server::new(&folder, self.server, || Engine::start(&folder, platform, &self.engine))
    }
}
