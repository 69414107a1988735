//! A text model with all that reads its queries and replies.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_engine::{Engine, Error, NamedAdapter};
use tokmill_stages::{Chat, Stages};
use tokmill_text::{ChatRenderer, ChatTemplate, Formats};

use crate::ModelConfig;
use crate::attachments::{Attachments, Fetcher};
use crate::error::{invalid, shorten};

pub struct Frontend {
    pub(crate) chat: Arc<Chat>,
    /// The chat's.
    pub(crate) engine: Engine,
    pub(crate) renderer: Option<ChatRenderer>,
    pub(crate) formats: Formats,
    pub(crate) attachments: Attachments,
    pub(crate) config: ModelConfig,
}

impl Frontend {
    /// Reads the chat template and checks the settings now, so that a mistake shows before the weights load. What it
    /// returns finishes the job once the stages run. Images may be fetched from `media_domains`.
    pub fn load(
        path: &Path,
        config: ModelConfig,
        media_domains: &[String],
    ) -> Result<impl FnOnce(&Stages) -> Result<Arc<Self>> + use<>> {
        let template = ChatTemplate::load(path, config.chat_template.as_deref())?;
        let formats =
            Formats::new(template.as_ref(), config.tool_call_parser.as_deref(), config.reasoning_parser.as_deref())?;
        let fetcher = Fetcher::new(media_domains)?;
        Ok(move |stages: &Stages| {
            let chat = stages.chat.clone().context("none of the stages writes text")?;
            let engine = chat.engine.clone();
            if config.sampling.is_none() {
                engine.info().generation.check()?;
            }
            config.peers.iter().try_for_each(|peers| peers.start(&engine))?;
            let renderer = template.map(|it| ChatRenderer::new(it, engine.tokenizer(), &formats)).transpose()?;
            let attachments = Attachments::new(chat.clone(), stages.transcriber.clone(), fetcher, &config);
            Ok(Arc::new(Self { chat, engine, renderer, formats, attachments, config }))
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The adapter that a request's `model` stands for. One that has been unloaded is an error, and never the base model.
    pub(crate) fn adapter(&self, model: Option<&str>) -> Result<Option<NamedAdapter>, Error> {
        let Some(adapters) = self.engine.adapters() else { return Ok(None) };
        let Some(name) = model.filter(|name| !self.config.is_called(name)) else {
            return Ok(adapters.default().cloned());
        };
        let gone = || invalid("model", format!("the adapter {:?} is not loaded", shorten(name)));
        adapters.get(name)?.ok_or_else(gone).map(Some)
    }

    pub fn has_chat_template(&self) -> bool {
        self.renderer.is_some()
    }

    pub fn has_tool_format(&self) -> bool {
        self.formats.has_tools()
    }

    /// Whether a conversation may hold images or audio.
    pub fn takes_attachments(&self) -> bool {
        self.attachments.are_taken()
    }
}
