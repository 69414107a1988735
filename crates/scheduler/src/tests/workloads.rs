//! Whole workloads on a device that computes nothing and keeps time, with and without overtaking.
//!
//! The times are a model of an 8B checkpoint on an H100. `--nocapture` prints the figures.

use std::collections::VecDeque;
use std::sync::Arc;

use tokmill_program::TokenId;
use tokmill_runtime::sampler::noise_key;
use tokmill_runtime::{Batching, Cost, Pick, Span};

use super::bench::id;
use super::job;
use crate::{Event, Job, Scheduler, SequenceId};

/// From a reply's end to its client's next request.
const TURNAROUND_MS: f64 = 1.0;

/// Matmuls, and each span's attention, take as long as their reads or their arithmetic, whichever is slower.
fn step_ms(spans: &[Span]) -> f64 {
    let tokens: usize = spans.iter().map(|span| span.len).sum();
    let attention = |span: &Span| (span.start + span.len / 2) as f64 * f64::max(4.8e-5, 1.16e-6 * span.len as f64);
    1.2 + f64::max(4.2, 0.023 * tokens as f64) + spans.iter().map(attention).sum::<f64>()
}

/// It sends its jobs one after another.
#[derive(Clone)]
struct Client {
    next_ms: f64,
    jobs: VecDeque<Arc<Job>>,
}

struct Reply {
    client: usize,
    sent_ms: f64,
    first_token_ms: Option<f64>,
}

#[derive(Default)]
struct Outcome {
    replies: Vec<Reply>,
    end_ms: f64,
    slowest_step_ms: f64,
    prompt_tokens: usize,
    chunks: usize,
}

impl Outcome {
    /// The times to the first token of the requests of these clients.
    fn waits(&self, clients: impl Fn(usize) -> bool) -> Vec<f64> {
        let replies = self.replies.iter().filter(|reply| clients(reply.client));
        replies.map(|reply| reply.first_token_ms.unwrap() - reply.sent_ms).collect()
    }

    fn mean_wait(&self) -> f64 {
        self.waits(|_| true).iter().sum::<f64>() / self.replies.len() as f64
    }
}

/// Runs with two steps in flight. To rule out overtaking, it gives each request a priority of its own.
fn run(mut clients: Vec<Client>, may_overtake: bool) -> Outcome {
    let cost = Cost { common: 1.0, experts: 0.0, routed: 0.0, break_even: 220.0 };
    let mut scheduler = Scheduler::new(Batching::new(512, 512, 2048), 24_000, None).with_cost(cost);
    let mut outcome = Outcome::default();
    let mut now = 0.0;
    let mut in_flight: Option<(f64, usize)> = None;
    loop {
        for (index, client) in clients.iter_mut().enumerate().filter(|(_, client)| client.next_ms <= now) {
            let sent_ms = std::mem::replace(&mut client.next_ms, f64::INFINITY);
            let Some(job) = client.jobs.pop_front() else { continue };
            let request = outcome.replies.len() as u64;
            scheduler
                .submit(SequenceId { priority: if may_overtake { 0 } else { request as i64 }, ..id(request) }, job);
            outcome.replies.push(Reply { client: index, sent_ms, first_token_ms: None });
        }
        let next = scheduler.plan().map(|plan| {
            let spans = plan.step.spans;
            for span in spans.iter().filter(|span| span.len > 1) {
                outcome.prompt_tokens += span.len;
                outcome.chunks += 1;
            }
            let ms = step_ms(&spans);
            outcome.slowest_step_ms = outcome.slowest_step_ms.max(ms);
            (in_flight.map_or(now, |earlier| earlier.0) + ms, spans.iter().map(|span| span.picks).sum())
        });
        if let Some((end_ms, picks)) = std::mem::replace(&mut in_flight, next) {
            now = end_ms;
            outcome.end_ms = now;
            scheduler.complete(vec![Pick::default(); picks], Vec::new());
        } else if in_flight.is_none() {
            now = clients.iter().map(|client| client.next_ms).fold(f64::INFINITY, f64::min);
            if now.is_infinite() {
                return outcome;
            }
        }
        for (id, event) in scheduler.events() {
            let Event::Drawn(_, end) = event else { continue };
            let reply = &mut outcome.replies[id.request as usize];
            reply.first_token_ms.get_or_insert(now);
            if end.is_some() {
                clients[reply.client].next_ms = now + TURNAROUND_MS;
            }
        }
    }
}

