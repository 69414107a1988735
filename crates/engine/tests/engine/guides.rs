//! Grammars, allowed ids and bad words.

use serde_json::json;
use tokmill_engine::{Config, Finish, Request};
use tokmill_text::testing::{EOS, THINK_END};
use tokmill_text::{Chat, Constraint, Formats, ToolChoice, Wanted};

use crate::harness::*;

fn matching(pattern: &str, max_tokens: usize) -> Request {
    Request { grammar: Some(Constraint::Regex(pattern.into()).into()), ignore_eos: false, ..ask("a", max_tokens) }
}

#[test]
fn masks_are_computed_after_the_forward_pass_has_started() {
    let (engine, rig) = start(Config { speculative: no_drafts(), ..Config::default() });
    run(&engine, matching("x+", 2));
    let (forward, sample) = (Call::Forward { tokens: 1, picks: 1 }, Call::Sample { masks: 1 });
    let calls = rig.controls().calls.clone();
    assert_eq!(calls[..5], [forward, sample, forward, Call::Wait, sample]);
}

#[test]
fn guided_and_free_requests_run_side_by_side_as_they_would_alone() {
    let (engine, rig) = start(Config { max_num_batched_tokens: Some(8), ..Config::default() });
    let digits = Request { n: 3, prompt: vec![7; 20], ..matching("[0-9]{12}", 20) };
    let requests = [digits, ask("free", 20), say("a fixed text")];
    rig.set(Mode::Hang);
    let mut together = requests.clone().map(|request| engine.submit(request).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    together.iter_mut().for_each(|generation| runtime.block_on(generation.accepted()).unwrap());
    rig.set(Mode::Work);
    let together = together.map(|generation| read(generation).unwrap().choices);
    assert!(together[0].iter().all(|choice| choice.text.len() == 12 && choice.text.parse::<u64>().is_ok()));
    assert_eq!(together, requests.map(|request| run(&engine, request).choices));
}

#[test]
fn a_schema_ends_though_newlines_are_favoured() {
    let schema = json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": false});
    let grammar = Some(Constraint::Json(schema).into());
    let choice =
        first(&engine(), Request { grammar, logit_bias: vec![(10, 100.0)], ignore_eos: false, ..ask("a", 400) });
    assert!(serde_json::from_str::<serde_json::Value>(&choice.text).unwrap()["ok"].is_boolean());
    assert_eq!(choice.finish, Some(Finish::Eos));
}

#[tokio::test]
async fn a_broken_grammar_fails_its_request_alone_even_while_a_step_runs() {
    let (engine, rig) = start(Config::default());
    rig.set(Mode::Hang);
    let beside = engine.submit(ask("a", 5)).unwrap();
    assert_eq!(blamed(engine.submit(matching("(", 5)).unwrap().accepted().await), "structured_outputs");
    assert_eq!(blamed(read(engine.submit(matching("(", 5)).unwrap())), "structured_outputs");
    rig.set(Mode::Work);
    assert_eq!(read(beside).unwrap().usage.completion_tokens, 5);
    assert!(is_empty(&engine));
}

#[test]
fn a_grammar_with_nothing_to_add_outranks_min_tokens_and_ignore_eos() {
    let engine = engine();
    let eager = Request { logit_bias: vec![(EOS, 100.0)], ..matching("x{1,4}", 20) };
    for (min_tokens, ignore_eos, text) in [(0, false, "x"), (2, false, "xx"), (9, false, "xxxx"), (0, true, "xxxx")] {
        let choice = first(&engine, Request { min_tokens, ignore_eos, ..eager.clone() });
        assert_eq!((&*choice.text, choice.finish), (text, Some(Finish::Eos)));
    }
}

#[test]
fn a_bad_word_is_never_completed() {
    let request = Request { allowed_token_ids: Some(vec![97, 98, 99]), temperature: 100.0, ..ask("a", 60) };
    let text = first(&engine(), Request { bad_words: vec!["aba".into(), " c".into()], ..request }).text;
    assert!(text.contains("ab") && text.contains("ba") && !text.contains("aba") && !text.contains('c'), "{text}");
}

#[test]
fn rules_that_leave_no_token_are_the_requests_fault() {
    let engine = engine();
    let clash = Request { allowed_token_ids: Some(vec![97]), ..say("aab") };
    assert_eq!(blamed(read(engine.submit(clash).unwrap())), "allowed_token_ids");
    let clash = Request { bad_words: vec!["ab".into()], ..say("aab") };
    assert_eq!(blamed(read(engine.submit(clash).unwrap())), "bad_words");
    assert!(is_empty(&engine));
}

#[test]
fn a_thinking_budget_closes_the_reasoning_and_then_needs_no_masks() {
    let (engine, rig) = start(Config::default());
    let wanted = Wanted {
        tool_choice: ToolChoice::None,
        parallel_tool_calls: true,
        constraint: None,
        thinking_token_budget: Some(5),
    };
    let plan = Formats::new(None, None, Some("qwen3")).unwrap().plan(&Chat::default(), "<think>\n", wanted).unwrap();
    let choice = first(&engine, Request { grammar: plan.grammar, logit_bias: vec![(120, 100.0)], ..ask("a", 12) });
    assert_eq!(choice.tokens[..7], [120, 120, 120, 120, 120, THINK_END, 120]);
    assert!(rig.controls().calls.ends_with(&[Call::Sample { masks: 0 }, Call::Wait, Call::Wait]));
}
