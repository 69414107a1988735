//! The JSON of `--kv-events-config` and `--kv-transfer-config`. Their keys are vLLM's, where vLLM has one.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::connection::Secret;

const SECRET_VARIABLE: &str = "TOKMILL_KV_SECRET";

#[derive(Clone, Deserialize)]
#[serde(default, expecting = r#"a JSON object such as {"enable_kv_cache_events": true}"#)]
pub struct EventsConfig {
    enable_kv_cache_events: bool,
    publisher: Option<String>,
    pub(crate) endpoint: String,
    pub(crate) topic: String,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Default for EventsConfig {
    fn default() -> Self {
        Self {
            enable_kv_cache_events: false,
            publisher: None,
            // Events hold the token ids of prompts, and a subscriber needs no key.
            endpoint: "tcp://127.0.0.1:5557".into(),
            topic: String::new(),
            others: Map::new(),
        }
    }
}

impl EventsConfig {
    /// `None` if it asks for no events.
    pub fn check(self) -> Result<Option<Self>> {
        notice(&self.others, "--kv-events-config");
        let publisher = self.publisher.as_deref().unwrap_or("zmq");
        ensure!(["zmq", "null"].contains(&publisher), "the KV events' publisher is {publisher:?}; it must be zmq");
        let is_on = self.enable_kv_cache_events && publisher == "zmq";
        if !is_on {
            tracing::warn!("--kv-events-config has no effect without enable_kv_cache_events and the publisher zmq");
        }
        Ok(is_on.then_some(self))
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Role {
    #[serde(rename = "kv_producer")]
    Producer,
    #[serde(rename = "kv_consumer")]
    Consumer,
    #[serde(rename = "kv_both")]
    Both,
}

#[derive(Clone, Deserialize)]
#[serde(expecting = r#"a JSON object such as {"kv_role": "kv_producer"}"#)]
pub struct TransferConfig {
    kv_role: Role,
    kv_ip: Option<String>,
    kv_port: Option<u16>,
    kv_buffer_size: Option<f64>,
    #[serde(default)]
    kv_connector_extra_config: Extra,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Clone, Default, Deserialize)]
struct Extra {
    #[serde(default)]
    peers: Vec<String>,
    lease_seconds: Option<f64>,
    timeout_seconds: Option<f64>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// What a [`TransferConfig`] comes to.
pub(crate) struct Settings {
    /// Where it lends pages, if it does.
    pub address: Option<(String, u16)>,
    /// Whom it may ask for pages, each as `host:port`.
    pub peers: Vec<String>,
    pub secret: Secret,
    pub lease: Duration,
    pub timeout: Duration,
}

impl TransferConfig {
    /// The host memory that pages pass through.
    pub fn buffer_bytes(&self) -> usize {
        self.kv_buffer_size.unwrap_or(1e9) as usize
    }

    /// Where a producer listens.
    fn address(&self) -> (String, u16) {
        (self.kv_ip.clone().unwrap_or("127.0.0.1".into()), self.kv_port.unwrap_or(14579))
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        let Extra { peers, lease_seconds, timeout_seconds, others } = &self.kv_connector_extra_config;
        [&self.others, others].into_iter().for_each(|keys| notice(keys, "--kv-transfer-config"));
        let secret = Secret::read(SECRET_VARIABLE, "--kv-transfer-config")?;
        ensure!(
            self.kv_role != Role::Consumer || !peers.is_empty(),
            r#"a kv_consumer needs its producers: add "kv_connector_extra_config": {{"peers": ["HOST:PORT"]}}"#
        );
        for peer in peers {
            let is_address =
                peer.rsplit_once(':').is_some_and(|(host, port)| !host.contains('/') && port.parse::<u16>().is_ok());
            ensure!(is_address, "the peer {peer:?} must be HOST:PORT, with a producer's kv_port");
        }
        let seconds = |name, given: Option<f64>, usual| {
            let time = Duration::try_from_secs_f64(given.unwrap_or(usual)).ok();
            time.filter(|time| !time.is_zero() && time.as_secs() <= 86_400)
                .with_context(|| format!("{name} must be above 0 and at most 86400"))
        };
        Ok(Settings {
            address: (self.kv_role != Role::Consumer).then(|| self.address()),
            peers: if self.kv_role == Role::Producer { Vec::new() } else { peers.clone() },
            secret,
            lease: seconds("lease_seconds", *lease_seconds, 60.0)?,
            timeout: seconds("timeout_seconds", *timeout_seconds, 10.0)?,
        })
    }
}

fn notice(keys: &Map<String, Value>, flag: &str) {
    keys.keys().for_each(|key| tracing::warn!("{key:?} in {flag} has no effect"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_and_transfers_listen_on_loopback_unless_told_otherwise() {
        let events: EventsConfig = serde_json::from_str(r#"{"enable_kv_cache_events": true}"#).unwrap();
        assert_eq!(events.check().unwrap().unwrap().endpoint, "tcp://127.0.0.1:5557");
        let transfers: TransferConfig = serde_json::from_str(r#"{"kv_role": "kv_both"}"#).unwrap();
        assert_eq!(transfers.address(), ("127.0.0.1".into(), 14579));
    }
}
