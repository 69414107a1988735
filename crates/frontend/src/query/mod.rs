//! What a caller asks for. Every dialect of the server translates to this, and so does the Rust API.

mod fields;
mod images;
mod shapes;

use serde_json::{Number, Value, json};
use tokmill_engine::TokenId;
use tokmill_text::ToolChoice;

pub use self::fields::{Fields, JsonSchema, ResponseFormat, Side, StructuredOutputs};
pub use self::images::Images;
pub use self::shapes::{TextOr, number, switch};
use crate::error::{Result, require};

pub struct Query {
    pub input: Input,
    pub fields: Fields,
    /// Report the logprobs of generated tokens, with this many alternatives.
    pub logprobs: Option<usize>,
}

impl Query {
    /// Whether each choice starts with its prompt. A conversation's `echo` only repeats a message.
    pub(crate) fn echoes_prompts(&self) -> bool {
        self.fields.echo == Some(true) && matches!(self.input, Input::Prompts(_))
    }
}

pub enum Input {
    Prompts(Vec<Prompt>),
    Conversation(Conversation),
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

/// Messages and tools as the chat completions API writes them.
#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub documents: Vec<Value>,
    /// Unset, it is `Auto`.
    pub tool_choice: Option<ToolChoice>,
    pub parallel_tool_calls: Option<bool>,
    /// One for each part of type `image`.
    pub images: Option<Images>,
    /// A raw prompt with the model's marker for each picture. With it, the messages only bring the pictures.
    pub prompt: Option<String>,
}

/// To vLLM's clients, -1 means no seed.
pub fn seed(number: &Number) -> Result<Option<u64>> {
    let seed = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
    require!(seed.is_some(), "seed", "seed is {number}; it must be an integer of at most 64 bits");
    Ok(seed.filter(|_| number.as_i64() != Some(-1)))
}

pub fn seed_or_fresh(number: Option<&Number>) -> Result<u64> {
    Ok(number.map(seed).transpose()?.flatten().unwrap_or_else(|| fastrand::u64(..)))
}

/// An entry of [`Conversation::tools`].
pub fn function_tool(
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
) -> Value {
    let members = [
        ("name", Some(name.into())),
        ("description", description.map(Value::from)),
        ("parameters", parameters),
        ("strict", strict.filter(|&strict| strict).map(Value::from)),
    ];
    let function: Value = members.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    json!({"type": "function", "function": function})
}

/// An entry of a message's `tool_calls`. The arguments are an object or its text.
pub fn function_call(id: String, name: String, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}
