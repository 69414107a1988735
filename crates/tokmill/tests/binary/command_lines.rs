//! vLLM's ways to write a command line, and its flags that change a model.

use serde_json::{Value, json};
use tokmill_models::testing::Tiny;

use crate::harness::*;

const YARN: &str = r#"{"rope_type":"yarn","factor":4,"original_max_position_embeddings":512}"#;

fn scores(client: &Client) -> Value {
    let body = json!({"prompt": "Hello there", "max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": true});
    client.ok(COMPLETIONS, &body)["choices"][0]["logprobs"].take()
}

fn card(client: &Client) -> Value {
    client.get("/v1/models").json()["data"][0].take()
}

#[test]
fn a_config_file_gives_flags_and_the_command_line_comes_before_it() {
    let scratch = Scratch::new();
    let yaml = "# Saved on Windows\nmodel: missing\nmax_model_len: 100\nmax-num-seqs: 1\ntrust-remote-code: true\n\
                enable-sleep-mode: false\nenable-lora: false\nlog-level: INFO\nseed:\nallowed-origins: ['https://a.test']\n\
                override-generation-config:\n  max_new_tokens: 3\nserved-model-name:\n  - a\n  - b\n";
    scratch.write("c.yaml", format!("\u{feff}{yaml}").replace('\n', "\r\n"));
    let (_process, client) = scratch.serve("--max-model-len 200 --config c.yaml");
    let card = card(&client);
    assert_eq!((&card["id"], &card["max_model_len"]), (&json!("a"), &json!(200)));
    let reply = client.ok(COMPLETIONS, &json!({"model": "b", "prompt": "Hi", "ignore_eos": true}));
    assert_eq!(reply["usage"]["completion_tokens"], 3);

    scratch.write("c.yaml", "model: tiny\nplatform: cpu\nport: 0");
    scratch.start(scratch.command("serve --config=c.yaml"));
    for (yaml, cause) in
        [("prot: 1", r#"no flag "prot""#), ("port:1", "a space after"), ("enforce-eager: 3", "true or")]
    {
        scratch.write("c.yaml", yaml);
        let Outcome { code, err, .. } = scratch.run("serve tiny --config c.yaml");
        assert!(code == Some(2) && err.contains("c.yaml") && err.contains(cause), "{err}");
    }
}

#[test]
fn hf_overrides_give_what_an_edited_config_gives_also_after_new_weights() {
    let scratch = Scratch::new();
    let plain = scores(&scratch.serve("").1);
    let (_process, client) = scratch.serve(&format!("--hf-overrides.rope_parameters {YARN} --enable-sleep-mode"));
    let overridden = scores(&client);
    assert_eq!(card(&client)["max_model_len"], 2048);
    client.ok("/update_weights_from_disk", &json!({"model_path": "tiny"}));
    assert_eq!(scores(&client), overridden);

    scratch.write(
        "tiny/config.json",
        scratch.read("tiny/config.json").replacen('{', &format!(r#"{{"rope_scaling":{YARN},"#), 1),
    );
    assert!(scores(&scratch.serve("").1) == overridden && overridden != plain);
}

#[test]
fn generation_overrides_are_defaults_but_for_the_limit_on_tokens() {
    let scratch = Scratch::new();
    scratch.write("tiny/generation_config.json", r#"{"temperature": 2}"#);
    let (_process, client) = scratch.serve(r#"--override-generation-config {"temperature":0,"max_new_tokens":20}"#);
    let reply = |changes| {
        let body = json!({"prompt": "Hi", "max_tokens": 99, "ignore_eos": true, "return_token_ids": true, "seed": 1});
        client.ok(COMPLETIONS, &with(&body, changes))["choices"][0]["token_ids"].take()
    };
    assert_eq!(reply(json!({})), reply(json!({"temperature": 0})));
    assert_ne!(reply(json!({})), reply(json!({"temperature": 2})));
    assert_eq!(reply(json!({})).as_array().unwrap().len(), 20);
    assert!(scratch.run("serve tiny --override-generation-config.top_p 2").err.contains("top_p is 2"));
}

#[test]
fn another_tokenizer_brings_its_template_and_a_batch_follows_it_and_the_overrides() {
    let scratch = Scratch::new();
    Tiny { layers: 1, ..Tiny::default() }.write(&scratch.path("other")).unwrap();
    std::fs::remove_file(scratch.path("other/model.safetensors")).unwrap();
    std::fs::remove_file(scratch.path("tiny/tokenizer.json")).unwrap();
    let body = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1});
    scratch.write("in", json!({"custom_id": "a", "url": CHAT, "body": body}).to_string());
    let prompt_tokens = |flags: &str, summary| {
        let Outcome { err, .. } =
            scratch.run(&format!("run-batch -i in -o out tiny --platform cpu --tokenizer other {flags}"));
        assert!(err.contains(summary), "{flags}: {err}");
        serde_json::from_str::<Value>(&scratch.read("out")).unwrap()["response"]["body"]["usage"]["prompt_tokens"]
            .take()
    };
    scratch.write("other/chat_template.jinja", "{{ messages[0].content }}");
    assert_eq!(prompt_tokens("", "1 answered"), 2);
    scratch.write("other/chat_template.jinja", "{{ messages[0].content }}!");
    assert_eq!(prompt_tokens("", "1 answered"), 3);
    scratch.write("c.yaml", "block-size: 32");
    prompt_tokens("--config c.yaml --port 1", "1 kept");
    scratch.write("c.yaml", "rope-theta: 500");
    prompt_tokens("--config c.yaml", "1 answered");
    prompt_tokens("--override-generation-config.top_k 1", "1 answered");
}

#[test]
fn a_flag_may_be_cut_short_and_may_ask_for_mistrals_copy_of_the_files() {
    let scratch = Scratch::new();
    scratch.write("c.yaml", "kv-cache-memory: 1000\nserved-model: short");
    let flags = "--config c.yaml --max-model 99 --tensor-parallel 1 --trust_remote --speculative.method ngram \
                 --tokenizer_mode mistral --config_format mistral --load_format mistral";
    let card = card(&scratch.serve(flags).1);
    assert_eq!((&card["id"], &card["max_model_len"]), (&json!("short"), &json!(99)));
    assert!(scratch.run("serve tiny --max-num 1").err.contains("'--max-num'"));
}

#[test]
fn flags_that_tune_vllm_get_one_notice_each_and_those_that_matter_are_refused() {
    let scratch = Scratch::new();
    let flags = "-O3 -cc.cudagraph_mode=FULL -cc.pass_config.fuse true -ep --cudagraph-capture-sizes 1 2 --no-enable-lora \
                 --structured-outputs-config.backend xgrammar --no-async-scheduling --no-enable-sleep-mode --spec-tokens 0";
    let _server = scratch.serve(flags);
    assert_eq!(scratch.read("stderr").matches("has no effect").count(), 6);
    for (flags, cause) in [
        ("--runner draft", "--runner"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--middleware auth.Check", "--middleware"),
        ("--ssl-cert-reqs 2", "--ssl-ca-certs"),
        ("--ssl-keyfile key", "--ssl-certfile"),
        ("--ssl-certfile tiny/config.json", "no certificate in PEM format"),
    ] {
        let Outcome { code, err, .. } = scratch.run(&format!("serve tiny --platform cpu --port 0 {flags}"));
        assert!(matches!(code, Some(1 | 2)) && err.contains(cause), "{flags}: {err}");
    }
}
