//! A model whose every pick is a digest of all the KV slots that it read, in every cache group. A page that is wrong,
//! stale, unwritten, given back too early or shared between tenants changes its output. Its draft model is the same with
//! KV of its own in the first group's pages, and errs on purpose.
//!
//! A recurrent one also reads a state that every token has changed. It keeps that in pages, as a platform does.

pub mod head;

use std::ops::Range;

use anyhow::Result;
use tokmill_program::interpreter::Matrix;
use tokmill_program::{CacheKind, PAGE_TOKENS, TokenId};
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::head::HeadCompute;
use tokmill_runtime::sampler::noise_key;
use tokmill_runtime::{
    Batching, Compute, Host, Logprobs, Mask, Options, PageId, Pick, Role, Row, RowState, Rows, Span, StatePages, Step,
    StepOutput,
};

use crate::Job;
use crate::cache::Place;

/// Few enough that sequences often agree by chance, and so share generated pages.
pub const VOCAB: u64 = 12;
pub const STATE: StatePages = StatePages { snapshot: 2, working: 3 };

/// What a model keeps of its tokens.
#[derive(Clone, Debug)]
pub struct Shape {
    pub groups: Vec<CacheKind>,
    pub is_recurrent: bool,
    /// The most tokens of an embedding, if a span must not end inside one. Otherwise 0.
    pub whole_embeddings: usize,
}

impl Shape {
    pub fn attending(groups: &[CacheKind]) -> Self {
        Self { groups: groups.to_vec(), is_recurrent: false, whole_embeddings: 0 }
    }

    pub fn recurrent() -> Self {
        Self { groups: vec![CacheKind::Full], is_recurrent: true, whole_embeddings: 0 }
    }

    pub fn state(&self) -> StatePages {
        if self.is_recurrent { STATE } else { StatePages::default() }
    }
}

/// `None` is NaN.
type Number = Option<u64>;

fn fold(sum: Number, next: Number) -> Number {
    Some(noise_key(sum?, next? as usize))
}

fn embed(token: TokenId, position: usize, tenant: usize, group: usize) -> Number {
    Some(noise_key(u64::from(token) << 16 | (tenant << 8 | group) as u64, position))
}

fn oldest_key(kind: CacheKind, position: usize) -> usize {
    match kind {
        CacheKind::Full => 0,
        CacheKind::Window(window) => (position + 1).saturating_sub(window),
    }
}

/// One layer's attention, as running sums over its KV from some position on.
struct Attention {
    kind: CacheKind,
    first: usize,
    /// Before each position: the sum of the slots' hashes, and how many slots were NaN.
    sums: Vec<(u64, usize)>,
}

impl Attention {
    /// For the queries from `position` on.
    fn new(kind: CacheKind, position: usize) -> Self {
        Self { kind, first: oldest_key(kind, position), sums: vec![(0, 0)] }
    }

    fn push(&mut self, slot: Number) {
        let (sum, nans) = self.sums[self.sums.len() - 1];
        let hash = slot.map_or(0, |value| noise_key(value, self.first + self.sums.len()));
        self.sums.push((sum.wrapping_add(hash), nans + usize::from(slot.is_none())));
    }

    fn query(&self, position: usize) -> Number {
        let before = self.sums[oldest_key(self.kind, position) - self.first];
        let through = self.sums[position + 1 - self.first];
        (before.1 == through.1).then_some(through.0.wrapping_sub(before.0))
    }
}

/// What a sparse position adds to what it stores and reads: its settings, and a state that all earlier ones changed.
fn sparse_mark(row: &RowState, position: usize, state: &mut u64) -> u64 {
    let (Some(kept), Some(sparse)) = (row.kept(position), &row.sampling.sparse) else { return 0 };
    *state = noise_key(*state, position) * u64::from(sparse.stateful);
    noise_key(*state, kept << 8 | sparse.first << 4 | sparse.policy)
}

/// The pick at `position`, with the digest as its rank. `given` is the token there, if it is known.
fn pick(digest: Number, given: Option<TokenId>, seed: u64, alternatives: Option<usize>) -> Pick {
    let drawn = fold(digest, Some(seed)).map_or(0, |noise| (noise % VOCAB) as TokenId);
    let logprobs = digest.map(|digest| Logprobs {
        logprob: given.unwrap_or(drawn) as f32,
        rank: digest as u32,
        top: vec![(digest as TokenId, 0.0); alternatives.unwrap_or(0)],
        kept: None,
    });
    Pick { token: given.unwrap_or(drawn), logprobs, corrupted: digest.is_none(), ..Pick::default() }
}

