//! The other ways in which vLLM lets a flag be written.

use std::ffi::OsString;

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, Command};
use serde_json::{Map, Value};

use crate::cli::flags::count;

/// vLLM's names for what has another name here, or is a key of a JSON flag.
const SYNONYMS: [(&str, &str); 34] = [
    ("-ac", "--attention-config"),
    ("-asc", "--api-server-count"),
    ("-cc", "--compilation-config"),
    ("-dc", "--diffusion-config"),
    ("-dcp", "--decode-context-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("-dpa", "--data-parallel-address"),
    ("-dpb", "--data-parallel-backend"),
    ("-dpe", "--data-parallel-external-lb"),
    ("-dph", "--data-parallel-hybrid-lb"),
    ("-dpl", "--data-parallel-size-local"),
    ("-dpm", "--data-parallel-multi-port-external-lb"),
    ("-dpn", "--data-parallel-rank"),
    ("-dpp", "--data-parallel-rpc-port"),
    ("-dpr", "--data-parallel-start-rank"),
    ("-ep", "--enable-expert-parallel"),
    ("-n", "--nnodes"),
    ("-O", "--optimization-level"),
    ("-O0", "--optimization-level=0"),
    ("-O1", "--optimization-level=1"),
    ("-O2", "--optimization-level=2"),
    ("-O3", "--optimization-level=3"),
    ("-pcp", "--prefill-context-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-r", "--node-rank"),
    ("-sc", "--speculative-config"),
    ("-tp", "--tensor-parallel-size"),
    ("--device-memory-utilization", "--gpu-memory-utilization"),
    ("--rope-scaling", "--hf-overrides.rope_scaling"),
    ("--rope-theta", "--hf-overrides.rope_theta"),
    ("--spec-method", "--speculative-config.method"),
    ("--spec-model", "--speculative-config.model"),
    ("--spec-tokens", "--speculative-config.num_speculative_tokens"),
    ("--structured-outputs-config.reasoning_parser", "--reasoning-parser"),
];

/// Gives a flag its name here. A name may have underscores, though the keys after a dot keep theirs.
pub fn respell(argument: OsString) -> OsString {
    let Some(text) = argument.to_str().filter(|text| text.starts_with('-')) else { return argument };
    let (name, rest) = text.split_at(text.find(['=', '.']).unwrap_or(text.len()));
    let name = if name.starts_with("--") { name.replace('_', "-") } else { name.to_owned() };
    let respelt = name + rest;
    let rename = |(other, own): &(&str, &str)| {
        let rest = respelt.strip_prefix(other).filter(|rest| rest.is_empty() || rest.starts_with(['=', '.']))?;
        Some(format!("{own}{rest}"))
    };
    SYNONYMS.iter().find_map(rename).unwrap_or(respelt).into()
}

/// Completes a flag whose name is the start of just one of the subcommand's, as Python's argparse does.
pub fn complete(command: &Command, subcommand: &Command, argument: OsString) -> OsString {
    let Some(text) = argument.to_str().and_then(|text| text.strip_prefix("--")) else { return argument };
    let (start, rest) = text.split_at(text.find(['=', '.']).unwrap_or(text.len()));
    let args = || subcommand.get_arguments().chain(command.get_arguments());
    // The opposite of one of our own switches is a whole name, though no flag has it.
    if start.strip_prefix("no-").is_some_and(|switch| lacks_opposite(command, switch)) {
        return argument;
    }
    let aliases = args().filter_map(Arg::get_all_aliases).flatten();
    let names = args().filter_map(Arg::get_long).chain(aliases).chain(["help"]);
    match names.filter(|name| name.starts_with(start)).collect::<Vec<_>>()[..] {
        [name] => format!("--{name}{rest}").into(),
        _ => argument,
    }
}

/// Folds each `--flag.key.key VALUE` into that flag's JSON object, and lets `--no-SWITCH` undo one of our own switches.
pub fn fold(command: &Command, arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let mut folded: Vec<OsString> = Vec::new();
    let mut arguments = arguments.into_iter();
    while let Some(argument) = arguments.next() {
        let text = argument.to_str().unwrap_or_default();
        if text == "--" {
            folded.push(argument);
            folded.extend(arguments);
            break;
        }
        if let Some(switch) = text.strip_prefix("--no-").filter(|name| lacks_opposite(command, name)) {
            folded.retain(|earlier| *earlier != *format!("--{switch}"));
            continue;
        }
        let (name, joined_value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let Some((flag, path)) = name.split_once('.').filter(|_| name.starts_with("--")) else {
            folded.push(argument);
            continue;
        };
        let value = joined_value.map(String::from).or_else(|| arguments.next()?.into_string().ok());
        let value = value.with_context(|| format!("{name} needs a value"))?;
        let mut object = last_object(&folded, flag)?;
        set(&mut object, path, &value);
        // Of a flag that is given several times, the last counts.
        folded.push(format!("{flag}={}", Value::Object(object)).into());
    }
    Ok(folded)
}

/// Whether this is a switch that has no `--no-` flag.
fn lacks_opposite(command: &Command, name: &str) -> bool {
    let args = || command.get_subcommands().flat_map(Command::get_arguments);
    args().any(|arg| arg.get_long() == Some(name) && matches!(arg.get_action(), ArgAction::SetTrue))
        && !args().any(|arg| arg.get_long() == Some(&format!("no-{name}")))
}

/// The value that a JSON flag has so far.
fn last_object(arguments: &[OsString], flag: &str) -> Result<Map<String, Value>> {
    let value_at = |index: usize| match arguments[index].to_str()?.strip_prefix(flag)? {
        "" => arguments.get(index + 1)?.to_str(),
        rest => rest.strip_prefix('='),
    };
    let Some(json) = (0..arguments.len()).rev().find_map(value_at) else { return Ok(Map::new()) };
    serde_json::from_str(json).with_context(|| format!("{flag} has dotted keys, so its value must be a JSON object"))
}

/// A value is JSON, a count such as `32k`, or else a string. A path that ends in `+` adds strings to a list.
fn set(object: &mut Map<String, Value>, path: &str, text: &str) {
    if let Some((key, rest)) = path.split_once('.') {
        let mut inner = object.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
        set(&mut inner, rest, text);
        object.insert(key.into(), inner.into());
    } else if let Some(key) = path.strip_suffix('+') {
        let mut list = object.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
        list.extend(text.split(',').map(Value::from));
        object.insert(key.into(), list.into());
    } else {
        let value = serde_json::from_str(text).ok().or_else(|| count(text).ok().map(Value::from));
        object.insert(path.into(), value.unwrap_or_else(|| text.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(line: &str) -> Vec<OsString> {
        let serve = Command::new("serve").arg(Arg::new("sleep").long("sleep").action(ArgAction::SetTrue));
        let arguments = line.split(' ').map(|word| respell(word.into())).collect();
        fold(&Command::new("tokmill").subcommand(serve), arguments).unwrap()
    }

    #[test]
    fn dotted_keys_add_to_the_flags_object() {
        let line = r#"--hf_overrides {"a":1} --hf-overrides.b_c.d=2k --rope-theta 1.5 --hf-overrides.b_c.e+ x,y"#;
        let wanted = r#"--hf-overrides={"a":1,"b_c":{"d":2000,"e":["x","y"]},"rope_theta":1.5}"#;
        assert_eq!(folded(line).last().unwrap(), wanted);
        assert_eq!(folded("-sc.model org/a.b"), [r#"--speculative-config={"model":"org/a.b"}"#]);
    }

    #[test]
    fn a_dotted_key_may_stand_for_a_flag_of_ours() {
        assert_eq!(folded("--structured_outputs_config.reasoning_parser=qwen3"), ["--reasoning-parser=qwen3"]);
    }

    #[test]
    fn values_stay_as_they_are() {
        assert_eq!(folded("a_b.gguf --x_y=a_b.c -0.5 -- --a.b"), ["a_b.gguf", "--x-y=a_b.c", "-0.5", "--", "--a.b"]);
    }

    #[test]
    fn a_name_may_be_cut_short_while_it_is_the_start_of_one_flag() {
        let serve = Command::new("serve").args(["port", "port-file", "config"].map(|name| Arg::new(name).long(name)));
        let completed = |word: &str| complete(&Command::new("tokmill"), &serve, word.into());
        assert_eq!(["--port-f=a", "--c.key"].map(completed), ["--port-file=a", "--config.key"]);
        for word in ["--por", "--port", "--ports", "--", "c"] {
            assert_eq!(completed(word), word);
        }
    }

    #[test]
    fn no_undoes_a_switch() {
        assert_eq!(folded("--sleep a --no-sleep"), ["a"]);
        assert_eq!(folded("--no-sleep --sleep"), ["--sleep"]);
    }
}
