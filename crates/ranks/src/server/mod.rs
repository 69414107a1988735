//! The server's side. Each file imports only from those below it.
//!
//! | File | Job |
//! |---|---|
//! | This one | The platform |
//! | `runner`, `slots` | A replica's ranks as one runner, and their host memory as one set of slots |
//! | `sharder` | Makes each rank's programs |
//! | `join` | Starts the ranks, and waits until all have called |
//! | `replica` | Sends orders to a replica's ranks, and waits for their answers |
//! | `watch` | Ends every rank when one fails |

mod join;
mod replica;
mod runner;
mod sharder;
mod slots;
mod watch;

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Result, anyhow};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Batching, Device, Encoder, Feature, Fusion, Options, Platform, Runner, StatePages, Unavailable};

use self::replica::Replica;
use self::runner::RanksRunner;
use self::sharder::Sharder;
use crate::layout::Layout;
use crate::processes::Launch;

/// Several devices of one platform. Each `compile` takes the next replica. Encoders run in this process, on the first device.
pub struct Ranks {
    platform: &'static dyn Platform,
    layout: Layout,
    launch: Launch,
    checkpoints: Vec<PathBuf>,
    /// All replicas start with the first `compile`. If that fails, the later ones get its error.
    unused: Mutex<Result<Vec<Replica>, String>>,
}

impl Ranks {
    /// `checkpoints` are those of the model and of any drafter, which other nodes may have at other paths.
    pub fn new(
        platform: &'static dyn Platform,
        layout: Layout,
        launch: Launch,
        checkpoints: Vec<PathBuf>,
    ) -> Result<Self> {
        layout.check(platform)?;
        Ok(Self { platform, layout, launch, checkpoints, unused: Mutex::new(Ok(Vec::new())) })
    }

    fn first_shard(&self, program: &Program, options: &Options) -> (Program, Options) {
        Sharder::new(&self.layout, program, options).with_options(0, program, options)
    }
}

impl Platform for Ranks {
    fn name(&self) -> &'static str {
        self.platform.name()
    }

    fn features(&self) -> Vec<Feature> {
        self.platform.features()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        let device = self.platform.probe()?;
        let Layout { ranks, replicas, .. } = self.layout;
        Ok(Device { description: format!("{}, ranks: {ranks}, replicas: {replicas}", device.description), ..device })
    }

    fn batching(&self, device: &Device, program: &Program) -> Batching {
        self.platform.batching(device, program)
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let mut unused = self.unused.lock().expect("no start panics");
        if unused.as_ref().is_ok_and(Vec::is_empty) {
            let started = join::start(self.platform, &self.layout, &self.launch, &self.checkpoints);
            *unused = started.map_err(|error| format!("{error:#}"));
        }
        let replica = unused.as_mut().map_err(|error| anyhow!("{error}"))?.remove(0);
        drop(unused);
        Ok(Box::new(RanksRunner::compile(replica, Sharder::new(&self.layout, program, options), program, options)?))
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        self.platform.compile_encoder(program, largest, fusion)
    }

    fn state_pages(&self, program: &Program, options: &Options) -> Result<StatePages> {
        if !program.is_recurrent() {
            return Ok(StatePages::default());
        }
        let (shard, options) = self.first_shard(program, options);
        self.platform.state_pages(&shard, &options)
    }

    /// What the first device holds.
    fn runner_bytes(&self, program: &Program, options: &Options, pages: usize) -> Result<u64> {
        let (shard, options) = self.first_shard(program, options);
        let sharers = if self.uses_host_memory() { self.layout.local().len() } else { 1 };
        Ok(self.platform.runner_bytes(&shard, &options, pages)? * sharers as u64)
    }

    fn encoder_bytes(&self, program: &Program, largest: &Extent) -> Result<u64> {
        self.platform.encoder_bytes(program, largest)
    }

    fn uses_host_memory(&self) -> bool {
        self.platform.uses_host_memory()
    }
}
