//! What every request passes through: the API key, the limits on its body, and the printing of its error.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::error::{ApiError, Result};
use crate::{Server, limits};

/// Routers and Prometheus read these without a key.
const OPEN_PATHS: [&str; 2] = ["/health", "/metrics"];

pub async fn gate(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let response = if OPEN_PATHS.contains(&uri.path()) || is_authorized(&server.config.api_keys, request.headers()) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        refuse(request.into_body(), ApiError::new(StatusCode::UNAUTHORIZED, message)).into_response()
    };
    let Some(error) = response.extensions().get::<ApiError>() else { return response };
    // A message may quote the request, so it stays out of the log.
    tracing::warn!(path = uri.path(), status = error.status.as_u16(), "request failed");
    error.respond(uri.path())
}

fn is_authorized(keys: &[String], headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text(header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    // These hashes compare in constant time.
    let is_key = |sent: &str| keys.iter().any(|key| blake3::hash(key.as_bytes()) == blake3::hash(sent.as_bytes()));
    keys.is_empty() || bearer.into_iter().chain(text("x-api-key")).any(is_key)
}

/// Most clients read no reply until they have sent all of their body, so it is read and thrown away.
pub fn refuse(body: Body, error: ApiError) -> ApiError {
    discard(body.into_data_stream());
    error
}

fn discard(mut body: BodyDataStream) {
    tokio::spawn(timeout(limits::UPLOAD, async move { while let Some(Ok(_)) = body.next().await {} }));
}

/// A whole body, whatever its `Content-Type`.
pub struct Upload {
    body: Vec<u8>,
    /// A large body's turn, which lasts until it has been parsed and dropped.
    turn: Option<OwnedSemaphorePermit>,
}

impl Upload {
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Whoever takes the bytes keeps the turn for as long.
    pub fn into_parts(self) -> (Vec<u8>, Option<OwnedSemaphorePermit>) {
        (self.body, self.turn)
    }

    /// A large body waits for one of `turns`.
    pub async fn receive(body: Body, limit: usize, turns: &Arc<Semaphore>) -> Result<Self> {
        let late = |_| {
            let message = format!("the body did not arrive within {} seconds", limits::UPLOAD.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        };
        timeout(limits::UPLOAD, read(body, limit, turns)).await.map_err(late)?
    }
}

impl From<Vec<u8>> for Upload {
    fn from(body: Vec<u8>) -> Self {
        Self { body, turn: None }
    }
}

impl FromRequest<Arc<Server>> for Upload {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let limit = if server.takes_attachments() { limits::MEDIA_BODY_BYTES } else { limits::BODY_BYTES };
        Self::receive(request.into_body(), limit, &server.turns.large_bodies).await
    }
}

async fn read(body: Body, limit: usize, turns: &Arc<Semaphore>) -> Result<Upload> {
    let declared = body.size_hint().lower();
    let mut chunks = body.into_data_stream();
    let mut upload = Upload::from(Vec::new());
    while declared.max(upload.body.len() as u64) <= limit as u64 {
        if upload.body.len() > limits::LARGE_BODY_BYTES && upload.turn.is_none() {
            upload.turn = turns.clone().acquire_owned().await.ok();
        }
        match chunks.next().await {
            Some(Ok(chunk)) => upload.body.extend_from_slice(&chunk),
            Some(Err(error)) => return Err(ApiError::bad_request(format!("the body could not be read: {error}"))),
            None => return Ok(upload),
        }
    }
    discard(chunks);
    let message = format!("the body is larger than the limit of {limit} bytes");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
}
