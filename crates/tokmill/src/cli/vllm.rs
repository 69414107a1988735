//! vLLM's flags that have no counterpart here. One that only tunes vLLM gets a notice; one that matters is refused.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::{Arg, ArgMatches};

#[derive(Clone, Copy)]
enum Takes {
    /// No value. `--no-NAME` is accepted too.
    Nothing,
    AnyValue,
    /// Any other value is refused.
    Only(&'static [&'static str]),
    /// The flag is refused, with or without values.
    Refused,
}
use Takes::{AnyValue, Nothing, Only, Refused};

const ONE_DEVICE: &str = "a server uses one device; run one for each GPU behind a router";
const GRAPHS: &str = "kernels and graphs are always built at start-up";
const REQUEST_LOGS: &str = "--log-level decides whether requests are logged, and never with their text";
/// Bare names only: an option after one, as in `xgrammar:disable-any-whitespace`, would change the answer.
const GRAMMAR_BACKENDS: &[&str] = &["auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer"];

/// Each flag, and why it has no effect or is refused.
const FLAGS: &[(&str, Takes, &str)] = &[
    ("tensor-parallel-size", Only(&["1"]), ONE_DEVICE),
    ("pipeline-parallel-size", Only(&["1"]), ONE_DEVICE),
    ("data-parallel-size", Only(&["1"]), ONE_DEVICE),
    ("enable-expert-parallel", Nothing, ONE_DEVICE),
    ("disable-custom-all-reduce", Nothing, ONE_DEVICE),
    ("distributed-executor-backend", AnyValue, ONE_DEVICE),
    ("dtype", Only(&["auto", "bfloat16", "half", "float16"]), "each platform has its own fixed arithmetic"),
    ("load-format", Only(&["auto", "safetensors", "gguf"]), "the format is told from the files"),
    ("tokenizer-mode", Only(&["auto", "hf"]), "the tokenizer is read from tokenizer.json"),
    ("cpu-offload-gb", Only(&["0"]), "all weights stay on the device; try --quantization fp8"),
    ("enable-auto-tool-choice", Nothing, "tool_choice auto always works"),
    ("trust-remote-code", Nothing, "no code from a model's repository is ever run"),
    ("async-scheduling", Nothing, "the next step is always planned while one runs"),
    ("enable-chunked-prefill", Nothing, "prompts are always computed in chunks"),
    ("enable-prompt-tokens-details", Nothing, "usage always has cached_tokens"),
    ("disable-cascade-attn", Nothing, "shared prefixes give the same bits however they are read"),
    ("enforce-eager", Nothing, GRAPHS),
    ("compilation-config", AnyValue, GRAPHS),
    ("attention-backend", AnyValue, GRAPHS),
    ("block-size", AnyValue, "a KV page always holds 16 tokens"),
    ("swap-space", AnyValue, "a preempted request is recomputed"),
    ("kv-offloading-backend", AnyValue, "--kv-offloading-size alone turns on the host tier"),
    ("prefix-caching-hash-algo", AnyValue, "pages are always hashed with BLAKE3"),
    ("guided-decoding-backend", Only(GRAMMAR_BACKENDS), "structured output always uses llguidance"),
    ("chat-template-content-format", Only(&["auto"]), "the format is detected from the template"),
    ("api-server-count", AnyValue, "one process serves all connections"),
    ("disable-log-stats", Nothing, "statistics go to /metrics alone"),
    ("disable-log-requests", Nothing, REQUEST_LOGS),
    ("enable-log-requests", Nothing, REQUEST_LOGS),
    ("disable-uvicorn-access-log", Nothing, REQUEST_LOGS),
    ("uvicorn-log-level", AnyValue, REQUEST_LOGS),
    ("enable-lora", Refused, "merge the adapter into the checkpoint"),
    ("lora-modules", Refused, "merge the adapter into the checkpoint"),
    ("hf-overrides", Refused, "edit config.json in a copy of the model's folder"),
    ("rope-scaling", Refused, "edit config.json in a copy of the model's folder"),
    ("override-generation-config", Refused, "edit generation_config.json in a copy of the model's folder"),
    ("tokenizer", Refused, "put the tokenizer's files in the model's folder; a GGUF file brings its own"),
    ("ssl-keyfile", Refused, "end TLS in a reverse proxy"),
    ("ssl-certfile", Refused, "end TLS in a reverse proxy"),
    ("config", Refused, "give the file's settings as flags"),
];

pub fn args() -> Vec<Arg> {
    let arg = |&(name, takes, _): &(&'static str, Takes, &str)| {
        let arg = Arg::new(name).long(name).hide(true);
        match takes {
            Nothing => {
                arg.num_args(0).default_missing_value("").action(clap::ArgAction::Set).alias(format!("no-{name}"))
            }
            AnyValue | Only(_) => arg.allow_negative_numbers(true),
            Refused => arg.num_args(0..),
        }
    };
    FLAGS.iter().map(arg).collect()
}

/// vLLM also takes underscores in a flag's name, and short flags of two letters.
pub fn respell(argument: OsString) -> OsString {
    let Some(text) = argument.to_str() else { return argument };
    let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    let name = match name {
        "-tp" => "--tensor-parallel-size".into(),
        "-pp" => "--pipeline-parallel-size".into(),
        "-dp" => "--data-parallel-size".into(),
        _ if name.starts_with("--") => name.replace('_', "-"),
        _ => return argument,
    };
    (name + value).into()
}

pub fn review(matches: &ArgMatches) -> Result<()> {
    for &(name, takes, why) in FLAGS.iter().filter(|(name, ..)| matches.ids().any(|id| id == name)) {
        let value = matches.get_one::<String>(name).map_or("", String::as_str);
        match takes {
            Refused => bail!("--{name} is not supported: {why}"),
            Only(values) if !values.contains(&value) => bail!("--{name} {value} is not supported: {why}"),
            _ => tracing::warn!("--{name} has no effect: {why}"),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_migration_page_lists_every_flag() {
        let page = include_str!("../../../../docs/migrating-from-vllm.md");
        let missing = super::FLAGS.iter().map(|flag| flag.0).filter(|name| !page.contains(&format!("`--{name}`")));
        assert_eq!(missing.collect::<Vec<_>>(), [""; 0]);
    }
}
