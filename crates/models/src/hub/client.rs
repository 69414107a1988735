//! What a download needs of the hub: list a revision, describe a file, and fetch it or its header.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Deserialize;
use tokmill_gguf::Header;
use ureq::http::StatusCode;

use super::etag::ContentHash;
use super::requests::{HubFailure, Patience, Requests, header};
use super::settings::{Settings, is_plain};

/// How many tries in a row may add nothing to a download.
const FRUITLESS_TRIES: u32 = 3;

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct Remote {
    name: String,
    url: String,
    pub size: u64,
    /// Names the content.
    pub etag: String,
}

pub struct Client<'a> {
    requests: Requests<'a>,
    bars: MultiProgress,
    settings: &'a Settings,
    repo: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repo: &'a str) -> Self {
        let target = if settings.progress { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        Self { requests: Requests::new(settings, repo), bars: MultiProgress::with_draw_target(target), settings, repo }
    }

    pub fn list(&self, revision: &str, patience: Patience) -> Result<Listing> {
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
        let body = self.requests.query(&url, patience)?.body_mut().read_to_vec()?;
        let info: Info = serde_json::from_slice(&body).with_context(|| format!("{url} does not describe a model"))?;
        ensure!(is_plain(&info.sha), "{url} names the commit `{}`, which cannot be one", info.sha);
        Ok(Listing { commit: info.sha, files: info.siblings.into_iter().map(|file| file.rfilename).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Remote> {
        let url = format!("{}/{}/resolve/{commit}/{name}", self.settings.endpoint, self.repo);
        let response = self.requests.head(&url)?;
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        ensure!(is_plain(etag), "{url} has no usable ETag");
        let size = header(&response, "x-linked-size").or(header(&response, "content-length"));
        let size = size.and_then(|size| size.parse().ok()).with_context(|| format!("{url} has no size"))?;
        Ok(Remote { name: name.into(), url, size, etag: etag.into() })
    }

    /// Reads the start of a GGUF file, and hangs up.
    pub fn header(&self, remote: &Remote) -> Result<Header> {
        let response = self.requests.content(&remote.url, 0)?;
        Header::read(BufReader::new(response.into_body().into_reader()), remote.size)
    }

    /// Completes `partial`, and holds it to the hub's size and hash. Wrong bytes are thrown away, and fetched once more.
    pub fn download(&self, remote: &Remote, partial: &File) -> Result<()> {
        let style = ProgressStyle::with_template("{msg:32!} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = self.bars.add(ProgressBar::new(remote.size).with_style(style).with_message(remote.name.clone()));
        if bar.is_hidden() {
            tracing::info!("downloading {} of {} ({})", remote.name, self.repo, HumanBytes(remote.size));
        }
        let hash = ContentHash::of_etag(&remote.etag);
        if hash.is_none() {
            // Nothing could vouch for what an earlier run left.
            partial.set_len(0)?;
        }
        for _ in 0..2 {
            self.fill(remote, partial, &bar)?;
            let has_size = partial.metadata()?.len() == remote.size;
            if has_size && hash.as_ref().map_or(Ok(true), |hash| hash.matches(partial))? {
                bar.finish();
                return Ok(());
            }
            tracing::warn!("{} does not have the size and hash that the hub gives, so it is thrown away", remote.name);
            partial.set_len(0)?;
        }
        bail!(
            "what arrives is not the {} bytes with the hash {} that {} describes; check any mirror or proxy on the way",
            remote.size,
            remote.etag,
            self.settings.endpoint
        )
    }

    /// Appends what `partial` lacks, and goes on from there whenever the connection breaks.
    fn fill(&self, remote: &Remote, partial: &File, bar: &ProgressBar) -> Result<()> {
        let mut most = partial.metadata()?.len();
        let mut fruitless = 0;
        while most < remote.size {
            thread::sleep(self.settings.first_pause / 2 * fruitless);
            let outcome = self.append(remote, partial, bar);
            let len = partial.metadata()?.len();
            fruitless = if len > most { 0 } else { fruitless + 1 };
            most = most.max(len);
            let is_refused =
                outcome.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(HubFailure::Refused(_))));
            if fruitless == FRUITLESS_TRIES || is_refused {
                let summary = format!("got {len} of {} bytes; run the command again to continue", remote.size);
                outcome.context(summary.clone())?;
                bail!(summary);
            }
        }
        Ok(())
    }

    fn append(&self, remote: &Remote, mut partial: &File, bar: &ProgressBar) -> Result<()> {
        let response = self.requests.content(&remote.url, partial.metadata()?.len())?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            partial.set_len(0)?;
        }
        let have = partial.seek(SeekFrom::End(0))?;
        bar.set_position(have);
        // One byte too many shows that the file is the wrong one.
        let mut body = response.into_body().into_reader().take(remote.size - have + 1);
        io::copy(&mut body, &mut bar.wrap_write(partial))?;
        Ok(())
    }
}
