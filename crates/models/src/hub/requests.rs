//! One request to the hub: its redirects, its token and proxy, the waits that the hub asks for, and its refusals.

use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, bail};
use iri_string::types::{UriReferenceStr, UriStr};
use ureq::http::{Method, Response, Uri};
use ureq::{Agent, Body};

use super::https::https_config;
use super::settings::Settings;

const MAX_REDIRECTS: usize = 10;
/// As in `huggingface_hub`, whose pauses double up to 8 s.
const RETRIES: u32 = 5;
const DOUBLINGS: u32 = 3;
const RETRIED_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
/// Twice the window of the hub's rate limits. A longer wait is an error that names it.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// Whether to try again while the hub is busy.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    None,
    Wait,
}

/// A failure that is the hub's or the network's, and not the model's.
#[derive(Debug)]
pub enum HubFailure {
    Unreachable(String),
    Refused(String),
}

impl fmt::Display for HubFailure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unreachable(host) => write!(f, "cannot reach {host}"),
            Self::Refused(message) => f.write_str(message),
        }
    }
}

impl std::error::Error for HubFailure {}

struct Request {
    method: Method,
    /// The first byte that is wanted.
    start: u64,
    /// The longest silence.
    timeout: Duration,
    patience: Patience,
}

pub struct Requests<'a> {
    agent: Agent,
    settings: &'a Settings,
    repo: &'a str,
}

impl<'a> Requests<'a> {
    pub fn new(settings: &'a Settings, repo: &'a str) -> Self {
        Self { agent: https_config().max_redirects(0).proxy(None).build().new_agent(), settings, repo }
    }

    pub fn query(&self, url: &str, patience: Patience) -> Result<Response<Body>> {
        self.follow(url, &Request { method: Method::GET, start: 0, timeout: self.settings.metadata_timeout, patience })
    }

    /// The first answer that describes a file. For a large one, that is the redirect to where it is stored.
    pub fn head(&self, url: &str) -> Result<Response<Body>> {
        let timeout = self.settings.metadata_timeout;
        self.follow(url, &Request { method: Method::HEAD, start: 0, timeout, patience: Patience::Wait })
    }

    /// A file from the byte `start` on, or all of it if the server knows no ranges.
    pub fn content(&self, url: &str, start: u64) -> Result<Response<Body>> {
        let timeout = self.settings.download_timeout;
        self.follow(url, &Request { method: Method::GET, start, timeout, patience: Patience::Wait })
    }

    fn follow(&self, first: &str, request: &Request) -> Result<Response<Body>> {
        let mut url: Uri = first.parse().with_context(|| format!("{first} is not a URL; check HF_ENDPOINT"))?;
        let hub = origin(&url);
        let mut linked_etag = None;
        for _ in 0..=MAX_REDIRECTS {
            // Large files are redirected to a CDN, which must not see the token.
            let mut response = self.retry(&url, request, origin(&url) == hub)?;
            // The hub's own hash of a file counts, and not the ETag of the place that stores it.
            linked_etag = linked_etag.or(response.headers().get("x-linked-etag").cloned());
            let is_described =
                request.method == Method::HEAD && linked_etag.is_some() && header(&response, "x-linked-size").is_some();
            if is_described || !response.status().is_redirection() {
                if let Some(etag) = linked_etag {
                    response.headers_mut().insert("x-linked-etag", etag);
                }
                return Ok(response);
            }
            let target = header(&response, "location").and_then(|location| join(&url, location));
            url = target.with_context(|| format!("{first} redirects to no usable URL"))?;
        }
        bail!("{first} redirects more than {MAX_REDIRECTS} times")
    }

    fn retry(&self, url: &Uri, request: &Request, is_hub: bool) -> Result<Response<Body>> {
        let mut retries = 0;
        loop {
            let response = self.send(url, request, is_hub)?;
            let status = response.status();
            if status.as_u16() < 400 {
                return Ok(response);
            }
            // Times are given in whole seconds, rounded down.
            let asked = asked_wait(&response).map(|wait| wait + self.settings.first_pause);
            let wait = asked.unwrap_or(self.settings.first_pause * (1 << retries.min(DOUBLINGS)));
            let may_pass = RETRIED_STATUSES.contains(&status.as_u16()) && wait <= LONGEST_WAIT;
            if !may_pass || request.patience == Patience::None || retries == RETRIES {
                let message = format!("{} answered {status}{}", origin(url), self.explain(&response));
                return Err(HubFailure::Refused(message).into());
            }
            retries += 1;
            tracing::warn!("{} answered {status}; try {retries} of {RETRIES} follows in {wait:.0?}", origin(url));
            thread::sleep(wait);
        }
    }

