//! Runs plans. One [`machine`] executes the instructions of decoders and encoders alike, over a [`batch`] that says
//! whose rows they are.

pub mod batch;
pub mod cache;
pub mod decoder;
pub mod encoder;
pub mod head;
mod machine;
pub mod profiler;
pub mod runner;
