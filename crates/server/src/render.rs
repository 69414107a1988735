//! The render routes: the token ids that a request would have, for routers that match them against cached prefixes.

use std::sync::Arc;

use axum::response::Response;
use serde_json::{Value, json};

use crate::error::Result;
use crate::query::Query;
use crate::upload::Upload;
use crate::{Server, TextModel, json, openai};

pub async fn completions(server: Arc<Server>, upload: Upload) -> Result<Response> {
    server
        .query(upload, openai::completions::translate, |model, query, _| Ok(json::respond(&render(&model, query)?)))
        .await
}

pub async fn chat(server: Arc<Server>, upload: Upload) -> Result<Response> {
    server.query(upload, openai::chat::translate, |model, query, _| Ok(json::respond(&render(&model, query)?[0]))).await
}

/// One for each prompt. No grammar is compiled, and the engine is not involved.
fn render(model: &TextModel, query: Query) -> Result<Vec<Value>> {
    let prompts = model.validate(query)?.prompts;
    Ok(prompts.into_iter().map(|prompt| json!({"token_ids": prompt, "features": null})).collect())
}
