//! OpenAI's `/v1/responses`: its items and tools, rewritten as a chat completion's.

pub mod history;
mod items;
mod tools;
mod writer;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokmill_frontend::{Conversation, Fields, Input, JsonSchema, Query, ResponseFormat, TextOr, number, switch};
use utoipa::ToSchema;

use self::history::History;
use self::tools::{Tools, is_hosted};
use crate::dialects::files;
use crate::dialects::openai::Verbosity;
use crate::dialects::read::require_one_choice;
use crate::dialects::writer::Writer;
use crate::http::error::{Result, require};
use crate::http::json;
use crate::limits;

#[derive(Deserialize, ToSchema)]
pub struct ResponsesRequest {
    /// A string, or a list of items: messages, reasoning, calls, their outputs, and references to stored items.
    #[schema(value_type = Value)]
    input: TextOr<Value>,
    instructions: Option<String>,
    /// Of type `function`, `custom` or `namespace`. Those that OpenAI runs itself are left out.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    /// `none`, `auto`, `required`, or `{"type": "function", "name": ...}`.
    tool_choice: Option<Value>,
    #[serde(default, deserialize_with = "switch")]
    parallel_tool_calls: Option<bool>,
    #[serde(default, deserialize_with = "number")]
    max_output_tokens: Option<usize>,
    /// Its `format` constrains the reply.
    #[schema(value_type = Option<Object>)]
    text: Option<Text>,
    /// Its `effort` is passed to the chat template as `reasoning_effort`.
    #[schema(value_type = Option<Object>)]
    reasoning: Option<Reasoning>,
    /// With `message.output_text.logprobs` in it, the text has logprobs.
    include: Option<Vec<String>>,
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

#[derive(Default, Deserialize)]
struct Text {
    format: Option<Format>,
    verbosity: Option<Verbosity>,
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

pub fn translate(body: &[u8], mut fields: Fields, history: History) -> Result<(Query, Box<dyn Writer>)> {
    let request: ResponsesRequest = json::parse(body)?;
    require_one_choice(&fields)?;
    require!(
        request.prompt.is_none_or(|prompt| !prompt.get().starts_with('{')),
        "prompt",
        "prompt is not supported; the server stores no templates, so send the text in `instructions` and `input`"
    );
    fields.max_tokens = request.max_output_tokens.or(fields.max_tokens);
    let wants_logprobs = request.include.iter().flatten().any(|name| name == "message.output_text.logprobs");
    let alternatives = request.top_logprobs.unwrap_or(0);
    let logprobs = (wants_logprobs || alternatives > 0).then_some(alternatives);
    if logprobs.is_some() {
        let limit = (limits::RESPONSE_LOGPROBS / alternatives.saturating_add(1)).max(1);
        require!(
            *fields.max_tokens.get_or_insert(limit) <= limit,
            "max_output_tokens",
            "with these logprobs, max_output_tokens may be at most {limit}; for more, use /v1/chat/completions"
        );
    }
    fields.reasoning_effort = request.reasoning.and_then(|reasoning| reasoning.effort).or(fields.reasoning_effort);
    if request.truncation == Some(Truncation::Auto) {
        fields.truncate_prompt_tokens.get_or_insert(-1);
    }
    let Text { format, verbosity } = request.text.unwrap_or_default();
    match format {
        Some(Format::JsonObject) => fields.response_format = Some(ResponseFormat::JsonObject),
        Some(Format::JsonSchema(json_schema)) => {
            fields.response_format = Some(ResponseFormat::JsonSchema { json_schema })
        }
        Some(Format::Text) | None => {}
    }

    let mut given = request.tools.unwrap_or_default();
    given.retain(|tool| !is_hosted(tool));
    let mut tools = Tools::default();
    tools.add_all(&given)?;
    let mut messages =
        Vec::from_iter(request.instructions.iter().map(|text| json!({"role": "system", "content": text})));
    match request.input {
        TextOr::Text(text) => messages.push(json!({"role": "user", "content": text})),
        TextOr::List(items) => items::add_all(items, &mut messages, &mut tools)?,
    }
    files::inline(&mut messages, "input")?;
    verbosity.unwrap_or_default().add_to(&mut messages);
    let tool_choice = request.tool_choice.as_ref().map(|choice| tools.choose(choice)).transpose()?;
    let conversation = Conversation {
        messages,
        tools: std::mem::take(&mut tools.functions),
        documents: Vec::new(),
        tool_choice,
        parallel_tool_calls: request.parallel_tool_calls,
        ..Conversation::default()
    };
    let settings = json!({
        "instructions": request.instructions,
        "max_output_tokens": fields.max_tokens,
        "metadata": request.metadata,
        "parallel_tool_calls": request.parallel_tool_calls.unwrap_or(true),
        "previous_response_id": history.previous_response_id,
        "store": history.store.is_some(),
        "tool_choice": request.tool_choice.unwrap_or("auto".into()),
        "tools": given,
    });
    let writer = writer::Response::new(settings, tools, history, logprobs);
    Ok((Query { input: Input::Conversation(conversation), fields, logprobs }, Box::new(writer)))
}
