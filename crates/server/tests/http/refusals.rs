//! Bad requests: each gets a 4xx that names its cause.

use std::io::{Read, Write};

use serde_json::{Value, json};
use tokmill_text::testing::{TOOL_CALL_END, VOCAB_SIZE};

use crate::harness::*;

#[track_caller]
fn assert_refused(answer: Answer, status: u16, cause: &str) {
    assert_eq!(answer.status, status, "{cause}: {}", answer.text);
    let error = answer.json()["error"].take();
    assert_eq!((&error["code"], error["type"].is_string()), (&json!(status), true));
    assert!(error["message"].as_str().unwrap().contains(cause), "{cause}: {error}");
    assert!(answer.text.len() < 2000, "an error quotes little");
}

#[track_caller]
fn assert_all_refused(server: &Client, path: &str, cases: &[(Value, &str)]) {
    for (changes, cause) in cases {
        for stream in [false, true] {
            let body = with(&with(&ramble(4), json!({"stream": stream})), changes.clone());
            assert_refused(server.post(path, &body), 400, cause);
        }
    }
}

#[test]
fn a_bad_field_is_named_in_every_dialect_while_a_stream_beside_it_finishes() {
    let server = serve();
    server.rig.set(Mode::Hang);
    let mut beside = server.open(COMPLETIONS, &with(&ramble(8), json!({"stream": true})));
    let cases = [
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"temperature": "x".repeat(100_000)}), "temperature"),
        (json!({"temperature": 1e300}), "temperature"),
        (json!({"top_p": -0.5}), "top_p"),
        (json!({"top_k": -2}), "top_k"),
        (json!({"max_tokens": -1}), "max_tokens"),
        (json!({"max_tokens": 1.5}), "max_tokens"),
        (json!({"max_tokens": 1e30}), "max_tokens"),
        (json!({"ignore_eos": "maybe"}), "ignore_eos"),
        (json!({"min_tokens": 5}), "min_tokens"),
        (json!({"seed": 1.5}), "seed"),
        (json!({"n": 0}), "n "),
        (json!({"n": u64::MAX}), "n "),
        (json!({"stop": [1]}), "stop[0]"),
        (json!({"stop": vec!["x"; 257]}), "the limit is 256"),
        (json!({"stop_token_ids": [VOCAB_SIZE]}), "stop_token_ids"),
        (json!({"allowed_token_ids": [VOCAB_SIZE]}), "allowed_token_ids"),
        (json!({"allowed_token_ids": [-1]}), "allowed_token_ids"),
        (json!({"logit_bias": {VOCAB_SIZE.to_string(): 1}}), "logit_bias"),
        (json!({"logit_bias": {"a": 1}}), "logit_bias"),
        (json!({"prompt_logprobs": 21}), "prompt_logprobs"),
        (json!({"truncate_prompt_tokens": 0}), "truncate_prompt_tokens"),
        (json!({"request_id": "x".repeat(257)}), "the limit is 256"),
        (json!({"chat_template": "{{ 1 }}"}), "chat_template"),
        (json!({"use_beam_search": true}), "use_beam_search"),
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"structured_outputs": {}}), "structured_outputs"),
        (json!({"structured_outputs": {"structural_tag": "{}"}}), "structural"),
        (json!({"structured_outputs": {"regex": "("}}), "regex"),
        (json!({"structured_outputs": {"json": {}}}), "schema"),
        (json!({"structured_outputs": {"regex": "a"}, "guided_choice": ["a"]}), "2 constraints"),
        (json!({"response_format": {"type": "json_schema"}}), "json_schema"),
        (json!({"response_format": {"type": "yaml"}}), "yaml"),
    ];
    for path in [COMPLETIONS, CHAT, RESPONSES] {
        assert_all_refused(&server, path, &cases);
    }
    server.rig.set(Mode::Work);
    let mut stream = String::new();
    beside.read_to_string(&mut stream).unwrap();
    assert!(stream.contains(r#""finish_reason":"length""#), "{stream}");
}

#[test]
fn bad_prompts_are_refused() {
    let too_long = format!("This model's maximum context length is {CONTEXT} tokens");
    let server = serve();
    let cases = [
        (json!({"prompt": null}), "prompt"),
        (json!({"prompt": []}), "empty"),
        (json!({"prompt": [[1], []]}), "empty"),
        (json!({"prompt": [1, "a"]}), "mixes"),
        (json!({"prompt": [1, -1]}), "prompt[1]"),
        (json!({"prompt": [[1], [VOCAB_SIZE]]}), "vocabulary"),
        (json!({"prompt": [1_u64 << 32]}), "vocabulary"),
        (json!({"prompt": vec![1; CONTEXT]}), &too_long),
        (json!({"prompt": "x".repeat(2 << 20)}), &too_long),
        (json!({"prompt": vec!["x"; 1025]}), "the limit is 1024"),
        (json!({"prompt": vec!["x"; 33], "n": 128}), "the limit is 4096"),
        (json!({"prompt": vec![vec![1; 1000]; 4], "n": 128, "echo": true, "logprobs": 20}), "the limit is 8388608"),
        (json!({"prompt": vec![1; 1000], "n": 128, "prompt_logprobs": 20}), "the limit is 1048576"),
        (json!({"logprobs": 21}), "logprobs"),
        (json!({"best_of": 2}), "best_of"),
        (json!({"suffix": "end"}), "suffix"),
    ];
    assert_all_refused(&server, COMPLETIONS, &cases);
    assert_refused(server.post("/detokenize", &json!({"tokens": [VOCAB_SIZE]})), 400, "vocabulary");
    assert_refused(server.post("/detokenize", &json!({"tokens": vec![TOOL_CALL_END; 1_400_000]})), 400, "send fewer");
    assert_refused(server.post("/tokenize", &json!({})), 400, "prompt or messages");
    server.wait_until_idle();
}

#[test]
fn many_prompts_whose_logprobs_would_fill_a_whole_reply_are_refused() {
    let (server, prompts) = (serve(), json!({"prompt": vec![vec![1; 380]; 1024]}));
    for scores in [json!({"prompt_logprobs": 20}), json!({"echo": true, "logprobs": 20})] {
        assert_refused(server.post(COMPLETIONS, &with(&prompts, scores)), 400, "Send fewer prompts");
    }
}

#[test]
fn bad_conversations_are_refused() {
    let (server, tools) = (serve(), tool_history()["tools"].take());
    let chats = [
        (json!({"messages": []}), "messages"),
        (json!({"messages": ["Hi"]}), "messages[0]"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "image_url"),
        (json!({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}), "needs a Whisper model"),
        (json!({"modalities": ["text", "audio"]}), "needs a voice"),
        (json!({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}), "chat_template"),
        (json!({"top_logprobs": 2}), "top_logprobs"),
        (json!({"tools": [1]}), "tools[0]"),
        (json!({"tool_choice": "required"}), "tools"),
        (json!({"tools": tools, "tool_choice": "any"}), "tool_choice"),
        (json!({"tools": tools, "tool_choice": {"function": {"name": "other"}}}), "other"),
        (json!({"functions": [{"name": "f"}]}), "functions"),
    ];
    assert_all_refused(&server, CHAT, &chats);
    let responses = [
        (json!({"input": [{"type": "item_reference", "id": "x"}]}), "expired"),
        (json!({"input": [{"type": "made_up"}]}), "input[0]"),
        (json!({"tools": [{"type": "computer"}]}), "computer"),
        (json!({"top_logprobs": 21}), "logprobs"),
        (json!({"top_logprobs": 20, "max_output_tokens": 4000}), "at most 3120"),
    ];
    assert_all_refused(&server, RESPONSES, &responses);
}

#[test]
fn a_model_without_a_template_refuses_chat_and_still_completes() {
    for (file, contents) in [("tokenizer_config.json", "{}"), ("chat_template.jinja", "\n")] {
        let server = serve_with(|settings| std::fs::write(settings.folder.path().join(file), contents).unwrap());
        assert_refused(server.post(CHAT, &ramble(1)), 400, "--chat-template");
        server.ok(COMPLETIONS, &ramble(1));
    }
}

#[test]
fn a_body_that_is_not_one_json_object_is_refused() {
    let server = serve();
    let nested = format!("{}{{}}{}", r#"{"items":"#.repeat(10_000), "}".repeat(10_000));
    let deep = format!(r#"{{"prompt": "x", "structured_outputs": {{"json": {nested}}}}}"#);
    for (body, cause) in [
        (&b""[..], "JSON object"),
        (b"[\"x\"]", "JSON object"),
        (b"{\"prompt\": ", "not valid JSON"),
        (b"{\"prompt\": \"x\"} {}", "not valid JSON"),
        (b"{\"prompt\": \"\xff\"}", "not valid JSON"),
        (b"{}", "prompt"),
        (deep.as_bytes(), "nested too deeply"),
    ] {
        assert_refused(server.send("POST", COMPLETIONS, &[], body), 400, cause);
    }
}

#[test]
fn a_body_past_the_limit_is_refused_with_or_without_a_length() {
    let server = serve();
    let padded = |bytes: usize| format!(r#"{{"prompt": "x"{}}}"#, " ".repeat(bytes - 15)).into_bytes();
    for headers in [&[][..], &[("transfer-encoding", "chunked")]] {
        assert_refused(server.send("POST", COMPLETIONS, headers, &padded((16 << 20) + 1)), 413, "16777216 bytes");
    }
}

#[test]
fn what_would_take_far_more_memory_than_its_size_is_refused_before_it_is_built() {
    let server = serve();
    let ask = |changes| server.post(COMPLETIONS, &with(&ramble(1), changes));
    assert_refused(ask(json!({"documents": vec![0; 1 << 18]})), 400, "with documents, the body has");
    let hidden = format!(r#"{{"guided_json": {}, "guided_json": null}}"#, json!(vec![0; 1 << 18]));
    assert_refused(server.send("POST", COMPLETIONS, &[], hidden.as_bytes()), 400, "JSON values");
    assert_eq!(ask(json!({"user": ",[{\"\\".repeat(1 << 17), "allowed_token_ids": vec![1; 1 << 18]})).status, 200);
    // The count stops after the first piece.
    assert_refused(ask(json!({"prompt": "x".repeat(900_000)})), 400, "at least 16320 tokens");
    assert_eq!(ask(json!({"prompt": "x ".repeat(20_000), "truncate_prompt_tokens": 5})).status, 200);
}

#[test]
fn headers_past_the_limit_are_refused() {
    let server = serve();
    assert_eq!(server.send("GET", "/health", &[("cookie", &"x".repeat(60 << 10))], &[]).status, 200);
    let mut socket = std::net::TcpStream::connect(server.0).unwrap();
    write!(socket, "GET /health HTTP/1.1\r\ncookie: {}", "x".repeat(64 << 10)).unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 431");
}

#[test]
fn an_unknown_model_route_or_method_is_named() {
    let server = serve();
    assert_refused(server.post(CHAT, &with(&ramble(1), json!({"model": "other"}))), 404, "`other` does not exist");
    assert_refused(server.get("/v1/models/other"), 404, "`other` does not exist");
    assert_refused(server.post("/v1/moderations", &json!({})), 404, "POST /v1/moderations");
    assert_refused(server.post("/v1/embeddings", &json!({})), 404, "No model here makes embeddings");
    assert_refused(server.get(CHAT), 405, "GET /v1/chat/completions");
    assert_refused(server.post("/start_profile", &json!({})), 404, "--profile-dir");
}
