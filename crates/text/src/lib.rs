//! Text in and out of a model.
//!
//! On the way in, a [`ChatTemplate`] renders a [`Chat`], the [`Tokenizer`] encodes it, and [`Formats`] makes a [`Plan`]
//! for the reply. While the reply is generated, a [`Matcher`] holds it to its [`Grammar`]. On the way out, a
//! [`Detokenizer`] turns tokens into text and watches for stop strings, and a [`ReplyParser`] splits that text into
//! reasoning, content and tool calls.

mod config;
mod detokenizer;
mod ends;
mod grammar;
mod reply;
mod stops;
mod template;
pub mod testing;
mod tokenizer;

pub use config::read_text;
pub use detokenizer::{Detokenizer, Piece, TextOptions};
pub use ends::end_tokens;
pub use grammar::{Constraint, Grammar, GrammarCompiler, Matcher};
pub use reply::{Formats, Plan, ReplyEvent, ReplyParser, ToolChoice, Wanted};
pub use template::{Chat, ChatTemplate};
pub use tokenizer::{Prompt, Tokenizer};
