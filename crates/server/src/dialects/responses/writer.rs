//! A response and its stream of item events.

use serde_json::{Value, json};
use tokmill_engine::Finish;
use tokmill_frontend::{Kind, Output, Part, Reply};

use crate::dialects::writer::Writer;
use crate::http::error::ApiError;
use crate::http::respond;

pub struct Response {
    /// The members that repeat the request.
    settings: Value,
    /// One part for each output item. The last one is open.
    items: Vec<Part>,
    finish: Option<Finish>,
    events: usize,
}

impl Response {
    pub fn new(settings: Value) -> Self {
        Self { settings, items: Vec::new(), finish: None, events: 0 }
    }

    fn status(&self) -> &'static str {
        match self.finish {
            None => "in_progress",
            Some(Finish::Length | Finish::Aborted) => "incomplete",
            Some(_) => "completed",
        }
    }

    fn response(&self, reply: &Reply) -> Value {
        let usage = reply.usage();
        let usage = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        let status = |index| if index + 1 == self.items.len() { self.status() } else { "completed" };
        let output = self.items.iter().enumerate().map(|(index, part)| item(reply, index, part, status(index)));
        let response = json!({
            "id": format!("resp_{}", reply.id),
            "object": "response",
            "created_at": reply.created,
            "model": reply.frontend.config().name(),
            "status": self.status(),
            "error": null,
            "incomplete_details": (self.finish == Some(Finish::Length)).then(|| json!({"reason": "max_output_tokens"})),
            "output": output.collect::<Value>(),
            "usage": self.finish.is_some().then_some(usage),
        });
        merged(response, self.settings.clone())
    }

    fn event(&mut self, name: &str, members: Value, out: &mut Vec<u8>) {
        let head = json!({"type": format!("response.{name}"), "sequence_number": self.events});
        respond::named_event(out, &merged(head, members));
        self.events += 1;
    }

    /// An event about the content of the last item.
    fn content_event(&mut self, reply: &Reply, name: &str, members: Value, out: &mut Vec<u8>) {
        let index = self.items.len() - 1;
        let kind = &self.items[index].kind;
        let mut place = json!({"item_id": item_id(reply, index, kind), "output_index": index});
        if !matches!(kind, Kind::Call { .. }) {
            place["content_index"] = 0.into();
        }
        self.event(name, merged(place, members), out);
    }

    fn open_item(&mut self, reply: &Reply, kind: Kind, out: &mut Vec<u8>) {
        let (index, part) = (self.items.len(), Part { kind, opens: true, text: String::new() });
        self.event(
            "output_item.added",
            json!({"output_index": index, "item": item(reply, index, &part, "in_progress")}),
            out,
        );
        let content = content(&part);
        self.items.push(part);
        if let Some(content) = content {
            self.content_event(reply, "content_part.added", json!({"part": content}), out);
        }
    }

    fn close_item(&mut self, reply: &Reply, status: &str, out: &mut Vec<u8>) {
        let Some(part) = self.items.last().cloned() else { return };
        let (name, members) = match &part.kind {
            Kind::Reasoning => ("reasoning_text.done", json!({"text": part.text})),
            Kind::Text => ("output_text.done", json!({"text": part.text, "logprobs": []})),
            Kind::Call { name, .. } => ("function_call_arguments.done", json!({"name": name, "arguments": part.text})),
        };
        self.content_event(reply, name, members, out);
        if let Some(content) = content(&part) {
            self.content_event(reply, "content_part.done", json!({"part": content}), out);
        }
        let index = self.items.len() - 1;
        self.event("output_item.done", json!({"output_index": index, "item": item(reply, index, &part, status)}), out);
    }

    fn begin(&mut self, reply: &Reply, out: &mut Vec<u8>) {
        if self.events == 0 {
            for name in ["created", "in_progress"] {
                self.event(name, json!({"response": self.response(reply)}), out);
            }
        }
    }
}

impl Writer for Response {
    fn chunk(&mut self, reply: &Reply, output: Output, out: &mut Vec<u8>) {
        self.begin(reply, out);
        for part in output.parts {
            if part.opens {
                self.close_item(reply, "completed", out);
                self.open_item(reply, part.kind.clone(), out);
            }
            let (name, members) = match part.kind {
                Kind::Reasoning => ("reasoning_text.delta", json!({"delta": part.text})),
                Kind::Text => ("output_text.delta", json!({"delta": part.text, "logprobs": []})),
                Kind::Call { .. } => ("function_call_arguments.delta", json!({"delta": part.text})),
            };
            self.content_event(reply, name, members, out);
            Part { opens: false, ..part }.add_to(&mut self.items);
        }
        self.finish = output.finish;
    }

    fn end(&mut self, reply: &Reply, out: &mut Vec<u8>) {
        self.close_item(reply, self.status(), out);
        self.event(self.status(), json!({"response": self.response(reply)}), out);
    }

    fn fail(&mut self, reply: &Reply, error: &ApiError, out: &mut Vec<u8>) {
        self.begin(reply, out);
        let failure = json!({"status": "failed", "error": {"code": "server_error", "message": error.message}});
        self.event("failed", json!({"response": merged(self.response(reply), failure)}), out);
    }

    fn whole(&mut self, reply: &Reply, mut choices: Vec<Output>, out: &mut Vec<u8>) {
        Output { parts: self.items, finish: self.finish, .. } = choices.remove(0);
        respond::write_json(out, &self.response(reply));
    }
}

fn item_id(reply: &Reply, index: usize, kind: &Kind) -> String {
    let prefix = match kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}_{index}", reply.id)
}

fn item(reply: &Reply, index: usize, part: &Part, status: &str) -> Value {
    // A new item's content is announced by an event of its own.
    let content = Vec::from_iter(content(part).filter(|_| !part.text.is_empty()));
    let members = match &part.kind {
        Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
        Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
        Kind::Call { id, name, .. } => {
            json!({"type": "function_call", "call_id": id, "name": name, "arguments": part.text})
        }
    };
    merged(json!({"id": item_id(reply, index, &part.kind), "status": status}), members)
}

fn content(part: &Part) -> Option<Value> {
    match part.kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": part.text})),
        Kind::Text => Some(json!({"type": "output_text", "text": part.text, "annotations": [], "logprobs": []})),
        Kind::Call { .. } => None,
    }
}

/// The members of two objects.
fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}
