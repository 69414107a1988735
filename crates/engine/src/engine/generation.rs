//! A request's output, as its reader sees it. Tokens become text here, on the reader's thread.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::Instant;

use tokmill_program::TokenId;
use tokmill_runtime::Logprobs;
use tokmill_text::Detokenizer;

use super::handle::Engine;
use crate::error::{Error, lock};
use crate::request::Request;
use crate::state::{Mailbox, Message, Token};
use crate::step_loop::Command;
use crate::transfer::Lease;

/// What one token adds to one choice.
#[derive(Clone, Debug, PartialEq)]
pub struct Delta {
    pub choice: usize,
    /// Empty while a character or a possible stop string is incomplete.
    pub text: String,
    /// `None` only with `max_tokens: 0`, or after an abort.
    pub token: Option<TokenId>,
    pub logprobs: Option<Logprobs>,
    /// Set in a choice's last delta.
    pub finish: Option<Finish>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    Length,
    Eos,
    StopToken(TokenId),
    StopString(String),
    Aborted,
}

/// How a choice's tokens so far came about.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// Each version of the weights, and the tokens of the reply that it drew.
    pub versions: Vec<(Arc<str>, Range<usize>)>,
    /// If asked for: `[position][layer][rank]`, for the prompt and all the reply but its last token.
    pub experts: Vec<u16>,
    /// If asked for: those that its latest token was drawn from. In a pooling model, they are the result.
    pub logits: Vec<f32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// Over all choices.
    pub completion_tokens: usize,
}

#[derive(Clone, Default)]
struct Choice {
    /// Made at its first token, so that a choice that waits costs little memory.
    detokenizer: Option<Box<Detokenizer>>,
    tokens: usize,
    first_token: Option<Instant>,
}

impl Choice {
    /// What was held back, now that it ends.
    fn unsent_text(&mut self) -> String {
        self.detokenizer.as_mut().map(|detokenizer| detokenizer.finish()).unwrap_or_default()
    }
}

/// The stream of a request's deltas. Dropping it cancels the request.
pub struct Generation {
    engine: Engine,
    replica: usize,
    number: u64,
    /// Gone once the stream has ended. The engine holds it weakly, and so learns that no one reads.
    mailbox: Option<Arc<Mailbox>>,
    prompt: Arc<[TokenId]>,
    arrived: Instant,
    min_tokens: usize,
    /// The end-of-sequence ids, unless they are ignored and also listed as stop tokens.
    eos: Vec<TokenId>,
    show_stop_token: bool,
    top_logprobs: Option<usize>,
    /// How many alternatives the prompt's logprobs keep, until they arrive.
    awaited_scores: Option<usize>,
    scores: Vec<Logprobs>,
    /// Tokens that were read from the mailbox. They wait here only if they overtook the prompt's logprobs.
    tokens: VecDeque<(Token, Arc<str>)>,
    /// Each choice's starts as a copy of this.
    detokenizer: Arc<Detokenizer>,
    /// `None` once finished.
    choices: Vec<Option<Choice>>,
    records: Vec<Record>,
    weight_version: Arc<str>,
    /// What is left to do is to end each choice.
    aborted: bool,
    usage: Usage,
    pub(crate) lease: Option<Lease>,
}

impl Generation {
    pub(crate) fn new(
        engine: Engine,
        (replica, number): (usize, u64),
        mailbox: Arc<Mailbox>,
        prompt: Arc<[TokenId]>,
        request: &Request,
        detokenizer: Arc<Detokenizer>,
        arrived: Instant,
    ) -> Self {
        let mut eos = engine.info().eos.clone();
        eos.retain(|id| !(request.ignore_eos && request.stop_token_ids.contains(id)));
        Self {
            engine,
            replica,
            number,
            mailbox: Some(mailbox),
            arrived,
            min_tokens: request.min_tokens,
            eos,
            show_stop_token: request.text.include_stop_str,
            top_logprobs: request.logprobs,
            awaited_scores: request.prompt_logprobs.filter(|_| prompt.len() > 1),
            scores: Vec::new(),
            tokens: VecDeque::new(),
            detokenizer,
            choices: vec![Some(Choice::default()); request.n],
            records: vec![Record::default(); request.n],
            weight_version: Arc::default(),
            aborted: false,
            lease: None,
            usage: Usage { prompt_tokens: prompt.len(), ..Usage::default() },
            prompt,
        }
    }

    pub fn prompt(&self) -> &[TokenId] {
        &self.prompt
    }

    /// The logprobs of the prompt's tokens after the first, if asked for. They are all there before the first delta.
    pub fn prompt_logprobs(&self) -> &[Logprobs] {
        &self.scores
    }

    /// Of a request with [`crate::Prefill::ForAnother`]. Unless it is taken, it ends with the stream.
    pub fn take_lease(&mut self) -> Option<Lease> {
        self.lease.take()
    }

    /// It covers the deltas read so far.
    pub fn record(&self, choice: usize) -> &Record {
        &self.records[choice]
    }

    /// Counts the deltas read so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// Resolves once the request's grammar, if it has one, has compiled. It need not be called.
    pub async fn accepted(&mut self) -> Result<(), Error> {
        let Some(mailbox) = &self.mailbox else { return Ok(()) };
        poll_fn(|cx| mailbox.poll_accepted(cx)).await.inspect_err(|_| self.count_unfinished(true))
    }

