//! Text, and how a choice ends.

use tokmill_engine::{Finish, Request};
use tokmill_text::TextOptions;
use tokmill_text::testing::{EOS, VOCAB_SIZE};

use crate::harness::*;

fn stop_at(stop: &str) -> TextOptions {
    TextOptions { stop: vec![stop.into()], ..TextOptions::default() }
}

#[test]
fn a_stop_string_cuts_the_text_and_a_false_start_is_released() {
    let engine = engine();
    let cut = run(&engine, Request { text: stop_at("een bl"), ..say("red green blue black") });
    assert_eq!(cut.choices[0].text, "red gr");
    assert_eq!(cut.choices[0].finish, Some(Finish::StopString("een bl".into())));
    assert_eq!(cut.usage.completion_tokens, "red green bl".len());

    let whole = first(&engine, Request { text: stop_at("black cat"), ..say("red green blue black") });
    assert_eq!((&*whole.text, whole.finish), ("red green blue black", Some(Finish::Eos)));
    assert_eq!(engine.stats().finished_stop, 2);
}

#[test]
fn a_stop_string_ends_only_its_own_choice_and_frees_its_row() {
    let engine = engine();
    let coin = Request { n: 8, allowed_token_ids: Some(vec![97, 98]), temperature: 100.0, ..ask("toss", 400) };
    let mut generation = engine.submit(Request { text: stop_at("aab"), ..coin }).unwrap();
    let deltas: Vec<_> = std::iter::from_fn(|| generation.blocking_next()).map(Result::unwrap).collect();
    let stopped = deltas.iter().filter(|delta| delta.finish == Some(Finish::StopString("aab".into())));
    assert_eq!(stopped.count(), 8);
    eventually("the rows are free", || is_empty(&engine));
    assert!(engine.stats().generation_tokens < 8 * 400);
}

#[test]
fn characters_stay_whole_at_every_max_tokens() {
    let (engine, text) = (engine(), "ok 🦀 龘 ё");
    for max_tokens in 1..=text.len() {
        let choice = first(&engine, Request { max_tokens: Some(max_tokens), ..say(text) });
        assert_eq!(choice.text, String::from_utf8_lossy(&text.as_bytes()[..max_tokens]));
        assert_eq!(choice.finish, Some(Finish::Length));
    }
}

#[test]
fn a_lone_lead_byte_is_counted_and_replaced() {
    let reply = run(&engine(), Request { allowed_token_ids: Some(vec![0xe2]), ..ask("a", 5) });
    assert_eq!((&reply.choices[0].text, reply.usage.completion_tokens), (&"\u{fffd}".repeat(5), 5));
}

#[test]
fn a_stop_token_is_counted_and_shown_only_on_request() {
    let engine = engine();
    let request = Request { stop_token_ids: vec![b','.into()], ..say("yes, and") };
    let hidden = first(&engine, request.clone());
    assert_eq!((&*hidden.text, hidden.tokens.len(), hidden.finish), ("yes", 4, Some(Finish::StopToken(44))));
    let text = TextOptions { include_stop_str: true, ..TextOptions::default() };
    assert_eq!(first(&engine, Request { text, ..request }).text, "yes,");
}

#[test]
fn eos_waits_for_min_tokens_and_can_be_ignored() {
    let engine = engine();
    let eager = Request { logit_bias: vec![(EOS, 100.0)], ..ask("a", 9) };
    assert_eq!(first(&engine, eager.clone()).tokens, [EOS; 9]);
    for bad_words in [vec![], vec!["guided".to_owned()]] {
        let choice = first(&engine, Request { ignore_eos: false, min_tokens: 4, bad_words, ..eager.clone() });
        assert_eq!((choice.tokens.len(), choice.tokens[4], choice.finish), (5, EOS, Some(Finish::Eos)));
    }
}

#[test]
fn a_stop_string_waits_for_min_tokens() {
    assert_eq!(first(&engine(), Request { text: stop_at("."), min_tokens: 4, ..say("a.b.c.d") }).text, "a.b.c");
}

#[test]
fn padding_ids_are_never_drawn() {
    let reply = run(&engine(), Request { temperature: 1e6, n: 8, ..ask("a", 30) });
    assert!(reply.choices.iter().flat_map(|choice| &choice.tokens).all(|&id| (id as usize) < VOCAB_SIZE));
}
