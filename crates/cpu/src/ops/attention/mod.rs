//! Attention over paged KV: store the new keys and values, choose pages in sparse layers, and attend.

pub mod attend;
pub mod store;
pub mod summaries;
