//! What goes to a platform for one step, and what comes back.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokmill_program::{PAGE_TOKENS, TokenId};

use crate::adapters::AdapterSlot;
use crate::embedding::Embedding;
use crate::sparse::{Kept, Sparse};

/// The most alternatives that a position can report.
pub const MAX_TOP_LOGPROBS: usize = 20;
/// The most entries in [`Sampling::bias`], and in [`Sampling::suppress`].
pub const MAX_BIASES: usize = 1024;
/// The most entries in [`Span::snapshots`].
pub const MAX_SNAPSHOTS: usize = 4;

/// One page of the KV pool: 16 tokens of one group of layers, or a piece of a recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PageId(pub u32);

/// The device state that a running request owns: its tokens, page tables and sampling settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Row(pub u32);

/// Steps take effect in the order submitted, so a later step may reuse a row or a page while an earlier one is in
/// flight. Within a layer, every span stores its KV before any span attends, so a span may read a page that another
/// span of the same step fills.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub admissions: Vec<Admission>,
    /// At least one, and at most one for each row.
    pub spans: Vec<Span>,
    /// The host needs the draft tokens, to make masks for the positions after them.
    pub shows_drafts: bool,
}

/// Gives a row to a request, with empty page tables. The same step holds the row's first span.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Admission {
    pub row: Row,
    /// The prompt, then whatever was generated before a preemption.
    pub tokens: Vec<TokenId>,
    pub prompt_len: usize,
    pub sampling: Sampling,
    /// Any needs [`crate::Options::embeddings`].
    pub embeddings: Vec<Embedding>,
    /// For a recurrent program: the row's own [`StatePages::working`](crate::StatePages::working) pages, which may hold
    /// anything. After each span, the first of them are a snapshot at that span's [`Span::state_position`], unless that is 0.
    pub state: Vec<PageId>,
    /// Unless its first span starts at 0: a snapshot at that span's start, from an earlier step. Only that span reads it,
    /// and its pages may be the first of `state`.
    pub restore: Vec<PageId>,
    /// Any needs [`crate::Options::adapters`]. The slot's load has ended, and no other starts while the row has spans to come.
    pub adapter: Option<AdapterSlot>,
}

/// The state of all recurrent ops once they have taken the tokens before `position`, which is a multiple of 16.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub position: usize,
    /// [`StatePages::snapshot`](crate::StatePages::snapshot) of them.
    pub pages: Vec<PageId>,
}

/// Computes positions `start..start + len` of a row. The row's pages hold the KV of all earlier positions.
///
/// The host plans a span as if all drafts in flight were accepted. One that would start past its row's newest token
/// moves back to start there, which undoes the drafts that were not.
///
/// If [`Options::keeps_embeddings_whole`](crate::Options::keeps_embeddings_whole), no span ends inside an embedding. One may
/// start inside it, on pages that another row computed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    pub row: Row,
    pub start: usize,
    pub len: usize,
    /// Appended to the row's page tables, which then cover `start + len` tokens. With several cache groups, there is a
    /// page for each group in turn, and then the same for the next 16 tokens.
    ///
    /// A page that has never been written for this row may hold anything, NaN included. So may one that a group's
    /// window has passed: its place in the table names some page of the pool, which another row may be using.
    pub new_pages: Vec<PageId>,
    /// How many of the span's last positions yield a [`Pick`] of the token after them. A token that came with the
    /// admission is only scored. Any other is drawn and appended to the row, where the next step finds it.
    pub picks: usize,
    /// With this, the span is the row's newest token and then its drafts, and every position picks.
    pub draft: Option<Draft>,
    /// To be written, at positions after `start` and up to `end()`. A span that has any has no drafts, and cannot move back.
    pub snapshots: Vec<Snapshot>,
}

impl Span {
    /// Where the row's recurrent state rests after this span, once that is at its true start: the last multiple of 16
    /// that no draft lies before. The platform keeps the inputs from there on and replays them, so a draft that is not
    /// accepted leaves no trace.
    pub fn state_position(&self) -> usize {
        let sure = if self.draft.is_some() { self.start + 1 } else { self.end() };
        sure / PAGE_TOKENS * PAGE_TOKENS
    }

    pub fn drafts(&self) -> usize {
        self.draft.map_or(0, |draft| draft.tokens)
    }

    pub fn is_of_head(&self) -> bool {
        self.draft.is_some_and(|draft| draft.by_head)
    }

    /// The positions before it that a head catches up on. If it has moved back, so have they, as far as there are any.
    pub fn lacking(&self) -> Range<usize> {
        let draft = self.draft.unwrap_or_default();
        self.start.saturating_sub(draft.behind)..(self.start + draft.catch_up).saturating_sub(draft.behind)
    }

