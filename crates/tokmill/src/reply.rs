//! A reply, one token at a time.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;

use tokmill_frontend::Kind;

use crate::{Error, Model};

/// A reply that is being generated. It advances whether or not it is read; dropping it cancels it.
#[must_use = "dropping a reply cancels it"]
pub struct Reply {
    reply: tokmill_frontend::Reply,
}

/// What one token added to a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// Empty while a character, or what may become a stop string, is incomplete.
    pub text: String,
    /// `None` only in the last piece of an aborted reply.
    pub token: Option<u32>,
    /// The token's, if [`crate::Params::logprobs`] is set.
    pub logprob: Option<f32>,
    /// Set on the last piece.
    pub finish: Option<Finish>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, or a stop string did.
    Stop,
    /// It reached `max_tokens` or the end of the context.
    Length,
    /// [`Model::abort_requests`] ended it, or a pause or a sleep did.
    Aborted,
}

impl Reply {
    pub(crate) fn new(reply: tokmill_frontend::Reply) -> Self {
        Self { reply: reply.unparsed() }
    }

    /// The prompt's token ids.
    pub fn prompt(&self) -> &[u32] {
        self.reply.generation(0).prompt()
    }

    /// Each version of the weights, and which of the tokens read so far it drew.
    pub fn weight_versions(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        self.reply.record(0).versions.iter().map(|(version, tokens)| (&**version, tokens.clone()))
    }

    /// For the prompt's tokens and those read so far but the last: the experts of each layer that has any, best first.
    pub fn routed_experts(&self) -> impl Iterator<Item = Vec<&[u16]>> {
        let (experts, routing) = (&self.reply.record(0).experts, self.reply.frontend.engine().info().routing);
        routing.into_iter().flat_map(|it| experts.chunks(it.width()).map(move |token| token.chunks(it.top_k).collect()))
    }

    /// Waits for the end, and returns the text that has not been read yet.
    pub fn text(self) -> Result<String, Error> {
        self.map(|piece| Ok(piece?.text)).collect()
    }
}

impl Iterator for Reply {
    type Item = Result<Piece, Error>;

    /// Blocks until the next token.
    fn next(&mut self) -> Option<Self::Item> {
        let reason = |finish| match finish {
            tokmill_engine::Finish::Length => Finish::Length,
            tokmill_engine::Finish::Aborted => Finish::Aborted,
            _ => Finish::Stop,
        };
        let output = pollster::block_on(poll_fn(|context| self.reply.poll_next(context)))?;
        Some(output.map_err(Error::from_engine).map(|output| Piece {
            text: output.text_of(&Kind::Text),
            token: output.tokens.first().copied(),
            logprob: output.logprobs.first().map(|it| it.logprob),
            finish: output.finish.map(reason),
        }))
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Reply").field("model", &Model { frontend: self.reply.frontend.clone() }).finish_non_exhaustive()
    }
}
