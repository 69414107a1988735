//! `/v1/embeddings`, and vLLM's `/pooling`.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokmill_frontend::limits::POOLED_INPUTS;
use tokmill_frontend::pooling::{PoolingFields, PoolingInput, PoolingQuery, PoolingTask};
use utoipa::ToSchema;

use super::{Answer, Print};
use crate::dialects::prompts::Prompts;
use crate::http::error::{ApiError, Result};
use crate::http::json;

/// It has either `input` or `messages`.
#[derive(Deserialize, ToSchema)]
pub struct PoolingRequest {
    /// A string, a list of token ids, or a list of either.
    #[schema(value_type = Option<Value>)]
    input: Option<Prompts<POOLED_INPUTS>>,
    /// One conversation, for the chat template.
    messages: Option<Vec<Value>>,
    encoding_format: Option<Encoding>,
    /// For `/pooling`. Unset, it is what the model is for.
    task: Option<PoolingTask>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    /// Of f32, little-endian.
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Numbers<'a> {
    Flat(&'a [f32]),
    ByToken(Vec<&'a [f32]>),
    Base64(String),
}

impl PoolingRequest {
    pub fn query(self, task: Option<PoolingTask>, fields: PoolingFields) -> Result<PoolingQuery> {
        let input = match (self.input, self.messages) {
            (Some(Prompts(prompts)), None) => PoolingInput::Prompts(prompts),
            (None, Some(messages)) => PoolingInput::Messages(messages),
            _ => return Err(ApiError::invalid("input", "give either input or messages")),
        };
        Ok(PoolingQuery { input, task, fields })
    }

    fn is_base64(&self) -> bool {
        self.encoding_format == Some(Encoding::Base64)
    }
}

pub fn base64(values: &[f32]) -> String {
    BASE64_STANDARD.encode(Vec::from_iter(values.iter().map(|value| value.to_le_bytes())).as_flattened())
}

pub fn translate(body: &[u8], fields: PoolingFields) -> Result<(PoolingQuery, Print)> {
    #[derive(Serialize)]
    struct Item<'a> {
        index: usize,
        object: &'static str,
        embedding: Numbers<'a>,
    }

    let request: PoolingRequest = json::parse(body)?;
    let is_base64 = request.is_base64();
    let print = move |answer: &Answer, out: &mut Vec<u8>| {
        let item = |index, values| {
            let embedding = if is_base64 { Numbers::Base64(base64(values)) } else { Numbers::Flat(values) };
            Item { index, object: "embedding", embedding }
        };
        answer.print_list("embd", item, out);
    };
    Ok((request.query(Some(PoolingTask::Embed), fields)?, Box::new(print)))
}

pub fn translate_pooling(body: &[u8], fields: PoolingFields) -> Result<(PoolingQuery, Print)> {
    #[derive(Serialize)]
    struct Item<'a> {
        index: usize,
        object: &'static str,
        data: Numbers<'a>,
    }

    let request: PoolingRequest = json::parse(body)?;
    let (is_base64, task) = (request.is_base64(), request.task);
    let print = move |answer: &Answer, out: &mut Vec<u8>| {
        let item = |index, values| {
            let data = match task {
                _ if is_base64 => Numbers::Base64(base64(values)),
                Some(PoolingTask::TokenEmbed | PoolingTask::TokenClassify) => {
                    Numbers::ByToken(values.chunks(answer.vectors.width).collect())
                }
                _ => Numbers::Flat(values),
            };
            Item { index, object: "pooling", data }
        };
        answer.print_list("pool", item, out);
    };
    Ok((request.query(task, fields)?, Box::new(print)))
}
