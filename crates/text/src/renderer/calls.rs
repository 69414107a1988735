//! Rearranges a conversation's earlier calls so that its template can print them in its own form.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use serde_json::{Value, json};

use crate::formats::short_id;
use crate::template::TextPlace;
use crate::template::chat::{REASONING_KEYS, join_parts};

/// Ids are numbered in order, so a longer conversation keeps its prefix.
pub fn shorten_ids(messages: &mut [Value]) {
    let mut short = HashMap::new();
    let mut shorten = |id: &mut Value| {
        let next = short.len() as u64;
        *id = short.entry(id.to_string()).or_insert_with(|| short_id(next)).as_str().into();
    };
    for message in messages {
        if message["role"] == "tool" {
            shorten(&mut message["tool_call_id"]);
        }
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        calls.filter(|call| call.is_object()).for_each(|call| shorten(&mut call["id"]));
    }
}

/// A result goes to the call with its id, or else to the call in its place in the order.
pub fn one_per_message(messages: &mut Vec<Value>) {
    let mut rest = take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let calls = match message.get_mut("tool_calls") {
            Some(Value::Array(calls)) if calls.len() > 1 => take(calls),
            _ => {
                messages.push(message);
                continue;
            }
        };
        let places: HashMap<_, _> =
            calls.iter().enumerate().map(|(place, call)| (call["id"].to_string(), place)).collect();
        let has_own_ids = places.len() == calls.len();
        let mut results = vec![Vec::new(); calls.len()];
        for (order, result) in std::iter::from_fn(|| rest.next_if(|next| next["role"] == "tool")).enumerate() {
            let place = places.get(&result["tool_call_id"].to_string()).filter(|_| has_own_ids);
            results[place.copied().unwrap_or(order.min(calls.len() - 1))].push(result);
        }
        // The first keeps the text and the reasoning.
        let mut first = Some(message);
        for (call, results) in calls.into_iter().zip(results) {
            let mut message = first.take().unwrap_or_else(|| json!({"role": "assistant"}));
            message["tool_calls"] = vec![call].into();
            messages.push(message);
            messages.extend(results);
        }
    }
}

/// Names each result after its call: the one with its id, or else the one in its place among the latest calls.
pub fn name_results(messages: &mut [Value]) {
    // No name stands for an id that two calls of one message have.
    let mut by_id: HashMap<String, Option<Value>> = HashMap::new();
    let mut unanswered = VecDeque::new();
    for message in messages {
        if let Some(calls) = message["tool_calls"].as_array() {
            unanswered = calls.iter().map(|call| call.get("function").unwrap_or(call)["name"].clone()).collect();
            let mut own = HashMap::new();
            for (call, name) in calls.iter().zip(&unanswered) {
                own.entry(call["id"].to_string()).and_modify(|name| *name = None).or_insert(Some(name.clone()));
            }
            by_id.extend(own);
        } else if message["role"] == "tool" {
            let in_place = unanswered.pop_front().filter(|_| message["name"].is_null());
            if let Some(name) = by_id.get(&message["tool_call_id"].to_string()).cloned().flatten().or(in_place) {
                message["name"] = name;
            }
        }
    }
}

/// Moves the text beside a message's calls to the end of its reasoning.
pub fn text_as_reasoning(message: &mut Value) {
    let text = match &message["content"] {
        _ if message["tool_calls"].is_null() => return,
        Value::Array(parts) => join_parts(parts),
        content => content.as_str().map(String::from),
    };
    let Some(text) = text.filter(|text| !text.is_empty()) else { return };
    let reasoning = match message[REASONING_KEYS[0]].as_str() {
        None | Some("") => text,
        Some(reasoning) => format!("{reasoning}\n{text}"),
    };
    message["content"] = "".into();
    REASONING_KEYS.iter().for_each(|&key| message[key] = reasoning.as_str().into());
}

/// Moves the text beside the calls whose results end the conversation.
pub fn last_text_before_calls(messages: &mut Vec<Value>, place: TextPlace) {
    let Some(last) = messages.iter().rposition(|message| message["role"] != "tool") else { return };
    let has_results = last + 1 < messages.len();
    let message = &mut messages[last];
    if !has_results || ["".into(), json!([]), Value::Null].contains(&message["content"]) {
        return;
    }
    if place == TextPlace::Reasoning {
        text_as_reasoning(message);
    } else if let Some(calls) = message.as_object_mut().and_then(|members| members.shift_remove("tool_calls")) {
        messages.insert(last + 1, json!({"role": "assistant", "tool_calls": calls}));
    }
}
