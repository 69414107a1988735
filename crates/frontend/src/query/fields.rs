//! The request fields that mean the same for every caller, under the names that vLLM gives them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Number, Value};
use tokmill_engine::Tenant;
use tokmill_fleet::KvTransferParams;
use utoipa::ToSchema;

use super::shapes::{TextOr, limit, number, numbers, switch};

/// Sampling, stopping, constraints and prompt building. Unset sampling fields come from the model's
/// `generation_config.json`. Unknown fields are ignored.
#[derive(Clone, Default, Deserialize, ToSchema)]
pub struct Fields {
    /// A served name, or that of an adapter. It may be left out.
    pub model: Option<String>,
    /// Becomes part of the reply's id. It need not be unique.
    pub request_id: Option<String>,
    #[serde(default, deserialize_with = "switch")]
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,

    /// Choices for each prompt.
    #[serde(default, deserialize_with = "number")]
    pub n: Option<usize>,
    /// It may not be above `n`.
    #[serde(default, deserialize_with = "number")]
    pub best_of: Option<usize>,
    /// Choice i uses `seed + i`.
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "number")]
    pub seed: Option<Number>,
    #[serde(default, deserialize_with = "number")]
    pub temperature: Option<f32>,
    /// 0 or -1 keeps all tokens.
    #[serde(default, deserialize_with = "number")]
    pub top_k: Option<i64>,
    #[serde(default, deserialize_with = "number")]
    pub top_p: Option<f32>,
    #[serde(default, deserialize_with = "number")]
    pub min_p: Option<f32>,
    #[serde(default, deserialize_with = "number")]
    pub repetition_penalty: Option<f32>,
    #[serde(default, deserialize_with = "number")]
    pub presence_penalty: Option<f32>,
    #[serde(default, deserialize_with = "number")]
    pub frequency_penalty: Option<f32>,
    /// Token id to bias, clamped to between -100 and 100.
    #[serde(default, deserialize_with = "numbers")]
    pub logit_bias: Option<BTreeMap<String, f32>>,
    pub allowed_token_ids: Option<Vec<u32>>,
    pub bad_words: Option<Vec<String>>,

    /// Clamped to the rest of the context.
    #[serde(default, deserialize_with = "number")]
    pub max_tokens: Option<usize>,
    #[serde(default, deserialize_with = "number")]
    pub min_tokens: Option<usize>,
    /// A string, or a list of them.
    #[schema(value_type = Option<Value>)]
    pub stop: Option<TextOr<String>>,
    pub stop_token_ids: Option<Vec<u32>>,
    #[serde(default, deserialize_with = "switch")]
    pub ignore_eos: Option<bool>,
    #[serde(default, deserialize_with = "switch")]
    pub include_stop_str_in_output: Option<bool>,
    #[serde(default, deserialize_with = "switch")]
    pub skip_special_tokens: Option<bool>,

    pub response_format: Option<ResponseFormat>,
    pub structured_outputs: Option<StructuredOutputs>,
    pub guided_json: Option<Value>,
    pub guided_regex: Option<String>,
    pub guided_choice: Option<Vec<String>>,
    pub guided_grammar: Option<String>,
    pub structural_tag: Option<Value>,

    /// Score the prompt's tokens, with this many alternatives.
    #[serde(default, deserialize_with = "number")]
    pub prompt_logprobs: Option<usize>,
    /// Put the prompt, or a final assistant message, before the generated text.
    #[serde(default, deserialize_with = "switch")]
    pub echo: Option<bool>,
    #[serde(default, deserialize_with = "switch")]
    pub return_token_ids: Option<bool>,
    /// Print tokens as `token_id:N`.
    #[serde(default, deserialize_with = "switch")]
    pub return_tokens_as_token_ids: Option<bool>,
    /// Add `routed_experts` to each choice, as base64 of a NumPy file.
    #[serde(default, deserialize_with = "switch")]
    pub return_routed_experts: Option<bool>,
    /// Add `weight_versions` to each choice.
    #[serde(default, deserialize_with = "switch")]
    pub return_weight_versions: Option<bool>,
    #[serde(default, deserialize_with = "switch")]
    pub include_reasoning: Option<bool>,
    /// Passed to the chat template. `none` also turns `enable_thinking` off.
    pub reasoning_effort: Option<String>,
    #[serde(default, deserialize_with = "limit")]
    pub thinking_token_budget: Option<usize>,

    /// Defaults to true for a prompt and to false for messages.
    #[serde(default, deserialize_with = "switch")]
    pub add_special_tokens: Option<bool>,
    #[serde(default, deserialize_with = "switch")]
    pub add_generation_prompt: Option<bool>,
    #[serde(default, deserialize_with = "switch")]
    pub continue_final_message: Option<bool>,
    /// More variables for the chat template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
    /// Keep at most this many prompt tokens; -1 keeps what fits beside `max_tokens`.
    #[serde(default, deserialize_with = "number")]
    pub truncate_prompt_tokens: Option<i64>,
    pub truncation_side: Option<Side>,

    /// Lower runs first, under `--scheduling-policy priority`.
    #[serde(default, deserialize_with = "number")]
    pub priority: Option<i64>,
    /// Requests share cached prefixes only if their salts are equal.
    pub cache_salt: Option<String>,
    /// Set by the server, from the API key.
    #[serde(skip)]
    pub tenant: Tenant,
    /// false for dense attention, or an object with any of `policy`, `top_k`, `first`, `last` and `ratio`.
    pub sparse: Option<Value>,
    /// Set by a router that has one worker compute the prompt and another the reply.
    #[schema(value_type = Option<Object>)]
    pub kv_transfer_params: Option<KvTransferParams>,
}

