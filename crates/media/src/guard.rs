//! What every decoder of a client's file runs under.

use std::panic::{UnwindSafe, catch_unwind};

use anyhow::{Result, bail, ensure};

/// Runs a decoder on a file of `len` bytes. Some of them panic on damage that they do not check for.
pub fn guard<T>(what: &str, len: usize, limit: usize, decode: impl FnOnce() -> Result<T> + UnwindSafe) -> Result<T> {
    ensure!(len > 0, "the {what} is empty");
    ensure!(len <= limit, "the {what} has {len} bytes, the limit is {limit}; send a smaller file");
    catch_unwind(decode).unwrap_or_else(|_| bail!("the {what} is damaged; encode it again"))
}
