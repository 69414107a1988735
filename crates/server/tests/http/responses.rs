use serde_json::{Value, json};

use crate::harness::*;

fn history() -> Value {
    json!({
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "weather", "description": "Now", "parameters": parameters()}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hmm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": arguments().to_string()},
            {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
            {"role": "user", "content": "Well?"},
        ],
        "tool_choice": "none", "max_output_tokens": 12, "seed": 1, "ignore_eos": true,
    })
}

/// The types of the events, without repeats. They must be numbered in order.
fn outline(events: &[Value]) -> String {
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let mut kinds: Vec<_> = events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    kinds.dedup();
    kinds.join(" ")
}

#[test]
fn a_conversation_with_tools_is_the_same_request_as_in_chat() {
    let server = serve();
    let (chat, response) = (server.ok(CHAT, &tool_history()), server.ok(RESPONSES, &history()));
    assert_eq!(response["output"][0]["content"][0]["text"], chat["choices"][0]["message"]["content"]);
    assert_eq!(response["usage"]["input_tokens"], chat["usage"]["prompt_tokens"]);
    assert_eq!([&response["status"], &response["incomplete_details"]["reason"]], ["incomplete", "max_output_tokens"]);
    assert!(outline(&server.stream(RESPONSES, &history())).ends_with("output_item.done incomplete"));
}

#[test]
fn reasoning_and_text_stream_as_items_and_end_as_the_plain_reply() {
    let (server, body) = (serve_reasoner(), with(&say("<think>\nhmm\n</think>\nyes"), json!({"request_id": "r"})));
    let (response, events) = (server.ok(RESPONSES, &body), server.stream(RESPONSES, &body));
    let output = &response["output"];
    assert_eq!([&output[0]["content"][0]["text"], &output[1]["content"][0]["text"]], ["hmm", "yes"]);
    assert!(response["usage"]["output_tokens_details"]["reasoning_tokens"].as_u64() >= Some(3));
    let item = |text| {
        format!("output_item.added content_part.added {text}.delta {text}.done content_part.done output_item.done")
    };
    assert_eq!(
        outline(&events),
        format!("created in_progress {} {} completed", item("reasoning_text"), item("output_text"))
    );
    assert_eq!(joined(&events, "/delta"), "hmmyes");
    assert_eq!(
        [&events[events.len() - 2]["item"], &events[events.len() - 1]["response"]["output"]],
        [&output[1], output]
    );
}

#[test]
fn a_forced_call_is_a_function_call_item() {
    let server = serve();
    let named =
        json!({"tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 300, "ignore_eos": false});
    let body = with(&history(), named);
    let item = server.ok(RESPONSES, &body)["output"][0].take();
    assert_eq!([&item["type"], &item["name"], &item["status"]], ["function_call", "weather", "completed"]);
    assert_eq!(parsed(&item["arguments"]), arguments());
    let events = server.stream(RESPONSES, &body);
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    assert_eq!(outline(&events), format!("created in_progress {call} completed"));
    assert_eq!(item["arguments"], joined(&events, "/delta"));
}

#[test]
fn a_text_format_constrains_the_reply() {
    let format = json!({"text": {"format": {"type": "json_schema", "name": "n", "schema": parameters()}}});
    let response = serve().ok(RESPONSES, &with(&ramble(300), format));
    assert_eq!(parsed(&response["output"][0]["content"][0]["text"]), arguments());
}

#[test]
fn logprobs_are_chats_for_the_tokens_of_the_text_alone() {
    let server = serve_reasoner();
    let asked = json!({"top_logprobs": 2, "logprobs": true, "include": ["message.output_text.logprobs"]});
    let body = with(&say("<think>\nhmm\n</think>\né!"), asked);
    let chat = server.ok(CHAT, &body)["choices"][0]["logprobs"]["content"].take();
    // Three bytes of text, and the end of the sequence.
    let expected = &list(&chat)[list(&chat).len() - 4..][..3];
    assert_eq!(list(&server.ok(RESPONSES, &body)["output"][1]["content"][0]["logprobs"]), expected);
    let events = server.stream(RESPONSES, &body);
    let deltas = events.iter().filter(|event| event["type"] == "response.output_text.delta");
    assert!(deltas.flat_map(|event| list(&event["logprobs"])).eq(expected));
}
