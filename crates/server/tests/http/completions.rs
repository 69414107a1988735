use serde_json::{Value, json};
use tokmill_text::testing::{BOS, EOS};

use crate::harness::*;

fn choice(server: &Client, body: &Value) -> Value {
    server.ok(COMPLETIONS, body)["choices"][0].take()
}

fn tokens(server: &Client, changes: Value) -> Value {
    choice(server, &with(&with(&ramble(12), json!({"return_token_ids": true})), changes))["token_ids"].take()
}

#[test]
fn a_stream_has_one_chunk_for_each_token_then_usage_then_done() {
    let body = with(&ramble(5), json!({"stream": true, "stream_options": {"include_usage": true}}));
    let answer = serve().post(COMPLETIONS, &body);
    assert!(answer.text.ends_with("}\n\ndata: [DONE]\n\n"));
    let events = answer.events();
    let reasons: Value = events.iter().map(|event| event["choices"][0]["finish_reason"].clone()).collect();
    assert_eq!(reasons, json!([null, null, null, null, "length", null]));
    let usage = json!({
        "prompt_tokens": 3, "completion_tokens": 5, "total_tokens": 8, "prompt_tokens_details": {"cached_tokens": 0},
    });
    assert_eq!((&events[5]["choices"], &events[5]["usage"], events[4].get("usage")), (&json!([]), &usage, None));
}

#[test]
fn continuous_usage_counts_up_in_every_chunk() {
    let options = json!({"stream_options": {"include_usage": true, "continuous_usage_stats": true}});
    let events = serve().stream(COMPLETIONS, &with(&ramble(3), options));
    let counts: Value = events.iter().map(|event| event["usage"]["completion_tokens"].clone()).collect();
    assert_eq!(counts, json!([1, 2, 3, 3]));
}

#[test]
fn stop_strings_cut_a_stream_as_they_cut_a_plain_reply() {
    let server = serve();
    for (changes, text, stop_reason) in [
        (json!({"stop": "een bl"}), "red gr", json!("een bl")),
        (json!({"stop": ["black cat"]}), "red green blue black", json!(null)),
        (json!({"stop": ["green blue", "n b"], "include_stop_str_in_output": true}), "red green b", json!("n b")),
        (json!({"stop_token_ids": [b'g']}), "red ", json!(b'g')),
    ] {
        let body = with(&say("red green blue black"), changes);
        let (plain, events) = (choice(&server, &body), server.stream(COMPLETIONS, &body));
        assert_eq!(
            [&plain["text"], &plain["finish_reason"], &plain["stop_reason"]],
            [&json!(text), &json!("stop"), &stop_reason]
        );
        assert_eq!(joined(&events, "/choices/0/text"), text);
        assert_eq!(events.last().unwrap()["choices"][0]["stop_reason"], stop_reason);
    }
}

#[test]
fn a_stream_equals_the_plain_reply_wherever_a_character_is_cut() {
    let (server, text) = (serve(), "ok 🦀 龘 ё");
    for max_tokens in 1..=text.len() {
        let body = with(&say(text), json!({"max_tokens": max_tokens}));
        let streamed = joined(&server.stream(COMPLETIONS, &body), "/choices/0/text");
        assert_eq!(choice(&server, &body)["text"], streamed);
        assert_eq!(streamed, String::from_utf8_lossy(&text.as_bytes()[..max_tokens]));
    }
}

#[test]
fn a_lone_lead_byte_gives_valid_json_and_is_counted() {
    let reply = serve().ok(COMPLETIONS, &with(&ramble(5), json!({"allowed_token_ids": [0xe2], "logprobs": 0})));
    assert_eq!(reply["usage"]["completion_tokens"], 5);
    assert_eq!(reply["choices"][0]["logprobs"]["tokens"][0], r"bytes:\xe2");
}

