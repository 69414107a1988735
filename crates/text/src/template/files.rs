//! Where a model keeps its chat templates.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::config::{Config, read_object, read_text};

pub const DEFAULT: &str = "default";
/// Some models have a second template for chats with tools.
pub const TOOL_USE: &str = "tool_use";

pub struct Source {
    pub name: String,
    pub text: String,
    /// The file or flag to name in an error.
    pub origin: String,
}

/// The templates in the first place that has any: their own files, the tokenizer's settings, `chat_template.json`. A
/// model with a processor, as for pictures, is rendered by that, and it looks at `chat_template.json` first.
pub fn find(model: &Path, config: &Config) -> Result<Vec<Source>> {
    let legacy_path = model.join("chat_template.json");
    let legacy = || read_object(&legacy_path)?.get("chat_template").map(|entry| parse(entry, &legacy_path)).transpose();
    let has_processor = ["processor_config.json", "preprocessor_config.json"].iter().any(|it| model.join(it).exists());
    if has_processor && let Some(sources) = legacy()? {
        return Ok(sources);
    }
    let files = [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")];
    let paths = files.into_iter().map(|(name, file)| (name, model.join(file))).filter(|(_, path)| path.exists());
    let sources = paths.map(|(name, path)| read(name, &path)).collect::<Result<Vec<_>>>()?;
    if !sources.is_empty() {
        return Ok(sources);
    }
    if let Some(entry) = config.get("chat_template") {
        return parse(entry, &if model.is_file() { model.into() } else { model.join("tokenizer_config.json") });
    }
    Ok(legacy()?.unwrap_or_default())
}

/// The value of `--chat-template`: a path, or the template itself.
pub fn replacement(value: &str) -> Result<Source> {
    let source = if is_jinja(value) && !Path::new(value).exists() {
        Source { name: DEFAULT.into(), text: value.into(), origin: "--chat-template".into() }
    } else {
        read(DEFAULT, Path::new(value))?
    };
    let is_json = serde_json::from_str::<Value>(&source.text).is_ok_and(|json| json.is_object());
    ensure!(is_jinja(&source.text) && !is_json, "{value} is not a Jinja template, which --chat-template needs");
    Ok(source)
}

fn is_jinja(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

fn read(name: &str, path: &Path) -> Result<Source> {
    Ok(Source { name: name.into(), text: read_text(path)?, origin: path.display().to_string() })
}

/// A `chat_template` entry: one template, or a list of named ones.
fn parse(entry: &Value, path: &Path) -> Result<Vec<Source>> {
    let origin = path.display();
    let source = |name: &str, text: &str| Source { name: name.into(), text: text.into(), origin: origin.to_string() };
    match entry {
        Value::String(text) => Ok(vec![source(DEFAULT, text)]),
        Value::Array(list) => list
            .iter()
            .map(|named| Some(source(named["name"].as_str()?, named["template"].as_str()?)))
            .collect::<Option<_>>()
            .with_context(|| format!("each chat_template in {origin} needs a name and a template")),
        _ => bail!("chat_template in {origin} is neither a string nor a list"),
    }
}
