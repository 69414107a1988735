//! The host tier of the prefix cache.

use tokmill_engine::{Config, Control, Parts, Request};
use tokmill_models::testing::Tiny;

use crate::harness::*;

fn about(topic: &str) -> Request {
    Request { logprobs: Some(2), ..ask(&topic.repeat(100), 5) }
}

#[test]
fn evicted_pages_come_back_by_copy_even_after_a_sleep_but_not_after_new_weights() {
    let (engine, rig) = start(Config { pages: Some(8), offload_bytes: 1 << 20, sleep_mode: true, ..Config::default() });
    let cold = ["a", "b", "c"].map(|topic| run(&engine, about(topic)));
    let steps = rig.steps().len();
    let warm = run(&engine, Request { n: 3, ..about("a") });
    assert_eq!((warm.usage.cached_tokens, &warm.choices[0]), (96, &cold[0].choices[0]));
    assert!(rig.steps()[steps..].iter().all(|&(tokens, _)| tokens < 32) && engine.stats().traffic.loaded == 6);

    engine.control(Control::Sleep { in_flight: None, park_weights: true }).unwrap();
    engine.control(Control::Wake(Parts { weights: true, kv: true })).unwrap();
    let woken = run(&engine, about("b"));
    assert_eq!((woken.usage.cached_tokens, &woken.choices), (96, &cold[1].choices));

    let folder = tempfile::tempdir().unwrap();
    Tiny { layers: 1, seed: 1, ..Tiny::default() }.write(folder.path()).unwrap();
    let in_flight = tokmill_engine::InFlight::Keep;
    let source = tokmill_engine::WeightSource::Path(folder.path().into());
    engine.control(Control::Update { source, version: None, in_flight }).unwrap();
    assert_eq!(run(&engine, about("c")).usage.cached_tokens, 0);
}

#[test]
fn a_tier_too_small_for_two_pages_is_refused_by_name() {
    let error = try_start(Config { offload_bytes: 100, ..Config::default() }).err().unwrap();
    assert!(error.to_string().contains("raise --kv-offloading-size"), "{error}");
}
