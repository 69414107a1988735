//! Requests with LoRA adapters: their pages, their slots, and their weights in host memory.

use std::path::Path;

use tempfile::TempDir;
use tokmill_engine::{AdapterSource, Config, Control, Engine, Error, LoraConfig, Parts, Request};
use tokmill_models::testing::write_adapter;
use tokmill_runtime::Feature;

use crate::harness::*;

fn with_lora(lora: LoraConfig) -> Config {
    Config { lora: Some(lora), sleep_mode: true, ..Config::default() }
}

fn source(name: &str, folder: &Path) -> AdapterSource {
    AdapterSource { name: name.into(), root: name.into(), path: folder.into() }
}

/// Writes an adapter over whatever the folder held, and loads it in place of any of that name.
fn load(engine: &Engine, name: &str, folder: &TempDir, seed: u64) {
    write_adapter(folder.path(), seed).unwrap();
    engine.adapters().unwrap().load(source(name, folder.path()), true).unwrap();
}

fn with(engine: &Engine, name: &str, request: Request) -> Request {
    Request { adapter: Some(engine.adapters().unwrap().get(name).unwrap().unwrap()), ..request }
}

#[test]
fn pages_follow_an_adapters_weights_and_not_its_name() {
    let (engine, folder) = (start(with_lora(LoraConfig::default())).0, TempDir::new().unwrap());
    let request = || Request { prompt_logprobs: Some(0), ..scored(&random_tokens(1, 40), 3) };
    let outcome = |request| {
        let reply = run(&engine, request);
        (reply.usage.cached_tokens, reply.choices, reply.prompt_logprobs)
    };
    let mut seen = vec![outcome(request())];
    // The last has other weights under a name that has been used.
    for (name, seed) in [("a", 1), ("b", 2), ("a", 3)] {
        load(&engine, name, &folder, seed);
        let new = outcome(with(&engine, name, request()));
        assert!(new.0 == 0 && seen.iter().all(|old| old.1 != new.1 && old.2 != new.2));
        seen.push(new);
    }
    load(&engine, "copy", &folder, 1);
    assert_eq!(outcome(with(&engine, "copy", request())), (32, seen[1].1.clone(), seen[1].2.clone()));
    assert_eq!(run(&crate::harness::engine(), request()).choices, seen[0].1);
}

#[test]
fn a_request_keeps_its_adapter_through_a_sleep_a_replacement_and_an_unloading() {
    let (engine, folder) = (start(with_lora(LoraConfig::default())).0, TempDir::new().unwrap());
    load(&engine, "a", &folder, 1);
    let request = with(&engine, "a", scored(&random_tokens(1, 20), 8));
    let expected = run(&engine, request.clone()).choices;
    engine.control(Control::Pause { in_flight: tokmill_engine::InFlight::Keep, clear_cache: true }).unwrap();
    let generation = engine.submit(request).unwrap();
    engine.control(Control::Sleep { in_flight: None, park_weights: true }).unwrap();
    load(&engine, "a", &folder, 2);
    assert!(engine.adapters().unwrap().unload("a"));
    engine.control(Control::Wake(Parts { weights: true, kv: true })).unwrap();
    engine.control(Control::Resume).unwrap();
    assert_eq!(read(generation).unwrap().choices, expected);
}

#[test]
fn an_adapter_that_left_host_memory_is_read_again_unless_its_files_have_changed() {
    let engine = start(with_lora(LoraConfig { max_cpu_loras: Some(1), ..LoraConfig::default() })).0;
    let (adapters, folders) = (engine.adapters().unwrap(), [(); 2].map(|()| TempDir::new().unwrap()));
    let digest = |name| adapters.get(name).map(|adapter| adapter.unwrap().weights.digest);
    load(&engine, "a", &folders[0], 1);
    let first = digest("a");
    load(&engine, "b", &folders[1], 2);
    assert_eq!(digest("a"), first);
    write_adapter(folders[0].path(), 3).unwrap();
    assert_eq!(digest("a"), first);
    assert_ne!(digest("b"), first);
    assert!(matches!(digest("a"), Err(Error::Conflict(message)) if message.contains("--max-cpu-loras")));
}

#[test]
fn a_failed_replacement_leaves_the_adapter_that_had_the_name() {
    let (engine, folder) = (start(with_lora(LoraConfig::default())).0, TempDir::new().unwrap());
    let adapters = engine.adapters().unwrap();
    load(&engine, "a", &folder, 1);
    assert_eq!(blamed(adapters.load(source("a", folder.path()), false)), "lora_name");
    std::fs::write(folder.path().join("adapter_model.safetensors"), "cut short").unwrap();
    assert_eq!(blamed(adapters.load(source("a", folder.path()), true)), "lora_path");
    assert_eq!(adapters.get("a").unwrap().unwrap().id, 1);
}

#[test]
fn a_platform_without_adapters_refuses_the_flag_by_name() {
    let error = try_start_lacking(&[Feature::Adapters], with_lora(LoraConfig::default())).err().unwrap();
    assert!(error.to_string().contains("does not support LoRA adapters (--enable-lora)"), "{error}");
}