    pub fn end(&self) -> usize {
        self.start + self.len
    }

    /// Its positions in a source of `len` rows.
    pub fn in_source(&self, len: usize) -> Range<usize> {
        self.start.min(len)..self.end().min(len)
    }

    /// What is left of it from a program's [`text_start`](tokmill_program::Program::text_start) on. No earlier position picks.
    pub fn in_text(&self, text_start: usize) -> Option<Self> {
        let start = self.start.max(text_start);
        let snapshots = self.snapshots.clone();
        (start < self.end()).then(|| Self { start, len: self.end() - start, new_pages: Vec::new(), snapshots, ..*self })
    }
}

/// The drafter's part in a span that starts with its row's newest token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Draft {
    /// The span's last positions hold this many draft tokens, or fewer if the drafter has no more.
    pub tokens: usize,
    /// The positions just before the span whose KV a draft model or a head lacks.
    pub behind: usize,
    /// How many of those it computes in this step, oldest first. It drafts only once that is all of them.
    pub catch_up: usize,
    /// The head drafts, and not the lookup beside it. An earlier step has then computed the position before the span.
    pub by_head: bool,
}

/// What became of a span's [`Draft`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub drafted: usize,
    /// The span has one pick more than this.
    pub accepted: usize,
    /// The drafter guessed the first pick. A lookup costs so little that it guesses even when it may not draft, and beside
    /// a head this is always its guess.
    pub foreseen: bool,
}

/// How a row's tokens are drawn. [`Rows::pick`](crate::Rows::pick) is the definition, which a device's sampler follows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub seed: u64,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Added to logits. Each token appears once.
    pub bias: Vec<(TokenId, f32)>,
    /// Not drawn until `min_tokens` have been generated.
    pub suppress: Vec<TokenId>,
    pub min_tokens: usize,
    /// If the tokens from this one up are together likelier than any other, one of them is drawn: Whisper's timestamps.
    pub pooled_from: Option<TokenId>,
    /// Report logprobs, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Report the distribution that a token was drawn from, not the model's own.
    pub processed_logprobs: bool,
    /// Which pages its generated positions attend to. A row whose policy has state, or reports, gets no drafts.
    pub sparse: Option<Sparse>,
    /// Fill in [`Pick::experts`]. The runner must have [`crate::Options::records_experts`].
    pub experts: bool,
    /// Fill in [`Pick::logits`]. It needs [`crate::Feature::Pooling`].
    pub logits: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            seed: 0,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            bias: Vec::new(),
            suppress: Vec::new(),
            min_tokens: 0,
            pooled_from: None,
            logprobs: None,
            processed_logprobs: false,
            sparse: None,
            experts: false,
            logits: false,
        }
    }
}

/// The tokens that a row may draw in one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mask {
    pub row: Row,
    /// For its next token, and then for the token after each draft. Nothing is drawn past the last of these.
    /// Token `t` is bit `t % 32` of word `t / 32`, and missing words are zero.
    pub allowed: Vec<Vec<u32>>,
}

impl Mask {
    pub fn new(row: Row, allowed: Vec<Vec<u32>>) -> Self {
        Self { row, allowed }
    }
}

/// What a step drew or scored.
#[derive(Clone, Debug, Default)]
pub struct StepOutput {
    /// Each span's picks, in the order of the step's spans. Those after a draft that was not accepted are left out.
    pub picks: Vec<Pick>,
    /// One for each span that has a [`Draft`].
    pub verdicts: Vec<Verdict>,
    /// Empty unless the runner is profiling.
    pub kernels: Vec<KernelTime>,
}

/// One token, drawn or scored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pick {
    pub token: TokenId,
    /// Present if the row's sampling asks for them.
    pub logprobs: Option<Logprobs>,
    /// A logit was not finite, or no token was allowed. A drawn `token` is then 0, and there are no logprobs.
    pub corrupted: bool,
    /// If the row asks for them: `[position][layer][rank]`, for the positions of [`crate::Routing::reported`].
    pub experts: Vec<u16>,
    /// If the row asks for them, and the pick is not corrupted: the program's output, as it is.
    pub logits: Vec<f32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub logprob: f32,
    /// One more than the number of likelier tokens.
    pub rank: u32,
    /// The likeliest tokens, best first, ties by id. Tokens that are ruled out do not appear.
    pub top: Vec<(TokenId, f32)>,
    /// What the position before the token read, if it was sparse and [`Sparse::report`] is set.
    pub kept: Option<Kept>,
}

#[derive(Clone, Debug)]
pub struct KernelTime {
    pub name: &'static str,
    /// Since profiling was switched on.
    pub start: Duration,
    pub duration: Duration,
}
