//! Replies from a running server, through its chat completions.

use std::io::{BufRead, BufReader};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{iter, thread};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use ureq::http::{Response, StatusCode};
use ureq::{Agent, Body, RequestBuilder};

use super::source::{Piece, Pieces, Sampling, Source, Usage, printable};

/// The longest that Ctrl-C waits for a silent server.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Remote {
    agent: Agent,
    /// It ends with `/v1`.
    base: String,
    key: Option<String>,
    model: String,
    sampling: Sampling,
}

impl Remote {
    /// Asks for the served names, so that a wrong address, key or name shows before the first message is typed.
    pub fn connect(url: &str, key: Option<String>, model: Option<String>, sampling: Sampling) -> Result<Self> {
        let base = base_url(url)?;
        let config = tokmill_models::https_config().max_redirects(0).timeout_connect(Some(CONNECT_TIMEOUT));
        let mut remote = Self { agent: config.build().new_agent(), base, key, model: String::new(), sampling };

        let request = remote.with_key(remote.agent.get(format!("{}/models", remote.base)));
        let list = remote.accepted(request.call())?.read_to_string()?;
        let list: Value = serde_json::from_str(&list).unwrap_or_default();
        let names: Vec<_> = list["data"].as_array().into_iter().flatten().filter_map(|it| it["id"].as_str()).collect();
        let first = names.first().with_context(|| format!("{}/models lists no model; check --url", remote.base))?;
        remote.model = model.unwrap_or_else(|| first.to_string());
        ensure!(names.contains(&&*remote.model), "the server has no model {:?}; it has {names:?}", remote.model);
        Ok(remote)
    }

    fn with_key<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.key {
            Some(key) if key.is_ascii() => request.header("authorization", format!("Bearer {}", key.trim())),
            // ureq sends only ASCII in that header.
            Some(key) => request.header("x-api-key", key.trim().as_bytes()),
            None => request,
        }
    }

    /// The body of a successful response.
    fn accepted(&self, response: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let no_answer = || format!("no answer from {}; check --url, and that `tokmill serve` is running", self.base);
        let (head, mut body) = response.with_context(no_answer)?.into_parts();
        match head.status {
            StatusCode::OK => Ok(body),
            StatusCode::UNAUTHORIZED => bail!("the API key is missing or wrong; set TOKMILL_API_KEY or give --api-key"),
            status => {
                let refusal = serde_json::from_str(&body.read_to_string().unwrap_or_default()).unwrap_or_default();
                bail!(error_in(&refusal).unwrap_or_else(|| format!("{} answers {status}; check --url", self.base)))
            }
        }
    }

    /// Passes the reply's pieces on, until it ends or nobody listens.
    fn stream(&self, body: &Value, pieces: &Sender<Result<Piece>>) -> Result<()> {
        const BROKEN: &str = "the connection broke before the reply ended; check that the server is running";
        let request = self.with_key(self.agent.post(format!("{}/chat/completions", self.base)));
        let events = self.accepted(request.content_type("application/json").send(body.to_string()))?;
        for line in BufReader::new(events.into_reader()).lines() {
            let event: Value = match line.context(BROKEN)?.strip_prefix("data:").map(str::trim) {
                None => continue,
                Some("[DONE]") => return Ok(()),
                Some(data) => serde_json::from_str(data).context("the server sent an event that is not JSON")?,
            };
            if let Some(message) = error_in(&event) {
                bail!(message);
            }
            ensure!(
                event["choices"][0]["finish_reason"] != "abort",
                "the server ended the reply early, to pause or to sleep"
            );
            if pieces.send(Ok(piece_of(&event))).is_err() {
                return Ok(());
            }
        }
        bail!(BROKEN)
    }
}

impl Source for Remote {
    fn reply(&self, messages: &[Value]) -> Pieces {
        let body = json!({
            "model": self.model,
            "messages": messages,
            "temperature": self.sampling.temperature,
            "max_tokens": self.sampling.max_tokens,
            "stream": true,
            "stream_options": {"include_usage": true, "continuous_usage_stats": true},
        });
        let (remote, (sender, pieces)) = (self.clone(), mpsc::channel());
        thread::spawn(move || {
            if let Err(error) = remote.stream(&body, &sender) {
                sender.send(Err(error)).ok();
            }
        });
        Box::new(iter::from_fn(move || match pieces.recv_timeout(POLL_INTERVAL) {
            Ok(piece) => Some(piece),
            Err(RecvTimeoutError::Timeout) => Some(Ok(Piece::default())),
            Err(RecvTimeoutError::Disconnected) => None,
        }))
    }
}

/// `url` may be the server's address, a client's base URL, the route's own, or the web page's from an address bar.
fn base_url(url: &str) -> Result<String> {
    ensure!(
        url.starts_with("http://") || url.starts_with("https://"),
        "--url is {url:?}; it must start with http:// or https://, as in http://127.0.0.1:8000"
    );
    let address = url.split_once('#').map_or(url, |(address, _)| address);
    let root = address.trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1");
    Ok(format!("{root}/v1"))
}

fn error_in(reply: &Value) -> Option<String> {
    reply["error"]["message"].as_str().map(printable)
}

fn piece_of(event: &Value) -> Piece {
    let (choice, usage) = (&event["choices"][0], &event["usage"]);
    let text = |name: &str| choice["delta"][name].as_str().unwrap_or_default().to_owned();
    let count = |value: &Value| value.as_u64().unwrap_or(0);
    Piece {
        reasoning: text("reasoning"),
        text: text("content"),
        is_cut_off: choice["finish_reason"] == "length",
        usage: usage.is_object().then(|| Usage {
            prompt_tokens: count(&usage["prompt_tokens"]),
            cached_tokens: count(&usage["prompt_tokens_details"]["cached_tokens"]),
            completion_tokens: count(&usage["completion_tokens"]),
        }),
    }
}