#[test]
fn echo_scores_every_prompt_on_a_cold_and_a_warm_cache() {
    let server = serve();
    let long: Vec<_> = (100..150).collect();
    let body = json!({"prompt": [[11, 12, 13, 14], [21, 22], long], "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0});
    let cold = server.ok(COMPLETIONS, &body)["choices"].take();
    assert_eq!(server.ok(COMPLETIONS, &body)["choices"], cold);
    for (choice, entries) in list(&cold).iter().zip([5, 3, 51]) {
        let logprobs = &choice["logprobs"];
        for name in ["tokens", "text_offset", "token_logprobs", "top_logprobs"] {
            assert_eq!(list(&logprobs[name]).len(), entries);
        }
        assert_eq!([&logprobs["token_logprobs"][0], &logprobs["top_logprobs"][0]], [&Value::Null; 2]);
        for at in 1..entries {
            let token = logprobs["tokens"][at].as_str().unwrap();
            assert_eq!(logprobs["top_logprobs"][at][token], logprobs["token_logprobs"][at]);
        }
        assert_eq!(logprobs["top_logprobs"][entries - 1].as_object().unwrap().len(), 1, "a greedy token is the best");
    }
}

#[test]
fn a_generated_end_of_sequence_has_its_entry() {
    let body = json!({"prompt": [11, 12], "echo": true, "logprobs": 1, "max_tokens": 1, "allowed_token_ids": [EOS]});
    assert_eq!(choice(&serve(), &body)["logprobs"]["tokens"], json!(["\u{b}", "\u{c}", "<|im_end|>"]));
}

#[test]
fn echo_with_no_tokens_gives_the_prompt_as_it_was_sent() {
    let (server, body) = (serve(), json!({"prompt": "né", "echo": true, "max_tokens": 0}));
    let reply = server.ok(COMPLETIONS, &body);
    assert_eq!((&reply["choices"][0]["text"], &reply["usage"]["completion_tokens"]), (&json!("né"), &json!(0)));
    assert_eq!(joined(&server.stream(COMPLETIONS, &body), "/choices/0/text"), "né");
}

#[test]
fn text_offsets_count_characters_across_chunks() {
    let body = with(&say("éa"), json!({"echo": true, "logprobs": 0, "add_special_tokens": false}));
    let server = serve();
    let events = server.stream(COMPLETIONS, &body);
    let streamed: Value =
        events.iter().flat_map(|event| list(&event["choices"][0]["logprobs"]["text_offset"]).clone()).collect();
    assert_eq!([&streamed, &choice(&server, &body)["logprobs"]["text_offset"]], [&json!([0, 1, 2, 3, 3, 4]); 2]);
}

#[test]
fn prompt_logprobs_map_ids_to_ranks() {
    let body = json!({"prompt": [65, 66], "prompt_logprobs": 2, "max_tokens": 1, "return_tokens_as_token_ids": true});
    let scores = choice(&serve(), &body)["prompt_logprobs"].take();
    assert_eq!(
        (list(&scores).len(), &scores[0], &scores[1]["66"]["decoded_token"]),
        (2, &json!(null), &json!("token_id:66"))
    );
    let ranks: Vec<_> = scores[1].as_object().unwrap().values().map(|entry| entry["rank"].as_u64().unwrap()).collect();
    assert!(ranks[0] > 2 && ranks[1..] == [1, 2], "{ranks:?}");
}

#[test]
fn top_k_one_and_a_vanishing_temperature_are_greedy_with_finite_logprobs() {
    let server = serve();
    let run = |changes| choice(&server, &with(&with(&ramble(4), json!({"logprobs": 5})), changes))["logprobs"].take();
    let greedy = run(json!({"temperature": 0}));
    assert_eq!([&run(json!({"top_k": 1})), &run(json!({"temperature": 1e-30}))], [&greedy; 2]);
    let top = greedy["top_logprobs"][0].as_object().unwrap();
    assert!(top.len() == 5 && top.values().all(|logprob| logprob.as_f64().unwrap() > -100.0));
}

#[test]
fn a_repeated_prompt_changes_only_cached_tokens_unless_its_salt_differs() {
    let (server, body) = (serve(), with(&ramble(1), json!({"prompt": "x".repeat(40)})));
    let counts = |changes| {
        let usage = server.ok(COMPLETIONS, &with(&body, changes))["usage"].take();
        json!([usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]])
    };
    let seen = [counts(json!({})), counts(json!({})), counts(json!({"cache_salt": "tenant"}))];
    assert_eq!(seen, [json!([41, 0]), json!([41, 32]), json!([41, 0])]);
}

#[test]
fn choices_count_up_from_the_seed_and_are_indexed_by_prompt() {
    let server = serve();
    let body = with(&ramble(12), json!({"prompt": ["Hi", "Yo"], "n": 3, "seed": 7, "return_token_ids": true}));
    let reply = server.ok(COMPLETIONS, &body);
    assert_eq!(reply["choices"][1]["token_ids"], tokens(&server, json!({"seed": 8})));
    assert_eq!(reply["choices"][5]["token_ids"], tokens(&server, json!({"seed": 9, "prompt": "Yo"})));
    assert_eq!(reply["choices"][5]["prompt_token_ids"], json!([BOS, b'Y', b'o']));
    assert_eq!([&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]], [6, 72]);
    let events = server.stream(COMPLETIONS, &body);
    for (index, choice) in list(&reply["choices"]).iter().enumerate() {
        let own: Vec<_> = events.iter().filter(|event| event["choices"][0]["index"] == index).cloned().collect();
        assert_eq!(choice["text"], joined(&own, "/choices/0/text"));
        assert_eq!(own.iter().rposition(|event| event["choices"][0].get("prompt_token_ids").is_some()), Some(0));
    }
}

