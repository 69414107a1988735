//! `/info`: what is served, on which device, and within which limits.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use tokmill_engine::PAGE_TOKENS;
use tokmill_frontend::Frontend;

use crate::http::respond;
use crate::state::{Served, Server};

pub async fn info(State(server): State<Arc<Server>>) -> Response {
    let model = |model: &Served| json!({"names": model.config.names(), "route": model.task().description()[1]});
    let has_vision = server.stages.chat.as_ref().is_some_and(|chat| chat.vision.is_some());
    respond::json(&json!({
        "version": env!("CARGO_PKG_VERSION"),
        "models": server.served.iter().map(model).collect::<Value>(),
        "text": server.text.as_ref().map(|frontend| text(frontend, has_vision)),
    }))
}

fn text(frontend: &Frontend, has_vision: bool) -> Value {
    let (engine, config) = (frontend.engine(), frontend.config());
    let info = engine.info();
    // A model that is parked for another stage wakes by itself.
    let state = if info.sleep_mode { engine.status().name() } else { "running" };
    json!({
        "model": config.model,
        "device": info.device,
        "state": state,
        "max_model_len": info.max_model_len,
        "max_num_seqs": info.max_num_seqs,
        "max_num_batched_tokens": info.max_num_batched_tokens,
        "kv_tokens": info.pages * PAGE_TOKENS,
        "max_logprobs": config.max_logprobs,
        "takes_pictures": has_vision && config.max_images != Some(0),
        "sparse_policies": engine.policies().iter().map(|policy| policy.name.as_str()).collect::<Value>(),
    })
}
