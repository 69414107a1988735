//! The render routes: the token ids that a request would have, for routers that match them against cached prefixes.

use serde_json::{Value, json};

use crate::error::Result;
use crate::reply::Translate;
use crate::{Server, openai};

pub fn completions(server: &Server, body: &[u8]) -> Result<Value> {
    render(server, openai::completions::translate, body).map(Value::from)
}

pub fn chat(server: &Server, body: &[u8]) -> Result<Value> {
    Ok(render(server, openai::chat::translate, body)?.remove(0))
}

/// One for each prompt. No grammar is compiled, and the engine is not involved.
fn render(server: &Server, translate: Translate, body: &[u8]) -> Result<Vec<Value>> {
    let (query, _) = translate(body, server.fields(body)?)?;
    let requests = server.validate(query)?.requests;
    Ok(requests.into_iter().map(|request| json!({"token_ids": request.prompt, "features": null})).collect())
}
