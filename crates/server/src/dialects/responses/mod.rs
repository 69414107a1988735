//! OpenAI's `/v1/responses`, without stored state: its items and tools, rewritten as a chat completion's.

mod writer;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokmill_frontend::{
    Conversation, Fields, Input, JsonSchema, Query, ResponseFormat, TextOr, function_call, function_tool, number,
    shorten,
};
use utoipa::ToSchema;

use crate::dialects::openai::chat::tool_choice;
use crate::dialects::read::require_one_choice;
use crate::dialects::writer::Writer;
use crate::http::error::{ApiError, Result, require};
use crate::http::json;

#[derive(Deserialize, ToSchema)]
pub struct ResponsesRequest {
    /// A string, or a list of `message`, `reasoning`, `function_call` and `function_call_output` items.
    #[schema(value_type = Value)]
    input: TextOr<Value>,
    instructions: Option<String>,
    /// Only those of type `function`.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Tool>>,
    /// `none`, `auto`, `required`, or `{"type": "function", "name": ...}`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    #[serde(default, deserialize_with = "number")]
    max_output_tokens: Option<usize>,
    /// Its `format` constrains the reply.
    #[schema(value_type = Option<Object>)]
    text: Option<Text>,
    /// Its `effort` is passed to the chat template as `reasoning_effort`.
    #[schema(value_type = Option<Object>)]
    reasoning: Option<Reasoning>,
    /// Must be 0.
    #[serde(default, deserialize_with = "number")]
    top_logprobs: Option<usize>,
    truncation: Option<Truncation>,
    /// A stored prompt, which is refused.
    #[schema(ignore, value_type = Option<Object>)]
    prompt: Option<Box<RawValue>>,
    /// Returned as it came.
    metadata: Option<Value>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Truncation {
    /// Cut the start of a prompt that is too long.
    Auto,
    Disabled,
}

#[derive(Deserialize, serde::Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Tool {
    Function { name: String, description: Option<String>, parameters: Option<Value>, strict: Option<bool> },
}

#[derive(Deserialize)]
struct Text {
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    Text,
    JsonObject,
    JsonSchema(JsonSchema),
}

#[derive(Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message { role: String, content: Value },
    Reasoning { content: Option<Vec<TextPart>>, summary: Option<Vec<TextPart>> },
    FunctionCall { call_id: String, name: String, arguments: String },
    FunctionCallOutput { call_id: String, output: Value },
}

#[derive(Deserialize)]
struct TextPart {
    text: String,
}

pub fn translate(body: &[u8], mut fields: Fields) -> Result<(Query, Box<dyn Writer>)> {
    let request: ResponsesRequest = json::parse(body)?;
    require_one_choice(&fields)?;
    require!(request.top_logprobs.unwrap_or(0) == 0, "top_logprobs", "for logprobs, use /v1/chat/completions");
    require!(
        request.prompt.is_none_or(|prompt| !prompt.get().starts_with('{')),
        "prompt",
        "prompt is not supported; the server stores no templates, so send the text in `instructions` and `input`"
    );
    fields.max_tokens = request.max_output_tokens.or(fields.max_tokens);
    let tools = request.tools.unwrap_or_default();
    let writer = writer::Response::new(json!({
        "instructions": request.instructions,
        "max_output_tokens": fields.max_tokens,
        "metadata": request.metadata,
        "parallel_tool_calls": request.parallel_tool_calls.unwrap_or(true),
        "store": false,
        "tool_choice": request.tool_choice.as_ref().unwrap_or(&json!("auto")),
        "tools": tools,
    }));

    fields.reasoning_effort = request.reasoning.and_then(|reasoning| reasoning.effort).or(fields.reasoning_effort);
    if request.truncation == Some(Truncation::Auto) {
        fields.truncate_prompt_tokens.get_or_insert(-1);
    }
    match request.text.and_then(|text| text.format) {
        Some(Format::JsonObject) => fields.response_format = Some(ResponseFormat::JsonObject),
        Some(Format::JsonSchema(json_schema)) => {
            fields.response_format = Some(ResponseFormat::JsonSchema { json_schema })
        }
        Some(Format::Text) | None => {}
    }
    let items = match request.input {
        TextOr::Text(text) => vec![json!({"role": "user", "content": text})],
        TextOr::List(items) => items,
    };
    let mut messages = Vec::from_iter(request.instructions.map(|text| json!({"role": "system", "content": text})));
    for (index, mut item) in items.into_iter().enumerate() {
        if let Some(members) = item.as_object_mut() {
            members.entry("type").or_insert("message".into());
        }
        let invalid = |error| ApiError::invalid("input", shorten(&format!("input[{index}]: {error}")));
        Item::deserialize(item).map_err(invalid)?.add_to(&mut messages);
    }
    let function =
        |Tool::Function { name, description, parameters, strict }| function_tool(name, description, parameters, strict);
    let conversation = Conversation {
        messages,
        tools: tools.into_iter().map(function).collect(),
        documents: Vec::new(),
        tool_choice: request.tool_choice.map(|choice| tool_choice(&choice, "/name")).transpose()?,
        parallel_tool_calls: request.parallel_tool_calls,
        images: None,
    };
    Ok((Query { input: Input::Conversation(conversation), fields, logprobs: None }, Box::new(writer)))
}

impl Item {
    /// The reasoning, text and calls of one turn are separate items here, and one message in a chat.
    fn add_to(self, messages: &mut Vec<Value>) {
        match self {
            Item::Message { role, content } if role == "assistant" => {
                turn(messages, Some("content"))["content"] = content
            }
            Item::Message { role, content } => messages.push(json!({"role": role, "content": content})),
            Item::Reasoning { content, summary } => {
                let parts = content.filter(|parts| !parts.is_empty()).or(summary).into_iter().flatten();
                turn(messages, Some("reasoning"))["reasoning"] = parts.map(|part| part.text).collect::<String>().into();
            }
            Item::FunctionCall { call_id, name, arguments } => {
                if let Value::Array(calls) = &mut turn(messages, None)["tool_calls"] {
                    calls.push(function_call(call_id, name, arguments.into()));
                }
            }
            Item::FunctionCallOutput { call_id, output } => {
                messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": output}));
            }
        }
    }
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
