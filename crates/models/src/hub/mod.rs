//! Turns a model's name into a local folder or file, through the cache that all Hugging Face clients share.

mod cache;
mod client;
mod etag;
mod gguf_choice;
mod https;
mod proxies;
mod requests;
mod settings;
#[cfg(test)]
mod tests;
mod tokenizer;
mod voices;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use tokmill_gguf::MAGIC;

use self::cache::Cache;
use self::client::{Client, Listing};
pub use self::https::https_config;
use self::requests::{HubFailure, Patience};
pub use self::settings::HubOptions;
use self::settings::{Settings, is_plain, is_repo};
pub use self::tokenizer::{has_tokenizer, resolve_tokenizer};
use crate::adapter::AdapterConfig;
use crate::config::modules::{MODEL_FILE, MODULES_FILE, TRANSFORMER_FILES, module_folders};
use crate::config::quantization::MODELOPT_FILE;
use crate::families::{Architecture, z_image};
use crate::files::folder::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, WeightFiles};
use crate::heads::{MASK_FILE, is_head};
use crate::model::parts::{Conversion, Kind, Pooling, is_voice};
use crate::tensors::refuse_missing_scales;
use crate::{ConfigOverrides, gguf};

/// The files besides the config and the weights that serving reads, where a repository has them.
const SMALL_FILES: [&str; 10] = [
    INDEX,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];

/// What a tokenizer is built from, in a repository that has no `tokenizer.json`.
const TOKENIZER_SOURCES: [&str; 6] =
    ["tokenizer.model", "tekken.json", "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json"];

/// One connection seldom fills a fast link.
const PARALLEL_DOWNLOADS: usize = 4;

/// How a model will be read, which decides whether it is worth downloading.
#[derive(Default)]
pub struct Usage {
    pub overrides: ConfigOverrides,
    pub conversion: Conversion,
    /// It may be a draft head, which only its target can judge.
    pub drafts: bool,
}

/// The folder, GGUF file or voice of a model: `model` itself if it is one, or else its place in the cache, downloaded as
/// needed. `:TAG` after a folder or a hub name chooses among its GGUF files or its voices.
pub fn resolve(model: &str, options: &HubOptions, usage: &Usage) -> Result<PathBuf> {
    let path = Path::new(model);
    let is_gguf = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    if path.is_file() {
        let mut start = [0; 4];
        let read = File::open(path).with_context(|| format!("cannot read `{model}`"))?.read_exact(&mut start);
        ensure!(
            is_gguf || is_voice(path) || read.is_ok() && start == MAGIC,
            "`{model}` is a file, and not a GGUF one or a voice; name the folder that holds config.json and the weights"
        );
        return Ok(path.into());
    }
    let tagged = model.rsplit_once(':').filter(|(_, tag)| !path.is_dir() && !tag.is_empty());
    let (name, tag) = tagged.map_or((model, None), |(name, tag)| (name, Some(tag)));
    if Path::new(name).is_dir() {
        return locate(Path::new(name), tag).with_context(|| format!("cannot use the folder `{name}`"));
    }
    let parts: Vec<_> = name.split('/').collect();
    let no_file = || format!("there is no file `{model}`; for one on the hub, write OWNER/REPOSITORY:QUANT");
    let may_be_file = (is_gguf || is_voice(path)) && tag.is_none();
    ensure!(!may_be_file || is_repo(name) && parts.len() == 2 && !Path::new(parts[0]).is_dir(), no_file());
    ensure!(
        is_repo(name),
        "there is no folder `{name}`, and it is not a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct"
    );
    let settings = Settings::new(options, |name| std::env::var(name).ok())?;
    from_hub(name, Wanted::Model(tag, usage), options.revision.as_deref().unwrap_or("main"), &settings)
}

/// The folder of an adapter: `name` itself if it is one, or else its place in the cache, downloaded as needed.
pub fn resolve_adapter(name: &str, options: &HubOptions) -> Result<PathBuf> {
    let path = Path::new(name);
    ensure!(!path.is_file(), "`{name}` is a file; name the folder that holds {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}");
    if path.is_dir() {
        return Ok(path.into());
    }
    ensure!(is_repo(name), "there is no folder `{name}`, and it is not a hub name");
    let settings = Settings::new(options, |name| std::env::var(name).ok())?;
    from_hub(name, Wanted::Adapter, options.revision.as_deref().unwrap_or("main"), &settings)
}

