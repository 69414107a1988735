//! The web page's files, and `/info`. `tests/web` drives the page itself in a browser.

use serde_json::json;

use crate::harness::*;

#[test]
fn the_page_is_served_without_a_key_and_to_any_origin_under_its_policy() {
    let locked = serve_with(|settings| settings.server.api_keys = vec!["key".into()]);
    for server in [locked, serve()] {
        for (path, kind) in
            [("/", "text/html"), ("/web/main.js", "text/javascript"), ("/web/styles/base.css", "text/css")]
        {
            let answer = server.send("GET", path, &[("origin", "https://proxy.test")], &[]);
            let header = |name| answer.headers[name].to_str().unwrap();
            assert!(answer.status == 200 && header("content-type").starts_with(kind), "{path}");
            assert!(header("content-security-policy").starts_with("default-src 'none';"));
            assert!(!header("content-security-policy").contains("unsafe"));
        }
    }
}

#[test]
fn only_the_files_of_the_page_are_served() {
    let server = serve();
    for path in ["/web/none.js", "/web/chat", "/web/../package.json", "/web/%2e%2e/package.json"] {
        assert_eq!(server.get(path).status, 404, "{path}");
    }
}

#[test]
fn a_post_to_the_page_is_told_where_the_routes_are() {
    let answer = serve().post("/", &json!({}));
    assert!(answer.status == 405 && answer.text.contains("/openapi.json lists the routes"), "{}", answer.text);
}

#[test]
fn a_file_is_sent_again_only_if_the_browser_has_another() {
    let server = serve();
    let tag = server.get("/web/main.js").headers["etag"].to_str().unwrap().to_owned();
    let status = |path| server.send("GET", path, &[("if-none-match", &tag)], &[]).status;
    assert_eq!([status("/web/main.js"), status("/")], [304, 200]);
}

#[test]
fn info_has_the_models_the_limits_and_the_state() {
    let server = serve_with(|settings| {
        settings.model.names = vec!["first".into(), "second".into()];
        settings.engine.pages = Some(80);
        settings.engine.sleep_mode = true;
    });
    let info = server.get("/info").json();
    assert_eq!(info["models"], json!([{"names": ["first", "second"], "route": CHAT}]));
    let known = json!({"model": "tiny", "state": "running", "max_model_len": CONTEXT, "kv_tokens": 1280});
    assert_eq!(info["text"], with(&info["text"], known));
    assert_eq!(info["text"]["takes_pictures"], false);
    assert_eq!(server.post("/sleep", &json!({})).status, 200);
    assert_eq!(server.get("/info").json()["text"]["state"], "asleep");
}
