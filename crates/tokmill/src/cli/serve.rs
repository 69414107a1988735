//! `tokmill serve`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Args};
use tokmill_fleet::{EventsConfig, Peers, Publisher, TransferConfig};
use tokmill_models::HubOptions;
use tokmill_stages::Kind;

use super::flags::{self, ModelFlags};
use super::pipeline::{self, Stage};
use super::tls::TlsFlags;
use crate::load::{self, Found};

/// The variables that hold a key when the flag is absent, in order.
const KEY_VARIABLES: [&str; 2] = ["TOKMILL_API_KEY", "VLLM_API_KEY"];

/// vLLM's way to say `--allow-runtime-lora-updating`.
const LORA_UPDATES_VARIABLE: &str = "VLLM_ALLOW_RUNTIME_LORA_UPDATING";

/// Batches of KV events that may wait to be sent. There is one for each step that changes the cache.
const EVENT_BATCHES: usize = 1024;

#[derive(Args)]
#[command(mut_arg("name", |model| model.required_unless_present("pipeline")))]
pub struct Serve {
    /// Serve several models together, in place of MODEL: a TOML file with a [[stage]] for each
    #[arg(long, value_name = "FILE", conflicts_with = "name")]
    pipeline: Option<PathBuf>,
    /// The address to listen on; 0.0.0.0 serves other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 picks a free port, which the log shows
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Require one of these keys on all routes but /health, /metrics and the web page [default: TOKMILL_API_KEY or VLLM_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1.., action = ArgAction::Set)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// The web origins that may call the server, as a JSON list [default: local ones, or all if there is a key]
    #[arg(long, value_name = "JSON")]
    allowed_origins: Option<String>,
    /// The hosts that pictures may be fetched from [default: none, so only data URLs work]
    #[arg(long, value_name = "HOST", num_args = 1.., action = ArgAction::Set)]
    allowed_media_domains: Vec<String>,
    /// The most pixels in a picture that is made; memory is set aside for it [default: 4M]
    #[arg(long, value_name = "PIXELS", value_parser = flags::count)]
    max_generated_image_size: Option<usize>,
    /// How long open requests may run on after SIGTERM [default: 25]
    #[arg(long, value_name = "SECONDS")]
    shutdown_timeout: Option<u32>,
    /// Turns on /start_profile and /stop_profile, which write traces here
    #[arg(long, value_name = "FOLDER")]
    profile_dir: Option<PathBuf>,
    /// Turns on the routes with which a trainer pauses the server, frees its GPU and updates its weights
    #[arg(long)]
    enable_sleep_mode: bool,
    /// Turns on the routes that load and unload adapters; needs --enable-lora [default: VLLM_ALLOW_RUNTIME_LORA_UPDATING]
    #[arg(long)]
    allow_runtime_lora_updating: bool,
    /// Tell routers what the prefix cache holds: {"enable_kv_cache_events": true}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<EventsConfig>(text))]
    kv_events_config: Option<EventsConfig>,
    /// Compute prompts for other workers, or take theirs: {"kv_role": "kv_producer"}; needs TOKMILL_KV_SECRET
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<TransferConfig>(text))]
    kv_transfer_config: Option<TransferConfig>,
    /// Listen on no port. A node whose --node-rank is above 0 never does, and no other can do without
    #[arg(long, overrides_with = "no_headless")]
    headless: bool,
    #[arg(long, hide = true)]
    no_headless: bool,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    tls: TlsFlags,
}

impl Serve {
    pub fn run(self, line: &ArgMatches) -> Result<()> {
        let (started, mut config) = (Instant::now(), self.config()?);
        let mut stages = match &self.pipeline {
            Some(file) => pipeline::read(file, line)?,
            None => vec![Stage::alone(self.model, line)],
        };
        if let Some(index) = stages.iter().position(|stage| stage.setup.parallel.layout.nodes.own > 0) {
            return stages.swap_remove(index).setup.run_node();
        }
        ensure!(!self.headless, "--headless needs a --node-rank above 0: the first node has the server");
        let with_lora = stages.iter().map(|stage| &stage.setup).find(|setup| setup.lora.is_enabled);
        ensure!(
            with_lora.is_some() || !self.allow_runtime_lora_updating,
            "--allow-runtime-lora-updating needs --enable-lora"
        );
        let is_true = |value: String| ["1", "true"].contains(&value.trim().to_lowercase().as_str());
        if self.allow_runtime_lora_updating || std::env::var(LORA_UPDATES_VARIABLE).is_ok_and(is_true) {
            config.adapter_updates = with_lora.map(|setup| HubOptions { revision: None, ..setup.hub.clone() });
        }
        let events = self.kv_events_config.map(EventsConfig::check).transpose()?.flatten();
        let peers = self.kv_transfer_config.as_ref().map(Peers::bind).transpose()?;
        // Each connection is a file, and the usual soft limit is 1,024.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("could not raise the limit on open files, which bounds connections: {error}");
        }

