//! Sparse attention as its users meet it: flags, the request field, and the `sparse` commands.

use serde_json::{Value, json};

use crate::harness::*;

const ALL_LAYERS: &str = "--sparse-dense-layers none";

#[test]
fn a_request_overrides_the_servers_policy() {
    let scratch = Scratch::new();
    scratch.write("mine.rhai", scratch.run("sparse show centroid").out);
    let policies = "--sparse-policy quest --sparse-policy centroid --sparse-policy mine.rhai";
    let (_server, client) = scratch.serve(&format!("{policies} --sparse-top-k 2 {ALL_LAYERS}"));
    let prompt: Vec<u32> = (0..300).map(|index| index * index % 251).collect();
    let request = json!({"prompt": prompt, "seed": 1, "ignore_eos": true, "logprobs": 1});
    let answer = |sparse: Value| client.post("/v1/completions", &with(&request, json!({"sparse": sparse})));
    let logprobs = |sparse: Value| answer(sparse).json()["choices"][0]["logprobs"].take();

    let (usual, dense, centroid) =
        (logprobs(Value::Null), logprobs(json!(false)), logprobs(json!({"policy": "centroid"})));
    assert!(usual.is_object() && usual != dense && usual != centroid && centroid != dense);
    assert_eq!(logprobs(json!({"policy": "quest", "top_k": "2"})), usual);
    assert_eq!(logprobs(json!(true)), usual);
    assert_eq!(logprobs(json!({"policy": "mine"})), centroid);
    assert_eq!(logprobs(json!({"top_k": u64::MAX, "first": u64::MAX})), dense);
    assert_eq!(logprobs(json!({"ratio": 1})), dense);

    for (sparse, cause) in [
        (
            json!({"policy": "/etc/quest.rhai"}),
            r#"not loaded; the server's --sparse-policy flags gave it ["quest", "centroid", "mine"]"#,
        ),
        (json!({"topk": 3}), "unknown field `topk`"),
        (json!({"top_k": -1}), "top_k"),
        (json!({"last": 0}), "at least 1"),
        (json!({"ratio": 1.5}), "from 0 to 1"),
        (json!("quest"), "give false, or an object"),
    ] {
        let error = answer(sparse).json()["error"].take();
        assert!(error["code"] == 400 && error["message"].as_str().unwrap().contains(cause), "{error}");
    }
}

#[test]
fn a_server_without_policies_takes_only_dense_requests() {
    let scratch = Scratch::new();
    let (_server, client) = scratch.serve("");
    client.ok("/v1/completions", &json!({"prompt": "a", "sparse": false}));
    let refusal = client.post("/v1/completions", &json!({"prompt": "a", "sparse": {"top_k": 3}})).json();
    assert_eq!(refusal["error"]["param"], "sparse");
}

#[test]
fn bad_settings_stop_the_start_and_name_their_cause() {
    let scratch = Scratch::new();
    scratch.write("bad.rhai", "fn summarize(keys, values) {\n    #{ c: keys.mean(\"head\") }\n}");
    for (flags, cause) in [
        ("--policy bad.rhai --sparse-dense-layers none", "bad.rhai:2: [token 16, dim 64] has no head axis"),
        ("--policy quest --policy quest --sparse-dense-layers none", "two sparse policies are named"),
        ("--policy quest --sparse-first 0 --sparse-dense-layers none", "at least 1"),
        ("--policy quest --sparse-dense-layers 1", "the model's layers are 0 to 0"),
        ("--policy quest", "no layer would be sparse"),
        ("--sparse-top-k 3", "add --sparse-policy"),
    ] {
        let outcome = scratch.run(&format!("serve tiny --platform cpu --port 0 {flags}"));
        assert!(outcome.code == Some(1) && outcome.err.contains(cause), "{flags}: {}", outcome.err);
    }
}

#[test]
fn eval_finds_a_covering_budget_equal_to_dense_and_a_small_one_short_of_it() {
    let scratch = Scratch::new();
    scratch.write("text", "Some words. ");
    scratch.write("mine.rhai", scratch.run("sparse show quest").out + "fn budget(pages) { 4 }");
    let sizes = "--policy mine.rhai --budgets 99,4 --tokens 150 --trials 2 --text text";
    let outcome = scratch.run(&format!("sparse eval tiny --platform cpu --policy quest {sizes} {ALL_LAYERS}"));
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    let figures = |start: [&str; 2]| {
        let rows = outcome.out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.into_iter().find(|row| row.starts_with(&start)).unwrap();
        row[2..].iter().map(|figure| figure.parse().unwrap()).collect::<Vec<f64>>()
    };
    assert_eq!(figures(["dense", "all"])[..3], [0.0, 100.0, 100.0]);
    assert_eq!(figures(["quest", "99"])[..3], [0.0, 100.0, 100.0]);
    assert!((5.0..90.0).contains(&figures(["quest", "4"])[2]) && figures(["quest", "4"])[3] > 0.0);
    assert_eq!(figures(["mine", "own"])[..3], figures(["quest", "4"])[..3]);
    let cramped = scratch.run(&format!("sparse eval tiny --platform cpu {sizes} {ALL_LAYERS} --max-model-len 300"));
    assert!(cramped.err.contains("with a question and a reply it must fit in 300"), "{}", cramped.err);
    assert!(outcome.out.contains("newest pages") && scratch.read("sparse-eval.svg").contains(">quest<"));
}

#[test]
fn trace_reads_a_text_alike_however_it_was_saved() {
    let (scratch, text) = (Scratch::new(), "One line of a text.\n".repeat(8));
    let trace = |saved: &str| {
        scratch.write("text", saved);
        scratch
            .run(&format!("sparse trace tiny --platform cpu --policy quest --sparse-top-k 1 --text text {ALL_LAYERS}"))
            .out
    };
    let clean = trace(&text);
    let lines: Vec<Value> = clean.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((lines.len(), lines[2]["kept"][0]["pages"].as_array().unwrap().len()), (17, 4));
    assert_eq!(trace(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), clean);
}
