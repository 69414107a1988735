//! `--tokenizer`: a tokenizer and chat template from another folder or repository than the model's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::cache::Cache;
use super::client::Client;
use super::requests::Patience;
use super::settings::{HubOptions, Settings, is_plain, is_repo};
use super::{SMALL_FILES, TOKENIZER_SOURCES};

/// Whether a folder has a vocabulary, in any of the forms that are read.
pub fn has_tokenizer(folder: &Path) -> bool {
    let vocabularies = TOKENIZER_SOURCES.into_iter().filter(|file| *file != "added_tokens.json");
    vocabularies.chain(["tokenizer.json"]).any(|file| folder.join(file).exists())
}

/// `name` itself if it is on this machine, or else its folder in the cache. No weights are downloaded.
pub fn resolve_tokenizer(name: &str, options: &HubOptions) -> Result<PathBuf> {
    if Path::new(name).exists() {
        return Ok(name.into());
    }
    ensure!(is_repo(name), "there is no folder `{name}`, and it is not a hub name");
    let revision = options.revision.as_deref().unwrap_or("main");
    ensure!(revision.split('/').all(is_plain), "the revision `{revision}` is not a branch, a tag or a commit");
    let settings = Settings::new(options, |name| std::env::var(name).ok())?;
    let cache = Cache::new(&settings.cache, name);
    let cached = cache.find(revision);
    if settings.offline {
        return cached.with_context(|| format!("`{name}` is not in the cache; unset HF_HUB_OFFLINE to download it"));
    }

    let client = Client::new(&settings, name);
    let patience = if cached.is_some() { Patience::None } else { Patience::Wait };
    let listing = match (client.list(revision, patience), cached) {
        (Ok(listing), _) => listing,
        (Err(error), None) => return Err(error),
        (Err(error), Some(folder)) => {
            tracing::warn!("using the cached copy of {name}: {error:#}");
            return Ok(folder);
        }
    };
    let folder = cache.snapshot(&listing.commit);
    let is_listed = |name: &&str| listing.files.iter().any(|file| file == name);
    let sources = if is_listed(&"tokenizer.json") { &[] } else { &TOKENIZER_SOURCES[..] };
    for file in ["config.json"].iter().chain(&SMALL_FILES).chain(sources).copied().filter(is_listed) {
        if !folder.join(file).exists() {
            let remote = client.describe(&listing.commit, file)?;
            cache
                .store(&listing.commit, file, &remote.etag, remote.size, |partial| client.download(&remote, partial))?;
        }
    }
    if let Err(error) = cache.point(revision, &listing.commit) {
        tracing::warn!("cannot record {revision} of {name} in the cache: {error:#}");
    }
    Ok(folder)
}
