//! What requests share, and the order of the runner's calls.

use tokmill_engine::{Config, Policy, Prompt, Request, Tenant};

use crate::harness::*;

const PROMPT: &str = "Forty bytes: two whole pages and a half.";

#[test]
fn each_step_is_submitted_before_the_last_is_awaited_and_none_runs_past_the_cap() {
    let (engine, rig) = start(Config { speculative: no_drafts(), ..Config::default() });
    run(&engine, ask("abc", 3));
    let (decode, sample, wait) = (Call::Forward { tokens: 1, picks: 1 }, Call::Sample { masks: 0 }, Call::Wait);
    let prefill = Call::Forward { tokens: 3, picks: 1 };
    assert_eq!(rig.controls().calls, [prefill, sample, decode, sample, wait, decode, sample, wait, wait]);
}

#[test]
fn a_repeated_prompt_changes_only_cached_tokens() {
    let engine = engine();
    let request = Request { logprobs: Some(1), ..ask(PROMPT, 4) };
    let (cold, warm) = (run(&engine, request.clone()), run(&engine, request));
    assert_eq!(cold.choices, warm.choices);
    assert_eq!([cold.usage, warm.usage].map(|usage| (usage.prompt_tokens, usage.cached_tokens)), [(40, 0), (40, 32)]);

    let stats = engine.stats();
    assert_eq!(
        [stats.prompt_tokens, stats.generation_tokens, stats.prefix_queries, stats.prefix_hits],
        [80, 8, 80, 32]
    );
    let each =
        [&stats.queue_time, &stats.prefill_time, &stats.time_to_first_token, &stats.decode_time, &stats.e2e_latency];
    assert_eq!(each.map(|histogram| histogram.count()), [2; 5]);
    assert_eq!((stats.finished_length, stats.inter_token_latency.count()), (2, 6));
    assert!(
        (stats.queue_time.sum + stats.prefill_time.sum + stats.decode_time.sum - stats.e2e_latency.sum).abs() < 1e-6
    );
    assert_eq!(stats.request_prompt_tokens.buckets().find(|bucket| bucket.1 > 0), Some((50.0, 2)));
    assert!(is_empty(&engine));
}

#[test]
fn salts_separate_the_cache() {
    let engine = engine();
    let cached = |salt: Option<&str>| {
        run(&engine, Request { cache_salt: salt.map(String::from), ..ask(PROMPT, 1) }).usage.cached_tokens
    };
    assert_eq!([None, Some(""), Some("a"), Some("b"), Some("a")].map(cached), [0, 0, 0, 0, 32]);
}

#[test]
fn choices_count_up_from_the_seed_and_compute_the_prompt_once_with_caching_off_too() {
    for prefix_caching in [true, false] {
        let (engine, rig) = start(Config { prefix_caching, ..Config::default() });
        let three = run(&engine, Request { seed: Some(7), n: 3, ..ask(PROMPT, 6) });
        assert_eq!(rig.steps()[0], (40 + 2 * 8, 3));
        assert_eq!((three.usage.prompt_tokens, three.usage.cached_tokens, three.usage.completion_tokens), (40, 0, 18));
        assert_ne!(three.choices[0], three.choices[1]);
        let eight = run(&engine, Request { seed: Some(8), ..ask(PROMPT, 6) });
        assert_eq!(eight.choices[0], three.choices[1]);
        assert_eq!(eight.usage.cached_tokens, if prefix_caching { 32 } else { 0 });
    }
}

#[test]
fn unseeded_requests_differ_and_repeat_under_the_engines_seed() {
    let two = |seed| {
        let (engine, _) = start(Config { seed, ..Config::default() });
        [(); 2].map(|()| first(&engine, Request { seed: None, ..ask("a", 12) }))
    };
    let seeded = two(Some(3));
    assert_ne!(seeded[0], seeded[1]);
    assert_eq!(seeded, two(Some(3)));
    assert_ne!(two(None), two(None));
}

