//! The models of a server: what they are called, and which one does a route's job.

use std::path::PathBuf;
use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Map, Value};
use tokmill_engine::{Engine, SamplingDefaults};
use tokmill_fleet::Peers;
use tokmill_stages::{Chat, ImageGenerator, Kind, Synthesizer, Transcriber};
use tokmill_text::{ChatRenderer, ChatTemplate, Formats};

use crate::Server;
use crate::error::{ApiError, Result};
use crate::json::shorten;

/// All but its first two fields are for a text model.
#[derive(Clone, Default)]
pub struct ModelConfig {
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
    /// These three lower the built-in limits on a request.
    pub max_logprobs: Option<usize>,
    pub max_pictures: Option<usize>,
    pub max_sounds: Option<usize>,
    /// Without them, `kv_transfer_params` is ignored.
    pub peers: Option<Arc<Peers>>,
}

impl ModelConfig {
    pub fn new(model: &str) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    pub(crate) fn names(&self) -> &[String] {
        if self.names.is_empty() { std::slice::from_ref(&self.model) } else { &self.names }
    }

    pub(crate) fn name(&self) -> &str {
        &self.names()[0]
    }

    /// A request need not name its model.
    pub(crate) fn check_name(&self, asked: Option<&str>) -> Result<()> {
        match asked.filter(|asked| !asked.is_empty() && !self.names().iter().any(|name| name == asked)) {
            Some(asked) => Err(unknown(asked, &format!("This server has `{}` for this route.", self.name()))),
            None => Ok(()),
        }
    }
}

fn unknown(asked: &str, known: &str) -> ApiError {
    let message = format!("The model `{}` does not exist. {known}", shorten(asked));
    ApiError { status: StatusCode::NOT_FOUND, ..ApiError::invalid("model", message) }
}

pub struct Served {
    pub path: PathBuf,
    pub kind: Kind,
    pub config: ModelConfig,
}

/// A server has at most one model for each.
#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Text,
    Transcribe,
    Speak,
    GenerateImages,
}

impl Job {
    /// What it is, and its main route.
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::Text => ["writes text", "/v1/chat/completions"],
            Self::Transcribe => ["transcribes speech", "/v1/audio/transcriptions"],
            Self::Speak => ["speaks", "/v1/audio/speech"],
            Self::GenerateImages => ["makes pictures", "/v1/images/generations"],
        }
    }
}

impl Served {
    pub(crate) fn job(&self) -> Job {
        match self.kind {
            Kind::Text | Kind::Vision => Job::Text,
            Kind::Whisper => Job::Transcribe,
            Kind::Voice => Job::Speak,
            Kind::ZImage => Job::GenerateImages,
        }
    }
}

/// What the dialects talk to.
pub struct TextModel {
    pub(crate) chat: Arc<Chat>,
    /// The chat's.
    pub(crate) engine: Engine,
    pub(crate) renderer: Option<ChatRenderer>,
    pub(crate) formats: Formats,
    pub(crate) config: ModelConfig,
}

impl TextModel {
    /// Reads the chat template now, and leaves the rest for when the weights have loaded.
    pub(crate) fn prepare(served: &Served) -> anyhow::Result<impl FnOnce(Arc<Chat>) -> anyhow::Result<Self> + use<>> {
        let config = served.config.clone();
        let template = ChatTemplate::load(&served.path, config.chat_template.as_deref())?;
        let formats =
            Formats::new(template.as_ref(), config.tool_call_parser.as_deref(), config.reasoning_parser.as_deref())?;
        Ok(move |chat: Arc<Chat>| {
            if config.sampling.is_none() {
                chat.engine.info().generation.check()?;
            }
            config.peers.iter().try_for_each(|peers| peers.start(&chat.engine))?;
            let renderer = template.map(|it| ChatRenderer::new(it, chat.engine.tokenizer(), &formats)).transpose()?;
            Ok(Self { engine: chat.engine.clone(), chat, renderer, formats, config })
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn has_chat_template(&self) -> bool {
        self.renderer.is_some()
    }

    pub(crate) fn name(&self) -> &str {
        self.config.name()
    }
}

impl Server {
    pub fn text(&self) -> Result<&Arc<TextModel>> {
        self.service(Job::Text, &self.text, None)
    }

    /// These three check the name that a request gave.
    pub(crate) fn transcriber(&self, asked: Option<&str>) -> Result<&Arc<Transcriber>> {
        self.service(Job::Transcribe, &self.stages.transcriber, asked)
    }

    pub(crate) fn synthesizer(&self, asked: Option<&str>) -> Result<&Arc<Synthesizer>> {
        self.service(Job::Speak, &self.stages.synthesizer, asked)
    }

    pub(crate) fn image_generator(&self, asked: Option<&str>) -> Result<&Arc<ImageGenerator>> {
        self.service(Job::GenerateImages, &self.stages.image_generator, asked)
    }

    fn service<'a, S>(&self, job: Job, service: &'a Option<S>, asked: Option<&str>) -> Result<&'a S> {
        let Some((service, config)) = service.as_ref().zip(self.config_of(job)) else {
            let message = format!("No model here {}. {}", job.words()[0], self.offer());
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        };
        config.check_name(asked).map(|()| service)
    }

    pub(crate) fn config_of(&self, job: Job) -> Option<&ModelConfig> {
        self.served.iter().find(|model| model.job() == job).map(|model| &model.config)
    }

    pub(crate) fn no_such_model(&self, asked: &str) -> ApiError {
        unknown(asked, &self.offer())
    }

    pub(crate) fn has_sleep_mode(&self) -> bool {
        self.text.as_ref().is_some_and(|text| text.engine.info().sleep_mode)
    }

    fn offer(&self) -> String {
        let each = self.served.iter().map(|model| format!("`{}` at {}", model.config.name(), model.job().words()[1]));
        format!("This server has {}.", each.collect::<Vec<_>>().join(", "))
    }
}
