//! The models of a server: what they are called, and which one does a route's task.

use std::path::PathBuf;
use std::sync::Arc;

use axum::http::StatusCode;
use tokmill_engine::Adapters;
use tokmill_frontend::pooling::PoolingFrontend;
use tokmill_frontend::{Frontend, ModelConfig, shorten};
use tokmill_stages::{ImageGenerator, Kind, Synthesizer, Transcriber};

use super::Server;
use crate::http::error::{ApiError, Result};

/// A request need not name its model.
pub fn check_name(config: &ModelConfig, asked: Option<&str>) -> Result<()> {
    match asked.filter(|asked| !config.is_called(asked)) {
        Some(asked) => Err(unknown(asked, &format!("This server has `{}` for this route.", config.name()))),
        None => Ok(()),
    }
}

/// The same for a text route, whose `model` may also be an adapter.
pub fn check_name_or_adapter(frontend: &Frontend, asked: Option<&str>) -> Result<()> {
    let config = frontend.config();
    let Some(adapters) = frontend.engine().adapters() else { return check_name(config, asked) };
    let Some(asked) = asked.filter(|asked| !config.is_called(asked) && !adapters.has(asked)) else { return Ok(()) };
    Err(unknown(asked, &format!("This server has `{}`, and the adapters that /v1/models lists.", config.name())))
}

fn unknown(asked: &str, known: &str) -> ApiError {
    let message = format!("The model `{}` does not exist. {known}", shorten(asked));
    ApiError { status: StatusCode::NOT_FOUND, ..ApiError::invalid("model", message) }
}

pub struct Served {
    /// Where its chat template is: its own folder or file, or that of its `--tokenizer`.
    pub path: PathBuf,
    pub kind: Kind,
    pub config: ModelConfig,
}

/// A server has at most one model for each, but any number that pool.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Text,
    Transcribe,
    Speak,
    GenerateImages,
    Pool,
}

/// What a route wants of a pooling model.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Embed,
    Score,
    Classify,
    Any,
}

impl Purpose {
    /// How well a model suits it, the best being 0. An embedder scores by cosines, if there is no reranker.
    fn rank(self, model: &PoolingFrontend) -> Option<u8> {
        match (self, model.labels().map(<[_]>::len)) {
            (Self::Any, _) | (Self::Embed, None) | (Self::Score, Some(1)) | (Self::Classify, Some(2..)) => Some(0),
            (Self::Score, None) | (Self::Classify, Some(_)) => Some(1),
            _ => None,
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Embed => "makes embeddings",
            Self::Score => "scores pairs of texts",
            Self::Classify => "classifies",
            Self::Any => Task::Pool.description()[0],
        }
    }
}

impl Task {
    /// What it is, and its main route.
    pub(crate) fn description(self) -> [&'static str; 2] {
        match self {
            Self::Text => ["writes text", "/v1/chat/completions"],
            Self::Transcribe => ["transcribes speech", "/v1/audio/transcriptions"],
            Self::Speak => ["speaks", "/v1/audio/speech"],
            Self::GenerateImages => ["makes pictures", "/v1/images/generations"],
            Self::Pool => ["is an embedder, a reranker or a classifier", "/pooling"],
        }
    }
}

impl Served {
    pub(crate) fn task(&self) -> Task {
        match self.kind {
            Kind::Text | Kind::Vision => Task::Text,
            Kind::Whisper => Task::Transcribe,
            Kind::Voice => Task::Speak,
            Kind::ZImage => Task::GenerateImages,
            Kind::Pooling => Task::Pool,
        }
    }
}

impl Server {
    pub fn text(&self) -> Result<&Arc<Frontend>> {
        self.service(Task::Text, &self.text, None)
    }

    /// These three check the name that a request gave.
    pub(crate) fn transcriber(&self, asked: Option<&str>) -> Result<&Arc<Transcriber>> {
        self.service(Task::Transcribe, &self.stages.transcriber, asked)
    }

    pub(crate) fn synthesizer(&self, asked: Option<&str>) -> Result<&Arc<Synthesizer>> {
        self.service(Task::Speak, &self.stages.synthesizer, asked)
    }

    pub(crate) fn image_generator(&self, asked: Option<&str>) -> Result<&Arc<ImageGenerator>> {
        self.service(Task::GenerateImages, &self.stages.image_generator, asked)
    }

    /// The pooling model with this name, or without one the first that suits the purpose best.
    pub(crate) fn pooling_model(&self, purpose: Purpose, asked: Option<&str>) -> Result<&Arc<PoolingFrontend>> {
        let ranked = self.pooling.iter().filter_map(|model| Some((purpose.rank(model)?, model)));
        let Some((_, best)) = ranked.min_by_key(|(rank, _)| *rank) else {
            let message = format!("No model here {}. {}", purpose.description(), self.offer());
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        };
        let named = asked.and_then(|name| self.pooling_named(name));
        named.map_or_else(|| check_name(best.config(), asked).map(|()| best), Ok)
    }

    pub(crate) fn pooling_named(&self, name: &str) -> Option<&Arc<PoolingFrontend>> {
        self.pooling.iter().find(|model| model.config().names().iter().any(|own| own == name))
    }

    fn service<'a, S>(&self, task: Task, service: &'a Option<S>, asked: Option<&str>) -> Result<&'a S> {
        let Some((service, config)) = service.as_ref().zip(self.config_of(task)) else {
            let message = format!("No model here {}. {}", task.description()[0], self.offer());
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        };
        check_name(config, asked).map(|()| service)
    }

    pub(crate) fn config_of(&self, task: Task) -> Option<&ModelConfig> {
        self.served.iter().find(|model| model.task() == task).map(|model| &model.config)
    }

    pub(crate) fn no_such_model(&self, asked: &str) -> ApiError {
        unknown(asked, &self.offer())
    }

    pub(crate) fn has_sleep_mode(&self) -> bool {
        self.text.as_ref().is_some_and(|text| text.engine().info().sleep_mode)
    }

    /// Adapters do not count.
    pub(crate) fn has_model(&self, name: &str) -> bool {
        self.served.iter().any(|model| model.config.names().iter().any(|own| own == name))
    }

    pub(crate) fn adapters(&self) -> Option<&Adapters> {
        self.text.as_ref()?.engine().adapters()
    }

    fn offer(&self) -> String {
        let route = |model: &Served| match self.pooling_named(model.config.name()).map(|it| it.labels()) {
            None => model.task().description()[1],
            Some(None) => "/v1/embeddings",
            Some(Some([_])) => "/v1/rerank",
            Some(Some(_)) => "/classify",
        };
        let each = self.served.iter().map(|model| format!("`{}` at {}", model.config.name(), route(model)));
        format!("This server has {}.", each.collect::<Vec<_>>().join(", "))
    }
}
