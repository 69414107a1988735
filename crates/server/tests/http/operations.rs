//! Keys, metrics, profiles, and the routes that describe the server.

use serde_json::{Value, json};

use crate::harness::*;

/// The method and path of each route in the OpenAPI document.
fn routes(document: &Value) -> Vec<(&'static str, String)> {
    let method = |item: &Value| if item.get("get").is_some() { "GET" } else { "POST" };
    document["paths"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(path, item)| (method(item), path.replace("{name}", "tiny")))
        .collect()
}

#[test]
fn a_route_whose_model_is_absent_says_what_is_served() {
    let server = serve();
    let document = server.get("/openapi.json").json();
    for path in ["/v1/audio/transcriptions", "/v1/audio/translations", "/v1/audio/speech", "/v1/images/generations"] {
        let answer = server.send("POST", path, &[], &vec![b' '; 2 << 20]);
        assert!(answer.status == 404 && answer.text.contains("`tiny` at /v1/chat/completions"), "{}", answer.text);
        assert!(document["paths"].get(path).is_none());
    }
}

#[test]
fn with_a_key_set_only_probes_and_metrics_are_open() {
    let server = serve_with(|settings| settings.server.api_keys = vec!["one".into(), "two".into()]);
    let document = server.send("GET", "/openapi.json", &[("authorization", "Bearer one")], &[]).json();
    let strays = ["/nowhere", "/health/", "//v1/models", "/metrics/../v1/models"].map(|path| ("GET", path.into()));
    for (method, path) in routes(&document).into_iter().chain(strays) {
        let status = |headers: &[_]| server.send(method, &path, headers, b"{}").status;
        let expected = if ["/health", "/ping", "/load", "/metrics"].contains(&path.as_str()) { 200 } else { 401 };
        let wrong = [status(&[]), status(&[("authorization", "Bearer on")]), status(&[("x-api-key", "")])];
        assert_eq!(wrong, [expected; 3], "{path}");
        assert!(
            ![status(&[("authorization", "bearer two")]), status(&[("x-api-key", "one")])].contains(&401),
            "{path}"
        );
    }
}

#[test]
fn the_openapi_document_has_real_routes_and_no_dangling_reference() {
    let server = serve();
    let answer = server.get("/openapi.json");
    let document = answer.json();
    for (method, path) in routes(&document) {
        assert!(!server.send(method, &path, &[], b"{}").text.contains("there is no route"), "{path}");
    }
    for reference in answer.text.split(r##""$ref":"#"##).skip(1) {
        assert!(document.pointer(reference.split('"').next().unwrap()).is_some(), "{reference:.60}");
    }
}

#[test]
fn the_api_pages_name_every_route_and_field() {
    let page = [include_str!("../../../../docs/api.md"), include_str!("../../../../docs/retrieval.md")].concat();
    let document = serve().get("/openapi.json").json();
    let schemas = document["components"]["schemas"].as_object().unwrap().values();
    let fields = schemas.filter_map(|schema| schema["properties"].as_object()).flat_map(|fields| fields.keys());
    let names = document["paths"].as_object().unwrap().keys().chain(fields);
    assert_eq!(names.filter(|name| !page.contains(&format!("{name}`"))).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_served_name_is_listed_and_answers_as_the_first() {
    let server = serve_with(|settings| settings.model.names = vec!["org/first".into(), "second".into()]);
    let models = server.get("/v1/models").json()["data"].take();
    assert_eq!([&models[0]["id"], &models[1]["id"], &models[0]["root"]], ["org/first", "second", "tiny"]);
    assert_eq!(
        (&models[0]["max_model_len"], &server.get("/v1/models/org/first").json()),
        (&json!(CONTEXT), &models[0])
    );
    assert_eq!(server.ok(CHAT, &with(&ramble(1), json!({"model": "second"})))["model"], "org/first");
    assert_eq!(server.get("/version").json()["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn metrics_count_what_was_served_under_an_escaped_model_name() {
    let server =
        serve_with(|settings| (settings.model.names, settings.engine.pages) = (vec!["a\"b\\\n".into()], Some(80)));
    for _ in 0..2 {
        server.ok(COMPLETIONS, &json!({"prompt": vec![1; 20], "max_tokens": 3, "ignore_eos": true}));
    }
    server.wait_until_idle();
    for (name, value) in [
        ("prompt_tokens_total", 40),
        ("generation_tokens_total", 6),
        ("request_success_total", 2),
        ("prefix_cache_queries_total", 40),
        ("prefix_cache_hits_total", 16),
        ("time_to_first_token_seconds_count", 2),
        ("inter_token_latency_seconds_count", 4),
        ("request_prompt_tokens_sum", 40),
    ] {
        assert_eq!(server.metric(name), f64::from(value), "{name}");
    }
    let page = server.get("/metrics").text;
    assert!(page.lines().all(|line| line.starts_with('#') || line.contains(r#"{model_name="a\"b\\\n""#)));
    assert!(page.contains(r#",block_size="16",num_gpu_blocks="80"} 1"#));
    assert!(page.contains(r#"vllm:e2e_request_latency_seconds_bucket{model_name="a\"b\\\n",le="+Inf"} 2"#));
}

#[test]
fn the_dashboard_reads_only_metrics_that_exist() {
    let (server, dashboard) = (serve(), include_str!("../../../../docs/grafana-dashboard.json"));
    assert!(!list(&serde_json::from_str::<Value>(dashboard).unwrap()["panels"]).is_empty());
    for query in dashboard.split("vllm:").skip(1) {
        assert!(server.metric(query.split(['{', ',']).next().unwrap()) >= 0.0);
    }
}

#[test]
fn a_profile_is_written_to_the_named_folder() {
    let folder = tempfile::tempdir().unwrap();
    let server = serve_with(|settings| settings.server.profile_dir = Some(folder.path().join("traces")));
    assert_eq!(server.post("/stop_profile", &json!({})).status, 400);
    assert_eq!(server.post("/start_profile", &json!({})).status, 200);
    server.ok(COMPLETIONS, &ramble(3));
    let path = std::path::PathBuf::from(server.ok("/stop_profile", &json!({}))["trace"].as_str().unwrap());
    assert_eq!(path.parent().unwrap(), folder.path().join("traces"));
    assert!(std::fs::read_to_string(path).unwrap().contains("traceEvents"));
}

#[test]
fn sagemakers_routes_answer_and_load_counts_open_requests() {
    let server = serve();
    assert_eq!([server.get("/ping").status, server.post("/ping", &json!({})).status], [200; 2]);
    assert_eq!(server.ok("/invocations", &ramble(3))["choices"], server.ok(CHAT, &ramble(3))["choices"]);
    assert_eq!(server.ok("/invocations", &json!({"prompt": "Hi", "max_tokens": 1}))["object"], "text_completion");
    server.wait_until_idle();
    assert_eq!(server.get("/load").json(), json!({"server_load": 0}));
    server.rig.set(Mode::Hang);
    let _open = [(); 2].map(|()| server.open(COMPLETIONS, &ramble(2)));
    wait_until(|| server.get("/load").json()["server_load"] == 2);
    server.rig.set(Mode::Work);
}
