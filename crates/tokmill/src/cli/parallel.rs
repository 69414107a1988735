//! The flags for several devices and hosts, and the command that a rank's process runs.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use tokmill_ranks::{Layout, Nodes};

use crate::load::ParallelSetup;
use crate::platform::PLATFORMS;

#[derive(Args)]
#[command(next_help_heading = "Several devices")]
pub struct ParallelFlags {
    /// Spread the model over this many devices. No reply changes
    #[arg(long, value_name = "N", default_value_t = Layout::default().ranks)]
    tensor_parallel_size: usize,
    /// Give each of those some experts whole, and not some rows of all
    #[arg(long, overrides_with = "no_enable_expert_parallel")]
    enable_expert_parallel: bool,
    #[arg(long, hide = true)]
    no_enable_expert_parallel: bool,
    /// Serve this many copies of the model, each on devices of its own
    #[arg(long, value_name = "N", default_value_t = Layout::default().replicas)]
    data_parallel_size: usize,
    /// The hosts that have those devices, in equal numbers; several need TOKMILL_NODE_SECRET
    #[arg(long, value_name = "N", default_value_t = Layout::default().nodes.count)]
    nnodes: usize,
    /// Which of them this is. The first has the server, and the others run `serve` to join it
    #[arg(long, value_name = "N", default_value_t = Layout::default().nodes.own)]
    node_rank: usize,
    /// Where the first host waits for the others
    #[arg(long, value_name = "HOST", default_value_t = Layout::default().nodes.master.0)]
    master_addr: String,
    /// Its port
    #[arg(long, value_name = "PORT", default_value_t = Layout::default().nodes.master.1)]
    master_port: u16,
    /// A device that is silent, or holds a step up, for this long has hung
    #[arg(long, value_name = "SECONDS", default_value_t = Layout::default().timeout.as_secs())]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    distributed_timeout_seconds: u64,
}

impl ParallelFlags {
    pub fn setup(self) -> ParallelSetup {
        let layout = Layout {
            ranks: self.tensor_parallel_size,
            replicas: self.data_parallel_size,
            expert_parallel: self.enable_expert_parallel,
            nodes: Nodes { count: self.nnodes, own: self.node_rank, master: (self.master_addr, self.master_port) },
            timeout: Duration::from_secs(self.distributed_timeout_seconds),
        };
        let launcher = super::LAUNCHER.get().cloned().unwrap_or_default();
        ParallelSetup { layout, launcher, rank_arguments: [vec!["rank".into()], super::log::flags()].concat() }
    }
}

/// `tokmill rank`.
pub fn run_rank() -> Result<()> {
    let assignment = tokmill_ranks::read_assignment()?;
    let platform = PLATFORMS.all().into_iter().find(|platform| platform.name() == assignment.platform);
    let platform = platform.context("this program lacks the server's platform")?;
    tokmill_ranks::with_pulse(|| tokmill_ranks::run_rank(platform, assignment))
}
