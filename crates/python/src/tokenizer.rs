//! A model's tokenizer and chat template. They keep none of its other memory alive.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokmill_engine::TokenId;
use tokmill_frontend::ModelConfig;
use tokmill_text::{Chat, ChatTemplate};

use crate::error::{of_arguments, of_engine, parse};

#[pyclass(frozen, module = "tokmill._native")]
pub struct Tokenizer {
    inner: Arc<tokmill_text::Tokenizer>,
    path: PathBuf,
    template: Option<ChatTemplate>,
}

#[derive(Deserialize)]
struct Conversation {
    messages: Vec<Value>,
    tools: Vec<Value>,
    documents: Vec<Value>,
    add_generation_prompt: bool,
    continue_final_message: bool,
    kwargs: Map<String, Value>,
}

impl Tokenizer {
    pub fn new(inner: Arc<tokmill_text::Tokenizer>, path: &Path, config: &ModelConfig) -> anyhow::Result<Self> {
        Ok(Self { inner, path: path.into(), template: ChatTemplate::load(path, config.chat_template.as_deref())? })
    }
}

#[pymethods]
impl Tokenizer {
    fn encode(&self, py: Python, text: &str, add_special_tokens: bool) -> PyResult<Vec<TokenId>> {
        py.detach(|| self.inner.encode(text, add_special_tokens)).map_err(of_arguments)
    }

    fn decode(&self, ids: Vec<TokenId>, skip_special_tokens: bool) -> String {
        self.inner.decode(&ids, skip_special_tokens)
    }

    /// What a token adds to a text.
    fn token_text(&self, id: TokenId) -> String {
        String::from_utf8_lossy(self.inner.token_bytes(id)).into()
    }

    /// A token as the vocabulary spells it.
    fn token_name(&self, id: TokenId) -> Option<String> {
        self.inner.token_name(id)
    }

    fn token_id(&self, name: &str) -> Option<TokenId> {
        self.inner.token_id(name)
    }

    fn is_special(&self, id: TokenId) -> bool {
        self.inner.is_special(id)
    }

    #[getter]
    fn size(&self) -> usize {
        self.inner.vocab_size()
    }

    /// The ids that begin, end and pad a sequence.
    #[getter]
    fn roles(&self) -> (Option<TokenId>, Option<TokenId>, Option<TokenId>) {
        (self.inner.bos(), self.inner.eos(), self.inner.pad())
    }

    /// The text that transformers would give, with the model's template or another.
    fn render(&self, py: Python, json: &str, template: Option<&str>) -> PyResult<String> {
        let Conversation { messages, tools, documents, add_generation_prompt, continue_final_message, kwargs } =
            parse(json).map_err(of_engine)?;
        let chat = Chat { messages, tools, documents, add_generation_prompt, continue_final_message, kwargs };
        let render = || {
            let other = template.map(|text| ChatTemplate::load(&self.path, Some(text))).transpose()?.flatten();
            let template = other.as_ref().or(self.template.as_ref());
            template.context("the model has no chat template; give one in chat_template")?.render(&chat)
        };
        py.detach(render).map_err(of_arguments)
    }
}
