//! Requests in the shapes that Codex and Claude Code send.

use serde_json::{Value, json};
use tokmill_models::testing::Tiny;

use crate::harness::*;

/// Its context holds an agent's tools and turns.
fn serve_agent() -> Running {
    serve_with(|settings| Tiny { layers: 1, context: 8192, ..Tiny::default() }.write(settings.folder.path()).unwrap())
}

fn codex_tools() -> Value {
    let weather = json!({"type": "function", "name": "weather", "parameters": parameters()});
    json!([
        {"type": "web_search", "external_web_access": false},
        {"type": "programmatic_tool_calling"},
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
        {"type": "namespace", "name": "maps", "description": "Places", "tools": [weather]},
        {"type": "tool_search", "execution": "client", "parameters": parameters()},
    ])
}

/// A request to which the model must write these arguments for the function that it knows as `name`.
fn call(name: &str, arguments: Value) -> Value {
    let mut tools = codex_tools();
    let schema = json!({"const": arguments});
    tools[3]["tools"][0]["parameters"] = schema.clone();
    tools[4]["parameters"] = schema;
    with(&ramble(200), json!({"tools": tools, "tool_choice": {"type": "function", "name": name}, "ignore_eos": false}))
}

#[test]
fn a_call_comes_back_in_its_tools_own_form_and_a_hosted_tool_is_left_out() {
    let server = serve_agent();
    let response = server.ok(RESPONSES, &call("maps__weather", arguments()));
    let item = &response["output"][0];
    assert_eq!([&item["type"], &item["namespace"], &item["name"]], ["function_call", "maps", "weather"]);
    assert_eq!(joined(list(&response["tools"]), "/type"), "customnamespacetool_search");
    let item = server.ok(RESPONSES, &call("tool_search", arguments()))["output"][0].take();
    assert_eq!((&item["type"], &item["arguments"]), (&json!("tool_search_call"), &arguments()));

    let allowed = json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]});
    let body = with(&call("", json!({})), json!({"tool_choice": allowed, "logit_bias": {"97": 100}, "max_tokens": 90}));
    let item = server.ok(RESPONSES, &body)["output"][0].take();
    assert_eq!([&item["type"], &item["name"]], ["custom_tool_call", "patch"]);
    assert!(item["input"].as_str().unwrap().starts_with("aaa"), "{item}");
    let events = server.stream(RESPONSES, &body);
    assert_eq!(item["input"], joined(&events, "/delta"));
    assert_eq!(item["input"], joined(&events, "/input"));
}

#[test]
fn a_chat_completion_calls_a_custom_tool_and_takes_the_call_back() {
    let server = serve_agent();
    let format = json!({"type": "grammar", "grammar": {"syntax": "regex", "definition": "say \"a\"\n"}});
    let tools = json!([
        {"type": "function", "function": {"name": "weather", "parameters": parameters()}},
        {"type": "custom", "custom": {"name": "patch", "format": format}},
    ]);
    let named = json!({"type": "custom", "custom": {"name": "patch"}});
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}});
    let mut message = Value::Null;
    for choice in [named, allowed] {
        let fields = json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": false, "ignore_eos": false});
        let body = with(&ramble(400), fields);
        message = server.ok(CHAT, &body)["choices"][0]["message"].take();
        let call = &message["tool_calls"][0];
        assert_eq!(
            [&call["type"], &call["custom"]["name"], &call["custom"]["input"]],
            ["custom", "patch", "say \"a\"\n"]
        );
        let chunks = server.stream(CHAT, &body);
        for member in ["/type", "/custom/name", "/custom/input"] {
            let streamed = joined(&chunks, &format!("/choices/0/delta/tool_calls/0{member}"));
            assert_eq!(call.pointer(member).unwrap(), &streamed);
        }
    }

    let tokens = |message: &Value| server.ok("/tokenize", &json!({"messages": [message], "tools": tools}));
    let custom = tokens(&message);
    let function = json!({"name": "patch", "arguments": json!({"input": "say \"a\"\n"}).to_string()});
    message["tool_calls"][0] = json!({"id": "a", "type": "function", "function": function});
    assert_eq!(custom, tokens(&message));
}

