//! The tiny text model, converted to an embedder and to a classifier. `tests/` has the other families.

use serde_json::{Value, json};
use tokmill::{Convert, ErrorKind, Options, PoolingModel, PoolingParams};

use crate::harness::Scratch;

const TEXTS: [&str; 3] = ["A cat sleeps.", "Prices rose.", "A cat slept."];

fn load(scratch: &Scratch, convert: Convert) -> PoolingModel {
    let mut options = Options::default();
    (options.platform, options.convert) = (Some("cpu".into()), Some(convert));
    PoolingModel::load(scratch.path("tiny").to_str().unwrap(), &options).unwrap()
}

fn floats(json: &Value) -> Vec<f32> {
    serde_json::from_value(json.clone()).unwrap()
}

#[test]
fn the_api_the_server_and_a_batch_give_the_same_vectors() {
    let scratch = Scratch::new();
    let vectors = load(&scratch, Convert::Embed).embed(&TEXTS, &PoolingParams::default()).unwrap();
    assert!(vectors[0] != vectors[1] && (vectors[0].iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-5);

    let line = |id, url, body| json!({"custom_id": id, "method": "POST", "url": url, "body": body}).to_string();
    let lines = [
        line("embed", "/v1/embeddings", json!({"input": TEXTS})),
        line("rerank", "/v2/rerank", json!({"query": TEXTS[1], "documents": TEXTS})),
        line("chat", "/v1/chat/completions", json!({"messages": []})),
        line("cohere", "/v2/embed", json!({"texts": TEXTS})),
    ];
    scratch.write("in", lines.join("\n"));
    let run = || -> Vec<Value> {
        assert_eq!(scratch.run("run-batch -i in -o out --model tiny --platform cpu --runner pooling").code, Some(1));
        scratch.read("out").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let (results, again) = (run(), run());
    assert!([0, 1, 3].iter().all(|&line| results[line] == again[line]), "an answer was not kept");
    assert_eq!(results[1]["response"]["body"]["results"][0]["index"], 1);
    assert!(results[2]["error"]["message"].as_str().unwrap().contains("/v1/embeddings"), "{}", results[2]);

    let (_process, server) = scratch.serve("--convert embed");
    for reply in [&results[0]["response"]["body"], &server.post("/v1/embeddings", &json!({"input": TEXTS})).json()] {
        assert_eq!([0, 1, 2].map(|index| floats(&reply["data"][index]["embedding"])), vectors[..]);
    }
}

#[test]
fn an_embedder_ranks_cuts_and_refuses() {
    let (model, mut params) = (load(&Scratch::new(), Convert::Embed), PoolingParams::default());
    let (best, score) = model.rerank(TEXTS[2], &TEXTS, &params).unwrap()[0];
    assert!(best == 2 && (score - 1.0).abs() < 1e-5);
    assert_eq!(model.classify(&TEXTS, &params).unwrap_err().kind(), ErrorKind::InvalidRequest);

    let long = ["x".repeat(model.max_tokens() + 1)];
    assert_eq!(model.embed(&long, &params).unwrap_err().kind(), ErrorKind::InvalidRequest);
    (params.truncate, params.dimensions) = (true, Some(8));
    assert_eq!(model.embed(&long, &params).unwrap()[0].len(), 8);
}

#[test]
fn a_classifier_gives_the_probabilities_of_its_labels() {
    let scratch = Scratch::new();
    let mut config: Value = serde_json::from_str(&scratch.read("tiny/config.json")).unwrap();
    config["classifier_from_token"] = json!(["a", "b", "c"]);
    config["method"] = json!("no_post_processing");
    config["id2label"] = json!({"0": "bad", "1": "fair", "2": "good"});
    scratch.write("tiny/config.json", config.to_string());
    let model = load(&scratch, Convert::Classify);
    assert_eq!(model.labels(), ["bad", "fair", "good"]);
    let classes = model.classify(&TEXTS, &PoolingParams::default()).unwrap();
    assert!(classes[0] != classes[1]);
    assert!(classes.iter().all(|own| own.len() == 3 && (own.iter().sum::<f32>() - 1.0).abs() < 1e-5));
}
