//! The Hugging Face variables, read as `huggingface_hub` reads them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::proxies::Proxies;

/// What overrides the Hugging Face variables.
#[derive(Clone, Default)]
pub struct HubOptions {
    /// A branch, a tag or a commit; `main` if unset.
    pub revision: Option<String>,
    /// The cache, in place of `HF_HUB_CACHE`.
    pub download_dir: Option<PathBuf>,
    /// In place of `HF_TOKEN`.
    pub token: Option<String>,
}

pub struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub progress: bool,
    /// The longest silence while asking about a repository or a file.
    pub metadata_timeout: Duration,
    /// The longest silence during a download.
    pub download_timeout: Duration,
    /// The pause before a request is tried again, if the hub names none. It doubles with each try.
    pub first_pause: Duration,
    pub proxies: Proxies,
}

impl Settings {
    pub fn new(options: &HubOptions, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| variable(name).filter(|value| !value.is_empty());
        let flag = |name| text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let user = std::env::home_dir().unwrap_or_default();
        let path = |name| {
            text(name).map(|path| Path::new(&path).strip_prefix("~").map_or((&path).into(), |rest| user.join(rest)))
        };
        let seconds = |name| {
            let value = text(name).unwrap_or("10".into());
            let seconds: u32 = value.parse().with_context(|| format!("{name} is `{value}`, not whole seconds"))?;
            anyhow::Ok(Duration::from_secs(seconds.into()))
        };

        let home = path("HF_HOME").unwrap_or(path("XDG_CACHE_HOME").unwrap_or(user.join(".cache")).join("huggingface"));
        let cache = options.download_dir.clone().or(path("HF_HUB_CACHE")).or(path("HUGGINGFACE_HUB_CACHE"));
        let saved = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let implicit = || text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(saved);
        let token =
            options.token.clone().or_else(|| if flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") { None } else { implicit() });
        Ok(Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache: cache.unwrap_or(home.join("hub")),
            token: token.map(|token| token.trim().to_string()).filter(|token| !token.is_empty()),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT")?,
            first_pause: Duration::from_secs(1),
            proxies: Proxies::new(&variable),
        })
    }
}

/// Safe as one part of a path or of a URL.
pub fn is_plain(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}

/// Whether it has the form of a name on the hub, with or without an owner.
pub fn is_repo(name: &str) -> bool {
    name.split('/').count() <= 2 && name.split('/').all(is_plain)
}
