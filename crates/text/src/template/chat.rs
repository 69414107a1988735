//! A conversation as clients send it, and its normal form.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

/// The members of a message that hold the assistant's reasoning. Templates read one of them.
pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// A conversation, with messages and tools as OpenAI's API writes them. A picture is a part of type `image`.
#[derive(Clone, Debug, PartialEq)]
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub documents: Vec<Value>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    /// More variables for the template, such as `enable_thinking`.
    pub kwargs: Map<String, Value>,
}

impl Default for Chat {
    fn default() -> Self {
        Self {
            messages: Vec::new(),
            tools: Vec::new(),
            documents: Vec::new(),
            add_generation_prompt: true,
            continue_final_message: false,
            kwargs: Map::new(),
        }
    }
}

impl Chat {
    /// Each message, tool, document and variable.
    pub(crate) fn values(&self) -> impl Iterator<Item = &Value> {
        self.messages.iter().chain(&self.tools).chain(&self.documents).chain(self.kwargs.values())
    }

    /// Checks the conversation, and gives each message one spelling. It has a role and no null member. Its content,
    /// if any, is a string or a list of `text` and `image` parts. Its calls' arguments are parsed.
    pub(crate) fn normalized(&self) -> Result<Self> {
        let mut chat = self.normalized_but_for_arguments()?;
        let calls = chat.messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut());
        calls.flatten().for_each(parse_arguments);
        Ok(chat)
    }

    /// The same, with arguments as the client spelled them.
    pub(crate) fn normalized_but_for_arguments(&self) -> Result<Self> {
        ensure!(!self.messages.is_empty(), "messages is empty; give at least one");
        if let Some(key) = ["chat_template", "messages", "tools"].iter().find(|key| self.kwargs.contains_key(**key)) {
            bail!("chat_template_kwargs cannot set {key}");
        }
        ensure!(
            !(self.continue_final_message && self.add_generation_prompt),
            "continue_final_message and add_generation_prompt are both true; set add_generation_prompt to false"
        );
        let mut chat = self.clone();
        for (index, message) in chat.messages.iter_mut().enumerate() {
            normalize(message).with_context(|| format!("messages[{index}]"))?;
        }
        Ok(chat)
    }
}

fn normalize(message: &mut Value) -> Result<()> {
    let fields = message.as_object_mut().context("a message must be an object")?;
    // Templates ask whether a key is there, and would print a null as "None".
    fields.retain(|key, value| !(value.is_null() || key == "tool_calls" && *value == json!([])));
    ensure!(fields.get("role").is_some_and(Value::is_string), "role must be a string");

    // No template reads this member of OpenAI's replies.
    if let Some(refusal) = fields.get("refusal").filter(|_| fields.get("content").is_none_or(|content| content == "")) {
        fields.insert("content".into(), refusal.clone());
    }

    if fields["role"] == "assistant"
        && let Some(Value::Array(parts)) = fields.get_mut("content")
    {
        let thoughts: Vec<_> = parts.extract_if(.., |part| is_thought(part)).collect();
        let thought: String = thoughts.iter().map(thought_text).collect();
        if !thought.is_empty() {
            fields.entry("reasoning").or_insert(thought.into());
        }
    }
    match fields.get_mut("content") {
        None | Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => *parts = parts.iter().map(plain_part).collect::<Result<_>>()?,
        Some(_) => bail!("content must be a string, a list of parts or null"),
    }
    if let Some(reasoning) = REASONING_KEYS.iter().find_map(|&key| fields.get(key)).cloned() {
        fields.extend(REASONING_KEYS[..2].iter().map(|&key| (key.to_owned(), reasoning.clone())));
    }
    ensure!(fields.get("tool_calls").is_none_or(Value::is_array), "tool_calls must be a list");
    Ok(())
}

fn is_thought(part: &Value) -> bool {
    ["thinking", "reasoning", "redacted_thinking"].iter().any(|&kind| part["type"] == kind)
}

/// Mistral's clients nest a list of parts in it. One that is redacted has no text.
fn thought_text(part: &Value) -> String {
    match ["thinking", "reasoning", "text"].iter().find_map(|&key| part.get(key)) {
        Some(Value::Array(parts)) => parts.iter().map(thought_text).collect(),
        text => text.unwrap_or(part).as_str().unwrap_or_default().into(),
    }
}

pub fn is_picture(part: &Value) -> bool {
    part["type"] == "image"
}

pub fn text_part(text: impl Into<Value>) -> Value {
    [("type", "text".into()), ("text", text.into())].into_iter().collect()
}

/// The text of parts in normal form as one string, or nothing if there is a picture among them.
pub fn join_parts(parts: &[Value]) -> Option<String> {
    let texts: Option<Vec<_>> = parts.iter().map(|part| part["text"].as_str()).collect();
    Some(texts?.join("\n"))
}

/// A part as transformers' processors give it to a template.
fn plain_part(part: &Value) -> Result<Value> {
    if is_picture(part) {
        return Ok(json!({"type": "image"}));
    }
    if let Some(text) = part.as_str() {
        return Ok(text_part(text));
    }
    if is_thought(part) {
        return Ok(text_part(thought_text(part)));
    }
    let kind = part["type"].as_str().unwrap_or("text");
    let is_text = ["text", "input_text", "output_text", "refusal"].contains(&kind);
    ensure!(is_text, "content of type {kind:?} is not supported");
    let key = if kind == "refusal" { kind } else { "text" };
    let text = part[key].as_str().with_context(|| format!("a content part of type {kind:?} needs a string in {key:?}"));
    Ok(text_part(text?))
}

/// The API carries arguments as JSON text, but templates expect an object. Text that is not JSON stays as it is, so
/// that a call that was once cut short does not spoil the rest of the conversation.
fn parse_arguments(call: &mut Value) {
    let Some(function) = call.get_mut("function").and_then(Value::as_object_mut) else { return };
    let parsed = match function.get("arguments") {
        Some(Value::String(text)) if !text.trim().is_empty() => serde_json::from_str(text).ok(),
        Some(Value::String(_) | Value::Null) | None => Some(json!({})),
        Some(_) => None,
    };
    function.extend(parsed.map(|arguments| ("arguments".to_owned(), arguments)));
}
