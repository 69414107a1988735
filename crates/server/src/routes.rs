//! Every route, and the handlers that are too small for a file.

use std::sync::Arc;

use anyhow::Context;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};
use serde_json::{Value, json};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::error::{ApiError, Result};
use crate::gate::{Upload, gate, refuse};
use crate::reply::{DIALECTS, Reply, Translate, off_thread};
use crate::{Server, anthropic, control, json, metrics, openapi, render, tokenize};

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> anyhow::Result<Router> {
    let mut router = Router::new()
        .route("/v1/messages/count_tokens", answered_by(anthropic::count_tokens))
        .route("/v1/completions/render", answered_by(render::completions))
        .route("/v1/chat/completions/render", answered_by(render::chat))
        .route("/tokenize", answered_by(tokenize::tokenize))
        .route("/detokenize", answered_by(tokenize::detokenize))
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
    if server.engine.info().sleep_mode {
        router = router.merge(control::routes());
    }
    Ok(router
        .fallback(async |request| no_route(request, StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async |request| no_route(request, StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(server.clone(), gate))
        .layer(cors(&server.config.allowed_origins)?)
        .with_state(server))
}

fn cors(origins: &[String]) -> anyhow::Result<CorsLayer> {
    // An address bar shows a slash that the `Origin` header lacks.
    let parse = |origin: &String| {
        HeaderValue::from_str(origin.trim_end_matches('/')).with_context(|| format!("{origin:?} is not an origin"))
    };
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        AllowOrigin::list(origins.iter().map(parse).collect::<anyhow::Result<Vec<_>>>()?)
    };
    // A wildcard for headers would not cover `Authorization`.
    Ok(CorsLayer::new().allow_origin(allowed).allow_methods(Any).allow_headers(AllowHeaders::mirror_request()))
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

fn answered_by(answer: fn(&Server, &[u8]) -> Result<Value>) -> MethodRouter<Arc<Server>> {
    post(async move |State(server): Shared, upload: Upload| {
        off_thread(move || Ok(json::respond(&answer(&server, upload.body())?))).await
    })
}

async fn models(State(server): Shared) -> Response {
    let cards: Value = server.config.names.iter().map(|name| card(&server, name)).collect();
    json::respond(&json!({"object": "list", "data": cards}))
}

async fn model(State(server): Shared, Path(name): Path<String>) -> Result<Response> {
    server.check_model(&name)?;
    Ok(json::respond(&card(&server, &name)))
}

fn card(server: &Server, name: &str) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": server.created,
        "owned_by": "tokmill",
        "root": server.config.model,
        "max_model_len": server.engine.info().max_model_len,
    })
}

async fn health(State(server): Shared) -> Result<()> {
    server.engine.health().map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error))
}

async fn scrape(State(server): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::render(&server))
}

fn profile_folder(server: &Server) -> Result<std::path::PathBuf> {
    let off = || ApiError::new(StatusCode::NOT_FOUND, "profiling is off; start the server with --profile-dir FOLDER");
    server.config.profile_dir.clone().ok_or_else(off)
}

async fn start_profile(State(server): Shared) -> Result<()> {
    profile_folder(&server)?;
    Ok(server.engine.start_profile()?)
}

async fn stop_profile(State(server): Shared) -> Result<Response> {
    let folder = profile_folder(&server)?;
    let trace = server.engine.stop_profile().await?;
    off_thread(move || match trace.save(&folder) {
        Ok(path) => Ok(json::respond(&json!({"trace": path.to_string_lossy()}))),
        Err(error) => Err(ApiError::internal(format!("could not write the trace in {}: {error}", folder.display()))),
    })
    .await
}
