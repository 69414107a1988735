//! `/start_profile` and `/stop_profile`.

use std::sync::Arc;

use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::json;
use tokmill_engine::Engine;

use super::parameters::Parameters;
use crate::http::blocking::{self, off_thread};
use crate::http::error::{ApiError, Result};
use crate::http::upload::Upload;
use crate::http::{json, respond};
use crate::state::Server;

/// The engine to trace, and where its traces go.
async fn profiled(server: &Server, query: RawQuery, upload: Upload) -> Result<(&Engine, std::path::PathBuf)> {
    let check = blocking::parse(upload.body().len(), move || {
        // These routes take no parameter, but `vllm bench serve --profile` sends them a whole completion request.
        let is_benchmark = json::members(upload.body()).is_ok_and(|members| members.contains_key("model"));
        Parameters::read(query.0.as_deref(), if is_benchmark { &[] } else { upload.body() }, &[])
    });
    check.await?;
    let off = || ApiError::new(StatusCode::NOT_FOUND, "profiling is off; start the server with --profile-dir FOLDER");
    server.stages.engines().next().zip(server.config.profile_dir.clone()).ok_or_else(off)
}

pub async fn start(State(server): State<Arc<Server>>, query: RawQuery, upload: Upload) -> Result<()> {
    Ok(profiled(&server, query, upload).await?.0.start_profile()?)
}

pub async fn stop(State(server): State<Arc<Server>>, query: RawQuery, upload: Upload) -> Result<Response> {
    let (engine, folder) = profiled(&server, query, upload).await?;
    let trace = engine.stop_profile().await?;
    off_thread(move || match trace.save(&folder) {
        Ok(path) => Ok(respond::json(&json!({"trace": path.to_string_lossy()}))),
        Err(error) => Err(ApiError::internal(format!("could not write the trace in {}: {error}", folder.display()))),
    })
    .await
}
