//! The roles and the shapes of content that one template understands.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::chat::{Chat, join_parts, text_part};

#[derive(Default)]
pub struct Dialect {
    /// Otherwise a developer message becomes a system message.
    pub developer_role: bool,
    pub prints_tools: bool,
    /// For every other role, content parts are joined into one string.
    roles_with_parts: Vec<&'static str>,
    /// Those of them whose content would be lost if it were a string.
    roles_without_strings: Vec<&'static str>,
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
        dialect
    }

    /// Gives a message in normal form the role and the shape of content that the template reads.
    pub fn shape(&self, message: &mut Value) -> Result<()> {
        if message["role"] == "developer" && !self.developer_role {
            message["role"] = "system".into();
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
