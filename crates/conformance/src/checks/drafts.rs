//! Speculative decoding under the real scheduler: drafts are the ones defined, and they change no bit.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokmill_program::TokenId;
use tokmill_runtime::Verdict;
use tokmill_runtime::drafts::{Drafter, Lookup};
use tokmill_runtime::sampler::noise_key;
use tokmill_runtime::sparse::{Budget, Sparse, Sparsity};
use tokmill_runtime::{Cost, Interpreter, Mask, Options, Pick, Platform, Runner, Sampling, StepOutput};
use tokmill_scheduler::{Event, Job, Plan, Prompt, Scheduler, SequenceId, Speculation};

use crate::checks::sparse::policies;
use crate::driver::scoring::reporting;
use crate::driver::{compile, with_states};
use crate::programs::heads::{HeadKind, random_head};
use crate::programs::model::{Model, VOCAB};
use crate::programs::texts::texts;

const LOOKUP: Lookup = Lookup::new(2, 5);
const REQUESTS: usize = 12;
const REPLY: usize = 50;
/// The share of a head's runs of drafts that must be the interpreter's. Rounding flips a few.
const AGREEMENT: f32 = 0.9;

#[derive(Clone, Copy)]
pub enum Source {
    Lookup,
    /// The same with no sparse requests, for platforms that lack those.
    DenseLookup,
    /// The target itself, which only a mask or a sparse policy can prove wrong.
    Twin,
    /// Another model, which is often wrong.
    Stranger(&'static Model),
}

fn is_masked(request: usize) -> bool {
    request % 4 == 3
}

fn is_sparse(request: usize) -> bool {
    request % 3 == 1
}

/// Most share a prefix, and all but a few tokens are so unlikely that replies repeat themselves.
fn jobs(prefix: usize, has_policies: bool) -> Vec<Job> {
    let texts = texts(&[prefix + REQUESTS, 60]);
    let job = |request: usize| {
        let prompt = if request < 8 { &texts[0][..prefix + request] } else { &texts[1][..1 + 12 * (request - 8)] };
        let budget = Budget::Formula { top_k: request % 2, ratio: 0.0 };
        let sparse = Sparse { policy: request, stateful: false, first: 1, last: 2, budget, report: false };
        let sampling = Sampling {
            temperature: [0.0, 1.0, 0.6][request / 2 % 3],
            top_k: request % 5,
            frequency_penalty: [0.0, 0.05][request % 2],
            bias: (5..7 + request as TokenId % 2).map(|id| (id, 15.0)).collect(),
            min_tokens: 20 + request,
            suppress: vec![7, VOCAB as TokenId - 1],
            sparse: (has_policies && is_sparse(request)).then_some(Sparse { policy: 1 + request % 4, ..sparse }),
            ..reporting(request as u64)
        };
        Job::new(Prompt::new(prompt.into(), &[]), REPLY, sampling)
    };
    (0..REQUESTS).map(job).collect()
}

/// Rules out one of the likely tokens now and then, by all the tokens before.
fn mask(before: &[TokenId]) -> Vec<u32> {
    let digest = before.iter().fold(0, |digest, &token| noise_key(digest, token as usize));
    vec![if digest % 4 == 0 { 1 << 5 } else { 7 << 5 }]
}

#[derive(Default)]
struct Reply {
    tokens: Vec<TokenId>,
    picks: Vec<Pick>,
    drafted: usize,
    accepted: usize,
    /// A head's drafts, by the tokens before them.
    of_head: BTreeMap<Vec<TokenId>, Vec<TokenId>>,
}

/// The engine's step loop.
struct Run {
    runner: Box<dyn Runner>,
    scheduler: Scheduler,
    looks_up: bool,
    replies: BTreeMap<SequenceId, Reply>,
}

impl Run {
    fn replies(
        platform: &dyn Platform,
        model: &Model,
        prefix: usize,
        has_policies: bool,
        drafter: Option<Drafter>,
    ) -> Result<Vec<Reply>> {
        let program = model.program();
        let shape = program.attentions().last().context("the model has no attention")?;
        let sparsity =
            Sparsity { policies: if has_policies { policies(&shape)? } else { Vec::new() }, dense_layers: Vec::new() };
        let options = Options { sparsity, drafter, ..model.options() };
        let options = with_states(platform, &program, &options, 2 * REQUESTS)?;
        // Drafts are all but free, so there are as many as can be.
        let cost = |common| Cost { common, experts: 0.0, routed: 0.0, break_even: 1e5 };
        let speculation = options.drafter.as_ref().map(|it| Speculation::new(6, cost(1.0), it, |_| cost(1e-4)));
        let runner = compile(platform, &program, &options)?;
        let groups = options.caches(&program).groups;
        let scheduler = Scheduler::new(options.batching, runner.pages(), speculation)
            .with_groups(&groups)
            .with_state(options.state);
        let looks_up = options.drafter.as_ref().and_then(Drafter::lookup).is_some();
        let mut run = Self { runner, scheduler, looks_up, replies: BTreeMap::new() };
        for (request, job) in (0..).zip(jobs(prefix, has_policies)) {
            let id = SequenceId { priority: 0, request, choice: 0 };
            run.replies.insert(id, Reply { tokens: job.prompt.tokens().into(), ..Reply::default() });
            run.scheduler.submit(id, Arc::new(job));
        }
        run.finish()?;
        Ok(run.replies.into_values().collect())
    }

