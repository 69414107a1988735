//! What sliding groups hold, and where later requests find their windows.

use std::sync::Arc;

use tokmill_program::CacheKind::{Full, Window};
use tokmill_program::{Attention, Caches, TokenId};
use tokmill_runtime::{Batching, Pick};

use super::bench::{Bench, id, tokens};
use super::device::Shape;
use super::job;
use crate::{Event, Job, Scheduler, SequenceId};

/// Two sliding groups that read 2 pages back, so resume points come every 256 tokens.
fn bench(pages: usize) -> Bench {
    Bench::shaped(Batching::new(4, 4, 64), &Shape::attending(&[Full, Window(32), Window(32)]), pages, 0)
}

/// The most sequences of `length` tokens that decode at once, on a device that computes nothing.
fn capacity(caches: &Caches, pages: usize, length: usize) -> usize {
    const REPLY: usize = 400;
    let mut scheduler = Scheduler::new(Batching::new(64, 64, 8192), pages, None).with_groups(&caches.groups);
    for request in 0..40 {
        scheduler.submit(id(request), Arc::new(job(&vec![request as TokenId; length - REPLY], REPLY, 0)));
    }
    let mut most = 0;
    loop {
        let spans = scheduler.plan().unwrap().step.spans;
        most = most.max(spans.iter().filter(|span| span.len == 1).count());
        scheduler.complete(vec![Pick::default(); spans.iter().map(|span| span.picks).sum()], Vec::new());
        for (_, event) in scheduler.events() {
            assert_ne!(event, Event::Preempted);
            if let Event::Drawn(_, Some(_)) = event {
                return most;
            }
        }
    }
}

#[test]
fn gemma_3_27b_holds_four_times_the_sequences_of_32k_tokens() {
    let window = |layer: usize| (!layer.is_multiple_of(6)).then_some(1024);
    let layer = |layer| Attention { window: window(layer), ..Attention::new(32, 16, 128) };
    let layers: Vec<_> = (1..=62).map(layer).collect();
    let length = 32 << 10;
    // Room for exactly five sequences that give nothing back, with the page that each must be left. That is 78 GiB.
    let layer_pages = 5 * 62 * (length / 16 + 1);
    let [whole, grouped] = [Caches::single(&layers), Caches::grouped(&layers, length)]
        .map(|caches| capacity(&caches, layer_pages / caches.parts.len(), length));
    println!("{grouped} sequences against {whole}");
    assert_eq!(whole, 5);
    assert!(grouped >= 4 * whole, "{grouped}");
}

#[test]
fn a_long_prompt_never_holds_its_whole_length_in_a_sliding_group() {
    // 63 pages in the full group, and 5 in each of the others.
    let mut bench = bench(63 + 2 * 5);
    bench.run(&tokens(0, 990), 18);
    assert_eq!(bench.computed(), 990 + 17);
    assert!(bench.steps.len() < 18 + 990 / 32, "{:?}", bench.steps);
}

#[test]
fn a_model_whose_layers_all_slide_runs_any_length_in_a_few_pages() {
    let mut bench = Bench::shaped(Batching::new(4, 4, 64), &Shape::attending(&[Window(32)]), 5, 0);
    bench.run(&tokens(0, 500), 300);
    assert_eq!(bench.computed(), 500 + 299);
}

#[test]
fn choices_compute_a_long_prompt_once_wherever_its_last_chunk_begins() {
    for length in 315..340 {
        let mut bench = bench(45);
        let job = Arc::new(job(&tokens(0, length), 1, 0));
        (0..3).for_each(|choice| bench.scheduler.submit(SequenceId { choice, ..id(0) }, Job::clone(&job).into()));
        bench.finish();
        assert!(bench.computed() <= length as usize + 2 * 16, "{length}: {:?}", bench.steps);
    }
}

/// A pool that has had to evict, but only transient pages, after a prompt of 700 tokens and its reply of 200.
fn after_one_turn() -> (Bench, Vec<TokenId>) {
    let mut bench = bench(130);
    let mut history = tokens(0, 700);
    bench.run(&history, 200);
    history.extend(bench.drawn(0).iter().map(|pick| pick.token));
    // Whatever is transient goes to make room for this one.
    bench.run(&tokens(5000, 200), 1);
    (bench, history)
}

#[test]
fn windows_are_kept_at_the_end_of_a_prompt_and_a_reply_and_sparsely_before() {
    // How much of the history is sent again, and how much of that is found.
    for (shared, cached) in [(900, 896), (880, 880), (700, 688), (660, 656), (600, 512), (300, 256), (200, 0)] {
        let (mut bench, history) = after_one_turn();
        let prompt = [&history[..shared], &tokens(9000, 20)].concat();
        assert_eq!(bench.run(&prompt, 2), cached, "{shared} shared tokens");
    }
}

#[test]
fn a_window_is_kept_where_a_lookup_matched_further_than_it_could_resume() {
    let (mut bench, history) = after_one_turn();
    let branch = |first| [&history[..400], &tokens(first, 150)].concat();
    assert_eq!(bench.run(&branch(7000), 1), 256);
    bench.run(&tokens(6000, 200), 1);
    assert_eq!(bench.run(&branch(8000), 1), 400);
}

#[test]
fn routers_hear_of_each_page_of_tokens_once() {
    let mut bench = bench(60);
    bench.scheduler.watch_cache();
    bench.run(&tokens(0, 100), 1);
    assert_eq!(bench.scheduler.cache_changes().len(), 100 / 16);
}