#[test]
fn earlier_calls_of_every_kind_reach_the_model_as_functions() {
    let server = serve_agent();
    let found = json!({"type": "function", "name": "found"});
    let input = json!([
        {"role": "user", "content": "Hi"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "a\nb"},
        {"type": "function_call", "call_id": "c2", "namespace": "maps", "name": "weather", "arguments": "{\"cut"},
        {"type": "tool_search_call", "call_id": "c3", "execution": "client", "arguments": {}},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done"},
        {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "Rain"}]},
        {"type": "tool_search_output", "call_id": "c3", "tools": [found]},
    ]);
    let function =
        |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let calls = [
        function("c1", "patch", r#"{"input":"a\nb"}"#),
        function("c2", "maps__weather", "{\"cut"),
        function("c3", "tool_search", "{}"),
    ];
    let result = |id, text| json!({"role": "tool", "tool_call_id": id, "content": text});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": calls},
        result("c1", "Done"), result("c2", "Rain"), result("c3", r#"Added to your tools: ["found"]"#),
    ]);
    let tools = json!([{"type": "function", "function": {"name": "found"}}]);
    let chat = server.ok(CHAT, &with(&ramble(6), json!({"messages": messages, "tools": tools, "tool_choice": "none"})));
    let response = server.ok(RESPONSES, &with(&ramble(6), json!({"input": input, "tool_choice": "none"})));
    assert_eq!(response["usage"]["input_tokens"], chat["usage"]["prompt_tokens"]);
    assert_eq!(response["output"][0]["content"][0]["text"], chat["choices"][0]["message"]["content"]);
}

#[test]
fn a_conversation_goes_on_without_the_searches_that_anthropic_ran() {
    let server = serve_agent();
    let count = |content: Value| {
        let hello = json!({"role": "user", "content": "Hi"});
        let messages = json!([hello, {"role": "assistant", "content": content}, hello]);
        server.ok("/v1/messages/count_tokens", &json!({"messages": messages}))
    };
    let content = json!([
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "rain"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
        {"type": "text", "text": "It rains."},
    ]);
    assert_eq!(count(content), count(json!("It rains.")));
}

