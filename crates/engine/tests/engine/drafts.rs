//! Drafts save steps, and change nothing else.

use tokmill_engine::{Config, Engine, Request, SpeculativeConfig};
use tokmill_models::testing::Tiny;
use tokmill_runtime::Feature;
use tokmill_text::{Constraint, TextOptions};

use crate::harness::*;

fn checkpoint(tiny: Tiny) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    tiny.write(folder.path()).unwrap();
    tokmill_text::testing::write_tokenizer(folder.path()).unwrap();
    folder
}

fn with(speculative: SpeculativeConfig) -> Config {
    Config { speculative, pages: Some(12), ..Config::default() }
}

/// Each draws from few tokens, so that it repeats itself.
fn requests() -> Vec<Request> {
    let few = Request { logit_bias: vec![(97, 30.0), (98, 29.0)], logprobs: Some(2), ..ask("abab aaab", 60) };
    let regex = |pattern: &str| Some(Constraint::Regex(pattern.into()).into());
    vec![
        Request { temperature: 0.0, ..few.clone() },
        Request { n: 3, frequency_penalty: 0.1, repetition_penalty: 1.05, ..few.clone() },
        Request { text: TextOptions { stop: vec!["aaaaaaa".into()], ..TextOptions::default() }, ..few.clone() },
        Request { stop_token_ids: vec![98], min_tokens: 21, ..few.clone() },
        Request { grammar: regex("(aaaab|aac){8}"), n: 2, ..few.clone() },
        Request { grammar: regex("a{30}"), ignore_eos: false, min_tokens: 50, ..few.clone() },
        Request { bad_words: vec!["aaaaa".into()], prompt_logprobs: Some(1), ..few },
    ]
}

fn replies(engine: &Engine, together: bool) -> Vec<Vec<Choice>> {
    let started = requests().into_iter().map(|request| engine.submit(request).unwrap());
    let choices = |generation| read(generation).unwrap().choices;
    if together {
        started.collect::<Vec<_>>().into_iter().map(choices).collect()
    } else {
        started.map(choices).collect()
    }
}

#[test]
fn every_kind_of_request_gets_the_same_reply_from_either_drafter_alone_or_under_pressure() {
    let [target, folder] = [8, 1].map(|layers| checkpoint(Tiny { layers, ..Tiny::default() }));
    let serve = |speculative| Engine::start(target.path(), &Rig::default(), &with(speculative)).unwrap();
    let plain = serve(no_drafts());
    let expected = replies(&plain, false);
    assert_eq!(plain.stats().drafts, 0);
    for model in [None, Some(folder.path().into())] {
        let engine = serve(SpeculativeConfig { model, ..SpeculativeConfig::default() });
        assert_eq!([replies(&engine, false), replies(&engine, true)], [expected.clone(), expected.clone()]);
        let stats = engine.stats();
        let counts = [50, stats.accepted_tokens, stats.draft_tokens, 8 * stats.drafts];
        assert!(counts.is_sorted() && stats.accepted_tokens < stats.draft_tokens && stats.preemptions > 0, "{stats:?}");
        eventually("nothing is held", || is_empty(&engine));
    }
}

#[test]
fn a_reply_that_quotes_its_prompt_takes_few_steps_even_under_a_grammar() {
    let (engine, rig) = start(Config::default());
    let text = "The quick brown fox jumps over the lazy dog, and then it runs home to its den.";
    assert_eq!(first(&engine, Request { prompt: ask(text, 0).prompt, ..say(text) }).text, text);
    assert!(rig.steps().len() < text.len() / 3, "{:?}", rig.steps());
}

#[test]
fn a_platform_without_a_lookup_gets_no_drafts_and_refuses_only_those_that_are_asked_for() {
    let (engine, rig) = try_start_lacking(&[Feature::Lookup], Config::default()).unwrap();
    let text = "One, two, three. One, two, three.";
    assert_eq!(first(&engine, Request { prompt: ask(text, 0).prompt, ..say(text) }).text, text);
    assert!(rig.steps().iter().all(|&(_, picks)| picks == 1), "{:?}", rig.steps());
    let asked = with(SpeculativeConfig { num_speculative_tokens: Some(4), ..SpeculativeConfig::default() });
    let refusal = try_start_lacking(&[Feature::Lookup], asked).err().unwrap().to_string();
    assert!(refusal.contains("does not support drafts from a lookup"), "{refusal}");
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    let refusal = |speculative| format!("{:#}", try_start(with(speculative)).err().unwrap());
    let unset = SpeculativeConfig::default();
    assert!(refusal(SpeculativeConfig { num_speculative_tokens: Some(33), ..unset.clone() }).contains("at most 32"));
    let backwards = SpeculativeConfig { prompt_lookup_min: Some(5), prompt_lookup_max: Some(4), ..unset.clone() };
    assert!(refusal(backwards).contains("prompt_lookup_min is 5"));

    let folder = checkpoint(Tiny::default());
    let file = folder.path().join("tokenizer.json");
    let mut tokenizer: serde_json::Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    (tokenizer["model"]["vocab"]["a"], tokenizer["model"]["vocab"]["b"]) = (98.into(), 97.into());
    std::fs::write(file, tokenizer.to_string()).unwrap();
    let stranger = refusal(SpeculativeConfig { model: Some(folder.path().into()), ..unset });
    assert!(stranger.contains(r#"token 97 is "b""#) && stranger.contains("draft model"), "{stranger}");
}
