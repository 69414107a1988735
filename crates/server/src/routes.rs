//! Every route, and the layers that a request passes first: its origin, CORS, and its key.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};
use serde_json::json;
use tokmill_frontend::shorten;

use crate::dialects::responses::history;
use crate::dialects::{generate, tokenize};
use crate::http::auth::{report, require_key, require_key_or_this_machine};
use crate::http::error::{ApiError, Result};
use crate::http::origins::refuse_foreign;
use crate::http::respond;
use crate::http::upload::{Upload, refuse};
use crate::media::{images, speech, transcriptions};
use crate::operations::{adapters, control, info, openapi, profile, status};
use crate::pooling;
use crate::state::Server;
use crate::web;

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    let mut controls =
        Router::new().route("/start_profile", post(profile::start)).route("/stop_profile", post(profile::stop));
    if server.has_sleep_mode() {
        controls = controls.merge(control::routes());
    }
    if let Some(hub) = server.adapter_updates() {
        controls = controls.merge(adapters::routes(hub.clone()));
    }
    let wrong_method = |request| no_route(request, StatusCode::METHOD_NOT_ALLOWED);
    // The page's files are outside the layer that prints errors.
    let page = web::routes().method_not_allowed_fallback(async move |request| report(&wrong_method(request), "/"));
    Router::new()
        .route("/v1/chat/completions", post(generate::chat))
        .route("/v1/completions", post(generate::completion))
        .route("/v1/messages", post(generate::message))
        .route("/v1/responses", post(generate::response))
        .route("/v1/responses/{id}", get(history::retrieve).delete(history::delete))
        .route("/invocations", post(generate::invocation))
        .route("/v1/messages/count_tokens", answered_by(tokenize::count_tokens))
        .route("/v1/completions/render", answered_by(tokenize::render_completions))
        .route("/v1/chat/completions/render", answered_by(tokenize::render_chat))
        .route("/tokenize", answered_by(tokenize::tokenize))
        .route("/detokenize", answered_by(tokenize::detokenize))
        .route(
            "/v1/audio/transcriptions",
            post(async |State(server), request| transcriptions::answer(server, request, false).await),
        )
        .route(
            "/v1/audio/translations",
            post(async |State(server), request| transcriptions::answer(server, request, true).await),
        )
        .route("/v1/audio/speech", answered_by(speech::answer))
        .route("/v1/images/generations", answered_by(images::answer))
        .merge(pooling::routes())
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/health", get(status::health))
        .route("/ping", get(status::health).post(status::health))
        .route("/info", get(info::info))
        .route("/load", get(status::load))
        .route("/metrics", get(status::scrape))
        .route("/version", get(async || respond::json(&json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/openapi.json", get(async |State(server): Shared| respond::json(&openapi::document(&server))))
        .merge(controls.route_layer(middleware::from_fn_with_state(server.keys.clone(), require_key_or_this_machine)))
        .fallback(async |request| no_route(request, StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async move |request| wrong_method(request))
        .layer(middleware::from_fn_with_state(server.keys.clone(), require_key))
        .layer(server.origins.cors())
        .layer(middleware::from_fn_with_state(server.origins.clone(), refuse_foreign))
        .with_state(server)
        .merge(page)
}

fn no_route(request: Request, status: StatusCode) -> ApiError {
    let path = shorten(request.uri().path());
    let message = format!("there is no route {} {path}; /openapi.json lists the routes", request.method());
    refuse(request.into_body(), ApiError::new(status, message))
}

fn answered_by<F>(answer: fn(Arc<Server>, Upload) -> F) -> MethodRouter<Arc<Server>>
where
    F: Future<Output = Result<Response>> + Send + 'static,
{
    post(move |State(server): Shared, upload: Upload| answer(server, upload))
}
