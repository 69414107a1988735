//! A response and its stream of item events.

use std::ops::Range;

use serde_json::{Value, json};
use tokmill_engine::{Finish, Logprobs, TokenId};
use tokmill_frontend::{Kind, Output, Part, Reply};

use super::history::History;
use super::tools::{CallKind, Declared, Tools};
use crate::dialects::openai::Printer;
use crate::dialects::openai::custom_tools::CustomInput;
use crate::dialects::writer::Writer;
use crate::http::error::ApiError;
use crate::http::respond;

pub struct Response {
    /// The members that repeat the request.
    settings: Value,
    tools: Tools,
    history: History,
    /// If logprobs are wanted, how many alternatives. These are then all the tokens so far, with theirs.
    alternatives: Option<usize>,
    tokens: Vec<TokenId>,
    logprobs: Vec<Logprobs>,
    /// One part for each output item. The last one is open.
    items: Vec<Part>,
    /// Of the last item, if it calls a custom tool.
    custom_input: CustomInput,
    finish: Option<Finish>,
    events: usize,
}

impl Response {
    pub fn new(settings: Value, tools: Tools, history: History, alternatives: Option<usize>) -> Self {
        let (tokens, logprobs, items, custom_input) = Default::default();
        Self { settings, tools, history, alternatives, tokens, logprobs, items, custom_input, finish: None, events: 0 }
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
        let output = (0..self.items.len()).map(|index| self.item(reply, index, status(index)));
        let response = json!({
            "id": format!("resp_{}", reply.id),
            "object": "response",
            "created_at": reply.created,
            "model": &*reply.model,
            "status": self.status(),
            "error": null,
            "incomplete_details": (self.finish == Some(Finish::Length)).then(|| json!({"reason": "max_output_tokens"})),
            "output": output.collect::<Value>(),
            "usage": self.finish.is_some().then_some(usage),
        });
        merged(response, self.settings.clone())
    }

    /// The finished response, which is stored before the client can know of it.
    fn save(&mut self, reply: &Reply) -> Value {
        let mut response = self.response(reply);
        if self.history.store.is_some() {
            let as_input = |item: &Value| {
                let mut item = item.clone();
                item.pointer_mut("/content/0/logprobs").map(Value::take);
                (item["id"].as_str().unwrap_or_default().to_owned(), item.to_string().into())
            };
            let output = response["output"].as_array().into_iter().flatten().map(as_input).collect();
            response["store"] =
                self.history.save(format!("resp_{}", reply.id), response.to_string().into(), output).into();
        }
        response
    }

    /// The tool, if the item is a call.
    fn tool(&self, index: usize) -> Option<Declared> {
        let Kind::Call { name, .. } = &self.items[index].kind else { return None };
        Some(self.tools.declared(name))
    }

    fn call_kind(&self, index: usize) -> Option<CallKind> {
        self.tool(index).map(|tool| tool.kind)
    }

    fn item_id(&self, reply: &Reply, index: usize) -> String {
        let prefix = match (&self.items[index].kind, self.call_kind(index)) {
            (Kind::Reasoning, _) => "rs",
            (Kind::Text, _) => "msg",
            (_, Some(CallKind::Custom)) => "ctc",
            (_, Some(CallKind::Search)) => "tsc",
            _ => "fc",
        };
        format!("{prefix}_{}_{index}", reply.id)
    }

