//! What the step loop shares with the threads that submit requests and read replies.

mod control;
mod mailbox;
mod shared;
mod stats;

pub use control::{Control, InFlight, Status, Weights};
pub(crate) use mailbox::{Mailbox, Message, Token};
pub(crate) use shared::{Shared, Ticket};
pub use stats::{Histogram, Stats};
