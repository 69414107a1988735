//! Anthropic's messages, blocks and tools, rewritten as a chat completion's.

use serde::Deserialize;
use serde_json::{Value, json};
use tokmill_frontend::{
    Conversation, Fields, JsonSchema, ResponseFormat, TextOr, function_call, function_tool, number,
};
use tokmill_text::ToolChoice;
use utoipa::ToSchema;

use crate::http::error::{ApiError, Result};
use crate::http::json;

#[derive(Deserialize, ToSchema)]
pub struct MessagesRequest {
    /// A final assistant message is continued.
    #[schema(value_type = Vec<Object>)]
    messages: Vec<Message>,
    /// A string, or a list of text blocks.
    #[schema(value_type = Option<Value>)]
    system: Option<TextOr<Block>>,
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Tool>>,
    /// An object whose `type` is `auto`, `any`, `tool` or `none`.
    #[schema(value_type = Option<Object>)]
    tool_choice: Option<Choice>,
    stop_sequences: Option<Vec<String>>,
    /// Its `type` sets the template's `enable_thinking`, and its `budget_tokens` bounds the reasoning.
    #[schema(value_type = Option<Object>)]
    thinking: Option<Thinking>,
    /// Its `format.schema` constrains the reply, and its `effort` is the template's `reasoning_effort`.
    #[schema(value_type = Option<Object>)]
    output_config: Option<OutputConfig>,
    /// The earlier name of `output_config.format`.
    output_format: Option<JsonSchema>,
}

#[derive(Deserialize)]
struct Message {
    role: Role,
    content: TextOr<Block>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    User,
    Assistant,
    System,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text { text: String },
    Image { source: Value },
    Thinking { thinking: String },
    RedactedThinking,
    ToolUse { id: String, name: String, input: Value },
    ToolResult { tool_use_id: String, content: Option<TextOr<Block>>, is_error: Option<bool> },
}

#[derive(Deserialize)]
struct Tool {
    name: String,
    description: Option<String>,
    /// Tools that Anthropic runs itself have none, and are refused for that.
    input_schema: Value,
    strict: Option<bool>,
    input_examples: Option<Vec<Value>>,
}

impl Tool {
    /// Templates have no place for examples, so they follow the description.
    fn into_function(mut self) -> Value {
        for example in self.input_examples.into_iter().flatten() {
            self.description.get_or_insert_default().push_str(&format!("\nExample input: {example}"));
        }
        function_tool(self.name, self.description, Some(self.input_schema), self.strict)
    }
}

#[derive(Deserialize)]
struct Choice {
    #[serde(flatten)]
    kind: ChoiceKind,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ChoiceKind {
    None,
    Auto,
    Any,
    Tool { name: String },
}

#[derive(Deserialize)]
struct Thinking {
    r#type: String,
    #[serde(default, deserialize_with = "number")]
    budget_tokens: Option<usize>,
    display: Option<String>,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<JsonSchema>,
}

impl MessagesRequest {
    pub fn translate(body: &[u8], fields: &mut Fields) -> Result<Conversation> {
        let request: Self = json::parse(body)?;
        fields.stop = request.stop_sequences.map(TextOr::List).or(fields.stop.take());
        let OutputConfig { effort, format } = request.output_config.unwrap_or_default();
        if let Some(effort) = effort {
            fields.set_template_variable("reasoning_effort", effort.into());
        }
        if let Some(json_schema) = format.or(request.output_format) {
            fields.response_format = Some(ResponseFormat::JsonSchema { json_schema });
        }
        if let Some(thinking) = request.thinking {
            fields.set_thinking(thinking.r#type != "disabled");
            fields.thinking_token_budget = thinking.budget_tokens.or(fields.thinking_token_budget);
            if thinking.display.is_some_and(|display| display == "omitted") {
                fields.include_reasoning = Some(false);
            }
        }
        match request.messages.last() {
            Some(last) => fields.continue_final_message.get_or_insert(last.role == Role::Assistant),
            None => return Err(ApiError::invalid("messages", "messages is empty; give at least one")),
        };

        let mut messages = Vec::new();
        let system = request.system.map(|content| Message { role: Role::System, content });
        for message in system.into_iter().chain(request.messages) {
            message.add_to(&mut messages)?;
        }
        let tools = request.tools.into_iter().flatten();
        let serial = request.tool_choice.as_ref().and_then(|choice| choice.disable_parallel_tool_use);
        Ok(Conversation {
            messages,
            tools: tools.map(Tool::into_function).collect(),
            documents: Vec::new(),
            tool_choice: request.tool_choice.map(|choice| match choice.kind {
                ChoiceKind::None => ToolChoice::None,
                ChoiceKind::Auto => ToolChoice::Auto,
                ChoiceKind::Any => ToolChoice::Required,
                ChoiceKind::Tool { name } => ToolChoice::Named(name),
            }),
            parallel_tool_calls: serial.map(|serial| !serial),
            images: None,
        })
    }
}

impl Message {
    /// Each tool result becomes a message of its own, ahead of the rest.
    fn add_to(self, messages: &mut Vec<Value>) -> Result<()> {
        let blocks = match self.content {
            TextOr::Text(text) => vec![Block::Text { text }],
            TextOr::List(blocks) => blocks,
        };
        let (mut parts, mut calls, mut reasoning) = (Vec::new(), Vec::new(), None::<String>);
        for block in blocks {
            match block {
                Block::Text { text } => parts.push(text.into()),
                Block::Image { source } => parts.push(json!({"type": "image", "source": source})),
                Block::Thinking { thinking } => reasoning.get_or_insert_default().push_str(&thinking),
                Block::RedactedThinking => {}
                Block::ToolUse { id, name, input } => calls.push(function_call(id, name, input)),
                Block::ToolResult { tool_use_id, content, is_error } => {
                    // Templates have no place for the flag, so the text says it.
                    let label = (is_error == Some(true)).then(|| "Error:".to_owned());
                    let texts: Vec<_> = label.into_iter().chain(result(content)?).collect();
                    messages.push(json!({"role": "tool", "tool_call_id": tool_use_id, "content": texts}));
                }
            }
        }
        if !parts.is_empty() || self.role == Role::Assistant {
            messages.push(json!({"role": self.role, "content": parts, "reasoning": reasoning, "tool_calls": calls}));
        }
        Ok(())
    }
}

fn result(content: Option<TextOr<Block>>) -> Result<Vec<String>> {
    let text = |block| match block {
        Block::Text { text } => Ok(text),
        _ => Err(ApiError::invalid("messages", "the content of a tool_result may hold only text blocks")),
    };
    match content {
        None => Ok(Vec::new()),
        Some(TextOr::Text(text)) => Ok(vec![text]),
        Some(TextOr::List(blocks)) => blocks.into_iter().map(text).collect(),
    }
}
