//! The handle that front ends hold.

use std::hash::{BuildHasher, RandomState};
use std::mem::take;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use tokio::sync::oneshot;
use tokmill_program::sparse::{self};
use tokmill_runtime::sampler::noise_key;
use tokmill_runtime::sparse::Sparsity;
use tokmill_runtime::{Platform, Sampling};
use tokmill_scheduler::{CacheGroups, Job, Scheduler};
use tokmill_text::{Detokenizer, GrammarCompiler, Matcher, Tokenizer};

use crate::compiles::{Compiles, Waiter};
use crate::control::Controller;
use crate::error::catch_panic;
use crate::guide::Guide;
use crate::identity::{self, Identity};
use crate::ledger::{Ledger, Submission};
use crate::mailbox::Mailbox;
use crate::masks::Masks;
use crate::shared::Shared;
use crate::transfer::{Link, Transfers};
use crate::worker::{Command, Worker};
use crate::{
    Config, Control, Error, Generation, InFlight, Info, Lease, Parts, Policy, Prefill, Prepared, Prompt, Request,
    Stats, Status, Trace, lock,
};

/// A running model. It stops, and frees the device, when its last clone and [`Generation`] are dropped.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub shared: Arc<Shared>,
    /// Bounded by the limit on open requests: each sends a few commands at most. A send must not block, or be lost.
    commands: mpsc::Sender<Command>,
    worker: Option<JoinHandle<()>>,
    tokenizer: Arc<Tokenizer>,
    compiles: Compiles<Uncompiled>,
    config: Config,
    info: Info,
    sparsity: Sparsity,
    seed: u64,
    peering: Option<(Link, Identity)>,
}

impl Engine {
    /// Loads the checkpoint in a folder or a GGUF file, compiles it, and starts the step loop.
    pub fn start(path: &Path, platform: &dyn Platform, config: &Config) -> anyhow::Result<Self> {
        Self::compile(Prepared::new(path, platform, config)?, platform)
    }

    pub fn compile(prepared: Prepared, platform: &dyn Platform) -> anyhow::Result<Self> {
        let Prepared { model, tokenizer, device, options, ref config } = prepared;
        let (mut runner, vocab) = (platform.compile(&model.program, &options)?, options.vocab);
        model.checkpoint.check_unchanged()?;
        let speculation =
            options.drafter.as_ref().map(|it| config.speculative.speculation(it, &model.program, &device));
        let groups = options.caches(&model.program).groups;
        let mut scheduler = Scheduler::new(options.batching, runner.pages(), speculation).with_groups(&groups);
        let (slots, (commands, inbox)) = (config.add_slots(&mut *runner, &mut scheduler)?, mpsc::channel());
        let link =
            slots.filter(|_| config.transfer_bytes.is_some()).map(|slots| Link { commands: commands.clone(), slots });
        config.cache_watcher.iter().for_each(|_| scheduler.watch_cache());
        let status =
            Status { digest: link.as_ref().map(|_| model.checkpoint.digest(&model.program)), ..Status::default() };

        let mut eos = model.eos;
        eos.extend(tokenizer.eos().filter(|id| !eos.contains(id)));
        eos.retain(|&id| (id as usize) < vocab);
        let info = Info {
            device: device.description.clone(),
            max_model_len: config.fit_context(
                options.context,
                &CacheGroups::new(&groups, options.batching.step_tokens),
                runner.pages(),
            )?,
            max_num_seqs: options.batching.rows,
            max_num_batched_tokens: options.batching.step_tokens,
            pages: runner.pages(),
            vocab,
            eos,
            generation: model.generation,
            sparse_layers: options.sparsity.layers(&model.program),
            sleep_mode: config.sleep_mode,
            routing: options.routing(&model.program),
        };

        let cores = thread::available_parallelism().map_or(1, usize::from);
        let shared = Arc::new(Shared::new(status.clone()));
        let mut ledger = Ledger::new(scheduler, Masks::new(vocab, cores)?, shared.clone());
        ledger.transfers = link.clone().map(Transfers::new);
        ledger.cache_watcher = config.cache_watcher.clone().map(|watcher| (watcher, 0));
        let peering = link.map(|link| {
            let fixed = identity::fixed(platform, &device, &options, &model.program);
            let identity = Identity { page_bytes: link.slots.page_bytes(), fixed, shared: shared.clone() };
            (link, identity)
        });
        let controller = Controller { status, checkpoint: model.checkpoint };
        let worker = spawn(Worker::new(runner, ledger, shared.clone(), controller), inbox, config)?;
        Ok(Self(Arc::new(Inner {
            shared,
            commands,
            worker: Some(worker),
            compiles: Compiles::new(GrammarCompiler::new(tokenizer.clone(), &info.eos), cores)?,
            tokenizer,
            config: config.clone(),
            info,
            sparsity: options.sparsity,
            seed: config.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            peering,
        })))
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.0.tokenizer
    }

    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// `None` unless pages can go to and come from other workers.
    pub fn identity(&self) -> Option<&Identity> {
        self.0.peering.as_ref().map(|(_, identity)| identity)
    }

