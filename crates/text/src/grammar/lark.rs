//! Writes constraints in llguidance's dialect of Lark, and holds them to their limits.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{Constraint, Grammar, gbnf, numbers};
use crate::Tokenizer;

/// For a schema, a list of choices, or the schemas of all the tools that can be called.
const MAX_BYTES: usize = 1 << 20;
/// For a regex or a grammar, which say far more with each byte.
const MAX_GRAMMAR_BYTES: usize = 64 << 10;
/// Levels of JSON. An object inside an object takes two.
const MAX_SCHEMA_DEPTH: usize = 100;
/// JSON values in one schema, or choices.
const MAX_VALUES: usize = 20_000;
/// In one object. The time to compile it grows with the square of this.
const MAX_PROPERTIES: usize = 1000;

/// What may stand between two JSON tokens: enough to pretty-print, and too little to stall in.
const JSON_WHITESPACE: &str = r" |\n[ \t]{0,40}";
/// A schema with none of these at its top admits nearly any JSON, which is never what its sender meant.
const ROOT_KEYWORDS: [&str; 10] =
    ["type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"];

/// None if the grammar leaves the text free.
pub fn source(grammar: &Grammar, tokenizer: &Tokenizer) -> Result<Option<String>> {
    let answer = grammar.answer.as_ref().map(constraint).transpose()?;
    let Some(calls) = &grammar.calls else { return Ok(answer) };
    let rules = calls.rules(tokenizer)?;
    Ok(Some(match answer {
        Some(answer) => format!("{answer} | calls\n{rules}"),
        None => format!("start: calls\n{rules}"),
    }))
}

/// The grammar for a JSON constraint is one line, to which alternatives can be added.
fn constraint(constraint: &Constraint) -> Result<String> {
    match constraint {
        Constraint::Json(Value::String(text)) => {
            check_size("the schema", text.len())?;
            answer_schema(&serde_json::from_str(text).context("the schema is not valid JSON")?)
        }
        Constraint::Json(schema) => answer_schema(schema),
        Constraint::JsonObject => answer_schema(&json!({"type": "object"})),
        Constraint::Regex(pattern) => {
            check_text("the regex", pattern)?;
            let escapes = pattern.len() - pattern.trim_end_matches('\\').len();
            ensure!(escapes % 2 == 0, "the regex ends with a lone backslash");
            Ok(format!("start: /{}/", llguidance::regex_to_lark(pattern, "dw")))
        }
        Constraint::Choice(choices) => {
            ensure!(!choices.is_empty(), "the list of choices is empty; give at least one");
            ensure!(choices.len() <= MAX_VALUES, "there are {} choices, the limit is {MAX_VALUES}", choices.len());
            check_size("the list of choices", choices.iter().map(String::len).sum())?;
            Ok(format!("start: CHOICE\nCHOICE: {}", any_literal(choices.iter().map(String::as_str))))
        }
        Constraint::Grammar(text) => {
            check_text("the grammar", text)?;
            if gbnf::is_gbnf(text) { gbnf::to_lark(text) } else { Ok(text.trim_start_matches('\u{feff}').into()) }
        }
    }
}

fn answer_schema(schema: &Value) -> Result<String> {
    let expression = json_schema(schema)?;
    ensure!(
        ROOT_KEYWORDS.iter().any(|keyword| schema.get(keyword).is_some()),
        "the schema is empty: its top level has none of {}; for any JSON object, use json_object",
        ROOT_KEYWORDS.join(", ")
    );
    Ok(format!("start: {expression}"))
}

/// An expression for the JSON values that `schema` admits.
pub fn json_schema(schema: &Value) -> Result<String> {
    ensure!(schema.is_object(), "a schema must be a JSON object");
    check_shape(schema, 1, &mut 0)?;
    let mut schema = schema.clone();
    numbers::fit(&mut schema)?;
    // This replaces any options that came with the schema, as one of them would skip unsupported keywords.
    schema["x-guidance"] = json!({"whitespace_pattern": JSON_WHITESPACE});
    let expression = format!("%json {schema}");
    check_size("the schema", expression.len())?;
    Ok(expression)
}

fn check_shape(value: &Value, depth: usize, values: &mut usize) -> Result<()> {
    *values += 1;
    ensure!(*values <= MAX_VALUES, "the schema has more than {MAX_VALUES} JSON values, the limit");
    let children: &mut dyn Iterator<Item = &Value> = match value {
        Value::Array(items) => &mut items.iter(),
        Value::Object(fields) => &mut fields.values(),
        _ => return Ok(()),
    };
    ensure!(depth <= MAX_SCHEMA_DEPTH, "the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep, the limit");
    check_properties(value)?;
    for child in children {
        check_shape(child, depth + 1, values)?;
    }
    Ok(())
}

pub fn check_properties(schema: &Value) -> Result<()> {
    let described = schema["properties"].as_object().map_or(0, Map::len);
    let count = described.max(schema["required"].as_array().map_or(0, Vec::len));
    ensure!(count <= MAX_PROPERTIES, "an object in the schema has {count} properties, the limit is {MAX_PROPERTIES}");
    Ok(())
}

pub fn check_size(what: &str, bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_BYTES, "{what} has {bytes} bytes, the limit is {MAX_BYTES}");
    Ok(())
}

fn check_text(what: &str, text: &str) -> Result<()> {
    match text.len() {
        0 => bail!("{what} is empty"),
        1..=MAX_GRAMMAR_BYTES => Ok(()),
        bytes => bail!("{what} has {bytes} bytes, the limit is {MAX_GRAMMAR_BYTES}"),
    }
}

/// Lark's strings are JSON's, but for DEL.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub fn any_literal<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    texts.map(literal).collect::<Vec<_>>().join(" | ")
}
