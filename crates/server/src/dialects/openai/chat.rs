//! `/v1/chat/completions`.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokmill_engine::TokenId;
use tokmill_frontend::speech::SpeechOptions;
use tokmill_frontend::{Conversation, Fields, Input, Kind, Output, Query, Reply, number, shorten, switch};
use tokmill_text::ToolChoice;
use utoipa::ToSchema;

use super::audio::{Audio, AudioRequest, Modality};
use super::rollout::Rollout;
use super::tools::Tools;
use super::{Extras, Names, Verbosity, reasons};
use crate::dialects::files;
use crate::dialects::writer::Writer;
use crate::http::error::{ApiError, Result, require};
use crate::http::json;
use crate::limits;

const NAMES: Names = Names { prefix: "chatcmpl-", whole: "chat.completion", chunk: "chat.completion.chunk" };

#[derive(Deserialize, ToSchema)]
pub struct ChatRequest {
    /// Objects with a `role` and `content`: a string, or a list of `text`, `image_url` and `input_audio` parts.
    messages: Vec<Value>,
    /// Of type `function` or `custom`.
    tools: Option<Vec<Value>>,
    /// `none`, `auto`, `required`, or `{"type": "function", "function": {"name": ...}}`.
    tool_choice: Option<Value>,
    #[serde(default, deserialize_with = "switch")]
    parallel_tool_calls: Option<bool>,
    /// For chat templates that print retrieved documents.
    documents: Option<Vec<Value>>,
    /// Takes precedence over `max_tokens`.
    #[serde(default, deserialize_with = "number")]
    max_completion_tokens: Option<usize>,
    #[serde(default, deserialize_with = "switch")]
    logprobs: Option<bool>,
    #[serde(default, deserialize_with = "number")]
    top_logprobs: Option<usize>,
    verbosity: Option<Verbosity>,
    /// With `audio` in it, the reply is also spoken.
    modalities: Option<Vec<Modality>>,
    audio: Option<AudioRequest>,
}

pub fn translate(body: &[u8], mut fields: Fields) -> Result<(Query, Box<dyn Writer>)> {
    let mut request: ChatRequest = json::parse(body)?;
    let alternatives = request.top_logprobs.unwrap_or(0);
    let logprobs = (request.logprobs == Some(true)).then_some(alternatives);
    require!(logprobs.is_some() || alternatives == 0, "top_logprobs", "top_logprobs needs logprobs to be true");
    fields.max_tokens = request.max_completion_tokens.or(fields.max_tokens);
    for (index, message) in request.messages.iter_mut().enumerate().filter(|(_, it)| it["content"].is_null()) {
        require!(
            message["audio"].is_null() || message["tool_calls"].is_array(),
            "messages",
            "messages[{index}] has audio and no content; the server stores nothing, so send the text in content"
        );
        // A refusal is the text of its turn.
        if message["refusal"].is_string() {
            message["content"] = message["refusal"].take();
        }
    }

    files::inline(&mut request.messages, "messages")?;
    request.verbosity.unwrap_or_default().add_to(&mut request.messages);

    let mut tools = request.tools.unwrap_or_default();
    let declared = Tools::rewrite(&mut tools, &mut request.messages)?;
    if let Some(choice) = request.tool_choice.as_mut().filter(|choice| choice["type"] == "allowed_tools") {
        let allowed = choice["allowed_tools"]["tools"].as_array().into_iter().flatten();
        let names: HashSet<_> = allowed.filter_map(name_of).collect();
        tools.retain(|tool| name_of(tool).is_some_and(|name| names.contains(name)));
        *choice = choice["allowed_tools"]["mode"].clone();
    }
    let tool_choice = request.tool_choice.as_ref().map(tool_choice).transpose()?;
    let echoed = request.messages.last().filter(|last| fields.echo == Some(true) && last["role"] == "assistant");
    let echo = echoed.map(|last| text_of(&last["content"])).unwrap_or_default();
    let (bytes, limit) = (echo.len().saturating_mul(fields.n.unwrap_or(1)), limits::BODY_BYTES);
    require!(bytes <= limit, "echo", "the choices would echo {bytes} bytes; the limit is {limit}, so lower n");
    let writer = Chat {
        extras: Extras::new(&fields, logprobs),
        echo,
        tools: declared,
        named_call: matches!(tool_choice, Some(ToolChoice::Named(_))),
        audio: Audio::new(request.modalities, request.audio, &fields)?,
        started: false,
    };
    let conversation = Conversation {
        messages: request.messages,
        tools,
        documents: request.documents.unwrap_or_default(),
        tool_choice,
        parallel_tool_calls: request.parallel_tool_calls,
        ..Conversation::default()
    };
    Ok((Query { input: Input::Conversation(conversation), fields, logprobs }, Box::new(writer)))
}

/// Of a message's content, which is a string or a list of parts.
fn text_of(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().map(text_of).collect::<Vec<_>>().join("\n"),
        part => part.as_str().or(part["text"].as_str()).unwrap_or_default().into(),
    }
}

