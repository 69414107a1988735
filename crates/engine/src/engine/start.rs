//! Compiles a model, and starts a step loop for each replica.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::Result;
use tokmill_program::Head;
use tokmill_runtime::{Cost, Platform, Runner};
use tokmill_scheduler::Scheduler;
use tokmill_text::GrammarCompiler;

use super::handle::{Engine, Inner};
use super::prepared::Prepared;
use super::replicas::{Replica, Replicas};
use crate::error::catch_panic;
use crate::guided::Masks;
use crate::identity::{self, Identity};
use crate::settings::{Config, Info};
use crate::state::{Shared, Status};
use crate::step_loop::{Command, Controller, RequestTracker, StepLoop, StepLoopHandle};
use crate::transfer::{Link, Transfers};

/// It holds the scores of about 300,000 prompt tokens with one alternative each, or 130,000 with twenty.
const SCORE_CACHE_BYTES: usize = 32 << 20;

impl Engine {
    /// Loads the checkpoint in a folder or a GGUF file, compiles it, and starts the step loop.
    pub fn start(path: &Path, platform: &dyn Platform, config: &Config) -> Result<Self> {
        Self::compile(Prepared::new(path, platform, config)?, platform)
    }

    pub fn compile(mut prepared: Prepared, platform: &dyn Platform) -> Result<Self> {
        prepared.fit_head(platform)?;
        let runners = prepared.compile_runners(platform)?;
        let info = prepared.info(runners.iter().map(|runner| runner.pages()).min().unwrap_or(0))?;
        let Prepared { model, options, config, .. } = &prepared;
        let digest = config.transfer_bytes.map(|_| model.checkpoint.digest(&model.program));
        for (program, _) in options.programs(&model.program) {
            tokmill_models::check_unchanged(program)?;
        }
        options.head().into_iter().flat_map(Head::programs).try_for_each(tokmill_models::check_unchanged)?;

        let status = Status { digest, ..Status::default() };
        let mut replicas = Vec::new();
        for runner in runners {
            replicas.push(prepared.start_replica(runner, platform, &info, status.clone())?);
        }
        let Prepared { tokenizer, options, config, adapters, .. } = prepared;
        Ok(Self(Arc::new(Inner {
            replicas: Replicas::new(replicas, info.pages),
            seed: config.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            requests: AtomicU64::new(0),
            sparsity: options.sparsity,
            tokenizer,
            config,
            info,
            adapters,
        })))
    }
}

impl Prepared {
    /// One for each replica, all at once.
    fn compile_runners(&self, platform: &dyn Platform) -> Result<Vec<Box<dyn Runner>>> {
        let compile = || platform.compile(&self.model.program, &self.options);
        thread::scope(|scope| {
            let others: Vec<_> = (1..self.config.replicas).map(|_| scope.spawn(|| catch_panic(compile))).collect();
            let others = others.into_iter().map(|other| other.join().expect("panics are caught"));
            [compile()].into_iter().chain(others).collect()
        })
    }

    /// The first takes the companion.
    fn start_replica(
        &mut self,
        mut runner: Box<dyn Runner>,
        platform: &dyn Platform,
        info: &Info,
        status: Status,
    ) -> Result<Replica> {
        let companion = self.companion.take();
        let Self { model, tokenizer, device, options, config, adapters, .. } = &*self;
        let mut scheduler = self.scheduler(runner.pages());
        let slots = config.add_slots(&mut *runner, &mut scheduler)?;

        let (commands, inbox) = mpsc::channel();
        let shared = Arc::new(Shared::new(status.clone()));
        let dying = shared.clone();
        runner.on_failure(Box::new(move |cause| dying.die(cause)));
        let peering = slots.filter(|_| config.transfer_bytes.is_some()).map(|slots| {
            let fixed = identity::fixed(platform, device, options, &model.program, config.split.ranks);
            let identity = Arc::new(Identity { page_bytes: slots.page_bytes(), fixed, shared: shared.clone() });
            let commands = commands.clone();
            // If the step loop is gone, it holds nothing that a transfer could give back.
            let to_step_loop = Arc::new(move |transfer| drop(commands.send(Command::Transfer(transfer))));
            Link { to_step_loop, slots, identity }
        });

        let mut tracker = RequestTracker::new(scheduler, Masks::new(info.vocab)?, shared.clone());
        tracker.transfers = peering.clone().map(Transfers::new);
        tracker.cache_watcher = config.cache_watcher.clone().map(|watcher| (watcher, 0));
        let has_own_head = options.head().is_some() && config.speculative.is_own_head(model);
        let checkpoint = model.checkpoint.clone();
        let controller = Controller { status, checkpoint, has_own_head, adapters: adapters.clone(), companion };
        let step_loop = StepLoop::new(runner, tracker, shared, controller);
        let grammars = GrammarCompiler::new(tokenizer.clone(), &info.eos);
        let step_loop = StepLoopHandle::spawn(step_loop, (commands, inbox), grammars, config.step_deadline)?;
        Ok(Replica { step_loop, peering })
    }

    fn scheduler(&self, pages: usize) -> Scheduler {
        let Self { model, device, options, config, .. } = self;
        let drafter = options.drafter.as_ref();
        let speculation = drafter.map(|drafter| config.speculative.speculation(drafter, &model.program, device));
        let mut scheduler = Scheduler::new(options.batching, pages, speculation)
            .with_groups(&options.caches(&model.program).groups)
            .with_state(options.state)
            .with_whole_embeddings(config.whole_embeddings(options, &model.program))
            .with_adapter_slots(options.adapters.map_or(0, |limits| limits.slots))
            .with_cost(Cost::new(&model.program, device.break_even))
            .with_score_cache(if config.prefix_caching { SCORE_CACHE_BYTES } else { 0 });
        if config.cache_watcher.is_some() {
            scheduler.watch_cache();
        }
        scheduler
    }
}
