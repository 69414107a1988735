//! All that decides the bytes of a page. Two engines can share pages if they agree on it.

use std::sync::Arc;

use tokmill_program::{Head, Program};
use tokmill_runtime::{Device, Options, Platform};

use crate::error::lock;
use crate::state::{Shared, Status};

/// It follows the engine's weights, and does not keep the engine alive.
#[derive(Clone)]
pub struct Identity {
    pub page_bytes: usize,
    pub(crate) fixed: Vec<(&'static str, String)>,
    pub(crate) shared: Arc<Shared>,
}

impl Identity {
    pub fn parts(&self) -> Vec<(&'static str, String)> {
        let Status { digest, weight_version, .. } = lock(&self.shared.status).clone();
        let weights = [("weight version", weight_version.to_string()), ("model", digest.unwrap_or_default())];
        [&self.fixed[..], &weights].concat()
    }
}

pub(crate) fn fixed(
    platform: &dyn Platform,
    device: &Device,
    options: &Options,
    program: &Program,
    ranks: usize,
) -> Vec<(&'static str, String)> {
    let policies = options.sparsity.policies.iter().map(|policy| (policy.graph.nodes(), &policy.fields));
    let fields = format!("{:?}", (policies.collect::<Vec<_>>(), options.sparsity.layers(program)));
    vec![
        ("release", env!("CARGO_PKG_VERSION").into()),
        ("kernel path", format!("{} {}", platform.name(), device.kernels)),
        ("number of ranks", ranks.to_string()),
        ("quantization", format!("{:?}", options.weights)),
        ("KV type", format!("{:?}", options.kv)),
        ("list of cache groups", format!("{:?}", options.caches(program).groups)),
        ("set of sparse policies", blake3::hash(fields.as_bytes()).to_hex()[..16].into()),
        ("record of experts", options.routing(program).is_some().to_string()),
        ("draft head's state width", options.head().map_or(0, Head::state_width).to_string()),
    ]
}
