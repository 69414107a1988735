//! How many ranks there are, and where.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokmill_fleet::connection::Secret;
use tokmill_program::shard::MAX_RANKS;
use tokmill_runtime::{Feature, Platform};

const SECRET_VARIABLE: &str = "TOKMILL_NODE_SECRET";
/// How long nodes wait for each other at the start. One may still be downloading the model.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(3600);

/// Ranks are numbered replica by replica, and each node has an equal run of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    /// Of one replica.
    pub ranks: usize,
    pub replicas: usize,
    pub expert_parallel: bool,
    pub nodes: Nodes,
    /// A rank has hung if it is silent, or holds a step up, for this long.
    pub timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nodes {
    pub count: usize,
    /// This one. The first has the server.
    pub own: usize,
    /// The host and port at which that waits for the others.
    pub master: (String, u16),
}

/// All that a rank is told when it starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    /// Among the ranks of all replicas.
    pub number: usize,
    pub layout: Layout,
    pub platform: String,
    pub(crate) secret: Secret,
    /// Where this node has the model and any drafter.
    pub(crate) folders: Vec<PathBuf>,
}

impl Default for Layout {
    fn default() -> Self {
        let nodes = Nodes { count: 1, own: 0, master: ("127.0.0.1".into(), 29501) };
        Self { ranks: 1, replicas: 1, expert_parallel: false, nodes, timeout: Duration::from_secs(20) }
    }
}

impl Layout {
    pub fn check(&self, platform: &dyn Platform) -> Result<()> {
        let Nodes { count, own, .. } = self.nodes;
        let sizes =
            [("--tensor-parallel-size", self.ranks), ("--data-parallel-size", self.replicas), ("--nnodes", count)];
        for (flag, size) in sizes {
            ensure!((1..=MAX_RANKS).contains(&size), "{flag} is {size}; it must be from 1 to {MAX_RANKS}");
        }
        ensure!(own < count, "--node-rank is {own}; it must be below --nnodes, which is {count}");
        ensure!(
            self.total().is_multiple_of(count),
            "--nnodes is {count}, which does not divide the {} ranks (--tensor-parallel-size times --data-parallel-size)",
            self.total()
        );
        if self.ranks > 1 {
            Feature::Ranks.require(platform)?;
        }
        self.secret().map(drop)
    }

    /// The ranks of all replicas.
    pub fn total(&self) -> usize {
        self.ranks * self.replicas
    }

    /// The numbers of this node's ranks.
    pub(crate) fn local(&self) -> Range<usize> {
        let each = self.total() / self.nodes.count;
        self.nodes.own * each..(self.nodes.own + 1) * each
    }

    /// On one node, no one but the server and its children needs to know it.
    pub(crate) fn secret(&self) -> Result<Secret> {
        if self.nodes.count == 1 { Ok(Secret::random()) } else { Secret::read(SECRET_VARIABLE, "--nnodes") }
    }

    /// Of a rank, for messages.
    pub(crate) fn name(&self, number: usize) -> String {
        let node = number / self.local().len();
        if self.nodes.count == 1 { format!("rank {number}") } else { format!("rank {number} (on node {node})") }
    }
}

/// The flags that all nodes must have alike.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { ranks, replicas, nodes, .. } = self;
        write!(f, "--tensor-parallel-size {ranks} --data-parallel-size {replicas} --nnodes {}", nodes.count)
    }
}
