//! A model whose every pick is a digest of all the KV slots that it read. A page that is wrong, stale, unwritten or
//! shared between tenants changes its output.

use tokmill_program::sampler::noise_key;
use tokmill_program::{Batching, Logprobs, PAGE_TOKENS, Pick, Row, RowState, Rows, Span, Step, TokenId};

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
    let logprobs = digest.map(|digest| Logprobs { logprob: 0.0, rank: digest as u32, top: Vec::new(), kept: None });
    Pick { token: given.unwrap_or(drawn), logprobs, corrupted: digest.is_none() }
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

pub struct Device {
    batching: Batching,
    rows: Rows,
    /// Two layers: the first holds tokens, and the second what attending to the first gave.
    kv: [Vec<Number>; 2],
    states: Vec<u64>,
}

impl Device {
    pub fn new(batching: Batching, pages: usize) -> Self {
        Self {
            batching,
            rows: Rows::new(batching.rows),
            kv: [(); 2].map(|()| vec![None; pages * PAGE_TOKENS]),
            states: vec![0; batching.rows],
        }
    }

    /// Runs a step, after checking that it is legal. The span of the `faulty` row stores NaN.
    pub fn run(&mut self, step: Step, faulty: Option<Row>) -> Vec<Pick> {
        assert!(step.spans.iter().map(|span| span.len).sum::<usize>() <= self.batching.step_tokens);
        assert!(step.spans.iter().map(|span| span.picks).sum::<usize>() <= self.batching.rows);
        let spans_of = |row| step.spans.iter().filter(|span| span.row == row).count();
        assert!(step.spans.iter().all(|span| span.len >= span.picks.max(1) && spans_of(span.row) == 1));
        assert!(step.admissions.iter().all(|new| spans_of(new.row) == 1));

        step.admissions.iter().for_each(|new| self.states[new.row.0 as usize] = 0);
        let spans = self.rows.begin(step);
        let sparse =
            |span: &Span| (span.start..span.end()).filter(|&at| self.rows[span.row].kept(at).is_some()).count();
        assert!(spans.iter().map(sparse).sum::<usize>() <= self.batching.rows);
        let slot = |row: &RowState, at| row.slot(at).0.0 as usize * PAGE_TOKENS + row.slot(at).1;
        let attend = |layer: &[Number], row: &RowState, end| -> Vec<Number> {
            let sums = (0..end).scan(Some(0), |sum, at| {
                *sum = fold(*sum, layer[slot(row, at)]);
                Some(*sum)
            });
            sums.collect()
        };
        let [first, second] = &mut self.kv;
        for span in &spans {
            let row = &self.rows[span.row];
            for at in span.start..span.end() {
                first[slot(row, at)] =
                    embed(row.tokens[at], at, row.sampling.top_k).filter(|_| faulty != Some(span.row));
            }
        }
        for span in &spans {
            let row = &self.rows[span.row];
            let sums = attend(first, row, span.end());
            for at in span.start..span.end() {
                let mark = sparse_mark(row, at, &mut self.states[span.row.0 as usize]);
                second[slot(row, at)] = fold(sums[at], Some(mark));
            }
        }
        let mut picks = Vec::new();
        for span in &spans {
            let row = &self.rows[span.row];
            let sums = attend(second, row, span.end());
            let positions = span.end() - span.picks..span.end();
            picks.extend(positions.map(|at| pick(sums[at], row.tokens.get(at + 1).copied(), row.sampling.seed)));
        }
        self.rows.finish(&spans, &picks);
        picks
    }
}
