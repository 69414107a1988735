//! The scheduler's promises about what is computed, and when.

use std::sync::Arc;

use tokmill_runtime::Batching;

use super::bench::{Bench, id, tokens};
use super::job;
use crate::{End, Event, Job, SequenceId, TransferTask};

#[test]
fn a_lone_prompt_fills_every_step_and_nothing_runs_past_its_cap() {
    let mut bench = Bench::new(4, 64, 20);
    bench.submit(0, &tokens(0, 150), 3);
    bench.finish();
    assert_eq!(bench.steps, [[(0, 64)], [(0, 64)], [(0, 22)], [(0, 1)], [(0, 1)]]);
}

#[test]
fn decodes_go_before_an_older_or_more_urgent_prefill() {
    let mut bench = Bench::new(4, 32, 20);
    bench.submit(1, &[1, 2], 20);
    bench.turn();
    bench.submit(0, &tokens(0, 100), 1);
    bench.finish();
    assert_eq!(bench.steps[1..4], [[(1, 1), (0, 31)]; 3]);
}

#[test]
fn a_burst_computes_its_new_prefix_once_whatever_the_budget() {
    for step_tokens in [8, 50, 96, 1000] {
        let mut bench = Bench::new(8, step_tokens, 40);
        for request in 0..8 {
            bench.submit(request, &[tokens(0, 96), tokens(100 + request as u32, 5)].concat(), 1);
        }
        bench.finish();
        assert_eq!(bench.computed(), 96 + 8 * 5, "{step_tokens} tokens a step");
    }
}

#[test]
fn an_urgent_newcomer_shares_a_prefix_that_is_half_computed() {
    let mut bench = Bench::new(4, 40, 40);
    bench.submit(1, &tokens(0, 161), 1);
    bench.turn();
    bench.submit(0, &tokens(0, 161), 1);
    bench.finish();
    assert_eq!(bench.computed(), 161 + 1);
}

#[test]
fn choices_share_the_prompt_while_the_first_scores_it() {
    let mut bench = Bench::new(4, 64, 40);
    let job = Arc::new(Job { score_prompt: true, ..job(&tokens(0, 66), 1, 0) });
    (0..3).for_each(|choice| bench.scheduler.submit(SequenceId { choice, ..id(0) }, job.clone()));
    bench.finish();
    assert_eq!(bench.computed(), 66 + 2 * 2);
}

#[test]
fn a_reply_is_cached_for_the_next_turn() {
    let mut bench = Bench::new(2, 64, 10);
    bench.submit(0, &tokens(0, 10), 40);
    bench.finish();
    let reply = bench.drawn(0).into_iter().map(|pick| pick.token);
    bench.submit(1, &tokens(0, 10).into_iter().chain(reply).collect::<Vec<_>>(), 1);
    bench.finish();
    assert!(bench.cached(1, 48));
}

#[test]
fn the_cache_evicts_the_end_of_the_least_recent_prompt() {
    let mut bench = Bench::new(1, 64, 6);
    for (request, first) in [(0, 0), (1, 100), (2, 200), (3, 100), (4, 0)] {
        bench.submit(request, &tokens(first, 33), 1);
        bench.finish();
    }
    assert!(bench.cached(3, 32) && bench.cached(4, 16), "{:?}", bench.events);
}

#[test]
fn lower_priorities_run_first_and_ties_in_order_of_arrival() {
    let mut bench = Bench::new(1, 8, 4);
    for (request, priority) in [(0, 5), (1, -1), (2, 5), (3, 0)] {
        bench.scheduler.submit(SequenceId { priority, ..id(request) }, Arc::new(job(&[1], 1, 0)));
    }
    bench.finish();
    assert_eq!(bench.steps, [[(1, 1)], [(3, 1)], [(0, 1)], [(2, 1)]]);
}

#[test]
fn under_pressure_the_oldest_runs_in_every_step_and_little_is_recomputed() {
    let mut bench = Bench::new(8, 64, 24);
    (0..16).for_each(|request| bench.submit(request, &tokens(100 * request as u32, 64), 100));
    bench.finish();
    assert!(bench.steps[..100].iter().all(|step| step[0].0 == 0));
    let preemptions = bench.events.iter().filter(|event| event.1 == Event::Preempted).count();
    assert!((1..=16).contains(&preemptions), "{preemptions} preemptions");
    assert!(bench.computed() < 16 * 163 * 3 / 2, "{} tokens computed", bench.computed());
}

