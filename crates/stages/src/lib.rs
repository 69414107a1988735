//! Serves models as chains of stages, in one process.
//!
//! A stage is one of three kinds of engine. The text [`Engine`] is the autoregressive one. The other two are a `Stage`
//! over an encoder, whose work takes one pass, or in diffusion many. A model's own chain is an `async` function, so a
//! stage gets no more work than the next one takes, and dropping the future cancels it everywhere.
//!
//! | Service | Stages |
//! |---|---|
//! | [`Chat`] | A [`VisionEncoder`] if the model has one, then the engine |
//! | [`Transcriber`] | An encoder, then an engine, then an aligner if words are to be timed |
//! | [`Synthesizer`] | A voice |
//! | [`ImageGenerator`] | A text encoder, a denoiser, a VAE |
//! | [`Pooler`] | An encoder, or an engine if the model is read at its last token |
//!
//! Imports run one way: `services` has each model's chain, `memory_plan` divides a device among the stages, and
//! `execution` runs them.

mod execution;
mod memory_plan;
mod services;
mod spec;
mod threads;

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::FutureExt;
use futures_util::future::select_all;
use tokmill_engine::{Config, Engine, Error};
pub use tokmill_models::parts::{Conversion, Kind, language_code};

pub use self::execution::StageStats;
use self::execution::Supervisor;
use self::memory_plan::Planner;
pub use self::services::chat::{Chat, MAX_PICTURES, PreparedPicture, VisionEncoder};
pub use self::services::image_generator::{ImageGenerator, ImageOptions};
pub use self::services::pooler::{PoolOptions, Pooled, Pooler, Sequence};
pub use self::services::synthesizer::Synthesizer;
pub use self::services::transcriber::{Segment, Transcriber, Transcript, TranscriptionOptions, Word};
pub use self::spec::{ModelSpec, Settings};

/// The services of one process.
#[derive(Clone, Default)]
pub struct Stages {
    pub chat: Option<Arc<Chat>>,
    pub transcriber: Option<Arc<Transcriber>>,
    pub synthesizer: Option<Arc<Synthesizer>>,
    pub image_generator: Option<Arc<ImageGenerator>>,
    /// In the order of their specs.
    pub poolers: Vec<Arc<Pooler>>,
    supervisor: Arc<Supervisor>,
}

/// A text model alone, with all the memory that it was given.
impl From<Engine> for Stages {
    fn from(engine: Engine) -> Self {
        Self { chat: Some(Chat::alone(engine).into()), ..Self::default() }
    }
}

impl Stages {
    /// Reads every model before any takes memory, so that each device can be divided among its stages.
    pub fn start(specs: &[ModelSpec], settings: Settings) -> Result<Self> {
        if let [spec @ ModelSpec { kind: Kind::Text, .. }] = specs {
            let config = Config { memory_share: settings.memory_share, ..spec.engine.clone() };
            return Engine::start(&spec.path, spec.platform, &config).map(Self::from);
        }

        let mut stages = Self::default();
        let mut planner = Planner::default();
        // Planning a service gives a function that starts it.
        let mut chat = None;
        let mut transcriber = None;
        let mut image_generator = None;
        let mut poolers = Vec::new();
        for spec in specs {
            ensure!(
                !spec.engine.sleep_mode || matches!(specs, [ModelSpec { kind: Kind::Vision, .. }]),
                "--enable-sleep-mode is for a text model that is served alone"
            );
            let is_second = match spec.kind {
                Kind::Text | Kind::Vision => chat.replace(Chat::plan(spec, &mut planner)?).is_some(),
                Kind::Whisper => transcriber.replace(Transcriber::plan(spec, &mut planner)?).is_some(),
                Kind::Voice => {
                    let synthesizer = Synthesizer::load(&spec.path, &stages.supervisor)?;
                    stages.synthesizer.replace(synthesizer.into()).is_some()
                }
                Kind::ZImage => {
                    let start = ImageGenerator::plan(spec, settings.max_image_pixels, &mut planner)?;
                    image_generator.replace(start).is_some()
                }
                Kind::Pooling => {
                    poolers.push(Pooler::plan(spec, poolers.len(), &mut planner)?);
                    false
                }
            };
            ensure!(
                !is_second,
                "{} does the same job as a model before it; serve one of each kind",
                spec.path.display()
            );
        }

        let allocation = planner.divide(settings.memory_share, stages.supervisor.clone())?;
        stages.chat = chat.map(|start| start(&allocation)).transpose()?.map(Arc::new);
        stages.transcriber = transcriber.map(|start| start(&allocation)).transpose()?.map(Arc::new);
        stages.image_generator = image_generator.map(|start| start(&allocation)).transpose()?.map(Arc::new);
        for start in poolers {
            stages.poolers.push(start(&allocation)?.into());
        }
        Ok(stages)
    }

    /// The chat's, the transcriber's, and then those of the poolers that have one.
    pub fn engines(&self) -> impl Iterator<Item = &Engine> {
        let chat = self.chat.iter().map(|chat| &chat.engine);
        let poolers = self.poolers.iter().filter_map(|pooler| pooler.engine());
        chat.chain(self.transcriber.iter().map(|it| it.engine())).chain(poolers)
    }

    /// Of the stages that are not engines.
    pub fn stats(&self) -> Vec<StageStats> {
        self.supervisor.stats()
    }

    /// Whether every stage takes requests.
    pub fn health(&self) -> Result<(), Error> {
        self.supervisor.health().and(self.engines().try_for_each(Engine::health))
    }

    /// Resolves if any stage fails for good.
    pub async fn dead(&self) -> Error {
        let engines = self.engines().map(|engine| engine.dead().boxed());
        let (error, ..) = select_all(engines.chain([self.supervisor.dead().boxed()])).await;
        error
    }

    /// Fails the open requests, and refuses new ones.
    pub fn shutdown(&self) {
        self.supervisor.stop(Error::ShuttingDown);
        self.engines().for_each(Engine::shutdown);
    }
}
