//! One request while it runs: the tokens of all its prompts and choices, parsed into reasoning, text and tool calls.

use std::mem::take;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use tokmill_engine::{Delta, Finish, Generation, Logprobs, Prompt, Record, Request, TokenId, Usage};
use tokmill_fleet::{Handover, Terms, Voucher};
use tokmill_text::{ReplyEvent, ReplyParser};

use crate::attachments::Pictures;
use crate::error::{Result, require};
use crate::query::{Query, Validated};
use crate::{TextModel, limits};

pub struct Run {
    pub model: Arc<TextModel>,
    /// Each dialect puts its own prefix before it.
    pub id: String,
    /// Unix time.
    pub created: u64,
    /// Tokens that were generated while reasoning.
    pub reasoning_tokens: usize,
    include_reasoning: bool,
    started: Instant,
    /// One for each prompt, with `n` choices.
    generations: Vec<Generation>,
    /// What waits for its pictures to be encoded, or for the engine's turn on its device.
    unsent: Option<(Request, Vec<Prompt>)>,
    pictures: Option<Pictures>,
    n: usize,
    choices: Vec<Choice>,
    /// The generation to poll first.
    turn: usize,
    /// For each prompt, if their pages are for another worker: until the run ends, and from then on.
    terms: Vec<Terms>,
    vouchers: Vec<Voucher>,
}

#[derive(Clone, Default)]
struct Choice {
    parser: Option<ReplyParser>,
    started: bool,
    finished: bool,
    /// The kind of the latest part.
    open: Option<Kind>,
    calls: usize,
}

/// What one choice has produced since its last output. A plain reply is the outputs of a stream, appended.
#[derive(Default)]
pub struct Output {
    pub choice: usize,
    pub first: bool,
    pub tokens: Vec<TokenId>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    pub parts: Vec<Part>,
    /// 16-bit samples. The text so far may be ahead of them.
    pub speech: Vec<u8>,
    pub finish: Option<Finish>,
}

#[derive(Clone)]
pub struct Part {
    pub kind: Kind,
    /// Otherwise it continues the part before it.
    pub opens: bool,
    /// Of a call, its arguments.
    pub text: String,
}

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { index: usize, id: String, name: String },
}

impl Part {
    pub fn add_to(self, parts: &mut Vec<Part>) {
        match parts.last_mut() {
            Some(last) if !self.opens => last.text += &self.text,
            _ => parts.push(self),
        }
    }
}

impl Output {
    pub fn append(&mut self, mut next: Output) {
        self.tokens.append(&mut next.tokens);
        self.logprobs.append(&mut next.logprobs);
        self.speech.append(&mut next.speech);
        self.finish = next.finish;
        next.parts.into_iter().for_each(|part| part.add_to(&mut self.parts));
    }

    pub fn text_of(&self, kind: &Kind) -> String {
        self.parts.iter().filter(|part| part.kind == *kind).map(|part| part.text.as_str()).collect()
    }
}

impl Run {
    /// Validates the query and submits it. Dropping the run cancels it.
    pub fn start(model: Arc<TextModel>, query: Query) -> Result<Self> {
        let started = Instant::now();
        let fields = &query.fields;
        let id = fields.request_id.clone().unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
        let limit = limits::REQUEST_ID_BYTES;
        require!(id.len() <= limit, "request_id", "the request id has {} bytes; the limit is {limit}", id.len());
        let include_reasoning = fields.include_reasoning.unwrap_or(true);
        let prints_prompt = [fields.echo, fields.return_token_ids].contains(&Some(true));
        let handover = fields.kv_transfer_params.clone();

        let Validated { mut request, prompts, parser, pictures } = model.validate(query)?;
        if prints_prompt || request.prompt_logprobs.is_some() {
            check_printed_prompts(&request, &prompts)?;
        }
        request.id = id.clone();
        request.check_all(prompts.iter().map(Vec::as_slice), model.engine.info())?;
        let mut prompts: Vec<_> = prompts.into_iter().map(|tokens| Prompt { tokens, ..Prompt::default() }).collect();
        let mut terms = Vec::new();
        if let (Some(peers), Some(handover)) = (&model.config.peers, handover) {
            require!(
                pictures.is_none(),
                "kv_transfer_params",
                "a prompt with pictures cannot be handed between workers"
            );
            for (index, prompt) in prompts.iter_mut().enumerate() {
                request.prompt = take(&mut prompt.tokens);
                terms.extend(peers.prepare(&handover, index, &mut request));
                *prompt = Prompt { tokens: take(&mut request.prompt), prefill: take(&mut request.prefill) };
            }
        }
        let (n, prompt_count) = (request.n, prompts.len());
        let (unsent, generations) = if pictures.is_some() || model.chat.may_be_parked() {
            (Some((request, prompts)), Vec::new())
        } else {
            (None, model.engine.submit_all(request, prompts)?)
        };
        let choices = vec![Choice { parser, ..Choice::default() }; n * prompt_count];
        let created = unix_time();
        Ok(Self {
            model,
            id,
            created,
            reasoning_tokens: 0,
            include_reasoning,
            started,
            generations,
            unsent,
            pictures,
            n,
            choices,
            turn: 0,
            terms,
            vouchers: Vec::new(),
        })
    }

