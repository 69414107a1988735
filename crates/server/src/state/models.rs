//! The models of a server: what they are called, and which one does a route's task.

use std::path::PathBuf;
use std::sync::Arc;

use axum::http::StatusCode;
use tokmill_frontend::{Frontend, ModelConfig, shorten};
use tokmill_stages::{ImageGenerator, Kind, Synthesizer, Transcriber};

use super::Server;
use crate::http::error::{ApiError, Result};

/// A request need not name its model.
pub fn check_name(config: &ModelConfig, asked: Option<&str>) -> Result<()> {
    match asked.filter(|asked| !asked.is_empty() && !config.names().iter().any(|name| name == asked)) {
        Some(asked) => Err(unknown(asked, &format!("This server has `{}` for this route.", config.name()))),
        None => Ok(()),
    }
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

/// A server has at most one model for each.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Text,
    Transcribe,
    Speak,
    GenerateImages,
}

impl Task {
    /// What it is, and its main route.
    pub(crate) fn description(self) -> [&'static str; 2] {
        match self {
            Self::Text => ["writes text", "/v1/chat/completions"],
            Self::Transcribe => ["transcribes speech", "/v1/audio/transcriptions"],
            Self::Speak => ["speaks", "/v1/audio/speech"],
            Self::GenerateImages => ["makes pictures", "/v1/images/generations"],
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

    fn offer(&self) -> String {
        let each =
            self.served.iter().map(|model| format!("`{}` at {}", model.config.name(), model.task().description()[1]));
        format!("This server has {}.", each.collect::<Vec<_>>().join(", "))
    }
}
