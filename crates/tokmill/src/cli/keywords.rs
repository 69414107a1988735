//! The keyword arguments of Python's `LLM`. They are the flags of `serve`, and are read by the same parser.

use std::ffi::OsString;

use anyhow::{Context, Result, anyhow};
use clap::{ArgAction, Args, Command, FromArgMatches};
use serde_json::{Map, Value};

use super::flags::ModelFlags;
use super::vllm;
use crate::load::Setup;

const SUBCOMMAND: &str = "LLM";

#[derive(Args)]
struct Keywords {
    #[arg(long)]
    enable_sleep_mode: bool,
    #[arg(long, num_args = 1.., action = ArgAction::Set)]
    allowed_media_domains: Vec<String>,
    #[command(flatten)]
    model: ModelFlags,
}

/// A keyword that neither we nor vLLM have.
#[derive(Debug, thiserror::Error)]
#[error("got an unexpected keyword argument '{0}'")]
pub struct UnknownKeyword(String);

/// Returns the model's setup, and the hosts that pictures may be fetched from.
pub fn parse(keywords: Map<String, Value>) -> Result<(Setup, Vec<String>)> {
    let subcommand = vllm::add_foreign_flags(Keywords::augment_args(Command::new(SUBCOMMAND)));
    let command = Command::new("tokmill").args_override_self(true).subcommand(subcommand.clone());
    let mut arguments: Vec<OsString> = vec!["tokmill".into(), SUBCOMMAND.into()];
    for (key, value) in keywords {
        let flag = vllm::respell(format!("--{key}").into()).to_string_lossy().into_owned();
        let arg = vllm::find(&command, &subcommand, &flag).ok_or_else(|| UnknownKeyword(key.clone()))?;
        // Callers spell out vLLM's defaults, which ask for nothing.
        let is_empty = value == "" || value.as_array().is_some_and(Vec::is_empty);
        if arg.is_hide_set() && value == false || is_empty && key != "model" {
            continue;
        }
        let words = vllm::words_of(&flag, arg, value).with_context(|| format!("cannot use {key}"))?;
        arguments.extend(words.into_iter().map(OsString::from));
    }
    let arguments = vllm::fold(&command, arguments)?;
    let matches = command.try_get_matches_from(arguments).map_err(without_usage)?;
    let matches = matches.subcommand_matches(SUBCOMMAND).expect("it is the second argument");
    vllm::review(matches)?;

    let Keywords { enable_sleep_mode, allowed_media_domains, model } = Keywords::from_arg_matches(matches)?;
    let mut setup = model.setup();
    setup.engine.sleep_mode = enable_sleep_mode;
    Ok((setup, allowed_media_domains))
}

fn without_usage(error: clap::Error) -> anyhow::Error {
    let text = error.to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    anyhow!("{}", cause.split_whitespace().collect::<Vec<_>>().join(" "))
}
