//! Loading a model and asking it for replies.

use std::fmt;
use std::sync::Arc;

use serde_json::json;
use tokmill_engine::{SparseConfig, SparseSettings, SpeculativeConfig};
use tokmill_frontend::{Conversation, Fields, Frontend, Input, Prompt, Query, TextOr};
use tokmill_models::HubOptions;
use tokmill_stages::Conversion;

use crate::load::{Repository, Setup};
use crate::{Convert, Error, ErrorKind, Reply};

/// A loaded model. Clones share it, and it is unloaded when the last clone and the last [`Reply`] are dropped.
#[derive(Clone)]
pub struct Model {
    pub(crate) frontend: Arc<Frontend>,
}

/// How to load a model. Each field is the `tokmill serve` flag of the same name, and has its default when unset.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// `cuda`, `wgpu`, `cpu`, or one that has been [registered](crate::platform::register).
    pub platform: Option<String>,
    /// A branch, tag or commit on the hub.
    pub revision: Option<String>,
    /// The most tokens in a prompt and its reply together.
    pub max_model_len: Option<usize>,
    /// The most replies that run at once. Others wait.
    pub max_num_seqs: Option<usize>,
    /// The share of the device's memory to take, above 0 and at most 1.
    pub gpu_memory_utilization: Option<f64>,
    /// A built-in sparse attention policy, or the path of a script. Every reply uses it.
    pub sparse_policy: Option<String>,
    /// The best-scoring pages that it keeps.
    pub sparse_top_k: Option<usize>,
    /// The `model` of `--speculative-config`: a draft head, or a smaller model with the same tokenizer.
    pub draft_model: Option<String>,
    /// The same field of `--speculative-config`: the most drafts in a step, or 0 for none. Replies are the same.
    pub num_speculative_tokens: Option<usize>,
    /// Allows [`Model::pause`], [`Model::sleep`], [`Model::update_weights`] and [`Params::routed_experts`].
    pub enable_sleep_mode: bool,
    /// `--logprobs-mode processed_logprobs`: logprobs are those after temperature, penalties and truncation.
    pub processed_logprobs: bool,
    /// For a [`PoolingModel`](crate::PoolingModel) whose files say that it is a text model.
    pub convert: Option<Convert>,
}

/// How to generate one reply. Sampling fields that are unset come from the model's `generation_config.json`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Params {
    /// Unset, a reply may fill the context.
    pub max_tokens: Option<usize>,
    /// 0 always picks the likeliest token.
    pub temperature: Option<f32>,
    /// Draw from the likeliest tokens that together have this probability.
    pub top_p: Option<f32>,
    /// The same seed, prompt and parameters give the same reply, whatever else is running.
    pub seed: Option<u64>,
    /// The reply ends before the first of these.
    pub stop: Vec<String>,
    /// The text of a JSON Schema that the reply must follow.
    pub json_schema: Option<String>,
    /// Fill in [`crate::Piece::logprob`].
    pub logprobs: bool,
    /// Fill in [`Reply::routed_experts`].
    pub routed_experts: bool,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: &'static str,
    content: String,
}

impl Options {
    pub(crate) fn setup(&self, model: &str) -> Setup {
        let defaults = tokmill_engine::Config::default();
        let engine = tokmill_engine::Config {
            max_model_len: self.max_model_len,
            max_num_seqs: self.max_num_seqs,
            memory_share: self.gpu_memory_utilization.unwrap_or(defaults.memory_share),
            sparse: SparseConfig {
                policies: Vec::from_iter(self.sparse_policy.clone()),
                settings: SparseSettings { top_k: self.sparse_top_k, ..SparseSettings::default() },
                dense_layers: None,
            },
            speculative: SpeculativeConfig {
                num_speculative_tokens: self.num_speculative_tokens,
                ..Default::default()
            },
            sleep_mode: self.enable_sleep_mode,
            processed_logprobs: self.processed_logprobs,
            ..defaults
        };
        let hub = HubOptions { revision: self.revision.clone(), ..HubOptions::default() };
        let served = tokmill_frontend::ModelConfig::new(model);
        let draft_model = self.draft_model.clone().map(|name| Repository { name, revision: None });
        let (platform, processor_overrides) = (self.platform.clone(), Default::default());
        let conversion = match self.convert {
            None => Conversion::Auto,
            Some(Convert::Embed) => Conversion::Embed,
            Some(Convert::Classify) => Conversion::Classify,
        };
        Setup {
            platform,
            parallel: Default::default(),
            hub,
            tokenizer: None,
            draft_model,
            lora: Default::default(),
            conversion,
            processor_overrides,
            engine,
            served,
        }
    }
}

impl Message {
    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system", content: content.into() }
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user", content: content.into() }
    }

    /// An earlier reply of the model's.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant", content: content.into() }
    }
}

impl Model {
    /// Loads a folder, a GGUF file, or a model from the Hugging Face hub, which is downloaded unless it is in the
    /// cache. `REPO:QUANT` chooses among a repository's GGUF files. A LoRA adapter is loaded with its base model.
    pub fn load(model: &str, options: &Options) -> Result<Self, Error> {
        Self::start(Setup { conversion: Conversion::Generate, ..options.setup(model) })
    }

    pub(crate) fn start(setup: Setup) -> Result<Self, Error> {
        setup.in_process().load().map(|frontend| Self { frontend }).map_err(|error| Error::new(ErrorKind::Load, error))
    }

    /// Starts the next assistant turn of a conversation.
    pub fn chat(&self, messages: &[Message], params: &Params) -> Result<Reply, Error> {
        let messages = messages.iter().map(|Message { role, content }| json!({"role": role, "content": content}));
        self.submit(Input::Conversation(Conversation { messages: messages.collect(), ..Default::default() }), params)
    }

    /// Starts a continuation of plain text.
    pub fn complete(&self, prompt: &str, params: &Params) -> Result<Reply, Error> {
        self.submit(Input::Prompts(vec![Prompt::Text(prompt.into())]), params)
    }

    /// Starts a continuation of token ids.
    pub fn complete_tokens(&self, prompt: &[u32], params: &Params) -> Result<Reply, Error> {
        self.submit(Input::Prompts(vec![Prompt::Tokens(prompt.into())]), params)
    }

    fn submit(&self, input: Input, params: &Params) -> Result<Reply, Error> {
        let fields = Fields {
            max_tokens: params.max_tokens,
            temperature: params.temperature,
            top_p: params.top_p,
            seed: params.seed.map(Into::into),
            stop: Some(TextOr::List(params.stop.clone())),
            guided_json: params.json_schema.clone().map(Into::into),
            return_routed_experts: Some(params.routed_experts),
            ..Fields::default()
        };
        let query = Query { input, fields, logprobs: params.logprobs.then_some(0) };
        self.frontend.clone().submit(query).map(Reply::new).map_err(Error::from_engine)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model").field("device", &self.frontend.engine().info().device).finish_non_exhaustive()
    }
}
