//! From models' names to a running server or frontend.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use tokmill_engine::{Engine, Method};
use tokmill_frontend::pooling::PoolingFrontend;
use tokmill_frontend::{Frontend, ModelConfig};
use tokmill_models::{HubOptions, Usage};
use tokmill_program::shard::Split;
use tokmill_ranks::{Layout, Ranks, launch_copies};
use tokmill_runtime::{Feature, Platform};
use tokmill_server::{Config, Served, Server};
use tokmill_stages::{Conversion, Kind, ModelSpec, Settings, Stages};

use crate::adapters::{LoraSetup, find_base, lone_template};
use crate::platform::{self, PLATFORMS};

/// Of one model.
pub struct Setup {
    pub platform: Option<String>,
    pub parallel: ParallelSetup,
    pub hub: HubOptions,
    pub tokenizer: Option<Repository>,
    pub draft_model: Option<Repository>,
    pub lora: LoraSetup,
    pub conversion: Conversion,
    pub processor_overrides: Map<String, Value>,
    pub engine: tokmill_engine::Config,
    pub served: ModelConfig,
}

#[derive(Clone, Default)]
pub struct ParallelSetup {
    pub layout: Layout,
    /// Empty unless the program runs under an interpreter.
    pub launcher: Vec<OsString>,
    /// With these, a copy of this program is a rank.
    pub rank_arguments: Vec<String>,
}

/// A folder, a GGUF file, or a name on the hub.
pub struct Repository {
    pub name: String,
    pub revision: Option<String>,
}

/// A model whose files are on this machine, and whose weights have not been read.
pub struct Found {
    pub path: PathBuf,
    pub platform: &'static dyn Platform,
    pub kind: Kind,
    pub conversion: Conversion,
    pub processor_overrides: Map<String, Value>,
    pub engine: tokmill_engine::Config,
    pub served: ModelConfig,
}

impl Setup {
    /// For replies that this process reads itself, at whatever pace suits it.
    pub fn in_process(mut self) -> Self {
        self.engine.max_unread_bytes = usize::MAX;
        self
    }

    /// A text model that is to have several devices gets a platform that has them all.
    pub fn find(self) -> Result<Found> {
        let ParallelSetup { layout, launcher, rank_arguments } = self.parallel.clone();
        ensure!(layout.nodes.own == 0, "only `tokmill serve` can be a node whose --node-rank is above 0");
        let mut found = self.find_files()?;
        if layout.expert_parallel && layout.ranks == 1 {
            tracing::warn!("--enable-expert-parallel has no effect without a --tensor-parallel-size above 1");
        }
        if layout.total() > 1 && found.other_kind().is_none() {
            found.engine.split = Split { ranks: layout.ranks, expert_parallel: layout.expert_parallel };
            found.engine.replicas = layout.replicas;
            let ranks =
                Ranks::new(found.platform, layout, launch_copies(launcher, rank_arguments), found.checkpoints())?;
            found.platform = Box::leak(Box::new(ranks));
        }
        Ok(found)
    }

    /// Runs this node's ranks for the server on the first node, until that stops.
    pub fn run_node(self) -> Result<()> {
        let ParallelSetup { layout, launcher, rank_arguments } = self.parallel.clone();
        let found = self.find_files()?.for_text()?;
        tokmill_ranks::run_node(
            &launch_copies(launcher, rank_arguments),
            &layout,
            found.platform.name(),
            &found.checkpoints(),
        )
    }

    fn find_files(mut self) -> Result<Found> {
        let named = self.platform.as_deref();
        // A mistake should not wait for a download.
        let chosen = platform::choose(PLATFORMS, named, None, drop)?;
        self.parallel.layout.check(chosen)?;
        let usage = Usage { overrides: self.engine.hf_overrides.clone(), conversion: self.conversion, drafts: false };
        let mut path = tokmill_models::resolve(&self.served.model, &self.hub, &usage)?;
        let own_adapter = tokmill_models::is_adapter(&path).then(|| path.clone());
        if let Some(adapter) = &own_adapter {
            path = find_base(adapter, &self.hub, &usage)?;
        }
        let kind = match Kind::of(&path, &self.engine.hf_overrides, self.conversion)? {
            Kind::Vision if self.served.max_images == Some(0) => Kind::Text,
            kind => kind,
        };
        self.engine.language_model_only = kind == Kind::Text;
        self.check_replacements(kind)?;
        ensure!(
            matches!(kind, Kind::Text | Kind::Vision) || !self.lora.is_enabled && own_adapter.is_none(),
            "LoRA adapters (--enable-lora) need a model that writes text; merge the adapter into {}",
            path.display()
        );
        // Trainers save the tokenizer and the chat template that they used.
        if let Some(folder) = own_adapter.as_ref().filter(|_| self.tokenizer.is_none()) {
            if tokmill_models::has_tokenizer(folder) {
                self.engine.tokenizer = Some(folder.clone());
            } else if self.served.chat_template.is_none() {
                self.served.chat_template = lone_template(folder)?;
            }
        }
        self.engine.lora = self.lora.find(&self.served, own_adapter, &self.hub)?;
        if let Some(Repository { name, revision }) = self.tokenizer {
            // The model's own repository is read at the model's revision, unless another is named.
            let revision = revision.or_else(|| self.hub.revision.clone().filter(|_| name == self.served.model));
            let folder = tokmill_models::resolve_tokenizer(&name, &HubOptions { revision, ..self.hub.clone() });
            self.engine.tokenizer = Some(folder.context("cannot use --tokenizer")?);
        }
        let needs = match kind {
            Kind::Vision | Kind::Whisper | Kind::ZImage => Some(Feature::Encoders),
            Kind::Pooling => Some(Feature::Pooling),
            Kind::Text | Kind::Voice => None,
        };
        let platform = platform::choose(PLATFORMS, named, needs, |warning| {
            // A program that embeds the engine may collect no logs, and this must not go unseen.
            if tracing::enabled!(tracing::Level::WARN) {
                tracing::warn!("{warning}");
            } else {
                writeln!(std::io::stderr(), "tokmill: {warning}").ok();
            }
        })?;
        let is_head = matches!(self.engine.speculative.method, Some(Method::Head(_)));
        let is_used = !is_head || Feature::DraftHead.require(platform).is_ok();
        if let Some(Repository { name, revision }) = self.draft_model.filter(|_| is_used) {
            let usage = Usage { conversion: Conversion::Generate, drafts: true, ..Usage::default() };
            let path = tokmill_models::resolve(&name, &HubOptions { revision, ..self.hub }, &usage);
            self.engine.speculative.model = Some(path.context("the draft model cannot be used")?);
        }
        Ok(Found {
            kind,
            conversion: self.conversion,
            path,
            platform,
            processor_overrides: self.processor_overrides,
            engine: self.engine,
            served: self.served,
        })
    }