/// `lengths` gives the own prompt tokens and the reply tokens of each request, by its number.
fn closed_loop(clients: usize, rounds: usize, shared: usize, lengths: impl Fn(usize) -> [usize; 2]) -> Vec<Client> {
    let request = |number: usize| {
        let [prompt, reply] = lengths(number);
        Arc::new(job(&[vec![0; shared], vec![1 + number as TokenId; prompt]].concat(), reply, 0))
    };
    let client = |index| Client { next_ms: 0.0, jobs: (index * rounds..(index + 1) * rounds).map(request).collect() };
    (0..clients).map(client).collect()
}

#[test]
fn overtaking_changes_nothing_among_prompts_of_one_length() {
    for (name, clients) in [
        ("chat64", closed_loop(64, 3, 0, |_| [1024, 256])),
        ("chat256", closed_loop(256, 2, 0, |_| [1024, 256])),
        ("agents", closed_loop(64, 2, 8192, |_| [128, 256])),
        ("prefill", closed_loop(1, 5, 0, |_| [8192, 1])),
        ("long", closed_loop(8, 1, 0, |_| [32_000, 512])),
    ] {
        let [before, after] = [false, true].map(|may_overtake| run(clients.clone(), may_overtake));
        let figures = |it: &Outcome| (it.end_ms, it.mean_wait(), it.prompt_tokens, it.chunks);
        println!("{name}: {:.0?} ms in all, ms to a first token, prompt tokens and chunks", figures(&after));
        assert_eq!(figures(&before), figures(&after), "{name}");
    }
}

#[test]
fn among_mixed_lengths_first_tokens_come_sooner_at_the_same_throughput() {
    let mut sums = [[0.0; 3]; 2];
    for seed in 0..6 {
        let ragged = |draw, length: f64| length * 4_f64.powf((noise_key(seed, draw) % 2001) as f64 / 1000.0 - 1.0);
        let clients =
            closed_loop(48, 4, 0, |at| [ragged(2 * at, 1024.0), ragged(2 * at + 1, 128.0)].map(|it| it as usize));
        for (sums, may_overtake) in sums.iter_mut().zip([false, true]) {
            let outcome = run(clients.clone(), may_overtake);
            *sums = [sums[0] + outcome.end_ms, sums[1] + outcome.mean_wait(), sums[2] + outcome.chunks as f64];
        }
    }
    let [time, wait, chunks] = [0, 1, 2].map(|figure| sums[1][figure] / sums[0][figure]);
    println!(
        "mixed: {time:.4} times the time in all, {wait:.4} times the wait for a first token, {chunks:.4} times the chunks"
    );
    assert!(time <= 1.01 && wait <= 1.0 && chunks <= 1.05);
}

fn four_long_prompts() -> Vec<Client> {
    closed_loop(4, 1, 0, |_| [30_000, 1])
}

/// Clients that each send prompts of 200 tokens.
fn short_clients(clients: usize, rounds: usize, first_ms: f64) -> Vec<Client> {
    let all = closed_loop(4 + clients, rounds, 0, |_| [200, 1]);
    all.into_iter().skip(4).map(|client| Client { next_ms: first_ms, ..client }).collect()
}

#[test]
fn a_short_request_waits_for_little_more_than_the_two_steps_in_flight() {
    let long = four_long_prompts();
    let alone = run(long.clone(), true);
    let wait = |part: usize, may_overtake| {
        let short = short_clients(1, 1, alone.end_ms * part as f64 / 61.0);
        run([long.clone(), short].concat(), may_overtake).waits(|client| client == 4)[0]
    };
    let mut waits: Vec<_> = (1..=50).map(|part| wait(part, true)).collect();
    waits.sort_by(f64::total_cmp);
    println!("first token: median {:.0} ms, at most {:.0}; in rank order {:.0}", waits[25], waits[49], wait(25, false));
    assert!(waits[49] <= 2.1 * alone.slowest_step_ms, "{waits:?}");
}

#[test]
fn long_prompts_end_at_most_15_percent_later_under_any_number_of_short_ones() {
    let long = four_long_prompts();
    let alone = run(long.clone(), true).waits(|_| true);
    for clients in [1, 3, 40] {
        let outcome = run([long.clone(), short_clients(clients, 30, 1.0)].concat(), true);
        let ratios: Vec<_> = outcome.waits(|client| client < 4).iter().zip(&alone).map(|(a, b)| a / b).collect();
        println!("{clients} short clients: the long prompts take {ratios:.3?} times as long");
        assert!(ratios.iter().all(|&ratio| ratio <= 1.15));
    }
}
