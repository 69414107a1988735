//! The HTTP server. What a text request means is the business of `tokmill_frontend`; this crate speaks the wire.
//!
//! Each folder imports only from those below it.
//!
//! | Module | Task |
//! |---|---|
//! | `routes` | Every route and layer, in one list. Start reading here |
//! | `web` | The files of the web page |
//! | `batch` | The routes that a line of a batch file may name |
//! | `operations` | Health, metrics, profiles, the list of models, and a trainer's controls |
//! | `pooling` | The routes of embedders, rerankers and classifiers |
//! | `dialects` | OpenAI's and Anthropic's text routes: a body to a query, and a reply to JSON or events |
//! | `media` | The routes for transcription, speech and image generation |
//! | `state` | The [`Server`]: its settings and its models |
//! | `http`, `limits` | Sockets, keys, origins, bodies, errors and responses |

mod batch;
mod dialects;
mod http;
mod limits;
mod media;
mod operations;
mod pooling;
mod routes;
mod serve;
mod state;
mod web;

pub use http::error::ApiError;
pub use http::listen::{bind, listen};
pub use http::tls::{ClientAuth, Tls};
pub use state::{Config, Served, Server};
