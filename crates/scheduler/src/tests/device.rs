//! A model whose every pick is a digest of all the KV slots that it read. A page that is wrong, stale, unwritten or
//! shared between tenants changes its output. Its draft model is the same with KV of its own, and errs on purpose.

use anyhow::Result;
use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::sampler::noise_key;
use tokmill_runtime::{
    Batching, Compute, Host, Logprobs, Mask, PageId, Pick, Role, Row, RowState, Rows, Span, Step, StepOutput,
};

use crate::Job;

/// Few enough that sequences often agree by chance, and so share generated pages.
pub const VOCAB: u64 = 12;

/// `None` is NaN.
type Number = Option<u64>;

fn fold(sum: Number, next: Number) -> Number {
    Some(noise_key(sum?, next? as usize))
}

fn embed(token: TokenId, position: usize, tenant: usize) -> Number {
    Some(noise_key(u64::from(token) << 8 | tenant as u64, position))
}

/// What a sparse position adds to what it stores and reads: its settings, and a state that all earlier ones changed.
fn sparse_mark(row: &RowState, position: usize, state: &mut u64) -> u64 {
    let (Some(kept), Some(sparse)) = (row.kept(position), &row.sampling.sparse) else { return 0 };
    *state = noise_key(*state, position) * u64::from(sparse.stateful);
    noise_key(*state, kept << 8 | sparse.first << 4 | sparse.policy)
}

/// The pick at `position`, with the digest as its rank. `given` is the token there, if it is known.
fn pick(digest: Number, given: Option<TokenId>, seed: u64) -> Pick {
    let drawn = fold(digest, Some(seed)).map_or(0, |noise| (noise % VOCAB) as TokenId);
    let logprobs = digest.map(|digest| Logprobs { logprob: 0.0, rank: digest as u32, ..Logprobs::default() });
    Pick { token: given.unwrap_or(drawn), logprobs, corrupted: digest.is_none(), ..Pick::default() }
}

/// What one choice of a job gives, worked out with no pages, steps or scheduler.
pub fn solo(job: &Job, choice: usize) -> Vec<Pick> {
    let mut tokens = job.prompt.tokens.to_vec();
    let (mut first, mut second, mut picks) = (Some(0), Some(0), Vec::new());
    let (row, mut state) =
        (RowState { prompt_len: tokens.len(), sampling: job.sampling.clone(), ..RowState::default() }, 0);
    for position in 1..job.max_len() {
        first = fold(first, embed(tokens[position - 1], position - 1, job.sampling.top_k));
        second = fold(second, fold(first, Some(sparse_mark(&row, position - 1, &mut state))));
        let given = tokens.get(position).copied();
        let forced = || job.forced.get(position - row.prompt_len).copied();
        let pick = pick(second, given.or_else(forced), job.sampling.seed + choice as u64);
        let token = pick.token;
        if given.is_none() || job.score_prompt && choice == 0 {
            picks.push(pick);
        }
        if given.is_none() {
            tokens.push(token);
            if job.stop_tokens.contains(&token) {
                break;
            }
        }
    }
    picks
}

/// What a page holds in each layer.
pub type Contents = [[Number; PAGE_TOKENS]; 2];

/// A page of a job's prompt, as another worker would have computed it.
pub fn dense_page(job: &Job, index: usize) -> Contents {
    let (mut sum, mut page) = (Some(0), Contents::default());
    for (position, &token) in job.prompt.tokens[..(index + 1) * PAGE_TOKENS].iter().enumerate() {
        let own = embed(token, position, job.sampling.top_k);
        sum = fold(sum, own);
        (page[0][position % PAGE_TOKENS], page[1][position % PAGE_TOKENS]) = (own, fold(sum, Some(0)));
    }
    page
}

pub struct Device {
    host: Host,
    pub models: Models,
}

pub struct Models {
    batching: Batching,
    /// For each role, two layers: the first holds tokens, and the second what attending to the first gave.
    kv: [[Vec<Number>; 2]; 2],
    states: Vec<u64>,
    faulty: Option<Row>,
    /// The positions that the draft model has computed.
    pub draft_work: usize,
    /// It has read KV that was not its row's, which the output cannot show.
    pub draft_misled: bool,
    /// A fault: the target agrees with every draft.
    pub gullible: bool,
}

