//! Turns messages as clients send them into what templates expect.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

/// What one template understands.
#[derive(Default)]
pub struct Dialect {
    /// Otherwise a developer message becomes a system message.
    pub developer_role: bool,
    /// For every other role, content parts are joined into one string.
    pub roles_with_parts: Vec<&'static str>,
    /// Those of them whose content would be lost if it were a string.
    pub roles_without_strings: Vec<&'static str>,
}

impl Dialect {
    pub fn prepare(&self, message: &Value) -> Result<Value> {
        let mut fields = message.as_object().context("a message must be an object")?.clone();
        // Templates ask whether a key is there, and would print a null as "None".
        fields.retain(|key, value| !(value.is_null() || key == "tool_calls" && *value == json!([])));
        let mut message = Value::Object(fields);

        if message["role"] == "developer" && !self.developer_role {
            message["role"] = "system".into();
        }
        let role = message["role"].as_str().context("role must be a string")?;
        match &message["content"] {
            Value::String(text) if self.roles_without_strings.contains(&role) => {
                message["content"] = json!([{"type": "text", "text": text}]);
            }
            Value::Null | Value::String(_) => {}
            Value::Array(parts) if self.roles_with_parts.contains(&role) => {
                message["content"] = parts.iter().map(plain_part).collect::<Result<_>>()?;
            }
            Value::Array(parts) => {
                ensure!(!parts.iter().any(is_picture), "the chat template has no place for a picture in this message");
                message["content"] = parts.iter().map(part_text).collect::<Result<Vec<_>>>()?.join("\n").into();
            }
            _ => bail!("content must be a string, a list of parts or null"),
        }

        // Clients send the reasoning under any of these names, and templates read one of the first two.
        let names = ["reasoning_content", "thinking", "reasoning"];
        if let Some(reasoning) = names.iter().find_map(|name| message.get(name)).cloned() {
            names[..2].iter().for_each(|name| message[name] = reasoning.clone());
        }
        if let Some(calls) = message.get_mut("tool_calls") {
            calls.as_array_mut().context("tool_calls must be a list")?.iter_mut().for_each(parse_arguments);
        }
        Ok(message)
    }
}

fn is_picture(part: &Value) -> bool {
    part["type"] == "image"
}

/// A part as transformers' processors give it to a template.
fn plain_part(part: &Value) -> Result<Value> {
    Ok(if is_picture(part) { json!({"type": "image"}) } else { json!({"type": "text", "text": part_text(part)?}) })
}

fn part_text(part: &Value) -> Result<&str> {
    if let Some(text) = part.as_str() {
        return Ok(text);
    }
    let kind = part["type"].as_str().unwrap_or("text");
    let is_text = ["text", "input_text", "output_text", "refusal"].contains(&kind);
    ensure!(is_text, "content of type {kind:?} is not supported");
    let key = if kind == "refusal" { kind } else { "text" };
    part[key].as_str().with_context(|| format!("a content part of type {kind:?} needs a string in {key:?}"))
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

/// The text that a prepared message ends with.
pub fn last_text(message: &mut Value) -> Option<&mut String> {
    let text = match message.get_mut("content")? {
        Value::Array(parts) => parts.last_mut()?.get_mut("text")?,
        text => text,
    };
    if let Value::String(text) = text { Some(text) } else { None }
}

/// Gives empty content to each message that has none, and says whether there was one.
pub fn fill_missing_content(messages: &mut Value) -> bool {
    let missing = messages.as_array_mut().into_iter().flatten().filter(|message| message["content"].is_null());
    missing.fold(false, |_, message| {
        message["content"] = "".into();
        true
    })
}
