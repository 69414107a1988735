//! What a worker needs to be one of many behind a router.
//!
//! [`Publisher`] tells routers what the prefix cache holds. [`Peers`] hands the pages of a prompt from the worker that
//! computed it to the one that decodes: `lend` is the first one's part, `pull` the second's, and `wire` lies between.

mod config;
mod events;
mod lend;
mod peers;
mod pull;
mod wire;

pub use config::{EventsConfig, TransferConfig};
pub use events::Publisher;
pub use peers::{Handover, Peers, Terms, Voucher};
