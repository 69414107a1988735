//! Logprobs of replies and of prompts.

use tokmill_engine::{Config, Finish, Request};

use crate::harness::*;

const LONG: &str = "A prompt that is long enough to fill three whole pages.";

#[test]
fn prompt_logprobs_are_complete_on_a_warm_cache_and_take_few_picks_a_step() {
    let (engine, rig) = start(Config { max_num_seqs: Some(4), ..Config::default() });
    let request = Request { prompt_logprobs: Some(2), n: 2, ..ask(LONG, 1) };
    let (cold, warm) = (run(&engine, request.clone()), run(&engine, request));
    assert_eq!(cold.prompt_logprobs.len(), LONG.len() - 1);
    assert_eq!(cold.prompt_logprobs, warm.prompt_logprobs);
    assert!(cold.prompt_logprobs.iter().all(|logprobs| logprobs.top.len() == 2));
    assert!(cold.choices.iter().all(|choice| choice.tokens.len() == 1 && choice.logprobs.is_empty()));
    assert!(rig.steps().iter().all(|&(_, picks)| picks <= 16));
}

fn scoring(ending: &str, alternatives: usize) -> Request {
    Request { prompt_logprobs: Some(alternatives), ..ask(&format!("{LONG} {ending}"), 1) }
}

#[test]
fn endings_share_their_context_and_get_the_scores_of_a_cold_engine() {
    let requests = [("yes", 5), ("no", 5), ("perhaps", 1), ("not at all", 0)].map(|(text, top)| scoring(text, top));
    let (cold, _) = start(Config { prefix_caching: false, ..Config::default() });
    let expected = requests.clone().map(|request| run(&cold, request));
    assert!(expected.iter().all(|reply| reply.usage.cached_tokens == 0));

    let [first, second] = [engine(), engine()];
    let one_by_one = requests.clone().map(|request| run(&first, request));
    let together = requests.map(|request| second.submit(request).unwrap()).map(|open| read(open).unwrap());
    for replies in [one_by_one, together] {
        assert_eq!(replies.each_ref().map(|reply| reply.usage.cached_tokens), [0, 48, 48, 48]);
        for (reply, expected) in replies.iter().zip(&expected) {
            assert_eq!(reply.prompt_logprobs, expected.prompt_logprobs);
        }
    }
}

#[test]
fn scores_stay_within_their_cache_salt() {
    let engine = engine();
    let salted = |salt: &str| run(&engine, Request { cache_salt: Some(salt.into()), ..scoring("yes", 1) });
    assert_eq!(["a", "b", "a"].map(|salt| salted(salt).usage.cached_tokens), [0, 0, 48]);
}

#[test]
fn a_token_has_one_logprob_whether_generated_or_prefilled() {
    let engine = engine();
    let drawn = first(&engine, Request { logprobs: Some(3), ..ask("ab", 20) });
    let prompt = [vec![97, 98], drawn.tokens].concat();
    let scored = run(&engine, Request { prompt, prompt_logprobs: Some(3), ..ask("", 0) });
    assert_eq!(scored.prompt_logprobs[1..], drawn.logprobs);
}

#[test]
fn max_tokens_zero_gives_the_prompt_alone() {
    let (engine, _) = start(Config { max_model_len: Some(LONG.len()), ..Config::default() });
    for (prompt, prompt_logprobs, scores) in [(LONG, Some(1), LONG.len() - 1), (LONG, None, 0), ("a", Some(1), 0)] {
        let reply = run(&engine, Request { prompt_logprobs, n: 2, ..ask(prompt, 0) });
        assert_eq!((reply.prompt_logprobs.len(), reply.usage.completion_tokens), (scores, 0));
        assert_eq!(reply.choices, vec![Choice { finish: Some(Finish::Length), ..Choice::default() }; 2]);
    }
}

#[test]
fn prompt_and_reply_keep_their_own_count_of_alternatives() {
    let reply = run(&engine(), Request { prompt_logprobs: Some(0), logprobs: Some(5), ..ask("abc", 1) });
    assert_eq!((reply.prompt_logprobs[0].top.len(), reply.choices[0].logprobs[0].top.len()), (0, 5));
}

#[test]
fn top_k_one_and_a_vanishing_temperature_are_greedy_with_finite_logprobs() {
    let engine = engine();
    let request = Request { logprobs: Some(5), ..ask("a", 8) };
    let greedy = first(&engine, Request { temperature: 0.0, ..request.clone() });
    assert_eq!(first(&engine, Request { top_k: 1, ..request.clone() }), greedy);
    assert_eq!(first(&engine, Request { temperature: 1e-30, ..request }), greedy);
    assert!(greedy.logprobs.iter().all(|at| at.top.len() == 5 && at.top.iter().all(|top| top.1.is_finite())));
}

#[test]
fn processed_logprobs_follow_the_sampling_settings() {
    let (engine, _) = start(Config { processed_logprobs: true, ..Config::default() });
    let choice = first(&engine, Request { top_k: 1, logprobs: Some(5), ..ask("a", 1) });
    assert_eq!(choice.logprobs[0].top, [(choice.tokens[0], 0.0)]);
}

#[test]
fn extreme_settings_are_not_taken_for_the_models_fault() {
    let engine = engine();
    let logit_bias = vec![(97, f32::INFINITY), (98, f32::MAX), (98, f32::NEG_INFINITY)];
    let request = Request { logit_bias, repetition_penalty: 1e-40, top_k: usize::MAX, top_p: 1e-40, ..ask("ab", 3) };
    assert_eq!(first(&engine, request).text, "aaa");
}
