//! A model that writes Harmony, on each route that takes messages.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

const MESSAGES: &str = "/v1/messages";
const TOKENS: [&str; 7] =
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"];
const TEMPLATE: &str = "{# <|channel|>analysis <|channel|>final #}{{ reasoning_effort }}{{ tools | tojson }}\
    {% for m in messages %}{{ m.content }}<|end|>{% endfor %}<|start|>assistant";
const THOUGHT: &str = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant";

fn serve_harmony() -> Running {
    serve_with(|settings| {
        let folder = settings.folder.path();
        let config = json!({"eos_token": "<|return|>", "extra_special_tokens": TOKENS, "chat_template": TEMPLATE});
        fs::write(folder.join("tokenizer_config.json"), config.to_string()).unwrap();
        settings.model.tool_call_parser = None;
    })
}

/// A request with one tool, in the dialect of `route`.
fn request(route: &str, changes: Value) -> Value {
    let tool = match route {
        CHAT => json!({"type": "function", "function": {"name": "weather", "parameters": parameters()}}),
        RESPONSES => json!({"type": "function", "name": "weather", "parameters": parameters()}),
        _ => json!({"name": "weather", "input_schema": parameters()}),
    };
    with(&with(&ramble(300), json!({"ignore_eos": false, "tools": [tool]})), changes)
}

/// The reasoning, the content, and the name and the arguments of the call.
fn ask(server: &Running, route: &str, changes: Value) -> [Value; 4] {
    let reply = server.ok(route, &request(route, changes));
    let find =
        |items: &str, kind: &str| list(&reply[items]).iter().find(|it| it["type"] == kind).cloned().unwrap_or_default();
    let parse = |text: &Value| if text.is_null() { Value::Null } else { parsed(text) };
    match route {
        CHAT => {
            let message = &reply["choices"][0]["message"];
            let call = &message["tool_calls"][0]["function"];
            [message["reasoning"].clone(), message["content"].clone(), call["name"].clone(), parse(&call["arguments"])]
        }
        RESPONSES => {
            let [reasoning, text] =
                ["reasoning", "message"].map(|kind| find("output", kind)["content"][0]["text"].clone());
            let call = find("output", "function_call");
            [reasoning, text, call["name"].clone(), parse(&call["arguments"])]
        }
        _ => {
            let [reasoning, text] = ["thinking", "text"].map(|kind| find("content", kind)[kind].clone());
            let call = find("content", "tool_use");
            [reasoning, text, call["name"].clone(), call["input"].clone()]
        }
    }
}

/// Makes the model write exactly this.
fn script(text: &str) -> Value {
    let tag = json!({"type": "structural_tag", "format": {"type": "const_string", "value": text}});
    json!({"structured_outputs": {"structural_tag": tag}})
}

#[test]
fn channels_become_reasoning_content_and_calls_whatever_their_headers() {
    let server = serve_harmony();
    let call = r#"<|channel|>analysis to=functions.weather<|channel|>commentary<|message|>{"city": "Oslo"}"#;
    for route in [CHAT, RESPONSES, MESSAGES] {
        let reply = ask(&server, route, script(&format!("{THOUGHT}<|channel|>Just say it<|message|>Yes")));
        assert_eq!(reply, [json!("Hm"), json!("Yes"), Value::Null, Value::Null], "{route}");
        let reply = ask(&server, route, script(&format!("{THOUGHT}{call}")));
        assert_eq!(reply, [json!("Hm"), Value::Null, json!("weather"), arguments()], "{route}");
    }
    let events = server.stream(CHAT, &request(CHAT, script(&format!("{THOUGHT}{call}"))));
    assert_eq!(joined(&events, "/choices/0/delta/reasoning"), "Hm");
    assert_eq!(joined(&events, "/choices/0/delta/tool_calls/0/function/arguments"), r#"{"city": "Oslo"}"#);
}

#[test]
fn a_forced_call_and_a_schema_hold_with_thinking_off() {
    let server = serve_harmony();
    let schema = json!({"type": "json_schema", "name": "a", "schema": parameters()});
    let dialects = [
        (
            CHAT,
            json!({"reasoning_effort": "none"}),
            json!("required"),
            json!({"response_format": {"type": "json_schema", "json_schema": schema}}),
        ),
        (RESPONSES, json!({"reasoning": {"effort": "none"}}), json!("required"), json!({"text": {"format": schema}})),
        (
            MESSAGES,
            json!({"thinking": {"type": "disabled"}}),
            json!({"type": "any"}),
            json!({"output_config": {"format": schema}}),
        ),
    ];
    for (route, off, required, format) in dialects {
        let reply = ask(&server, route, with(&off, json!({"tool_choice": required, "parallel_tool_calls": false})));
        assert_eq!(reply, [Value::Null, Value::Null, json!("weather"), arguments()], "{route}");
        let [reasoning, text, ..] = ask(&server, route, with(&with(&off, format), json!({"tools": []})));
        assert_eq!((reasoning, parsed(&text)), (Value::Null, arguments()), "{route}");
    }
}
