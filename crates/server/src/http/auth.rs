//! Who may call what: the API key, and the routes that need one from afar. A refusal is printed here, as any error is.

use std::net::IpAddr;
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

/// The two ends of a request's connection.
#[derive(Clone, Copy)]
pub struct Connection {
    pub client: IpAddr,
    pub server: IpAddr,
}

/// For the routes that control the server. To open it to other machines is to offer them its model, and no more.
pub async fn require_key_or_this_machine(State(keys): State<Keys>, request: Request, next: Next) -> Response {
    let is_local = |ends: &Connection| ends.client.to_canonical().is_loopback() || ends.client == ends.server;
    if !keys.0.is_empty() || request.extensions().get().is_some_and(is_local) {
        return next.run(request).await;
    }
    let message = "without an API key, only this machine may control the server; start it with --api-key";
    refuse(request.into_body(), ApiError::new(StatusCode::FORBIDDEN, message)).into_response()
}

/// Logs a failure, and prints it for the clients of `path`.
pub fn report(error: &ApiError, path: &str) -> Response {
    // A message may quote the request, so it stays out of the log.
    tracing::warn!(path, status = error.status.as_u16(), "request failed");
    error.respond(path)
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::routing::post;
    use axum::{Router, middleware};
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;

    use super::*;

    /// No socket is opened: the addresses are only what the listener would have noted.
    async fn status(keys: &[String], client: &str, server: &str) -> u16 {
        let guard = middleware::from_fn_with_state(Keys::new(keys).unwrap(), require_key_or_this_machine);
        let router = TowerToHyperService::new(Router::new().route("/sleep", post(async || ())).route_layer(guard));
        let connection = Connection { client: client.parse().unwrap(), server: server.parse().unwrap() };
        let request = Request::post("/sleep").extension(connection).body(Body::empty()).unwrap();
        router.call(request).await.unwrap().status().as_u16()
    }

    #[tokio::test]
    async fn another_machine_may_control_only_a_server_that_has_a_key() {
        for client in ["127.0.0.1", "::1", "::ffff:127.0.0.1", "192.0.2.1"] {
            assert_eq!(status(&[], client, "192.0.2.1").await, 200, "{client}");
        }
        assert_eq!(status(&[], "192.0.2.2", "192.0.2.1").await, 403);
        assert_eq!(status(&["key".into()], "192.0.2.2", "192.0.2.1").await, 200);
    }
}