        let Self { host, port, .. } = self;
        super::block_on(async move {
            let no_address = || format!("cannot listen on {host}:{port}; choose another --host or --port");
            let socket = tokmill_server::bind(&host, port).await.with_context(no_address)?;
            let mut cache_watcher = None;
            if let Some(events) = events {
                let (watcher, batches) = tokio::sync::mpsc::channel(EVENT_BATCHES);
                tokio::spawn(Publisher::open(events).await?.run(batches));
                cache_watcher = Some(watcher);
            }
            let numbered = |(stage, number)| match self.pipeline {
                Some(_) => find(stage).with_context(|| format!("stage {number}")),
                None => find(stage),
            };
            let mut models = stages.into_iter().zip(1..).map(numbered).collect::<Result<Vec<_>>>()?;
            review(line, &models)?;
            if let Some(text) = models.iter_mut().find(|model| model.other_kind().is_none()) {
                text.engine.sleep_mode = self.enable_sleep_mode;
                text.engine.transfer_bytes = self.kv_transfer_config.as_ref().map(TransferConfig::buffer_bytes);
                (text.engine.cache_watcher, text.served.peers) = (cache_watcher, peers);
            }
            let scheme = if config.tls.is_some() { "https" } else { "http" };
            let server = load::start(models, config, self.max_generated_image_size)?;
            let stop = super::signals::stop()?;
            let listener = tokmill_server::listen(socket).with_context(no_address)?;
            let info = server.stages().engines().next().map(|engine| engine.info());
            let pooled = server.stages().poolers.first().filter(|_| server.stages().chat.is_none());
            tracing::info!(
                device = info.map(|info| &info.device),
                max_model_len = pooled.map(|pooler| pooler.max_tokens).or(info.map(|info| info.max_model_len)),
                max_num_seqs = info.map(|info| info.max_num_seqs),
                max_num_batched_tokens = info.map(|info| info.max_num_batched_tokens),
                kv_pages = info.map(|info| info.pages),
                startup_ms = started.elapsed().as_millis() as u64,
                "listening on {scheme}://{}",
                listener.local_addr()?
            );
            server.serve(listener, stop).await
        })
    }

    fn config(&self) -> Result<tokmill_server::Config> {
        let mut config = tokmill_server::Config {
            api_keys: self.api_key.clone(),
            allowed_origins: self
                .allowed_origins
                .as_deref()
                .map(serde_json::from_str)
                .transpose()
                .context(r#"--allowed-origins must be a JSON list such as ["https://example.com"]"#)?,
            media_domains: self.allowed_media_domains.clone(),
            tls: self.tls.load()?,
            profile_dir: self.profile_dir.clone(),
            ..Default::default()
        };
        if config.api_keys.is_empty() {
            config.api_keys.extend(key_from_environment()?);
        }
        ensure!(config.api_keys.iter().all(|key| !key.trim().is_empty()), "--api-key is empty; give a key");
        config.drain_deadline = self.shutdown_timeout.map_or(config.drain_deadline, |s| Duration::from_secs(s.into()));
        Ok(config)
    }
}

/// An empty variable most likely stands for a secret that failed to load, so it must not open the server.
pub fn key_from_environment() -> Result<Option<String>> {
    let Some((name, key)) = KEY_VARIABLES.iter().find_map(|name| Some((name, std::env::var_os(name)?))) else {
        return Ok(None);
    };
    let key = key.to_string_lossy().into_owned();
    ensure!(!key.trim().is_empty(), "{name} is empty; give it a key, or unset it to go without one");
    Ok(Some(key))
}

fn find(Stage { setup, flags }: Stage) -> Result<Found> {
    let model = setup.find()?;
    for flag in flags.iter().filter(|flag| !flags::applies(flag, model.kind)) {
        tracing::warn!("--{flag} has no effect on {}", model.other_kind().unwrap_or_default());
    }
    Ok(model)
}

/// Of the server's own flags that none of its models can use, those that other programs would rely on are refused.
fn review(line: &ArgMatches, models: &[Found]) -> Result<()> {
    let is_unused = |flag: &str, kinds: &[Kind]| {
        line.value_source(&flag.replace('-', "_")) == Some(ValueSource::CommandLine)
            && !models.iter().any(|model| kinds.contains(&model.kind))
    };
    for flag in ["enable-sleep-mode", "kv-events-config", "kv-transfer-config"] {
        ensure!(!is_unused(flag, &[Kind::Text, Kind::Vision]), "--{flag} needs a text model");
    }
    let traceable = [Kind::Text, Kind::Vision, Kind::Whisper];
    ensure!(!is_unused("profile-dir", &traceable), "--profile-dir needs a text model or Whisper");
    for (flag, kind, verb) in
        [("allowed-media-domains", Kind::Vision, "takes"), ("max-generated-image-size", Kind::ZImage, "makes")]
    {
        if is_unused(flag, &[kind]) {
            tracing::warn!("--{flag} has no effect: no model here {verb} pictures");
        }
    }
    Ok(())
}
