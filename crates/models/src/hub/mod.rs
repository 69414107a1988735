//! Turns a model's name into a local folder, through the cache that all Hugging Face clients share.

mod cache;
mod client;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};

use self::cache::Cache;
use self::client::{Client, Listing};
use self::settings::Settings;
use crate::config::Config;
use crate::tensors::{INDEX, weight_files};

/// The files besides the config and the weights that serving reads, where a repository has them.
const SMALL_FILES: [&str; 8] = [
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];

/// One connection seldom fills a fast link.
const PARALLEL_DOWNLOADS: usize = 4;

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

/// The folder of a model: `model` itself if it is one, or else its snapshot in the cache, downloaded as needed.
pub fn resolve(model: &str, options: &HubOptions) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.into());
    }
    ensure!(!path.exists(), "`{model}` is a file; name the folder that holds config.json and the weights");
    let parts: Vec<_> = model.split('/').collect();
    ensure!(
        parts.len() <= 2 && parts.iter().all(|part| is_plain(part)),
        "there is no folder `{model}`, and it is not a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct"
    );
    let settings = Settings::new(options, |name| std::env::var(name).ok())?;
    from_hub(model, options.revision.as_deref().unwrap_or("main"), &settings)
}

/// Safe as one part of a path or of a URL.
fn is_plain(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}

fn from_hub(repo: &str, revision: &str, settings: &Settings) -> Result<PathBuf> {
    ensure!(revision.split('/').all(is_plain), "the revision `{revision}` is not a branch, a tag or a commit");
    let cache = Cache::new(&settings.cache, repo);
    if settings.offline {
        return cache.find(revision).with_context(|| {
            let cache = settings.cache.display();
            format!(
                "`{repo}` at {revision} is not a folder or in the cache {cache}; unset HF_HUB_OFFLINE to download it"
            )
        });
    }
    let client = Client::new(settings, repo);
    match (client.list(revision), cache.find(revision)) {
        (Ok(listing), _) => {
            let folder = download(&client, &cache, &listing).with_context(|| format!("cannot get `{repo}`"))?;
            // Last of all, so that an update that breaks off leaves the older snapshot in use.
            if let Err(error) = cache.point(revision, &listing.commit) {
                tracing::warn!("cannot record {revision} of {repo} in the cache: {error:#}");
            }
            Ok(folder)
        }
        (Err(error), Some(folder)) => {
            tracing::warn!("using the cached copy of {repo}: {error:#}");
            Ok(folder)
        }
        (Err(error), None) => Err(error.context(format!("`{repo}` at {revision} is not a folder or in the cache"))),
    }
}

fn download(client: &Client, cache: &Cache, listing: &Listing) -> Result<PathBuf> {
    let Listing { commit, files } = listing;
    let folder = cache.snapshot(commit);
    let get = |file: &str| {
        if folder.join(file).exists() {
            return Ok(());
        }
        let remote = client.describe(commit, file)?;
        cache.store(commit, file, &remote.etag, |partial| client.download(&remote, partial))
    };
    let get_all =
        |files: Vec<&str>| in_parallel(files, |file| get(file).with_context(|| format!("cannot download {file}")));
    let listed = |name: &&str| files.iter().any(|file| file == name);

    ensure!(listed(&"config.json"), "it has no config.json; use a repository in transformers' format");
    get_all(vec!["config.json"])?;
    // A model that cannot be served is refused before its weights are fetched.
    Config::read(&folder)?;
    get_all(SMALL_FILES.into_iter().filter(listed).collect())?;
    get_all(weight_files(&folder, files)?.iter().map(String::as_str).collect())?;
    Ok(folder)
}

fn in_parallel(files: Vec<&str>, get: impl Fn(&str) -> Result<()> + Sync) -> Result<()> {
    let queue = Mutex::new(files.into_iter());
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        let work = || std::iter::from_fn(next).try_for_each(&get);
        let workers: Vec<_> = (0..PARALLEL_DOWNLOADS).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| anyhow!("a download panicked"))?)
    })
}
