//! The pipeline file: a `[[stage]]` table for each model, whose keys are the flags of a model.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde::Deserialize;
use toml::{Table, Value};

use super::flags::ModelFlags;
use crate::load::Setup;

/// Flags that name one model, and so cannot be for all stages.
const OF_ONE_STAGE: [&str; 10] = [
    "model",
    "served-model-name",
    "revision",
    "tokenizer",
    "tokenizer-revision",
    "hf-overrides",
    "runner",
    "convert",
    "enable-lora",
    "lora-modules",
];
const OF_ALL_STAGES: &str = "gpu-memory-utilization";
/// Their values may be paths.
const PATHS: [&str; 5] = ["model", "tokenizer", "chat-template", "sparse-policy", "download-dir"];
/// So may these keys of their objects.
const PATHS_IN_TABLES: [(&str, &str); 2] = [("speculative-config", "model"), ("lora-modules", "path")];

pub struct Stage {
    pub setup: Setup,
    /// The flags that were given for this model alone.
    pub flags: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    stage: Vec<Table>,
}

/// A flag's name, and its words on a command line.
type GivenFlag = (String, Vec<OsString>);

impl Stage {
    /// The model that is named on the command line.
    pub fn alone(flags: ModelFlags, line: &ArgMatches) -> Self {
        Self { setup: flags.setup(), flags: given_flags(line).into_iter().map(|(name, _)| name).collect() }
    }
}

/// A model's flag on the command `line` counts for each stage that does not set it.
pub fn read(path: &Path, line: &ArgMatches) -> Result<Vec<Stage>> {
    let shared = given_flags(line);
    if let Some((name, _)) = shared.iter().find(|(name, _)| OF_ONE_STAGE.contains(&name.as_str())) {
        bail!("--{name} cannot be used with --pipeline; put it in a stage of the file");
    }
    let text = tokmill_text::read_text(path)?;
    parse(&text, path.parent().unwrap_or(path), &shared).with_context(|| format!("cannot use {}", path.display()))
}

fn parse(text: &str, folder: &Path, shared: &[GivenFlag]) -> Result<Vec<Stage>> {
    let is_single = text.parse::<Table>()?.get("stage").is_some_and(Value::is_table);
    ensure!(!is_single, "it has [stage]; write [[stage]], with two pairs of brackets");
    let tables = toml::from_str::<File>(text)?.stage;
    ensure!(!tables.is_empty(), "it has no [[stage]]; write one for each model");
    let stage = |(table, number)| stage(table, folder, shared).with_context(|| format!("stage {number}"));
    tables.into_iter().zip(1..).map(stage).collect()
}