#[test]
fn a_job_that_could_outgrow_the_pool_is_ignored_at_once() {
    let mut bench = Bench::new(2, 64, 2);
    bench.submit(0, &tokens(0, 20), 14);
    bench.submit(1, &tokens(0, 20), 13);
    bench.finish();
    assert_eq!(bench.events[0], (0, Event::Ended(End::Ignored)));
    assert_eq!(bench.drawn(1).len(), 13);
}

#[test]
fn a_corrupted_writer_fails_and_its_reader_recomputes() {
    let mut bench = Bench::new(2, 64, 10);
    bench.faulty = Some(0);
    bench.submit(0, &tokens(0, 40), 5);
    bench.submit(1, &tokens(0, 40), 5);
    bench.finish();
    assert!(bench.cached(1, 32) && bench.events.contains(&(0, Event::Ended(End::Corrupted))));
    assert_eq!(bench.drawn(1), bench.solo(&job(&tokens(0, 40), 5, 0)));
}

#[test]
fn a_corrupted_request_leaves_nothing_in_the_cache() {
    let mut bench = Bench::new(2, 64, 10);
    bench.faulty = Some(0);
    for request in 0..2 {
        bench.submit(request, &tokens(0, 40), 5);
        bench.finish();
    }
    assert!(bench.cached(1, 0));
}

#[test]
fn a_sequence_that_waits_for_its_mask_gives_its_row_to_a_newcomer() {
    let mut bench = Bench::new(1, 64, 10);
    bench.submit(0, &tokens(0, 40), 5);
    bench.turn();
    bench.scheduler.withdraw(id(0));
    bench.scheduler.allow_one_draw(id(0));
    while bench.turn() {}
    assert_eq!((bench.drawn(0).len(), bench.scheduler.running()), (1, 1));

    bench.submit(1, &tokens(100, 5), 3);
    while bench.turn() {}
    assert_eq!((bench.drawn(0).len(), bench.drawn(1).len()), (1, 3));
    bench.scheduler.allow_all_draws(id(0));
    bench.finish();
    assert_eq!(bench.drawn(0), bench.solo(&job(&tokens(0, 40), 5, 0)));
}

const ROOMY: Batching = Batching::new(4, 32, 64);

#[test]
fn accepted_drafts_save_steps_and_nothing_is_drafted_past_the_cap() {
    let mut bench = Bench::drafting(ROOMY, 8, 4);
    bench.submit(0, &tokens(0, 28), 101);
    bench.finish();
    assert_eq!(bench.drawn(0), bench.solo(&job(&tokens(0, 28), 101, 0)));
    assert!(bench.steps.len() < 50 && bench.steps[1..20].iter().all(|step| step[0].1 == 5), "{:?}", bench.steps);
}

#[test]
fn a_draft_model_catches_up_in_chunks_and_skips_the_pages_that_it_has_cached() {
    let mut bench = Bench::drafting(ROOMY, 40, 4);
    bench.submit(0, &tokens(0, 150), 20);
    bench.finish();
    assert_eq!(bench.steps[3..6], [[(0, 1)], [(0, 1)], [(0, 5)]]);
    let before = bench.device.models.draft_work;
    bench.submit(1, &tokens(0, 150), 20);
    bench.finish();
    assert!(bench.device.models.draft_work - before < 70 && !bench.device.models.draft_misled);
}

#[test]
fn a_draft_model_rests_while_prompts_fill_the_steps() {
    let mut bench = Bench::drafting(ROOMY, 99, 4);
    bench.submit(0, &tokens(0, 5), 10);
    bench.submit(1, &tokens(100, 900), 1);
    bench.finish();
    assert_eq!(bench.device.models.draft_work, 0);
}

#[test]
fn a_transfer_that_began_under_other_weights_is_neither_used_nor_continued() {
    let mut bench = Bench::new(2, 64, 10);
    bench.scheduler.add_slots(4, false);
    bench.scheduler.submit(id(0), Arc::new(Job { is_remote: true, ..job(&tokens(0, 100), 1, 0) }));
    assert!(!bench.turn() && bench.scheduler.moves().is_none());
    let [TransferTask::Fetch { ticket, first: 0, .. }] = bench.scheduler.transfer_tasks()[..] else {
        panic!("nothing is fetched")
    };
    bench.scheduler.start_over();
    bench.scheduler.clear_cache();
    bench.scheduler.fetched(ticket, 2);
    bench.finish();
    assert!(bench.cached(0, 0) && bench.scheduler.moves().is_none() && bench.scheduler.transfer_tasks().is_empty());
}
