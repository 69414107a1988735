//! `tokmill serve`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args};
use tokio::signal::unix::{SignalKind, signal};
use tokmill_fleet::{EventsConfig, Peers, Publisher, TransferConfig};

use super::flags::ModelFlags;

/// The variables that hold a key when the flag is absent, in order.
const KEY_VARIABLES: [&str; 2] = ["TOKMILL_API_KEY", "VLLM_API_KEY"];

/// Batches of KV events that may wait to be sent. There is one for each step that changes the cache.
const EVENT_BATCHES: usize = 1024;

#[derive(Args)]
pub struct Serve {
    /// The address to listen on; 0.0.0.0 serves other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 picks a free port, which the log shows
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Require one of these keys on all routes but /health and /metrics [default: TOKMILL_API_KEY or VLLM_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1.., action = ArgAction::Set)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// The web origins that may call the server, as a JSON list
    #[arg(long, value_name = "JSON", default_value = r#"["*"]"#)]
    allowed_origins: String,
    /// How long open requests may run on after SIGTERM [default: 25]
    #[arg(long, value_name = "SECONDS")]
    shutdown_timeout: Option<u32>,
    /// Turns on /start_profile and /stop_profile, which write traces here
    #[arg(long, value_name = "FOLDER")]
    profile_dir: Option<PathBuf>,
    /// Turns on the routes with which a trainer pauses the server, frees its GPU and updates its weights
    #[arg(long)]
    enable_sleep_mode: bool,
    /// Tell routers what the prefix cache holds: {"enable_kv_cache_events": true, "endpoint": "tcp://*:5557"}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<EventsConfig>(text))]
    kv_events_config: Option<EventsConfig>,
    /// Compute prompts for other workers, or take theirs: {"kv_role": "kv_producer"}; needs TOKMILL_KV_SECRET
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<TransferConfig>(text))]
    kv_transfer_config: Option<TransferConfig>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let started = Instant::now();
        let mut setup = self.model.setup();
        setup.engine.sleep_mode = self.enable_sleep_mode;
        setup.engine.transfer_bytes = self.kv_transfer_config.as_ref().map(TransferConfig::buffer_bytes);
        let events = self.kv_events_config.map(EventsConfig::check).transpose()?.flatten();
        let config = &mut setup.server;
        config.peers = self.kv_transfer_config.as_ref().map(Peers::bind).transpose()?;
        config.api_keys = self.api_key;
        if config.api_keys.is_empty() {
            let key = KEY_VARIABLES.iter().filter_map(std::env::var_os).find(|key| !key.is_empty());
            config.api_keys.extend(key.map(|key| key.to_string_lossy().into_owned()));
        }
        config.allowed_origins = serde_json::from_str(&self.allowed_origins)
            .context(r#"--allowed-origins must be a JSON list such as ["https://example.com"]"#)?;
        config.profile_dir = self.profile_dir;
        config.drain_deadline = self.shutdown_timeout.map_or(config.drain_deadline, |s| Duration::from_secs(s.into()));
        // Each connection is a file, and the usual soft limit is 1,024.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("could not raise the limit on open files, which bounds connections: {error}");
        }

        let Self { host, port, .. } = self;
        super::block_on(async move {
            let no_address = || format!("cannot listen on {host}:{port}; choose another --host or --port");
            let socket = tokmill_server::bind(&host, port).await.with_context(no_address)?;
            if let Some(events) = events {
                let (watcher, batches) = tokio::sync::mpsc::channel(EVENT_BATCHES);
                tokio::spawn(Publisher::open(events).await?.run(batches));
                setup.engine.cache_watcher = Some(watcher);
            }
            let server = setup.load()?;
            let stop = stop_signal()?;
            let listener = tokmill_server::listen(socket).with_context(no_address)?;
            let info = server.engine().info();
            tracing::info!(
                device = info.device,
                max_model_len = info.max_model_len,
                max_num_seqs = info.max_num_seqs,
                max_num_batched_tokens = info.max_num_batched_tokens,
                kv_pages = info.pages,
                startup_ms = started.elapsed().as_millis() as u64,
                "listening on http://{}",
                listener.local_addr()?
            );
            server.serve(listener, stop).await
        })
    }
}

/// Resolves at the first SIGTERM or SIGINT. A second one ends the process at once.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut next = async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    Ok(async move {
        next().await;
        tokio::spawn(async move {
            next().await;
            tracing::warn!("stopped by a second signal");
            std::process::exit(1);
        });
    })
}
