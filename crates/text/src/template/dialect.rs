//! The roles and the shapes of content that one template understands.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::chat::{Chat, join_parts, text_part};
use crate::python;

#[derive(Default)]
pub struct Dialect {
    /// Otherwise a developer message becomes a system message.
    pub developer_role: bool,
    pub prints_tools: bool,
    /// Some templates, as Gemma 4's, take the text beside a call for the answer that follows the result. They end the
    /// turn there, and leave the model none to write in.
    pub place_for_late_text: Option<TextPlace>,
    /// It prints a call only if its arguments are JSON text, as DeepSeek's do.
    arguments_as_text: bool,
    /// For every other role, content parts are joined into one string.
    roles_with_parts: Vec<&'static str>,
    /// Those of them whose content would be lost if it were a string.
    roles_without_strings: Vec<&'static str>,
}

/// Where a template can print a text before its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextPlace {
    /// It joins two messages of the assistant.
    OwnMessage,
    Reasoning,
}

impl Dialect {
    /// Learns it by rendering short chats. `render` gives nothing if the template fails.
    pub fn probe(render: impl Fn(Chat) -> String) -> Self {
        let with_message = |role: &str, content: Value| {
            let hello = json!({"role": "user", "content": "Hello"});
            let message = json!({"role": role, "content": content});
            let messages = match role {
                "user" => vec![message],
                "assistant" | "tool" => vec![hello, message],
                _ => vec![message, hello],
            };
            render(Chat { messages, ..Chat::default() })
        };
        let mut dialect = Self::default();
        for role in ["system", "user", "assistant", "tool"] {
            let parts = json!([{"type": "text", "text": "FIRST"}, {"type": "text", "text": "SECOND", "UNREAD": 0}]);
            let prompt = with_message(role, parts);
            if prompt.contains("FIRST") && prompt.contains("SECOND") && !prompt.contains("UNREAD") {
                dialect.roles_with_parts.push(role);
                if !with_message(role, "FIRST".into()).contains("FIRST") {
                    dialect.roles_without_strings.push(role);
                }
            }
        }

        // Many templates print any role that they are given. One that knows a role treats it unlike a made-up one.
        let developer = with_message("developer", "FIRST".into()).to_lowercase();
        let stranger = with_message("stranger", "FIRST".into()).to_lowercase();
        dialect.developer_role = !developer.is_empty() && developer != stranger.replace("stranger", "developer");

        let parameters = json!({"type": "object", "properties": {}, "required": []});
        let function = json!({"name": "FIRST", "description": "A tool", "parameters": parameters});
        let tools = vec![json!({"type": "function", "function": function})];
        let messages = vec![json!({"role": "user", "content": "Hello"})];
        dialect.prints_tools = render(Chat { messages, tools, ..Chat::default() }).contains("FIRST");

        dialect.probe_calls(&render);
        dialect
    }

    fn probe_calls(&mut self, render: &impl Fn(Chat) -> String) {
        // `said` is the assistant's messages, of which the last makes a call.
        let with_call = |said: &[Value], arguments: Value| {
            let function = json!({"name": "CALLED", "arguments": arguments});
            let mut messages = vec![json!({"role": "user", "content": "Hello"})];
            messages.extend_from_slice(said);
            messages[said.len()]["tool_calls"] = json!([{"id": "123456789", "type": "function", "function": function}]);
            messages.push(json!({"role": "tool", "tool_call_id": "123456789", "content": "RESULT"}));
            render(Chat { messages, ..Chat::default() })
        };
        let text = |text: &str| json!({"role": "assistant", "content": text});
        let call_alone = with_call(&[text("")], json!({}));
        self.arguments_as_text = call_alone.is_empty() && with_call(&[text("")], "{}".into()).contains("CALLED");

        let with_text = with_call(&[text("FIRST")], json!({}));
        if !with_text.split_once("RESULT").is_some_and(|(_, after)| after.contains("FIRST")) {
            return;
        }
        let thought = json!({"role": "assistant", "content": "", "reasoning_content": "FIRST"});
        if with_call(&[text("FIRST"), text("")], json!({})).replace("FIRST", "") == call_alone {
            self.place_for_late_text = Some(TextPlace::OwnMessage);
        } else if with_call(&[thought], json!({})).contains("FIRST") {
            self.place_for_late_text = Some(TextPlace::Reasoning);
        }
    }

    /// Gives a message in normal form the role, and the shapes of content and arguments, that the template reads.
    pub fn shape(&self, message: &mut Value) -> Result<()> {
        if message["role"] == "developer" && !self.developer_role {
            message["role"] = "system".into();
        }
        if self.arguments_as_text {
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            for arguments in
                calls.filter_map(|call| call.pointer_mut("/function/arguments")).filter(|it| !it.is_string())
            {
                *arguments = python::json(arguments).into();
            }
        }
        let is_among = |roles: &[&str]| roles.iter().any(|&role| message["role"] == role);
        let reads_parts = is_among(&self.roles_with_parts);
        let needs_parts = is_among(&self.roles_without_strings);
        let Some(content) = message.get_mut("content") else { return Ok(()) };
        match content {
            Value::String(_) if needs_parts => *content = vec![text_part(content.take())].into(),
            Value::Array(parts) if !reads_parts => {
                let text = join_parts(parts).context("the chat template has no place for a picture in this message")?;
                *content = text.into();
            }
            _ => {}
        }
        Ok(())
    }
}
