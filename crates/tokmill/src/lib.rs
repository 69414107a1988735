//! Run a language model inside your own program, on the engine that `tokmill serve` uses.
//!
//! ```no_run
//! use tokmill::{Message, Model, Options, Params};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
//! let mut params = Params::default();
//! params.max_tokens = Some(64);
//! println!("{}", model.chat(&[Message::user("Why is the sky blue?")], &params)?.text()?);
//! # Ok::<(), tokmill::Error>(())
//! ```
//!
//! Calls block, and need no async runtime. Replies that are open together run in one batch, whether they were started
//! by one thread or by many. [`PoolingModel`] has embedders, rerankers and classifiers. To run on hardware of your own,
//! see [`platform`].

#![deny(missing_docs)]

mod adapters;
mod cli;
mod control;
mod error;
mod load;
mod model;
pub mod platform;
mod pooling;
#[doc(hidden)]
pub mod python;
mod registry;
mod reply;

pub use cli::main as cli_main;
pub use control::{InFlight, Sleep, State};
pub use error::{Error, ErrorKind};
pub use model::{Message, Model, Options, Params};
pub use pooling::{Convert, PoolingModel, PoolingParams};
pub use reply::{Finish, Piece, Reply};
