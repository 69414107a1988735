//! Serves models as chains of stages, in one process.
//!
//! A stage is one of three kinds of engine. The text [`Engine`] is the autoregressive one. The other two are a `Stage`
//! over an encoder, whose work takes one pass, or in diffusion many. A model's own chain is an `async` function, so a
//! stage gets no more work than the next one takes, and dropping the future cancels it everywhere.
//!
//! | Service | Stages |
//! |---|---|
//! | [`Chat`] | [`Vision`] if the model has it, then the engine |
//! | [`Transcriber`] | An encoder, then an engine |
//! | [`Speaker`] | A voice |
//! | [`Painter`] | A text encoder, a denoiser, a VAE |

mod chat;
mod memory;
mod painter;
mod plan;
mod speaker;
mod stage;
mod transcriber;
mod turns;
mod vision;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::FutureExt;
use futures_util::future::select_all;
use tokmill_engine::{Config, Engine, Error};
pub use tokmill_models::parts::{Kind, language_code};
use tokmill_runtime::Platform;

pub use self::chat::Chat;
pub use self::painter::{MAX_STEPS, Painter, Painting};
use self::plan::Planner;
pub use self::speaker::Speaker;
use self::stage::Life;
pub use self::stage::StageStats;
pub use self::transcriber::{Segment, Transcriber, Transcript, TranscriptionOptions};
pub use self::vision::{Glimpse, MAX_PICTURES, Vision};

/// One model to serve.
pub struct Member<'a> {
    /// As [`tokmill_models::resolve`] gave it.
    pub path: PathBuf,
    /// A voice runs on the CPU, whatever this is.
    pub platform: &'a dyn Platform,
    /// For its autoregressive stage, if it has one.
    pub engine: Config,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Of each device, for all its stages together.
    pub memory_share: f64,
    /// The largest picture that can be asked for.
    pub max_painted_pixels: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { memory_share: Config::default().memory_share, max_painted_pixels: 2048 * 2048 }
    }
}

/// The services of one process.
#[derive(Clone, Default)]
pub struct Stages {
    pub chat: Option<Arc<Chat>>,
    pub transcriber: Option<Arc<Transcriber>>,
    pub speaker: Option<Arc<Speaker>>,
    pub painter: Option<Arc<Painter>>,
    life: Arc<Life>,
}

/// A text model alone, with all the memory that it was given.
impl From<Engine> for Stages {
    fn from(engine: Engine) -> Self {
        Self { chat: Some(Chat::alone(engine).into()), ..Self::default() }
    }
}

impl Stages {
    /// Reads every model before any takes memory, so that each device can be divided among its stages.
    pub fn start(members: &[Member], settings: Settings) -> Result<Self> {
        let kinds = members.iter().map(|member| Kind::of(&member.path)).collect::<Result<Vec<_>>>()?;
        if let ([Member { path, platform, engine }], [Kind::Text]) = (members, &kinds[..]) {
            return Engine::start(path, *platform, &Config { memory_share: settings.memory_share, ..engine.clone() })
                .map(Self::from);
        }
        let (mut planner, mut stages) = (Planner::default(), Self::default());
        let (mut chat, mut transcriber, mut painter) = (None, None, None);
        for (member, kind) in members.iter().zip(kinds) {
            ensure!(
                !member.engine.sleep_mode,
                "--enable-sleep-mode is for a text model that takes no pictures and is served alone"
            );
            let is_second = match kind {
                Kind::Text | Kind::Vision => chat.replace(Chat::plan(member, kind, &mut planner)?).is_some(),
                Kind::Whisper => transcriber.replace(Transcriber::plan(member, &mut planner)?).is_some(),
                Kind::Voice => stages.speaker.replace(Speaker::load(&member.path, &stages.life)?.into()).is_some(),
                Kind::ZImage => {
                    painter.replace(Painter::plan(member, settings.max_painted_pixels, &mut planner)?).is_some()
                }
            };
            ensure!(
                !is_second,
                "{} does the same job as a model before it; serve one of each kind",
                member.path.display()
            );
        }
        let site = planner.divide(settings.memory_share, stages.life.clone())?;
        stages.chat = chat.map(|start| start(&site)).transpose()?.map(Arc::new);
        stages.transcriber = transcriber.map(|start| start(&site)).transpose()?.map(Arc::new);
        stages.painter = painter.map(|start| start(&site)).transpose()?.map(Arc::new);
        Ok(stages)
    }

    /// The chat's first.
    pub fn engines(&self) -> impl Iterator<Item = &Engine> {
        self.chat.iter().map(|chat| &chat.engine).chain(self.transcriber.iter().map(|it| it.engine()))
    }

    /// Of the stages that are not engines.
    pub fn stats(&self) -> Vec<StageStats> {
        self.life.stats()
    }

    /// Whether every stage takes requests.
    pub fn health(&self) -> Result<(), Error> {
        self.life.health().and(self.engines().try_for_each(Engine::health))
    }

    /// Resolves if any stage fails for good.
    pub async fn dead(&self) -> Error {
        select_all(self.engines().map(|engine| engine.dead().boxed()).chain([self.life.dead().boxed()])).await.0
    }

    /// Fails the open requests, and refuses new ones.
    pub fn shutdown(&self) {
        self.life.end(Error::ShuttingDown);
        self.engines().for_each(Engine::shutdown);
    }
}

/// For work that would hold up other requests' tasks.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
