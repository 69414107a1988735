//! Ways to say the same conversation in fewer kinds of message, for a template that lacks a place for something.

use std::mem::take;

use serde_json::{Value, json};

use super::calls;
use crate::formats::ToolFormat;
use crate::python;
use crate::template::Chat;
use crate::template::chat::{join_parts, text_part};

/// What goes around a tool's result in a user's message.
pub const RESULT_TAGS: [&str; 2] = ["<tool_response>", "</tool_response>"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rewrite {
    DeveloperAsSystem,
    /// Content in parts becomes one string.
    JoinParts,
    /// Call ids become nine letters and digits, as Mistral's templates demand.
    ShortCallIds,
    /// Each tool gets a description, and the default of a choice becomes a string. gpt-oss's template needs both.
    ToolsAsStrings,
    /// Each call gets a message of its own, which its result follows.
    OneCallPerMessage,
    /// The tools go into the system message's member `tools`, as JSON text. Phi-4-mini reads them there.
    ToolsInSystemMember,
    /// The tools, and how to call them, go into the system message's text.
    ToolsAsText,
    DocumentsAsText,
    /// Calls go into their message's text, in the model's format.
    CallsAsText,
    ResultsAsUser,
    /// The system messages at the start become one, and later ones become the user's.
    OneSystemMessage,
    SystemAsUser,
    /// Neighbours of one role become one message, and the user speaks first.
    AlternateRoles,
}

impl Rewrite {
    /// In the order in which they apply. One may make messages that a later one must deal with.
    pub const ALL: [Self; 13] = [
        Self::DeveloperAsSystem,
        Self::JoinParts,
        Self::ShortCallIds,
        Self::ToolsAsStrings,
        Self::OneCallPerMessage,
        Self::ToolsInSystemMember,
        Self::ToolsAsText,
        Self::DocumentsAsText,
        Self::CallsAsText,
        Self::ResultsAsUser,
        Self::OneSystemMessage,
        Self::SystemAsUser,
        Self::AlternateRoles,
    ];

    /// `chat` is in normal form, and stays so.
    pub fn apply(self, chat: &mut Chat, tool_format: &ToolFormat) {
        let messages = &mut chat.messages;
        match self {
            Self::DeveloperAsSystem => {
                for message in messages.iter_mut().filter(|message| message["role"] == "developer") {
                    message["role"] = "system".into();
                }
            }
            Self::JoinParts => {
                for message in messages {
                    if let Some(text) = message["content"].as_array().and_then(|parts| join_parts(parts)) {
                        message["content"] = text.into();
                    }
                }
            }
            Self::ShortCallIds => calls::shorten_ids(messages),
            Self::ToolsAsStrings => chat.tools.iter_mut().for_each(fill_strings),
            Self::OneCallPerMessage => calls::one_per_message(messages),
            Self::ToolsInSystemMember if !chat.tools.is_empty() => {
                let functions = chat.tools.iter().map(|tool| function_of(tool).clone()).collect();
                system_message(messages)["tools"] = python::json(&functions).into();
            }
            Self::ToolsAsText if !chat.tools.is_empty() => {
                append(system_message(messages), describe_tools(&take(&mut chat.tools), tool_format).into(), "\n\n");
            }
            Self::DocumentsAsText if !chat.documents.is_empty() => {
                let text = format!("Use these documents:\n{}", json_lines(take(&mut chat.documents).iter()));
                append(system_message(messages), text.into(), "\n\n");
            }
            Self::ToolsInSystemMember | Self::ToolsAsText | Self::DocumentsAsText => {}
            Self::CallsAsText => messages.iter_mut().for_each(|message| write_calls(message, tool_format)),
            Self::ResultsAsUser => results_as_user(messages),
            Self::OneSystemMessage => {
                let leading = messages.iter().take_while(|message| message["role"] == "system").count();
                let mut later = messages.split_off(leading);
                merge_neighbours(messages);
                system_as_user(&mut later);
                messages.append(&mut later);
            }
            Self::SystemAsUser => system_as_user(messages),
            Self::AlternateRoles => {
                merge_neighbours(messages);
                let first = usize::from(messages[0]["role"] == "system");
                if messages.get(first).is_none_or(|message| message["role"] != "user") {
                    messages.insert(first, json!({"role": "user", "content": ""}));
                }
            }
        }
    }
}

/// The name and the rest of a tool or a call, with or without OpenAI's wrapper.
fn function_of(entry: &Value) -> &Value {
    entry.get("function").unwrap_or(entry)
}

fn json_lines<'a>(values: impl Iterator<Item = &'a Value>) -> String {
    values.map(python::json).collect::<Vec<_>>().join("\n")
}

