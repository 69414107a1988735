//! Sparse requests through the whole engine: the cache, preemption and settings.

use tokmill_engine::{Attend, Config, Engine, Request, SparseConfig, SparseSettings};
use tokmill_models::testing::Tiny;

use crate::harness::*;

const PROMPT: &str = "A prompt that is long enough to fill five pages of sixteen tokens, and then a little.";

/// Two sparse layers, so that what a position kept reaches the KV of its page.
fn sparse_engine(pages: usize) -> Engine {
    let folder = tempfile::tempdir().unwrap();
    Tiny::default().write(folder.path()).unwrap();
    tokmill_text::testing::write_tokenizer(folder.path()).unwrap();
    let settings = SparseSettings { top_k: Some(1), last: Some(1), ..SparseSettings::default() };
    let policies = vec!["quest".into(), "running-average".into()];
    let sparse = SparseConfig { policies, settings, dense_layers: Some(Vec::new()) };
    Engine::start(folder.path(), &Rig::default(), &Config { sparse, pages: Some(pages), ..Config::default() }).unwrap()
}

fn with(policy: &str, top_k: usize) -> Request {
    let settings =
        SparseSettings { policy: Some(policy.into()), top_k: Some(top_k), report: true, ..Default::default() };
    Request { attend: Attend::Sparsely(settings), logprobs: Some(0), ..ask(PROMPT, 50) }
}

#[test]
fn a_mixed_batch_with_preemptions_equals_the_solo_runs() {
    let dense = Request { attend: Attend::Densely, ..with("", 0) };
    let requests = [with("quest", 1), dense, with("quest", 2), with("running-average", 1), with("running-average", 2)];
    let alone = requests.clone().map(|request| first(&sparse_engine(30), request));
    assert!((1..alone.len()).all(|index| alone[index].logprobs != alone[index - 1].logprobs));

    let engine = sparse_engine(16);
    let open = requests.map(|request| engine.submit(request).unwrap());
    assert_eq!(open.map(|generation| read(generation).unwrap().choices.remove(0)), alone);
    assert!(engine.stats().preemptions > 0);
}

#[test]
fn a_page_with_sparse_tokens_serves_no_prompt_but_one_within_its_budget_does() {
    let engine = sparse_engine(60);
    for (top_k, cached_tokens) in [(1, 80), (100, 128)] {
        let mut next_turn = Request { attend: Attend::Densely, ..with("", 0) };
        next_turn.prompt.extend(first(&engine, with("quest", top_k)).tokens);
        let reply = run(&engine, next_turn.clone());
        assert_eq!(reply.usage.cached_tokens, cached_tokens);
        assert_eq!(reply.choices[0], first(&sparse_engine(30), next_turn));
    }
}

#[test]
fn the_pages_kept_follow_the_formula() {
    let engine = sparse_engine(30);
    // The position of the second token has 6 pages.
    for (top_k, first_and_last, ratio, kept) in [(0, 1, 0.0, 2), (1, 2, 0.0, 5), (0, 1, 0.8, 4), (4, 1, 0.0, 0)] {
        let (top_k, ends, ratio) = (Some(top_k), Some(first_and_last), Some(ratio));
        let settings = SparseSettings { policy: None, top_k, first: ends, last: ends, ratio, report: true };
        let reply = first(&engine, Request { attend: Attend::Sparsely(settings), max_tokens: Some(2), ..with("", 0) });
        assert_eq!(reply.logprobs[0].kept, None, "a prompt's last position is dense");
        let heads = reply.logprobs[1].kept.clone().unwrap_or_default().heads;
        assert_eq!(heads.is_empty(), kept == 0);
        for pages in heads.into_iter().map(|head| head.pages) {
            assert!(pages.len() == kept && pages.is_sorted(), "{pages:?}");
            assert!([0, 1][..first_and_last].iter().all(|end| pages.contains(end) && pages.contains(&(5 - end))));
        }
    }
}

#[test]
fn forced_tokens_score_as_they_did_when_they_were_drawn() {
    let engine = sparse_engine(30);
    let drawn = first(&engine, with("running-average", 1));
    let forced = Request { forced: drawn.tokens.clone(), seed: Some(2), ..with("running-average", 1) };
    assert_eq!(first(&engine, forced), drawn);
}
