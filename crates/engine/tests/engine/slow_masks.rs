//! A request whose masks are slow waits for them alone, and gets the same reply.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use tokmill_engine::{Config, Engine, Request, Rule, TokenId};
use tokmill_text::Constraint;

use crate::harness::*;

/// Forbids the latest token. Some of its masks take `delay`, and also wait while a test holds `gate` for writing.
#[derive(Debug, Default)]
struct Slow {
    /// By the number of tokens drawn before them.
    masks: Range<usize>,
    delay: Duration,
    gate: RwLock<()>,
    slow_calls: AtomicUsize,
}

impl Rule for Slow {
    fn forbidden(&self, drawn: &[TokenId]) -> Vec<Range<TokenId>> {
        if self.masks.contains(&drawn.len()) {
            self.slow_calls.fetch_add(1, Relaxed);
            std::thread::sleep(self.delay);
            drop(self.gate.read());
        }
        drawn.last().map(|&token| token..token + 1).into_iter().collect()
    }

    fn pooled_from(&self) -> Option<TokenId> {
        None
    }
}

/// Its reply repeats itself, so it gets drafts.
fn ruled(rule: &Arc<Slow>, max_tokens: usize) -> Request {
    let logit_bias = vec![(97, 30.0), (98, 30.0), (99, 28.0)];
    Request { rule: Some(rule.clone()), logit_bias, logprobs: Some(1), ..ask("abab abab abab abab ab", max_tokens) }
}

fn digits() -> Request {
    Request { grammar: Some(Constraint::Regex("[0-9]{30}".into()).into()), ignore_eos: false, ..ask("digits", 40) }
}

fn start_roomy() -> (Engine, Rig) {
    start(Config { max_num_seqs: Some(40), max_num_batched_tokens: Some(256), ..Config::default() })
}

#[test]
fn free_and_guided_requests_finish_while_other_masks_never_do() {
    let (engine, _) = start_roomy();
    let quick = Arc::new(Slow::default());
    let requests = |rule| {
        [
            Request { n: 20, ..ruled(rule, 9) },
            Request { prompt_logprobs: Some(1), bad_words: vec!["aca".into()], ..ruled(rule, 9) },
            Request { grammar: Some(Constraint::Regex("[abc]{7}".into()).into()), ..ruled(rule, 9) },
        ]
    };
    let others = || [ask("free", 20), digits()].map(|request| run(&engine, request).choices);
    let expected_others = others();
    let expected = requests(&quick).map(|request| run(&engine, request));
    let rules = [0, 4].map(|first| Arc::new(Slow { masks: first..usize::MAX, ..Slow::default() }));
    for rule in &rules {
        let gate = rule.gate.write().unwrap();
        let stuck = requests(rule).map(|request| engine.submit(request).unwrap());
        eventually("a mask is stuck", || rule.slow_calls.load(Relaxed) > 0);
        // Two requests at a time, since the step loop waits longer for one that is alone.
        let free = engine.submit(ask("free", 20)).unwrap();
        assert_eq!(read(free).unwrap().choices, expected_others[0]);
        drop(gate);
        assert_eq!(others(), expected_others);
        for (generation, expected) in stuck.into_iter().zip(&expected) {
            let reply = read(generation).unwrap();
            assert_eq!((&reply.choices, &reply.prompt_logprobs), (&expected.choices, &expected.prompt_logprobs));
        }
        eventually("nothing is held", || is_empty(&engine));
    }
}

#[test]
fn an_ordinary_grammar_keeps_its_own_pace_beside_many_slow_choices() {
    let (engine, _) = start_roomy();
    let expected = first(&engine, digits());
    let rule = Arc::new(Slow { masks: 0..usize::MAX, delay: Duration::from_millis(500), ..Slow::default() });
    let slow = [(); 3].map(|()| engine.submit(Request { n: 8, ..ruled(&rule, 100) }).unwrap());
    eventually("a mask is slow", || rule.slow_calls.load(Relaxed) > 0);
    let before = engine.stats().generation_tokens;
    assert_eq!(first(&engine, digits()), expected);
    // In lockstep, each of the 24 would have drawn 30 tokens.
    let drawn = engine.stats().generation_tokens - before;
    assert!(drawn < 24 * 30 / 3, "{drawn} tokens");
    drop(slow);
    eventually("nothing is held", || is_empty(&engine));
}

#[test]
fn a_choice_whose_masks_are_quick_again_gets_drafts_again() {
    let (engine, _) = start_roomy();
    let rule = Arc::new(Slow { masks: 0..1, ..Slow::default() });
    let gate = rule.gate.write().unwrap();
    let stuck = engine.submit(Request { temperature: 0.0, ..ruled(&rule, 400) }).unwrap();
    eventually("its mask is stuck", || rule.slow_calls.load(Relaxed) > 0);
    run(&engine, ask("free", 1));
    drop(gate);
    assert_eq!(read(stuck).unwrap().usage.completion_tokens, 400);
    assert!(engine.stats().accepted_tokens > 0);
}

#[test]
fn a_late_mask_that_leaves_no_token_fails_its_request_alone() {
    let (engine, _) = start_roomy();
    let rule = Arc::new(Slow { masks: 1..2, ..Slow::default() });
    let gate = rule.gate.write().unwrap();
    let stuck = engine.submit(Request { allowed_token_ids: Some(vec![97]), ..ruled(&rule, 5) }).unwrap();
    eventually("its mask is stuck", || rule.slow_calls.load(Relaxed) > 0);
    assert_eq!(first(&engine, ask("free", 5)).tokens.len(), 5);
    drop(gate);
    assert_eq!(blamed(read(stuck)), "allowed_token_ids");
    eventually("nothing is held", || is_empty(&engine));
}
