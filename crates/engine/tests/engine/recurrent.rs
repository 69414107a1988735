//! Models with recurrent layers. Each reply is held against a fresh engine that computes its prompt in one step.

use tokmill_engine::{Config, Control, Engine, InFlight, Parts, Request, SpeculativeConfig};
use tokmill_models::testing::Tiny;
use tokmill_text::Constraint;

use crate::harness::*;

fn checkpoint(seed: u64) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    Tiny { is_recurrent: true, seed, context: 1024, ..Tiny::default() }.write(folder.path()).unwrap();
    folder
}

fn serve_weights(seed: u64, config: Config) -> (Engine, Rig) {
    let rig = Rig::default();
    (Engine::start(checkpoint(seed).path(), &rig, &config).unwrap(), rig)
}

fn serve(config: Config) -> (Engine, Rig) {
    serve_weights(0, config)
}

fn cold(request: &Request) -> Reply {
    let config = Config { max_num_batched_tokens: Some(1024), speculative: no_drafts(), ..Config::default() };
    run(&serve(config).0, request.clone())
}

fn computed(rig: &Rig) -> usize {
    rig.steps().iter().map(|&(tokens, _)| tokens).sum()
}

#[test]
fn unrelated_requests_that_use_one_row_in_turn_each_get_what_a_fresh_engine_gives() {
    let (engine, _) = serve(Config { max_num_seqs: Some(1), pages: Some(4), ..Config::default() });
    assert_eq!(engine.info().pages, 4);
    for (seed, length) in [(1, 50), (2, 1), (3, 17), (4, 3)] {
        let request = scored(&random_tokens(seed, length), 8);
        assert_eq!(run(&engine, request.clone()).choices, cold(&request).choices);
    }
}

#[test]
fn a_prompt_sent_twice_in_odd_chunks_is_warm_and_equals_cold() {
    let request = scored(&random_tokens(0, 100), 20);
    let expected = cold(&request).choices;
    for step_tokens in [7, 37] {
        let (engine, _) = serve(Config { max_num_batched_tokens: Some(step_tokens), ..Config::default() });
        for cached_tokens in [0, 64] {
            let reply = run(&engine, request.clone());
            assert_eq!((reply.usage.cached_tokens, &reply.choices), (cached_tokens, &expected));
        }
    }
}

#[test]
fn drafts_that_are_accepted_in_part_leave_no_trace_also_under_a_grammar() {
    let free = Request { logit_bias: vec![(97, 30.0), (98, 28.0)], ..scored(&random_tokens(0, 20), 70) };
    let guided = Request { grammar: Some(Constraint::Regex("(aaaab|aac){12}".into()).into()), ..free.clone() };
    let draft_model = tempfile::tempdir().unwrap();
    Tiny { layers: 1, ..Tiny::default() }.write(draft_model.path()).unwrap();
    for model in [None, Some(draft_model.path().into())] {
        let speculative = SpeculativeConfig { model, ..SpeculativeConfig::default() };
        let uses_lookup = speculative.model.is_none();
        let (engine, _) = serve(Config { speculative, ..Config::default() });
        for request in [&free, &guided] {
            assert_eq!(run(&engine, request.clone()).choices, cold(request).choices);
        }
        let stats = engine.stats();
        assert!(!uses_lookup || (1..stats.draft_tokens).contains(&stats.accepted_tokens), "{stats:?}");
    }
}

#[test]
fn requests_that_share_a_long_opening_find_it_cached_together_or_in_turn() {
    let branch = |seed| scored(&[random_tokens(0, 100), random_tokens(seed, 50)].concat(), 2);
    let requests = [1, 2, 3].map(branch);
    let expected = requests.each_ref().map(|request| cold(request).choices);

    let (engine, _) = serve(Config::default());
    let in_turn = requests.clone().map(|request| run(&engine, request));
    assert_eq!(in_turn.each_ref().map(|reply| reply.usage.cached_tokens), [0, 0, 96]);
    assert_eq!(in_turn.map(|reply| reply.choices), expected);

    let (engine, _) = serve(Config { sleep_mode: true, ..Config::default() });
    engine.control(Control::Pause { in_flight: InFlight::Keep, clear_cache: false }).unwrap();
    let open = requests.map(|request| engine.submit(request).unwrap());
    engine.control(Control::Resume).unwrap();
    let together = open.map(|generation| read(generation).unwrap());
    assert_eq!(together.each_ref().map(|reply| reply.usage.cached_tokens), [0, 96, 96]);
    assert_eq!(together.map(|reply| reply.choices), expected);
}

