//! Fields of other servers that change the answer: each is obeyed, or refused by name.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn a_field_that_is_not_implemented_is_refused_unless_it_asks_for_nothing() {
    let server = serve();
    let outputs = |name: &str, value: Value| json!({"choice": ["a"], name: value});
    let edit = |keep| json!({"edits": [{"type": "clear_thinking_20251015", "keep": keep}]});
    let call =
        |call| json!([{"role": "assistant", "content": "", "function_call": call}, {"role": "user", "content": ""}]);
    for (path, field, refused, neutral) in [
        (COMPLETIONS, "logprob_token_ids", json!([1]), json!([])),
        (COMPLETIONS, "repetition_detection", json!({"max_pattern_size": 3}), json!({"max_pattern_size": 0})),
        (COMPLETIONS, "thinking_token_budget", json!(5), json!(null)),
        (COMPLETIONS, "routed_experts_prompt_start", json!(2), json!(0)),
        (COMPLETIONS, "vllm_xargs", json!({"target_token": 1}), json!({})),
        (CHAT, "best_of", json!(2), json!(1)),
        (CHAT, "watermarking", json!(true), json!(false)),
        (CHAT, "mm_processor_kwargs", json!({"max_pixels": 1}), json!({})),
        (CHAT, "function_call", json!({"name": "f"}), json!("none")),
        (CHAT, "messages", call(json!({"name": "f", "arguments": "{}"})), call(json!(null))),
        (CHAT, "web_search_options", json!({}), json!(null)),
        (
            CHAT,
            "structured_outputs",
            outputs("whitespace_pattern", json!("")),
            outputs("whitespace_pattern", json!(null)),
        ),
        (
            CHAT,
            "structured_outputs",
            outputs("disable_any_whitespace", json!(true)),
            outputs("disable_any_whitespace", json!(false)),
        ),
        (RESPONSES, "prompt", json!({"id": "pmpt_1"}), json!(null)),
        (RESPONSES, "reasoning", json!({"mode": "pro"}), json!({"mode": "standard", "summary": "auto"})),
        (RESPONSES, "context_management", json!([{"type": "compaction"}]), json!([])),
        (MESSAGES, "context_management", edit(json!({"type": "thinking_turns", "value": 1})), edit(json!("all"))),
        (MESSAGES, "mcp_servers", json!([{"name": "a"}]), json!([])),
    ] {
        let answer = server.post(path, &with(&ramble(1), json!({field: refused})));
        assert!(answer.status == 400 && answer.text.contains(field), "{field}: {}", answer.text);
        server.ok(path, &with(&ramble(1), json!({field: neutral})));
    }
    let hints = json!({"user": "a", "store": true, "service_tier": "auto", "length_penalty": 1, "made_up": [1]});
    assert_eq!(server.ok(CHAT, &with(&ramble(3), hints))["choices"], server.ok(CHAT, &ramble(3))["choices"]);
}

#[test]
fn truncation_auto_makes_a_long_response_input_fit() {
    let (server, long) = (serve(), with(&ramble(4), json!({"input": "x".repeat(2 * CONTEXT)})));
    assert_eq!(server.post(RESPONSES, &with(&long, json!({"truncation": "disabled"}))).status, 400);
    assert_eq!(server.ok(RESPONSES, &with(&long, json!({"truncation": "auto"})))["usage"]["input_tokens"], CONTEXT - 4);
}

#[test]
fn the_effort_reaches_the_template_on_every_route() {
    let template = "{{ messages[0].content }}{{ reasoning_effort }}";
    let server = serve_with(|settings| settings.model.chat_template = Some(template.into()));
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    assert_eq!(server.prompt_of(&with(&chat, json!({"reasoning_effort": "high"}))), "Hihigh");
    let count = server.ok("/v1/messages/count_tokens", &with(&chat, json!({"output_config": {"effort": "high"}})));
    assert_eq!(count["input_tokens"], "Hihigh".len());
}

#[test]
fn failures_examples_and_refusals_in_a_conversation_reach_the_model() {
    let server = serve();
    let length = |is_error, examples| {
        let result = json!({"type": "tool_result", "tool_use_id": "c1", "content": "Rain", "is_error": is_error});
        let call = json!({"type": "tool_use", "id": "c1", "name": "f", "input": {}});
        let body = json!({
            "messages": [
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": [call]},
                {"role": "user", "content": [result]},
            ],
            "tools": [{"name": "f", "input_schema": parameters(), "input_examples": examples}],
        });
        server.ok("/v1/messages/count_tokens", &body)["input_tokens"].as_u64().unwrap() as usize
    };
    assert_eq!(length(true, json!([])), length(false, json!([])) + "Error:\n".len());
    assert!(length(false, json!([arguments()])) > length(false, json!([])) + arguments().to_string().len());

    let turns = json!([{"role": "user", "content": "A"}, {"role": "assistant", "refusal": "Never"}, {"role": "user", "content": "B"}]);
    let tokens = &server.ok("/v1/chat/completions/render", &json!({"messages": turns}))["token_ids"];
    assert!(server.ok("/detokenize", &json!({"tokens": tokens}))["prompt"].to_string().contains("Never"));
}

