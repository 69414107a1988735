//! One request while it runs: the tokens of all its prompts and choices, parsed into reasoning, text and tool calls.

mod output;
mod size;

use std::mem::take;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use tokmill_engine::memory::Reservation;
use tokmill_engine::{Delta, Generation, Prompt, Record, Request, TokenId, Usage};
use tokmill_fleet::{KvTransferParams, LeaseId, Peers, PromptHash};
use tokmill_text::{ReplyEvent, ReplyParser};

pub use self::output::{Kind, Output, Part};
use self::size::ReplySize;
use crate::error::{Result, require};
use crate::query::{Images, Query};
use crate::validate::Validated;
use crate::{Frontend, limits};

/// Dropping it cancels the request.
pub struct Reply {
    pub frontend: Arc<Frontend>,
    /// Each dialect puts its own prefix before it.
    pub id: String,
    /// The name of the model, or of the adapter that answers.
    pub model: Arc<str>,
    /// Unix time.
    pub created: u64,
    /// Tokens that were generated while reasoning.
    pub reasoning_tokens: usize,
    include_reasoning: bool,
    size: ReplySize,
    memory: Reservation,
    /// What `memory` must have before the engine starts.
    planned_bytes: usize,
    started: Instant,
    /// One for each prompt, with `n` choices.
    generations: Vec<Generation>,
    /// What waits for memory, for its pictures to be encoded, or for the engine's turn on its device.
    unsent: Option<(Request, Vec<Prompt>)>,
    images: Option<Images>,
    n: usize,
    choices: Vec<Choice>,
    /// The generation to poll first.
    next_generation: usize,
    /// For each prompt, if their pages are for another worker: until the reply ends, and from then on.
    prompt_hashes: Vec<PromptHash>,
    lease_ids: Vec<LeaseId>,
}

#[derive(Clone, Default)]
struct Choice {
    parser: Option<ReplyParser>,
    started: bool,
    finished: bool,
    /// The kind of the latest part.
    open: Option<Kind>,
    calls: usize,
    /// The bytes of each token since the latest part.
    pending: Vec<usize>,
    tokens: usize,
}

impl Reply {
    /// Validates the query, and submits it unless it has to wait for [`Self::accepted`].
    pub(crate) fn start(
        frontend: Arc<Frontend>,
        mut query: Query,
        sent_bytes: usize,
        memory: Reservation,
    ) -> Result<Self> {
        let started = Instant::now();
        // The logprobs of an echoed completion cover its prompt too.
        let echoed = query.logprobs.filter(|_| query.echoes_prompts());
        let mut size = ReplySize::new(&query, echoed, sent_bytes);
        query.fields.prompt_logprobs = query.fields.prompt_logprobs.max(echoed);

        let fields = &query.fields;
        let id = fields.request_id.clone().unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
        let limit = limits::REQUEST_ID_BYTES;
        require!(id.len() <= limit, "request_id", "the request id has {} bytes; the limit is {limit}", id.len());
        let include_reasoning = fields.include_reasoning.unwrap_or(true);
        let prints_prompt = [fields.echo, fields.return_token_ids].contains(&Some(true));
        let params = fields.kv_transfer_params.clone();
        let asked = fields.model.clone();

        let Validated { mut request, prompts, parser, images } = frontend.validate(query)?;
        if prints_prompt || request.prompt_logprobs.is_some() {
            check_printed_prompts(&request, &prompts, parser.is_some())?;
        }
        size.count_prompts(&prompts, request.n, |id| frontend.engine.tokenizer().token_bytes(id).len())?;
        request.id = id.clone();
        request.check_all(prompts.iter().map(Vec::as_slice), frontend.engine.info())?;
        request.adapter = frontend.adapter(asked.as_deref())?;
        let model = request.adapter.as_ref().map_or_else(|| frontend.config.name().into(), |it| it.name.clone());
        let mut prompts: Vec<_> = prompts.into_iter().map(|tokens| Prompt { tokens, ..Prompt::default() }).collect();
        let mut prompt_hashes = Vec::new();
        if let (Some(peers), Some(params)) = (&frontend.config.peers, params) {
            require!(images.is_none(), "kv_transfer_params", "a prompt with pictures cannot be handed between workers");
            prompt_hashes = prepare_transfers(peers, &params, &mut request, &mut prompts);
        }
        let (n, prompt_count) = (request.n, prompts.len());
        // A reply that takes shared memory for its prompts takes all that it may need at once, to wait only once.
        let mut planned_bytes = 0;
        if !memory.is_own(size.bytes()) {
            let tokens = request.max_tokens.unwrap_or(usize::MAX).min(frontend.engine.info().max_model_len);
            planned_bytes = size.most_bytes(tokens * n * prompt_count, request.logprobs);
        }
        let (unsent, generations) = if planned_bytes > 0 || images.is_some() || frontend.chat.may_be_parked() {
            (Some((request, prompts)), Vec::new())
        } else {
            (None, frontend.engine.submit_all(request, prompts)?)
        };
        let choices = vec![Choice { parser, ..Choice::default() }; n * prompt_count];
        let created = unix_time();
        Ok(Self {
            frontend,
            id,
            model,
            created,
            reasoning_tokens: 0,
            include_reasoning,
            size,
            memory,
            planned_bytes,
            started,
            generations,
            unsent,
            images,
            n,
            choices,
            next_generation: 0,
            prompt_hashes,
            lease_ids: Vec::new(),
        })
    }

