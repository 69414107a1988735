//! The web page: the files of `web/src`, which are in the binary as they were written.

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use include_dir::{Dir, include_dir};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/web/src");

/// The page may run its own files and call its own server, and no string can become markup. The hash is that of the
/// script in `index.html`.
const POLICY: &str = "default-src 'none'; script-src 'self' 'sha256-SYavVNzLdzT4/U8sB/ZfLIM9MAcs4lr8YzP9f1PmfQY='; \
                      style-src 'self'; img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

/// The files are the same on every server, so they need no key and any origin may read them. That lets the page ask
/// for the key, and explain a refusal.
pub fn routes() -> Router {
    Router::new()
        .route("/", get(async |request: HeaderMap| file("index.html", &request)))
        .route("/web/{*path}", get(async |Path(path): Path<String>, request: HeaderMap| file(&path, &request)))
}

fn file(path: &str, request: &HeaderMap) -> Response {
    let Some(file) = FILES.get_file(path) else { return StatusCode::NOT_FOUND.into_response() };
    let content_type = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/javascript; charset=utf-8",
    };
    let tag = format!("\"{}\"", &blake3::hash(file.contents()).to_hex()[..16]);
    let headers = [
        (header::CONTENT_TYPE, content_type),
        // The browser asks each time whether its copy is current, so it never mixes two releases.
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, &tag),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        // Otherwise the browser would look up the host of each link in a reply.
        (header::X_DNS_PREFETCH_CONTROL, "off"),
    ];
    if request.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        return (StatusCode::NOT_MODIFIED, headers).into_response();
    }
    (headers, file.contents()).into_response()
}
