//! Carries one request's output from the step loop to its reader. Posting never waits for the reader.
//!
//! A mailbox that fills up has its request suspended, until the reader has taken half of it. It is full at its own limit,
//! or sooner if other mailboxes have taken the memory that they share.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokmill_program::TokenId;
use tokmill_runtime::Logprobs;
use tokmill_scheduler::PageScores;

use crate::error::{Error, lock};
use crate::memory::{Budget, Reservation};

/// A queue may have twice the capacity that it uses.
const MEMORY_PER_BYTE: usize = 2;
/// One part in this many of a mailbox's limit is its own.
const OWN_SHARE: usize = 64;

pub(crate) enum Message {
    /// How much of the prompt was found in the cache.
    Cached(usize),
    /// The logprobs of the whole prompt.
    Scores(Vec<PageScores>),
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
    pub logits: Vec<f32>,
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
    /// The bytes that it could hold when it filled up, if the reader has not caught up since.
    full_at: Option<usize>,
    reader: Option<Waker>,
}

pub(crate) struct Mailbox {
    contents: Mutex<Contents>,
    max_bytes: usize,
    memory: Reservation,
}

impl Mailbox {
    pub fn new(max_bytes: usize, budget: &Budget) -> Self {
        Self { contents: Mutex::default(), max_bytes, memory: budget.reservation(max_bytes / OWN_SHARE) }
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
        let has_memory = self.memory.try_grow_to(MEMORY_PER_BYTE * contents.bytes).is_ok();
        if contents.bytes > self.max_bytes || !has_memory {
            contents.full_at = contents.full_at.or(Some(contents.bytes.min(self.max_bytes)));
        }
        contents.full_at.is_some()
    }

    /// True once for each time that it filled up.
    pub fn has_caught_up(&self) -> bool {
        let mut contents = lock(&self.contents);
        let bytes = contents.bytes;
        contents.full_at.take_if(|full_at| bytes <= *full_at / 2).is_some()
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
            if contents.messages.is_empty() && self.memory.is_shared() {
                contents.messages = VecDeque::new();
                self.memory.shrink_to(0);
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the bytes that it took.
    fn fill(mailbox: &Mailbox) -> usize {
        while !mailbox.has_filled_up() {
            mailbox.post(Message::Cached(0));
        }
        lock(&mailbox.contents).bytes
    }

    #[test]
    fn a_mailbox_fills_up_early_while_others_have_the_shared_memory_and_still_goes_on() {
        let budget = Budget::default();
        let limit = 1 << 20;
        assert!(fill(&Mailbox::new(limit, &budget)) > limit);

        let others: Vec<_> = (0..224).map(|_| budget.reservation(0)).collect();
        others.iter().for_each(|other| other.try_grow_to(1 << 20).unwrap());
        let mailbox = Mailbox::new(limit, &budget);
        assert!(fill(&mailbox) <= limit / OWN_SHARE);
        while !mailbox.has_caught_up() {
            assert!(mailbox.poll_message(&Context::from_waker(Waker::noop())).is_ready());
        }
        assert!(!mailbox.has_filled_up());
    }
}
