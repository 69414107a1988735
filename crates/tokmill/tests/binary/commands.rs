//! `serve`, `chat` and `doctor`.

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn sigterm_lets_an_open_stream_finish_and_exits_zero() {
    let scratch = Scratch::new();
    let (mut process, client) = scratch.serve("--max-num-seqs 1");
    let body = json!({"prompt": "Hi", "max_tokens": 500, "n": 8, "ignore_eos": true, "stream": true});
    let mut socket = client.open(COMPLETIONS, &body);
    socket.read_exact(&mut [0]).unwrap();
    process.terminate();
    let mut stream = String::new();
    socket.read_to_string(&mut stream).unwrap();
    assert_eq!(stream.matches(r#""finish_reason":"length""#).count(), 8);
    assert_eq!(process.exit_code(), Some(0));
}

#[test]
fn json_logs_have_a_line_for_each_request_and_none_of_its_text() {
    let scratch = Scratch::new();
    let (mut process, client) = scratch.serve("--log-format json --log-level debug --enforce-eager");
    let body =
        json!({"messages": [{"role": "user", "content": "SECRET"}], "guided_choice": ["SECRET"], "request_id": "a\nb"});
    client.ok(CHAT, &body);
    for bad in [json!({"temperature": "SECRET"}), json!({"guided_choice": null, "guided_regex": "(SECRET"})] {
        assert_eq!(client.post(CHAT, &with(&body, bad)).status, 400);
    }
    process.terminate();
    process.exit_code();
    let log = scratch.read("stderr");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(lines.iter().any(|line| line["id"] == "a\nb" && line["completion_tokens"] == 7), "{log}");
    assert_eq!(lines.iter().filter(|line| line["status"] == 400).count(), 2);
    assert!(!log.contains("SECRET"), "{log}");
}

#[test]
fn a_vllm_command_line_serves_with_notices() {
    let scratch = Scratch::new();
    let flags = "--served_model_name a b --max_model_len=0.25k -tp 1 --dtype bfloat16 --trust-remote-code \
                 --no-enable-chunked-prefill --enable-auto-tool-choice --tool-call-parser hermes --block-size 32 \
                 --num-gpu-blocks-override 20 --async-scheduling --speculative-config {\"enforce_eager\":true} --seed 1 --seed 2";
    let (_process, client) = scratch.serve(flags);
    let models = client.get("/v1/models").json();
    assert_eq!((&models["data"][1]["id"], &models["data"][1]["max_model_len"]), (&json!("b"), &json!(250)));
    assert!(client.get("/metrics").text.contains(r#"block_size="16",num_gpu_blocks="20""#));
    assert_eq!(scratch.read("stderr").matches("has no effect").count(), 7);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let (scratch, taken) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = format!("--port {}", taken.local_addr().unwrap().port());
    for (flags, cause) in [
        ("--tensor-parallel-size 3", "2 attention heads and 1 KV heads; the sizes that do are 1, 2"),
        ("--tensor-parallel-size 0", "--tensor-parallel-size is 0"),
        ("--pipeline-parallel-size 2", "--pipeline-parallel-size 2"),
        ("-tp 2 --nnodes 3", "--nnodes is 3, which does not divide the 2 ranks"),
        ("-tp 2 --nnodes 2", "TOKMILL_NODE_SECRET"),
        ("-tp 2 --node-rank 1", "--node-rank is 1"),
        ("--headless", "--headless needs"),
        (
            r#"-dp 2 --kv-events-config {"enable_kv_cache_events":true,"endpoint":"tcp://127.0.0.1:0"}"#,
            "--data-parallel-size makes several",
        ),
        ("--dtype float32", "--dtype float32"),
        ("--default-mm-loras {}", "--default-mm-loras"),
        ("--enable-lora --max-loras 0", "--max-loras is 0"),
        ("--lora-modules tiny", "NAME=PATH"),
        ("--lora-modules own=tiny", "no adapter_config.json"),
        ("--lora-modules tiny=tiny", "both the model and an adapter"),
        ("--allow-runtime-lora-updating", "needs --enable-lora"),
        ("--quantization bitsandbytes", "--quantization"),
        ("--no-such-flag", "--no-such-flag"),
        ("--api-key=", "--api-key"),
        ("--allowed-origins https://app.test", "--allowed-origins"),
        (r#"--allowed-origins ["app.test"]"#, "--allowed-origins"),
        ("--chat-template-content-format string", "--chat-template-content-format"),
        ("--guided-decoding-backend xgrammar:disable-any-whitespace", "--guided-decoding-backend"),
        ("--tool-call-parser unknown", "--tool-call-parser"),
        ("--platform tpu", "cuda, wgpu, cpu"),
        ("--max-model-len 512 --num-gpu-blocks-override 4", "--num-gpu-blocks-override"),
        (&port, "--port"),
    ] {
        let Outcome { code, err, .. } = scratch.run(&format!("serve tiny --platform cpu --port 0 {flags}"));
        assert!(matches!(code, Some(1 | 2)) && err.contains(cause), "{flags}: {err}");
    }
}

#[test]
fn vllms_key_variable_still_locks_the_server() {
    let scratch = Scratch::new();
    let mut command = scratch.command("serve --model tiny --platform cpu --port 0");
    command.env("VLLM_API_KEY", "key");
    let (_process, client) = scratch.start(command);
    let with_key = client.send("GET", "/v1/models", &[("authorization", "Bearer key")], &[]);
    assert_eq!([client.get("/v1/models").status, with_key.status], [401, 200]);
}

#[test]
fn an_empty_key_variable_is_an_error_at_the_start() {
    let scratch = Scratch::new();
    for (name, key) in [("TOKMILL_API_KEY", ""), ("TOKMILL_API_KEY", " \n"), ("VLLM_API_KEY", "")] {
        let mut command = scratch.command("serve tiny --platform cpu --port 0");
        assert_eq!(Process(command.env(name, key).spawn().unwrap()).exit_code(), Some(1));
        assert!(scratch.read("stderr").contains(&format!("{name} is empty")));
    }
}

#[test]
fn a_list_flag_that_is_given_again_is_replaced() {
    let scratch = Scratch::new();
    let (_process, client) = scratch.serve("--api-key old --api-key new --served-model-name a --served-model-name b");
    let models = |key| client.send("GET", "/v1/models", &[("x-api-key", key)], &[]);
    assert_eq!(models("old").status, 401);
    assert_eq!(joined(models("new").json()["data"].as_array().unwrap(), "/id"), "b");
}

#[test]
fn a_burst_of_connections_is_served() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let scratch = Scratch::new();
    let (_process, client) = scratch.serve("");
    let sockets: Vec<TcpStream> =
        (0..1000).map(|_| client.open(COMPLETIONS, &json!({"prompt": [1], "max_tokens": 1}))).collect();
    for mut socket in sockets {
        let mut status = [0; 12];
        socket.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
}

#[test]
fn chat_keeps_the_conversation_until_it_is_reset() {
    let scratch = Scratch::new();
    let say = |input| {
        scratch.write("stdin", input);
        let Outcome { code, out, err } = scratch.run("chat tiny --platform cpu --temperature 0 --max-tokens 20");
        assert_eq!(code, Some(0), "{err}");
        out
    };
    let first = say("Hi\n");
    assert!(first.len() > 1 && !first.contains('\u{1b}'));
    assert_eq!(say("Hi\r\n\n/reset\nHi"), first.repeat(2));
    let continued = say("Hi\nHi\n");
    assert!(continued.starts_with(&first) && continued != first.repeat(2));
}

#[test]
fn doctor_reports_every_platform() {
    let Outcome { code, out, .. } = Scratch::new().run("doctor");
    assert_eq!(code, Some(0));
    assert!(out.contains("cpu: available") && out.contains("memory:"), "{out}");
    for gpu in ["cuda", "wgpu"] {
        let is_explained = out.contains(&format!("{gpu}: unavailable")) && out.contains("to fix:");
        assert!(out.contains(&format!("{gpu}: available")) || is_explained, "{out}");
    }
}

#[test]
fn the_cli_page_names_every_flag() {
    let (scratch, page) = (Scratch::new(), include_str!("../../../../docs/cli.md"));
    for command in ["serve", "chat", "run-batch"] {
        let help = scratch.run(&format!("{command} --help")).out;
        for flag in help.split_whitespace().filter(|word| word.starts_with("--")) {
            assert!(page.contains(&format!("`{flag}")), "{flag}");
        }
    }
}
