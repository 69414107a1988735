//! Models with sliding layers, whose pages are given back. Each reply is held against an engine that gives none back.

use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokmill_engine::{
    Attend, Config, Control, Engine, InFlight, Parts, Request, SparseConfig, SparseSettings, SpeculativeConfig,
};
use tokmill_models::testing::Tiny;
use tokmill_runtime::Feature;

use tokmill_program::TokenId;

use crate::harness::*;

/// No multiple of a page.
const WINDOW: usize = 24;

fn checkpoint(layers: usize, fields: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    Tiny { layers, context: 1024, ..Tiny::default() }.write(folder.path()).unwrap();
    let file = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    config["sliding_window"] = WINDOW.into();
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    std::fs::write(file, config.to_string()).unwrap();
    folder
}

/// One full group and one that slides.
fn mixed() -> TempDir {
    checkpoint(2, json!({"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]}))
}

fn all_sliding() -> TempDir {
    checkpoint(1, json!({"model_type": "mistral"}))
}

fn serve(folder: &TempDir, config: Config) -> (Engine, Rig) {
    let rig = Rig::default();
    (Engine::start(folder.path(), &rig, &config).unwrap(), rig)
}

/// Keeps every page, shares none, and computes a prompt in one masked pass.
fn reference(folder: &TempDir, config: Config) -> Engine {
    let rig = Rig::default();
    rig.controls().lacks = vec![Feature::CacheGroups];
    let config =
        Config { prefix_caching: false, max_num_batched_tokens: Some(1024), speculative: no_drafts(), ..config };
    Engine::start(folder.path(), &rig, &config).unwrap()
}

/// A model with two groups gets twice `pages`.
fn small(pages: usize, step_tokens: usize) -> Config {
    Config { pages: Some(pages), max_num_batched_tokens: Some(step_tokens), ..Config::default() }
}

#[test]
fn prompts_around_the_window_in_chunks_get_the_logprobs_of_one_masked_pass() {
    for folder in [mixed(), all_sliding()] {
        let whole = reference(&folder, Config::default());
        let engines = [5, 16, 40].map(|step_tokens| serve(&folder, small(5, step_tokens)).0);
        for length in [WINDOW - 1, WINDOW, WINDOW + 1, 3 * WINDOW] {
            let request = Request { prompt_logprobs: Some(1), ..scored(&random_tokens(length as u64, length), 3) };
            let expected = run(&whole, request.clone());
            for engine in &engines {
                let reply = run(engine, request.clone());
                assert_eq!(reply.prompt_logprobs, expected.prompt_logprobs, "{length} tokens");
                assert_eq!(reply.choices, expected.choices, "{length} tokens");
            }
        }
    }
}

#[test]
fn thirty_turns_then_the_last_again_then_an_early_one_edited_each_equal_a_cold_run() {
    let folder = mixed();
    let cold = reference(&folder, Config::default());
    // Too small to keep every page of both groups.
    let (engine, _) = serve(&folder, small(15, 20));
    let check = |prompt: &[TokenId]| {
        let reply = run(&engine, scored(prompt, 3));
        assert_eq!(reply.choices, run(&cold, scored(prompt, 3)).choices, "{} tokens", prompt.len());
        assert!(is_empty(&engine));
        reply
    };
    let mut history = Vec::new();
    let mut prompt = Vec::new();
    for turn in 0..30 {
        let earlier = prompt.len();
        prompt = [history, random_tokens(turn, 7)].concat();
        let reply = check(&prompt);
        assert!(reply.usage.cached_tokens >= earlier / 16 * 16, "turn {turn}: {:?}", reply.usage);
        history = [&prompt[..], &reply.choices[0].tokens].concat();
    }
    assert_eq!(check(&prompt).usage.cached_tokens, (prompt.len() - 1) / 16 * 16);
    prompt[52] += 1;
    assert!(check(&prompt).usage.cached_tokens <= 48);
}

#[test]
fn the_longest_context_reckons_with_the_pages_that_windows_give_back() {
    // The sliding group needs 2 pages behind the current one, and 2 for a chunk.
    let folder = mixed();
    let (engine, _) = serve(&folder, small(10, 64));
    assert_eq!((engine.info().pages, engine.info().max_model_len), (10, 15 * 16));
    let longest = scored(&random_tokens(0, 200), 40);
    assert_eq!(first(&engine, longest.clone()), first(&reference(&folder, Config::default()), longest));
    assert_eq!(engine.stats().preemptions, 0);

    let too_long = Config { max_model_len: Some(241), ..small(10, 64) };
    let refusal = Engine::start(folder.path(), &Rig::default(), &too_long).err().unwrap().to_string();
    assert!(refusal.contains("holds 240 tokens"), "{refusal}");
    assert_eq!(serve(&all_sliding(), small(5, 64)).0.info().max_model_len, 1024);
}

#[test]
fn choices_drafts_and_preemptions_keep_the_bits() {
    let folder = mixed();
    let draft_model = checkpoint(1, json!({"model_type": "mistral"}));
    let repetitive =
        |seed, n| Request { n, logit_bias: vec![(97, 30.0), (98, 28.0)], ..scored(&random_tokens(seed, 50), 60) };
    let requests = [repetitive(1, 3), repetitive(2, 1)];
    let plain = reference(&folder, Config::default());
    let expected = requests.clone().map(|request| run(&plain, request).choices);
    for model in [None, Some(draft_model.path().into())] {
        let speculative = SpeculativeConfig { model, ..SpeculativeConfig::default() };
        let (engine, _) = serve(&folder, Config { speculative, ..small(8, 32) });
        let open = requests.clone().map(|request| engine.submit(request).unwrap());
        assert_eq!(open.map(|generation| read(generation).unwrap().choices), expected);
        let stats = engine.stats();
        assert!(stats.preemptions > 0 && (1..stats.draft_tokens).contains(&stats.accepted_tokens), "{stats:?}");
        eventually("nothing is held", || is_empty(&engine));
    }
}

#[test]
fn sparse_full_layers_keep_their_bits_beside_sliding_ones() {
    let folder = mixed();
    let settings = SparseSettings { top_k: Some(1), last: Some(1), ..SparseSettings::default() };
    let policies = vec!["quest".into(), "running-average".into()];
    let sparse = SparseConfig { policies: policies.clone(), settings, dense_layers: Some(Vec::new()) };
    let requests = policies.into_iter().map(|policy| Request {
        attend: Attend::Sparsely(SparseSettings { policy: Some(policy), report: true, ..SparseSettings::default() }),
        n: 2,
        ..scored(&random_tokens(3, 70), 50)
    });
    let whole = reference(&folder, Config { sparse: sparse.clone(), ..Config::default() });
    let (engine, _) = serve(&folder, Config { sparse, ..small(9, 32) });
    let open: Vec<_> = requests.clone().map(|request| engine.submit(request).unwrap()).collect();
    for (generation, request) in open.into_iter().zip(requests) {
        assert_eq!(read(generation).unwrap().choices, run(&whole, request).choices);
    }
    assert!(engine.stats().preemptions > 0);
}

#[test]
fn a_window_comes_back_from_the_host_tier_even_after_a_sleep() {
    let (engine, _) = serve(&mixed(), Config { offload_bytes: 4 << 20, sleep_mode: true, ..small(8, 32) });
    let requests = [1, 2, 3].map(|seed| scored(&random_tokens(seed, 150), 3));
    let cold = requests.clone().map(|request| run(&engine, request));
    let warm = run(&engine, requests[0].clone());
    assert_eq!((warm.usage.cached_tokens, &warm.choices), (144, &cold[0].choices));
    assert_eq!(engine.stats().traffic.loaded, 9 + 2);

    engine.control(Control::Sleep { in_flight: Some(InFlight::Keep), park_weights: true }).unwrap();
    engine.control(Control::Wake(Parts { weights: true, kv: true })).unwrap();
    let woken = run(&engine, requests[1].clone());
    assert_eq!((woken.usage.cached_tokens, &woken.choices), (144, &cold[1].choices));
}

#[test]
fn a_transfer_carries_only_the_last_window_and_a_broken_one_changes_nothing() {
    let folder = mixed();
    let start = || serve(&folder, Config { transfer_bytes: Some(1 << 20), ..small(10, 32) }).0;
    let producer = start();
    // The prompt's length, how many pages get through, and how many tokens that spares the consumer.
    for (length, carried, cached) in [(150, 9 + 2, 144), (160, 9 + 2, 144), (150, 9 + 1, 0)] {
        let asked = scored(&random_tokens(0, length), 4);
        let consumer = start();
        let (expected, reply) = transfer(&producer, &consumer, asked, carried, 9 + 2);
        assert_eq!((reply.usage.cached_tokens, reply.choices), (cached, expected));
        eventually("nothing is held", || is_empty(&producer) && is_empty(&consumer));
    }
}

/// Turns the MLP of a one-layer checkpoint into two experts and a router.
fn add_experts(folder: &Path) {
    let file = folder.join("model.safetensors");
    let bytes = std::fs::read(&file).unwrap();
    let (mlp, mut tensors): (Vec<_>, Vec<_>) =
        SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().partition(|(name, _)| name.contains(".mlp."));
    let name = |part: String| format!("model.layers.0.block_sparse_moe.{part}.weight");
    let matrix = |kind: &str| mlp.iter().find(|(name, _)| name.contains(kind)).unwrap().1.clone();
    for (expert, kinds) in [["gate", "down", "up"], ["up", "gate", "down"]].into_iter().enumerate() {
        tensors.extend((1..).zip(kinds).map(|(w, kind)| (name(format!("experts.{expert}.w{w}")), matrix(kind))));
    }
    let gate = matrix("gate");
    let rows = &gate.data()[..gate.data().len() / gate.shape()[0] * 2];
    tensors.push((name("gate".into()), TensorView::new(gate.dtype(), vec![2, gate.shape()[1]], rows).unwrap()));
    std::fs::write(file, safetensors::serialize(tensors, None).unwrap()).unwrap();
}

#[test]
fn a_sliding_model_reports_the_experts_of_tokens_far_behind_its_window() {
    let folder = checkpoint(1, json!({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}));
    add_experts(folder.path());
    let experts = |engine: &Engine| {
        let mut generation = engine.submit(Request { experts: true, ..scored(&random_tokens(0, 150), 3) }).unwrap();
        while generation.blocking_next().transpose().unwrap().is_some() {}
        generation.record(0).experts.clone()
    };
    let expected = experts(&reference(&folder, Config { routed_experts: true, ..Config::default() }));
    assert!(expected.len() == 152 && expected.contains(&0) && expected.contains(&1));
    let (engine, _) = serve(&folder, Config { routed_experts: true, ..small(10, 16) });
    assert_eq!([experts(&engine), experts(&engine)], [expected.clone(), expected]);
}
