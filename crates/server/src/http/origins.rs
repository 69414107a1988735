//! Which web pages may call the server.
//!
//! CORS only keeps a page from reading the reply: a browser sends any page's plain POST. So a server that has no key
//! refuses a foreign page's request outright.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::json;
use tokmill_frontend::shorten;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::auth::report;
use super::error::ApiError;
use super::upload::refuse;

/// The schemes of pages that come from the network. Any other belongs to a program that the user has installed.
const WEB_SCHEMES: [&str; 5] = ["http", "https", "ftp", "ipfs", "ipns"];

pub struct Origins {
    /// `--allowed-origins`.
    listed: Option<Vec<String>>,
    has_keys: bool,
    machine_names: Vec<String>,
}

impl Origins {
    pub fn new(listed: Option<&[String]>, has_keys: bool) -> Result<Arc<Self>> {
        // An address bar shows a slash that the `Origin` header lacks.
        let as_sent =
            |origin: &String| origin.strip_suffix('/').filter(|it| !it.ends_with('/')).unwrap_or(origin).into();
        let listed: Option<Vec<String>> = listed.map(|listed| listed.iter().map(as_sent).collect());
        for origin in listed.iter().flatten() {
            let has_host = origin.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
            ensure!(
                has_host || origin == "*" || origin == "null",
                "--allowed-origins has {origin:?}; give whole origins such as https://example.com:8443, or *"
            );
        }
        let full = sysinfo::System::host_name().unwrap_or_default().to_ascii_lowercase();
        let short = full.split('.').next().unwrap_or_default();
        let machine_names = vec![short.into(), format!("{short}.local"), full.clone()];
        Ok(Arc::new(Self { listed, has_keys, machine_names }))
    }

    /// Lets the listed pages read replies, or without a list all that are served.
    pub fn cors(self: &Arc<Self>) -> CorsLayer {
        let allowed = if self.is_listed("*") || self.listed.is_none() {
            AllowOrigin::any()
        } else {
            let own = self.clone();
            AllowOrigin::predicate(move |origin, _| origin.to_str().is_ok_and(|origin| own.is_listed(origin)))
        };
        // A wildcard for headers would not cover `Authorization`.
        CorsLayer::new().allow_origin(allowed).allow_methods(Any).allow_headers(AllowHeaders::mirror_request())
    }

    fn is_listed(&self, origin: &str) -> bool {
        self.listed.iter().flatten().any(|listed| listed == "*" || listed.eq_ignore_ascii_case(origin))
    }

    /// `host` is the request's `Host` header.
    fn is_local(&self, origin: &str, host: &str) -> bool {
        let origin = origin.to_ascii_lowercase();
        // Any page can give itself the origin `null`, with a sandboxed frame.
        let Some((scheme, authority)) = origin.split_once("://") else { return false };
        if !WEB_SCHEMES.contains(&scheme) {
            return true;
        }
        let Ok(parsed) = authority.parse::<Authority>() else { return false };
        let name = parsed.host();
        let address = name.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let is_loopback = name == "localhost"
            || name.ends_with(".localhost")
            || address.is_some_and(|address| address.to_canonical().is_loopback());
        // Whoever owns any other name can point it at this machine, and their page then has the server's own origin.
        let is_own = address.is_some() || self.machine_names.iter().any(|own| own == name);
        is_loopback || is_own && authority.eq_ignore_ascii_case(host)
    }

    fn refusal(&self, headers: &HeaderMap) -> Option<ApiError> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let origin = text(header::ORIGIN)?;
        if self.has_keys || self.is_listed(&origin) || self.is_local(&origin, &text(header::HOST).unwrap_or_default()) {
            return None;
        }
        let message = format!(
            "a web page from another origin may not call a server that has no API key; to allow this one, start the \
             server with --allowed-origins '{}'",
            json!([shorten(&origin)])
        );
        Some(ApiError::new(StatusCode::FORBIDDEN, message))
    }
}

pub async fn refuse_foreign(State(origins): State<Arc<Origins>>, request: Request, next: Next) -> Response {
    let Some(error) = origins.refusal(request.headers()) else { return next.run(request).await };
    let (head, body) = request.into_parts();
    report(&refuse(body, error), head.uri.path())
}
