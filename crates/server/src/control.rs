//! The routes with which a trainer pauses the engine, puts it to sleep and gives it new weights.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde::Deserialize;
use serde_json::{Value, json};
use tokmill_engine::{Control, InFlight, Parts, Status};
use utoipa::ToSchema;

use crate::error::{ApiError, Result, require};
use crate::gate::Upload;
use crate::reply::off_thread;
use crate::{Server, json, limits};

/// What the dialects put before a request's id in its reply.
const ID_PREFIXES: [&str; 4] = ["cmpl-", "chatcmpl-", "resp_", "msg_"];

#[derive(Deserialize, ToSchema)]
pub struct UpdateRequest {
    /// A folder of safetensors files, or a GGUF file, on the server's machine.
    #[schema(value_type = String)]
    model_path: PathBuf,
    /// What replies call these weights. The default counts the updates.
    #[schema(value_type = Option<String>)]
    weight_version: Option<Value>,
    /// Otherwise open requests go on with the new weights.
    abort_all_requests: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
pub struct AbortRequest {
    /// With none, every open request is aborted.
    request_ids: Option<Vec<String>>,
}

pub fn routes() -> Router<Arc<Server>> {
    let tell = |name: &'static str, is: fn(&Status) -> bool| {
        get(async move |State(server): State<Arc<Server>>| {
            server.text().map(|model| json::respond(&json!({name: is(&model.engine.status())})))
        })
    };
    Router::new()
        .route("/pause", change(pause))
        .route("/resume", change(|_| Ok(Control::Resume)))
        .route("/sleep", change(sleep))
        .route("/wake_up", change(wake))
        .route("/reset_prefix_cache", change(|_| Ok(Control::ClearCache)))
        .route("/is_paused", tell("is_paused", |status| status.paused))
        .route("/is_sleeping", tell("is_sleeping", Status::is_asleep))
        .route("/update_weights_from_disk", post(update))
        .route("/abort_requests", post(abort))
}

struct Parameters(Vec<(String, String)>);

impl Parameters {
    /// What each value of a parameter stands for.
    fn all<T: Copy>(&self, name: &str, meanings: &[(&str, T)]) -> Result<Vec<T>> {
        let meaning = |(_, value): &(String, String)| {
            let found = meanings.iter().find(|(word, _)| word.eq_ignore_ascii_case(value));
            found.map(|(_, meaning)| *meaning).ok_or_else(|| {
                let words: Vec<_> = meanings.iter().map(|(word, _)| *word).collect();
                ApiError::invalid(
                    name,
                    format!("{name} is {:?}; it must be one of {}", json::shorten(value), words.join(", ")),
                )
            })
        };
        self.0.iter().filter(|(key, _)| key == name).map(meaning).collect()
    }

    fn flag(&self, name: &str) -> Result<Option<bool>> {
        Ok(self.all(name, &[("true", true), ("false", false), ("1", true), ("0", false)])?.pop())
    }

    fn mode(&self) -> Result<Option<InFlight>> {
        let named =
            self.all("mode", &[("abort", InFlight::Abort), ("wait", InFlight::Wait), ("keep", InFlight::Keep)])?.pop();
        // The older spelling of `wait`.
        Ok(named.or(self.flag("wait_for_inflight_requests")?.filter(|&waits| waits).map(|_| InFlight::Wait)))
    }
}

fn pause(given: &Parameters) -> Result<Control> {
    let (in_flight, clear_cache) =
        (given.mode()?.unwrap_or(InFlight::Abort), given.flag("clear_cache")?.unwrap_or(true));
    Ok(Control::Pause { in_flight, clear_cache })
}

fn sleep(given: &Parameters) -> Result<Control> {
    let park_weights = given.all("level", &[("1", true), ("2", false)])?.pop().unwrap_or(true);
    Ok(Control::Sleep { in_flight: given.mode()?, park_weights })
}

fn wake(given: &Parameters) -> Result<Control> {
    let is_kv = given.all("tags", &[("weights", false), ("kv_cache", true)])?;
    let wanted = |kv| is_kv.is_empty() || is_kv.contains(&kv);
    Ok(Control::Wake(Parts { weights: wanted(false), kv: wanted(true) }))
}

fn change(read: fn(&Parameters) -> Result<Control>) -> MethodRouter<Arc<Server>> {
    post(async move |State(server): State<Arc<Server>>, uri: Uri, _: Upload| {
        let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let control = read(&Parameters(pairs.into_owned().collect()))?;
        let status = off_thread(move || Ok(server.text()?.engine.control(control)?)).await?;
        Ok::<_, ApiError>(json::respond(&json!({"status": status.name(), "weight_version": &*status.weight_version})))
    })
}

async fn update(State(server): State<Arc<Server>>, upload: Upload) -> Result<Response> {
    let UpdateRequest { model_path: folder, weight_version, abort_all_requests } = json::parse(upload.body())?;
    // Trainers often send their step as a number.
    let version = weight_version.map(|version| version.as_str().map_or_else(|| version.to_string(), String::from));
    let (bytes, limit) = (version.as_ref().map_or(0, String::len), limits::REQUEST_ID_BYTES);
    require!(bytes <= limit, "weight_version", "weight_version has {bytes} bytes; the limit is {limit}");
    let in_flight = if abort_all_requests == Some(true) { InFlight::Abort } else { InFlight::Keep };
    let update = move || Ok(server.text()?.engine.control(Control::Update { folder, version, in_flight })?);
    Ok(match off_thread(update).await {
        Ok(Status { weight_version, .. }) => json::respond(
            &json!({"success": true, "message": "the weights are updated", "weight_version": &*weight_version}),
        ),
        // SGLang's clients read `success` and `message`.
        Err(error) => {
            let body = json!({"success": false, "message": error.message, "error": error.openai()["error"]});
            (error.status, json::respond(&body)).into_response()
        }
    })
}

async fn abort(State(server): State<Arc<Server>>, upload: Upload) -> Result<Response> {
    let request: AbortRequest = if upload.body().is_empty() { Default::default() } else { json::parse(upload.body())? };
    let ids = request.request_ids.unwrap_or_default();
    let bare = ids.iter().flat_map(|id| ID_PREFIXES.iter().chain(&[""]).filter_map(|prefix| id.strip_prefix(prefix)));
    let bare: HashSet<&str> = bare.collect();
    let aborted = server.text()?.engine.abort(|id| bare.is_empty() || bare.contains(id));
    Ok(json::respond(&json!({"aborted": aborted})))
}