fn stage(table: Table, folder: &Path, shared: &[GivenFlag]) -> Result<Stage> {
    let model = table.get("model").and_then(Value::as_str).filter(|model| !model.is_empty()).map(String::from);
    let mut own: Vec<GivenFlag> = Vec::new();
    for (key, value) in table {
        let flag = flag_of_key(&key, value, folder).with_context(|| format!("the key {key:?}"))?;
        ensure!(own.iter().all(|(name, _)| *name != flag.0), "it sets {} twice", flag.0);
        own.push(flag);
    }
    let model = model.context(r#"it needs model = "NAME""#)?;
    let inherited = shared.iter().filter(|(name, _)| own.iter().all(|(own, _)| own != name));
    let mut setup = parse_flags(inherited.chain(&own).flat_map(|(_, words)| words))?.setup();
    // Requests call a model what the file calls it, wherever the file is.
    if setup.served.names.is_empty() {
        setup.served.names.push(model);
    }
    Ok(Stage { setup, flags: own.into_iter().map(|(name, _)| name).collect() })
}

fn flag_of_key(key: &str, value: Value, folder: &Path) -> Result<GivenFlag> {
    let command = command();
    let name = key.replace('_', "-");
    let find = |name: &str| {
        let mut named = command.get_arguments().filter(|arg| arg.get_long().is_some());
        named.find(|arg| arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|all| all.contains(&name)))
    };
    let arg = find(&name).context("a model has no such flag; `tokmill run-batch --help` lists those that it has")?;
    let name = arg.get_long().unwrap_or_default();
    ensure!(name != OF_ALL_STAGES, "it is for all stages together, so give it on the command line");
    if !arg.get_action().takes_values() {
        let opposite = name.strip_prefix("no-").map_or(format!("no-{name}"), String::from);
        let set = if value.as_bool().context("give true or false")? { Some(arg) } else { find(&opposite) };
        return Ok((name.into(), set.map(|arg| command_line_words(arg, Vec::new())).unwrap_or_default()));
    }
    let text = |value| match value {
        Value::String(text) if PATHS.contains(&name) => Ok(resolve_path(&text, folder, name == "download-dir").into()),
        Value::String(text) => match text.split_once('=').filter(|_| name == "lora-modules" && !text.contains('{')) {
            Some((adapter, path)) => Ok(format!("{adapter}={}", resolve_path(path, folder, false)).into()),
            None => Ok(text.into()),
        },
        Value::Table(mut table) => {
            let key = PATHS_IN_TABLES.iter().find(|(flag, _)| *flag == name).map(|(_, key)| *key);
            if let Some(Value::String(path)) = key.and_then(|key| table.get_mut(key)) {
                *path = resolve_path(path, folder, false);
            }
            serde_json::to_string(&table).map(OsString::from)
        }
        other => serde_json::to_string(&other).map(OsString::from),
    };
    let values = if let Value::Array(list) = value { list } else { vec![value] };
    let is_list =
        matches!(arg.get_action(), ArgAction::Append) || arg.get_num_args().is_some_and(|n| n.max_values() > 1);
    ensure!(values.len() == 1 || is_list && !values.is_empty(), "it has {} values; give one", values.len());
    let values: Vec<_> = values.into_iter().map(text).collect::<Result<_, _>>()?;
    let flag_like = values.iter().find(|value| values.len() > 1 && value.as_encoded_bytes().starts_with(b"-"));
    ensure!(flag_like.is_none(), "an item of a list cannot start with a dash");
    let words = command_line_words(arg, values);
    parse_flags(words.iter().chain((name != "model").then_some(&"--model=any".into())))?;
    Ok((name.into(), words))
}

/// A value that can only be a path, or that names something beside the file, is taken from the file's folder. No shell
/// has seen it, so `~/` is expanded here.
fn resolve_path(text: &str, folder: &Path, is_path: bool) -> String {
    if let Some((rest, home)) = text.strip_prefix("~/").zip(std::env::home_dir()) {
        return home.join(rest).to_string_lossy().into();
    }
    let untagged = text.rsplit_once(':').map_or(text, |(name, _)| name);
    let is_there = [text, untagged].iter().any(|name| !name.is_empty() && folder.join(name).exists());
    let is_path = is_path || text.starts_with("./") || text.starts_with("../") || is_there;
    if is_path { folder.join(text).to_string_lossy().into() } else { text.into() }
}

fn command() -> Command {
    ModelFlags::augment_args(
        Command::new("stage").no_binary_name(true).disable_help_flag(true).args_override_self(true),
    )
}

