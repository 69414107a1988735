//! The checks that every platform must pass.
