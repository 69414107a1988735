//! Each op, cut into tasks for the threads. None of them knows whether it serves a decoder or an encoder.

pub mod adapters;
pub mod attention;
pub mod collectives;
pub mod conv;
pub mod experts;
pub mod group_norm;
pub mod heads;
pub mod linear;
pub mod math;
pub mod recurrent;
pub mod route;
pub mod rowwise;
pub mod workers;
