//! The ops that carry a state from token to token. Each goes through a span in order, so a token's arithmetic is the
//! same however it is reached.

pub mod causal_conv;
pub mod gated_delta;
pub mod sequence;
