//! What one client may ask for. The engine and the grammar compiler have limits of their own; docs/api.md lists all.

use std::time::Duration;

pub const BODY_BYTES: usize = 16 << 20;
/// Parsing multiplies a body's size in memory, so bodies past this size take turns.
pub const LARGE_BODY_BYTES: usize = 1 << 20;
pub const LARGE_BODIES_AT_ONCE: usize = 4;
/// The time to send a body.
pub const UPLOAD: Duration = Duration::from_secs(60);
/// The time to send a request's headers. It is longer than clients and load balancers keep idle connections, so that
/// they are the ones to close them.
pub const IDLE: Duration = Duration::from_secs(620);
/// Bounds a request's headers, and the stream bytes that wait for one socket.
pub const CONNECTION_BUFFER: usize = 64 << 10;

pub const PROMPTS: usize = 1024;
/// Prompts times `n`.
pub const CHOICES: usize = 4096;
/// Each chunk of a stream repeats the id.
pub const REQUEST_ID_BYTES: usize = 256;
/// The tokens and alternatives that are held to be printed at once, which bounds the memory of a reply.
pub const REPLY_ENTRIES: usize = 1 << 23;

/// The longest text worth tokenizing. Real text has about four bytes to a token.
pub fn text_bytes(context: usize) -> usize {
    (32 * context).max(1 << 20)
}