#[test]
fn more_long_prompts_than_the_pool_holds_all_finish_as_they_would_alone() {
    let requests = (0..6).map(|index| Request {
        logprobs: Some(1),
        bad_words: Vec::from_iter((index % 2 == 0).then(|| "guided".into())),
        ..ask(&format!("{index} starts a prompt"), 50)
    });
    let (crowded, rig) = start(Config { pages: Some(7), max_num_batched_tokens: Some(12), ..Config::default() });
    rig.set(Mode::Hang);
    let crowd: Vec<_> = requests.clone().map(|request| crowded.submit(request).unwrap()).collect();
    rig.set(Mode::Work);
    let alone = engine();
    for (generation, request) in crowd.into_iter().zip(requests) {
        assert_eq!(read(generation).unwrap().choices, run(&alone, request).choices);
    }
    assert!(crowded.stats().preemptions > 0 && is_empty(&crowded));
}

#[test]
fn priorities_count_only_under_the_priority_policy() {
    for (policy, order) in [(Policy::Fcfs, [1, 2, 3]), (Policy::Priority, [1, 3, 2])] {
        let (engine, rig) = start(Config { policy, max_num_seqs: Some(1), ..Config::default() });
        rig.set(Mode::Hang);
        let submit = |(prompt, priority)| engine.submit(Request { priority, ..ask(prompt, 1) }).unwrap();
        let generations = [("a", 0), ("bb", 5), ("ccc", 1)].map(submit);
        rig.set(Mode::Work);
        generations.into_iter().for_each(|generation| drop(read(generation).unwrap()));
        assert_eq!(rig.steps(), order.map(|tokens| (tokens, 1)));
    }
}

#[tokio::test]
async fn a_profile_has_host_steps_and_a_track_for_each_overlapping_kernel() {
    let engine = engine();
    assert_eq!(blamed(engine.stop_profile().await), "profile");
    engine.start_profile().unwrap();
    run(&engine, ask("abc", 2));
    let folder = tempfile::tempdir().unwrap();
    let path = engine.stop_profile().await.unwrap().save(&folder.path().join("new")).unwrap();

    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let named = |name| trace["traceEvents"].as_array().unwrap().iter().filter(move |event| event["name"] == name);
    let tracks = |name| named(name).map(|event| event["tid"].as_u64().unwrap()).collect::<Vec<_>>();
    assert_eq!(["forward", "wait", "left", "right"].map(tracks), [[1, 1], [1, 1], [2, 2], [3, 3]]);
    assert_eq!(named("forward").next().unwrap()["args"]["tokens"], 3);
}

#[test]
fn tenants_share_no_pages_and_routers_hear_of_each_ones() {
    let (watcher, mut batches) = tokio::sync::mpsc::channel(64);
    let (engine, _) = start(Config { cache_watcher: Some(watcher), ..Config::default() });
    let mut cached_and_announced = |tenant, cache_salt: Option<&str>| {
        let (tenant, cache_salt) = (Tenant([tenant; 32]), cache_salt.map(String::from));
        let cached = run(&engine, Request { tenant, cache_salt, ..ask(PROMPT, 1) }).usage.cached_tokens;
        (cached > 0, std::iter::from_fn(|| batches.try_recv().ok()).count() > 0)
    };
    assert_eq!(cached_and_announced(1, None), (false, true));
    assert_eq!(cached_and_announced(2, None), (false, true));
    assert_eq!(cached_and_announced(1, None), (true, false));
    assert_eq!(cached_and_announced(1, Some("")), (false, false));
    assert_eq!(cached_and_announced(2, Some("")), (false, false));
}

#[test]
fn prompts_that_are_submitted_together_get_what_each_gets_alone() {
    let (engine, mut request) = (engine(), Request { n: 2, ..say("one two three") });
    request.text.stop = vec!["two".into()];
    let prompts = [vec![1, 2, 3], vec![4]];
    let together = prompts.clone().map(|tokens| Prompt { tokens, ..Prompt::default() });
    for (generation, prompt) in engine.submit_all(request.clone(), together.into()).unwrap().into_iter().zip(prompts) {
        assert_eq!(generation.prompt(), prompt);
        assert_eq!(read(generation).unwrap().choices, run(&engine, Request { prompt, ..request.clone() }).choices);
    }
}
