//! What the server sees of transfers: `kv_transfer_params` on the way in, and on the way out.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokmill_engine::{Engine, Generation, Prefill, Request};

use super::consumer::Consumer;
use super::producer::Producer;
use super::worker::Worker;
use crate::config::TransferConfig;

/// A router asks one worker for `do_remote_decode`, and passes on what that answers to another. It names no address:
/// the second worker finds the first among its own peers.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Handover {
    do_remote_decode: Option<bool>,
    do_remote_prefill: Option<bool>,
    remote_engine_id: Option<String>,
    /// One for each prompt.
    remote_leases: Option<Vec<String>>,
}

/// What a lease on a request's prompt will need.
pub struct Terms(String);

/// The name of a lease that has been granted.
pub struct Voucher(String);

pub struct Peers {
    worker: Arc<Worker>,
    producer: Arc<Producer>,
    consumer: Arc<Consumer>,
    /// Until the engine has started.
    listener: Mutex<Option<TcpListener>>,
}

/// Pages are the same only for the same tokens and tenant.
fn digest(request: &Request) -> String {
    blake3::hash(&serde_json::to_vec(&(&request.prompt, &request.cache_salt)).expect("plain data")).to_string()
}

impl Peers {
    /// Takes its port at once, so that a mistake shows before the weights load.
    pub fn bind(config: &TransferConfig) -> Result<Arc<Self>> {
        let settings = config.settings()?;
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
    pub fn prepare(&self, handover: &Handover, index: usize, request: &mut Request) -> Option<Terms> {
        if handover.do_remote_decode == Some(true) && self.worker.settings.address.is_some() {
            request.prefill = Prefill::ForAnother;
            return Some(Terms(digest(request)));
        }
        let wanted = handover.do_remote_prefill == Some(true) && !self.worker.settings.peers.is_empty();
        let producer = handover.remote_engine_id.clone().filter(|_| wanted)?;
        let lease = handover.remote_leases.as_ref()?.get(index)?.clone();
        let prompt = digest(request);
        let (source, fetches) = std::sync::mpsc::channel();
        request.prefill = Prefill::Elsewhere(source);
        let consumer = self.consumer.clone();
        self.worker.spawn("kv-pull", move || consumer.pull(&producer, lease, prompt, &fetches));
        None
    }

    /// Starts the clock on the lease of a request that has ended.
    pub fn grant(&self, Terms(prompt): Terms, generation: &mut Generation) -> Option<Voucher> {
        Some(Voucher(self.producer.grant(generation.take_lease()?, prompt)))
    }

    /// What the worker that decodes must be told.
    pub fn handover(&self, vouchers: &[Voucher]) -> Handover {
        Handover {
            do_remote_decode: Some(false),
            do_remote_prefill: Some(true),
            remote_engine_id: Some(self.worker.id.clone()),
            remote_leases: Some(vouchers.iter().map(|voucher| voucher.0.clone()).collect()),
        }
    }
}