/// The model with no pages: the two layers of each group, over all positions so far.
struct Unpaged {
    layers: Vec<[Attention; 2]>,
    state: Option<Number>,
    tenant: usize,
    positions: usize,
}

impl Unpaged {
    fn new(shape: &Shape, tenant: usize) -> Self {
        Self {
            state: shape.is_recurrent.then_some(Some(0)),
            layers: shape.groups.iter().map(|&kind| [(); 2].map(|()| Attention::new(kind, 0))).collect(),
            tenant,
            positions: 0,
        }
    }

    /// Computes the next position, and returns its digest.
    fn push(&mut self, token: TokenId, sparse_mark: u64) -> Number {
        let at = self.positions;
        self.positions += 1;
        let mut digest = Some(0);
        for (group, [first, second]) in self.layers.iter_mut().enumerate() {
            first.push(embed(token, at, self.tenant, group));
            second.push(fold(first.query(at), Some(sparse_mark)));
            digest = fold(digest, second.query(at));
        }
        if let Some(state) = &mut self.state {
            *state = fold(*state, embed(token, at, self.tenant, 0));
            digest = fold(digest, *state);
        }
        digest
    }
}

/// What one choice of a job gives, worked out with no pages, steps or scheduler.
pub fn solo(job: &Job, choice: usize, shape: &Shape) -> Vec<Pick> {
    let mut tokens = job.prompt.tokens.to_vec();
    let mut model = Unpaged::new(shape, job.sampling.top_k);
    let row = RowState { prompt_len: tokens.len(), sampling: job.sampling.clone(), ..RowState::default() };
    let mut state = 0;
    let mut picks = Vec::new();
    for position in 1..job.max_len() {
        let digest = model.push(tokens[position - 1], sparse_mark(&row, position - 1, &mut state));
        let given = tokens.get(position).copied();
        let forced = || job.forced.get(position - row.prompt_len).copied();
        let pick = pick(digest, given.or_else(forced), job.sampling.seed + choice as u64, job.sampling.logprobs);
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

/// What fills a page of a snapshot. It takes both pieces, in order, to get the state back.
fn state_piece(state: Number, piece: usize) -> Number {
    state.map(|state| if piece == 0 { state >> 32 } else { state & 0xffff_ffff })
}

/// What a page holds in each layer.
pub type Contents = [[Number; PAGE_TOKENS]; 2];

/// A page of a job's prompt, as another worker would have computed it.
pub fn dense_page(job: &Job, shape: &Shape, Place { group, index }: Place) -> Contents {
    let tokens = &job.prompt.tokens[..(index + 1) * PAGE_TOKENS];
    if let Some(piece) = group.checked_sub(shape.groups.len()) {
        let mut model = Unpaged::new(shape, job.sampling.top_k);
        tokens.iter().for_each(|&token| _ = model.push(token, 0));
        return [[state_piece(model.state.unwrap(), piece); PAGE_TOKENS]; 2];
    }
    let mut first = Attention::new(shape.groups[group], 0);
    let mut page = Contents::default();
    for (position, &token) in tokens.iter().enumerate() {
        let own = embed(token, position, job.sampling.top_k, group);
        first.push(own);
        page[0][position % PAGE_TOKENS] = own;
        page[1][position % PAGE_TOKENS] = fold(first.query(position), Some(0));
    }
    page
}

pub struct Device {
    host: Host,
    pub models: Models,
}

pub struct Models {
    batching: Batching,
    pub shape: Shape,
    /// By row: where its latest span took its recurrent state up, and that state at each position from there on.
    recurrent: Vec<(usize, Vec<Number>)>,
    /// For each role, two layers: the first holds tokens, and the second what attending to the first gave.
    kv: [[Vec<Number>; 2]; 2],
    states: Vec<u64>,
    /// A head's state for each token of the target's latest pass.
    tapped: Matrix,
    faulty: Option<Row>,
    /// The positions that the draft model has computed.
    pub draft_work: usize,
    /// It has read KV that was not its row's, which the output cannot show.
    pub draft_misled: bool,
    /// A fault: the target agrees with every draft.
    pub gullible: bool,
}

impl Device {
    pub fn new(batching: Batching, shape: &Shape, pages: usize, drafter: Option<&Drafter>) -> Self {
        let kv = [(); 2].map(|()| [(); 2].map(|()| vec![None; pages * PAGE_TOKENS]));
        let states = vec![0; batching.rows];
        let models = Models {
            batching,
            shape: shape.clone(),
            recurrent: vec![(0, Vec::new()); batching.rows],
            kv,
            states,
            tapped: Vec::new(),
            faulty: None,
            draft_work: 0,
            draft_misled: false,
            gullible: false,
        };
        let options = Options { drafter: drafter.cloned(), ..Options::new(batching, usize::MAX, VOCAB as usize) };
        let host = Host::new(batching.rows, drafter).with_groups(shape.groups.len());
        Self { host: host.with_head(&options, pages).unwrap(), models }
    }

    pub fn read(&self, page: PageId) -> Contents {
        self.models.kv[Role::Target as usize].each_ref().map(|layer| layer.as_chunks().0[page.0 as usize])
    }

    pub fn write(&mut self, page: PageId, contents: Contents) {
        let layers = self.models.kv[Role::Target as usize].iter_mut();
        layers.zip(contents).for_each(|(layer, values)| layer.as_chunks_mut().0[page.0 as usize] = values);
        let states = contents[0].into_iter().flat_map(head::state);
        let in_bf16: Vec<u8> = states.flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect();
        self.host.visit_page(page, |bytes| bytes.copy_from_slice(&in_bf16));
    }

    /// Loses every page.
    pub fn sleep(&mut self) {
        self.host.sleep();
        self.models.kv.iter_mut().flatten().for_each(|layer| layer.fill(Some(0)));
    }

    /// Runs a step, after checking that it is legal. The span of the `faulty` row stores NaN.
    pub fn run(&mut self, step: Step, faulty: Option<Row>) -> StepOutput {
        self.models.check(&step.spans);
        assert!(step.admissions.iter().all(|new| step.spans.iter().any(|span| span.row == new.row)));
        step.admissions.iter().for_each(|new| self.models.states[new.row.0 as usize] = 0);
        let pages = self.models.kv[0][0].len() / PAGE_TOKENS;
        for span in &step.spans {
            let admission = step.admissions.iter().find(|new| new.row == span.row);
            self.models.shape.state().check(admission, span, pages).unwrap();
        }
        self.models.faulty = faulty;
        self.host.draft(step, &mut self.models).unwrap();
        self.host.forward(&mut self.models).unwrap();
        self.host.sample(&[], &mut self.models).unwrap()
    }
}

impl Models {
    fn groups_of(&self, role: Role) -> Vec<(usize, CacheKind)> {
        let count = if role == Role::Draft { 1 } else { self.shape.groups.len() };
        self.shape.groups.iter().copied().enumerate().take(count).collect()
    }

    /// Takes each span's state through its tokens. A step's snapshots are spoilt before any is read, so one that is read
    /// in the step that writes it changes the output, whatever the order of the spans.
    fn recur(&mut self, rows: &Rows, spans: &[Span]) {
        let layers = &mut self.kv[Role::Target as usize];
        let fill = |layers: &mut [Vec<Number>; 2], PageId(page): PageId, value: Number| {
            layers.iter_mut().for_each(|layer| layer.as_chunks_mut().0[page as usize] = [value; PAGE_TOKENS]);
        };
        for span in spans {
            let scratch = &rows[span.row].recurrence.pages[STATE.snapshot..];
            for &page in span.snapshots.iter().flat_map(|snapshot| &snapshot.pages).chain(scratch) {
                fill(layers, page, Some(1));
            }
        }
        let load = |span: &Span| match rows[span.row].recurrence.replay(span).from {
            None => Some(0),
            Some(pages) => {
                let [high, low] = [0, 1].map(|piece| layers[0][pages[piece].0 as usize * PAGE_TOKENS]);
                Some(high? << 32 ^ low?)
            }
        };
        let loaded: Vec<Number> = spans.iter().map(load).collect();
        for (span, mut state) in spans.iter().zip(loaded) {
            let row = &rows[span.row];
            let replay = row.recurrence.replay(span);
            let mut states = vec![state];
            for at in replay.first..span.end() {
                let is_sound = self.faulty != Some(span.row) || at < span.start;
                state = fold(state, embed(row.tokens[at], at, row.sampling.top_k, 0).filter(|_| is_sound));
                states.push(state);
            }
            for (position, pages) in replay.saves {
                for (piece, &page) in pages[..STATE.snapshot].iter().enumerate() {
                    fill(layers, page, state_piece(states[position - replay.first], piece));
                }
            }
            self.recurrent[span.row.0 as usize] = (replay.first, states);
        }
    }

    fn check(&self, spans: &[Span]) {
        assert!(spans.iter().map(|span| span.len).sum::<usize>() <= self.batching.step_tokens);
        assert!(spans.iter().map(|span| span.picks).sum::<usize>() <= self.batching.picks);
        let spans_of = |row| spans.iter().filter(|span| span.row == row).count();
        assert!(spans.iter().all(|span| span.len >= span.picks.max(1) && spans_of(span.row) == 1));
    }
}

fn slot(row: &RowState, group: usize, position: usize) -> usize {
    let (PageId(page), offset) = row.tables.slot(group, position);
    page as usize * PAGE_TOKENS + offset
}

/// Reads the slots of a layer that the queries at `positions` see.
fn attend(layer: &[Number], row: &RowState, (group, kind): (usize, CacheKind), positions: Range<usize>) -> Attention {
    let mut attention = Attention::new(kind, positions.start);
    for position in attention.first..positions.end {
        attention.push(layer[slot(row, group, position)]);
    }
    attention
}

impl Compute for Models {
    fn forward(&mut self, role: Role, rows: &Rows, spans: &[Span]) -> Result<()> {
        self.check(spans);
        let splits_embedding = |span: &Span| rows[span.row].bidirectional_end(span.end() - 1) > span.end();
        assert!(role == Role::Draft || !spans.iter().any(splits_embedding));
        let sparse = |span: &Span| (span.start..span.end()).filter(|&at| rows[span.row].kept(at).is_some()).count();
        assert!(role == Role::Draft || spans.iter().map(sparse).sum::<usize>() <= self.batching.picks);
        if self.shape.is_recurrent && role == Role::Target {
            self.recur(rows, spans);
        }
        let groups = self.groups_of(role);
        let [first, second] = &mut self.kv[role as usize];
        let own = |row: &RowState, at: usize, group| embed(row.tokens[at], at, row.sampling.top_k, group);
        for span in spans {
            let row = &rows[span.row];
            let is_sound = role == Role::Draft || self.faulty != Some(span.row);
            for at in span.start..span.end() {
                for &(group, _) in &groups {
                    first[slot(row, group, at)] = own(row, at, group).filter(|_| is_sound);
                }
            }
        }
        let slots = spans.iter().flat_map(|span| (span.start..span.end()).map(|at| slot(&rows[span.row], 0, at)));
        self.tapped = slots.map(|slot| head::state(first[slot])).collect();
        for span in spans {
            let row = &rows[span.row];
            let positions = span.start..span.end();
            let state = &mut self.states[span.row.0 as usize];
            let marks: Vec<_> = positions.clone().map(|at| sparse_mark(row, at, state)).collect();
            for &(group, kind) in &groups {
                let attention = attend(first, row, (group, kind), positions.clone());
                for (at, &mark) in positions.clone().zip(&marks) {
                    second[slot(row, group, at)] = fold(attention.query(at), Some(mark));
                }
            }
            if role == Role::Draft {
                self.draft_work += span.len;
                self.draft_misled |= (0..span.end()).any(|at| first[slot(row, 0, at)] != own(row, at, 0));
            }
        }
        Ok(())
    }

    fn head(&mut self) -> Option<&mut dyn HeadCompute> {
        Some(self)
    }

    fn picks(&mut self, role: Role, rows: &Rows, spans: &[Span], _: &[Mask]) -> Result<Vec<Pick>> {
        let groups = self.groups_of(role);
        let pick = |(row, position): (Row, usize)| {
            let (first, states) = &self.recurrent[row.0 as usize];
            let row = &rows[row];
            let at = position - 1;
            let read = |&group| attend(&self.kv[role as usize][1], row, group, at..position).query(at);
            let digest = if role == Role::Draft && (self.shape.groups.len() > 1 || self.shape.is_recurrent) {
                // A draft model has one group, so it guesses well only if it is told what the rest adds.
                let mut target = Unpaged::new(&self.shape, row.sampling.top_k);
                row.tokens[..position].iter().fold(None, |_, &token| target.push(token, 0))
            } else {
                let state = self.shape.is_recurrent.then(|| states[position - first]);
                groups.iter().map(read).chain(state).try_fold(0, |sum, next| fold(Some(sum), next))
            };
            let given = row.tokens.get(position).filter(|_| position < row.known() || self.gullible);
            let errs = role == Role::Draft && digest.is_some_and(|digest| digest.is_multiple_of(5));
            pick(digest, given.copied(), row.sampling.seed + u64::from(errs), row.sampling.logprobs)
        };
        Ok(Rows::picks(spans).map(pick).collect())
    }
}