fn parse_flags<'a>(words: impl Iterator<Item = &'a OsString>) -> Result<ModelFlags> {
    let parsed = command().try_get_matches_from(words).and_then(|matches| ModelFlags::from_arg_matches(&matches));
    // The paragraphs after the first are about command lines.
    parsed.map_err(|error| {
        anyhow!("{}", error.to_string().trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
    })
}

fn given_flags(line: &ArgMatches) -> Vec<GivenFlag> {
    let flag = |arg: &Arg| {
        let id = arg.get_id().as_str();
        let name = arg.get_long()?;
        let values = line.get_raw(id).filter(|_| line.value_source(id) == Some(ValueSource::CommandLine))?;
        Some((name.into(), command_line_words(arg, values.map(OsString::from).collect())))
    };
    command().get_arguments().filter_map(flag).collect()
}

fn command_line_words(arg: &Arg, values: Vec<OsString>) -> Vec<OsString> {
    let flag = OsString::from(format!("--{}", arg.get_long().unwrap_or_default()));
    match arg.get_action() {
        ArgAction::SetTrue => vec![flag],
        ArgAction::Set if values.len() > 1 => [vec![flag], values].concat(),
        // Joined to its flag, a value that starts with a dash is still a value.
        _ => values.into_iter().map(|value| [flag.clone(), value].join("=".as_ref())).collect(),
    }
}

#[cfg(test)]
mod tests {
    use tokmill_engine::Precision;

    use super::*;

    fn setups(text: &str, folder: &Path, line: &str) -> Result<Vec<Setup>> {
        let line = command().get_matches_from(["unused"].into_iter().chain(line.split_whitespace()));
        Ok(parse(text, folder, &given_flags(&line))?.into_iter().map(|stage| stage.setup).collect())
    }

    #[test]
    fn a_stages_keys_are_flags_and_come_before_those_of_the_command_line() {
        let text = r#"
            [[stage]]
            model = "org/chat"
            served-model-name = ["a", "b"]
            max_model_len = "2K"
            device = "cuda"
            enable-prefix-caching = false
            sparse-policy = ["quest", "other"]
            default-chat-template-kwargs = { enable_thinking = false }
            [[stage]]
            model = "org/ears"
            max-num-seqs = 3
        "#;
        let all = setups(text, "none".as_ref(), "--platform cpu -q int8 --policy shared").unwrap();
        let [chat, ears] = &all[..] else { panic!("there are two stages") };
        assert_eq!([&chat.served.names[..], &ears.served.names].concat(), ["a", "b", "org/ears"]);
        assert_eq!([chat, ears].map(|it| it.platform.as_deref()), [Some("cuda"), Some("cpu")]);
        assert_eq!([chat, ears].map(|it| it.engine.weights), [Precision::Int8; 2]);
        assert_eq!([chat, ears].map(|it| it.engine.prefix_caching), [false, true]);
        assert_eq!([chat, ears].map(|it| it.engine.sparse.policies.join(" ")), ["quest other", "shared"]);
        assert_eq!([chat.engine.max_model_len, ears.engine.max_num_seqs], [Some(2048), Some(3)]);
        assert_eq!(chat.served.chat_template_kwargs["enable_thinking"], false);
    }

    #[test]
    fn relative_paths_start_at_the_files_folder() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("here")).unwrap();
        let text = "[[stage]]\nmodel = 'here'\ndownload-dir = 'new'\nspeculative-config.model = '../draft'";
        let setup = setups(text, folder.path(), "").unwrap().remove(0);
        let paths =
            [setup.served.model.into(), setup.hub.download_dir.unwrap(), setup.draft_model.unwrap().name.into()];
        assert_eq!(paths, ["here", "new", "../draft"].map(|name| folder.path().join(name)));
        assert_eq!(setup.served.names, ["here"]);
        let setup =
            setups("[[stage]]\nmodel = 'here:tag'\ndownload-dir = '~/new'", folder.path(), "").unwrap().remove(0);
        assert_eq!(Path::new(&setup.served.model), folder.path().join("here:tag"));
        assert_eq!(setup.hub.download_dir, std::env::home_dir().map(|home| home.join("new")));
    }

    #[test]
    fn a_mistake_is_named_with_its_stage_and_key() {
        let mistakes = [
            ("port = 80", r#"stage 2: the key "port": a model has no such flag"#),
            ("quantization = 'int3'", r#"stage 2: the key "quantization": invalid value 'int3'"#),
            ("max-num-seqs = -1", r#"stage 2: the key "max-num-seqs": invalid value '-1'"#),
            ("platform = ['cpu', 'cuda']", "it has 2 values"),
            ("served-model-name = ['a', '--platform', 'cuda']", "cannot start with a dash"),
            ("enable-prefix-caching = 'no'", "give true or false"),
            ("gpu-memory-utilization = 0.5", "on the command line"),
            ("device = 'cpu'\nplatform = 'cpu'", "sets platform twice"),
            ("[[stage]]", "stage 3: it needs model"),
            ("[[stages]]", "unknown field `stages`"),
        ];
        for (line, expected) in mistakes {
            let text = format!("[[stage]]\nmodel = 'a'\n[[stage]]\nmodel = 'b'\n{line}");
            let error = format!("{:#}", setups(&text, "none".as_ref(), "").err().unwrap());
            assert!(error.contains(expected), "{error}");
        }
        assert!(setups("", "none".as_ref(), "").err().unwrap().to_string().contains("no [[stage]]"));
        assert!(setups("[stage]", "none".as_ref(), "").err().unwrap().to_string().contains("write [[stage]]"));
    }

    #[test]
    fn the_shipped_pipeline_is_read() {
        let all = setups(include_str!("../../../../examples/voice.toml"), "none".as_ref(), "").unwrap();
        assert!(all.len() == 3 && all[0].served.model.contains("whisper"));
    }
}