#[test]
fn what_a_request_asks_to_see_or_not_to_see_is_obeyed() {
    let server = serve_reasoner();
    let versions = server.ok(COMPLETIONS, &with(&ramble(2), json!({"return_weight_versions": true})));
    assert_eq!(versions["choices"][0]["weight_versions"], json!([{"version": "0", "start": 0, "end": 2}]));

    let turns =
        json!([{"role": "user", "content": "A"}, {"role": "assistant", "content": [{"type": "text", "text": "So"}]}]);
    let echoed = with(&say(" be it"), json!({"messages": turns, "echo": true, "continue_final_message": true}));
    assert_eq!(server.ok(CHAT, &echoed)["choices"][0]["message"]["content"], "So be it");

    let blocks = |display| {
        let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 5, "display": display}});
        joined(list(&server.ok(MESSAGES, &with(&say("Yes"), thinking))["content"]), "/type")
    };
    assert_eq!([blocks("summarized"), blocks("omitted")], ["thinkingtext", "text"]);
}

#[test]
fn a_lower_limit_on_logprobs_holds_for_replies_and_prompts() {
    let server = serve_with(|settings| settings.model.max_logprobs = Some(1));
    for field in ["logprobs", "prompt_logprobs"] {
        let status = |count| server.post(COMPLETIONS, &with(&ramble(1), json!({field: count}))).status;
        assert_eq!([status(1), status(2)], [200, 400], "{field}");
    }
}

#[test]
fn the_edge_values_of_other_servers_mean_what_they_do_there() {
    let server = serve_reasoner();
    let choices = |changes| server.ok(CHAT, &with(&ramble(6), changes))["choices"].take();
    assert_eq!(choices(json!({"top_p": 0})), choices(json!({"temperature": 0})));
    assert_eq!(choices(json!({"thinking_token_budget": -1, "stream": 0, "ignore_eos": "True"})), choices(json!({})));
    assert_eq!(choices(json!({"logit_bias": {"97": "100", "98": null}}))[0]["message"]["content"], "aaaaaa");
    assert_eq!(choices(json!({"max_tokens": 0}))[0]["finish_reason"], "length");
    assert_eq!(server.ok(MESSAGES, &ramble(0))["stop_reason"], "max_tokens");
}

#[test]
fn verbosity_becomes_an_instruction() {
    let server = serve();
    let count = |path, changes| server.ok(path, &with(&ramble(1), changes))["usage"]["total_tokens"].as_u64().unwrap();
    let told = json!([{"role": "system", "content": "Keep your answers brief."}, {"role": "user", "content": "Hi"}]);
    let expected = count(CHAT, json!({"messages": told}));
    assert_eq!(count(CHAT, json!({"verbosity": "low"})), expected);
    assert_eq!(count(RESPONSES, json!({"text": {"verbosity": "low"}})), expected);
    assert_eq!(count(CHAT, json!({"verbosity": "medium"})), count(CHAT, json!({})));
}

#[test]
fn a_structural_tag_constrains_the_reply_in_each_spelling() {
    let (server, tag) =
        (serve(), json!({"type": "structural_tag", "format": {"type": "const_string", "value": "Yes"}}));
    for spelling in [
        json!({"response_format": tag}),
        json!({"structured_outputs": {"structural_tag": tag.to_string()}}),
        json!({"structural_tag": tag}),
    ] {
        assert_eq!(server.ok(CHAT, &with(&ramble(20), spelling))["choices"][0]["message"]["content"], "Yes");
    }
}

/// With a `tokenizer.json`, vLLM puts none there either: the field is for transformers' Python tokenizers.
#[test]
fn no_space_is_put_between_special_tokens() {
    let server = serve();
    for spaces in [false, true] {
        let fields = json!({
            "allowed_token_ids": [tokmill_text::testing::IM_START], "skip_special_tokens": false,
            "spaces_between_special_tokens": spaces,
        });
        let reply = server.ok(COMPLETIONS, &with(&ramble(2), fields));
        assert_eq!(reply["choices"][0]["text"], "<|im_start|><|im_start|>");
    }
}
