//! Cohere's `/v1/embed` and `/v2/embed`.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokmill_frontend::pooling::{PoolingFields, PoolingInput, PoolingQuery, PoolingTask};
use tokmill_frontend::{Prompt, Side, number};
use utoipa::ToSchema;

use super::embeddings::base64;
use super::{Answer, Print, id};
use crate::http::error::{Result, require};
use crate::http::{json, respond};

#[derive(Deserialize, ToSchema)]
pub struct EmbedRequest {
    texts: Vec<String>,
    embedding_types: Option<Vec<EmbeddingType>>,
    #[serde(default, deserialize_with = "number")]
    output_dimension: Option<usize>,
    /// Unset, a text that is too long is refused, unless there is a `max_tokens`.
    truncate: Option<Truncate>,
    #[serde(default, deserialize_with = "number")]
    max_tokens: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EmbeddingType {
    Float,
    Base64,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
enum Truncate {
    None,
    Start,
    End,
}

#[derive(Serialize)]
struct Reply<'a> {
    id: String,
    model: &'a str,
    response_type: &'static str,
    embeddings: Embeddings<'a>,
    texts: Vec<String>,
    meta: Value,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Embeddings<'a> {
    Floats(&'a [Vec<f32>]),
    ByType {
        #[serde(skip_serializing_if = "Option::is_none")]
        float: Option<&'a [Vec<f32>]>,
        #[serde(skip_serializing_if = "Option::is_none")]
        base64: Option<Vec<String>>,
    },
}

/// Without `embedding_types`, its reply has a bare list.
pub fn translate_v1(body: &[u8], fields: PoolingFields) -> Result<(PoolingQuery, Print)> {
    translate(json::parse(body)?, fields)
}

pub fn translate_v2(body: &[u8], fields: PoolingFields) -> Result<(PoolingQuery, Print)> {
    let mut request: EmbedRequest = json::parse(body)?;
    request.embedding_types.take_if(|types| types.is_empty());
    request.embedding_types.get_or_insert(vec![EmbeddingType::Float]);
    translate(request, fields)
}

fn translate(request: EmbedRequest, mut fields: PoolingFields) -> Result<(PoolingQuery, Print)> {
    let EmbedRequest { texts, embedding_types, output_dimension, truncate, max_tokens } = request;
    require!(!texts.is_empty(), "texts", "texts is empty; give at least one");
    require!(
        max_tokens.is_none_or(|count| count > 0 && truncate != Some(Truncate::None)),
        "max_tokens",
        "max_tokens cuts texts, so it must be at least 1, and truncate must not be NONE"
    );
    fields.dimensions = output_dimension.or(fields.dimensions);
    let side = truncate
        .filter(|&it| it != Truncate::None)
        .map(|it| if it == Truncate::Start { Side::Left } else { Side::Right });
    fields.truncate_prompt_tokens = max_tokens.or(side.map(|_| -1)).or(fields.truncate_prompt_tokens);
    fields.truncation_side = side.or(fields.truncation_side);
    let input = PoolingInput::Prompts(texts.iter().cloned().map(Prompt::Text).collect());

    let print = move |answer: &Answer, out: &mut Vec<u8>| {
        let rows = &answer.vectors.rows[..];
        let (response_type, embeddings) = match embedding_types.filter(|types| !types.is_empty()) {
            None => ("embeddings_floats", Embeddings::Floats(rows)),
            Some(types) => {
                let float = types.contains(&EmbeddingType::Float).then_some(rows);
                let base64 =
                    types.contains(&EmbeddingType::Base64).then(|| rows.iter().map(|row| base64(row)).collect());
                ("embeddings_by_type", Embeddings::ByType { float, base64 })
            }
        };
        let meta = json!({"billed_units": {"input_tokens": answer.vectors.tokens}});
        let model = answer.model.config().name();
        respond::write_json(out, &Reply { id: id("embd"), model, response_type, embeddings, texts, meta });
    };
    Ok((PoolingQuery { input, task: Some(PoolingTask::Embed), fields }, Box::new(print)))
}
