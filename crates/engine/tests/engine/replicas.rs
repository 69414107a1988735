//! An engine with several runners.

use tokmill_engine::{Config, Control, Error, InFlight, Prompt, Request};
use tokmill_models::testing::Tiny;

use crate::harness::*;

#[test]
fn the_prompts_of_one_request_go_to_several_replicas_with_their_grammar() {
    let (engine, _) = start(Config { replicas: 2, ..Config::default() });
    let prompts = (0..3).map(|seed| Prompt { tokens: random_tokens(seed, 40), ..Prompt::default() });
    for generation in engine.submit_all(say("yes"), prompts.collect()).unwrap() {
        assert_eq!(read(generation).unwrap().choices[0].text, "yes");
    }
    let cached = |seed| run(&engine, Request { prompt: random_tokens(seed, 40), ..ask("", 1) }).usage.cached_tokens;
    assert_eq!([1, 1, 0, 2].map(cached), [32; 4]);
    assert_eq!(engine.stats().prompt_tokens, 7 * 40);
}

#[test]
fn replicas_with_different_weights_serve_nothing_until_an_update_reaches_all() {
    let (engine, rig) = start(Config { replicas: 2, sleep_mode: true, ..Config::default() });
    let folder = tempfile::tempdir().unwrap();
    Tiny { layers: 1, seed: 1, ..Tiny::default() }.write(folder.path()).unwrap();
    let update = || {
        engine.control(Control::Update {
            source: tokmill_engine::WeightSource::Path(folder.path().into()),
            version: None,
            in_flight: InFlight::Keep,
        })
    };
    let old = first(&engine, ask("a", 8));

    rig.controls().refuses_weights = true;
    assert!(update().unwrap_err().to_string().contains("its files are missing"));
    assert!(matches!(engine.submit(ask("a", 8)), Err(Error::Conflict(_))));

    let version = update().unwrap().weight_version;
    let generations = [(); 2].map(|()| engine.submit(ask("a", 8)).unwrap());
    let [one, other] = generations.map(|generation| read(generation).unwrap().choices.remove(0));
    assert!(one == other && one != old);
    let mut on_each = [(); 2].map(|()| engine.submit(ask("a", 1)).unwrap());
    for generation in &mut on_each {
        while generation.blocking_next().is_some() {}
        assert_eq!(generation.record(0).versions[0].0, version);
    }
}