    /// `--tokenizer` and `--hf-overrides` reach only a pooling model, and the decoder of a text model.
    fn check_replacements(&self, kind: Kind) -> Result<()> {
        let model = &self.served.model;
        let is_of_text = matches!(kind, Kind::Text | Kind::Vision | Kind::Pooling);
        ensure!(
            is_of_text || matches!(self.conversion, Conversion::Auto | Conversion::Generate),
            "--runner, --convert and --task can make only a model of text pool, and {model} is not one"
        );
        ensure!(is_of_text || self.tokenizer.is_none(), "--tokenizer needs a text model, and {model} is not one");
        let overrides = &self.engine.hf_overrides;
        ensure!(is_of_text || overrides.0.is_empty(), "--hf-overrides needs a text model, and {model} is not one");
        if let Some(key) = overrides.key_beyond_decoder().filter(|_| kind == Kind::Vision) {
            bail!(
                "--hf-overrides has {key}, but for a model that takes pictures it can change only the text decoder; \
                 put the key inside text_config, or edit config.json"
            );
        }
        Ok(())
    }

    /// A text model without its vision encoder, whose engine is therefore never parked.
    pub fn load(mut self) -> Result<Arc<Frontend>> {
        ensure!(
            self.lora.modules.is_empty(),
            "only `serve` and `run-batch` can choose among --lora-modules; give the adapter as MODEL"
        );
        self.served.max_images = Some(0);
        let Found { path, platform, engine, served, .. } = self.find()?.for_text()?;
        let finish = Frontend::load(engine.tokenizer.as_ref().unwrap_or(&path), served, &[])?;
        finish(&Engine::start(&path, platform, &engine)?.into())
    }

    /// An embedder, a reranker or a classifier, alone on its device.
    pub fn load_pooling(self) -> Result<PoolingFrontend> {
        let found = self.find()?;
        let model = &found.served.model;
        ensure!(
            found.kind == Kind::Pooling,
            "{model} is not an embedder, a reranker or a classifier; a text model needs `Options::convert`"
        );
        let settings = Settings { memory_share: found.engine.memory_share, ..Settings::default() };
        let (Served { path, config, .. }, spec) = found.split();
        PoolingFrontend::new(&path, config, Stages::start(&[spec], settings)?.poolers.remove(0))
    }
}

impl Found {
    pub(crate) fn split(self) -> (Served, ModelSpec<'static>) {
        let Self { path, platform, kind, conversion, processor_overrides, engine, served } = self;
        let template_path = engine.tokenizer.clone().unwrap_or_else(|| path.clone());
        (
            Served { path: template_path, kind, config: served },
            ModelSpec { path, kind, conversion, processor_overrides, platform, engine },
        )
    }

    /// The model's, and any drafter's.
    fn checkpoints(&self) -> Vec<PathBuf> {
        [&self.path].into_iter().chain(&self.engine.speculative.model).cloned().collect()
    }

    /// What it is, unless it is a text model.
    pub fn other_kind(&self) -> Option<&'static str> {
        match self.kind {
            Kind::Text | Kind::Vision => None,
            Kind::Whisper => Some("a model that transcribes speech"),
            Kind::Voice => Some("a voice"),
            Kind::ZImage => Some("a model that makes pictures"),
            Kind::Pooling => Some("an embedder, a reranker or a classifier"),
        }
    }

    pub fn for_text(self) -> Result<Self> {
        match self.other_kind() {
            Some(kind) => {
                let otherwise =
                    if self.kind == Kind::Pooling { ", or --runner generate if it can also chat" } else { "" };
                bail!("{} is {kind}, and this needs a text model; use `tokmill serve`{otherwise}", self.served.model)
            }
            None => Ok(self),
        }
    }
}

/// Loads the models with all their stages. They all have the same share of memory, which is for all of them together.
pub fn start(models: Vec<Found>, config: Config, max_image_pixels: Option<usize>) -> Result<Arc<Server>> {
    let settings = Settings { memory_share: models[0].engine.memory_share, max_image_pixels };
    let (served, specs): (_, Vec<_>) = models.into_iter().map(Found::split).unzip();
    Server::new(served, config, || Stages::start(&specs, settings))
}