#[derive(Clone, Copy)]
enum Wanted<'a> {
    /// With any tag. An adapter will do too.
    Model(Option<&'a str>, &'a Usage),
    Adapter,
}

impl<'a> Wanted<'a> {
    fn tag(self) -> Option<&'a str> {
        if let Self::Model(tag, _) = self { tag } else { None }
    }
}

/// The model in a folder: that folder, or one of its GGUF files or voices.
fn locate(folder: &Path, tag: Option<&str>) -> Result<PathBuf> {
    let files = gguf_choice::list(folder);
    if !folder.join("config.json").exists()
        && let Some(voice) = voices::choose(&voices::list(folder), tag)?
    {
        return Ok(folder.join(voice));
    }
    let is_gguf = tag.is_some() || gguf_choice::has_only_gguf(&files);
    Ok(if is_gguf { folder.join(&gguf_choice::choose(&files, tag)?[0]) } else { folder.into() })
}

fn from_hub(repo: &str, wanted: Wanted, revision: &str, settings: &Settings) -> Result<PathBuf> {
    let tag = wanted.tag();
    ensure!(revision.split('/').all(is_plain), "the revision `{revision}` is not a branch, a tag or a commit");
    let cache = Cache::new(&settings.cache, repo);
    let name = tag.map_or(repo.into(), |tag| format!("{repo}:{tag}"));
    let cached = || {
        let path = locate(&cache.find(revision)?, tag).ok();
        let markers = ["config.json", z_image::INDEX, ADAPTER_CONFIG];
        path.filter(|path| path.is_file() || markers.iter().any(|file| path.join(file).exists()))
    };
    if settings.offline {
        return cached().with_context(|| {
            let cache = settings.cache.display();
            format!(
                "`{name}` at {revision} is not a folder or in the cache {cache}; unset HF_HUB_OFFLINE to download it"
            )
        });
    }
    let client = Client::new(settings, repo);
    let cached = cached();
    // With a copy at hand, a busy hub is not worth waiting for.
    let patience = if cached.is_some() { Patience::None } else { Patience::Wait };
    let error = match client.list(revision, patience) {
        Err(error) => error.context(format!("`{name}` at {revision} is not a folder or in the cache")),
        Ok(listing) => match download(&client, &cache, &listing, wanted) {
            Ok(path) => {
                // Last of all, so that an update that breaks off leaves the older snapshot in use.
                if let Err(error) = cache.point(revision, &listing.commit) {
                    tracing::warn!("cannot record {revision} of {repo} in the cache: {error:#}");
                }
                return Ok(path);
            }
            // The hub lists a gated repository for anyone, and refuses only its files.
            Err(error)
                if error.is::<HubFailure>()
                    && !cached.iter().any(|path| path.starts_with(cache.snapshot(&listing.commit))) =>
            {
                error.context(format!("cannot get `{name}`"))
            }
            Err(error) => return Err(error.context(format!("cannot get `{name}`"))),
        },
    };
    let Some(path) = cached else { return Err(error) };
    let causes: Vec<_> = error.chain().skip(1).map(ToString::to_string).collect();
    tracing::warn!("using the cached copy of {name}: {}", causes.join(": "));
    Ok(path)
}