#[test]
fn preempted_requests_with_prompt_logprobs_get_one_a_position_and_give_every_page_back() {
    let config = Config { pages: Some(12), max_num_batched_tokens: Some(12), sleep_mode: true, ..Config::default() };
    let (engine, _) = serve(config);
    let requests =
        [1, 2, 3].map(|seed| Request { prompt_logprobs: Some(1), n: 2, ..scored(&random_tokens(seed, 25), 60) });
    engine.control(Control::Pause { in_flight: InFlight::Keep, clear_cache: false }).unwrap();
    let open = requests.clone().map(|request| engine.submit(request).unwrap());
    engine.control(Control::Resume).unwrap();
    for (generation, request) in open.into_iter().zip(&requests) {
        let reply = read(generation).unwrap();
        let expected = cold(request);
        assert_eq!(reply.prompt_logprobs.len(), 24);
        assert_eq!((reply.prompt_logprobs, reply.choices), (expected.prompt_logprobs, expected.choices));
    }
    assert!(engine.stats().preemptions > 0);
    eventually("nothing is held", || is_empty(&engine));
}

#[test]
fn each_of_ten_turns_that_drop_their_reasoning_computes_at_most_64_tokens_more_than_changed() {
    let (engine, rig) = serve(Config { speculative: no_drafts(), ..Config::default() });
    let generation_prompt = ask("<think>\n", 0).prompt;
    let mut history = random_tokens(99, 70);
    let mut unchanged = 0;
    for turn in 0..10 {
        history.extend(random_tokens(turn, 11));
        let request = scored(&[&history[..], &generation_prompt].concat(), 12);
        let before = computed(&rig);
        let reply = run(&engine, request.clone());
        let changed = request.prompt.len() - unchanged + 12;
        assert!(computed(&rig) - before <= changed + 64, "turn {turn}: {:?}", reply.usage);
        if turn % 3 == 0 {
            assert_eq!(reply.choices, cold(&request).choices);
        }
        unchanged = history.len();
        history.extend(&reply.choices[0].tokens[8..]);
    }
}

#[test]
fn a_snapshot_comes_back_from_the_host_tier_after_a_sleep_but_not_after_new_weights() {
    let (engine, _) = serve(Config { pages: Some(10), offload_bytes: 4 << 20, sleep_mode: true, ..Config::default() });
    let requests = [1, 2, 3].map(|seed| scored(&random_tokens(seed, 100), 3));
    let first_runs = requests.clone().map(|request| run(&engine, request));
    engine.control(Control::Sleep { in_flight: None, park_weights: true }).unwrap();
    engine.control(Control::Wake(Parts { weights: true, kv: true })).unwrap();
    let woken = run(&engine, requests[0].clone());
    assert_eq!((woken.usage.cached_tokens, &woken.choices), (96, &first_runs[0].choices));

    let weights = checkpoint(1);
    engine
        .control(Control::Update {
            source: tokmill_engine::WeightSource::Path(weights.path().into()),
            version: None,
            in_flight: InFlight::Keep,
        })
        .unwrap();
    let updated = run(&engine, requests[0].clone());
    let fresh = run(&serve_weights(1, Config::default()).0, requests[0].clone());
    assert_eq!((updated.usage.cached_tokens, updated.choices), (0, fresh.choices));
}

#[test]
fn a_transfer_carries_the_snapshot_and_one_that_lacks_a_piece_changes_nothing() {
    let start = || serve(Config { transfer_bytes: Some(1 << 20), ..Config::default() }).0;
    let producer = start();
    // The prompt's length, how many pages get through, and how many tokens that spares the consumer.
    for (length, carried, cached) in [(100, 6 + 2, 96), (112, 6 + 2, 96), (100, 6 + 1, 0)] {
        let consumer = start();
        let request = scored(&random_tokens(length as u64, length), 4);
        let (expected, reply) = transfer(&producer, &consumer, request, carried, 6 + 2);
        assert_eq!((reply.usage.cached_tokens, reply.choices), (cached, expected));
        eventually("nothing is held", || is_empty(&producer) && is_empty(&consumer));
    }
}

#[test]
fn a_recurrent_draft_model_is_refused() {
    let folder = checkpoint(0);
    let speculative = SpeculativeConfig { model: Some(folder.path().into()), ..SpeculativeConfig::default() };
    let refusal = Engine::start(folder.path(), &Rig::default(), &Config { speculative, ..Config::default() });
    let message = format!("{:#}", refusal.err().unwrap());
    assert!(message.contains("draft model") && message.contains("recurrent layers"), "{message}");
}
