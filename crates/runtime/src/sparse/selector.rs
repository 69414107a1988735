//! Selection for the platforms that compute on the host: the work of a layer, and what is kept between steps.

use std::borrow::Cow;
use std::collections::HashMap;

use half::bf16;
use tokmill_program::interpreter::{dot, softmax};
use tokmill_program::{Attention, PAGE_TOKENS};

use super::settings::{Kept, KeptByHead, Sparsity};
use crate::{PageId, Pick, Row, Rows, Span, Step};

/// One layer's pages.
pub trait Store {
    /// `[token][dim]`. Past the tokens that were stored, it may hold anything.
    fn keys(&self, page: PageId, kv_head: usize) -> Vec<f32>;
    fn fields(&self, page: PageId, kv_head: usize, policy: usize) -> Cow<'_, [bf16]>;
}

/// For each of a policy's states, a number for each page.
type States = Vec<Vec<f32>>;

#[derive(Default)]
pub struct Selector {
    /// For each row, by layer and KV head.
    states: HashMap<Row, HashMap<(usize, usize), States>>,
    /// By row and position, for this step.
    reports: HashMap<(Row, usize), Kept>,
}

/// The sparse positions of one span, for one KV head. Tasks can run side by side.
pub struct Task {
    row: Row,
    /// The layer's cache group.
    group: usize,
    kv_head: usize,
    /// Each one's token in the step, its position, and how many pages it keeps.
    positions: Vec<[usize; 3]>,
    states: States,
    results: Vec<KeptByHead>,
}

impl Selector {
    pub fn begin(&mut self, step: &Step) {
        self.reports.clear();
        step.admissions.iter().for_each(|new| drop(self.states.remove(&new.row)));
    }

    pub fn tasks(&mut self, layer: usize, group: usize, kv_heads: usize, rows: &Rows, spans: &[Span]) -> Vec<Task> {
        let (mut tasks, mut first_token) = (Vec::new(), 0);
        for span in spans {
            let sparse = |(token, position)| Some([token, position, rows[span.row].kept(position)?]);
            let positions: Vec<_> = (first_token..).zip(span.start..span.end()).filter_map(sparse).collect();
            for kv_head in (0..kv_heads).filter(|_| !positions.is_empty()) {
                let states = self.states.entry(span.row).or_default().remove(&(layer, kv_head)).unwrap_or_default();
                tasks.push(Task {
                    row: span.row,
                    group,
                    kv_head,
                    positions: positions.clone(),
                    states,
                    results: Vec::new(),
                });
            }
            first_token += span.len;
        }
        tasks
    }

    /// Takes back tasks that have run, and gives the pages of each sparse token of the step and each KV head.
    pub fn finish(&mut self, layer: usize, rows: &Rows, tasks: Vec<Task>) -> HashMap<(usize, usize), Vec<PageId>> {
        let mut selections = HashMap::new();
        for Task { row, group, kv_head, positions, states, results } in tasks {
            self.states.entry(row).or_default().insert((layer, kv_head), states);
            for ([token, position, _], kept) in positions.into_iter().zip(results) {
                selections.insert(
                    (token, kv_head),
                    kept.pages.iter().map(|&at| rows[row].tables[group][at as usize]).collect(),
                );
                if rows[row].sampling.sparse.as_ref().is_some_and(|sparse| sparse.report) {
                    self.reports.entry((row, position)).or_default().heads.push(kept);
                }
            }
        }
        selections
    }

    /// Adds the step's reports to its picks.
    pub fn report(&mut self, spans: &[Span], picks: &mut [Pick]) {
        for ((row, position), pick) in Rows::picks(spans).zip(picks) {
            if let Some(logprobs) = &mut pick.logprobs {
                logprobs.kept = self.reports.remove(&(row, position - 1));
            }
        }
    }
}

impl Task {
    /// `queries` gives all the heads of a token of the step.
    #[inline(always)]
    pub fn run<'a>(
        &mut self,
        sparsity: &Sparsity,
        shape: &Attention,
        rows: &Rows,
        store: &impl Store,
        queries: impl Fn(usize) -> &'a [f32],
    ) {
        let row = &rows[self.row];
        let table = &row.tables[self.group];
        let query_width = shape.heads / shape.kv_heads * shape.head_dim;
        let sparse = row.sampling.sparse.as_ref().expect("a task's row is sparse");
        let policy = &sparsity.policies[sparse.policy];
        self.states.resize(policy.states.len(), Vec::new());
        let newest = self.positions[self.positions.len() - 1][1] / PAGE_TOKENS;
        let reported = table[..=newest].iter().filter(|_| sparse.report);
        let keys: Vec<f32> = reported.flat_map(|&page| store.keys(page, self.kv_head)).collect();
        for &[token, position, kept] in &self.positions {
            let (queries, pages) =
                (&queries(token)[self.kv_head * query_width..][..query_width], position / PAGE_TOKENS);
            let fields: Vec<_> =
                table[..pages].iter().map(|&page| store.fields(page, self.kv_head, sparse.policy)).collect();
            let fields: Vec<&[bf16]> = fields.iter().map(|fields| &**fields).collect();
            let places = sparse.select(&policy.scores(queries, &fields, &mut self.states), kept);
            let seen = (position + 1) * shape.head_dim;
            let mass = if sparse.report { mass(shape, queries, &keys[..seen], &places) } else { 0.0 };
            self.results.push(KeptByHead { pages: places, mass });
        }
    }
}

fn mass(shape: &Attention, queries: &[f32], keys: &[f32], kept: &[u32]) -> f32 {
    let of_head = |q: &[f32]| {
        let shares = softmax(&keys.chunks(q.len()).map(|key| dot(q, key) * shape.scale).collect::<Vec<_>>());
        kept.iter().flat_map(|&page| shares[page as usize * PAGE_TOKENS..].iter().take(PAGE_TOKENS)).sum::<f32>()
    };
    queries.chunks(shape.head_dim).map(of_head).sum::<f32>() / (shape.heads / shape.kv_heads) as f32
}
