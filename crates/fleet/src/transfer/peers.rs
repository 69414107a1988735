//! What the server sees of transfers: `kv_transfer_params` on the way in, and on the way out.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokmill_engine::{Engine, Generation, Prefill, Request};

use super::consumer::Consumer;
use super::producer::Producer;
use super::worker::Worker;
use crate::config::{Settings, TransferConfig};

/// A router asks one worker for `do_remote_decode`, and passes on what that answers to another. It names no address:
/// the second worker finds the first among its own peers.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KvTransferParams {
    do_remote_decode: Option<bool>,
    do_remote_prefill: Option<bool>,
    remote_engine_id: Option<String>,
    /// One for each prompt.
    remote_leases: Option<Vec<String>>,
}

/// Of a prompt's tokens, salt and adapter. A lease is only good for the same prompt.
pub struct PromptHash(String);

/// Names a lease that has been granted.
pub struct LeaseId(String);

pub struct Peers {
    worker: Arc<Worker>,
    producer: Arc<Producer>,
    consumer: Arc<Consumer>,
    /// Until the engine has started.
    listener: Mutex<Option<TcpListener>>,
}

/// Of the tokens, `cache_salt` and adapter. The tenant is left out: it changes no byte of a page, and only the client
/// that asked for a lease learns its name.
fn digest(request: &Request) -> String {
    let prompt = serde_json::to_vec(&(&request.prompt, &request.cache_salt)).expect("plain data");
    let adapter = request.adapter.as_ref().map_or(&[][..], |adapter| &adapter.weights.digest);
    blake3::Hasher::new().update(&prompt).update(adapter).finalize().to_string()
}

impl Peers {
    /// Takes its port at once, so that a mistake shows before the weights load.
    pub fn bind(config: &TransferConfig) -> Result<Arc<Self>> {
        Self::with_settings(config.settings()?)
    }

    fn with_settings(settings: Settings) -> Result<Arc<Self>> {
        let bind = |address @ (ip, port): &(String, u16)| {
            TcpListener::bind(address)
                .with_context(|| format!("cannot lend pages at {ip}:{port}; choose another kv_ip or kv_port"))
        };
        let listener = settings.address.as_ref().map(bind).transpose()?.into();
        let worker = Arc::new(Worker::new(settings));
        let producer = Arc::new(Producer::new(worker.clone()));
        let consumer = Arc::new(Consumer::new(worker.clone()));
        Ok(Arc::new(Self { worker, producer, consumer, listener }))
    }

    /// Starts to lend. Its threads last as long as the process.
    pub fn start(&self, engine: &Engine) -> Result<()> {
        let identity = engine.identity().context("the engine has no room for transfers")?;
        self.worker.set_identity(identity);
        let Some(listener) = self.listener.lock().expect("no holder panics").take() else { return Ok(()) };
        tracing::info!("lending pages at {}", listener.local_addr()?);
        self.producer.start(listener);
        Ok(())
    }

    /// Transfers that ended with the prompt being computed here.
    pub fn failures(&self) -> u64 {
        self.consumer.failures()
    }

    /// Arranges the transfer of a request's prompt, which is the one at `index`. With the result, it is to be lent.
    pub fn prepare(&self, params: &KvTransferParams, index: usize, request: &mut Request) -> Option<PromptHash> {
        if params.do_remote_decode == Some(true) && self.worker.settings.address.is_some() {
            request.prefill = Prefill::ForAnother;
            return Some(PromptHash(digest(request)));
        }
        let wanted = params.do_remote_prefill == Some(true) && !self.worker.settings.peers.is_empty();
        let producer = params.remote_engine_id.clone().filter(|_| wanted)?;
        let lease = params.remote_leases.as_ref()?.get(index)?.clone();
        let prompt = digest(request);
        let (source, fetches) = std::sync::mpsc::channel();
        request.prefill = Prefill::Elsewhere(source);
        let consumer = self.consumer.clone();
        self.worker.spawn("kv-pull", move || consumer.pull(&producer, lease, prompt, &fetches));
        None
    }