    /// Waits for the pictures and the grammar, so that a bad one is refused before a stream's headers are sent.
    pub async fn accepted(&mut self) -> Result<()> {
        if let Some((mut request, mut prompts)) = self.unsent.take() {
            if let Some(pictures) = self.pictures.take() {
                request.prompt = take(&mut prompts[0].tokens);
                pictures.embed(&mut request).await?;
                prompts[0].tokens = take(&mut request.prompt);
            }
            self.generations = self.model.chat.submit(request, prompts).await?;
        }
        for generation in &mut self.generations {
            generation.accepted().await?;
        }
        Ok(())
    }

    /// `None` once every choice has finished. An error ends the run.
    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Result<Output>>> {
        let mut idle = Poll::Ready(None);
        for _ in 0..self.generations.len() {
            let index = self.turn;
            self.turn = (index + 1) % self.generations.len();
            match self.generations[index].poll_next(context) {
                Poll::Ready(Some(Ok(delta))) => return Poll::Ready(Some(Ok(self.output(index, delta)))),
                Poll::Ready(Some(Err(error))) => return Poll::Ready(Some(Err(error.into()))),
                Poll::Ready(None) => {}
                Poll::Pending => idle = Poll::Pending,
            }
        }
        idle
    }

    fn output(&mut self, generation: usize, delta: Delta) -> Output {
        let index = generation * self.n + delta.choice;
        let choice = &mut self.choices[index];
        let mut events = match &mut choice.parser {
            Some(parser) => parser.push(&delta.text),
            None => vec![ReplyEvent::Content(delta.text)],
        };
        choice.finished = delta.finish.is_some();
        if let Some(parser) = choice.parser.as_mut().filter(|_| choice.finished) {
            events.extend(parser.finish());
        }
        let mut parts = Vec::new();
        events.into_iter().filter_map(|event| choice.part(event, &self.model)).for_each(|part| part.add_to(&mut parts));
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

    /// Grants the leases of a run that has ended with a whole reply. Otherwise they end with the run.
    pub fn grant_leases(&mut self) {
        if let Some(peers) = &self.model.config.peers {
            let leased = self.terms.drain(..).zip(&mut self.generations);
            self.vouchers = leased.filter_map(|(terms, generation)| peers.grant(terms, generation)).collect();
        }
    }

    pub fn handover(&self) -> Option<Handover> {
        self.model
            .config
            .peers
            .as_ref()
            .filter(|_| !self.vouchers.is_empty())
            .map(|peers| peers.handover(&self.vouchers))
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

impl Drop for Run {
    fn drop(&mut self) {
        let Usage { prompt_tokens, cached_tokens, completion_tokens } = self.usage();
        let finished = self.choices.iter().all(|choice| choice.finished);
        let ms = self.started.elapsed().as_millis() as u64;
        tracing::info!(id = self.id, finished, prompt_tokens, cached_tokens, completion_tokens, ms, "request");
    }
}

impl Choice {
    fn part(&mut self, event: ReplyEvent, model: &TextModel) -> Option<Part> {
        let (kind, text) = match event {
            ReplyEvent::Call(name) => {
                self.calls += 1;
                let id = model.formats.call_id(fastrand::u64(..));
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
        Some(Part { kind, opens, text })
    }
}

/// Every choice may print its prompt, with alternatives at each token.
fn check_printed_prompts(request: &Request, prompts: &[Vec<TokenId>]) -> Result<()> {
    let per_token = request.prompt_logprobs.unwrap_or(0).saturating_add(1);
    let entries = prompts.iter().map(Vec::len).sum::<usize>().saturating_mul(request.n).saturating_mul(per_token);
    require!(
        entries <= limits::REPLY_ENTRIES,
        "prompt",
        "the reply would print {entries} prompt tokens and alternatives; the limit is {}. Lower n or the number of \
         logprobs, or split the prompts between requests",
        limits::REPLY_ENTRIES
    );
    Ok(())
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
