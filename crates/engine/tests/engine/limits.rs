//! What is refused: at start-up, and on submission.

use tokmill_engine::{Config, Error, Finish, Request};
use tokmill_text::TextOptions;
use tokmill_text::testing::VOCAB_SIZE;

use crate::harness::*;

#[test]
fn a_bad_field_is_named_while_a_stream_beside_it_finishes() {
    const PADDING: u32 = VOCAB_SIZE as u32;
    type Spoil = fn(&mut Request);
    let cases: &[(&str, Spoil)] = &[
        ("prompt", |r| r.prompt.clear()),
        ("prompt", |r| r.prompt.push(PADDING)),
        ("prompt", |r| r.prompt = vec![1; 512]),
        ("stop_token_ids", |r| r.stop_token_ids = vec![u32::MAX]),
        ("stop_token_ids", |r| r.stop_token_ids = vec![1; 257]),
        ("logit_bias", |r| r.logit_bias = vec![(PADDING, 1.0)]),
        ("logit_bias", |r| r.logit_bias = vec![(1, f32::NAN)]),
        ("logit_bias", |r| r.logit_bias = vec![(1, 1.0); 1025]),
        ("allowed_token_ids", |r| r.allowed_token_ids = Some(vec![PADDING])),
        ("allowed_token_ids", |r| r.allowed_token_ids = Some(vec![])),
        ("bad_words", |r| r.bad_words = vec![String::new()]),
        ("bad_words", |r| r.bad_words = vec!["a".into(); 1025]),
        ("stop", |r| r.text = TextOptions { stop: vec!["a".into(); 257], ..TextOptions::default() }),
        ("stop", |r| r.text = TextOptions { stop: vec!["a".repeat(20_000)], ..TextOptions::default() }),
        ("n", |r| r.n = 0),
        ("n", |r| r.n = usize::MAX),
        ("min_tokens", |r| r.min_tokens = 6),
        ("temperature", |r| r.temperature = -1.0),
        ("temperature", |r| r.temperature = f32::INFINITY),
        ("top_p", |r| r.top_p = 0.0),
        ("top_p", |r| r.top_p = f32::NAN),
        ("min_p", |r| r.min_p = 1.5),
        ("repetition_penalty", |r| r.repetition_penalty = 0.0),
        ("presence_penalty", |r| r.presence_penalty = 2.5),
        ("frequency_penalty", |r| r.frequency_penalty = -2.5),
        ("logprobs", |r| r.logprobs = Some(21)),
        ("prompt_logprobs", |r| r.prompt_logprobs = Some(21)),
    ];
    let engine = engine();
    let beside = engine.submit(ask("a", 20)).unwrap();
    for (field, spoil) in cases {
        let mut request = ask("a", 5);
        spoil(&mut request);
        let error = engine.submit(request).err().unwrap();
        assert!(error.to_string().contains(field), "{error}");
        assert_eq!(blamed::<()>(Err(error)), *field);
    }
    assert_eq!(read(beside).unwrap().usage.completion_tokens, 20);
}

#[test]
fn the_context_shrinks_to_the_pool_and_max_tokens_to_the_context() {
    let (engine, _) = start(Config { pages: Some(2), ..Config::default() });
    let error = engine.submit(ask(&"a".repeat(40), 1)).err().unwrap();
    assert!(error.to_string().starts_with("This model's maximum context length is 32 tokens"), "{error}");
    for max_tokens in [None, Some(usize::MAX)] {
        let choice = first(&engine, Request { max_tokens, n: 2, ..ask("abc", 0) });
        assert_eq!((choice.tokens.len(), choice.finish), (29, Some(Finish::Length)));
    }
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    let base = Config::default;
    for (config, flag) in [
        (Config { pages: Some(2), max_model_len: Some(33), ..base() }, "--num-gpu-blocks-override"),
        (Config { max_model_len: Some(513), ..base() }, "--max-model-len"),
        (Config { max_num_seqs: Some(0), ..base() }, "--max-num-seqs"),
        (Config { max_num_seqs: Some(usize::MAX), ..base() }, "--max-num-seqs"),
        (Config { max_num_seqs: Some(9), max_num_batched_tokens: Some(8), ..base() }, "--max-num-batched-tokens"),
        (Config { memory_share: f64::NAN, ..base() }, "--gpu-memory-utilization"),
    ] {
        let error = try_start(config).err().unwrap().to_string();
        assert!(error.contains(flag), "{error}");
    }
}

#[test]
fn an_unset_batch_limit_gives_way_to_a_set_one() {
    let limits = |max_num_seqs, max_num_batched_tokens| {
        let (engine, _) = start(Config { max_num_seqs, max_num_batched_tokens, ..Config::default() });
        (engine.info().max_num_seqs, engine.info().max_num_batched_tokens)
    };
    assert_eq!([limits(Some(300), None), limits(None, Some(4))], [(300, 300), (4, 4)]);
}

#[test]
fn a_full_queue_refuses_at_once_and_takes_requests_again_later() {
    let (engine, rig) = start(Config { max_num_seqs: Some(1), max_waiting: 2, ..Config::default() });
    rig.set(Mode::Hang);
    let open = [(); 3].map(|()| engine.submit(ask("a", 2)).unwrap());
    assert_eq!(engine.submit(ask("a", 2)).err(), Some(Error::Overloaded));
    eventually("one runs and two wait", || (engine.stats().running, engine.stats().waiting) == (1, 2));
    rig.set(Mode::Work);
    open.into_iter().for_each(|generation| drop(read(generation).unwrap()));
    assert_eq!(first(&engine, ask("a", 2)).tokens.len(), 2);
}

#[test]
fn a_queue_is_full_of_choices_too() {
    let (engine, rig) = start(Config { max_num_seqs: Some(1), max_waiting: 2, ..Config::default() });
    rig.set(Mode::Hang);
    let many = engine.submit(Request { n: 24, ..ask("a", 1) }).unwrap();
    assert_eq!(engine.submit(ask("a", 1)).err(), Some(Error::Overloaded));
    rig.set(Mode::Work);
    assert_eq!(read(many).unwrap().choices.len(), 24);
    assert_eq!(first(&engine, ask("a", 1)).tokens.len(), 1);
}