/// Of a tool, or of a choice of one.
fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str().or(tool["custom"]["name"].as_str())
}

pub fn tool_choice(choice: &Value) -> Result<ToolChoice> {
    match (choice.as_str(), name_of(choice)) {
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
        _ => {
            let choice = shorten(&choice.to_string());
            let message = format!("tool_choice is {choice}; it must be none, auto, required or a named function");
            Err(ApiError::invalid("tool_choice", message))
        }
    }
}

struct Chat {
    extras: Extras,
    /// Goes before each choice's content.
    echo: String,
    tools: Tools,
    /// A call that the client named finishes with `stop`, as it does at OpenAI.
    named_call: bool,
    audio: Option<Audio>,
    /// A chunk has been written.
    started: bool,
}

#[derive(Serialize)]
struct Choices<'a, C, P> {
    choices: C,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [TokenId]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<P>,
}

#[derive(Serialize)]
struct Choice<'a, L> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    stop_reason: Value,
    #[serde(flatten)]
    rollout: Rollout,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [TokenId]>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Message(Value),
    Delta(Value),
}

impl Chat {
    fn choices<C: Serialize>(&mut self, reply: &Reply, choices: C) -> impl Serialize {
        let first = !std::mem::replace(&mut self.started, true);
        let (extras, generation) = (self.extras, reply.generation(0));
        let printer = extras.printer(reply, extras.prompt_logprobs).filter(|_| first);
        Choices {
            choices,
            prompt_token_ids: (extras.token_ids && first).then_some(generation.prompt()),
            prompt_logprobs: printer.map(|printer| printer.prompt(generation)),
        }
    }

    fn choice<'a>(&self, reply: &'a Reply, output: &'a Output, content: Content) -> impl Serialize + use<'a> {
        let (mut finish_reason, stop_reason) = reasons(output.finish.as_ref());
        if finish_reason == Some("stop") && reply.made_calls(output.choice) && !self.named_call {
            finish_reason = Some("tool_calls");
        }
        let printer = self.extras.printer(reply, self.extras.logprobs);
        Choice {
            index: output.choice,
            content,
            logprobs: printer.map(|printer| printer.chat(&output.tokens, &output.logprobs)),
            finish_reason,
            stop_reason,
            rollout: Rollout::of(reply, output, self.extras.weight_versions),
            token_ids: self.extras.token_ids.then_some(&output.tokens),
        }
    }
}

impl Writer for Chat {
    fn chunk(&mut self, reply: &Reply, output: Output, out: &mut Vec<u8>) {
        let extras = self.extras;
        if output.first {
            let delta = json!({"role": "assistant", "content": self.echo});
            let choice = json!({"index": output.choice, "delta": delta, "logprobs": null, "finish_reason": null});
            NAMES.chunk(reply, self.choices(reply, [choice]), extras.continuous_usage, out);
        }
        let per_token = extras.token_ids || extras.logprobs.is_some() || extras.continuous_usage;
        if per_token || !output.parts.is_empty() || !output.speech.is_empty() || output.finish.is_some() {
            let mut delta = members(&output, self.tools.call_deltas(&output));
            self.audio.iter_mut().for_each(|audio| audio.add_to_delta(reply, &output, &mut delta));
            let choice = self.choice(reply, &output, Content::Delta(delta));
            NAMES.chunk(reply, self.choices(reply, [choice]), extras.continuous_usage, out);
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Vec<u8>) {
        NAMES.end(reply, &self.extras, out);
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Vec<u8>) {
        super::fail(error, out);
    }

    fn whole(&mut self, reply: &Reply, choices: Vec<Output>, out: &mut Vec<u8>) {
        let choice = |output| {
            let mut message = members(output, self.tools.calls(output));
            let content = format!("{}{}", self.echo, message["content"].as_str().unwrap_or_default());
            message["role"] = "assistant".into();
            message["content"] = (!content.is_empty() || !reply.made_calls(output.choice)).then_some(content).into();
            self.audio.iter().for_each(|audio| audio.add_to_message(reply, output, &mut message));
            self.choice(reply, output, Content::Message(message))
        };
        let choices: Vec<_> = choices.iter().map(choice).collect();
        NAMES.whole(reply, self.choices(reply, choices), out);
    }

    fn speech_options(&self) -> Option<SpeechOptions<'_>> {
        self.audio.as_ref().map(Audio::speech_options)
    }
}

/// The content, reasoning and calls of a message or a delta. What it lacks is left out.
fn members(output: &Output, calls: Vec<Value>) -> Value {
    let mut members = json!({});
    let texts = [("content", Kind::Text), ("reasoning", Kind::Reasoning), ("reasoning_content", Kind::Reasoning)];
    for (name, kind) in texts {
        let text = output.text_of(&kind);
        if !text.is_empty() {
            members[name] = text.into();
        }
    }
    if !calls.is_empty() {
        members["tool_calls"] = calls.into();
    }
    members
}
