//! vLLM's command lines: their `spelling`, the `config_file` that may hold part of one, and the `table` of the flags
//! that have no counterpart here. Of those, one that only tunes vLLM gets a notice, and one that matters is refused.

mod config_file;
mod spelling;
mod table;

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches, Command};

pub use self::config_file::{find, words_of};
pub use self::spelling::{fold, respell};
use self::table::Takes;

/// The commands that take vLLM's other flags, and `--config`.
const COMMANDS: [&str; 2] = ["serve", "run-batch"];

/// Adds the flags to those commands. Where a command has a flag of its own by that name, that one stands.
pub fn add_flags(mut command: Command) -> Command {
    for name in COMMANDS {
        command = command.mut_subcommand(name, |subcommand| add_foreign_flags(subcommand).arg(config_file::arg()));
    }
    command
}

pub fn add_foreign_flags(subcommand: Command) -> Command {
    let is_own = |name: &str| subcommand.get_arguments().any(|arg| arg.get_long() == Some(name));
    let foreign = table::flags().filter(|(name, ..)| !is_own(name));
    let args: Vec<Arg> = foreign.flat_map(|(name, takes, _)| args(name, takes)).collect();
    subcommand.args(args)
}

/// The process's arguments as `command` can parse them.
pub fn translate(command: &Command, arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let mut arguments: Vec<OsString> = arguments.into_iter().map(spelling::respell).collect();
    if let Some(start) = arguments.iter().position(|word| COMMANDS.iter().any(|name| word == name)) {
        let subcommand = command.find_subcommand(&arguments[start]).expect("it is one of the commands");
        for argument in arguments[start..].iter_mut().take_while(|word| **word != "--") {
            *argument = spelling::complete(command, subcommand, std::mem::take(argument));
        }
        arguments = config_file::expand(command, subcommand, start, arguments)?;
    }
    spelling::fold(command, arguments)
}

fn id(name: &str) -> String {
    format!("vllm:{name}")
}

fn args(name: &'static str, takes: Takes) -> Vec<Arg> {
    let arg = Arg::new(id(name)).long(name).hide(true).action(ArgAction::Set);
    match takes {
        Takes::Switch | Takes::RefusedSwitch => {
            let opposite = format!("no-{name}");
            let off = Arg::new(id(&opposite)).long(opposite).hide(true).action(ArgAction::SetTrue);
            vec![arg.num_args(0).default_missing_value(""), off.overrides_with(id(name))]
        }
        Takes::Value | Takes::Only(_) | Takes::OnlyKeys(_) => vec![arg.allow_negative_numbers(true)],
        Takes::List => vec![arg.num_args(1..)],
        Takes::Refused => vec![arg.num_args(0..).allow_negative_numbers(true)],
    }
}

pub fn review(matches: &ArgMatches) -> Result<()> {
    let is_given = |name: &str| {
        let id = id(name);
        matches.ids().any(|given| *given == id)
            && matches.value_source(&id) == Some(clap::parser::ValueSource::CommandLine)
    };
    for (name, takes, why) in table::flags() {
        if matches!(takes, Takes::Switch) && is_given(&format!("no-{name}")) {
            tracing::warn!("--no-{name} has no effect: {why}");
        }
        if !is_given(name) {
            continue;
        }
        let value = matches.get_one::<String>(&id(name)).map_or("", String::as_str);
        match takes {
            Takes::Refused | Takes::RefusedSwitch => bail!("--{name} is not supported: {why}"),
            Takes::Only(values) if !values.contains(&value) => bail!("--{name} {value} is not supported: {why}"),
            Takes::OnlyKeys(keys) if !has_only_keys(value, keys) => bail!("--{name} {value} is not supported: {why}"),
            _ => tracing::warn!("--{name} has no effect: {why}"),
        }
    }
    Ok(())
}

/// Any other key of the JSON object must be null or false.
fn has_only_keys(json: &str, keys: &[&str]) -> bool {
    let Ok(object) = serde_json::from_str::<serde_json::Map<_, _>>(json) else { return false };
    object.iter().all(|(key, value)| keys.contains(&key.as_str()) || value.is_null() || *value == false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_migration_page_lists_every_flag_that_can_be_refused() {
        let page = include_str!("../../../../../docs/migrating-from-vllm.md");
        let refusable = table::flags().filter(|flag| !matches!(flag.1, Takes::Switch | Takes::Value | Takes::List));
        let missing = refusable.map(|flag| flag.0).filter(|name| !page.contains(&format!("`--{name}`")));
        assert_eq!(missing.collect::<Vec<_>>(), [""; 0]);
    }
}
