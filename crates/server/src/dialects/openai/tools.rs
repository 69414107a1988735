//! The tools of a chat completion, and its reply's calls to them.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};
use tokmill_frontend::{Kind, Output, function_call, shorten};

use super::custom_tools::{CustomInput, custom_function};
use crate::http::error::{ApiError, Result};

#[derive(Deserialize)]
#[serde(expecting = "an object with a name")]
struct CustomTool {
    name: String,
    description: Option<String>,
    format: Option<Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a name and an input")]
struct CustomCall {
    name: String,
    input: String,
}

/// Knows which of a request's tools are custom ones.
#[derive(Default)]
pub struct Tools {
    custom: HashSet<String>,
    /// By choice. Each is a stream's last call so far, if that is a custom one.
    open_calls: BTreeMap<usize, OpenCall>,
}

struct OpenCall {
    index: usize,
    arguments: String,
    input: CustomInput,
}

impl Tools {
    /// Rewrites the custom tools and the earlier calls to them as functions.
    pub fn rewrite(tools: &mut [Value], messages: &mut [Value]) -> Result<Self> {
        let mut custom = HashSet::new();
        for (index, tool) in tools.iter_mut().enumerate().filter(|(_, tool)| tool["type"] == "custom") {
            let invalid = |error| ApiError::invalid("tools", shorten(&format!("tools[{index}].custom: {error}")));
            let CustomTool { name, description, format } = CustomTool::deserialize(&tool["custom"]).map_err(invalid)?;
            custom.insert(name.clone());
            *tool = custom_function(name, description, format);
        }
        for (index, message) in messages.iter_mut().enumerate() {
            let invalid = |error| {
                ApiError::invalid("messages", shorten(&format!("messages[{index}] has a custom call: {error}")))
            };
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            for call in calls.filter(|call| call["type"] == "custom") {
                let CustomCall { name, input } = CustomCall::deserialize(&call["custom"]).map_err(invalid)?;
                *call = function_call(call["id"].as_str().unwrap_or_default().into(), name, json!({"input": input}));
            }
        }
        Ok(Self { custom, ..Self::default() })
    }

    /// The `tool_calls` of a whole message.
    pub fn calls(&self, output: &Output) -> Vec<Value> {
        let mut calls = Vec::new();
        for part in &output.parts {
            let Kind::Call { id, name, .. } = &part.kind else { continue };
            calls.push(if self.custom.contains(name) {
                let input = CustomInput::default().finish(&part.text);
                json!({"id": id, "type": "custom", "custom": {"name": name, "input": input}})
            } else {
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": part.text}})
            });
        }
        calls
    }

    /// The `tool_calls` of a delta.
    pub fn call_deltas(&mut self, output: &Output) -> Vec<Value> {
        let mut deltas = Vec::new();
        for part in &output.parts {
            let Kind::Call { index, id, name } = &part.kind else { continue };
            if part.opens {
                deltas.extend(self.close(output.choice));
            }
            let (kind, mut members) = if self.custom.contains(name) {
                let open = || OpenCall { index: *index, arguments: String::new(), input: CustomInput::default() };
                let call = self.open_calls.entry(output.choice).or_insert_with(open);
                call.arguments += &part.text;
                ("custom", json!({"input": call.input.advance(&call.arguments)}))
            } else {
                ("function", json!({"arguments": part.text}))
            };
            deltas.push(if part.opens {
                members["name"] = name.as_str().into();
                json!({"index": index, "id": id, "type": kind, kind: members})
            } else {
                json!({"index": index, kind: members})
            });
        }
        if output.finish.is_some() {
            deltas.extend(self.close(output.choice));
        }
        deltas
    }

    /// A delta with what is left of the choice's custom call, if anything is.
    fn close(&mut self, choice: usize) -> Option<Value> {
        let mut call = self.open_calls.remove(&choice)?;
        let rest = call.input.finish(&call.arguments);
        (!rest.is_empty()).then(|| json!({"index": call.index, "custom": {"input": rest}}))
    }
}
