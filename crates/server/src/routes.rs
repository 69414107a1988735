//! Every route, and the handlers that are too small for a file.

use std::sync::Arc;

use axum::extract::{Path, RawQuery, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};
use serde_json::{Value, json};
use tokmill_engine::Engine;

use crate::error::{ApiError, Result};
use crate::gate::gate;
use crate::media::{images, speech, transcriptions};
use crate::models::{Job, Served};
use crate::origins::refuse_foreign;
use crate::parameters::Parameters;
use crate::reply::{DIALECTS, Reply, Translate};
use crate::upload::{Upload, refuse};
use crate::workers::off_thread;
use crate::{Server, anthropic, control, json, metrics, openapi, render, tokenize};

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    let mut router = Router::new()
        .route("/v1/messages/count_tokens", answered_by(anthropic::count_tokens))
        .route("/v1/completions/render", answered_by(render::completions))
        .route("/v1/chat/completions/render", answered_by(render::chat))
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
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(health))
        .route("/metrics", get(scrape))
        .route("/version", get(async || json::respond(&json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/openapi.json", get(async |State(server): Shared| json::respond(&openapi::document(&server))))
        .route("/start_profile", post(start_profile))
        .route("/stop_profile", post(stop_profile));
    for (path, translate) in DIALECTS {
        router = router.route(path, post(move |server, headers, upload| generate(server, translate, headers, upload)));
    }
    if server.has_sleep_mode() {
        router = router.merge(control::routes());
    }
    router
        .fallback(async |request| no_route(request, StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async |request| no_route(request, StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(server.keys.clone(), gate))
        .layer(server.origins.cors())
        .layer(middleware::from_fn_with_state(server.origins.clone(), refuse_foreign))
        .with_state(server)
}

fn no_route(request: Request, status: StatusCode) -> ApiError {
    let path = json::shorten(request.uri().path());
    let message = format!("there is no route {} {path}; /openapi.json lists the routes", request.method());
    refuse(request.into_body(), ApiError::new(status, message))
}

async fn generate(State(server): Shared, translate: Translate, headers: HeaderMap, upload: Upload) -> Result<Response> {
    let id = headers.get("x-request-id").and_then(|id| id.to_str().ok()).map(String::from);
    Reply::start(server, translate, upload, id).await?.respond().await
}

fn answered_by<F>(answer: fn(Arc<Server>, Upload) -> F) -> MethodRouter<Arc<Server>>
where
    F: Future<Output = Result<Response>> + Send + 'static,
{
    post(move |State(server): Shared, upload: Upload| answer(server, upload))
}

fn cards(server: &Server) -> impl Iterator<Item = Value> {
    let card = |model: &Served, name| {
        let text = server.text.as_ref().filter(|_| model.job() == Job::Text);
        json!({
            "id": name,
            "object": "model",
            "created": server.created,
            "owned_by": "tokmill",
            "root": model.config.model,
            "max_model_len": text.map(|text| text.engine.info().max_model_len),
        })
    };
    // Clients that take the first model expect it to chat.
    let (text, others): (Vec<_>, Vec<_>) = server.served.iter().partition(|model| model.job() == Job::Text);
    text.into_iter().chain(others).flat_map(move |model| model.config.names().iter().map(move |name| card(model, name)))
}

async fn models(State(server): Shared) -> Response {
    json::respond(&json!({"object": "list", "data": cards(&server).collect::<Value>()}))
}

async fn model(State(server): Shared, Path(name): Path<String>) -> Result<Response> {
    let card = cards(&server).find(|card| card["id"] == name);
    card.map(|card| json::respond(&card)).ok_or_else(|| server.no_such_model(&name))
}

async fn health(State(server): Shared) -> Result<()> {
    server.stages.health().map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error))
}

async fn scrape(State(server): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::render(&server))
}

/// The engine to trace, and where its traces go.
async fn profiled(server: &Server, query: RawQuery, upload: Upload) -> Result<(&Engine, std::path::PathBuf)> {
    let check = server.workers.run(upload.body().len(), move || {
        // These routes take no parameter, but `vllm bench serve --profile` sends them a whole completion request.
        let is_benchmark = json::members(upload.body()).is_ok_and(|members| members.contains_key("model"));
        Parameters::read(query.0.as_deref(), if is_benchmark { &[] } else { upload.body() }, &[])
    });
    check.await?;
    let off = || ApiError::new(StatusCode::NOT_FOUND, "profiling is off; start the server with --profile-dir FOLDER");
    server.stages.engines().next().zip(server.config.profile_dir.clone()).ok_or_else(off)
}

async fn start_profile(State(server): Shared, query: RawQuery, upload: Upload) -> Result<()> {
    Ok(profiled(&server, query, upload).await?.0.start_profile()?)
}

async fn stop_profile(State(server): Shared, query: RawQuery, upload: Upload) -> Result<Response> {
    let (engine, folder) = profiled(&server, query, upload).await?;
    let trace = engine.stop_profile().await?;
    off_thread(move || match trace.save(&folder) {
        Ok(path) => Ok(json::respond(&json!({"trace": path.to_string_lossy()}))),
        Err(error) => Err(ApiError::internal(format!("could not write the trace in {}: {error}", folder.display()))),
    })
    .await
}
