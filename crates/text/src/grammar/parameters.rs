//! The parts of the grammars that enforce a call one parameter at a time.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::lark::check_size;
use super::schema::{check_properties, json_schema};
use crate::formats::other_keyword;

/// What can be enforced at the top of such a call's schema.
pub const OBJECT_KEYWORDS: [&str; 4] = ["type", "properties", "required", "additionalProperties"];

/// A parameter of a format that has no JSON object around its arguments, and so is enforced one parameter at a time.
pub struct Parameter<'a> {
    pub name: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

pub fn parameters<'a>(schema: &'a Value, format_name: &str) -> Result<Vec<Parameter<'a>>> {
    if let Some(keyword) = other_keyword(schema, &OBJECT_KEYWORDS) {
        bail!("{keyword} at the top of the parameters cannot be enforced in the {format_name} format");
    }
    check_properties(schema)?;
    let properties = &schema["properties"];
    let required: Vec<_> = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let described = properties.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    let undescribed = required.iter().copied().filter(|name| properties.get(name).is_none());
    let parameter = |name| Parameter { name, schema: &properties[name], is_required: required.contains(&name) };
    Ok(described.chain(undescribed).map(parameter).collect())
}

/// A list of arguments in their order, each given as Lark with whether it is required. Returns an expression, and
/// rules that each start with a line end. Rule `RULE_N` is one or more arguments, from the Nth on.
pub fn separated(rule: &str, arguments: &[(String, bool)], separator: &str) -> Result<(String, String)> {
    let from = |index: usize, prefix: &str| match &arguments[index..] {
        [] => String::new(),
        rest if rest.iter().any(|(_, is_required)| *is_required) => format!("{prefix} {rule}_{index}"),
        _ => format!("({prefix} {rule}_{index})?"),
    };
    let mut rules = String::new();
    for (index, (argument, is_required)) in arguments.iter().enumerate() {
        rules += &format!("\n{rule}_{index}: {argument} {}", from(index + 1, separator));
        if !is_required && index + 1 < arguments.len() {
            rules += &format!(" | {rule}_{}", index + 1);
        }
        check_size("the schema", rules.len())?;
    }
    Ok((from(0, ""), rules))
}

/// The members of an enum of strings that can be written bare.
pub fn bare_words(property: &Value) -> Option<Vec<&str>> {
    let words: Vec<_> = property["enum"].as_array()?.iter().map(Value::as_str).collect::<Option<_>>()?;
    let are_bare = !words.is_empty() && words.iter().all(|word| !word.contains(['"', '<']));
    (are_bare && other_keyword(property, &["type", "enum"]).is_none()).then_some(words)
}

/// One property as JSON, with the definitions in `root` that it may refer to.
pub fn json_value(property: &Value, root: &Value) -> Result<String> {
    let mut alone = json!({"allOf": [if property.is_null() { &Value::Bool(true) } else { property }]});
    let text = alone.to_string();
    ensure!(!text.contains(r##""$ref":"#""##), "a $ref to the root cannot be enforced one parameter at a time");
    for key in ["$defs", "definitions"].into_iter().filter(|key| text.contains("$ref") && root.get(key).is_some()) {
        alone[key] = root[key].clone();
    }
    json_schema(&alone)
}
