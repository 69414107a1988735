//! The items of a response's input, rewritten as a chat's messages.

use serde::Deserialize;
use serde_json::{Value, json};
use tokmill_frontend::{function_call, shorten};

use super::tools::{TOOL_SEARCH, Tools, function_name};
use crate::http::error::{ApiError, Result};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: String,
        content: Value,
    },
    Reasoning {
        content: Option<Vec<TextPart>>,
        summary: Option<Vec<TextPart>>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        input: String,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: String,
        output: Value,
    },
    /// These two have no id if OpenAI ran the search.
    ToolSearchCall {
        call_id: Option<String>,
        arguments: Value,
    },
    ToolSearchOutput {
        call_id: Option<String>,
        tools: Vec<Value>,
    },
    AdditionalTools {
        tools: Vec<Value>,
    },
    /// From a conversation that began at OpenAI. It holds no results.
    WebSearchCall {},
}

#[derive(Deserialize)]
struct TextPart {
    text: String,
}

/// Some items bring more tools.
pub fn add_all(items: Vec<Value>, messages: &mut Vec<Value>, tools: &mut Tools) -> Result<()> {
    for (index, mut item) in items.into_iter().enumerate() {
        if let Some(members) = item.as_object_mut() {
            members.entry("type").or_insert("message".into());
        }
        let invalid = |error| ApiError::invalid("input", shorten(&format!("input[{index}]: {error}")));
        Item::deserialize(item).map_err(invalid)?.add_to(messages, tools)?;
    }
    Ok(())
}

impl Item {
    /// The reasoning, text and calls of one turn are separate items here, and one message in a chat.
    fn add_to(self, messages: &mut Vec<Value>, known: &mut Tools) -> Result<()> {
        match self {
            Item::Message { role, content } if role == "assistant" => {
                turn(messages, Some("content"))["content"] = content
            }
            Item::Message { role, content } => messages.push(json!({"role": role, "content": content})),
            Item::Reasoning { content, summary } => {
                let parts = content.filter(|parts| !parts.is_empty()).or(summary).into_iter().flatten();
                turn(messages, Some("reasoning"))["reasoning"] = parts.map(|part| part.text).collect::<String>().into();
            }
            Item::FunctionCall { call_id, name, namespace, arguments } => {
                add_call(messages, call_id, function_name(namespace.as_deref(), &name), arguments.into());
            }
            Item::CustomToolCall { call_id, name, namespace, input } => {
                add_call(messages, call_id, function_name(namespace.as_deref(), &name), json!({"input": input}));
            }
            Item::FunctionCallOutput { call_id, output } => add_result(messages, call_id, output),
            Item::ToolSearchCall { call_id: Some(id), arguments } => {
                add_call(messages, id, TOOL_SEARCH.into(), arguments)
            }
            Item::ToolSearchOutput { call_id, tools } => {
                let before = known.functions.len();
                known.add_all(&tools)?;
                let names: Value = known.functions[before..].iter().map(|it| it["function"]["name"].clone()).collect();
                if let Some(id) = call_id {
                    add_result(messages, id, format!("Added to your tools: {names}").into());
                }
            }
            Item::AdditionalTools { tools } => known.add_all(&tools)?,
            Item::ToolSearchCall { call_id: None, .. } | Item::WebSearchCall {} => {}
        }
        Ok(())
    }
}

fn add_call(messages: &mut Vec<Value>, id: String, name: String, arguments: Value) {
    if let Value::Array(calls) = &mut turn(messages, None)["tool_calls"] {
        calls.push(function_call(id, name, arguments));
    }
}

fn add_result(messages: &mut Vec<Value>, id: String, content: Value) {
    messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
}

/// The assistant message under way, or a new one if there is none or it already has `member`.
fn turn<'a>(messages: &'a mut Vec<Value>, member: Option<&str>) -> &'a mut Value {
    let has_room = |last: &Value| last["role"] == "assistant" && member.is_none_or(|member| last[member].is_null());
    if !messages.last().is_some_and(has_room) {
        messages.push(json!({"role": "assistant", "tool_calls": []}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}
