//! The routes for those who run the server, and for routers and trainers.

pub mod adapters;
pub mod control;
pub mod info;
pub mod metrics;
pub mod openapi;
mod parameters;
pub mod profile;
pub mod status;
