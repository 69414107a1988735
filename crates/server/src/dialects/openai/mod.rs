//! OpenAI's completions and chat completions, with vLLM's extensions: what the two have in common.

mod audio;
pub mod chat;
pub mod completions;
pub mod custom_tools;
mod logprobs;
mod rollout;
pub mod tools;
mod verbosity;

use serde::Serialize;
use serde_json::{Value, json};
use tokmill_engine::Finish;
use tokmill_fleet::KvTransferParams;

use crate::http::error::ApiError;
use crate::http::respond;
pub use logprobs::Printer;
use tokmill_frontend::{Fields, Reply};
pub use verbosity::Verbosity;

const DONE: &[u8] = b"data: [DONE]\n\n";

/// The extras that a request asked to see.
#[derive(Clone, Copy)]
struct Extras {
    token_ids: bool,
    tokens_as_ids: bool,
    weight_versions: bool,
    /// The number of alternatives.
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    final_usage: bool,
    continuous_usage: bool,
}

impl Extras {
    fn new(fields: &Fields, logprobs: Option<usize>) -> Self {
        let options = fields.stream_options.unwrap_or_default();
        let final_usage = options.include_usage.unwrap_or(false);
        Self {
            token_ids: fields.return_token_ids.unwrap_or(false),
            tokens_as_ids: fields.return_tokens_as_token_ids.unwrap_or(false),
            weight_versions: fields.return_weight_versions.unwrap_or(false),
            logprobs,
            prompt_logprobs: fields.prompt_logprobs,
            final_usage,
            continuous_usage: final_usage && options.continuous_usage_stats.unwrap_or(false),
        }
    }

    /// Prints logprobs with `alternatives`, if that many were asked for.
    fn printer<'a>(&self, reply: &'a Reply, alternatives: Option<usize>) -> Option<Printer<'a>> {
        Some(Printer { tokenizer: reply.frontend.engine().tokenizer(), as_ids: self.tokens_as_ids, top: alternatives? })
    }
}

/// A reply, or one chunk of it.
#[derive(Serialize)]
struct Envelope<'a, B> {
    id: std::fmt::Arguments<'a>,
    object: &'a str,
    created: u64,
    model: &'a str,
    #[serde(flatten)]
    body: B,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_transfer_params: Option<KvTransferParams>,
}

/// The prefix of a route's ids, and the `object` of its replies and of its chunks.
struct Names {
    prefix: &'static str,
    whole: &'static str,
    chunk: &'static str,
}

impl Names {
    fn whole(&self, reply: &Reply, body: impl Serialize, out: &mut Vec<u8>) {
        self.write(reply, self.whole, body, true, out);
    }

    fn chunk(&self, reply: &Reply, body: impl Serialize, with_usage: bool, out: &mut Vec<u8>) {
        respond::event(out, |out| self.write(reply, self.chunk, body, with_usage, out));
    }

    fn end(&self, reply: &Reply, extras: &Extras, out: &mut Vec<u8>) {
        if extras.final_usage {
            self.chunk(reply, json!({"choices": []}), true, out);
        }
        out.extend(DONE);
    }

    fn write(&self, reply: &Reply, object: &str, body: impl Serialize, with_usage: bool, out: &mut Vec<u8>) {
        let (created, model, usage) = (reply.created, &*reply.model, with_usage.then(|| usage(reply)));
        respond::write_json(
            out,
            &Envelope {
                id: format_args!("{}{}", self.prefix, reply.id),
                object,
                created,
                model,
                body,
                usage,
                kv_transfer_params: reply.kv_transfer_params(),
            },
        );
    }
}

fn fail(error: &ApiError, out: &mut Vec<u8>) {
    respond::event(out, |out| respond::write_json(out, &error.openai()));
    out.extend(DONE);
}

fn usage(reply: &Reply) -> Value {
    let usage = reply.usage();
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    })
}

/// A choice's `finish_reason`, and its `stop_reason`: the stop string or id that matched.
fn reasons(finish: Option<&Finish>) -> (Option<&'static str>, Value) {
    match finish {
        None => (None, Value::Null),
        Some(Finish::Length) => (Some("length"), Value::Null),
        Some(Finish::Aborted) => (Some("abort"), Value::Null),
        Some(Finish::Eos) => (Some("stop"), Value::Null),
        Some(Finish::StopToken(id)) => (Some("stop"), json!(id)),
        Some(Finish::StopString(stop)) => (Some("stop"), json!(stop)),
    }
}
