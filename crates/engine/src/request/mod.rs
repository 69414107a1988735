//! A request, and its checks.

mod checks;
mod fields;

pub use checks::{MAX_BAD_WORDS, MAX_CHOICES, MAX_STOP_BYTES, MAX_STOPS};
pub use fields::{Prompt, Request, Rule, Tenant};
