//! What the server sees of transfers: `kv_transfer_params` on the way in, and on the way out.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokmill_engine::{Engine, Generation, Identity, Prefill, Request};

use crate::TransferConfig;
use crate::config::Settings;
use crate::lend::Leases;
use crate::wire::random;

/// Each transfer has a thread. Past this many, a worker computes prompts itself and turns borrowers away.
const MOST_THREADS: usize = 1024;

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
    pub(crate) settings: Settings,
    pub(crate) id: String,
    identity: OnceLock<Identity>,
    pub(crate) leases: Leases,
    /// The worker that last answered at each address.
    pub(crate) known: Mutex<HashMap<SocketAddr, String>>,
    pub(crate) failures: AtomicU64,
    /// Each thread holds a clone.
    threads: Arc<()>,
    listener: Mutex<Option<TcpListener>>,
}

pub(crate) fn fresh_name() -> String {
    blake3::Hash::from(random()).to_hex()[..32].into()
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
        let (identity, leases, known, failures, threads) = Default::default();
        Ok(Arc::new(Self { settings, id: fresh_name(), identity, leases, known, failures, threads, listener }))
    }

    /// Starts to lend. Its threads last as long as the process.
    pub fn start(self: &Arc<Self>, engine: &Engine) -> Result<()> {
        let identity = engine.identity().context("the engine has no room for transfers")?;
        self.identity.get_or_init(|| identity.clone());
        let Some(listener) = self.listener.lock().expect("no holder panics").take() else { return Ok(()) };
        tracing::info!("lending pages at {}", listener.local_addr()?);
        self.spawn("kv-listen", move |peers| peers.listen(&listener));
        self.spawn("kv-leases", |peers| peers.leases.expire());
        Ok(())
    }

    /// Transfers that ended with the prompt being computed here.
    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// Arranges the transfer of a request's prompt, which is the one at `index`. With the result, it is to be lent.
    pub fn prepare(self: &Arc<Self>, handover: &Handover, index: usize, request: &mut Request) -> Option<Terms> {
        if handover.do_remote_decode == Some(true) && self.settings.address.is_some() {
            request.prefill = Prefill::ForAnother;
            return Some(Terms(digest(request)));
        }
        let wanted = handover.do_remote_prefill == Some(true) && !self.settings.peers.is_empty();
        let lender = handover.remote_engine_id.clone().filter(|_| wanted)?;
        let (lease, prompt) = (handover.remote_leases.as_ref()?.get(index)?.clone(), digest(request));
        let (source, fetches) = std::sync::mpsc::channel();
        request.prefill = Prefill::Elsewhere(source);
        self.spawn("kv-pull", move |peers| peers.pull(&lender, lease, prompt, &fetches));
        None
    }

    /// Starts the clock on the lease of a request that has ended.
    pub fn grant(&self, Terms(prompt): Terms, generation: &mut Generation) -> Option<Voucher> {
        Some(Voucher(self.leases.add(generation.take_lease()?, prompt, self.settings.lease)))
    }

    /// What the worker that decodes must be told.
    pub fn handover(&self, vouchers: &[Voucher]) -> Handover {
        Handover {
            do_remote_decode: Some(false),
            do_remote_prefill: Some(true),
            remote_engine_id: Some(self.id.clone()),
            remote_leases: Some(vouchers.iter().map(|voucher| voucher.0.clone()).collect()),
        }
    }

    pub(crate) fn identity(&self) -> &Identity {
        self.identity.get().expect("it has been started")
    }

    /// Work that gets no thread is dropped, which ends its transfer.
    pub(crate) fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let (peers, counted) = (self.clone(), self.threads.clone());
        let has_room = Arc::strong_count(&counted) <= MOST_THREADS;
        let run = move || (work(&peers), drop(counted));
        if !has_room || std::thread::Builder::new().name(name.into()).spawn(run).is_err() {
            tracing::warn!("a transfer was given up, as too many are under way");
        }
    }
}