    /// Waits for memory, the pictures and the grammar.
    pub(crate) async fn accepted(&mut self) -> Result<()> {
        if let Some((mut request, mut prompts)) = self.unsent.take() {
            if let Some(images) = self.images.take() {
                request.prompt = take(&mut prompts[0].tokens);
                images.embed(&mut request).await?;
                prompts[0].tokens = take(&mut request.prompt);
                // It has a place at the vision encoder, for which holders of memory may be waiting.
                self.memory.try_grow_to(self.planned_bytes)?;
            }
            self.memory.grow_to(self.planned_bytes).await;
            if self.memory.is_shared() {
                request.hold = Some(Arc::new((self.memory.clone(), request.hold)));
            }
            self.generations = self.frontend.chat.submit(request, prompts).await?;
        }
        for generation in &mut self.generations {
            generation.accepted().await?;
        }
        Ok(())
    }

    /// Counts an output that the caller keeps until the reply is whole. It fails once the logprobs take too much memory.
    pub fn count_held(&mut self, output: &Output) -> Result<()> {
        self.size.count_generated(&output.logprobs)
    }

    /// Waits for the memory to print all that has been counted.
    pub async fn reserve_to_print(&mut self) {
        self.memory.grow_to(self.size.bytes()).await;
    }

    /// An estimate of what its logprobs and printed prompts take, as numbers and as text.
    pub fn counted_bytes(&self) -> usize {
        self.size.bytes()
    }

    /// Whoever prints the reply keeps this until the text has been sent.
    pub fn memory(&self) -> Reservation {
        self.memory.clone()
    }

    /// Leaves reasoning and tool calls in the text, as the model wrote them. Call it before reading.
    pub fn unparsed(mut self) -> Self {
        self.choices.iter_mut().for_each(|choice| choice.parser = None);
        self
    }

    /// `None` once every choice has finished. An error ends the reply.
    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Result<Output>>> {
        let mut idle = Poll::Ready(None);
        for _ in 0..self.generations.len() {
            let index = self.next_generation;
            self.next_generation = (index + 1) % self.generations.len();
            match self.generations[index].poll_next(context) {
                Poll::Ready(Some(Ok(delta))) => return Poll::Ready(Some(Ok(self.output(index, delta)))),
                Poll::Ready(Some(Err(error))) => return Poll::Ready(Some(Err(error))),
                Poll::Ready(None) => {}
                Poll::Pending => idle = Poll::Pending,
            }
        }
        idle
    }

    fn output(&mut self, generation: usize, delta: Delta) -> Output {
        let index = generation * self.n + delta.choice;
        let choice = &mut self.choices[index];
        if let Some(token) = delta.token {
            choice.tokens += 1;
            choice.pending.push(self.frontend.engine.tokenizer().token_bytes(token).len());
        }
        let mut events = match &mut choice.parser {
            Some(parser) => parser.push(&delta.text),
            None => vec![ReplyEvent::Content(delta.text)],
        };
        choice.finished = delta.finish.is_some();
        if let Some(parser) = choice.parser.as_mut().filter(|_| choice.finished) {
            events.extend(parser.finish());
        }
        let mut parts = Vec::new();
        for event in events {
            if let Some(part) = choice.part(event, &self.frontend) {
                part.add_to(&mut parts);
            }
        }
        self.reasoning_tokens += usize::from(choice.open == Some(Kind::Reasoning));
        parts.retain(|part| self.include_reasoning || part.kind != Kind::Reasoning);
        Output {
            choice: index,
            first: !std::mem::replace(&mut choice.started, true),
            tokens: delta.token.into_iter().collect(),
            logprobs: delta.logprobs.into_iter().collect(),
            parts,
            speech: Vec::new(),
            finish: delta.finish,
        }
    }

    /// Grants the leases on the prompts' pages, once the whole reply has been read. Without this they end with the reply.
    pub fn grant_leases(&mut self) {
        if let Some(peers) = &self.frontend.config.peers {
            let leased = self.prompt_hashes.drain(..).zip(&mut self.generations);
            self.lease_ids = leased.filter_map(|(hash, generation)| peers.grant(hash, generation)).collect();
        }
    }