impl Device {
    pub fn new(batching: Batching, pages: usize, drafter: Option<&Drafter>) -> Self {
        let kv = [(); 2].map(|()| [(); 2].map(|()| vec![None; pages * PAGE_TOKENS]));
        let states = vec![0; batching.rows];
        let models = Models { batching, kv, states, faulty: None, draft_work: 0, draft_misled: false, gullible: false };
        Self { host: Host::new(batching.rows, drafter), models }
    }

    pub fn read(&self, page: PageId) -> Contents {
        self.models.kv[Role::Target as usize].each_ref().map(|layer| layer.as_chunks().0[page.0 as usize])
    }

    pub fn write(&mut self, page: PageId, contents: Contents) {
        let layers = self.models.kv[Role::Target as usize].iter_mut();
        layers.zip(contents).for_each(|(layer, values)| layer.as_chunks_mut().0[page.0 as usize] = values);
    }

    /// Loses every page.
    pub fn sleep(&mut self) {
        self.models.kv.iter_mut().flatten().for_each(|layer| layer.fill(Some(0)));
    }

    /// Runs a step, after checking that it is legal. The span of the `faulty` row stores NaN.
    pub fn run(&mut self, step: Step, faulty: Option<Row>) -> StepOutput {
        self.models.check(&step.spans);
        assert!(step.admissions.iter().all(|new| step.spans.iter().any(|span| span.row == new.row)));
        step.admissions.iter().for_each(|new| self.models.states[new.row.0 as usize] = 0);
        self.models.faulty = faulty;
        self.host.draft(step, &mut self.models).unwrap();
        self.host.forward(&mut self.models).unwrap();
        self.host.sample(&[], &mut self.models).unwrap()
    }
}

impl Models {
    fn check(&self, spans: &[Span]) {
        assert!(spans.iter().map(|span| span.len).sum::<usize>() <= self.batching.step_tokens);
        assert!(spans.iter().map(|span| span.picks).sum::<usize>() <= self.batching.picks);
        let spans_of = |row| spans.iter().filter(|span| span.row == row).count();
        assert!(spans.iter().all(|span| span.len >= span.picks.max(1) && spans_of(span.row) == 1));
    }
}

fn slot(row: &RowState, at: usize) -> usize {
    row.slot(at).0.0 as usize * PAGE_TOKENS + row.slot(at).1
}

fn attend(layer: &[Number], row: &RowState, end: usize) -> Vec<Number> {
    let sums = (0..end).scan(Some(0), |sum, at| {
        *sum = fold(*sum, layer[slot(row, at)]);
        Some(*sum)
    });
    sums.collect()
}

impl Compute for Models {
    fn forward(&mut self, role: Role, rows: &Rows, spans: &[Span]) -> Result<()> {
        self.check(spans);
        let sparse = |span: &Span| (span.start..span.end()).filter(|&at| rows[span.row].kept(at).is_some()).count();
        assert!(role == Role::Draft || spans.iter().map(sparse).sum::<usize>() <= self.batching.picks);
        let [first, second] = &mut self.kv[role as usize];
        let own = |row: &RowState, at: usize| embed(row.tokens[at], at, row.sampling.top_k);
        for span in spans {
            let (row, is_sound) = (&rows[span.row], role == Role::Draft || self.faulty != Some(span.row));
            (span.start..span.end()).for_each(|at| first[slot(row, at)] = own(row, at).filter(|_| is_sound));
        }
        for span in spans {
            let row = &rows[span.row];
            let sums = attend(first, row, span.end());
            for at in span.start..span.end() {
                let mark = sparse_mark(row, at, &mut self.states[span.row.0 as usize]);
                second[slot(row, at)] = fold(sums[at], Some(mark));
            }
            if role == Role::Draft {
                self.draft_work += span.len;
                self.draft_misled |= (0..span.end()).any(|at| first[slot(row, at)] != own(row, at));
            }
        }
        Ok(())
    }

    fn picks(&mut self, role: Role, rows: &Rows, spans: &[Span], _: &[Mask]) -> Result<Vec<Pick>> {
        let pick = |(row, position): (Row, usize)| {
            let row = &rows[row];
            let digest = attend(&self.kv[role as usize][1], row, position)[position - 1];
            let given = row.tokens.get(position).filter(|_| position < row.known() || self.gullible);
            let errs = role == Role::Draft && digest.is_some_and(|digest| digest.is_multiple_of(5));
            pick(digest, given.copied(), row.sampling.seed + u64::from(errs))
        };
        Ok(Rows::picks(spans).map(pick).collect())
    }
}
