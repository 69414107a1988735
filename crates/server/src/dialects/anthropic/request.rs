//! Anthropic's request, rewritten as a chat completion's.

use serde::Deserialize;
use serde_json::Value;
use tokmill_frontend::{Conversation, Fields, JsonSchema, ResponseFormat, TextOr, function_tool, number, shorten};
use tokmill_text::ToolChoice;
use utoipa::ToSchema;

use super::blocks::{Block, Message, Role};
use crate::http::error::{ApiError, Result, require};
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

/// How the types start of the tools that Anthropic runs itself. They are left out.
const HOSTED: [&str; 5] = ["web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor"];

#[derive(Deserialize)]
struct Tool {
    r#type: Option<String>,
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
    input_examples: Option<Vec<Value>>,
}

impl Tool {
    fn is_hosted(&self) -> bool {
        self.r#type.as_ref().is_some_and(|kind| HOSTED.iter().any(|hosted| kind.starts_with(hosted)))
    }

    /// Templates have no place for examples, so they follow the description.
    fn into_function(mut self) -> Result<Value> {
        require!(self.input_schema.is_some(), "tools", "the tool {:?} needs an input_schema", shorten(&self.name));
        for example in self.input_examples.into_iter().flatten() {
            self.description.get_or_insert_default().push_str(&format!("\nExample input: {example}"));
        }
        Ok(function_tool(self.name, self.description, self.input_schema, self.strict))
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
            tools: tools.filter(|tool| !tool.is_hosted()).map(Tool::into_function).collect::<Result<_>>()?,
            documents: Vec::new(),
            tool_choice: request.tool_choice.map(|choice| match choice.kind {
                ChoiceKind::None => ToolChoice::None,
                ChoiceKind::Auto => ToolChoice::Auto,
                ChoiceKind::Any => ToolChoice::Required,
                ChoiceKind::Tool { name } => ToolChoice::Named(name),
            }),
            parallel_tool_calls: serial.map(|serial| !serial),
            ..Conversation::default()
        })
    }
}
