//! The CPU platform.
