//! Hashes the flags that shape answers.
//!
//! Every flag counts unless it is listed here, and a value that names a file counts by that file's contents. So to
//! forget a new flag can cost a rerun, but can never keep an answer that is out of date.

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use anyhow::Result;
use clap::{Arg, ArgMatches, Command};
use serde_json::{Value, json};
use tokmill_stages::Kind;

use super::fingerprint::{FileHasher, short};
use crate::cli::flags::count;
use crate::load::Found;

/// The flags whose own values change no answer, by their ids.
const NEUTRAL: [&str; 39] = [
    "input_file",
    "output_file",
    // These choose the model's files, which are hashed.
    "name",
    "model",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "download_dir",
    "hf_token",
    "lora_modules",
    // The platform that it chooses counts instead.
    "platform",
    // Each answer is compared with the name, and with the context that the KV pool allows.
    "served_model_name",
    "gpu_memory_utilization",
    "num_gpu_blocks_override",
    // These refuse requests, and failures are always tried again. Whether a vision tower is loaded counts instead.
    "max_logprobs",
    "limit_mm_per_prompt",
    "language_model_only",
    "enable_lora",
    "max_lora_rank",
    // These change speed alone.
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "no_enable_prefix_caching",
    "cpu_offload_gb",
    "lossless_weights",
    "kv_offloading_size",
    "speculative_config",
    "scheduling_policy",
    "max_loras",
    "max_cpu_loras",
    "tensor_parallel_size",
    "enable_expert_parallel",
    "no_enable_expert_parallel",
    "data_parallel_size",
    "nnodes",
    "node_rank",
    "master_addr",
    "master_port",
    "distributed_timeout_seconds",
];

/// Of the flags that `definition` has and `matches` sets, and of the arithmetic that the platform uses.
pub fn digest(definition: &Command, matches: &ArgMatches, model: &Found, files: &mut FileHasher) -> Result<String> {
    let (platform, sees_pictures) = (model.platform, model.kind == Kind::Vision);
    let kernels = platform.probe().ok().map(|device| device.kernels);
    let all = json!([platform.name(), kernels, sees_pictures, shaping_flags(definition, matches, files)?]);
    Ok(short(blake3::Hasher::new().update(all.to_string().as_bytes())))
}

/// Each flag's name and values, sorted by name. A flag at its default is left out, so that a release which adds one
/// keeps earlier answers.
fn shaping_flags(
    definition: &Command,
    matches: &ArgMatches,
    files: &mut FileHasher,
) -> Result<Vec<(String, Vec<String>)>> {
    let mut flags = Vec::new();
    for arg in definition.get_arguments().filter(|arg| !NEUTRAL.contains(&arg.get_id().as_str())) {
        let id = arg.get_id().as_str();
        let given: Vec<&OsStr> = matches.get_raw(id).into_iter().flatten().collect();
        let is_default = if arg.get_action().takes_values() {
            given.is_empty() || given.iter().copied().eq(arg.get_default_values().iter().map(|value| value.as_os_str()))
        } else {
            matches.value_source(id).is_none_or(|source| source == clap::parser::ValueSource::DefaultValue)
        };
        if is_default {
            continue;
        }
        let mut values = Vec::new();
        for value in &given {
            values.push(canonical(arg, value, files)?);
            // A request chooses among several files, such as sparse policies, by name.
            if given.len() > 1 {
                values.extend(Path::new(value).file_stem().map(|stem| stem.to_string_lossy().into()));
            }
        }
        flags.push((arg.get_long().unwrap_or(id).into(), values));
    }
    flags.sort_unstable();
    Ok(flags)
}

/// One spelling for the values that mean the same.
fn canonical(arg: &Arg, value: &OsStr, files: &mut FileHasher) -> Result<String> {
    let text = value.to_string_lossy();
    let path = Path::new(value);
    if let Some(choice) = arg.get_possible_values().iter().find(|choice| choice.matches(&text, false)) {
        Ok(choice.get_name().into())
    } else if let Ok(count) = count(&text) {
        Ok(count.to_string())
    } else if let Ok(json) = serde_json::from_str::<Value>(&text) {
        Ok(json.to_string())
    } else if path.is_file() {
        Ok(files.file(path)?.to_hex().as_str().into())
    } else if path.exists() && !path.is_dir() {
        // A pipe can be read only once, and the loader needs it. Its contents are unknown, so they match nothing.
        Ok(RandomState::new().hash_one(value).to_string())
    } else {
        Ok(text.into())
    }
}

#[cfg(test)]
mod tests {
    use clap::{ArgAction, Args};

    use super::*;
    use crate::cli::batch::RunBatch;

    fn definition() -> Command {
        RunBatch::augment_args(Command::new("run-batch"))
    }

    /// The command has two flags more than today's, as a later release might.
    fn flags(line: &str) -> Vec<(String, Vec<String>)> {
        let definition = definition()
            .arg(Arg::new("new_value").long("new-value").default_value("usual"))
            .arg(Arg::new("new_switch").long("new-switch").action(ArgAction::SetTrue));
        let words = "run-batch -i in -o out model".split(' ').chain(line.split_whitespace());
        shaping_flags(&definition, &definition.clone().get_matches_from(words), &mut FileHasher::new(&[])).unwrap()
    }

    #[test]
    fn a_flag_that_nobody_listed_counts_once_it_is_set() {
        assert_eq!(flags("--new-value usual"), []);
        assert_eq!(flags("--new-value other"), [("new-value".into(), vec!["other".into()])]);
        assert_eq!(flags("--new-switch").len(), 1);

        let file = tempfile::NamedTempFile::new().unwrap();
        let line = format!("--new-value {}", file.path().display());
        let before = flags(&line);
        std::fs::write(file.path(), "edited").unwrap();
        assert_ne!(flags(&line), before);
    }

    #[test]
    fn spelling_order_and_defaults_do_not_count() {
        assert_eq!(flags("--kv-cache-dtype auto --generation-config auto --max-num-seqs 3 --platform cpu"), []);
        assert_eq!(
            flags("--max-model-len 2K --kv-cache-dtype fp8_e4m3 --sparse-ratio 0.50"),
            flags("--sparse-ratio 0.5 --kv-cache-dtype fp8 --max-model-len 2048")
        );
    }

    #[test]
    fn every_neutral_flag_exists() {
        let definition = definition();
        for id in NEUTRAL {
            assert!(definition.get_arguments().any(|arg| arg.get_id() == id), "{id}");
        }
    }
}
