//! `serve --pipeline`, and what the commands do with a model that writes no text.

use std::fs;

use serde_json::json;

use crate::harness::*;

#[test]
fn a_file_saved_on_windows_in_another_folder_serves_its_model() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("conf")).unwrap();
    scratch.write("conf/a.toml", "\u{feff}[[stage]]\r\nmodel = '../tiny'\r\nmax-model-len = 100\r\n");
    let line = "serve --pipeline conf/a.toml --platform cpu --port 0 --max-model-len 50 --num-gpu-blocks-override 20";
    let (_process, client) = scratch.start(scratch.command(line));
    let card = &client.get("/v1/models").json()["data"][0];
    assert_eq!((&card["id"], &card["max_model_len"]), (&json!("../tiny"), &json!(100)));
    assert!(client.get("/metrics").text.contains(r#"num_gpu_blocks="20""#));
}

#[test]
fn what_does_not_go_together_is_refused_before_any_weights_are_read() {
    let scratch = Scratch::new();
    scratch.write("voice.onnx", "");
    scratch.write("one.toml", "[[stage]]\nmodel = 'tiny'");
    scratch.write("two.toml", "[[stage]]\nmodel = 'tiny'\n".repeat(2));
    scratch
        .write("same.toml", "[[stage]]\nmodel = 'tiny'\n[[stage]]\nmodel = 'voice.onnx'\nserved-model-name = 'tiny'");
    scratch.write("in.jsonl", r#"{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}"#);
    for (line, cause) in [
        ("serve", "<MODEL>"),
        ("serve tiny --pipeline one.toml", "cannot be used with"),
        ("serve --pipeline one.toml --revision main", "--revision cannot be used with --pipeline"),
        ("serve --pipeline none.toml", "none.toml"),
        ("serve --pipeline two.toml --port 0", "one of each kind"),
        ("serve --pipeline same.toml --port 0", r#"two models are named "tiny""#),
        ("serve tiny --allowed-media-domains https://a.test --port 0", "whole host names"),
        ("serve voice.onnx --enable-sleep-mode --port 0", "--enable-sleep-mode needs a text model"),
        ("chat voice.onnx", "voice.onnx is a voice"),
        ("run-batch -i in.jsonl -o out.jsonl --model voice.onnx", "voice.onnx is a voice"),
    ] {
        let Outcome { code, err, .. } = scratch.run(&format!("{line} --platform cpu"));
        assert!(code != Some(0) && err.contains(cause), "{line}: {err}");
    }
}
