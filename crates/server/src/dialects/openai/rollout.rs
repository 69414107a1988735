//! What a trainer reads from a finished choice: which weights drew its tokens, and which experts they went to.

use std::ops::Range;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use tokmill_engine::Routing;
use tokmill_frontend::{Output, Reply};

#[derive(Default, Serialize)]
pub struct Rollout {
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<String>,
}

impl Rollout {
    /// Empty unless the output ends its choice.
    pub fn of(reply: &Reply, output: &Output, with_versions: bool) -> Self {
        let (record, info) = (reply.record(output.choice), reply.frontend.engine().info());
        if output.finish.is_none() {
            return Self::default();
        }
        let range = |(version, tokens): &(Arc<str>, Range<usize>)| json!({"version": &**version, "start": tokens.start, "end": tokens.end});
        let routing = info.routing.filter(|_| !record.experts.is_empty());
        Self {
            weight_versions: (with_versions || info.sleep_mode).then(|| record.versions.iter().map(range).collect()),
            routed_experts: routing.map(|routing| BASE64_STANDARD.encode(npy(&record.experts, routing))),
        }
    }
}

/// NumPy's file format, version 1.0, as vLLM sends it.
fn npy(experts: &[u16], routing @ Routing { layers, top_k, .. }: Routing) -> Vec<u8> {
    let (tokens, size) = (experts.len() / routing.width(), if routing.experts <= 256 { 1 } else { 2 });
    let header = format!("{{'descr': '<u{size}', 'fortran_order': False, 'shape': ({tokens}, {layers}, {top_k})}}");
    // With the ten bytes before it, the header fills 128.
    let mut file = [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes()].concat();
    file.extend(experts.iter().flat_map(|expert| expert.to_le_bytes().into_iter().take(size)));
    file
}
