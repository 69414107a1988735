//! Responses: JSON, and streams of server-sent events.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use serde_json::Value;
use tokmill_engine::memory::Reservation;

pub fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("a reply has only string and integer keys");
}

pub fn json(value: &impl Serialize) -> Response {
    let mut body = Vec::new();
    write_json(&mut body, value);
    json_text(body)
}

pub fn json_text(json: impl Into<Bytes>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json.into()).into_response()
}

/// A body that keeps its part of the memory budget until its last byte has been sent.
pub fn reserved(body: Vec<u8>, memory: Reservation) -> Bytes {
    struct Reserved {
        body: Vec<u8>,
        _memory: Reservation,
    }
    impl AsRef<[u8]> for Reserved {
        fn as_ref(&self) -> &[u8] {
            &self.body
        }
    }
    memory.shrink_to(body.len());
    Bytes::from_owner(Reserved { body, _memory: memory })
}

/// Appends an unnamed server-sent event. Compact JSON has no line break, so it is always one `data` line.
pub fn event(out: &mut Vec<u8>, write_data: impl FnOnce(&mut Vec<u8>)) {
    out.extend(b"data: ");
    write_data(out);
    out.extend(b"\n\n");
}

/// Appends a server-sent event that is named after its `type` member.
pub fn named_event(out: &mut Vec<u8>, data: &Value) {
    out.extend(b"event: ");
    out.extend(data["type"].as_str().unwrap_or_default().as_bytes());
    out.push(b'\n');
    event(out, |out| write_json(out, data));
}

/// The reply that is a stream of server-sent events.
pub fn events(writes: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    streamed("text/event-stream; charset=utf-8", Body::from_stream(writes.map(Ok::<_, Infallible>)))
}

pub fn streamed(content_type: &'static str, body: Body) -> Response {
    // The last header keeps nginx from holding the pieces back.
    let headers = [
        (header::CONTENT_TYPE.as_str(), content_type),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, body).into_response()
}
