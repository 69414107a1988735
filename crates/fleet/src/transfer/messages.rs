//! What a consumer and a producer say to each other, beside pages.

use serde::{Deserialize, Serialize};

/// What the consumer says first. The producer answers with an [`Answer`] of 0.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub lease: String,
    /// A hash of the prompt and its salt.
    pub prompt: String,
    /// Everything that decides a page's bytes, by name.
    pub identity: Vec<(String, String)>,
}

/// After that, the consumer sends ranges of pages. The answer to each is how many frames of one page follow.
pub type Answer = Result<usize, String>;
