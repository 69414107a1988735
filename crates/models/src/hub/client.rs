//! The requests to the hub that a download needs: list a revision, describe a file, and fetch it or its header.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Deserialize;
use tokmill_gguf::Header;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::is_plain;
use super::settings::Settings;
use crate::https_config;

/// How many tries in a row may add nothing to a download.
const FRUITLESS_TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_REDIRECTS: usize = 10;

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct Remote {
    name: String,
    url: String,
    size: u64,
    /// Names the content.
    pub etag: String,
}

pub struct Client<'a> {
    agent: Agent,
    bars: MultiProgress,
    settings: &'a Settings,
    repo: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repo: &'a str) -> Self {
        // Large files are redirected to a CDN, which must not see the token.
        let config = https_config().redirect_auth_headers(RedirectAuthHeaders::SameHost);
        let target = if settings.progress { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        Self { agent: config.build().new_agent(), bars: MultiProgress::with_draw_target(target), settings, repo }
    }

    pub fn list(&self, revision: &str) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let revision = revision.replace('/', "%2F");
        let url = format!("{}/api/models/{}/revision/{revision}", self.settings.endpoint, self.repo);
        let body = self.send(self.agent.get(&url), self.settings.metadata_timeout)?.body_mut().read_to_vec()?;
        let info: Info = serde_json::from_slice(&body).with_context(|| format!("{url} does not describe a model"))?;
        ensure!(is_plain(&info.sha), "{url} names the commit `{}`, which cannot be one", info.sha);
        Ok(Listing { commit: info.sha, files: info.siblings.into_iter().map(|file| file.rfilename).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Remote> {
        let endpoint = &self.settings.endpoint;
        let mut url = format!("{endpoint}/{}/resolve/{commit}/{name}", self.repo);
        // Redirects within the hub are followed. One to a CDN is not, because it is what describes the file.
        for _ in 0..MAX_REDIRECTS {
            let request = self.agent.head(&url).config().max_redirects(0).build();
            let response = self.send(request, self.settings.metadata_timeout)?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            if let Some(path) = header("location").filter(|location| location.starts_with('/')) {
                let origin: Vec<_> = endpoint.splitn(4, '/').take(3).collect();
                url = format!("{}{path}", origin.join("/"));
                continue;
            }
            let etag = header("x-linked-etag").or(header("etag")).unwrap_or_default();
            let etag = etag.trim_start_matches("W/").trim_matches('"');
            ensure!(is_plain(etag), "{url} has no usable ETag");
            let size = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
            let size = size.and_then(|size| size.parse().ok()).with_context(|| format!("{url} has no size"))?;
            return Ok(Remote { name: name.into(), url, size, etag: etag.into() });
        }
        bail!("{url} redirects more than {MAX_REDIRECTS} times")
    }

    /// Reads the start of a GGUF file, and hangs up.
    pub fn header(&self, remote: &Remote) -> Result<Header> {
        let response = self.send(self.agent.get(&remote.url), self.settings.download_timeout)?;
        Header::read(BufReader::new(response.into_body().into_reader()), remote.size)
    }

    /// Appends what `partial` lacks, and goes on from there whenever the connection breaks.
    pub fn download(&self, remote: &Remote, partial: &File) -> Result<()> {
        let style = ProgressStyle::with_template("{msg:32!} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = self.bars.add(ProgressBar::new(remote.size).with_style(style).with_message(remote.name.clone()));
        if bar.is_hidden() {
            tracing::info!("downloading {} of {} ({})", remote.name, self.repo, HumanBytes(remote.size));
        }
        let (mut most, mut fruitless) = (0, 0);
        loop {
            let outcome = self.append(remote, partial, &bar);
            let len = partial.metadata()?.len();
            if len == remote.size {
                bar.finish();
                return Ok(());
            }
            (most, fruitless) = if len > most { (len, 0) } else { (most, fruitless + 1) };
            if fruitless == FRUITLESS_TRIES {
                let summary = format!("got {len} of {} bytes; run the command again to continue", remote.size);
                outcome.context(summary.clone())?;
                bail!(summary);
            }
            thread::sleep(RETRY_PAUSE * fruitless);
        }
    }

    fn append(&self, remote: &Remote, mut partial: &File, bar: &ProgressBar) -> Result<()> {
        let have = partial.metadata()?.len();
        let mut request = self.agent.get(&remote.url);
        if (1..remote.size).contains(&have) {
            request = request.header("range", format!("bytes={have}-"));
        }
        let response = self.send(request, self.settings.download_timeout)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            partial.set_len(0)?;
        }
        bar.set_position(partial.seek(SeekFrom::End(0))?);
        io::copy(&mut response.into_body().into_reader(), &mut bar.wrap_write(partial))?;
        Ok(())
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>, timeout: Duration) -> Result<Response<Body>> {
        if let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let (timeout, endpoint) = (Some(timeout), &self.settings.endpoint);
        let request = request.config().timeout_resolve(timeout).timeout_connect(timeout).timeout_per_read(timeout);
        let response = request.build().call().with_context(|| format!("cannot reach {endpoint}"))?;
        let status = response.status();
        match status.as_u16() {
            ..=399 => Ok(response),
            401 | 403 => bail!(
                "{endpoint} answered {status}; check the name, and for a private or gated model set HF_TOKEN to a \
                 token that has access"
            ),
            404 => bail!("{endpoint} answered {status}; check the name and the revision"),
            _ => bail!("{endpoint} answered {status}"),
        }
    }
}