fn describe_tools(tools: &[Value], format: &ToolFormat) -> String {
    let example = format.write([("TOOL_NAME", &json!({"PARAMETER": "VALUE"}))].into_iter());
    let tools = json_lines(tools.iter().map(function_of));
    format!("You can call these tools:\n{tools}\n\nTo call a tool, reply in this form:\n{example}")
}

/// The first message, which is made if it is not the system's.
fn system_message(messages: &mut Vec<Value>) -> &mut Value {
    if messages[0]["role"] != "system" {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    &mut messages[0]
}

fn fill_strings(tool: &mut Value) {
    let Some(function) = tool.get_mut("function").filter(|function| function.is_object()) else { return };
    if function["description"].is_null() {
        function["description"] = "".into();
    }
    let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(|properties| properties.values_mut()) {
        let is_choice = property.get("enum").or(property.get("oneOf")).is_some();
        if let Some(default) = property.get_mut("default").filter(|default| is_choice && !default.is_string()) {
            *default = python::json(default).into();
        }
    }
}

fn write_calls(message: &mut Value, format: &ToolFormat) {
    let Some(Value::Array(calls)) = remove(message, "tool_calls") else { return };
    let calls =
        calls.iter().map(function_of).map(|call| (call["name"].as_str().unwrap_or_default(), &call["arguments"]));
    append(message, format.write(calls).into(), "\n");
}

/// The results of one turn's calls share a message.
fn results_as_user(messages: &mut Vec<Value>) {
    let mut follows_result = false;
    for mut message in take(messages) {
        if !["tool", "function"].iter().any(|&role| message["role"] == role) {
            messages.push(message);
            follows_result = false;
            continue;
        }
        if !follows_result {
            messages.push(json!({"role": "user"}));
        }
        follows_result = true;
        let Some(user) = messages.last_mut() else { continue };
        for content in [RESULT_TAGS[0].into(), message["content"].take(), RESULT_TAGS[1].into()] {
            append(user, content, "\n");
        }
    }
}

/// A system message joins the user's message before or after it, or else stands alone as one.
fn system_as_user(messages: &mut Vec<Value>) {
    let mut follows_system = false;
    for mut message in take(messages) {
        let is_system = message["role"] == "system";
        if is_system {
            message["role"] = "user".into();
        }
        let joins = is_system || follows_system && message["role"] == "user";
        follows_system = is_system;
        match messages.last_mut().filter(|last| joins && last["role"] == "user") {
            Some(last) => append(last, message["content"].take(), "\n\n"),
            None => messages.push(message),
        }
    }
}

/// A tool's result belongs to its own call, and calls end their message.
fn merge_neighbours(messages: &mut Vec<Value>) {
    for mut message in take(messages) {
        let is_open = |last: &Value| last["role"] != "tool" && last["tool_calls"].is_null();
        match messages.last_mut().filter(|last| last["role"] == message["role"] && is_open(last)) {
            Some(last) => {
                append(last, message["content"].take(), "\n\n");
                if let Some(calls) = remove(&mut message, "tool_calls") {
                    last["tool_calls"] = calls;
                }
            }
            None => messages.push(message),
        }
    }
}

fn remove(message: &mut Value, key: &str) -> Option<Value> {
    message.as_object_mut()?.shift_remove(key)
}

/// Adds content to the end of a message's, with `separator` between two texts.
fn append(message: &mut Value, more: Value, separator: &str) {
    if more.is_null() || more == "" {
        return;
    }
    let content = &mut message["content"];
    match (&mut *content, more) {
        (Value::String(text), Value::String(more)) if !text.is_empty() => text.extend([separator, &more]),
        (Value::String(text), Value::Array(more)) if !text.is_empty() => {
            *content = vec![text_part(take(text))].into();
            append(message, more.into(), separator);
        }
        (Value::Array(parts), more) => {
            let more = if let Value::Array(more) = more { more } else { vec![text_part(more)] };
            let mut more = more.into_iter().peekable();
            if let Some(Value::String(text)) = parts.last_mut().and_then(|part| part.get_mut("text"))
                && let Some(first) = more.next_if(|part| part["text"].is_string())
            {
                text.extend([separator, first["text"].as_str().unwrap_or_default()]);
            }
            parts.extend(more);
        }
        (_, more) => *content = more,
    }
}
