//! The HTTP server.
//!
//! A request flows one way. The `gate` admits its body; a dialect (`openai`, `responses`, `anthropic`) translates it
//! to a [`Query`]; that is validated into the engine's requests; a `run` parses their tokens into outputs; and the
//! dialect's writer prints those as a stream or as one `reply`.

mod anthropic;
mod constraint;
mod control;
mod error;
mod fields;
mod gate;
mod json;
mod limits;
mod listen;
mod metrics;
mod openai;
mod openapi;
mod query;
mod render;
mod reply;
mod responses;
mod routes;
mod run;
mod sparse;
mod tokenize;

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Map, Value};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokmill_engine::{Engine, SamplingDefaults};
use tokmill_fleet::Peers;
use tokmill_text::{ChatTemplate, Formats};

pub use error::ApiError;
pub use fields::Fields;
pub use json::TextOr;
pub use listen::{bind, listen};
pub use query::{Conversation, Input, Prompt, Query, Validated};

/// How long the errors of failed requests get to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Config {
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
    /// Replies have their experts unless they ask otherwise.
    pub routed_experts: bool,
    /// Without them, `kv_transfer_params` is ignored.
    pub peers: Option<Arc<Peers>>,
    /// If there are none, no key is needed.
    pub api_keys: Vec<String>,
    /// The web origins that may call the server; `*` is all.
    pub allowed_origins: Vec<String>,
    /// Where traces go. Without it, profiling is off.
    pub profile_dir: Option<PathBuf>,
    /// A connection that takes no bytes for this long is closed.
    pub write_deadline: Duration,
    /// How long open requests may run on after a stop.
    pub drain_deadline: Duration,
}

impl Config {
    pub fn new(model: &str) -> Self {
        Self {
            model: model.into(),
            names: Vec::new(),
            chat_template: None,
            chat_template_kwargs: Map::new(),
            tool_call_parser: None,
            reasoning_parser: None,
            sampling: None,
            routed_experts: false,
            peers: None,
            api_keys: Vec::new(),
            allowed_origins: vec!["*".into()],
            profile_dir: None,
            write_deadline: Duration::from_secs(60),
            drain_deadline: Duration::from_secs(25),
        }
    }
}

pub struct Server {
    engine: Engine,
    template: Option<ChatTemplate>,
    formats: Formats,
    config: Config,
    created: u64,
    large_bodies: Arc<Semaphore>,
}

impl Server {
    /// Reads the chat template first, so that a mistake in it shows before the weights load.
    pub fn new(
        folder: &Path,
        mut config: Config,
        start_engine: impl FnOnce() -> anyhow::Result<Engine>,
    ) -> anyhow::Result<Arc<Self>> {
        let template = ChatTemplate::load(folder, config.chat_template.as_deref())?;
        let formats =
            Formats::new(template.as_ref(), config.tool_call_parser.as_deref(), config.reasoning_parser.as_deref())?;
        if let Some(folder) = &config.profile_dir {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        if config.names.is_empty() {
            config.names.push(config.model.clone());
        }
        let large_bodies = Arc::new(Semaphore::new(limits::LARGE_BODIES_AT_ONCE));
        let engine = start_engine()?;
        config.peers.iter().try_for_each(|peers| peers.start(&engine))?;
        Ok(Arc::new(Self { engine, template, formats, config, created: run::unix_time(), large_bodies }))
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    fn name(&self) -> &str {
        &self.config.names[0]
    }

    /// Serves until `stop`, and then lets open requests finish. It is an error if the engine dies.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let end = async {
            tokio::select! {
                () = stop => tracing::info!("stopping: waiting for open requests"),
                _ = self.engine.dead() => {}
            }
        };
        let drained = listen::accept(listener, routes::router(self.clone())?, self.config.write_deadline, end).await;
        let mut drained = pin!(drained);
        let clean = tokio::select! {
            biased;
            _ = self.engine.dead() => false,
            waited = timeout(self.config.drain_deadline, &mut drained) => waited.is_ok(),
        };
        let health = self.engine.health();
        self.engine.shutdown();
        if !clean {
            timeout(LAST_WORDS, drained).await.ok();
        }
        Ok(health?)
    }
}
