//! The figures behind the metrics. A choice counts as one request, except in `prompt_tokens`.

use tokmill_scheduler::{AdapterNames, Traffic};

const SECONDS: &[f64] = &[
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0, 7.5,
    10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 240.0, 480.0, 960.0, 1920.0,
];
const TOKENS: &[f64] = &[1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 1e2, 2e2, 5e2, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5];

#[derive(Clone, Debug)]
pub struct Stats {
    pub running: usize,
    /// For a row, for a grammar, or for pages to be free or to arrive.
    pub waiting: usize,
    /// The share of the KV pool that running requests hold.
    pub kv_usage: f64,
    pub prompt_tokens: u64,
    pub generation_tokens: u64,
    /// Prompt tokens looked up in the prefix cache.
    pub prefix_queries: u64,
    pub prefix_hits: u64,
    pub preemptions: u64,
    pub traffic: Traffic,
    pub adapters: AdapterNames,
    /// Prompts whose pages are held for another worker.
    pub leases: usize,
    /// Spans that had drafts, their draft tokens, and those of them that were accepted.
    pub drafts: u64,
    pub draft_tokens: u64,
    pub accepted_tokens: u64,
    pub finished_stop: u64,
    pub finished_length: u64,
    pub finished_abort: u64,
    pub finished_error: u64,
    pub time_to_first_token: Histogram,
    pub inter_token_latency: Histogram,
    pub e2e_latency: Histogram,
    /// From arrival until first scheduled.
    pub queue_time: Histogram,
    /// From then until the first token.
    pub prefill_time: Histogram,
    /// From then until the last token. Time spent preempted counts towards the phase that it fell in.
    pub decode_time: Histogram,
    pub request_prompt_tokens: Histogram,
    pub request_generation_tokens: Histogram,
}

impl Default for Stats {
    fn default() -> Self {
        Self {
            running: 0,
            waiting: 0,
            kv_usage: 0.0,
            prompt_tokens: 0,
            generation_tokens: 0,
            prefix_queries: 0,
            prefix_hits: 0,
            preemptions: 0,
            traffic: Traffic::default(),
            adapters: AdapterNames::default(),
            leases: 0,
            drafts: 0,
            draft_tokens: 0,
            accepted_tokens: 0,
            finished_stop: 0,
            finished_length: 0,
            finished_abort: 0,
            finished_error: 0,
            time_to_first_token: Histogram::new(SECONDS),
            inter_token_latency: Histogram::new(SECONDS),
            e2e_latency: Histogram::new(SECONDS),
            queue_time: Histogram::new(SECONDS),
            prefill_time: Histogram::new(SECONDS),
            decode_time: Histogram::new(SECONDS),
            request_prompt_tokens: Histogram::new(TOKENS),
            request_generation_tokens: Histogram::new(TOKENS),
        }
    }
}

impl Stats {
    /// The sum of each figure, for two replicas.
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            running: self.running + other.running,
            waiting: self.waiting + other.waiting,
            kv_usage: self.kv_usage + other.kv_usage,
            prompt_tokens: self.prompt_tokens + other.prompt_tokens,
            generation_tokens: self.generation_tokens + other.generation_tokens,
            prefix_queries: self.prefix_queries + other.prefix_queries,
            prefix_hits: self.prefix_hits + other.prefix_hits,
            preemptions: self.preemptions + other.preemptions,
            traffic: Traffic {
                saved: self.traffic.saved + other.traffic.saved,
                loaded: self.traffic.loaded + other.traffic.loaded,
                fetched: self.traffic.fetched + other.traffic.fetched,
                lent: self.traffic.lent + other.traffic.lent,
            },
            adapters: AdapterNames {
                running: &self.adapters.running | &other.adapters.running,
                waiting: &self.adapters.waiting | &other.adapters.waiting,
            },
            leases: self.leases + other.leases,
            drafts: self.drafts + other.drafts,
            draft_tokens: self.draft_tokens + other.draft_tokens,
            accepted_tokens: self.accepted_tokens + other.accepted_tokens,
            finished_stop: self.finished_stop + other.finished_stop,
            finished_length: self.finished_length + other.finished_length,
            finished_abort: self.finished_abort + other.finished_abort,
            finished_error: self.finished_error + other.finished_error,
            time_to_first_token: self.time_to_first_token.plus(&other.time_to_first_token),
            inter_token_latency: self.inter_token_latency.plus(&other.inter_token_latency),
            e2e_latency: self.e2e_latency.plus(&other.e2e_latency),
            queue_time: self.queue_time.plus(&other.queue_time),
            prefill_time: self.prefill_time.plus(&other.prefill_time),
            decode_time: self.decode_time.plus(&other.decode_time),
            request_prompt_tokens: self.request_prompt_tokens.plus(&other.request_prompt_tokens),
            request_generation_tokens: self.request_generation_tokens.plus(&other.request_generation_tokens),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Histogram {
    pub sum: f64,
    bounds: &'static [f64],
    /// One for each bound, and one for all above them.
    counts: Vec<u64>,
}

impl Histogram {
    fn new(bounds: &'static [f64]) -> Self {
        Self { sum: 0.0, bounds, counts: vec![0; bounds.len() + 1] }
    }

    pub(crate) fn observe(&mut self, value: f64) {
        self.sum += value;
        self.counts[self.bounds.partition_point(|&bound| bound < value)] += 1;
    }

    fn plus(mut self, other: &Self) -> Self {
        self.sum += other.sum;
        self.counts.iter_mut().zip(&other.counts).for_each(|(count, more)| *count += more);
        self
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bucket's upper bound, and how many values fell in it alone. The last bound is infinite.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        self.bounds.iter().copied().chain([f64::INFINITY]).zip(self.counts.iter().copied())
    }
}
