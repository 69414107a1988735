//! What every request passes through: the API key, and the printing of its error.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Extensions, HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokmill_engine::Tenant;

use super::error::ApiError;
use super::upload::refuse;

/// Routers and Prometheus read these without a key.
const OPEN_PATHS: [&str; 4] = ["/health", "/ping", "/load", "/metrics"];

/// The hashes of the API keys, which compare in constant time. If there are none, no key is needed.
#[derive(Clone)]
pub struct Keys(Arc<[blake3::Hash]>);

impl Keys {
    /// A header cannot carry the white space around a key, such as the line end of the file that it came from.
    pub fn new(keys: &[String]) -> anyhow::Result<Self> {
        let keys = keys.iter().map(|key| key.trim());
        anyhow::ensure!(keys.clone().all(|key| !key.is_empty()), "an API key is empty; give a key, or none at all");
        Ok(Self(keys.map(|key| blake3::hash(key.as_bytes())).collect()))
    }

    /// Each key is a tenant of its own. `None` if the request lacks a key that it needs.
    fn tenant(&self, headers: &HeaderMap) -> Option<Tenant> {
        if self.0.is_empty() {
            return Some(Tenant::default());
        }
        let bytes = |name| headers.get(name).map(HeaderValue::as_bytes);
        let bearer = bytes(header::AUTHORIZATION.as_str()).and_then(|value| value.split_at_checked("bearer ".len()));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
        let mut sent = bearer.into_iter().chain(bytes("x-api-key")).map(|key| blake3::hash(key.trim_ascii()));
        sent.find(|hash| self.0.contains(hash)).map(|hash| Tenant(hash.into()))
    }
}

/// Of a request that has passed [`require_key`].
pub fn tenant(extensions: &Extensions) -> Tenant {
    extensions.get().copied().unwrap_or_default()
}

pub async fn require_key(State(keys): State<Keys>, mut request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let tenant = keys.tenant(request.headers());
    let response = if tenant.is_some() || OPEN_PATHS.contains(&uri.path()) {
        request.extensions_mut().insert(tenant.unwrap_or_default());
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        refuse(request.into_body(), ApiError::new(StatusCode::UNAUTHORIZED, message)).into_response()
    };
    match response.extensions().get::<ApiError>() {
        Some(error) => report(error, uri.path()),
        None => response,
    }
}

/// Logs a failure, and prints it for the clients of `path`.
pub fn report(error: &ApiError, path: &str) -> Response {
    // A message may quote the request, so it stays out of the log.
    tracing::warn!(path, status = error.status.as_u16(), "request failed");
    error.respond(path)
}
