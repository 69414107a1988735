//! A tool's name and schema.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

/// The keywords that can narrow a schema, in any draft of JSON Schema. Any other, known or not, only annotates.
const CONSTRAINTS: &str = "$ref $dynamicRef $recursiveRef type enum const allOf anyOf oneOf not if then else \
    multipleOf minimum maximum exclusiveMinimum exclusiveMaximum minLength maxLength pattern format \
    items prefixItems additionalItems unevaluatedItems contains minContains maxContains minItems maxItems uniqueItems \
    properties patternProperties additionalProperties unevaluatedProperties propertyNames required minProperties \
    maxProperties dependencies dependentRequired dependentSchemas";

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
    let mut keywords = schema.as_object()?.iter().map(|(keyword, value)| (keyword.as_str(), value));
    keywords.find(|(keyword, value)| !known.contains(keyword) && may_narrow(keyword, value)).map(|(keyword, _)| keyword)
}

fn may_narrow(keyword: &str, value: &Value) -> bool {
    match keyword {
        "minLength" | "minItems" | "minProperties" => *value != 0,
        "propertyNames" => *value != json!({"type": "string"}),
        _ => CONSTRAINTS.split_whitespace().any(|constraint| constraint == keyword),
    }
}
