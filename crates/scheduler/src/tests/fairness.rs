//! Which prompts overtake, and what that costs the others.

use std::sync::Arc;

use tokmill_program::CacheKind::{Full, Window};
use tokmill_program::TokenId;
use tokmill_runtime::Batching;
use tokmill_runtime::sampler::noise_key;

use super::bench::{Bench, id, tokens};
use super::device::Shape;
use super::job;
use crate::{Event, SequenceId};

const STEP: usize = 64;

fn shapes() -> [Shape; 3] {
    [Shape::attending(&[Full]), Shape::attending(&[Full, Window(32), Window(32)]), Shape::recurrent()]
}

fn bench(shape: &Shape, pages: usize) -> Bench {
    Bench::shaped(Batching::new(8, 8, STEP), shape, pages, 0)
}

fn plain() -> Bench {
    bench(&shapes()[0], 400)
}

/// Submits a prompt that shares nothing, for one token.
fn submit(bench: &mut Bench, request: u64, length: usize) {
    bench.submit(request, &tokens(10_000 * request as TokenId, length as TokenId), 1);
}

fn last_step(bench: &Bench, request: u64) -> usize {
    bench.steps.iter().rposition(|step| step.iter().any(|span| span.0 == request)).unwrap()
}

fn spans(bench: &Bench, request: u64) -> Vec<usize> {
    bench.steps.iter().flatten().filter(|span| span.0 == request).map(|span| span.1).collect()
}

#[test]
fn a_short_prompt_is_in_the_next_step_wherever_the_long_ones_are() {
    for shape in shapes() {
        for turns in 0..14 {
            let mut bench = bench(&shape, 400);
            (0..3).for_each(|request| submit(&mut bench, request, 300));
            (0..turns).for_each(|_| _ = bench.turn());
            submit(&mut bench, 3, 20);
            bench.finish();
            assert_eq!(last_step(&bench, 3), turns, "{shape:?}");
        }
    }
}

#[test]
fn its_step_ends_early_only_before_a_prompt_of_more_than_two_steps() {
    for (length, step) in [(2 * STEP, &[(1, 10), (0, 54)][..]), (2 * STEP + 1, &[(1, 10)])] {
        let mut bench = plain();
        submit(&mut bench, 0, length);
        bench.turn();
        submit(&mut bench, 1, 10);
        bench.finish();
        assert_eq!(bench.steps[1], step);
    }
}

#[test]
fn a_prompt_is_short_by_what_the_cache_lacks() {
    for shape in shapes() {
        let mut bench = bench(&shape, 400);
        bench.run(&tokens(0, 600), 1);
        submit(&mut bench, 1, 600);
        bench.turn();
        bench.submit(2, &tokens(0, 610), 1);
        let next = bench.steps.len();
        bench.finish();
        assert_eq!(last_step(&bench, 2), next, "{shape:?}");
    }
}

#[test]
fn prompts_of_similar_length_keep_their_order_and_fill_every_step() {
    let mut bench = plain();
    (0..30).for_each(|request| submit(&mut bench, request, 40 + noise_key(request, 0) as usize % 110));
    bench.finish();
    assert!(bench.steps.iter().flatten().map(|span| span.0).is_sorted(), "{:?}", bench.steps);
    assert_eq!(bench.steps.len(), bench.computed().div_ceil(STEP));
}

#[test]
fn a_prompt_of_several_steps_overtakes_in_whole_steps_and_a_shorter_one_goes_before_it() {
    let mut bench = plain();
    submit(&mut bench, 0, 2000);
    submit(&mut bench, 1, 150);
    (0..3).for_each(|_| _ = bench.turn());
    submit(&mut bench, 2, 8);
    bench.finish();
    assert_eq!(spans(&bench, 1), [64, 64, 22]);
    assert_eq!(last_step(&bench, 2), 3);
    assert!(last_step(&bench, 1) < last_step(&bench, 0));
}