#[test]
fn every_kind_of_block_in_a_tool_result_reaches_the_model() {
    let server = serve_agent();
    let count = |content: Value| {
        let messages = json!([
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": content}]},
        ]);
        let answer = server.post("/v1/messages/count_tokens", &json!({"messages": messages}));
        answer.json()["input_tokens"].as_u64().ok_or(answer.text)
    };
    let text = json!([{"type": "text", "text": "Body"}]);
    for (block, as_text) in [
        (json!({"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}}), "T\nBody"),
        (json!({"type": "document", "source": {"type": "content", "content": text}}), "Body"),
        (json!({"type": "search_result", "title": "T", "source": "S", "content": text}), "T (S)\nBody"),
        (json!({"type": "tool_reference", "tool_name": "g"}), "You can call the tool g."),
        (
            json!({"type": "image", "source": {"type": "base64", "data": "aGk="}}),
            "[The tool returned an image, which you cannot see: this model takes no images.]",
        ),
    ] {
        assert_eq!(count(json!([block])).unwrap(), count(json!(as_text)).unwrap(), "{as_text}");
    }
    assert!(
        count(json!([{"type": "document", "source": {"type": "base64", "data": ""}}])).unwrap_err().contains("PDF")
    );
}

#[test]
fn twenty_turns_of_claude_code_find_their_earlier_tokens_in_the_cache() {
    let server = serve_agent();
    let cached = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let mut messages = vec![json!({"role": "user", "content": [cached("Fix the bug.")]})];
    let mut earlier = 0;
    for turn in 0..20 {
        let header = format!("x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={:05x};", turn * 7919);
        let body = json!({
            "system": [{"type": "text", "text": header}, cached(&"You are a coding agent. ".repeat(10))],
            "tools": [{"name": "Read", "input_schema": parameters()}, {"type": "web_search_20250305", "name": "web_search"}],
            "messages": messages,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": format!("session-{turn}")},
            "max_tokens": 1,
        });
        let usage = server.stream("/v1/messages?beta=true", &body)[0]["message"]["usage"].clone();
        let [read, fresh] = ["cache_read_input_tokens", "input_tokens"].map(|name| usage[name].as_u64().unwrap());
        assert!(100 * read >= 95 * earlier, "turn {turn}: {read} of {earlier}");
        earlier = read + fresh;

        messages.last_mut().unwrap()["content"][0].as_object_mut().unwrap().remove("cache_control");
        let id = format!("toolu_{turn}");
        let call = json!({"type": "tool_use", "id": id, "name": "Read", "input": arguments()});
        let result =
            json!({"type": "tool_result", "tool_use_id": id, "content": "ok", "cache_control": {"type": "ephemeral"}});
        messages.push(
            json!({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": ""}, call]}),
        );
        messages.push(json!({"role": "user", "content": [result, {"type": "text", "text": "<system-reminder/>"}]}));
    }
    assert!(earlier > 2000);
}

#[test]
fn a_file_of_text_reaches_the_model_and_any_other_is_refused() {
    let server = serve_agent();
    let ask = |route, part: Value| {
        let messages = json!([{"role": "user", "content": [part]}]);
        let answer = server.post(route, &json!({"messages": messages, "input": messages, "max_tokens": 1}));
        let usage = &answer.json()["usage"];
        usage["prompt_tokens"].as_u64().or(usage["input_tokens"].as_u64()).ok_or(answer.text)
    };
    let wanted = ask(CHAT, json!({"type": "text", "text": "a.txt\nBody"}));
    assert!(wanted.is_ok());
    let file = |data: &str| json!({"type": "input_file", "filename": "a.txt", "file_data": data});
    assert_eq!(ask(RESPONSES, file("data:text/plain;base64,Qm9keQ==")), wanted);
    assert_eq!(ask(CHAT, json!({"type": "file", "file": file("Qm9keQ==")})), wanted);
    for binary in ["data:application/pdf;base64,JVBERi0xLjQ=", "/9j/", "AAAA", "not base64"] {
        assert!(ask(RESPONSES, file(binary)).unwrap_err().contains("UTF-8 text"), "{binary}");
    }
}

#[test]
fn a_call_that_cannot_be_read_is_text_in_a_message_and_never_an_empty_input() {
    let server = serve_agent();
    let ask = |arguments: &str, stop: &str, max_tokens: usize| {
        let call = format!(r#"<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>"#);
        let body = json!({
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [{"name": "f", "input_schema": {"type": "object"}}],
            "structured_outputs": {"structural_tag": {"type": "structural_tag", "format": {"type": "const_string", "value": call}}},
            "stop_sequences": [stop],
            "max_tokens": max_tokens,
        });
        let mut message = server.ok("/v1/messages", &body);
        (message["content"][0].take(), message["stop_reason"].take())
    };
    let (block, reason) = ask(r#"{"s": "a" "b"}"#, "?", 200);
    assert_eq!([&block["text"], &reason], [r#"{"name": "f", "arguments": {"s": "a" "b"}}"#, "end_turn"]);
    let (block, reason) = ask(r#"{"s": "a?"}"#, "?", 200);
    assert_eq!([&block["input"]["s"], &reason], ["a?", "tool_use"]);
    let (block, reason) = ask(r#"{"s": "a</tool_call>"}"#, "</tool_call>", 200);
    assert_eq!([&block["type"], &reason], ["text", "stop_sequence"]);
    let (block, reason) = ask(&json!({"s": "a".repeat(200)}).to_string(), "?", 60);
    assert_eq!([&block["type"], &reason], ["tool_use", "max_tokens"]);
}

#[test]
fn half_a_surrogate_pair_is_a_replacement_character() {
    let server = serve();
    let body = br#"{"prompt": "a\ud83d \uDE00\ud83d\ud83d\ude00 \\ud83d"}"#;
    let tokens = server.send("POST", "/tokenize", &[], body).json()["tokens"].take();
    assert_eq!(tokens, server.ok("/tokenize", &json!({"prompt": "a\u{fffd} \u{fffd}\u{fffd}😀 \\ud83d"}))["tokens"]);
}

#[test]
fn a_thinking_part_is_its_messages_reasoning() {
    let template = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}";
    let server = serve_with(|settings| settings.model.chat_template = Some(template.into()));
    for thought in [
        json!({"type": "thinking", "thinking": "Hm", "signature": ""}),
        json!({"type": "thinking", "thinking": [{"type": "text", "text": "H"}, {"type": "text", "text": "m"}]}),
        json!({"type": "reasoning", "text": "Hm"}),
    ] {
        let parts = json!([thought, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "So"}]);
        let messages = json!([{"role": "user", "content": [thought]}, {"role": "assistant", "content": parts}]);
        let chat = json!({"messages": messages, "max_tokens": 1});
        assert_eq!(server.prompt_of(&chat), "()Hm(Hm)So");
        server.ok(CHAT, &chat);
    }
}
