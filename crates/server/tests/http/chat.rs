use serde_json::{Value, json};
use tokmill_text::testing::BOS;

use crate::harness::*;

fn forced_call(tool_choice: Value) -> Value {
    let changes =
        json!({"tool_choice": tool_choice, "parallel_tool_calls": false, "max_tokens": 300, "ignore_eos": false});
    with(&tool_history(), changes)
}

#[test]
fn a_stream_opens_with_the_role_and_equals_the_plain_reply() {
    let (server, body) = (serve(), with(&say("ok 🦀"), json!({"return_token_ids": true})));
    let (reply, events) = (server.ok(CHAT, &body), server.stream(CHAT, &body));
    assert_eq!(reply["choices"][0]["message"], json!({"role": "assistant", "content": "ok 🦀"}));
    assert_eq!([&reply["object"], &events[0]["object"]], ["chat.completion", "chat.completion.chunk"]);
    assert_eq!(events[0]["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    assert_eq!(joined(&events, "/choices/0/delta/content"), "ok 🦀");
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "stop");
    assert_eq!((&events[0]["prompt_token_ids"], events[1].get("prompt_token_ids")), (&reply["prompt_token_ids"], None));
    let streamed: Value =
        events[1..].iter().flat_map(|event| list(&event["choices"][0]["token_ids"]).clone()).collect();
    assert_eq!(streamed, reply["choices"][0]["token_ids"]);
}

#[test]
fn the_bytes_of_logprobs_join_to_the_character() {
    let body = with(&say("🦀"), json!({"logprobs": true, "top_logprobs": 2, "max_completion_tokens": 4}));
    let server = serve();
    let content = server.ok(CHAT, &body)["choices"][0]["logprobs"]["content"].take();
    let bytes: Value = list(&content).iter().flat_map(|entry| list(&entry["bytes"]).clone()).collect();
    assert_eq!((bytes, list(&content[0]["top_logprobs"]).len()), (json!([240, 159, 166, 128]), 2));
    let events = server.stream(CHAT, &body);
    let streamed: Value =
        events[1..].iter().map(|event| event["choices"][0]["logprobs"]["content"][0].clone()).collect();
    assert_eq!(streamed, content);
}

#[test]
fn a_prompt_has_one_bos_and_is_what_tokenize_gives() {
    let server = serve();
    for add_special_tokens in [json!(null), json!(true)] {
        let body = with(&tool_history(), json!({"return_token_ids": true, "add_special_tokens": add_special_tokens}));
        let (prompt, counted) = (server.ok(CHAT, &body)["prompt_token_ids"].take(), server.ok("/tokenize", &body));
        assert_eq!(list(&prompt).iter().filter(|id| **id == BOS).count(), 1);
        assert_eq!(
            counted,
            json!({"count": list(&prompt).len(), "max_model_len": CONTEXT, "token_strs": null, "tokens": prompt})
        );
    }
}

#[test]
fn tools_reach_the_template_as_they_were_written_and_null_content_as_nothing() {
    let mut body = tool_history();
    body["tools"][0]["function"] =
        json!({"name": "f", "description": "a<b & it's é", "parameters": {"properties": {"z": {}, "a": {}}}});
    body["messages"][2]["content"] = Value::Null;
    let prompt = serve().prompt_of(&body);
    assert!(prompt.contains(r#""a<b & it's é", "parameters": {"properties": {"z": {}, "a": {}}}"#), "{prompt}");
    assert!(!prompt.to_lowercase().contains("none"), "{prompt}");
}

#[test]
fn the_end_of_the_prompt_follows_the_fields_and_the_servers_variables() {
    let server =
        serve_with(|settings| drop(settings.model.chat_template_kwargs.insert("enable_thinking".into(), true.into())));
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]});
    for (changes, end) in [
        (json!({}), "assistant\n<think>\n"),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), "assistant\n"),
        (json!({"add_generation_prompt": false}), "<|im_end|>\n"),
        (json!({"continue_final_message": true}), "Well"),
    ] {
        let prompt = server.prompt_of(&with(&chat, changes));
        assert!(prompt.ends_with(end), "{prompt:?}");
    }
    let echoed = with(&with(&say(", no"), chat), json!({"continue_final_message": true, "echo": true}));
    assert_eq!(server.ok(CHAT, &echoed)["choices"][0]["message"]["content"], "Well, no");
    assert_eq!(joined(&server.stream(CHAT, &echoed), "/choices/0/delta/content"), "Well, no");
}

