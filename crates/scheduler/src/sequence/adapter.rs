//! The adapter that a request asks for.

use std::sync::Arc;

use tokmill_program::Adapter;

/// Only its weights decide what it computes, and so its slot and its pages.
#[derive(Clone, Debug)]
pub struct NamedAdapter {
    pub name: Arc<str>,
    /// Counts up from 1, with each adapter that the engine is given.
    pub id: u64,
    pub weights: Arc<Adapter>,
}