#[test]
fn every_sampling_field_reaches_the_engine() {
    let server = serve();
    let base = json!({"max_tokens": 60, "allowed_token_ids": (97..105).collect::<Value>()});
    let plain = tokens(&server, base.clone());
    for changes in [
        json!({"temperature": 0.2}),
        json!({"top_k": 2}),
        json!({"top_p": 0.3}),
        json!({"min_p": 0.9}),
        json!({"repetition_penalty": 9}),
        json!({"presence_penalty": -2}),
        json!({"frequency_penalty": 2}),
        json!({"logit_bias": {"97": 100}}),
        json!({"bad_words": ["a", "b", "c", "d"]}),
        json!({"seed": -1}),
    ] {
        assert_ne!(tokens(&server, with(&base, changes.clone())), plain, "{changes}");
    }
    let neutral = json!({"top_k": -1, "min_p": 0, "stop": null, "suffix": "", "best_of": 1, "a_routers_own": {"x": 1}});
    assert_eq!(tokens(&server, with(&base, neutral)), plain);
    let eager = json!({"ignore_eos": false, "logit_bias": {EOS.to_string(): 100}, "min_tokens": 3});
    assert_eq!(list(&tokens(&server, eager)).len(), 4);
    let special = with(&ramble(1), json!({"allowed_token_ids": [BOS], "skip_special_tokens": false}));
    assert_eq!(choice(&server, &special)["text"], "<s>");
}

#[test]
fn a_number_may_have_a_point_or_quotes_in_every_dialect() {
    let server = serve();
    let clean = json!({"max_tokens": 3, "max_completion_tokens": 3, "max_output_tokens": 3, "top_k": 9, "top_p": 0.5});
    let loose = json!({
        "max_tokens": 3.0, "max_completion_tokens": "3", "max_output_tokens": "3.0", "top_k": 9.0, "top_p": "0.5",
        "seed": 1.0, "n": true,
    });
    for (path, member) in [(COMPLETIONS, "choices"), (CHAT, "choices"), (RESPONSES, "output"), (MESSAGES, "content")] {
        let body = with(&ramble(8), json!({"request_id": "r"}));
        let [clean, loose] =
            [&clean, &loose].map(|fields| server.ok(path, &with(&body, fields.clone()))[member].take());
        assert_eq!(list(&loose), list(&clean));
    }
}

#[test]
fn unset_sampling_fields_come_from_the_generation_config() {
    let server = serve_with(|settings| {
        std::fs::write(settings.folder.path().join("generation_config.json"), r#"{"top_k": 1}"#).unwrap();
    });
    let greedy = tokens(&server, json!({"temperature": 0}));
    assert_eq!(tokens(&server, json!({})), greedy);
    assert_ne!(tokens(&server, json!({"top_k": 0})), greedy);
}

#[test]
fn max_tokens_defaults_to_sixteen_and_is_clamped_to_the_context() {
    let server = serve_with(|settings| settings.engine.max_model_len = Some(40));
    assert_eq!(list(&tokens(&server, json!({"max_tokens": null}))).len(), 16);
    assert_eq!(list(&tokens(&server, json!({"max_tokens": u64::MAX}))).len(), 37);
    assert_eq!(server.ok(CHAT, &with(&ramble(0), json!({"max_tokens": null})))["usage"]["total_tokens"], 40);
}

#[test]
fn truncation_keeps_the_end_unless_told_otherwise() {
    let server = serve_with(|settings| settings.engine.max_model_len = Some(5));
    let body = json!({"prompt": [1, 2, 3, 4, 5, 6], "max_tokens": 2, "return_token_ids": true});
    let kept = |changes| choice(&server, &with(&body, changes))["prompt_token_ids"].take();
    assert_eq!(kept(json!({"truncate_prompt_tokens": 2})), json!([5, 6]));
    assert_eq!(kept(json!({"truncate_prompt_tokens": 2, "truncation_side": "right"})), json!([1, 2]));
    assert_eq!(kept(json!({"truncate_prompt_tokens": -1})), json!([4, 5, 6]));
}

#[test]
fn every_spelling_of_a_constraint_is_obeyed() {
    let server = serve();
    let (schema, grammar) = (json!({"enum": [42]}), r#"root ::= "42""#);
    for changes in [
        json!({"structured_outputs": {"json": schema}}),
        json!({"structured_outputs": {"json": schema.to_string(), "regex": null}}),
        json!({"structured_outputs": {"regex": "42"}, "response_format": {"type": "text"}}),
        json!({"structured_outputs": {"grammar": grammar}}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}),
        json!({"guided_json": schema, "response_format": {"type": "json_object"}}),
        json!({"guided_regex": "42"}),
        json!({"guided_choice": ["42"]}),
        json!({"guided_grammar": grammar}),
    ] {
        assert_eq!(choice(&server, &with(&ramble(9), changes.clone()))["text"], "42", "{changes}");
    }
    for changes in
        [json!({"response_format": {"type": "json_object"}}), json!({"structured_outputs": {"json_object": true}})]
    {
        let body = with(&with(&ramble(9), json!({"logit_bias": {"125": 100}})), changes);
        assert_eq!(choice(&server, &body)["text"], "{}");
    }
}