impl Fields {
    /// Gives the chat template a variable, unless `chat_template_kwargs` sets it.
    pub fn set_template_variable(&mut self, name: &str, value: Value) {
        self.chat_template_kwargs.get_or_insert_default().entry(name).or_insert(value);
    }

    /// Turns thinking on or off, under both names that templates know it by.
    pub fn set_thinking(&mut self, is_on: bool) {
        let variables = self.chat_template_kwargs.get_or_insert_default();
        let value = variables.entry("enable_thinking").or_insert(is_on.into()).clone();
        variables.entry("thinking").or_insert(value);
    }

    /// What keeps this request's pictures and transcripts from other clients'.
    pub(crate) fn media_salt(&self) -> String {
        self.tenant.salt(self.cache_salt.as_deref())
    }
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
pub struct StreamOptions {
    /// End with a chunk that has the usage and no choices.
    #[serde(default, deserialize_with = "switch")]
    pub include_usage: Option<bool>,
    /// With `include_usage`, put the usage so far in every chunk.
    #[serde(default, deserialize_with = "switch")]
    pub continuous_usage_stats: Option<bool>,
}

/// The end of a prompt that is cut off. For a model that writes text, `left` is the default.
#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Left,
    Right,
}

#[derive(Clone, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema {
        json_schema: JsonSchema,
    },
    /// With `structures` and `triggers`, or with a `format`.
    StructuralTag {
        structures: Option<Value>,
        triggers: Option<Value>,
        format: Option<Value>,
    },
}

#[derive(Clone, Deserialize, ToSchema)]
pub struct JsonSchema {
    pub schema: Value,
}

/// Exactly one member must be set.
#[derive(Clone, Default, Deserialize, ToSchema)]
pub struct StructuredOutputs {
    /// A JSON Schema, as an object or as its text.
    pub json: Option<Value>,
    #[serde(default, deserialize_with = "switch")]
    pub json_object: Option<bool>,
    pub regex: Option<String>,
    pub choice: Option<Vec<String>>,
    /// A Lark or GBNF grammar.
    pub grammar: Option<String>,
    /// As an object or as its text.
    pub structural_tag: Option<Value>,
}
