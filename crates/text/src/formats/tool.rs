//! A tool's name and schema.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

/// Keywords that describe a schema without narrowing it.
const ANNOTATIONS: [&str; 11] = [
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
    "$schema",
    "$defs",
    "definitions",
];

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The schema of an object.
    pub parameters: Value,
    /// Its schema is enforced even where the model chooses whether to call it.
    pub strict: bool,
    /// What its parameter [`INPUT`] must match, if it is one of OpenAI's custom tools.
    pub input: Option<InputGrammar>,
}

/// The only parameter of a custom tool, which is a string.
pub const INPUT: &str = "input";

#[derive(Clone, Debug)]
pub enum InputGrammar {
    Regex(String),
    Lark(String),
}

impl InputGrammar {
    fn parse(format: &Value) -> Result<Option<Self>> {
        if format["type"] != "grammar" {
            return Ok(None);
        }
        // Chat completions nest the grammar, and responses do not.
        let grammar = format.get("grammar").unwrap_or(format);
        let definition = grammar["definition"].as_str().context("a tool's grammar needs a definition")?.to_owned();
        match grammar["syntax"].as_str() {
            Some("regex") => Ok(Some(Self::Regex(definition))),
            Some("lark") => Ok(Some(Self::Lark(definition))),
            _ => bail!("the syntax of a tool's grammar must be \"lark\" or \"regex\""),
        }
    }
}

impl Tool {
    /// Reads a tool as OpenAI's API writes it.
    pub fn parse(tool: &Value) -> Result<Self> {
        let function = tool.get("function").unwrap_or(tool);
        let name = function["name"].as_str().filter(|name| !name.is_empty()).context("a tool needs a name")?;
        let mut parameters = function["parameters"].clone();
        if parameters.is_null() || parameters == json!({}) {
            parameters = json!({"additionalProperties": false});
        }
        ensure!(parameters.is_object(), "the parameters of {name:?} must be a JSON Schema object");
        if parameters["type"].is_null() {
            parameters["type"] = "object".into();
        }
        let input = InputGrammar::parse(&function["format"])?;
        Ok(Self { name: name.into(), parameters, strict: function["strict"] == true || input.is_some(), input })
    }
}

/// Whether the schema admits every string and nothing else.
pub fn is_free_text(schema: &Value) -> bool {
    schema["type"] == "string" && other_keyword(schema, &["type"]).is_none()
}

/// A keyword of `schema` that may narrow it, and is not among `known`.
pub fn other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    let mut keywords = schema.as_object()?.keys().map(String::as_str);
    keywords.find(|keyword| !known.contains(keyword) && !ANNOTATIONS.contains(keyword) && !keyword.starts_with("x-"))
}
