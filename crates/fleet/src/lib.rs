//! What a worker needs to be one of many behind a router.
//!
//! [`Publisher`] tells routers what the prefix cache holds. [`Peers`] hands the pages of a prompt from the worker that
//! computed it to the one that decodes. Those, and the ranks of one model, talk over a [`connection`].

mod config;
pub mod connection;
mod events;
mod transfer;

pub use config::{EventsConfig, TransferConfig};
pub use events::Publisher;
pub use transfer::{KvTransferParams, LeaseId, Peers, PromptHash};