#[test]
fn a_forced_call_is_the_same_streamed_or_not() {
    let server = serve();
    let named = json!({"type": "function", "function": {"name": "weather"}});
    for (body, finish_reason) in [(forced_call(json!("required")), "tool_calls"), (forced_call(named), "stop")] {
        let choice = server.ok(CHAT, &body)["choices"][0].take();
        let function = &choice["message"]["tool_calls"][0]["function"];
        assert_eq!((&function["name"], parsed(&function["arguments"])), (&json!("weather"), arguments()));
        assert_eq!((&choice["message"]["content"], &choice["finish_reason"]), (&json!(null), &json!(finish_reason)));

        let events = server.stream(CHAT, &body);
        let of_call = |member| joined(&events, &format!("/choices/0/delta/tool_calls/0/{member}"));
        assert_eq!(function, &json!({"name": of_call("function/name"), "arguments": of_call("function/arguments")}));
        assert_eq!((of_call("type").as_str(), of_call("id").matches("call_").count()), ("function", 1));
        assert_eq!(joined(&events, "/choices/0/finish_reason"), finish_reason);
    }
}

#[test]
fn parallel_calls_have_their_own_indexes_and_ids() {
    let eager = json!({"parallel_tool_calls": true, "logit_bias": {"258": -100}, "max_tokens": 400});
    let events = serve().stream(CHAT, &with(&forced_call(json!("required")), eager));
    let calls: Vec<_> = events.iter().filter_map(|event| event.pointer("/choices/0/delta/tool_calls/0")).collect();
    let opened: Vec<_> = calls.iter().filter(|call| call.get("id").is_some()).collect();
    assert_eq!([&opened[0]["index"], &opened[1]["index"]], [0, 1]);
    assert_ne!(opened[0]["id"], opened[1]["id"]);
    let second: Vec<Value> = calls.iter().filter(|call| call["index"] == 1).map(|&call| call.clone()).collect();
    assert_eq!(parsed(&joined(&second, "/function/arguments").into()), arguments());
}

#[test]
fn a_forced_call_that_is_cut_off_finishes_with_length() {
    let (server, body) = (serve(), forced_call(json!("required")));
    let needed = server.ok(CHAT, &body)["usage"]["completion_tokens"].as_u64().unwrap();
    for max_tokens in [2, needed / 2, needed - 5] {
        let body = with(&body, json!({"max_tokens": max_tokens}));
        assert_eq!(server.ok(CHAT, &body)["choices"][0]["finish_reason"], "length");
        assert_eq!(joined(&server.stream(CHAT, &body), "/choices/0/finish_reason"), "length");
    }
}

#[test]
fn reasoning_has_both_its_names_and_can_be_left_out() {
    let (server, body) = (serve_reasoner(), say("<think>\nhmm\n</think>\nyes"));
    let message = json!({"role": "assistant", "content": "yes", "reasoning": "hmm", "reasoning_content": "hmm"});
    assert_eq!(server.ok(CHAT, &body)["choices"][0]["message"], message);
    let events = server.stream(CHAT, &body);
    for name in ["content", "reasoning", "reasoning_content"] {
        assert_eq!(message[name], joined(&events, &format!("/choices/0/delta/{name}")));
    }
    let quiet = server.ok(CHAT, &with(&body, json!({"include_reasoning": false})));
    assert_eq!(quiet["choices"][0]["message"], json!({"role": "assistant", "content": "yes"}));
}

#[test]
fn a_thinking_budget_ends_the_reasoning_and_the_constraint_follows() {
    let thinking = json!({"reasoning_effort": "low", "thinking_token_budget": 3, "logit_bias": {"97": 100}});
    let message = serve_reasoner().ok(CHAT, &with(&say("yes"), thinking))["choices"][0]["message"].take();
    assert_eq!([&message["reasoning"], &message["content"]], ["aaa", "yes"]);
}
