//! Where a recurrent model leaves snapshots, and who finds them.

use std::sync::Arc;

use tokmill_program::TokenId;
use tokmill_runtime::Batching;

use super::bench::{Bench, id, tokens};
use super::device::{STATE, Shape};
use super::job;
use crate::{Event, Job, SequenceId};

/// Regular snapshots come every 128 tokens.
fn bench(step_tokens: usize, pages: usize, most_drafts: usize) -> Bench {
    Bench::shaped(Batching::new(8, 32.min(step_tokens), step_tokens), &Shape::recurrent(), pages, most_drafts)
}

fn reply(bench: &Bench, request: u64) -> Vec<TokenId> {
    bench.drawn(request).iter().map(|pick| pick.token).collect()
}

fn preemptions(bench: &Bench) -> usize {
    bench.events.iter().filter(|event| event.1 == Event::Preempted).count()
}

#[test]
fn each_of_ten_turns_that_drop_their_reasoning_computes_little_more_than_what_changed() {
    for (generation_prompt, most_drafts) in [(2, 0), (9, 4), (32, 0)] {
        let mut bench = bench(50, 120, most_drafts);
        let mut history = tokens(100, 70);
        let mut unchanged = 0;
        for turn in 0..10 {
            history.extend(tokens(1000 + 100 * turn, 5 + 9 * turn));
            let prompt = [&history[..], &tokens(50, generation_prompt)].concat();
            let cached = bench.run(&prompt, 60);
            assert!(cached + 64 >= unchanged, "turn {turn} found {cached} of {unchanged} tokens");
            unchanged = history.len();
            history.extend(&reply(&bench, turn.into())[40..]);
        }
    }
}

#[test]
fn the_state_at_the_end_of_a_reply_serves_the_next_turn() {
    for prompt_len in 40..72 {
        for stop_tokens in [vec![], vec![3]] {
            let mut bench = bench(64, 40, 0);
            let first = Job { stop_tokens, ..job(&tokens(100, prompt_len), 70, 0) };
            bench.scheduler.submit(id(0), Arc::new(first));
            bench.finish();
            let history = [tokens(100, prompt_len), reply(&bench, 0)].concat();
            let cached = bench.run(&[&history[..], &[99]].concat(), 1);
            assert!(cached + 16 >= history.len(), "{cached} of {} tokens", history.len());
        }
    }
}

#[test]
fn a_burst_computes_its_shared_opening_once_whatever_the_budget() {
    for step_tokens in [8, 50, 96, 1000] {
        let mut bench = bench(step_tokens, 120, 0);
        for request in 0..8 {
            bench.submit(request, &[tokens(0, 176), tokens(1000 * (1 + request as TokenId), 60)].concat(), 1);
        }
        bench.finish();
        assert_eq!(bench.computed(), 176 + 8 * 60, "{step_tokens} tokens a step");
    }
}

#[test]
fn choices_compute_their_prompt_once_and_hold_up_no_other_request() {
    let mut bench = bench(1000, 120, 0);
    let job = Arc::new(job(&tokens(0, 100), 1, 0));
    (0..4).for_each(|choice| bench.scheduler.submit(SequenceId { choice, ..id(0) }, job.clone()));
    bench.submit(1, &[7], 1);
    bench.finish();
    assert_eq!(bench.steps, [vec![(1, 1), (0, 100)], vec![(0, 4); 3]]);
}

#[test]
fn a_later_request_leaves_a_snapshot_where_its_lookup_matched_further() {
    let mut bench = bench(64, 120, 0);
    let branch = |first| [tokens(0, 200), tokens(first, 100)].concat();
    assert_eq!([1000, 2000, 3000].map(|first| bench.run(&branch(first), 1)), [0, 128, 192]);
}

#[test]
fn a_preempted_sequence_resumes_from_its_own_state() {
    let mut bench = bench(64, 22, 0);
    bench.submit(0, &tokens(0, 90), 45);
    bench.submit(1, &tokens(100, 90), 70);
    bench.finish();
    assert_eq!(bench.drawn(1), bench.solo(&job(&tokens(100, 90), 70, 0)));
    assert_eq!(preemptions(&bench), 1);
    assert!(bench.computed() < 134 + 159 + 16, "{}", bench.computed());
}

#[test]
fn a_pool_with_no_room_for_snapshots_serves_without_them() {
    // Two sequences and their states fill it to the last page.
    let mut bench = bench(64, 2 * (10 + STATE.working), 0);
    (0..2).for_each(|request| bench.submit(request, &tokens(1000 * request as TokenId, 140), 21));
    bench.finish();
    assert_eq!(preemptions(&bench), 0);
    assert!(bench.steps.iter().filter(|step| step.len() == 2).count() >= 18);

    let longest = tokens(0, 23 * 16);
    assert_eq!([bench.run(&longest, 1), bench.run(&longest, 1)], [0, 0]);
}

#[test]
fn a_sequence_that_ends_with_drafts_in_flight_leaves_its_state_at_its_last_sure_page() {
    for steps in 5..30 {
        let mut bench = bench(64, 40, 6);
        bench.submit(0, &tokens(100, 20), 300);
        (0..steps).for_each(|_| _ = bench.turn());
        bench.scheduler.cancel(id(0));
        bench.finish();
        let history = [tokens(100, 20), reply(&bench, 0)].concat();
        assert_eq!(bench.run(&[&history[..], &[99]].concat(), 1), history.len() / 16 * 16, "after {steps} steps");
    }
}
