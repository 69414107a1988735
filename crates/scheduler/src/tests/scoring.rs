//! What requests that score their prompts share.

use std::sync::Arc;

use tokmill_program::CacheKind::{Full, Window};
use tokmill_program::TokenId;
use tokmill_runtime::Batching;

use super::bench::{Bench, id, tokens};
use super::device::Shape;
use super::{job, scored_picks};
use crate::{Event, Job, Scheduler};

const CONTEXT: usize = 300;
/// The whole pages of the context.
const SHARED: usize = 288;
const ENDING: usize = 10;

fn bench(shape: &Shape, picks: usize) -> Bench {
    Bench::shaped(Batching::new(8, picks, 128), shape, 400, 0)
}

fn plain() -> Bench {
    bench(&Shape::attending(&[Full]), 64)
}

fn scoring(prompt: &[TokenId], alternatives: usize, tenant: u8) -> Job {
    let mut job = Job { score_prompt: true, ..job(prompt, 0, tenant) };
    job.sampling.logprobs = Some(alternatives);
    job
}

fn ending(number: TokenId) -> Vec<TokenId> {
    [tokens(0, CONTEXT as TokenId), tokens(1000 * (1 + number), ENDING as TokenId)].concat()
}

/// Runs jobs that arrive together, checks their scores, and returns how many tokens they computed.
fn score(bench: &mut Bench, jobs: &[Job]) -> usize {
    let first = bench.events.iter().map(|event| event.0 + 1).fold(0, u64::max);
    let before = bench.computed();
    (first..).zip(jobs).for_each(|(request, job)| bench.scheduler.submit(id(request), Arc::new(job.clone())));
    bench.finish();
    (first..).zip(jobs).for_each(|(request, job)| check(bench, request, job));
    bench.computed() - before
}

fn check(bench: &Bench, request: u64, job: &Job) {
    let scored = bench.events.iter().find_map(|event| match event {
        (owner, Event::Scored(scores)) if *owner == request => Some(scored_picks(job, scores)),
        _ => None,
    });
    assert_eq!(scored, Some(bench.solo(job)), "request {request}");
}

/// What a prompt computes from nothing. Its last token needs no KV.
const WHOLE: usize = CONTEXT + ENDING - 1;

#[test]
fn endings_that_arrive_together_compute_their_context_once() {
    for shape in [Shape::attending(&[Full]), Shape::attending(&[Full, Window(32)]), Shape::recurrent()] {
        for picks in [8, 50, 128] {
            let jobs = [0, 1, 2, 3].map(|number| scoring(&ending(number), 1, 0));
            assert_eq!(score(&mut bench(&shape, picks), &jobs), WHOLE + 3 * (WHOLE - SHARED), "{shape:?}, {picks}");
        }
    }
}

#[test]
fn endings_that_arrive_one_by_one_compute_their_context_once() {
    // The first leaves its snapshot before a generation prompt, and the second one where they part.
    for (shape, resumed) in [(Shape::attending(&[Full]), SHARED), (Shape::recurrent(), SHARED - 16)] {
        let mut bench = bench(&shape, 64);
        let computed = [0, 1, 2, 3].map(|number| score(&mut bench, &[scoring(&ending(number), 1, 0)]));
        assert_eq!(computed, [WHOLE, WHOLE - resumed, WHOLE - SHARED, WHOLE - SHARED], "{shape:?}");
    }
}

#[test]
fn endings_are_right_wherever_they_part_and_end() {
    for context in 30..50 {
        let mut bench = plain();
        let prompt = |ending| [tokens(0, context), tokens(100 * ending, ending)].concat();
        score(&mut bench, &[2, 0, 1, 1, 17].map(|ending| scoring(&prompt(ending), 2, 0)));
    }
}

#[test]
fn other_contexts_fill_the_steps_while_endings_wait_for_scores() {
    let mut bench = bench(&Shape::attending(&[Full]), 128);
    let prompt = |request: TokenId| [tokens(500 * (request / 4), 200), vec![9000 + request; 4]].concat();
    let jobs: Vec<_> = (0..24).map(|request| scoring(&prompt(request), 1, 0)).collect();
    let computed = score(&mut bench, &jobs);
    assert_eq!(computed, 6 * (203 + 3 * 11));
    assert!(bench.steps.len() <= computed.div_ceil(128) + 1, "{:?}", bench.steps);
}

#[test]
fn scores_serve_requests_for_as_many_alternatives_or_fewer() {
    let mut bench = plain();
    let computed = [1, 0, 3, 2, 3].map(|alternatives| score(&mut bench, &[scoring(&ending(0), alternatives, 0)]));
    assert_eq!(computed, [WHOLE, 5, WHOLE, 5, 5]);
}

#[test]
fn scores_are_not_shared_between_salts_or_after_a_reset() {
    let mut bench = plain();
    let jobs = [0, 1].map(|tenant| scoring(&ending(0), 1, tenant));
    assert_eq!(score(&mut bench, &jobs), 2 * WHOLE);
    bench.scheduler.clear_cache();
    // The KV is cached again, and the scores are not.
    bench.run(&ending(0), 1);
    assert_eq!(score(&mut bench, &jobs[..1]), WHOLE);
}

#[test]
fn a_full_cache_drops_the_least_recently_used_scores() {
    let mut bench = plain();
    // Two prompts' scores fit, and three do not.
    bench.scheduler = Scheduler::new(Batching::new(8, 64, 128), 400, None).with_score_cache(2 * CONTEXT * 150);
    let computed = [0, 1, 0, 2, 0, 1].map(|first| score(&mut bench, &[scoring(&tokens(1000 * first, 310), 1, 0)]));
    assert_eq!(computed, [WHOLE, WHOLE, 5, WHOLE, 5, WHOLE]);
}

#[test]
fn an_ending_goes_on_from_the_scores_of_one_that_was_cancelled() {
    let mut bench = plain();
    let jobs = [0, 1].map(|number| scoring(&ending(number), 1, 0));
    (0..).zip(&jobs).for_each(|(request, job)| bench.scheduler.submit(id(request), Arc::new(job.clone())));
    (0..3).for_each(|_| _ = bench.turn());
    bench.scheduler.cancel(id(0));
    bench.finish();
    check(&bench, 1, &jobs[1]);
    assert!(bench.cached(1, 128), "{:?}", bench.steps);
}