    /// Starts the clock on the lease of a request that has ended.
    pub fn grant(&self, PromptHash(prompt): PromptHash, generation: &mut Generation) -> Option<LeaseId> {
        Some(LeaseId(self.producer.grant(generation.take_lease()?, prompt)))
    }

    /// What the worker that decodes must be told.
    pub fn kv_transfer_params(&self, lease_ids: &[LeaseId]) -> KvTransferParams {
        KvTransferParams {
            do_remote_decode: Some(false),
            do_remote_prefill: Some(true),
            remote_engine_id: Some(self.worker.id.clone()),
            remote_leases: Some(lease_ids.iter().map(|id| id.0.clone()).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use serde_json::{Value, json};
    use tokmill_engine::{Config, Delta};
    use tokmill_models::testing::Tiny;
    use tokmill_runtime::Interpreter;

    use super::*;
    use crate::connection::Secret;

    /// A model with a full layer and a sliding one.
    fn write_model(folder: &Path) {
        Tiny::default().write(folder).unwrap();
        let file = folder.join("config.json");
        let mut config: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        config["model_type"] = json!("mistral");
        config["sliding_window"] = json!(24);
        config["layer_types"] = json!(["full_attention", "sliding_attention"]);
        std::fs::write(file, config.to_string()).unwrap();
    }

    /// It is a producer if it has no peers. Returns where it listens, as the peers of a consumer.
    fn start(folder: &Path, peers: Vec<String>, key: u8) -> (Engine, Arc<Peers>, Vec<String>) {
        let address = peers.is_empty().then(|| ("127.0.0.1".into(), 0));
        let minute = Duration::from_secs(60);
        let secret = Secret { key: [key; 32], name: "secret".into() };
        let settings = Settings { address, peers, secret, lease: minute, timeout: minute };
        let peers = Peers::with_settings(settings).unwrap();
        let listening = peers.listener.lock().unwrap().iter().map(|it| it.local_addr().unwrap().to_string()).collect();
        // Room for a few pages, so that a transfer takes several rounds.
        let config = Config { transfer_bytes: Some(64 << 10), ..Config::default() };
        let engine = Engine::start(folder, &Interpreter, &config).unwrap();
        peers.start(&engine).unwrap();
        (engine, peers, listening)
    }

    fn deltas(generation: &mut Generation) -> Vec<Delta> {
        std::iter::from_fn(|| generation.blocking_next()).map(Result::unwrap).collect()
    }

    #[test]
    fn a_consumer_gets_the_producers_pages_only_with_its_secret_and_the_same_reply_either_way() {
        let folder = tempfile::tempdir().unwrap();
        write_model(folder.path());
        let (producer_engine, producer, address) = start(folder.path(), Vec::new(), 1);
        let request = Request {
            prompt: (0..100).collect(),
            max_tokens: Some(3),
            seed: Some(1),
            logprobs: Some(1),
            ..Request::default()
        };
        for (key, cached_tokens) in [(1, 96), (2, 0)] {
            let mut prefill = request.clone();
            let asked = KvTransferParams { do_remote_decode: Some(true), ..KvTransferParams::default() };
            let hash = producer.prepare(&asked, 0, &mut prefill).unwrap();
            let mut generation = producer_engine.submit(prefill).unwrap();
            let expected = deltas(&mut generation);
            let params = producer.kv_transfer_params(&[producer.grant(hash, &mut generation).unwrap()]);

            let (consumer_engine, consumer, _) = start(folder.path(), address.clone(), key);
            let mut decode = request.clone();
            consumer.prepare(&params, 0, &mut decode);
            let mut generation = consumer_engine.submit(decode).unwrap();
            assert_eq!(deltas(&mut generation), expected);
            assert_eq!(generation.usage().cached_tokens, cached_tokens);
        }
    }
}
