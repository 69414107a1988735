//! The course of a step on a platform that computes on the host: draft, compute, verify.

use anyhow::{Context, Result};
use tokmill_program::TokenId;

use crate::drafts::{self, Drafter, Lookup};
use crate::head::{HeadCompute, HeadDrafter};
use crate::{Mask, Options, PageId, Pick, Rows, Span, Step, StepOutput};

/// Which of a runner's programs is meant. It also indexes a list of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Target,
    Draft,
}

/// What a platform computes for a [`Host`], which passes its errors on.
pub trait Compute {
    /// Stores the KV of the spans, and keeps the logits of their picks.
    fn forward(&mut self, role: Role, rows: &Rows, spans: &[Span]) -> Result<()>;

    /// Every pick of that program's latest forward pass.
    fn picks(&mut self, role: Role, rows: &Rows, spans: &[Span], masks: &[Mask]) -> Result<Vec<Pick>>;

    /// For a platform with [`Feature::DraftHead`](crate::Feature::DraftHead).
    fn head(&mut self) -> Option<&mut dyn HeadCompute> {
        None
    }
}

/// Keeps the rows, drafts and samples for a runner that has only logits. Each step is `draft`, `forward`, then `sample`.
pub struct Host {
    rows: Rows,
    groups: usize,
    lookup: Option<Lookup>,
    head: Option<HeadDrafter>,
    /// The step's spans, as they turned out.
    spans: Vec<Span>,
    /// For each, those of the lookup, or else of the draft model.
    guesses: Vec<Vec<TokenId>>,
}

const NO_HEAD: &str = "the platform lists draft heads, but computes none";

impl Host {
    pub fn new(rows: usize, drafter: Option<&Drafter>) -> Self {
        let lookup = drafter.and_then(Drafter::lookup);
        Self { rows: Rows::new(rows), groups: 1, lookup, head: None, spans: Vec::new(), guesses: Vec::new() }
    }

    /// For a platform with [`Feature::DraftHead`](crate::Feature::DraftHead): keeps the states of any head, for a pool of `pages`.
    pub fn with_head(self, options: &Options, pages: usize) -> Result<Self> {
        Ok(Self { head: options.head().map(|head| HeadDrafter::new(head, options.vocab, pages)).transpose()?, ..self })
    }

    /// Visits those states of a page, which move with it.
    pub fn visit_page(&mut self, page: PageId, mut visit: impl FnMut(&mut [u8])) {
        self.head.iter_mut().for_each(|head| visit(head.states.page(page)));
    }

    /// Gives their memory back.
    pub fn sleep(&mut self) {
        self.head.iter_mut().for_each(|head| head.states.clear());
    }

    /// For a platform with [`Feature::CacheGroups`](crate::Feature::CacheGroups): rows have this many page tables.
    pub fn with_groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Begins a step, and returns each span's draft tokens.
    pub fn draft(&mut self, step: Step, compute: &mut impl Compute) -> Result<Vec<Vec<TokenId>>> {
        let Self { rows, spans, guesses, head, .. } = self;
        *spans = rows.begin(step, self.groups);
        *guesses = vec![Vec::new(); spans.len()];
        if let Some(lookup) = self.lookup {
            for (span, guesses) in spans.iter().zip(&mut *guesses).filter(|(span, _)| span.draft.is_some()) {
                let drafts = if span.is_of_head() { 0 } else { span.drafts() };
                *guesses = lookup.guess(&rows[span.row].tokens, drafts.max(1));
                guesses.iter().take(drafts).for_each(|&token| rows.push_draft(span.row, token));
            }
            if let Some(head) = head {
                let own: Vec<&Span> = spans.iter().filter(|span| span.is_of_head()).collect();
                head.draft(rows, &own, compute.head().context(NO_HEAD)?)?;
            }
        } else {
            for pass in drafts::passes(spans) {
                let (served, pass): (Vec<_>, Vec<_>) = pass.into_iter().unzip();
                compute.forward(Role::Draft, rows, &pass)?;
                let drawing = served.into_iter().zip(&pass).filter(|(_, span)| span.picks > 0);
                for ((index, span), pick) in drawing.zip(compute.picks(Role::Draft, rows, &pass, &[])?) {
                    guesses[index].push(pick.token);
                    rows.push_draft(span.row, pick.token);
                }
            }
        }
        let drafted = |span: &mut Span| {
            let (row, missing) = (&rows[span.row], span.drafts() - rows[span.row].drafts);
            (span.len, span.picks) = (span.len - missing, span.picks - missing);
            row.tokens[row.known()..].to_vec()
        };
        Ok(spans.iter_mut().map(drafted).collect())
    }

    pub fn forward(&mut self, compute: &mut impl Compute) -> Result<()> {
        compute.forward(Role::Target, &self.rows, &self.spans)?;
        let Some(head) = &mut self.head else { return Ok(()) };
        head.keep_states(&self.rows, &self.spans, compute.head().context(NO_HEAD)?)
    }

    pub fn sample(&mut self, masks: &[Mask], compute: &mut impl Compute) -> Result<StepOutput> {
        let mut output = StepOutput::default();
        let mut all = compute.picks(Role::Target, &self.rows, &self.spans, masks)?.into_iter();
        for (span, guesses) in self.spans.iter().zip(&self.guesses) {
            let masks = masks.iter().find(|mask| mask.row == span.row).map(|mask| mask.allowed.len());
            let first = output.picks.len();
            let row = &self.rows[span.row];
            let drafts = if span.is_of_head() { &row.tokens[row.known()..] } else { guesses };
            output.add_span(all.by_ref().take(span.picks).collect(), span.draft, drafts, masks);
            if let Some(verdict) = output.verdicts.last_mut().filter(|_| span.is_of_head()) {
                verdict.foreseen = guesses.first() == Some(&output.picks[first].token);
            }
            self.rows.finish(span, &output.picks[first..]);
        }
        Ok(output)
    }
}