#[test]
fn no_traffic_delays_a_prompt_by_more_than_a_step_and_an_eighth() {
    let mut overtaken = 0;
    for seed in 0..30 {
        let below = |draw: usize, bound: usize| noise_key(seed, draw) as usize % bound;
        let mut bench = bench(&shapes()[seed as usize % 3], 2000);
        // Each request's first possible step, and the tokens that it and those before it have left by then.
        let mut arrivals = Vec::new();
        let mut lengths = Vec::new();
        for request in 0..40 {
            let length = 2 + below(2 * request, [6, 30, 30, 120, 600][below(100 + request, 5)]);
            submit(&mut bench, request as u64, length);
            lengths.push(length);
            arrivals.push((bench.steps.len(), lengths.iter().sum::<usize>() - bench.computed()));
            (0..below(2 * request + 1, 2)).for_each(|_| _ = bench.turn());
        }
        bench.finish();
        for (request, (first, ahead)) in (0..).zip(arrivals) {
            let steps = &bench.steps[first..=last_step(&bench, request)];
            let spans = steps.iter().flatten();
            let before_last = spans.rev().skip_while(|span| span.0 != request);
            let later: usize = before_last.filter(|span| span.0 > request).map(|span| span.1).sum();
            assert!(later <= STEP + ahead / 8, "seed {seed}: {later} tokens overtook request {request}");
            overtaken += usize::from(later > STEP);
        }
    }
    assert!(overtaken > 100, "the runs hardly use up the credit: {overtaken}");
}

#[test]
fn overtaking_computes_no_shared_opening_twice() {
    let branch = |shared: TokenId, first: TokenId, own: TokenId| [tokens(0, shared), tokens(first, own)].concat();
    for shape in shapes() {
        // It shares an opening with the prompt that it would overtake.
        let mut bench = bench(&shape, 900);
        bench.submit(0, &tokens(0, 2000), 1);
        bench.submit(1, &branch(320, 5000, 10), 1);
        bench.finish();
        assert_eq!(bench.computed(), 2000 + 10, "{shape:?}");
        assert!(last_step(&bench, 1) <= 320 / STEP + 1);

        // It shares one with a prompt that waits, and whose turn comes while it is half computed.
        let mut bench = self::bench(&shape, 900);
        bench.submit(0, &tokens(20_000, 1400), 1);
        bench.submit(1, &tokens(0, 2000), 1);
        bench.submit(2, &branch(320, 5000, 10), 1);
        submit(&mut bench, 3, 2000);
        bench.finish();
        assert_eq!(bench.computed(), 1400 + 2000 + 10 + 2000, "{shape:?}");
        assert!(bench.steps[..last_step(&bench, 1)].iter().flatten().all(|span| span.0 != 3), "{:?}", bench.steps);
    }
}

#[test]
fn a_prompt_overtakes_none_that_is_more_urgent_and_any_that_is_less() {
    let mut bench = plain();
    submit(&mut bench, 0, 500);
    bench.turn();
    for (request, priority, length) in [(1, 1, 5), (2, -1, 600)] {
        let prompt = tokens(10_000 * request as TokenId, length);
        bench.scheduler.submit(SequenceId { priority, ..id(request) }, Arc::new(job(&prompt, 1, 0)));
    }
    bench.finish();
    let mut order: Vec<_> = bench.steps.iter().flatten().map(|span| span.0).collect();
    order.dedup();
    assert_eq!(order, [0, 2, 0, 1]);
}

#[test]
fn long_prompts_hold_no_pages_until_their_turn_and_none_overtakes_one_that_does_not_fit() {
    let mut bench = bench(&shapes()[0], 50);
    bench.submit(0, &tokens(0, 400), 30);
    submit(&mut bench, 1, 500);
    submit(&mut bench, 2, 10);
    (0..10).for_each(|_| _ = bench.turn());
    assert_eq!((bench.drawn(2).len(), bench.scheduler.running()), (1, 1));
    submit(&mut bench, 3, 10);
    bench.finish();
    assert!(last_step(&bench, 3) > last_step(&bench, 0));
}

#[test]
fn a_short_prompt_leaves_a_long_one_the_pages_of_its_windows() {
    // 32 pages in the full group and 5 in each of the others, and two to spare.
    let mut bench = bench(&shapes()[1], 32 + 2 * 5 + 2);
    submit(&mut bench, 0, 500);
    bench.submit(1, &tokens(9000, 10), 5);
    bench.finish();
    assert!(bench.events.iter().all(|event| event.1 != Event::Preempted));
    assert!(spans(&bench, 0).len() <= 500_usize.div_ceil(32), "{:?}", bench.steps);
}
