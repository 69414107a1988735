//! The one error type, and how it is printed for each family of clients.

use std::fmt;

use axum::Extension;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::respond;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// Why a request was not served. Routers retry a 5xx, so a request's own fault is always a 4xx.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The request field at fault.
    pub param: Option<String>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl fmt::Display) -> Self {
        Self { status, message: format!("{message:#}"), param: None }
    }

    pub fn bad_request(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn invalid(param: impl Into<String>, message: impl fmt::Display) -> Self {
        Self { param: Some(param.into()), ..Self::bad_request(message) }
    }

    pub(crate) fn internal(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn openai(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "AuthenticationError",
            403 => "PermissionDeniedError",
            404 => "NotFoundError",
            409 => "ConflictError",
            503 => "ServiceUnavailableError",
            500.. => "InternalServerError",
            _ => "BadRequestError",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.status.as_u16()}})
    }

    pub(crate) fn anthropic(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }

    /// The reply to a request for `path`, in the shape that the path's clients parse.
    pub(crate) fn respond(&self, path: &str) -> Response {
        let body = if path.starts_with("/v1/messages") { self.anthropic() } else { self.openai() };
        let mut response = (self.status, respond::json(&body)).into_response();
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

impl From<tokmill_engine::Error> for ApiError {
    fn from(error: tokmill_engine::Error) -> Self {
        use tokmill_engine::Error;
        match error {
            Error::Invalid { field, message } => Self::invalid(field, message),
            Error::Overloaded | Error::NoMemory(_) | Error::ShuttingDown | Error::Asleep => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
            }
            Error::Conflict(_) => Self::new(StatusCode::CONFLICT, error),
            Error::Corrupted | Error::Failed(_) | Error::Dead(_) => Self::internal(error),
        }
    }
}

/// Only a status, with the error attached. The `auth` layer knows the request's path, and prints it.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

/// Returns a 400 that blames `param`, unless the condition holds.
macro_rules! require {
    ($condition:expr, $param:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::http::error::ApiError::invalid($param, format_args!($($message)+)));
        }
    };
}
pub(crate) use require;
