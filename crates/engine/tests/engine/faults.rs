//! Readers that leave or stall, runners that break, and shutting down.

use std::time::Duration;

use tokmill_engine::{Config, Error, Request};

use crate::harness::*;

#[test]
fn a_hang_up_in_any_state_frees_everything() {
    let (engine, rig) = start(Config { max_num_seqs: Some(2), ..Config::default() });
    rig.set(Mode::Hang);
    let running = engine.submit(Request { n: 2, ..ask("a", 500) }).unwrap();
    eventually("both choices run", || engine.stats().running == 2);
    let queued = engine.submit(ask("b", 500)).unwrap();
    let compiling = engine.submit(say("c")).unwrap();
    assert_eq!(engine.stats().waiting, 2);
    drop((compiling, queued, running));
    rig.set(Mode::Work);
    eventually("nothing is held", || is_empty(&engine));
    assert_eq!(engine.stats().finished_abort, 4);
    assert!(rig.steps().len() <= 2, "{:?}", rig.steps());
}

#[test]
fn a_request_that_is_not_read_gives_way_and_goes_on_later_with_the_same_bits() {
    let guided = Request { allowed_token_ids: Some(vec![97, 98]), ..ask("abababab", 100) };
    let scored = Request { n: 3, logprobs: Some(2), prompt_logprobs: Some(2), ..ask("a prompt", 100) };
    let (plain, (engine, _)) = (engine(), start(Config { max_unread_bytes: 1000, ..Config::default() }));
    for request in [guided, scored] {
        let before = engine.stats().generation_tokens;
        let unread = engine.submit(request.clone()).unwrap();
        eventually("it is suspended", || {
            let stats = engine.stats();
            stats.generation_tokens > before && (stats.running, stats.kv_usage) == (0, 0.0)
        });
        assert_eq!(first(&engine, ask("b", 1)).tokens.len(), 1);
        assert!(engine.stats().generation_tokens - before < 50);
        let (late, expected) = (read(unread).unwrap(), run(&plain, request));
        assert_eq!((late.choices, late.prompt_logprobs), (expected.choices, expected.prompt_logprobs));
    }
    let unread = engine.submit(ask("a", 500)).unwrap();
    assert_eq!(first(&engine, ask("b", 50)).tokens.len(), 50);
    drop(unread);
    eventually("nothing is held", || is_empty(&engine));
}

#[test]
fn nan_fails_one_request_and_leaves_no_page_of_it_cached() {
    let engine = engine();
    let (healthy, poisoned) = (ask("a", 20), Request { prompt: vec![POISON; 40], n: 2, ..ask("", 20) });
    let beside = engine.submit(healthy.clone()).unwrap();
    for _ in 0..2 {
        let mut generation = engine.submit(poisoned.clone()).unwrap();
        assert_eq!(generation.blocking_next(), Some(Err(Error::Corrupted)));
        assert_eq!(generation.blocking_next(), None);
    }
    assert_eq!(read(beside).unwrap().choices, run(&engine, healthy).choices);
    let stats = engine.stats();
    // The only hits are each second choice's, on the first one's pages.
    assert_eq!((stats.prefix_hits, stats.finished_error), (2 * 32, 4));
    assert!(is_empty(&engine) && engine.health().is_ok());
}

#[tokio::test]
async fn a_runner_that_fails_panics_or_hangs_fails_every_open_request() {
    for (mode, cause) in [(Mode::Fail, "off the bus"), (Mode::Panic, "assertion"), (Mode::Hang, "did not finish")] {
        let step_deadline = if mode == Mode::Hang { Duration::from_millis(500) } else { Duration::MAX };
        let (engine, rig) = start(Config { max_num_seqs: Some(1), step_deadline, ..Config::default() });
        rig.set(Mode::Hang);
        let open = [ask("a", 9), ask("b", 9), say("c")].map(|request| engine.submit(request).unwrap());
        rig.set(mode);
        let error = engine.dead().await;
        assert!(error.to_string().contains(cause), "{error}");
        for mut generation in open {
            assert_eq!(generation.next().await, Some(Err(error.clone())));
        }
        assert_eq!((engine.health(), engine.submit(ask("a", 1)).err()), (Err(error.clone()), Some(error)));
        engine.drain().await;
        drop(engine);
        rig.set(Mode::Work);
    }
}

#[test]
fn an_idle_engine_is_not_taken_for_hung() {
    let (engine, _) = start(Config { step_deadline: Duration::from_millis(500), ..Config::default() });
    run(&engine, ask("a", 1));
    std::thread::sleep(Duration::from_millis(1100));
    assert_eq!(engine.health(), Ok(()));
}

#[tokio::test]
async fn a_drain_finishes_open_requests_and_refuses_new_ones() {
    let engine = engine();
    let open = [ask("a", 20), say("compiled")].map(|request| engine.submit(request).unwrap());
    engine.drain().await;
    assert_eq!(engine.submit(ask("a", 1)).err(), Some(Error::ShuttingDown));
    engine.shutdown();
    assert_eq!(open.map(|generation| read(generation).unwrap().usage.completion_tokens), [20, 9]);
}

#[test]
fn a_shutdown_fails_open_requests() {
    let (engine, rig) = start(Config::default());
    rig.set(Mode::Hang);
    let open = engine.submit(ask("a", 20)).unwrap();
    engine.shutdown();
    assert_eq!(read(open).err(), Some(Error::ShuttingDown));
    rig.set(Mode::Work);
}

#[test]
fn the_device_is_freed_with_the_last_handle_or_stream() {
    let (engine, rig) = start(Config::default());
    let generation = engine.submit(ask("a", 5)).unwrap();
    drop(engine);
    assert_eq!(read(generation).unwrap().usage.completion_tokens, 5);
    assert!(rig.controls().dropped);
}