    /// The next delta of any choice. It is `None` once all have finished, or after an error, which fails them all.
    pub async fn next(&mut self) -> Option<Result<Delta, Error>> {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    /// [`Self::next`], for a thread that may block.
    pub fn blocking_next(&mut self) -> Option<Result<Delta, Error>> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            match self.poll_next(&mut Context::from_waker(&waker)) {
                Poll::Ready(next) => return next,
                Poll::Pending => thread::park(),
            }
        }
    }

    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Result<Delta, Error>>> {
        while let Some(mailbox) = &self.mailbox {
            if let Some((token, version)) = self.tokens.pop_front_if(|_| self.awaited_scores.is_none()) {
                let Some(delta) = self.read(token, version) else { continue };
                return Poll::Ready(Some(Ok(delta)));
            }
            if self.aborted {
                return Poll::Ready(self.abort_a_choice().map(Ok));
            }
            if mailbox.has_caught_up() {
                self.engine.step_loop(self.replica).send(Command::Resume { request: self.number });
            }
            match ready!(mailbox.poll_message(cx)) {
                Ok(Message::Cached(tokens)) => self.usage.cached_tokens = tokens,
                Ok(Message::Scores(scores)) => {
                    let count = self.awaited_scores.take();
                    self.scores.reserve_exact(self.prompt.len() - 1);
                    for page in scores {
                        self.scores.extend(page.iter().filter_map(|logprobs| keep(logprobs.clone(), count)));
                    }
                }
                Ok(Message::Weights(version)) => self.weight_version = version,
                Ok(Message::Token(token)) => self.tokens.push_back((token, self.weight_version.clone())),
                Ok(Message::Aborted) => {
                    self.aborted = true;
                    self.awaited_scores = None;
                }
                Err(error) => {
                    self.mailbox = None;
                    self.count_unfinished(true);
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
        Poll::Ready(None)
    }

    fn abort_a_choice(&mut self) -> Option<Delta> {
        let choice = self.choices.iter().position(Option::is_some)?;
        let text = self.choices[choice].as_mut()?.unsent_text();
        self.finish(choice, &Finish::Aborted, Instant::now());
        // The abort's own cancel may have overtaken a submission whose grammar was compiling.
        if self.mailbox.is_none() {
            self.engine.step_loop(self.replica).send(Command::Cancel { request: self.number });
        }
        Some(Delta { choice, text, token: None, logprobs: None, finish: Some(Finish::Aborted) })
    }

    /// `None` if the token was drawn past a stop string.
    fn read(&mut self, mut token: Token, version: Arc<str>) -> Option<Delta> {
        let choice = self.choices[token.choice].as_mut()?;
        let record = &mut self.records[token.choice];
        let mut piece = Default::default();
        if let Some(id) = token.id {
            match record.versions.last_mut().filter(|latest| latest.0 == version) {
                Some(latest) => latest.1.end += 1,
                None => record.versions.push((version, choice.tokens..choice.tokens + 1)),
            }
            record.experts.append(&mut token.experts);
            record.logits = std::mem::take(&mut token.logits);
            choice.tokens += 1;
            choice.first_token.get_or_insert(token.at);
            self.usage.completion_tokens += 1;
            if !token.stopped || self.show_stop_token {
                let detokenizer = choice.detokenizer.get_or_insert_with(|| self.detokenizer.after(&self.prompt).into());
                piece = detokenizer.push(id, choice.tokens > self.min_tokens);
            }
        }
        let finish = match (piece.stop, token.id.filter(|_| token.stopped)) {
            (Some(stop), _) => {
                self.engine
                    .step_loop(self.replica)
                    .send(Command::Finish { request: self.number, choice: token.choice });
                Some(Finish::StopString(stop))
            }
            (None, _) if !token.last => None,
            (None, stop) => {
                piece.text += &choice.unsent_text();
                Some(stop.map_or(Finish::Length, |id| {
                    if self.eos.contains(&id) { Finish::Eos } else { Finish::StopToken(id) }
                }))
            }
        };
        if let Some(finish) = &finish {
            self.finish(token.choice, finish, token.at);
        }
        let logprobs = token.logprobs.and_then(|logprobs| keep(logprobs, self.top_logprobs));
        Some(Delta { choice: token.choice, text: piece.text, token: token.id, logprobs, finish })
    }

    /// Only the reader knows of stop strings, so it is the reader that counts how choices end.
    fn finish(&mut self, index: usize, finish: &Finish, at: Instant) {
        let Some(choice) = self.choices[index].take() else { return };
        if self.choices.iter().all(Option::is_none) {
            self.mailbox = None;
        }
        let stats = &mut *lock(&self.engine.step_loop(self.replica).shared.stats);
        match finish {
            Finish::Aborted => return stats.finished_abort += 1,
            Finish::Length => stats.finished_length += 1,
            _ => stats.finished_stop += 1,
        }
        stats.e2e_latency.observe((at - self.arrived).as_secs_f64());
        stats.decode_time.observe((at - choice.first_token.unwrap_or(at)).as_secs_f64());
        stats.request_prompt_tokens.observe(self.prompt.len() as f64);
        stats.request_generation_tokens.observe(choice.tokens as f64);
    }

    fn count_unfinished(&mut self, failed: bool) {
        let unfinished = self.choices.iter_mut().filter_map(Option::take).count() as u64;
        let stats = &mut *lock(&self.engine.step_loop(self.replica).shared.stats);
        if failed {
            stats.finished_error += unfinished;
        } else {
            stats.finished_abort += unfinished;
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        // The mailbox goes first: a submission that this cancel overtakes then finds itself abandoned.
        if self.mailbox.take().is_some() {
            self.count_unfinished(false);
            self.engine.step_loop(self.replica).send(Command::Cancel { request: self.number });
        }
    }
}

/// A row reports as many alternatives as its prompt or its reply asks for, so each keeps its own `count`.
fn keep(mut logprobs: Logprobs, count: Option<usize>) -> Option<Logprobs> {
    logprobs.top.truncate(count?);
    Some(logprobs)
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
