//! The render routes: the token ids that a request would have, for routers that match them against cached prefixes.

use std::sync::Arc;

use axum::response::Response;
use serde_json::{Value, json};

use crate::error::Result;
use crate::gate::Upload;
use crate::query::Query;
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
    let requests = model.validate(query)?.requests;
    Ok(requests.into_iter().map(|request| json!({"token_ids": request.prompt, "features": null})).collect())
}
