//! `--config FILE`: a YAML mapping from flags' names to their values. The command line comes before it.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgAction, Command};
use serde_json::{Map, Value};

use super::spelling::{complete, fold, respell};

pub fn arg() -> Arg {
    let help = "A YAML file of flags and their values. Those on the command line come before it";
    Arg::new("config").long("config").value_name("FILE").help(help).help_heading(None)
}

/// Puts the file's flags right after the subcommand's name, which is at `start`, so that those of the command line
/// override them.
pub fn expand(
    command: &Command,
    subcommand: &Command,
    start: usize,
    mut arguments: Vec<OsString>,
) -> Result<Vec<OsString>> {
    let path_at = |index: usize| match arguments[index].to_str()?.strip_prefix("--config")? {
        "" => arguments.get(index + 1).cloned(),
        rest => rest.strip_prefix('=').map(OsString::from),
    };
    let mut paths: Vec<OsString> = (start..arguments.len()).filter_map(path_at).collect();
    let Some(path) = paths.pop() else { return Ok(arguments) };
    ensure!(paths.is_empty(), "--config is given twice; put the settings in one file");

    // A flag that adds to a list, or that names the model, would not be overridden by the order alone.
    let matches = command.clone().ignore_errors(true).try_get_matches_from(fold(command, arguments.clone())?).ok();
    let typed = matches.as_ref().and_then(|matches| matches.subcommand_matches(subcommand.get_name()));
    let is_typed = |id: &str| typed.is_some_and(|typed| typed.ids().any(|given| given == id));
    let is_overridden = |arg: &Arg| match arg.get_id().as_str() {
        "model" => is_typed("name"),
        id => matches!(arg.get_action(), ArgAction::Append) && is_typed(id),
    };

    let read = || {
        let mut words = Vec::new();
        for (key, value) in parse(&tokmill_text::read_text(path.as_ref())?)? {
            let flag = complete(command, subcommand, respell(format!("--{key}").into()));
            let flag = flag.to_string_lossy().into_owned();
            let arg = find(command, subcommand, &flag).with_context(|| format!("there is no flag {key:?}"))?;
            ensure!(arg.get_id() != "config", "it cannot name another config");
            if !is_overridden(arg) {
                words.extend(words_of(&flag, arg, value).with_context(|| format!("the key {key:?}"))?);
            }
        }
        Ok(words)
    };
    let words: Vec<String> = read().with_context(|| format!("cannot use {}", Path::new(&path).display()))?;
    // It ends a list, which would otherwise take in a MODEL that follows.
    let terminator = [OsString::from("--config"), path].join("=".as_ref());
    arguments.splice(start + 1..start + 1, words.into_iter().map(OsString::from).chain([terminator]));
    Ok(arguments)
}

fn parse(yaml: &str) -> Result<Map<String, Value>> {
    match serde_saphyr::from_str(yaml)? {
        Value::Object(settings) => Ok(settings),
        Value::Null => Ok(Map::new()),
        _ => bail!("it must map flags to values, with a space after each colon, as in `port: 8000`"),
    }
}

/// `flag` may have dotted keys after its name.
pub fn find<'a>(command: &'a Command, subcommand: &'a Command, flag: &str) -> Option<&'a Arg> {
    let name = flag.trim_start_matches('-').split('.').next()?;
    let has_name =
        |arg: &&Arg| arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|all| all.contains(&name));
    subcommand.get_arguments().chain(command.get_arguments()).find(has_name)
}

pub fn words_of(flag: &str, arg: &Arg, value: Value) -> Result<Vec<String>> {
    let text = |value: Value| if let Value::String(text) = value { text } else { value.to_string() };
    let most_values = arg.get_num_args().map_or(1, |range| range.max_values());
    let is_switch = !arg.get_action().takes_values() || most_values == 0;
    Ok(match value {
        Value::Null => Vec::new(),
        Value::Bool(true) if is_switch => vec![flag.into()],
        Value::Bool(false) if is_switch => match flag.strip_prefix("--no-") {
            Some(name) => vec![format!("--{name}")],
            None => vec![flag.replacen("--", "--no-", 1)],
        },
        _ if is_switch => bail!("give true or false"),
        Value::Array(items) if matches!(arg.get_action(), ArgAction::Append) => {
            items.into_iter().map(|item| format!("{flag}={}", text(item))).collect()
        }
        Value::Array(items) if most_values > 1 => {
            let items: Vec<String> = items.into_iter().map(text).collect();
            ensure!(!items.iter().any(|item| item.starts_with('-')), "an item of a list cannot start with a dash");
            ensure!(!items.is_empty(), "the list is empty; give a value, or remove the key");
            [vec![flag.into()], items].concat()
        }
        // Joined to its flag, a value that starts with a dash is still a value.
        value => vec![format!("{flag}={}", text(value))],
    })
}