fn download(client: &Client, cache: &Cache, listing: &Listing, wanted: Wanted) -> Result<PathBuf> {
    let Listing { commit, files } = listing;
    let folder = cache.snapshot(commit);
    let get = |file: &str| {
        if folder.join(file).exists() {
            return Ok(());
        }
        let remote = client.describe(commit, file)?;
        cache.store(commit, file, &remote.etag, remote.size, |partial| client.download(&remote, partial))
    };
    let get_all =
        |files: Vec<&str>| in_parallel(files, |file| get(file).with_context(|| format!("cannot download {file}")));
    let listed = |name: &&str| files.iter().any(|file| file == name);
    let get_small_files = || {
        let sources = if listed(&"tokenizer.json") { &[] } else { &TOKENIZER_SOURCES[..] };
        get_all(SMALL_FILES.iter().chain(sources).copied().filter(listed).collect())
    };
    let get_adapter = || {
        folder::require_adapter(files)?;
        get_all(vec![ADAPTER_CONFIG])?;
        // One that cannot be applied is refused before its weights are fetched.
        AdapterConfig::read(&folder)?;
        // Any copy in the cache may later be served by itself, which takes its tokenizer and template.
        get_small_files()?;
        get_all(vec![ADAPTER_WEIGHTS]).map(|()| folder.clone())
    };
    let Wanted::Model(tag, usage) = wanted else { return get_adapter() };
    if tag.is_none() && folder::has_only_adapter(files) && !gguf_choice::has_only_gguf(files) {
        return get_adapter();
    }
    if let Some(voice) = voices::choose(files, tag)? {
        ensure!(voice.split('/').all(is_plain), "{voice:?} is not a plain name; download that file, and name it");
        return get_all(vec![voice, &format!("{voice}.json")]).map(|()| folder.join(voice));
    }
    if tag.is_some() || gguf_choice::has_only_gguf(files) {
        let parts = gguf_choice::choose(files, tag)?;
        let first = &parts[0];
        ensure!(first.split('/').all(is_plain), "{first:?} is not a plain name; download that file, and name it");
        if !folder.join(first).exists() {
            // A model that cannot be served is refused before its weights are fetched.
            let header = client.describe(commit, first).and_then(|remote| client.header(&remote));
            header
                .and_then(|header| gguf::config(&header, |_| false))
                .with_context(|| format!("cannot use {first}"))?;
        }
        get_all(parts.iter().map(String::as_str).collect())?;
        return Ok(folder.join(first));
    }
    folder::refuse_adapters(files)?;
    if listed(&z_image::INDEX) {
        get_all(vec![z_image::INDEX])?;
        z_image::check_index(&folder)?;
        let is_needed = |file: &&str| {
            let (part, name) = file.split_once('/').unwrap_or_default();
            // A second dot in the name of some weights marks a copy in another precision.
            let is_read = name.ends_with(".json")
                || name.ends_with(".jinja")
                || TOKENIZER_SOURCES.contains(&name)
                || name.split_once('.').is_some_and(|it| it.1 == "safetensors");
            z_image::PARTS.contains(&part) && is_plain(name) && is_read
        };
        return get_all(files.iter().map(String::as_str).filter(is_needed).collect()).map(|()| folder.clone());
    }

    ensure!(listed(&"config.json"), "it has no config.json; use a repository in transformers' format or GGUF");
    let settings = ["config.json", MODELOPT_FILE, MODULES_FILE, MODEL_FILE].into_iter().chain(TRANSFORMER_FILES);
    get_all(settings.filter(listed).collect())?;
    let modules = module_folders(&folder)?;
    let in_modules = |name: &str| {
        let is_wanted =
            |file: &&str| modules.iter().any(|module| is_plain(module) && *file == format!("{module}/{name}"));
        files.iter().map(String::as_str).filter(is_wanted).collect()
    };
    get_all(in_modules("config.json"))?;
    // A model that cannot be served is refused before its weights are fetched.
    match Kind::of(&folder, &usage.overrides, usage.conversion) {
        _ if usage.drafts && is_head(&folder) => get_all([MASK_FILE].into_iter().filter(listed).collect())?,
        Ok(Kind::Pooling) => drop(Pooling::new(&folder, &usage.overrides, usage.conversion)?),
        _ => drop(Architecture::read(&folder, &usage.overrides)?),
    }
    get_all(in_modules("model.safetensors"))?;
    get_small_files()?;
    let weights = WeightFiles::choose(&folder, files)?;
    if let Some(index) = &weights.index {
        refuse_missing_scales(&index.places)?;
    }
    get_all(weights.names.iter().map(String::as_str).collect())?;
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
