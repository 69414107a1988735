//! A server of its own for each test.

use std::ops::Deref;
use std::thread::{self, JoinHandle};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::oneshot;
use tokmill_engine::Engine;
use tokmill_frontend::ModelConfig;
use tokmill_models::testing::Tiny;
use tokmill_server::{Served, Server};
use tokmill_stages::{Kind, Stages};

pub use crate::client::*;
pub use crate::rig::{Mode, POISON, Rig};

pub const CONTEXT: usize = 1024;

pub struct Settings {
    pub engine: tokmill_engine::Config,
    pub server: tokmill_server::Config,
    pub model: ModelConfig,
    pub folder: TempDir,
}

/// It stops when it is dropped.
pub struct Running {
    client: Client,
    pub rig: Rig,
    _folder: TempDir,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<anyhow::Result<()>>>,
}

pub fn serve() -> Running {
    serve_with(|_| {})
}

pub fn serve_with(change: impl FnOnce(&mut Settings)) -> Running {
    let folder = tempfile::tempdir().unwrap();
    Tiny { layers: 1, context: CONTEXT, ..Tiny::default() }.write(folder.path()).unwrap();
    tokmill_text::testing::write_tokenizer(folder.path()).unwrap();
    let mut settings =
        Settings { engine: Default::default(), server: Default::default(), model: ModelConfig::new("tiny"), folder };
    settings.model.tool_call_parser = Some("hermes".into());
    change(&mut settings);

    let (folder, rig) = (settings.folder.path(), Rig::default());
    let served = Served { path: folder.into(), kind: Kind::Text, config: settings.model };
    let start = || Engine::start(folder, &rig, &settings.engine).map(Stages::from);
    let server = Server::new(vec![served], settings.server, start).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener =
        runtime.block_on(async { tokmill_server::listen(tokmill_server::bind("127.0.0.1", 0).await?) }).unwrap();
    let (client, (stop, stopped)) = (Client(listener.local_addr().unwrap()), oneshot::channel());
    let thread = thread::spawn(move || runtime.block_on(server.serve(listener, async { stopped.await.unwrap_or(()) })));
    Running { client, rig, _folder: settings.folder, stop: Some(stop), thread: Some(thread) }
}

/// The reply opens with `<think>` if the template's `enable_thinking` is on.
pub fn serve_reasoner() -> Running {
    serve_with(|settings| settings.model.reasoning_parser = Some("qwen3".into()))
}

impl Running {
    pub fn stop(&mut self) {
        self.stop = None;
    }

    pub fn outcome(&mut self) -> anyhow::Result<()> {
        self.thread.take().unwrap().join().unwrap()
    }

    /// The text that a request's prompt was rendered to.
    pub fn prompt_of(&self, chat: &Value) -> String {
        let tokens = &self.ok("/tokenize", chat)["tokens"];
        self.ok("/detokenize", &json!({"tokens": tokens}))["prompt"].as_str().unwrap().into()
    }
}

impl Deref for Running {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// A body that any dialect takes, and whose reply can only be `text`.
pub fn say(text: &str) -> Value {
    with(&ramble(200), json!({"ignore_eos": false, "structured_outputs": {"choice": [text]}}))
}

/// A seeded body that any dialect takes, for exactly this many tokens.
pub fn ramble(max_tokens: usize) -> Value {
    json!({
        "model": "tiny", "prompt": "Hi", "input": "Hi", "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": max_tokens, "seed": 1, "ignore_eos": true,
    })
}

/// The parameters of a tool whose only valid arguments are [`arguments`].
pub fn parameters() -> Value {
    let city = json!({"enum": ["Oslo"]});
    json!({"type": "object", "properties": {"city": city}, "required": ["city"], "additionalProperties": false})
}

pub fn arguments() -> Value {
    json!({"city": "Oslo"})
}

/// A chat that ends with the result of a call, for the other dialects to be compared with.
pub fn tool_history() -> Value {
    let call =
        json!({"id": "c1", "type": "function", "function": {"name": "weather", "arguments": r#"{"city":"Oslo"}"#}});
    json!({
        "tools": [{"type": "function", "function": {"name": "weather", "description": "Now", "parameters": parameters()}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
            {"role": "user", "content": "Well?"},
        ],
        "tool_choice": "none", "max_tokens": 12, "seed": 1, "ignore_eos": true,
    })
}

pub fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}

pub fn list(value: &Value) -> &Vec<Value> {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}
