//! A blocking client for a server on loopback. The binary's tests use it too.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::{HeaderMap, Request};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Client {
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.0));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let sent = if method == "POST" {
            agent.run(request.body(body).unwrap())
        } else {
            agent.run(request.body(()).unwrap())
        };
        let (head, mut body) = sent.unwrap().into_parts();
        Answer { status: head.status.as_u16(), headers: head.headers, text: body.read_to_string().unwrap() }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], &[])
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    /// The reply to a request that must succeed.
    #[track_caller]
    pub fn ok(&self, path: &str, body: &Value) -> Value {
        let answer = self.post(path, body);
        assert_eq!(answer.status, 200, "{}", answer.text);
        answer.json()
    }

    /// The events of the same request, streamed.
    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let answer = self.post(path, &with(body, serde_json::json!({"stream": true})));
        assert_eq!(answer.status, 200, "{}", answer.text);
        answer.events()
    }

    /// Sends a request, and leaves the reading or hanging up to the caller.
    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(self.0).unwrap(), body.to_string());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("POST {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\ncontent-length: {}", body.len());
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        socket
    }

    /// The sum of a metric's samples.
    pub fn metric(&self, name: &str) -> f64 {
        let (page, prefix) = (self.get("/metrics").text, format!("vllm:{name}{{"));
        let samples = page.lines().filter(|line| line.starts_with(&prefix));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).reduce(|a: f64, b| a + b).expect(name)
    }

    #[track_caller]
    pub fn wait_until_idle(&self) {
        let gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"];
        wait_until(|| gauges.iter().all(|name| self.metric(name) == 0.0));
    }
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).expect(&self.text)
    }

    /// The JSON of each server-sent event. A named event must be named after its `type`.
    pub fn events(&self) -> Vec<Value> {
        assert!(self.headers["content-type"].to_str().unwrap().starts_with("text/event-stream"));
        let parse = |event: &str| {
            let (name, data) = event.split_once("data: ").expect(event);
            let data: Value = serde_json::from_str(data).expect(event);
            assert_eq!(name, data["type"].as_str().map_or(String::new(), |kind| format!("event: {kind}\n")));
            data
        };
        self.text.trim_end_matches("data: [DONE]\n\n").split_terminator("\n\n").map(parse).collect()
    }
}

/// A body with some members added or replaced.
pub fn with(body: &Value, changes: Value) -> Value {
    let members = body.as_object().unwrap().iter().chain(changes.as_object().unwrap());
    members.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// The strings at a JSON pointer in a stream's events, joined.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never came to hold");
        std::thread::sleep(Duration::from_millis(5));
    }
}
