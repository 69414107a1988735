//! What a caller asks of a pooling model.

use serde::Deserialize;
use serde_json::{Map, Value};
use tokmill_engine::Tenant;
use utoipa::ToSchema;

use crate::query::{Prompt, Side, number, switch};

pub struct PoolingQuery {
    pub input: PoolingInput,
    /// Unset, it is what the model is for. Pairs have none.
    pub task: Option<PoolingTask>,
    pub fields: PoolingFields,
}

pub enum PoolingInput {
    Prompts(Vec<Prompt>),
    /// One conversation, as the chat completions API writes it.
    Messages(Vec<Value>),
    /// One query for all the documents, or one for each. Each pair gets a score.
    Pairs {
        queries: Vec<String>,
        documents: Vec<String>,
    },
}

impl PoolingQuery {
    /// The client's text in all of its sequences, which may be far more than was sent.
    pub fn text_bytes(&self) -> usize {
        let PoolingFields { instruction, chat_template_kwargs, .. } = &self.fields;
        let variables = chat_template_kwargs.iter().flatten().map(|(name, value)| name.len() + value.to_string().len());
        let repeated = instruction.as_ref().map_or(0, String::len) + variables.sum::<usize>();
        match &self.input {
            PoolingInput::Prompts(all) => {
                all.iter().map(|it| repeated + if let Prompt::Text(text) = it { text.len() } else { 0 }).sum()
            }
            // It is one sequence, so nothing is repeated.
            PoolingInput::Messages(_) => 0,
            PoolingInput::Pairs { queries, documents } => {
                queries.iter().cycle().zip(documents).map(|(a, b)| repeated + a.len() + b.len()).sum()
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PoolingTask {
    Embed,
    Classify,
    TokenEmbed,
    TokenClassify,
}

/// The fields that all routes of pooling models share.
#[derive(Clone, Default, Deserialize, ToSchema)]
pub struct PoolingFields {
    pub model: Option<String>,
    /// Cut each input to this many tokens, or with -1 to the model's limit. Without it, a longer input is refused.
    #[serde(default, deserialize_with = "number")]
    pub truncate_prompt_tokens: Option<i64>,
    /// The end of a text that is cut off. Unset, it is the tokenizer's, which is usually `right`.
    pub truncation_side: Option<Side>,
    /// These two cut one text of each pair, and then the pair to the model's limit. 0 cuts nothing.
    #[serde(default, deserialize_with = "number")]
    pub max_tokens_per_query: Option<usize>,
    #[serde(default, deserialize_with = "number")]
    pub max_tokens_per_doc: Option<usize>,

    /// The text of a prompt, in place of any of the model's own.
    pub instruction: Option<String>,
    /// One of the prompts in `config_sentence_transformers.json`.
    pub prompt_name: Option<String>,
    /// What the texts are, such as `query` or `document`. It chooses the model's prompt for that, if it has one.
    pub input_type: Option<String>,
    #[serde(default, deserialize_with = "switch")]
    pub add_special_tokens: Option<bool>,
    /// These three are for the chat template.
    #[serde(default, deserialize_with = "switch")]
    pub add_generation_prompt: Option<bool>,
    #[serde(default, deserialize_with = "switch")]
    pub continue_final_message: Option<bool>,
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<Map<String, Value>>,

    /// Keep this many of an embedding's first values, before it is normalised.
    #[serde(default, deserialize_with = "number")]
    pub dimensions: Option<usize>,
    /// Whether an embedding is normalised, or logits go through the model's sigmoid or softmax, if it has one.
    #[serde(default, alias = "normalize", alias = "activation", alias = "softmax", deserialize_with = "switch")]
    pub use_activation: Option<bool>,

    /// These three are for a model that has a prefix cache, and are as in a completion.
    #[serde(default, deserialize_with = "number")]
    pub priority: Option<i64>,
    pub cache_salt: Option<String>,
    #[serde(skip)]
    pub tenant: Tenant,
}