    fn finish(&mut self) -> Result<()> {
        let mut in_flight = VecDeque::new();
        while self.scheduler.running() + self.scheduler.waiting() > 0 {
            let mut plan = self.scheduler.plan();
            if let Some(Plan { step, .. }) = &mut plan {
                step.shows_drafts = true;
                self.runner.forward(step.clone())?;
            }
            if let Some(earlier) = in_flight.pop_front() {
                let output = self.runner.wait()?;
                self.digest(&earlier, output)?;
            }
            if let Some(plan) = plan {
                self.sample(&plan)?;
                in_flight.push_back(plan);
            }
        }
        in_flight.iter().try_for_each(|_| self.runner.wait().map(drop))
    }

    fn sample(&mut self, plan: &Plan) -> Result<()> {
        let mut masks = Vec::new();
        for ((id, span), drafts) in plan.owners.iter().zip(&plan.step.spans).zip(self.runner.drafts()?) {
            let Reply { tokens: known, of_head, .. } = self.replies.get_mut(id).context("an unknown request")?;
            let by_head = span.draft.is_some_and(|draft| draft.by_head);
            if by_head {
                ensure!(drafts.len() == span.drafts(), "{span:?} of {id:?} has the drafts {drafts:?}");
                of_head.insert(known.clone(), drafts.clone());
            }
            let expected = if self.looks_up && !by_head { LOOKUP.guess(known, span.drafts()) } else { drafts.clone() };
            ensure!(drafts == expected, "{span:?} of {id:?} has the drafts {drafts:?}, and not {expected:?}");
            if is_masked(id.request as usize) && span.picks > 0 {
                let allowed = (0..=drafts.len().min(3)).map(|count| mask(&[&known[..], &drafts[..count]].concat()));
                masks.push(Mask::new(span.row, allowed.collect()));
            }
        }
        self.runner.sample(masks)
    }

