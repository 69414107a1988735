//! A reply, one token at a time.

use std::fmt;

use tokmill_engine::Generation;

use crate::{Error, Model};

/// A reply that is being generated. It advances whether or not it is read; dropping it cancels it.
#[must_use = "dropping a reply cancels it"]
pub struct Reply {
    generation: Generation,
    model: Model,
}

/// What one token added to a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// Empty while a character, or what may become a stop string, is incomplete.
    pub text: String,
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
}

impl Reply {
    pub(crate) fn new(generation: Generation, model: Model) -> Self {
        Self { generation, model }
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
        let reason = |finish| if finish == tokmill_engine::Finish::Length { Finish::Length } else { Finish::Stop };
        let delta = self.generation.blocking_next()?.map_err(Error::from_engine);
        Some(delta.map(|delta| Piece { text: delta.text, finish: delta.finish.map(reason) }))
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Reply").field("model", &self.model).finish_non_exhaustive()
    }
}
