//! Writes a whole grammar in llguidance's dialect of Lark.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::lark::{MAX_VALUES, any_literal, check_size, check_text, regex};
use super::schema::json_schema;
use super::spec::{Constraint, Grammar};
use super::spelling::Spelling;
use super::{calls, channels, gbnf, structural_tag};
use crate::tokenizer::Tokenizer;

/// A schema with none of these at its top admits nearly any JSON, which is never what its sender meant.
const ROOT_KEYWORDS: [&str; 10] =
    ["type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"];

/// None if the grammar leaves the text free.
pub fn source(grammar: &Grammar, tokenizer: &Tokenizer) -> Result<Option<String>> {
    let answer = grammar.answer.as_deref().map(|answer| constraint(answer, tokenizer)).transpose()?;
    let rules = grammar.calls.as_ref().map(|calls| calls::rules(calls, tokenizer)).transpose()?;
    let is_at_header = grammar.reasoning_before().is_some_and(|reasoning| reasoning.format.in_channels);
    let calls = grammar.calls.as_ref();
    if calls.is_some_and(|calls| calls.format.in_channels) || is_at_header && answer.is_some() {
        let start = channels::start(answer.as_deref(), calls, is_at_header, &Spelling(tokenizer));
        return Ok(Some(start + &rules.unwrap_or_default()));
    }
    let Some((calls, rules)) = calls.zip(rules) else { return Ok(answer) };
    Ok(Some(match answer {
        Some(answer) => format!("{answer} | calls\n{rules}"),
        None if calls.among_text => format!("start: text_or_calls\n{rules}"),
        None => format!("start: calls\n{rules}"),
    }))
}

/// The grammar for a JSON constraint is one line, to which alternatives can be added.
fn constraint(constraint: &Constraint, tokenizer: &Tokenizer) -> Result<String> {
    match constraint {
        Constraint::Json(Value::String(text)) => {
            check_size("the schema", text.len())?;
            answer_schema(&serde_json::from_str(text).context("the schema is not valid JSON")?)
        }
        Constraint::Json(schema) => answer_schema(schema),
        Constraint::JsonObject => answer_schema(&json!({"type": "object"})),
        Constraint::Regex(pattern) => Ok(format!("start: {}", regex(pattern)?)),
        Constraint::StructuralTag(Value::String(text)) => {
            check_size("the structural tag", text.len())?;
            let tag = serde_json::from_str(text).context("the structural tag is not valid JSON")?;
            structural_tag::to_lark(&tag, tokenizer)
        }
        Constraint::StructuralTag(tag) => structural_tag::to_lark(tag, tokenizer),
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
