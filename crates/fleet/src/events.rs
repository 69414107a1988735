//! Publishes what enters and leaves the prefix cache over ZeroMQ, in vLLM's format.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt};
use serde::Serialize;
use tokio::sync::mpsc::Receiver;
use tokmill_engine::{CacheChange, PAGE_TOKENS, TokenId};
use zeromq::{Endpoint, PubSocket, Socket, SocketEvent, SocketSend, ZmqMessage};

use crate::config::EventsConfig;

const MEDIUM: &str = "GPU";
/// How long one try to reach a subscriber may hold up the events.
const CONNECT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "type")]
enum Event {
    BlockStored {
        block_hashes: Vec<u64>,
        parent_block_hash: Option<u64>,
        token_ids: Vec<TokenId>,
        block_size: usize,
        lora_id: Option<u64>,
        medium: &'static str,
        lora_name: Option<String>,
    },
    BlockRemoved {
        block_hashes: Vec<u64>,
        medium: &'static str,
    },
    AllBlocksCleared,
}

/// A run of pages that follow each other is one event, and so is a run of removals.
fn merge(changes: Vec<CacheChange>) -> Vec<Event> {
    let mut events = Vec::new();
    for change in changes {
        match (change, events.last_mut()) {
            (
                CacheChange::Stored { hash, parent, tokens, adapter },
                Some(Event::BlockStored { block_hashes, token_ids, lora_id, .. }),
            ) if parent == block_hashes.last().copied() && adapter.as_ref().map(|(id, _)| *id) == *lora_id => {
                block_hashes.push(hash);
                token_ids.extend(tokens);
            }
            (CacheChange::Stored { hash, parent, tokens, adapter }, _) => events.push(Event::BlockStored {
                block_hashes: vec![hash],
                parent_block_hash: parent,
                token_ids: tokens.into(),
                block_size: PAGE_TOKENS,
                lora_id: adapter.as_ref().map(|(id, _)| *id),
                medium: MEDIUM,
                lora_name: adapter.map(|(_, name)| name.to_string()),
            }),
            (CacheChange::Removed(hash), Some(Event::BlockRemoved { block_hashes, .. })) => block_hashes.push(hash),
            (CacheChange::Removed(hash), _) => {
                events.push(Event::BlockRemoved { block_hashes: vec![hash], medium: MEDIUM })
            }
            (CacheChange::Cleared, _) => events.push(Event::AllBlocksCleared),
        }
    }
    events
}

pub struct Publisher {
    socket: PubSocket,
    topic: String,
    /// The subscriber to connect to. Without one, subscribers connect to us.
    subscriber: Option<String>,
}

impl Publisher {
    /// It listens on an endpoint whose host is `*`, loopback or unspecified, and connects to any other.
    pub async fn open(EventsConfig { endpoint: given, topic, .. }: EventsConfig) -> Result<Self> {
        let mut socket = PubSocket::new();
        let endpoint = given.replace("//*:", "//0.0.0.0:");
        let unusable =
            || format!("cannot publish KV events at {given:?}; give tcp://*:PORT with a free port, or tcp://HOST:PORT");
        let address =
            endpoint.strip_prefix("tcp://").filter(|_| endpoint.parse::<Endpoint>().is_ok()).with_context(unusable)?;
        if !address.parse().is_ok_and(|own: SocketAddr| own.ip().is_loopback() || own.ip().is_unspecified()) {
            return Ok(Self { socket, topic, subscriber: Some(endpoint) });
        }
        let bound = socket.bind(&endpoint).await.with_context(unusable)?;
        tracing::info!("publishing KV events at {bound}");
        Ok(Self { socket, topic, subscriber: None })
    }

    /// Runs until the engine stops. Batches keep their numbers, so a subscriber can tell when it has missed one.
    pub async fn run(mut self, mut batches: Receiver<(u64, Vec<CacheChange>)>) {
        let mut monitor = self.socket.monitor();
        let mut is_connected = false;
        while let Some((number, changes)) = batches.recv().await {
            while let Some(Some(event)) = monitor.next().now_or_never() {
                is_connected &= !matches!(event, SocketEvent::Disconnected(_));
            }
            if let Some(subscriber) = self.subscriber.as_ref().filter(|_| !is_connected) {
                is_connected =
                    matches!(tokio::time::timeout(CONNECT, self.socket.connect(subscriber)).await, Ok(Ok(())));
            }
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
            let mut message = ZmqMessage::from(self.topic.as_str());
            message.push_back(number.to_be_bytes().to_vec().into());
            message
                .push_back(rmp_serde::to_vec_named(&(now, merge(changes), 0)).expect("events are plain data").into());
            if let Err(error) = self.socket.send(message).await {
                tracing::warn!("KV events were not sent: {error}");
            }
        }
    }
}
