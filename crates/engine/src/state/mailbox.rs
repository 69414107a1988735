//! Carries one request's output from the step loop to its reader. Posting never waits for the reader.
//!
//! A mailbox that fills up has its request suspended, until the reader has taken half of it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokmill_program::TokenId;
use tokmill_runtime::Logprobs;

use crate::error::{Error, lock};

pub(crate) enum Message {
    /// How much of the prompt was found in the cache.
    Cached(usize),
    /// The logprobs of the whole prompt.
    Scores(Vec<Logprobs>),
    /// The version of the weights that draw the tokens from here on.
    Weights(Arc<str>),
    Token(Token),
    /// Every choice ends here.
    Aborted,
}

pub(crate) struct Token {
    pub choice: usize,
    /// `None` ends a choice that draws nothing.
    pub id: Option<TokenId>,
    pub logprobs: Option<Logprobs>,
    pub experts: Vec<u16>,
    /// The choice ends here.
    pub last: bool,
    /// It ends because this is a stop token.
    pub stopped: bool,
    pub at: Instant,
}

impl Message {
    /// What it counts against the limit on unread output. Scores and experts have limits of their own.
    fn bytes(&self) -> usize {
        let top = if let Self::Token(Token { logprobs: Some(logprobs), .. }) = self { &logprobs.top[..] } else { &[] };
        size_of::<Self>() + size_of_val(top)
    }
}

#[derive(Default)]
struct Contents {
    accepted: bool,
    messages: VecDeque<Message>,
    error: Option<Error>,
    bytes: usize,
    /// It passed its limit, and the reader has not caught up since.
    is_full: bool,
    reader: Option<Waker>,
}

pub(crate) struct Mailbox {
    contents: Mutex<Contents>,
    max_bytes: usize,
}

impl Mailbox {
    pub fn new(max_bytes: usize) -> Self {
        Self { contents: Mutex::default(), max_bytes }
    }

    /// Says that the request has passed its last check.
    pub fn accept(&self) {
        self.change(|contents| contents.accepted = true);
    }

    pub fn post(&self, message: Message) {
        self.change(|contents| {
            contents.bytes += message.bytes();
            contents.messages.push_back(message);
        });
    }

    /// Whether the request is to be suspended. If it is, [`Self::has_caught_up`] will tell the reader to resume it.
    pub fn has_filled_up(&self) -> bool {
        let mut contents = lock(&self.contents);
        contents.is_full |= contents.bytes > self.max_bytes;
        contents.is_full
    }

    /// True once for each time that it filled up.
    pub fn has_caught_up(&self) -> bool {
        let mut contents = lock(&self.contents);
        contents.bytes <= self.max_bytes / 2 && std::mem::take(&mut contents.is_full)
    }

    /// Replaces whatever is unread with an error. The first error stands.
    pub fn fail(&self, error: Error) {
        self.change(|contents| {
            contents.error.get_or_insert(error);
            contents.messages = VecDeque::new();
        });
    }

    /// An error that comes after acceptance is left for the stream, however soon it comes.
    pub fn poll_accepted(&self, cx: &Context) -> Poll<Result<(), Error>> {
        self.poll(cx, |contents| if contents.accepted { Some(Ok(())) } else { contents.error.clone().map(Err) })
    }

    pub fn poll_message(&self, cx: &Context) -> Poll<Result<Message, Error>> {
        self.poll(cx, |contents| {
            if let Some(error) = &contents.error {
                return Some(Err(error.clone()));
            }
            let message = contents.messages.pop_front()?;
            contents.bytes -= message.bytes();
            Some(Ok(message))
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> T {
        let mut contents = lock(&self.contents);
        let result = change(&mut contents);
        let reader = contents.reader.take();
        drop(contents);
        if let Some(reader) = reader {
            reader.wake();
        }
        result
    }

    fn poll<T>(&self, cx: &Context, read: impl FnOnce(&mut Contents) -> Option<T>) -> Poll<T> {
        let mut contents = lock(&self.contents);
        let ready = read(&mut contents);
        if ready.is_none() {
            contents.reader = Some(cx.waker().clone());
        }
        ready.map_or(Poll::Pending, Poll::Ready)
    }
}
