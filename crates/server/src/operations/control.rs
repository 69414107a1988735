//! The routes with which a trainer pauses the engine, puts it to sleep and gives it new weights.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Router;
use axum::extract::{RawQuery, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::json;
use tokmill_engine::{Control, InFlight, Parts, Status};
use tokmill_frontend::limits;

use super::parameters::{MODEL, Parameters};
use crate::http::blocking::{self, off_thread};
use crate::http::error::{ApiError, Result, require};
use crate::http::respond;
use crate::http::upload::Upload;
use crate::state::{Server, check_name};

/// What the dialects put before a request's id in its reply.
const ID_PREFIXES: [&str; 4] = ["cmpl-", "chatcmpl-", "resp_", "msg_"];

/// The parameters of each route. They include those of vLLM and SGLang that make no difference here: a reset always
/// covers the host tier, no KV outlives its weights, and the format of weights is told from their files.
const PAUSE: &[&str] = &["mode", "wait_for_inflight_requests", "clear_cache"];
const SLEEP: &[&str] = &["level", "mode", "wait_for_inflight_requests", "reset_connector"];
const WAKE_UP: &[&str] = &["tags"];
const RESET: &[&str] = &["reset_running_requests", "reset_external"];
const ABORT: &[&str] = &["request_ids"];
const UPDATE: &[&str] = &[
    "model_path",
    "weight_version",
    "abort_all_requests",
    "load_format",
    "flush_cache",
    "is_async",
    "keep_pause",
    "recapture_cuda_graph",
    "token_step",
    "torch_empty_cache",
];

pub fn routes() -> Router<Arc<Server>> {
    let tell = |name: &'static str, is: fn(&Status) -> bool| {
        get(async move |State(server): State<Arc<Server>>| {
            server.text().map(|model| respond::json(&json!({name: is(&model.engine().status())})))
        })
    };
    Router::new()
        .route("/pause", change(PAUSE, pause))
        .route("/resume", change(&[], |_| Ok(Control::Resume)))
        .route("/sleep", change(SLEEP, sleep))
        .route("/wake_up", change(WAKE_UP, wake))
        .route("/reset_prefix_cache", change(RESET, |_| Ok(Control::ClearCache)))
        .route("/is_paused", tell("is_paused", |status| status.paused))
        .route("/is_sleeping", tell("is_sleeping", Status::is_asleep))
        .route("/update_weights_from_disk", post(update))
        .route("/abort_requests", post(abort))
}

async fn read(server: &Server, query: RawQuery, upload: Upload, known: &'static [&str]) -> Result<Parameters> {
    let read = move |upload: Upload| Parameters::read(query.0.as_deref(), upload.body(), known);
    let given = blocking::parse(upload.body().len(), move || read(upload)).await?;
    check_name(server.text()?.config(), given.one(MODEL)?)?;
    Ok(given)
}

fn mode(given: &Parameters) -> Result<Option<InFlight>> {
    let named =
        given.choice("mode", &[("abort", InFlight::Abort), ("wait", InFlight::Wait), ("keep", InFlight::Keep)])?;
    // The older spelling of `wait`.
    if given.flag("wait_for_inflight_requests")? != Some(true) {
        return Ok(named);
    }
    let agrees = named.is_none_or(|mode| mode == InFlight::Wait);
    require!(agrees, "mode", "wait_for_inflight_requests means mode=wait, and mode says otherwise; give one");
    Ok(Some(InFlight::Wait))
}

fn pause(given: &Parameters) -> Result<Control> {
    let in_flight = mode(given)?.unwrap_or(InFlight::Abort);
    Ok(Control::Pause { in_flight, clear_cache: given.flag("clear_cache")?.unwrap_or(true) })
}

fn sleep(given: &Parameters) -> Result<Control> {
    let park_weights = given.choice("level", &[("1", true), ("2", false)])?.unwrap_or(true);
    Ok(Control::Sleep { in_flight: mode(given)?, park_weights })
}

fn wake(given: &Parameters) -> Result<Control> {
    let is_kv = given.choices("tags", &[("weights", false), ("kv_cache", true)])?;
    let wanted = |kv| is_kv.is_empty() || is_kv.contains(&kv);
    Ok(Control::Wake(Parts { weights: wanted(false), kv: wanted(true) }))
}

fn new_weights(given: &Parameters) -> Result<Control> {
    given.choice("load_format", &[("auto", ()), ("safetensors", ()), ("gguf", ())])?;
    let missing = || ApiError::invalid("model_path", "model_path is required");
    let folder = given.one("model_path")?.ok_or_else(missing)?.into();
    let version = given.one("weight_version")?.map(String::from);
    let (bytes, limit) = (version.as_ref().map_or(0, String::len), limits::REQUEST_ID_BYTES);
    require!(bytes <= limit, "weight_version", "weight_version has {bytes} bytes; the limit is {limit}");
    let in_flight = if given.flag("abort_all_requests")? == Some(true) { InFlight::Abort } else { InFlight::Keep };
    Ok(Control::Update { source: tokmill_engine::WeightSource::Path(folder), version, in_flight })
}

async fn apply(server: Arc<Server>, control: Control) -> Result<Status> {
    off_thread(move || Ok(server.text()?.engine().control(control)?)).await
}

fn change(known: &'static [&str], control: fn(&Parameters) -> Result<Control>) -> MethodRouter<Arc<Server>> {
    post(async move |State(server): State<Arc<Server>>, query: RawQuery, upload: Upload| {
        let control = control(&read(&server, query, upload, known).await?)?;
        let status = apply(server, control).await?;
        Ok::<_, ApiError>(respond::json(&json!({"status": status.name(), "weight_version": &*status.weight_version})))
    })
}

async fn update(State(server): State<Arc<Server>>, query: RawQuery, upload: Upload) -> Result<Response> {
    let control = new_weights(&read(&server, query, upload, UPDATE).await?)?;
    Ok(match apply(server, control).await {
        Ok(Status { weight_version, .. }) => respond::json(
            &json!({"success": true, "message": "the weights are updated", "weight_version": &*weight_version}),
        ),
        // SGLang's clients read `success` and `message`.
        Err(error) => {
            let body = json!({"success": false, "message": error.message, "error": error.openai()["error"]});
            (error.status, respond::json(&body)).into_response()
        }
    })
}

async fn abort(State(server): State<Arc<Server>>, query: RawQuery, upload: Upload) -> Result<Response> {
    let given = read(&server, query, upload, ABORT).await?;
    let mut ids = HashSet::new();
    for id in given.all("request_ids") {
        ids.insert(id);
        ids.extend(ID_PREFIXES.iter().filter_map(|prefix| id.strip_prefix(prefix)));
    }
    require!(
        given.is_empty || !ids.is_empty(),
        "request_ids",
        "request_ids is empty; list an id, or send no parameter at all to abort every request"
    );
    let aborted = server.text()?.engine().abort(|id| given.is_empty || ids.contains(id));
    Ok(respond::json(&json!({"aborted": aborted})))
}
