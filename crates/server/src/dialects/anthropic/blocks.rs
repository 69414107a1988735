//! Anthropic's messages and their blocks, rewritten as a chat's messages.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokmill_frontend::{TextOr, function_call};

use crate::http::error::{ApiError, Result};

/// Claude Code opens its system prompt with this line. It differs in each request, so no prefix would ever be cached.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: TextOr<Block>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    User,
    Assistant,
    System,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Block {
    Text {
        text: String,
    },
    Image {
        source: Value,
    },
    Document {
        source: DocumentSource,
        title: Option<String>,
        context: Option<String>,
    },
    SearchResult {
        title: String,
        source: String,
        content: Vec<Block>,
    },
    ToolReference {
        tool_name: String,
    },
    Thinking {
        thinking: String,
    },
    /// From a conversation that began at Anthropic. Its thinking and its search results are encrypted.
    #[serde(rename = "redacted_thinking", alias = "server_tool_use")]
    #[serde(alias = "web_search_tool_result", alias = "tool_search_tool_result")]
    Unreadable,
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<TextOr<Block>>,
        is_error: Option<bool>,
    },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum DocumentSource {
    Text {
        data: String,
    },
    Content {
        content: TextOr<Block>,
    },
    /// A PDF, or a stored file.
    #[serde(other)]
    Other,
}

fn blocks(content: TextOr<Block>) -> Vec<Block> {
    match content {
        TextOr::Text(text) => vec![Block::Text { text }],
        TextOr::List(blocks) => blocks,
    }
}

impl Message {
    /// Each tool result becomes a message of its own, ahead of the rest.
    pub fn add_to(self, messages: &mut Vec<Value>) -> Result<()> {
        let (mut parts, mut calls, mut reasoning) = (Vec::new(), Vec::new(), None::<String>);
        for block in blocks(self.content) {
            match block {
                Block::Text { text } if self.role == Role::System && text.starts_with(BILLING_HEADER) => {
                    let rest = text.split_once('\n').map(|(_, rest)| rest.trim_start());
                    parts.extend(rest.filter(|rest| !rest.is_empty()).map(Value::from));
                }
                Block::Thinking { thinking } => reasoning.get_or_insert_default().push_str(&thinking),
                Block::Unreadable => {}
                Block::ToolUse { id, name, input } => calls.push(function_call(id, name, input)),
                Block::ToolResult { tool_use_id, content, is_error } => {
                    // Templates have no place for the flag, so the text says it.
                    let mut result = Vec::from_iter((is_error == Some(true)).then(|| "Error:".into()));
                    add_parts(content.map(blocks).unwrap_or_default(), &mut result)?;
                    messages.push(json!({"role": "tool", "tool_call_id": tool_use_id, "content": result}));
                }
                content => add_parts(vec![content], &mut parts)?,
            }
        }
        if !parts.is_empty() || self.role == Role::Assistant {
            messages.push(json!({"role": self.role, "content": parts, "reasoning": reasoning, "tool_calls": calls}));
        }
        Ok(())
    }
}

/// Adds blocks of content as a chat's parts: texts and images.
fn add_parts(content: Vec<Block>, parts: &mut Vec<Value>) -> Result<()> {
    let refuse = |message| Err(ApiError::invalid("messages", message));
    for block in content {
        match block {
            Block::Text { text } => parts.push(text.into()),
            Block::Image { source } => parts.push(json!({"type": "image", "source": source})),
            Block::Document { source, title, context } => {
                parts.extend(title.into_iter().chain(context).map(Value::from));
                match source {
                    DocumentSource::Text { data } => parts.push(data.into()),
                    DocumentSource::Content { content } => add_parts(blocks(content), parts)?,
                    DocumentSource::Other => return refuse("a document cannot be a PDF or a file; send its text"),
                }
            }
            Block::SearchResult { title, source, content } => {
                parts.push(format!("{title} ({source})").into());
                add_parts(content, parts)?;
            }
            // The model is shown every tool from the start, deferred or not.
            Block::ToolReference { tool_name } => parts.push(format!("You can call the tool {tool_name}.").into()),
            Block::Thinking { .. } | Block::Unreadable | Block::ToolUse { .. } | Block::ToolResult { .. } => {
                return refuse("a tool_result or a document cannot hold thinking, a tool_use or a tool_result");
            }
        }
    }
    Ok(())
}
