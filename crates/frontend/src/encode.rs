//! Tokenizes a client's text, within the limits on the time and memory that this takes.

use tokmill_engine::TokenId;
use tokmill_engine::memory::SHARED;
use tokmill_text::{Prompt, Tokenizer};

use crate::error::{Result, invalid, require};
use crate::limits;

/// Text that a thread may tokenize at once, outside the budget.
pub const PIECE_BYTES: usize = 16 << 10;
/// What the tokenizer takes for each byte of that.
const MEMORY_PER_BYTE: usize = 300;

/// For a model that takes `context` tokens. An error blames `field`.
pub fn encode(
    tokenizer: &Tokenizer,
    context: usize,
    field: &'static str,
    prompt: &Prompt,
    add_special_tokens: bool,
) -> Result<Vec<TokenId>> {
    let (bytes, limit) = (prompt.text().len(), limits::text_bytes(context));
    require!(
        bytes <= limit,
        field,
        "This model's maximum context length is {context} tokens. The prompt has {bytes} bytes of text, and at most \
         {limit} are tokenized; shorten it"
    );
    let (piece, limit) = (tokenizer.longest_piece(prompt), limits::UNBROKEN_TEXT_BYTES);
    require!(
        piece <= limit,
        field,
        "the prompt has about {piece} bytes of text with no break between words; the limit is {limit}, so shorten it"
    );
    // Holders of memory may be waiting for this thread, so it cannot wait for them.
    let memory = SHARED.reservation(PIECE_BYTES * MEMORY_PER_BYTE);
    memory.try_grow_to(piece * MEMORY_PER_BYTE)?;
    tokenizer.encode_prompt(prompt, add_special_tokens).map_err(|error| invalid(field, error))
}