    fn item(&self, reply: &Reply, index: usize, status: &str) -> Value {
        let part = &self.items[index];
        // A new item's content is announced by an event of its own.
        let content = Vec::from_iter(self.content(reply, part).filter(|_| !part.text.is_empty()));
        let members = match &part.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { id, name, .. } => call(id, self.tools.declared(name), &part.text),
        };
        merged(json!({"id": self.item_id(reply, index), "status": status}), members)
    }

    fn content(&self, reply: &Reply, part: &Part) -> Option<Value> {
        match part.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": part.text})),
            Kind::Text => {
                let logprobs = self.logprobs(reply, part.tokens.clone());
                Some(json!({"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}))
            }
            Kind::Call { .. } => None,
        }
    }

    fn logprobs(&self, reply: &Reply, tokens: Range<usize>) -> Value {
        let Some(top) = self.alternatives else { return json!([]) };
        let printer = Printer { tokenizer: reply.frontend.engine().tokenizer(), as_ids: false, top };
        json!(printer.chat(&self.tokens[tokens.clone()], &self.logprobs[tokens]))["content"].take()
    }

    fn event(&mut self, name: &str, members: Value, out: &mut Vec<u8>) {
        let head = json!({"type": format!("response.{name}"), "sequence_number": self.events});
        respond::named_event(out, &merged(head, members));
        self.events += 1;
    }

    /// An event about the content of the last item.
    fn content_event(&mut self, reply: &Reply, name: &str, members: Value, out: &mut Vec<u8>) {
        let index = self.items.len() - 1;
        let mut place = json!({"item_id": self.item_id(reply, index), "output_index": index});
        if !matches!(self.items[index].kind, Kind::Call { .. }) {
            place["content_index"] = 0.into();
        }
        self.event(name, merged(place, members), out);
    }

    fn open_item(&mut self, reply: &Reply, first: &Part, out: &mut Vec<u8>) {
        let (index, start) = (self.items.len(), first.tokens.start);
        self.items.push(Part { kind: first.kind.clone(), opens: true, text: String::new(), tokens: start..start });
        self.custom_input = CustomInput::default();
        let item = self.item(reply, index, "in_progress");
        self.event("output_item.added", json!({"output_index": index, "item": item}), out);
        if let Some(content) = self.content(reply, &self.items[index]) {
            self.content_event(reply, "content_part.added", json!({"part": content}), out);
        }
    }

    fn extend_item(&mut self, reply: &Reply, part: Part, out: &mut Vec<u8>) {
        let (index, text, tokens) = (self.items.len() - 1, part.text.clone(), part.tokens.clone());
        Part { opens: false, ..part }.add_to(&mut self.items);
        let (name, members) = match (&self.items[index].kind, self.call_kind(index)) {
            (Kind::Reasoning, _) => ("reasoning_text.delta", json!({"delta": text})),
            (Kind::Text, _) => ("output_text.delta", json!({"delta": text, "logprobs": self.logprobs(reply, tokens)})),
            (_, Some(CallKind::Custom)) => match self.custom_input.advance(&self.items[index].text) {
                "" => return,
                delta => ("custom_tool_call_input.delta", json!({"delta": delta})),
            },
            (_, Some(CallKind::Search)) => return,
            _ => ("function_call_arguments.delta", json!({"delta": text})),
        };
        self.content_event(reply, name, members, out);
    }

    fn close_item(&mut self, reply: &Reply, status: &str, out: &mut Vec<u8>) {
        let Some(part) = self.items.last().cloned() else { return };
        let index = self.items.len() - 1;
        match self.tool(index) {
            None if part.kind == Kind::Reasoning => {
                self.content_event(reply, "reasoning_text.done", json!({"text": part.text}), out);
            }
            None => {
                let members = json!({"text": part.text, "logprobs": self.logprobs(reply, part.tokens.clone())});
                self.content_event(reply, "output_text.done", members, out);
            }
            Some(Declared { kind: CallKind::Function, name, .. }) => {
                let members = json!({"name": name, "arguments": part.text});
                self.content_event(reply, "function_call_arguments.done", members, out);
            }
            Some(Declared { kind: CallKind::Custom, .. }) => {
                let rest = self.custom_input.finish(&part.text);
                if !rest.is_empty() {
                    self.content_event(reply, "custom_tool_call_input.delta", json!({"delta": rest}), out);
                }
                self.content_event(reply, "custom_tool_call_input.done", json!({"input": self.custom_input.text}), out);
            }
            Some(Declared { kind: CallKind::Search, .. }) => {}
        }
        if let Some(content) = self.content(reply, &part) {
            self.content_event(reply, "content_part.done", json!({"part": content}), out);
        }
        self.event("output_item.done", json!({"output_index": index, "item": self.item(reply, index, status)}), out);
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
        self.tokens.extend(output.tokens);
        self.logprobs.extend(output.logprobs);
        for part in output.parts {
            if part.opens {
                self.close_item(reply, "completed", out);
                self.open_item(reply, &part, out);
            }
            self.extend_item(reply, part, out);
        }
        self.finish = output.finish;
    }

    fn end(&mut self, reply: &Reply, out: &mut Vec<u8>) {
        self.close_item(reply, self.status(), out);
        let response = self.save(reply);
        self.event(self.status(), json!({"response": response}), out);
    }

    fn fail(&mut self, reply: &Reply, error: &ApiError, out: &mut Vec<u8>) {
        self.begin(reply, out);
        let failure = json!({"status": "failed", "error": {"code": "server_error", "message": error.message}});
        self.event("failed", json!({"response": merged(self.response(reply), failure)}), out);
    }

    fn whole(&mut self, reply: &Reply, mut choices: Vec<Output>, out: &mut Vec<u8>) {
        Output { parts: self.items, finish: self.finish, tokens: self.tokens, logprobs: self.logprobs, .. } =
            choices.remove(0);
        respond::write_json(out, &self.save(reply));
    }
}

/// The members of a call's item.
fn call(id: &str, Declared { kind, name, namespace }: Declared, arguments: &str) -> Value {
    let mut call = match kind {
        CallKind::Function => json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments}),
        CallKind::Custom => {
            let input = CustomInput::default().finish(arguments);
            json!({"type": "custom_tool_call", "call_id": id, "name": name, "input": input})
        }
        CallKind::Search => {
            let arguments = serde_json::from_str(arguments).unwrap_or(json!({}));
            json!({"type": "tool_search_call", "call_id": id, "execution": "client", "arguments": arguments})
        }
    };
    if let Some(namespace) = namespace {
        call["namespace"] = namespace.into();
    }
    call
}

/// The members of two objects.
fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}
