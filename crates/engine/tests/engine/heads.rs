//! A checkpoint's own draft head, on the interpreter.

use serde_json::json;
use tokmill_engine::{Config, Engine, Finish, Method, Request, SpeculativeConfig};
use tokmill_models::HeadMethod;
use tokmill_models::testing::Tiny;
use tokmill_runtime::Feature;
use tokmill_text::testing::{EOS, THINK_END};
use tokmill_text::{Chat, Constraint, Formats, Wanted};

use crate::harness::*;

fn serve(lacks: &[Feature], speculative: SpeculativeConfig) -> anyhow::Result<(Engine, Rig)> {
    let (folder, rig) = (tempfile::tempdir()?, Rig::default());
    rig.controls().lacks = lacks.into();
    Tiny { layers: 4, is_recurrent: true, has_mtp: true, ..Tiny::default() }.write(folder.path())?;
    tokmill_text::testing::write_tokenizer(folder.path())?;
    Ok((Engine::start(folder.path(), &rig, &Config { speculative, ..Config::default() })?, rig))
}

/// The noise outweighs the logits, so a random head is often right.
fn hot(max_tokens: usize) -> Request {
    Request { temperature: 10.0, logprobs: Some(1), ..ask("a", max_tokens) }
}

#[test]
fn a_platform_without_heads_gives_the_same_reply_whether_or_not_one_is_asked_for() {
    let asked = SpeculativeConfig { method: Some(Method::Head(HeadMethod::Mtp)), ..SpeculativeConfig::default() };
    let (unasked, no_heads) = (SpeculativeConfig::default, &[Feature::DraftHead][..]);
    let replies = [(&[][..], unasked()), (no_heads, unasked()), (no_heads, asked)].map(|(lacks, config)| {
        let (engine, rig) = serve(lacks, config).unwrap();
        let reply = first(&engine, hot(12));
        assert_eq!(rig.controls().head_runs.is_empty(), !lacks.is_empty());
        reply
    });
    assert!(replies.iter().all(|reply| *reply == replies[0]));
}

#[test]
fn text_that_repeats_goes_from_the_head_to_the_lookup() {
    let (engine, rig) = serve(&[], SpeculativeConfig::default()).unwrap();
    let text = "abcde".repeat(12);
    assert_eq!(first(&engine, say(&text)).text, text);
    assert!((1..12).contains(&rig.controls().head_runs.len()));
    assert!(rig.steps().len() < text.len() / 2, "{:?}", rig.steps());
}

#[test]
fn a_schema_starts_and_ends_at_its_tokens_inside_a_run_of_drafts() {
    let wanted = Wanted { constraint: Some(Constraint::Json(json!({"type": "integer"}))), ..Wanted::default() };
    let plan = Formats::new(None, None, Some("qwen3")).unwrap().plan(&Chat::default(), "<think>\n", wanted).unwrap();
    let logit_bias = [49, 50, 51, 120, THINK_END, EOS].map(|token| (token, 100.0)).into();
    let request = Request { grammar: plan.grammar, logit_bias, n: 8, ignore_eos: false, ..hot(60) };
    let [(plain, _), (engine, rig)] = [no_drafts(), SpeculativeConfig::default()].map(|it| serve(&[], it).unwrap());
    let [expected, choices] = [&plain, &engine].map(|it| read(it.submit(request.clone()).unwrap()).unwrap().choices);
    assert_eq!(choices, expected);
    for Choice { tokens, finish, .. } in &choices {
        let answer = tokens.split(|&token| token == THINK_END).nth(1).unwrap();
        let (&end, number) = answer.split_last().unwrap();
        assert!(end == EOS && *finish != Some(Finish::Length), "{tokens:?}");
        assert!(!number.is_empty() && number.iter().all(|token| (49..=51).contains(token)), "{tokens:?}");
    }
    let runs = &rig.controls().head_runs;
    assert!(runs.iter().any(|run| run[..run.len() - 1].contains(&THINK_END)), "{runs:?}");
    assert!(runs.iter().any(|run| run[1..].contains(&EOS)), "{runs:?}");
}