    /// The default first.
    pub fn policies(&self) -> &[sparse::Policy] {
        &self.0.sparsity.policies
    }

    /// Checks a request and queues it, without waiting. Its grammar is checked later: see [`Generation::accepted`].
    pub fn submit(&self, mut request: Request) -> Result<Generation, Error> {
        let prompt = Prompt { tokens: take(&mut request.prompt), prefill: take(&mut request.prefill) };
        Ok(self.submit_all(request, vec![prompt])?.remove(0))
    }

    /// [`Self::submit`] with each of `prompts` in place of the request's own. They share what is built from its other
    /// fields, such as the compiled grammar, so a large field costs its memory once.
    pub fn submit_all(&self, mut request: Request, prompts: Vec<Prompt>) -> Result<Vec<Generation>, Error> {
        let Inner { config, info, shared, tokenizer, .. } = &*self.0;
        let arrived = Instant::now();
        request.check_all(prompts.iter().map(|prompt| &prompt.tokens[..]), info)?;
        let sparse = config.sparse.resolve(&self.0.sparsity, &request.attend)?;
        let guide = request.is_guided().then(|| Guide::new(&request, info, tokenizer)).transpose()?;
        let detokenizer = Detokenizer::new(tokenizer.clone(), &[], &request.text);
        let salt = request.tenant.salt(request.cache_salt.as_deref());
        let max_unread_bytes = config.max_unread_bytes / prompts.len().max(1);
        let max_open = info.max_num_seqs.saturating_add(config.max_waiting);

        let mut submissions = Vec::new();
        let mut generations = Vec::new();
        for Prompt { tokens, prefill } in prompts {
            let mailbox = Arc::new(Mailbox::new(max_unread_bytes));
            let ticket = shared.open(request.id.clone(), &mailbox, request.n, max_open)?;
            let number = ticket.number;
            let tokens = Arc::<[_]>::from(tokens);
            // A salt of its own keeps a request from others' pages, and still lets its choices share the prompt.
            let salt = if config.prefix_caching { &salt } else { &format!("request {number}") };
            let mut prompt =
                tokmill_scheduler::Prompt::with_embeddings(tokens.clone(), salt.as_bytes(), request.embeddings.clone());
            if config.prefix_caching && request.cache_salt.is_none() {
                prompt = prompt.announced();
            }
            let sampling = request.sampling(info, noise_key(self.0.seed, number as usize), config.processed_logprobs);
            let max_tokens = request.max_tokens.unwrap_or(usize::MAX).min(info.max_model_len - tokens.len());
            let prefill = if self.0.peering.is_some() { prefill } else { Prefill::Here };
            let job = Job {
                lends: matches!(prefill, Prefill::ForAnother),
                is_remote: matches!(prefill, Prefill::Elsewhere(_)),
                prompt,
                forced: request.forced.iter().copied().take(max_tokens).collect(),
                max_tokens,
                sampling: Sampling { sparse: sparse.clone(), ..sampling },
                stop_tokens: request.stops_and(if request.ignore_eos { &[] } else { &info.eos }),
                score_prompt: request.prompt_logprobs.is_some(),
            };
            let peering = self.0.peering.as_ref().filter(|_| job.lends);
            let lease = peering.map(|(link, _)| Lease { request: number, link: link.clone() });
            submissions.push(Submission {
                source: if let Prefill::Elsewhere(source) = prefill { Some(source) } else { None },
                ticket,
                _hold: request.hold.clone(),
                job: Arc::new(job),
                priority: if config.policy == Policy::Priority { request.priority } else { 0 },
                n: request.n,
                prompt_len: tokens.len(),
                prefix_caching: config.prefix_caching,
                guides: guide.clone().map_or(Vec::new(), |guide| vec![guide; request.n]),
                arrived,
            });
            let mut generation =
                Generation::new(self.clone(), number, mailbox, tokens, &request, &detokenizer, arrived);
            generation.lease = lease;
            generations.push(generation);
        }
        match request.grammar.take() {
            Some(grammar) => {
                self.0.compiles.start(grammar, Uncompiled { submissions, commands: self.0.commands.clone() })
            }
            None => submissions.into_iter().for_each(|submission| accept(submission, &self.0.commands)),
        }
        Ok(generations)
    }

    /// If the step loop is gone, every open request has been failed already.
    pub(crate) fn send(&self, command: Command) {
        self.0.commands.send(command).ok();
    }

    /// Changes the engine's state, and blocks until that is done.
    pub fn control(&self, control: Control) -> Result<Status, Error> {
        if !self.0.config.sleep_mode {
            return Err(Error::invalid("enable_sleep_mode", "the model was loaded without enable_sleep_mode"));
        }
        self.change(control)
    }