    pub fn kv_transfer_params(&self) -> Option<KvTransferParams> {
        let peers = self.frontend.config.peers.as_ref()?;
        (!self.lease_ids.is_empty()).then(|| peers.kv_transfer_params(&self.lease_ids))
    }

    /// Over all prompts.
    pub fn choices(&self) -> usize {
        self.choices.len()
    }

    /// The index of the prompt that a choice continues.
    pub fn prompt_index(&self, choice: usize) -> usize {
        choice / self.n
    }

    pub fn generation(&self, choice: usize) -> &Generation {
        &self.generations[self.prompt_index(choice)]
    }

    pub fn record(&self, choice: usize) -> &Record {
        self.generation(choice).record(choice % self.n)
    }

    pub fn made_calls(&self, choice: usize) -> bool {
        self.choices[choice].calls > 0
    }

    /// So far.
    pub fn usage(&self) -> Usage {
        let total = |count: fn(Usage) -> usize| self.generations.iter().map(|each| count(each.usage())).sum();
        Usage {
            prompt_tokens: total(|usage| usage.prompt_tokens),
            cached_tokens: total(|usage| usage.cached_tokens),
            completion_tokens: total(|usage| usage.completion_tokens),
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let Usage { prompt_tokens, cached_tokens, completion_tokens } = self.usage();
        let finished = self.choices.iter().all(|choice| choice.finished);
        let ms = self.started.elapsed().as_millis() as u64;
        tracing::info!(id = self.id, finished, prompt_tokens, cached_tokens, completion_tokens, ms, "request");
    }
}

impl Choice {
    fn part(&mut self, event: ReplyEvent, frontend: &Frontend) -> Option<Part> {
        let (kind, text) = match event {
            ReplyEvent::Call(name) => {
                self.calls += 1;
                let id = frontend.formats.call_id(fastrand::u64(..));
                (Kind::Call { index: self.calls - 1, id, name }, String::new())
            }
            ReplyEvent::Reasoning(text) | ReplyEvent::Content(text) | ReplyEvent::Arguments(text)
                if text.is_empty() =>
            {
                return None;
            }
            ReplyEvent::Reasoning(text) => (Kind::Reasoning, text),
            ReplyEvent::Content(text) => (Kind::Text, text),
            ReplyEvent::Arguments(text) => (self.open.clone()?, text),
        };
        let opens = self.open.replace(kind.clone()).is_none_or(|before| before != kind);
        let mut pending = &self.pending[..];
        // The markers between two parts belong to neither.
        let mut bytes: usize = pending.iter().sum();
        while let Some((first, rest)) = pending.split_first().filter(|(first, _)| opens && bytes - *first >= text.len())
        {
            (bytes, pending) = (bytes - first, rest);
        }
        let tokens = self.tokens - pending.len()..self.tokens;
        self.pending.clear();
        Some(Part { kind, opens, text, tokens })
    }
}

/// Says where each prompt is computed. Returns the hashes of those whose pages are to be lent to another worker.
fn prepare_transfers(
    peers: &Arc<Peers>,
    params: &KvTransferParams,
    request: &mut Request,
    prompts: &mut [Prompt],
) -> Vec<PromptHash> {
    let mut prompt_hashes = Vec::new();
    for (index, prompt) in prompts.iter_mut().enumerate() {
        request.prompt = take(&mut prompt.tokens);
        prompt_hashes.extend(peers.prepare(params, index, request));
        *prompt = Prompt { tokens: take(&mut request.prompt), prefill: take(&mut request.prefill) };
    }
    prompt_hashes
}

/// Every choice may print its prompt, with alternatives at each token.
fn check_printed_prompts(request: &Request, prompts: &[Vec<TokenId>], is_conversation: bool) -> Result<()> {
    let per_token = request.prompt_logprobs.unwrap_or(0).saturating_add(1);
    let entries = prompts.iter().map(Vec::len).sum::<usize>().saturating_mul(request.n).saturating_mul(per_token);
    require!(
        entries <= limits::REPLY_ENTRIES,
        "prompt",
        "the reply would print {entries} prompt tokens and alternatives; the limit is {}. Lower n or the number of \
         logprobs, or split the prompts between requests",
        limits::REPLY_ENTRIES
    );
    // A conversation's prompt is scored once for all its choices.
    let repeats_scores = request.prompt_logprobs.is_some() && !is_conversation;
    let repeated = if repeats_scores { entries - entries / request.n.max(1) } else { 0 };
    require!(
        repeated <= limits::REPEATED_SCORES,
        "n",
        "the choices would repeat {repeated} logprobs of their prompts; the limit is {}. Score them with n = 1",
        limits::REPEATED_SCORES
    );
    Ok(())
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
