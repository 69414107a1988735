use serde_json::{Value, json};

use crate::harness::*;

fn history() -> Value {
    let call = json!({"type": "tool_use", "id": "c1", "name": "weather", "input": arguments()});
    let result = json!({"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "Rain"}]});
    let changes = json!({
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "weather", "description": "Now", "input_schema": parameters()}],
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, call]},
            {"role": "user", "content": [result, {"type": "text", "text": "Well?"}]},
        ],
        "tool_choice": {"type": "none"},
    });
    with(&tool_history(), changes)
}

/// The types of the events, without repeats.
fn outline(events: &[Value]) -> String {
    let mut kinds: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    kinds.dedup();
    kinds.join(" ").replace("content_block_", "")
}

#[test]
fn a_conversation_with_tools_is_the_same_request_as_in_chat() {
    let server = serve();
    let (chat, message) = (server.ok(CHAT, &tool_history()), server.ok(MESSAGES, &history()));
    assert_eq!(message["content"], json!([{"type": "text", "text": chat["choices"][0]["message"]["content"]}]));
    let prompt_tokens = chat["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(server.ok("/v1/messages/count_tokens", &history()), json!({"input_tokens": prompt_tokens}));
    let cached = (prompt_tokens - 1) / 16 * 16;
    let usage = &message["usage"];
    assert_eq!(
        [&usage["input_tokens"], &usage["cache_read_input_tokens"], &usage["output_tokens"]],
        [prompt_tokens - cached, cached, 12]
    );
}

#[test]
fn thinking_and_text_stream_as_blocks_in_order() {
    let (server, body) = (serve_reasoner(), say("<think>\nhmm\n</think>\nyes"));
    let blocks = json!([{"type": "thinking", "thinking": "hmm", "signature": ""}, {"type": "text", "text": "yes"}]);
    assert_eq!(server.ok(MESSAGES, &body)["content"], blocks);
    let events = server.stream(MESSAGES, &body);
    assert_eq!(outline(&events), "message_start start delta stop start delta stop message_delta message_stop");
    assert_eq!([joined(&events, "/delta/thinking"), joined(&events, "/delta/text")], ["hmm", "yes"]);
    assert_eq!(events[events.len() - 3]["index"], 1);
}

#[test]
fn the_thinking_field_opens_and_bounds_the_reasoning() {
    let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 2}, "logit_bias": {"97": 100}});
    assert_eq!(serve_reasoner().ok(MESSAGES, &with(&say("yes"), thinking))["content"][0]["thinking"], "aa");
}

#[test]
fn a_forced_call_is_a_tool_use_block() {
    let server = serve();
    for choice in
        [json!({"type": "any", "disable_parallel_tool_use": true}), json!({"type": "tool", "name": "weather"})]
    {
        let body = with(&history(), json!({"tool_choice": choice, "max_tokens": 300, "ignore_eos": false}));
        let message = server.ok(MESSAGES, &body);
        assert_eq!((&message["content"][0]["input"], &message["stop_reason"]), (&arguments(), &json!("tool_use")));
        let events = server.stream(MESSAGES, &body);
        assert_eq!(outline(&events), "message_start start delta stop message_delta message_stop");
        assert_eq!(
            (&events[1]["content_block"]["name"], &events[1]["content_block"]["input"]),
            (&json!("weather"), &json!({}))
        );
        assert_eq!(parsed(&joined(&events, "/delta/partial_json").into()), arguments());
    }
}

#[test]
fn each_way_to_end_has_its_stop_reason() {
    let server = serve();
    for (changes, stop_reason, stop_sequence) in [
        (json!({}), "end_turn", None),
        (json!({"max_tokens": 2}), "max_tokens", None),
        (json!({"stop_sequences": ["two"]}), "stop_sequence", Some("two")),
    ] {
        let (body, expected) =
            (with(&say("one two"), changes), json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence}));
        let (message, events) = (server.ok(MESSAGES, &body), server.stream(MESSAGES, &body));
        assert_eq!(with(&message, expected.clone()), message);
        assert_eq!(events[events.len() - 2]["delta"], expected);
    }
}

#[test]
fn a_final_assistant_message_is_continued() {
    let server = serve();
    let body = json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]});
    let continued = server.ok("/tokenize", &with(&body, json!({"continue_final_message": true})));
    assert_eq!(server.ok("/v1/messages/count_tokens", &body)["input_tokens"], continued["count"]);
}

#[test]
fn an_output_format_constrains_the_reply() {
    let format = json!({"output_config": {"format": {"type": "json_schema", "schema": parameters()}}});
    assert_eq!(parsed(&serve().ok(MESSAGES, &with(&ramble(300), format))["content"][0]["text"]), arguments());
}

#[test]
fn errors_have_anthropics_shape_and_name_the_cause() {
    let server = serve();
    let image = json!({"type": "image", "source": {}});
    for (changes, status, kind, cause) in [
        (json!({"max_tokens": null}), 400, "invalid_request_error", "max_tokens"),
        (json!({"messages": [{"role": "user", "content": [image]}]}), 400, "invalid_request_error", "image"),
        (json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), 400, "invalid_request_error", "input_schema"),
        (json!({"n": 2}), 400, "invalid_request_error", "n must be 1"),
        (json!({"model": "other"}), 404, "not_found_error", "other"),
    ] {
        let answer = server.post(MESSAGES, &with(&ramble(1), changes));
        let error = answer.json();
        assert_eq!((answer.status, &error["type"], &error["error"]["type"]), (status, &json!("error"), &json!(kind)));
        assert!(answer.text.contains(cause), "{}", answer.text);
    }
}
