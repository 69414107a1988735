//! Which web pages are served, and what the holders of API keys can learn of each other.

use serde_json::json;

use crate::harness::*;

/// The status of a request, which its preflight must have too, and whether the page may read the reply.
fn visit(server: &Client, origin: &str, host: &str) -> (u16, bool) {
    let headers = [("origin", origin), ("host", host), ("access-control-request-method", "POST")];
    let [preflight, answer] =
        ["OPTIONS", "POST"].map(|it| server.send(it, "/tokenize", &headers, br#"{"prompt": "x"}"#));
    assert_eq!(preflight.status, answer.status, "{origin}");
    (answer.status, answer.headers.contains_key("access-control-allow-origin"))
}

#[test]
fn without_a_key_local_pages_and_apps_are_served_and_foreign_pages_are_not() {
    let (server, machine) = (serve(), sysinfo::System::host_name().unwrap());
    let own = format!("{machine}:8000");
    for (origin, host) in [
        ("http://localhost:3000", "127.0.0.1:8000"),
        ("https://127.0.0.2", "127.0.0.1:8000"),
        ("http://[::1]:5173", "localhost:8000"),
        ("http://tauri.localhost", "localhost:8000"),
        ("vscode-webview://1a2b", "localhost:8000"),
        ("app://.", "localhost:8000"),
        ("file://", "localhost:8000"),
        ("http://192.0.2.7:8000", "192.0.2.7:8000"),
        ("http://[2001:db8::1]:8000", "[2001:db8::1]:8000"),
        (&format!("http://{own}"), &own),
    ] {
        assert_eq!(visit(&server, origin, host), (200, true), "{origin}");
    }
    let lookalike = format!("{machine}.evil.test:8000");
    for (origin, host) in [
        ("https://evil.test", "127.0.0.1:8000"),
        ("HTTPS://evil.test", "127.0.0.1:8000"),
        ("http://rebound.test:8000", "rebound.test:8000"),
        (&format!("http://{lookalike}"), &lookalike),
        ("http://localhost.evil.test", "localhost:8000"),
        ("http://127.0.0.1.evil.test", "localhost:8000"),
        ("http://192.0.2.8:8000", "192.0.2.7:8000"),
        ("http://192.0.2.7:9000", "192.0.2.7:8000"),
        ("null", "localhost:8000"),
    ] {
        assert_eq!(visit(&server, origin, host), (403, false), "{origin}");
    }
    assert_eq!(server.send("GET", "/version", &[("host", "behind-a-proxy.test")], &[]).status, 200);
}

#[test]
fn a_foreign_page_changes_nothing_and_is_told_what_would_allow_it() {
    let server = serve_with(|settings| settings.engine.sleep_mode = true);
    for (method, path) in [("POST", "/sleep"), ("POST", MESSAGES), ("GET", "/metrics")] {
        let answer = server.send(method, path, &[("origin", "https://app.test")], &[]);
        let message = answer.json()["error"]["message"].to_string();
        assert!(answer.status == 403 && message.contains(r#"--allowed-origins '[\"https://app.test\"]'"#), "{message}");
    }
    assert_eq!(server.get("/is_sleeping").json()["is_sleeping"], false);
}

#[test]
fn only_listed_pages_may_read_replies_once_there_is_a_list() {
    let listing = |origin: &str| serve_with(|settings| settings.server.allowed_origins = Some(vec![origin.into()]));
    let server = listing("https://App.test/");
    let seen = ["https://app.test", "https://other.test", "http://localhost"].map(|it| visit(&server, it, "localhost"));
    assert_eq!(seen, [(200, true), (403, false), (200, false)]);
    assert_eq!(visit(&listing("*"), "https://other.test", "localhost"), (200, true));
}

#[test]
fn a_page_from_any_origin_is_served_with_a_key() {
    let server = serve_with(|settings| settings.server.api_keys = vec!["key\n".into()]);
    let ask = |method, key| {
        let asked = [("access-control-request-method", "GET"), ("access-control-request-headers", "authorization")];
        server.send(method, "/version", &[("origin", "https://app.test"), ("x-api-key", key), asked[0], asked[1]], &[])
    };
    let answers = [ask("OPTIONS", ""), ask("GET", "wrong"), ask("GET", "key")];
    assert_eq!(answers.each_ref().map(|answer| answer.status), [200, 401, 200]);
    assert!(answers.iter().all(|answer| answer.headers["access-control-allow-origin"] == "*"));
    assert_eq!(answers[0].headers["access-control-allow-headers"], "authorization");
}

#[test]
fn each_key_has_a_prefix_cache_of_its_own() {
    let server = serve_with(|settings| settings.server.api_keys = vec!["one".into(), "two".into()]);
    for salt in [json!(null), json!("shared")] {
        let body = with(&ramble(1), json!({"prompt": "x".repeat(40), "cache_salt": salt})).to_string();
        let cached = |header| {
            let reply = server.send("POST", COMPLETIONS, &[header], body.as_bytes()).json();
            reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
        };
        let keys = [("x-api-key", "one"), ("x-api-key", "two"), ("authorization", "Bearer one"), ("x-api-key", "two")];
        assert_eq!(keys.map(cached), [0, 0, 32, 32]);
    }
}
