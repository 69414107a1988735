//! The HTTP server.
//!
//! A request flows one way. The `gate` admits its body; a dialect (`openai`, `responses`, `anthropic`) translates it
//! to a [`Query`]; that is validated into the engine's requests; a `run` parses their tokens into outputs; and the
//! dialect's writer prints those as a stream or as one `reply`. Pictures and speech in a conversation are opened on the
//! way, as `attachments`. The routes of the models that do not write text are in `media`.

mod anthropic;
mod attachments;
mod constraint;
mod control;
mod error;
mod fetch;
mod fields;
mod gate;
mod hearing;
mod json;
mod limits;
mod listen;
mod media;
mod metrics;
mod models;
mod narrator;
mod openai;
mod openapi;
mod origins;
mod parameters;
mod query;
mod render;
mod reply;
mod responses;
mod routes;
mod run;
mod sparse;
mod speech;
mod tokenize;
mod unsupported;
mod upload;
mod workers;

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokmill_stages::Stages;

pub use error::ApiError;
pub use fields::Fields;
pub use json::TextOr;
pub use limits::ATTACHED_BYTES;
pub use listen::{bind, listen};
pub use models::{ModelConfig, Served, TextModel};
pub use query::{Conversation, Input, Prompt, Query, Validated};

use crate::fetch::Fetcher;
use crate::gate::Keys;
use crate::hearing::Transcripts;
use crate::models::Job;
use crate::origins::Origins;
use crate::upload::Uploads;
use crate::workers::Workers;

/// How long the errors of failed requests get to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Config {
    /// If there are none, no key is needed.
    pub api_keys: Vec<String>,
    /// The web origins that may call the server; `*` is all. Unset, they are local ones, or all if there are keys.
    pub allowed_origins: Option<Vec<String>>,
    /// The hosts that pictures may be fetched from.
    pub media_domains: Vec<String>,
    /// Where traces go. Without it, profiling is off.
    pub profile_dir: Option<PathBuf>,
    /// A body of which no bytes arrive for this long is refused.
    pub read_deadline: Duration,
    /// A connection that takes no bytes for this long is closed. A client's kernel asks for more only when about
    /// 128 KiB have been read, which takes minutes at the speed of a person's reading.
    pub write_deadline: Duration,
    /// How long open requests may run on after a stop.
    pub drain_deadline: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            allowed_origins: None,
            media_domains: Vec::new(),
            profile_dir: None,
            read_deadline: Duration::from_secs(60),
            write_deadline: Duration::from_secs(300),
            drain_deadline: Duration::from_secs(25),
        }
    }
}

pub struct Server {
    stages: Stages,
    served: Vec<Served>,
    text: Option<Arc<TextModel>>,
    config: Config,
    created: u64,
    keys: Keys,
    origins: Arc<Origins>,
    uploads: Uploads,
    workers: Workers,
    fetcher: Fetcher,
    transcripts: Transcripts,
    turns: Turns,
}

/// What bounds the memory of requests before they reach a stage. [`limits`] explains each.
struct Turns {
    attached_bytes: Semaphore,
    fetches: Arc<Semaphore>,
    decoders: Arc<Semaphore>,
    with_pictures: Arc<Semaphore>,
}

impl Server {
    /// Checks all that it can first, so that a mistake shows before the weights load.
    pub fn new(
        served: Vec<Served>,
        config: Config,
        start: impl FnOnce() -> anyhow::Result<Stages>,
    ) -> anyhow::Result<Arc<Self>> {
        for (index, model) in served.iter().enumerate() {
            // No name would mend two models for one job, which `start` refuses.
            let others = || served[..index].iter().filter(|other| other.job() != model.job());
            let is_taken = |name: &&String| others().any(|other| other.config.names().contains(name));
            if let Some(name) = model.config.names().iter().find(is_taken) {
                anyhow::bail!("two models are named {name:?}; give each its own served-model-name");
            }
        }
        let text = served.iter().find(|model| model.job() == Job::Text).map(TextModel::prepare).transpose()?;
        let keys = Keys::new(&config.api_keys)?;
        let origins = Origins::new(config.allowed_origins.as_deref(), !config.api_keys.is_empty())?;
        let fetcher = Fetcher::new(&config.media_domains)?;
        if let Some(folder) = &config.profile_dir {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        let turns = Turns {
            attached_bytes: Semaphore::new(limits::ATTACHED_BYTES),
            fetches: Semaphore::new(limits::FETCHES_AT_ONCE).into(),
            decoders: Semaphore::new(limits::decoders()).into(),
            with_pictures: Semaphore::new(limits::WITH_PICTURES_AT_ONCE).into(),
        };
        let stages = start()?;
        let text = text.zip(stages.chat.clone()).map(|(finish, chat)| finish(chat)).transpose()?.map(Arc::new);
        Ok(Arc::new(Self {
            stages,
            served,
            text,
            keys,
            origins,
            uploads: Uploads::new(limits::UPLOADED_BYTES, config.read_deadline),
            workers: Workers::new()?,
            config,
            created: run::unix_time(),
            fetcher,
            transcripts: Transcripts::default(),
            turns,
        }))
    }

    pub fn stages(&self) -> &Stages {
        &self.stages
    }

    /// Serves until `stop`, and then lets open requests finish. It is an error if a stage dies.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let end = async {
            tokio::select! {
                () = stop => tracing::info!("stopping: waiting for open requests"),
                _ = self.stages.dead() => {}
            }
        };
        let drained = listen::accept(listener, routes::router(self.clone()), self.config.write_deadline, end).await;
        let mut drained = pin!(drained);
        let clean = tokio::select! {
            biased;
            _ = self.stages.dead() => false,
            waited = timeout(self.config.drain_deadline, &mut drained) => waited.is_ok(),
        };
        let health = self.stages.health();
        self.stages.shutdown();
        if !clean {
            timeout(LAST_WORDS, drained).await.ok();
        }
        Ok(health?)
    }
}
