//! What one query may ask for. The server, the engine and the grammar compiler have limits of their own; docs/api.md
//! lists all.

use std::time::Duration;

/// Prompts times `n`.
pub const CHOICES: usize = 4096;
/// Each chunk of a stream repeats the id.
pub const REQUEST_ID_BYTES: usize = 256;
/// The tokens and alternatives that are held to be printed at once. [`reply_bytes`] bounds their memory.
pub const REPLY_ENTRIES: usize = 1 << 23;
/// Those of them that are the logprobs of a prompt, printed again for a choice after its first. Each is about 75 bytes.
pub const REPEATED_SCORES: usize = 1 << 20;

/// The bodies whose pictures or speech wait to be opened, and what was fetched for them, together.
pub const ATTACHED_BYTES: usize = 1 << 30;
/// In one conversation.
pub const SOUNDS: usize = 32;
/// The time to fetch one picture.
pub const FETCH: Duration = Duration::from_secs(10);
pub const FETCHES_AT_ONCE: usize = 8;
/// The most files that are decoded at once, if there are as many cores.
pub const DECODERS: usize = 8;

/// The texts of one request to a pooling model. It is OpenAI's limit too.
pub const POOLED_INPUTS: usize = 2048;
/// The text of all its pairs, in which a query counts again for each document.
pub const PAIRED_BYTES: usize = 16 << 20;
/// The numbers in its reply.
pub const POOLED_VALUES: usize = 1 << 23;

/// A stretch of text that the tokenizer cannot take in pieces, such as one word.
pub const UNBROKEN_TEXT_BYTES: usize = 512 << 10;

/// The memory for the logprobs and printed prompts of the reply to a request of this size.
pub fn reply_bytes(sent_bytes: usize) -> usize {
    sent_bytes.saturating_mul(8).saturating_add(192 << 20)
}

/// The longest text worth tokenizing. Real text has about four bytes to a token.
pub fn text_bytes(context: usize) -> usize {
    (32 * context).max(1 << 20)
}
