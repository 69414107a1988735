//! Text in and out of a model.
//!
//! On the way in, a [`ChatRenderer`] turns a [`Chat`] into a [`Prompt`] with the model's [`ChatTemplate`], the
//! [`Tokenizer`] encodes it, and [`Formats`] makes a [`Plan`] for the reply. While the reply is generated, a
//! [`Matcher`] holds it to its [`Grammar`]. On the way out, a [`Detokenizer`] turns tokens into text and watches for
//! stop strings, and a [`ReplyParser`] splits that text into reasoning, content and tool calls.
//!
//! A module imports only from those before it in this order: `python`, `stops`, `config`, `tokenizer`, `template`,
//! `formats`, `ends`, `renderer`, `reply`, `grammar`, `detokenizer`, `plan`.

mod config;
mod detokenizer;
mod ends;
mod formats;
mod grammar;
mod plan;
mod python;
mod renderer;
mod reply;
mod stops;
mod template;
pub mod testing;
mod tokenizer;

pub use config::read_text;
pub use detokenizer::{Detokenizer, Piece, TextOptions};
pub use ends::end_tokens;
pub use formats::Formats;
pub use grammar::{Allowance, Constraint, Grammar, GrammarCompiler, Matcher, host_grammar_trials};
pub use plan::{Plan, ToolChoice, Wanted};
pub use renderer::ChatRenderer;
pub use reply::{ReplyEvent, ReplyParser};
pub use template::{Chat, ChatTemplate};
pub use tokenizer::{Frame, Prompt, Slot, Tokenizer};
