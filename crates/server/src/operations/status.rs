//! What the server says of itself: its models, its health and its metrics.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::metrics;
use crate::http::error::{ApiError, Result};
use crate::http::respond;
use crate::state::{Served, Server, Task};

fn cards(server: &Server) -> impl Iterator<Item = Value> {
    let card = move |model: &Served, name: &str| {
        let text = server.text.as_ref().filter(|_| model.task() == Task::Text);
        let pooled = server.pooling_named(model.config.name()).map(|model| model.pooler().max_tokens);
        json!({
            "id": name,
            "object": "model",
            "created": server.created,
            "owned_by": "tokmill",
            "root": model.config.model,
            "max_model_len": text.map(|text| text.engine().info().max_model_len).or(pooled),
        })
    };
    // Clients that take the first model expect it to chat.
    let (text, others): (Vec<_>, Vec<_>) = server.served.iter().partition(|model| model.task() == Task::Text);
    let adapters = text.first().copied().zip(server.adapters()).into_iter().flat_map(move |(model, adapters)| {
        adapters.list().into_iter().map(move |adapter| {
            let mut card = card(model, &adapter.name);
            card["root"] = adapter.root.into();
            card["parent"] = model.config.name().into();
            card
        })
    });
    let models = text.into_iter().chain(others);
    models.flat_map(move |model| model.config.names().iter().map(move |name| card(model, name))).chain(adapters)
}

pub async fn models(State(server): State<Arc<Server>>) -> Response {
    respond::json(&json!({"object": "list", "data": cards(&server).collect::<Value>()}))
}

pub async fn model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Response> {
    let card = cards(&server).find(|card| card["id"] == name);
    card.map(|card| respond::json(&card)).ok_or_else(|| server.no_such_model(&name))
}

pub async fn health(State(server): State<Arc<Server>>) -> Result<()> {
    server.stages.health().map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error))
}

/// vLLM's figure for load balancers. Each choice counts as a request, and so does each piece of work in another stage.
pub async fn load(State(server): State<Arc<Server>>) -> Response {
    let choices = server.stages.engines().map(|engine| engine.stats()).map(|it| it.running + it.waiting);
    let open: usize = choices.chain(server.stages.stats().iter().map(|stage| stage.open)).sum();
    respond::json(&json!({"server_load": open}))
}

pub async fn scrape(State(server): State<Arc<Server>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::render(&server))
}
