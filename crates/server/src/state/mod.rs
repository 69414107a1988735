//! What the handlers share: the server's settings, and its models.

mod models;
mod store;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::extract::{FromRequest, Request};
use tokmill_frontend::pooling::PoolingFrontend;
use tokmill_frontend::{Frontend, unix_time};
use tokmill_models::HubOptions;
use tokmill_stages::Stages;

pub use self::models::{Purpose, Served, Task, check_name, check_name_or_adapter};
pub use self::store::{Store, Stored, Stores};
use crate::http::auth::{self, Keys};
use crate::http::error::{ApiError, Result};
use crate::http::origins::Origins;
use crate::http::tls::Tls;
use crate::http::upload::{Upload, Uploads};
use crate::limits;

#[derive(Clone)]
pub struct Config {
    /// If there are none, no key is needed.
    pub api_keys: Vec<String>,
    /// The web origins that may call the server; `*` is all. Unset, they are local ones, or all if there are keys.
    pub allowed_origins: Option<Vec<String>>,
    /// The hosts that pictures may be fetched from.
    pub media_domains: Vec<String>,
    /// With it, the server speaks HTTPS alone.
    pub tls: Option<Tls>,
    /// Where traces go. Without it, profiling is off.
    pub profile_dir: Option<PathBuf>,
    /// Turns on the routes that load and unload adapters, and says how they reach the hub.
    pub adapter_updates: Option<HubOptions>,
    /// The memory for stored responses, which the keys share equally.
    pub stored_bytes: usize,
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
            tls: None,
            profile_dir: None,
            adapter_updates: None,
            stored_bytes: 256 << 20,
            read_deadline: Duration::from_secs(60),
            write_deadline: Duration::from_secs(300),
            drain_deadline: Duration::from_secs(25),
        }
    }
}

pub struct Server {
    pub(crate) stages: Stages,
    pub(crate) served: Vec<Served>,
    pub(crate) text: Option<Arc<Frontend>>,
    /// In the order of `served`.
    pub(crate) pooling: Vec<Arc<PoolingFrontend>>,
    pub(crate) config: Config,
    /// Unix time.
    pub(crate) created: u64,
    pub(crate) keys: Keys,
    pub(crate) origins: Arc<Origins>,
    pub(crate) uploads: Uploads,
    pub(crate) responses: Stores,
}

impl Server {
    /// Checks all that it can first, so that a mistake shows before the weights load.
    pub fn new(
        served: Vec<Served>,
        config: Config,
        start: impl FnOnce() -> anyhow::Result<Stages>,
    ) -> anyhow::Result<Arc<Self>> {
        for (index, model) in served.iter().enumerate() {
            // No name would mend two models for one task but pooling, which `start` refuses.
            let others = || served[..index].iter().filter(|it| it.task() != model.task() || it.task() == Task::Pool);
            let is_taken = |name: &&String| others().any(|other| other.config.names().contains(name));
            if let Some(name) = model.config.names().iter().find(is_taken) {
                anyhow::bail!("two models are named {name:?}; give each its own served-model-name");
            }
        }
        let text = served.iter().find(|model| model.task() == Task::Text);
        let text =
            text.map(|model| Frontend::load(&model.path, model.config.clone(), &config.media_domains)).transpose()?;
        let keys = Keys::new(&config.api_keys)?;
        let origins = Origins::new(config.allowed_origins.as_deref(), !config.api_keys.is_empty())?;
        if let Some(folder) = &config.profile_dir {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        let stages = start()?;
        let text = text.map(|finish| finish(&stages)).transpose()?;
        let mut pooling = Vec::new();
        for (model, pooler) in served.iter().filter(|model| model.task() == Task::Pool).zip(&stages.poolers) {
            pooling.push(PoolingFrontend::new(&model.path, model.config.clone(), pooler.clone())?.into());
        }
        let server = Self {
            pooling,
            stages,
            served,
            text,
            keys,
            origins,
            uploads: Uploads::new(limits::UPLOADED_BYTES, config.read_deadline),
            responses: Stores::new(config.stored_bytes, config.api_keys.len()),
            config,
            created: unix_time(),
        };
        let adapters = server.adapters().map(|adapters| adapters.list()).unwrap_or_default();
        if let Some(taken) = adapters.iter().find(|adapter| server.has_model(&adapter.name)) {
            anyhow::bail!("{:?} names both a model and an adapter; rename one", taken.name);
        }
        Ok(Arc::new(server))
    }

    /// Present if it has the routes that load and unload adapters.
    pub(crate) fn adapter_updates(&self) -> Option<&HubOptions> {
        self.adapters().and(self.config.adapter_updates.as_ref())
    }

    pub fn stages(&self) -> &Stages {
        &self.stages
    }
}

impl FromRequest<Arc<Server>> for Upload {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let takes_attachments = server.text.as_ref().is_some_and(|text| text.takes_attachments());
        let limit = if takes_attachments { limits::MEDIA_BODY_BYTES } else { limits::BODY_BYTES };
        let tenant = auth::tenant(request.extensions());
        let mut upload = server.uploads.receive(request.into_body(), limit).await?;
        upload.tenant = tenant;
        upload.without_lone_surrogates().await
    }
}