    fn send(&self, url: &Uri, request: &Request, is_hub: bool) -> Result<Response<Body>> {
        let mut call = if request.method == Method::HEAD { self.agent.head(url) } else { self.agent.get(url) };
        if let Some(token) = self.settings.token.as_ref().filter(|_| is_hub) {
            call = call.header("authorization", format!("Bearer {token}"));
        }
        if request.start > 0 {
            call = call.header("range", format!("bytes={}-", request.start));
        }
        let proxy = self.settings.proxies.of(url)?;
        let route = proxy.as_ref().map(|proxy| format!(" through the proxy {}:{}", proxy.host(), proxy.port()));
        let timeout = Some(request.timeout);
        let config = call.config().proxy(proxy).timeout_resolve(timeout).timeout_connect(timeout);
        let response = config.timeout_per_read(timeout).build().call();
        response.with_context(|| HubFailure::Unreachable(origin(url) + &route.unwrap_or_default()))
    }

    /// The hub's own words, and what to do.
    fn explain(&self, response: &Response<Body>) -> String {
        let page = format!("{}/{}", self.settings.endpoint, self.repo);
        let has_token = self.settings.token.is_some();
        let remedy = match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) if has_token => format!(
                "the model is gated, and your token has no access; accept its terms at {page} with that account, and \
                 check that the token is valid and may read gated repositories"
            ),
            (_, Some("GatedRepo")) => {
                format!("the model is gated; accept its terms at {page}, and then set HF_TOKEN or run `hf auth login`")
            }
            (_, Some("RevisionNotFound")) => format!("{page} has no such branch, tag or commit; check --revision"),
            (401 | 403, _) if has_token => {
                "check the name, and that the token (HF_TOKEN, or that of `hf auth login`) is \
                                            valid and has access: a private or gated model needs that"
                    .into()
            }
            (401 | 403, _) => {
                "check the name, and for a private or gated model set HF_TOKEN to a token that has access".into()
            }
            (404, _) => "check the name and the revision".into(),
            (429, _) => {
                let when = asked_wait(response).map_or("later".into(), |wait| format!("in {} s", wait.as_secs()));
                format!("try again {when}{}", if has_token { "" } else { ", or set HF_TOKEN for a higher limit" })
            }
            _ => "try again later".into(),
        };
        let said = header(response, "x-error-message").map(|message| format!(" ({message:.300})"));
        format!("{}; {remedy}", said.unwrap_or_default())
    }
}

pub fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// A URL's scheme, host and port. It has no password, so it may be shown.
fn origin(url: &Uri) -> String {
    let scheme = url.scheme_str().unwrap_or_default();
    let usual_port = if scheme == "https" { 443 } else { 80 };
    let port = url.port_u16().filter(|&port| port != usual_port).map(|port| format!(":{port}"));
    format!("{scheme}://{}{}", url.host().unwrap_or_default().to_lowercase(), port.unwrap_or_default())
}

/// Where a `Location` leads from `base`.
fn join(base: &Uri, location: &str) -> Option<Uri> {
    let absolute = location.parse::<Uri>().ok().filter(|url| url.scheme().is_some());
    absolute.or_else(|| {
        let base = base.to_string();
        let base = UriStr::new(&base).ok()?.to_absolute();
        UriReferenceStr::new(location).ok()?.resolve_against(base).to_string().parse().ok()
    })
}

/// From `RateLimit: "api";r=0;t=55` if no requests remain, or else from `Retry-After` in seconds.
fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let limit = header(response, "ratelimit").filter(|_| response.status() == 429).unwrap_or_default();
    let field = |wanted: &str| {
        let mut fields = limit.split([';', ',']).filter_map(|field| field.split_once('='));
        fields.find(|(name, _)| name.trim() == wanted)?.1.trim().parse::<u32>().ok()
    };
    let reset = field("t").filter(|_| field("r") == Some(0));
    let seconds = reset.or_else(|| header(response, "retry-after")?.trim().parse().ok())?;
    Some(Duration::from_secs(seconds.into()))
}
