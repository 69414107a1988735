//! What every route needs of HTTP. None of it knows a model.

pub mod auth;
pub mod blocking;
pub mod error;
pub mod json;
pub mod listen;
pub mod origins;
pub mod respond;
pub mod tls;
pub mod upload;
