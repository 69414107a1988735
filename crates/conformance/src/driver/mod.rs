//! Drives a runner as the engine does, with two steps in flight, but with each step spelled out by a check.

pub mod ledger;
pub mod scoring;
mod states;

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Adapter, CacheKind, PAGE_TOKENS, Program, TokenId};
use tokmill_runtime::{
    AdapterSlot, Admission, Batching, Embedding, Mask, Options, PageId, Pick, Platform, Precision, Row, Runner,
    Sampling, Span, StatePages, Step,
};

use crate::random::Random;

// Most checks have these limits, so that a platform can reuse the kernels that it compiled.
pub const ROWS: usize = 300;
pub const STEP_TOKENS: usize = 1100;
pub const CONTEXT: usize = 4500;
const PAGES: usize = 1500;

pub fn options(vocab: usize, weights: Precision, kv: Precision) -> Options {
    let batching = Batching::new(ROWS, ROWS, STEP_TOKENS);
    Options { pages: Some(PAGES), weights, kv, ..Options::new(batching, CONTEXT, vocab) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(usize);

#[derive(Default)]
pub struct Request {
    /// The prompt, and the tokens drawn by the steps that have come back.
    pub tokens: Vec<TokenId>,
    pub prompt_len: usize,
    pub sampling: Sampling,
    embeddings: Vec<Embedding>,
    adapter: Option<AdapterSlot>,
    /// The length of `tokens` once the steps in flight are back.
    known: usize,
    computed: usize,
    row: Option<Row>,
    /// Its page tables, as `[place][group]`.
    entries: Vec<Entry>,
    /// How many of `entries` the row has been given.
    sent_entries: usize,
    /// It holds on to the pages that a window has passed, as a prefix cache may, so that others can share them.
    keeps_pages: bool,
    /// In a recurrent program: its row's working pages, and the snapshots that it holds, by position.
    state: Vec<PageId>,
    snapshots: BTreeMap<usize, Vec<PageId>>,
    /// The request whose pages it shares, and whose snapshot it starts from. Without one, that is in its own `state`.
    owner: Option<RequestId>,
}

/// One place in one group's page table.
#[derive(Clone, Copy)]
struct Entry {
    page: PageId,
    /// If not, the group's window has passed it, and the page may be another request's.
    is_held: bool,
}

/// A request's share of a step: its next `len` positions, of which the last `picks` yield a pick.
#[derive(Clone, Debug)]
pub struct Work {
    pub request: RequestId,
    pub len: usize,
    pub picks: usize,
    pub mask: Option<Vec<u32>>,
    /// The positions at which it takes snapshots, if the program is recurrent.
    pub snapshots: Vec<usize>,
}

impl RequestId {
    pub fn work(self, len: usize, picks: usize) -> Work {
        Work { request: self, len, picks, mask: None, snapshots: Vec::new() }
    }
}

/// A step as it was submitted.
pub struct Layout {
    pub number: usize,
    spans: Vec<Span>,
    work: Vec<Work>,
}

impl Layout {
    pub fn tokens(&self) -> usize {
        self.spans.iter().map(|span| span.len).sum()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown: Vec<_> = self.spans.iter().take(6).map(|span| span.start..span.end()).collect();
        let more = if shown.len() < self.spans.len() { " and more" } else { "" };
        let single = self.spans.iter().filter(|span| span.len == 1).count();
        let picks: usize = self.spans.iter().map(|span| span.picks).sum();
        let number = self.number;
        let tokens = self.tokens();
        let spans = self.spans.len();
        write!(
            f,
            "step {number} ({tokens} tokens, {picks} picks, {spans} spans, {single} of one token: {shown:?}{more})"
        )
    }
}

/// A pick, and where it came from.
#[derive(Clone)]
pub struct Seen {
    pub request: RequestId,
    /// The position of the token picked. Its logits are those of the position before.
    pub position: usize,
    pub drawn: bool,
    pub pick: Pick,
    pub layout: Rc<Layout>,
    span: usize,
}

impl Seen {
    pub fn mask(&self) -> Option<&[u32]> {
        self.layout.work[self.span].mask.as_deref()
    }
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let span = &self.layout.spans[self.span];
        let at = self.position - 1;
        let offset = self.layout.spans[..self.span].iter().map(|span| span.len).sum::<usize>() + at - span.start;
        let range = span.start..span.end();
        let row = span.row.0;
        write!(
            f,
            "logits of position {at}, span {} ({range:?}, row {row}), token {offset} of {}",
            self.span, self.layout
        )
    }
}

pub struct Driver {
    pub runner: Box<dyn Runner>,
    pub random: Random,
    pub batching: Batching,
    groups: Vec<CacheKind>,
    keeps_embeddings_whole: bool,
    state_pages: StatePages,
    requests: Vec<Request>,
    /// Both are stacks, so whatever was just released is reused first, even by the next step in flight.
    free_rows: Vec<Row>,
    free_pages: Vec<PageId>,
    /// How many requests hold each page.
    holders: Vec<usize>,
    steps: usize,
    in_flight: VecDeque<Rc<Layout>>,
    seen: Vec<Seen>,
}

pub fn compile(platform: &dyn Platform, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
    options.require(program, platform)?;
    platform.compile(program, options).context("compile failed")
}

/// The options with a pool that also holds the recurrent states of this many rows, and some snapshots.
pub fn with_states(platform: &dyn Platform, program: &Program, options: &Options, rows: usize) -> Result<Options> {
    const SNAPSHOTS: usize = 40;
    options.require(program, platform)?;
    let state = platform.state_pages(program, options)?;
    let pages = options.pages.map(|pages| pages + rows * state.working + SNAPSHOTS * state.snapshot);
    Ok(Options { pages, state, ..options.clone() })
}

impl Driver {
    /// The pool gets `options.pages` for each cache group, and more for recurrent states.
    pub fn new(platform: &dyn Platform, program: &Program, options: &Options) -> Result<Self> {
        let groups = options.caches(program).groups;
        let mut options = with_states(platform, program, options, options.batching.rows)?;
        let pages = groups.len() * options.pages.context("a check sizes its own pool")?;
        options.pages = Some(pages);
        let runner = compile(platform, program, &options)?;
        ensure!(runner.pages() == pages, "the pool has {} pages, but {pages} were asked for", runner.pages());
        let mut random = Random::new(2);
        Ok(Self {
            runner,
            batching: options.batching,
            groups,
            keeps_embeddings_whole: options.keeps_embeddings_whole(program),
            state_pages: options.state,
            requests: Vec::new(),
            free_rows: random.shuffled((0..options.batching.rows as u32).map(Row)),
            free_pages: random.shuffled((0..pages as u32).map(PageId)),
            holders: vec![0; pages],
            steps: 0,
            in_flight: VecDeque::new(),
            seen: Vec::new(),
            random,
        })
    }

    /// A new request. Its first step admits it.
    pub fn add(&mut self, prompt: &[TokenId], sampling: Sampling) -> RequestId {
        self.add_replay(prompt, prompt.len(), sampling)
    }

    /// A new request that has generated the tokens from `prompt_len` on.
    pub fn add_replay(&mut self, tokens: &[TokenId], prompt_len: usize, sampling: Sampling) -> RequestId {
        let known = tokens.len();
        let tokens = tokens.to_vec();
        self.requests.push(Request { tokens, prompt_len, known, sampling, ..Request::default() });
        RequestId(self.requests.len() - 1)
    }

    /// Before the request's first step.
    pub fn embed(&mut self, id: RequestId, embeddings: &[Embedding]) {
        self.requests[id.0].embeddings = embeddings.to_vec();
    }

    /// Before the request's first step.
    pub fn adapt(&mut self, id: RequestId, slot: Option<AdapterSlot>) {
        self.requests[id.0].adapter = slot;
    }

    /// Waits for the load, but not for the steps in flight.
    pub fn load_adapter(&mut self, slot: AdapterSlot, adapter: &Arc<Adapter>) -> Result<()> {
        self.runner.start_adapter_load(slot, adapter.clone())?;
        while !self.runner.has_loaded_adapter()? {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// The shortest legal span of a request that has at least `len` positions.
    pub fn legal_len(&self, id: RequestId, len: usize) -> usize {
        let Request { embeddings, computed, .. } = self.request(id);
        let last = embeddings.iter().find(|embedding| embedding.positions.contains(&(computed + len - 1)));
        last.filter(|_| self.keeps_embeddings_whole).map_or(len, |embedding| embedding.positions.end - computed)
    }

    pub fn request(&self, id: RequestId) -> &Request {
        &self.requests[id.0]
    }

    /// Lets others share any of a request's pages later on.
    pub fn keep_pages(&mut self, id: RequestId) {
        self.requests[id.0].keeps_pages = true;
    }

    pub fn has_window_groups(&self) -> bool {
        self.groups.iter().any(|&kind| kind != CacheKind::Full)
    }

    /// The pages of a request that another needs, to go on from after its first `places` places.
    pub fn pages(&self, id: RequestId, places: usize) -> Vec<PageId> {
        let needed = (0..places * self.groups.len()).filter(|&index| self.is_needed(index, places * PAGE_TOKENS));
        let pages = needed.map(|index| self.request(id).entries[index].page);
        let snapshot = self.request(id).snapshots.get(&(places * PAGE_TOKENS));
        pages.chain(snapshot.into_iter().flatten().copied()).collect()
    }

    /// How many of a request's tokens have been computed.
    pub fn computed(&self, id: RequestId) -> usize {
        self.request(id).computed
    }

    /// How many of a request's tokens are still to be computed.
    pub fn remaining(&self, id: RequestId) -> usize {
        self.request(id).known - self.request(id).computed
    }

    /// Starts a new request on the first `places` places of another, which has filled them or does so in the same step.
    pub fn share(&mut self, id: RequestId, owner: RequestId, places: usize) {
        let tokens = places * PAGE_TOKENS;
        self.reserve(owner, tokens);
        for index in 0..places * self.groups.len() {
            let entry = if self.is_needed(index, tokens) {
                let entry = self.request(owner).entries[index];
                assert!(entry.is_held, "the owner has given back a page that is to be shared");
                self.holders[entry.page.0 as usize] += 1;
                entry
            } else {
                // Any page will do here. The next one to be handed out is soon overwritten.
                Entry { page: self.free_pages.last().copied().unwrap_or(PageId(0)), is_held: false }
            };
            self.requests[id.0].entries.push(entry);
        }
        self.requests[id.0].computed = tokens;
        self.requests[id.0].owner = Some(owner);
    }

    /// Takes a request's row and pages. Once its drawn tokens are back, it can be admitted again.
    pub fn release(&mut self, id: RequestId) {
        let request = &mut self.requests[id.0];
        request.computed = 0;
        request.sent_entries = 0;
        self.free_rows.extend(request.row.take());
        request.owner = None;
        let mut held: Vec<PageId> = request.entries.drain(..).filter(|it| it.is_held).map(|it| it.page).collect();
        held.append(&mut request.state);
        held.extend(std::mem::take(&mut request.snapshots).into_values().flatten());
        for page in self.random.shuffled(held) {
            self.let_go(page);
        }
    }

    /// Submits a step, then waits for the one before it.
    pub fn step(&mut self, work: Vec<Work>) -> Result<()> {
        for work in &work {
            self.provide_snapshot(work.request)?;
        }
        let mut step = Step::default();
        let mut masks = Vec::new();
        for &Work { request: id, len, picks, ref mask, ref snapshots } in &work {
            let start = self.request(id).computed;
            self.reserve(id, start + len);
            if self.request(id).row.is_none() {
                step.admissions.push(self.admit(id));
            }
            let snapshots = self.new_snapshots(id, snapshots);
            let request = &mut self.requests[id.0];
            let row = request.row.expect("it has been admitted");
            let new_pages = request.entries[request.sent_entries..].iter().map(|entry| entry.page).collect();
            step.spans.push(Span { row, start, len, new_pages, picks, snapshots, draft: None });
            masks.extend(mask.clone().map(|allowed| Mask::new(row, vec![allowed])));
            request.computed = start + len;
            request.sent_entries = request.entries.len();
            assert!(picks <= len && request.computed <= request.known, "a span outruns its request");
            request.known += usize::from(picks > 0 && request.computed == request.known);
        }
        for work in &work {
            self.give_back_passed_pages(work.request);
        }
        self.steps += 1;
        let layout = Rc::new(Layout { number: self.steps, spans: step.spans.clone(), work });
        let picks: usize = step.spans.iter().map(|span| span.picks).sum();
        let is_legal = (1..=self.batching.step_tokens).contains(&layout.tokens()) && picks <= self.batching.picks;
        assert!(is_legal, "{layout} is not legal");
        self.runner.forward(step).with_context(|| format!("forward failed in {layout}"))?;
        self.runner.sample(masks).with_context(|| format!("sample failed in {layout}"))?;
        self.in_flight.push_back(layout);
        self.settle(1)
    }

    /// Waits for every step, and returns the picks since the last call.
    pub fn finish(&mut self) -> Result<Vec<Seen>> {
        self.settle(0)?;
        Ok(std::mem::take(&mut self.seen))
    }

    fn admit(&mut self, id: RequestId) -> Admission {
        let row = self.free_rows.pop().expect("a check needs more rows than there are");
        let (state, restore) = self.state_and_restore(id);
        let request = &mut self.requests[id.0];
        assert_eq!(request.tokens.len(), request.known, "a drawn token is still in flight");
        request.row = Some(row);
        Admission {
            row,
            tokens: request.tokens.clone(),
            prompt_len: request.prompt_len,
            sampling: request.sampling.clone(),
            embeddings: request.embeddings.clone(),
            state,
            restore,
            adapter: request.adapter,
        }
    }

    fn reserve(&mut self, id: RequestId, tokens: usize) {
        while self.request(id).entries.len() < tokens.div_ceil(PAGE_TOKENS) * self.groups.len() {
            let page = self.take_page();
            self.requests[id.0].entries.push(Entry { page, is_held: true });
        }
    }

    fn take_page(&mut self) -> PageId {
        let page = self.free_pages.pop().expect("a check needs more pages than there are");
        self.holders[page.0 as usize] = 1;
        page
    }

    /// Whether the query at a position, or any later one, reads this entry of a request's tables.
    fn is_needed(&self, index: usize, position: usize) -> bool {
        let place = index / self.groups.len();
        let group = index % self.groups.len();
        place >= self.groups[group].first_page(position)
    }

    /// As early as the contract allows: the very next step may overwrite them, while their last reader is in flight.
    fn give_back_passed_pages(&mut self, id: RequestId) {
        if self.request(id).keeps_pages {
            return;
        }
        for index in 0..self.request(id).entries.len() {
            let entry = self.request(id).entries[index];
            if entry.is_held && !self.is_needed(index, self.computed(id)) {
                self.requests[id.0].entries[index].is_held = false;
                self.let_go(entry.page);
            }
        }
    }

    fn let_go(&mut self, page: PageId) {
        self.holders[page.0 as usize] -= 1;
        if self.holders[page.0 as usize] == 0 {
            self.free_pages.push(page);
        }
    }

    fn settle(&mut self, leave: usize) -> Result<()> {
        for layout in self.in_flight.drain(..self.in_flight.len() - leave) {
            let picks = self.runner.wait().with_context(|| format!("wait failed for {layout}"))?.picks;
            let places = |(index, span): (usize, &Span)| {
                (span.end() - span.picks..span.end()).map(move |position| (index, position + 1))
            };
            let places: Vec<_> = layout.spans.iter().enumerate().flat_map(places).collect();
            ensure!(picks.len() == places.len(), "{} picks came back from {layout}", picks.len());
            for ((span, position), pick) in places.into_iter().zip(picks) {
                let request = layout.work[span].request;
                let tokens = &mut self.requests[request.0].tokens;
                let seen =
                    Seen { request, position, drawn: position == tokens.len(), pick, layout: layout.clone(), span };
                if seen.drawn {
                    tokens.push(seen.pick.token);
                }
                let given = tokens[position];
                ensure!(seen.pick.token == given, "token {given} was to be scored, but got {:?}: {seen}", seen.pick);
                self.seen.push(seen);
            }
        }
        Ok(())
    }
}
