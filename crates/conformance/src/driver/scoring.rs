//! Ways to score texts, for the checks that compare logprobs.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

use anyhow::{Result, bail};
use tokmill_program::{Program, TokenId};
use tokmill_runtime::{Logprobs, Options, Platform, Sampling};

use crate::driver::{Driver, ROWS, RequestId, Seen, options};
use crate::programs::model::{Model, POISON, VOCAB};
use crate::programs::texts::Text;

const ALTERNATIVES: usize = 5;

/// Each power of two up to `limit`, with both its neighbours.
pub fn around_powers_of_two(limit: usize) -> Vec<usize> {
    (1..=limit + 1).filter(|size| (size - 1..=size + 1).any(usize::is_power_of_two)).collect()
}

/// Reports logprobs, and never draws the poison.
pub fn reporting(seed: u64) -> Sampling {
    let suppress = vec![POISON];
    let min_tokens = 1000;
    Sampling { seed, logprobs: Some(ALTERNATIVES), suppress, min_tokens, ..Sampling::default() }
}

impl Seen {
    /// The logprobs of a sound request.
    pub fn logprobs(&self) -> Result<&Logprobs> {
        match &self.pick.logprobs {
            Some(logprobs) if !self.pick.corrupted && logprobs.top.len() == ALTERNATIVES => Ok(logprobs),
            _ => bail!("expected logprobs with {ALTERNATIVES} alternatives, but got {:?}: {self}", self.pick),
        }
    }
}

impl Model {
    pub fn options(&self) -> Options {
        Options { cache_groups: self.grouped, fusion: self.fusion, ..options(VOCAB, self.weights, self.kv) }
    }
}

impl Driver {
    pub fn for_model(platform: &dyn Platform, model: &Model, program: &Program) -> Result<Self> {
        Self::new(platform, program, &model.options())
    }

    pub fn add_text(&mut self, text: &[TokenId]) -> RequestId {
        self.add(text, reporting(0))
    }

    /// A text whose pages others may share.
    pub fn add_owner(&mut self, text: &[TokenId]) -> RequestId {
        let id = self.add_text(text);
        self.keep_pages(id);
        id
    }

    /// How many positions a request can compute without drawing a token.
    pub fn unscored(&self, id: RequestId) -> usize {
        self.remaining(id) - 1
    }

    /// Scores all that is left of a request, with nothing else in its steps.
    pub fn score(&mut self, id: RequestId) -> Result<()> {
        while self.unscored(id) > 0 {
            let len = self.unscored(id).min(ROWS);
            self.step(vec![id.work(len, len)])?;
        }
        Ok(())
    }

    pub fn score_each(&mut self, texts: &[Text]) -> Result<()> {
        for text in texts {
            let id = self.add_text(text);
            self.score(id)?;
            self.release(id);
        }
        Ok(())
    }

    /// Runs steps of exactly these sizes over the texts, end to end and round again, with as many picks as fit.
    pub fn sweep(&mut self, texts: &[Text], sizes: &[usize]) -> Result<()> {
        let mut texts = texts.iter().cycle();
        let mut open = None;
        for &size in sizes {
            let mut work = Vec::new();
            let mut left = size;
            let mut done = Vec::new();
            while left > 0 {
                let id = open.take().unwrap_or_else(|| self.add_text(texts.next().expect("there are texts")));
                let len = self.unscored(id).min(left);
                work.push(id.work(len, len * size.min(ROWS) / size));
                left -= len;
                if len < self.unscored(id) { open = Some(id) } else { done.push(id) }
            }
            self.step(work)?;
            for id in done {
                self.release(id);
            }
        }
        if let Some(id) = open {
            self.release(id);
        }
        Ok(())
    }

    /// Waits for every step. Each pick comes with a digest of its token and all before it, which alone decide it.
    pub fn finish_keyed(&mut self) -> Result<Vec<(u64, Seen)>> {
        let mut digests = HashMap::<RequestId, Vec<u64>>::new();
        let seen = self.finish()?;
        let keyed = |seen: Seen| {
            let digests = digests.entry(seen.request).or_insert_with(|| {
                let mut hasher = DefaultHasher::new();
                let digest = |&token: &TokenId| {
                    hasher.write_u32(token);
                    hasher.finish()
                };
                self.request(seen.request).tokens.iter().map(digest).collect()
            });
            (digests[seen.position], seen)
        };
        Ok(seen.into_iter().map(keyed).collect())
    }
}