    /// Makes room on the device for another stage, once the open requests have ended. The cache is lost.
    pub fn park(&self) -> Result<(), Error> {
        self.change(Control::Sleep { in_flight: Some(InFlight::Wait), park_weights: true }).map(drop)
    }

    pub fn wake(&self) -> Result<(), Error> {
        self.change(Control::Wake(Parts { weights: true, kv: true })).map(drop)
    }

    fn change(&self, control: Control) -> Result<Status, Error> {
        let (answer, outcome) = mpsc::sync_channel(1);
        self.health().map(|()| self.send(Command::Control(control, answer)))?;
        outcome.recv().map_err(|_| self.health().err().unwrap_or(Error::ShuttingDown))?
    }

    pub fn status(&self) -> Status {
        lock(&self.0.shared.status).clone()
    }

    /// Ends the open requests whose ids are chosen, with what they have. Returns how many there were.
    pub fn abort(&self, is_chosen: impl Fn(&str) -> bool) -> usize {
        let numbers = self.0.shared.abort(is_chosen);
        numbers.iter().for_each(|&request| self.send(Command::Cancel { request }));
        numbers.len()
    }

    pub fn stats(&self) -> Stats {
        let stats = lock(&self.0.shared.stats).clone();
        Stats { waiting: self.0.shared.choices.load(Relaxed).saturating_sub(stats.running), ..stats }
    }

    /// Whether the engine takes requests: it is not draining, its runner works, and its steps finish.
    pub fn health(&self) -> Result<(), Error> {
        self.0.shared.state.borrow().refusal.clone().map_or(Ok(()), Err)
    }

    /// Resolves if the runner fails or hangs, once all open requests have been failed.
    pub async fn dead(&self) -> Error {
        let mut state = self.0.shared.state.subscribe();
        state.wait_for(|state| matches!(state.refusal, Some(Error::Dead(_))) && state.open.is_empty()).await.ok();
        self.health().expect_err("death is final")
    }

    /// Refuses new requests, and resolves when the open ones have all their output.
    pub async fn drain(&self) {
        self.0.shared.refuse(Error::ShuttingDown);
        self.0.shared.state.subscribe().wait_for(|state| state.open.is_empty()).await.ok();
    }

    /// Fails the open requests and stops the step loop.
    pub fn shutdown(&self) {
        self.0.shared.fail_all(Error::ShuttingDown);
        self.send(Command::Exit);
    }

    /// Starts recording steps and kernels, unless they are being recorded already.
    pub fn start_profile(&self) -> Result<(), Error> {
        self.health().map(|()| self.send(Command::StartProfile))
    }

    pub async fn stop_profile(&self) -> Result<Trace, Error> {
        self.health()?;
        let (reply, trace) = oneshot::channel();
        self.send(Command::StopProfile(reply));
        let trace = trace.await.map_err(|_| self.health().err().unwrap_or(Error::ShuttingDown))?;
        trace.ok_or(Error::invalid("profile", "no profile is being recorded; start one first"))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.commands.send(Command::Exit).ok();
        // A hung step loop would never be joined.
        let dead = matches!(self.shared.state.borrow().refusal, Some(Error::Dead(_)));
        if let Some(worker) = self.worker.take().filter(|_| !dead) {
            worker.join().ok();
        }
    }
}

/// Hands the step loop a request that has passed its last check.
fn accept(submission: Submission, commands: &mpsc::Sender<Command>) {
    submission.ticket.mailbox.upgrade().inspect(|mailbox| mailbox.accept());
    commands.send(Command::Submit(submission)).ok();
}

/// The prompts of a request that waits for its grammar.
struct Uncompiled {
    submissions: Vec<Submission>,
    commands: mpsc::Sender<Command>,
}

impl Waiter for Uncompiled {
    fn is_gone(&self) -> bool {
        self.submissions.iter().all(|submission| submission.ticket.is_abandoned())
    }

    fn compiled(self, matcher: Result<Matcher, Error>) {
        let matcher = matcher.map(Arc::new);
        for mut submission in self.submissions {
            match &matcher {
                Ok(matcher) => {
                    for guide in &mut submission.guides {
                        guide.matcher = Some(matcher.clone());
                    }
                    accept(submission, &self.commands);
                }
                Err(error) => submission.ticket.fail(error.clone()),
            }
        }
    }
}

/// Starts the step loop, and the watchdog that follows it.
fn spawn(mut worker: Worker, commands: mpsc::Receiver<Command>, config: &Config) -> std::io::Result<JoinHandle<()>> {
    let ((alive, watched), shared, deadline) = (mpsc::channel(), worker.shared.clone(), config.step_deadline);
    thread::Builder::new().name("watchdog".into()).spawn(move || shared.watch(deadline, &watched))?;
    thread::Builder::new().name("engine".into()).spawn(move || {
        if let Err(error) = catch_panic(|| worker.run(&commands)) {
            worker.shared.die(format!("{error:#}"));
        }
        drop(alive);
    })
}
