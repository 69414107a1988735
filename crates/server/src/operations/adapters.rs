//! The routes that load and unload LoRA adapters.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use serde::Deserialize;
use tokmill_engine::{AdapterSource, Adapters};
use tokmill_frontend::{shorten, switch};
use tokmill_models::{HubOptions, resolve_adapter};

use crate::http::blocking::off_thread;
use crate::http::error::{ApiError, Result, require};
use crate::http::json;
use crate::http::upload::Upload;
use crate::state::Server;

/// The longest path that Linux takes.
const PATH_BYTES: usize = 4096;

#[derive(Deserialize)]
struct Load {
    lora_name: String,
    lora_path: String,
    #[serde(default, deserialize_with = "switch")]
    load_inplace: Option<bool>,
}

#[derive(Deserialize)]
struct Unload {
    lora_name: String,
}

pub fn routes(hub: HubOptions) -> Router<Arc<Server>> {
    let load = async move |State(server): State<Arc<Server>>, upload: Upload| {
        off_thread(move || load(&server, json::parse(upload.body())?, &hub)).await
    };
    let unload = async |State(server): State<Arc<Server>>, upload: Upload| {
        off_thread(move || unload(&server, json::parse(upload.body())?)).await
    };
    Router::new().route("/v1/load_lora_adapter", post(load)).route("/v1/unload_lora_adapter", post(unload))
}

fn adapters(server: &Server) -> &Adapters {
    server.adapters().expect("only a server with adapters has these routes")
}

fn load(server: &Server, Load { lora_name: name, lora_path, load_inplace }: Load, hub: &HubOptions) -> Result<String> {
    require!(!server.has_model(&name), "lora_name", "{name:?} is the name of a model; give the adapter another");
    let may_replace = load_inplace == Some(true);
    adapters(server).check_new_name(&name, may_replace)?;
    let bytes = lora_path.len();
    require!((1..=PATH_BYTES).contains(&bytes), "lora_path", "lora_path has {bytes} bytes; give 1 to {PATH_BYTES}");
    let path = resolve_adapter(&lora_path, hub).map_err(|error| ApiError::invalid("lora_path", error))?;
    adapters(server).load(AdapterSource { name: name.clone(), root: lora_path, path }, may_replace)?;
    tracing::info!("loaded the adapter {name:?}");
    Ok(format!("Success: LoRA adapter '{name}' added successfully."))
}

fn unload(server: &Server, Unload { lora_name: name }: Unload) -> Result<String> {
    if !adapters(server).unload(&name) {
        let message = format!("there is no adapter {:?}; /v1/models lists them", shorten(&name));
        return Err(ApiError { status: StatusCode::NOT_FOUND, ..ApiError::invalid("lora_name", message) });
    }
    tracing::info!("unloaded the adapter {name:?}");
    Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
}
