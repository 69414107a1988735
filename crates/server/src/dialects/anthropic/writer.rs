//! A message and its stream of block events.

use serde_json::{Map, Value, json};
use tokmill_engine::Finish;
use tokmill_frontend::{Kind, Output, Reply};

use crate::dialects::writer::Writer;
use crate::http::error::ApiError;
use crate::http::respond::{self, named_event};

#[derive(Default)]
pub struct Message {
    /// Blocks started so far. The last one is open.
    blocks: usize,
    finish: Option<Finish>,
    /// Every call of a whole reply had to be given as text.
    has_only_broken_calls: bool,
}

impl Message {
    fn close_block(&self, out: &mut Vec<u8>) {
        if let Some(index) = self.blocks.checked_sub(1) {
            named_event(out, &json!({"type": "content_block_stop", "index": index}));
        }
    }

    /// `stop_reason` and `stop_sequence`.
    fn stop(&self, reply: &Reply) -> (Option<&str>, Option<&str>) {
        match &self.finish {
            None => (None, None),
            Some(Finish::Length) => (Some("max_tokens"), None),
            Some(Finish::Aborted) => (Some("pause_turn"), None),
            Some(_) if reply.made_calls(0) && !self.has_only_broken_calls => (Some("tool_use"), None),
            Some(Finish::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(Finish::Eos | Finish::StopToken(_)) => (Some("end_turn"), None),
        }
    }

    fn message(&self, reply: &Reply, content: Vec<Value>) -> Value {
        let (stop_reason, stop_sequence) = self.stop(reply);
        json!({
            "id": format!("msg_{}", reply.id),
            "type": "message",
            "role": "assistant",
            "model": &*reply.model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": usage(reply),
        })
    }
}

impl Writer for Message {
    fn chunk(&mut self, reply: &Reply, output: Output, out: &mut Vec<u8>) {
        if output.first {
            named_event(out, &json!({"type": "message_start", "message": self.message(reply, Vec::new())}));
        }
        for part in output.parts {
            if part.opens {
                self.close_block(out);
                let block = empty_block(&part.kind);
                named_event(out, &json!({"type": "content_block_start", "index": self.blocks, "content_block": block}));
                self.blocks += 1;
            }
            let delta = match part.kind {
                Kind::Reasoning => json!({"type": "thinking_delta", "thinking": part.text}),
                Kind::Text => json!({"type": "text_delta", "text": part.text}),
                Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": part.text}),
            };
            named_event(out, &json!({"type": "content_block_delta", "index": self.blocks - 1, "delta": delta}));
        }
        self.finish = output.finish;
    }

    fn end(&mut self, reply: &Reply, out: &mut Vec<u8>) {
        self.close_block(out);
        let (stop_reason, stop_sequence) = self.stop(reply);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        named_event(out, &json!({"type": "message_delta", "delta": delta, "usage": usage(reply)}));
        named_event(out, &json!({"type": "message_stop"}));
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Vec<u8>) {
        named_event(out, &error.anthropic());
    }

    fn whole(&mut self, reply: &Reply, mut choices: Vec<Output>, out: &mut Vec<u8>) {
        let output = choices.remove(0);
        self.finish = output.finish;
        let is_cut_off = matches!(self.finish, Some(Finish::Length | Finish::Aborted));
        let last = output.parts.len().saturating_sub(1);
        let parts = output.parts.iter().enumerate();
        let blocks = parts.map(|(index, part)| whole_block(&part.kind, &part.text, is_cut_off && index == last));
        let content: Vec<Value> = blocks.collect();
        self.has_only_broken_calls = content.iter().all(|block| block["type"] != "tool_use");
        respond::write_json(out, &self.message(reply, content));
    }
}

/// As a stream opens it.
fn empty_block(kind: &Kind) -> Value {
    whole_block(kind, "", true)
}

/// A call that was cut off has no input yet. Any other whose arguments are no JSON object becomes text, so that the
/// client does not run the tool without them.
fn whole_block(kind: &Kind, text: &str, is_cut_off: bool) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { id, name, .. } => match serde_json::from_str(text).ok().or_else(|| is_cut_off.then(Map::new)) {
            Some(input) => json!({"type": "tool_use", "id": id, "name": name, "input": input}),
            None => json!({"type": "text", "text": format!(r#"{{"name": {}, "arguments": {text}}}"#, json!(name))}),
        },
    }
}

/// Anthropic's clients add the three input counts to get the prompt's length.
fn usage(reply: &Reply) -> Value {
    let usage = reply.usage();
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    })
}
