use serde_json::{Value, json};
use tokmill_models::testing::Tiny;

use crate::harness::*;

fn serve_trainer() -> Running {
    serve_with(|settings| settings.engine.sleep_mode = true)
}

#[test]
fn the_routes_exist_only_in_sleep_mode_and_behind_the_key() {
    let (open, plain) = (serve_trainer(), serve());
    let locked = serve_with(|it| (it.engine.sleep_mode, it.server.api_keys) = (true, vec!["secret".into()]));
    let [all, usual] = [&open, &plain].map(|server| server.get("/openapi.json").json()["paths"].take());
    let added: Vec<_> = all.as_object().unwrap().iter().filter(|(path, _)| usual.get(path).is_none()).collect();
    assert_eq!(added.len(), 9);
    for (path, item) in added {
        let method = if item.get("get").is_some() { "GET" } else { "POST" };
        let statuses = [&plain, &locked, &open].map(|server| server.send(method, path, &[], b"").status);
        assert_eq!(statuses, [404, 401, if path.starts_with("/update") { 400 } else { 200 }], "{path}");
    }
    assert_eq!(plain.ok("/v1/completions", &ramble(1))["choices"][0].get("weight_versions"), None);
}

#[test]
fn each_state_shows_in_the_routes_and_the_metrics() {
    let (server, none) = (serve_trainer(), Value::Null);
    for (route, state, depth) in [
        ("/pause?mode=keep&clear_cache=False", "paused", "awake"),
        ("/resume", "running", "awake"),
        ("/sleep", "asleep", "weights_offloaded"),
        ("/wake_up?tags=kv_cache", "asleep", "weights_offloaded"),
        ("/wake_up?tags=weights&tags=kv_cache", "running", "awake"),
        ("/sleep?level=2", "asleep", "discard_all"),
    ] {
        assert_eq!(server.ok(route, &none)["status"], state, "{route}");
        assert_eq!(server.get("/is_paused").json(), json!({"is_paused": state == "paused"}));
        assert_eq!(server.get("/is_sleeping").json(), json!({"is_sleeping": state == "asleep"}));
        let metrics = server.get("/metrics").text;
        let lines = [format!(r#",state="{state}"}} 1"#), format!(r#",sleep_state="{depth}"}} 1"#)];
        assert!(lines.iter().all(|line| metrics.contains(line)), "{route}: {metrics}");
    }
    let refused = server.post("/v1/chat/completions", &ramble(1));
    assert!(refused.status == 503 && refused.text.contains("asleep") && server.get("/health").status == 200);
    for (route, param) in [("/sleep?level=3", "level"), ("/pause?mode=halt", "mode"), ("/wake_up?tags=all", "tags")] {
        assert_eq!(server.post(route, &none).json()["error"]["param"], param);
    }
}

#[test]
fn an_abort_by_id_ends_that_request_alone_in_every_dialect() {
    let server = serve_trainer();
    for (path, id, pointer, reason) in [
        ("/v1/completions", "one", "/choices/0/finish_reason", "abort"),
        ("/v1/chat/completions", "chatcmpl-one", "/choices/0/finish_reason", "abort"),
        ("/v1/responses", "resp_one", "/status", "incomplete"),
        ("/v1/messages", "msg_one", "/stop_reason", "pause_turn"),
    ] {
        server.ok("/pause", &Value::Null);
        let ask = |id: &str| server.ok(path, &with(&ramble(3), json!({"request_id": id, "prompt_logprobs": 1})));
        std::thread::scope(|scope| {
            let (aborted, other) = (scope.spawn(|| ask("one")), scope.spawn(|| ask("other")));
            wait_until(|| server.metric("num_requests_waiting") == 2.0);
            assert_eq!(server.ok("/abort_requests", &json!({"request_ids": [id]})), json!({"aborted": 1}));
            assert_eq!(aborted.join().unwrap().pointer(pointer).unwrap(), reason);
            server.ok("/resume", &Value::Null);
            assert!(other.join().unwrap()["usage"].to_string().contains(":3"));
        });
    }
    server.wait_until_idle();
}

#[test]
fn replies_and_metrics_name_the_weights_and_a_reset_empties_the_cache() {
    let (server, folder) = (serve_trainer(), tempfile::tempdir().unwrap());
    Tiny { layers: 1, seed: 1, ..Tiny::default() }.write(folder.path()).unwrap();
    let body = with(&ramble(3), json!({"prompt": "x".repeat(40)}));
    let cached = || server.ok("/v1/completions", &body)["usage"]["prompt_tokens_details"]["cached_tokens"].take();
    assert_eq!([cached(), cached()], [0, 32]);
    server.ok("/reset_prefix_cache", &Value::Null);
    assert_eq!(cached(), 0);

    for (sent, version) in [(json!(null), "1"), (json!(70), "70"), (json!("a\"\n"), "a\"\n")] {
        let update = json!({"model_path": folder.path(), "weight_version": sent});
        assert_eq!(server.ok("/update_weights_from_disk", &update)["success"], true);
        assert_eq!(cached(), 0);
        let events = server.stream("/v1/chat/completions", &body);
        let versions = &events.last().unwrap()["choices"][0]["weight_versions"];
        assert_eq!(*versions, json!([{"version": version, "start": 0, "end": 3}]));
    }
    assert!(server.get("/metrics").text.contains(r#"version="a\"\n"} 1"#));
    let dense = server.post("/v1/completions", &with(&body, json!({"return_routed_experts": true})));
    assert_eq!(dense.json()["error"]["param"], "return_routed_experts");
}

#[test]
fn a_parameter_is_obeyed_in_the_query_or_the_body_and_a_misspelt_one_ends_no_request() {
    let (server, none) = (serve_trainer(), Value::Null);
    server.ok("/pause", &none);
    let _open = ["a", "b", "c"].map(|id| server.open(COMPLETIONS, &with(&ramble(3), json!({"request_id": id}))));
    wait_until(|| server.metric("num_requests_waiting") == 3.0);
    for (route, body, param) in [
        ("/abort_requests", json!({"request_id": "a"}), "request_id"),
        ("/abort_requests?rid=a", none.clone(), "rid"),
        ("/abort_requests", json!({"request_ids": []}), "request_ids"),
        ("/abort_requests", json!({"request_ids": null}), "request_ids"),
        ("/pause?mod=keep", none.clone(), "mod"),
        ("/pause?mode=abort&wait_for_inflight_requests=true", none.clone(), "mode"),
        ("/pause", json!({"mode": []}), "mode"),
        ("/update_weights_from_disk", json!({"model_path": "x", "load_format": "dummy"}), "load_format"),
        ("/sleep", json!({"levels": 2}), "levels"),
        ("/sleep?level=1", json!({"level": 2}), "level"),
        ("/wake_up?tag=weights", none.clone(), "tag"),
        ("/resume?mode=keep", none.clone(), "mode"),
        ("/reset_prefix_cache", json!({"cache_salt": "mine"}), "cache_salt"),
        ("/update_weights_from_disk", json!({"model_path": "x", "version": 3}), "version"),
        ("/start_profile", json!({"num_steps": 3}), "num_steps"),
    ] {
        let answer = server.post(route, &body);
        assert_eq!((answer.status, &answer.json()["error"]["param"]), (400, &json!(param)), "{route}");
    }
    assert_eq!(server.send("POST", "/abort_requests", &[], b"request_ids=a").status, 400);

    server.ok("/sleep", &json!({"level": 2, "mode": "keep", "model": "tiny"}));
    assert_eq!(server.post("/abort_requests", &json!({"model": "other"})).status, 404);
    assert!(server.get("/metrics").text.contains(r#"sleep_state="discard_all"} 1"#));
    assert_eq!(server.ok("/wake_up", &json!({"tags": ["weights"]}))["status"], "asleep");
    assert_eq!(server.ok("/abort_requests?request_ids=a", &none), json!({"aborted": 1}));
    wait_until(|| server.metric("num_requests_waiting") == 2.0);
    assert_eq!(server.ok("/abort_requests", &json!({})), json!({"aborted": 2}));
}
