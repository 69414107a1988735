//! Text in and out of a model.
//!
//! On the way in, a [`ChatTemplate`] renders a [`Chat`] and the [`Tokenizer`] encodes it. On the way out, a
//! [`Detokenizer`] turns tokens into text and watches for stop strings.

mod config;
mod detokenizer;
mod stops;
mod template;
pub mod testing;
mod tokenizer;
mod vocabulary;

pub use detokenizer::{Detokenizer, Piece, TextOptions};
pub use template::{Chat, ChatTemplate};
pub use tokenizer::Tokenizer;