    fn digest(&mut self, plan: &Plan, StepOutput { picks, verdicts, .. }: StepOutput) -> Result<()> {
        let drafting = plan.owners.iter().zip(&plan.step.spans).filter(|(_, span)| span.draft.is_some());
        let mut guesses = Vec::new();
        for ((id, _), &verdict) in drafting.zip(&verdicts).filter(|_| self.looks_up) {
            let tokens = &self.replies[id].tokens;
            guesses.push((*id, tokens.len(), LOOKUP.guess(tokens, 1), verdict));
        }
        self.scheduler.complete(picks, verdicts);
        for (id, event) in self.scheduler.events() {
            let reply = self.replies.get_mut(&id).context("an unknown request")?;
            match event {
                Event::Drawn(pick, _) => {
                    reply.tokens.push(pick.token);
                    reply.picks.push(pick);
                }
                Event::Verified { drafted, accepted } => {
                    reply.drafted += drafted;
                    reply.accepted += accepted;
                }
                Event::Scheduled { .. } => {}
                other => anyhow::bail!("{id:?} met {other:?}"),
            }
        }
        for (id, position, guess, verdict @ Verdict { foreseen, .. }) in guesses {
            let is_right = guess.first() == Some(&self.replies[&id].tokens[position]);
            ensure!(foreseen == is_right, "{id:?} has {verdict:?} at {position}, where a lookup gives {guess:?}");
        }
        Ok(())
    }
}

pub fn same_bits(platform: &dyn Platform, model: Model, source: Source, prefix: usize) -> Result<String> {
    let drafter = match source {
        Source::Lookup | Source::DenseLookup => Drafter::Lookup(LOOKUP),
        Source::Twin => Drafter::Model(model.program()),
        Source::Stranger(other) => Drafter::Model(other.program()),
    };
    let has_policies = !matches!(source, Source::DenseLookup);
    let [plain, drafted] =
        [None, Some(drafter)].map(|drafter| Run::replies(platform, &model, prefix, has_policies, drafter));
    compare(&plain?, &drafted?, matches!(source, Source::Twin))
}

/// A head changes no bit, whether it or the lookup drafts, and its drafts are the interpreter's.
pub fn of_a_head(platform: &dyn Platform, model: Model, kind: HeadKind, prefix: usize) -> Result<String> {
    let drafter = Drafter::Head(Box::new(random_head(&model.program(), kind)), LOOKUP);
    let run = |platform, drafter| Run::replies(platform, &model, prefix, false, drafter);
    let replies = run(platform, Some(drafter.clone()))?;
    let measured = compare(&run(platform, None)?, &replies, false)?;
    let mut agreements = Vec::new();
    for (own, expected) in replies.iter().zip(run(&Interpreter, Some(drafter))?) {
        let both = own.of_head.iter().filter_map(|(known, own)| Some((own, expected.of_head.get(known)?)));
        agreements.extend(both.filter(|(own, expected)| own.len() == expected.len()).map(|(own, it)| own == it));
    }
    let (equal, count) = (agreements.iter().filter(|&&is_equal| is_equal).count(), agreements.len());
    let agreed = format!("{equal} of {count} runs of the head's drafts are the interpreter's");
    ensure!(count >= REPLY && equal as f32 >= AGREEMENT * count as f32, "only {agreed}");
    Ok(format!("{measured}; {agreed}"))
}

fn compare(plain: &[Reply], replies: &[Reply], is_twin: bool) -> Result<String> {
    for (request, (expected, got)) in plain.iter().zip(replies).enumerate() {
        let first = got.picks.iter().zip(&expected.picks).enumerate().find(|(_, (got, expected))| got != expected);
        ensure!(got.picks.len() == REPLY && first.is_none(), "drafts changed request {request}: {first:?}");
        let is_foolproof = is_twin && !is_masked(request) && !is_sparse(request);
        let Reply { drafted, accepted, .. } = *got;
        let is_right = !is_foolproof || accepted == drafted && accepted > REPLY / 2;
        ensure!(is_right, "request {request} accepted {accepted} of {drafted} drafts from its own model");
    }
    let (drafted, accepted) = replies.iter().fold((0, 0), |sum, reply| (sum.0 + reply.drafted, sum.1 + reply.accepted));
    ensure!(accepted > REPLY && drafted > accepted + REPLY, "{accepted} of {drafted} drafts accepted tests too little");
    Ok(format!("{} picks bit-equal, with {accepted} of {drafted} drafts accepted", REQUESTS * REPLY))
}
