//! Prepares a JSON Schema for llguidance, and holds it to its limits.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::keywords;
use super::lark::{MAX_VALUES, check_size};

/// Levels of JSON. An object inside an object takes two.
const MAX_SCHEMA_DEPTH: usize = 100;
/// In one object. The time to compile it grows with the square of this.
const MAX_PROPERTIES: usize = 1000;

/// What may stand between two JSON tokens: enough to pretty-print, and too little to stall in.
const JSON_WHITESPACE: &str = r" |\n[ \t]{0,40}";

/// An expression for the JSON values that `schema` admits.
pub fn json_schema(schema: &Value) -> Result<String> {
    ensure!(schema.is_object(), "a schema must be a JSON object");
    check_shape(schema)?;
    let mut schema = keywords::fitted(schema)?;
    check_shape(&schema)?;
    ensure!(schema.is_object(), "no value can satisfy the schema");
    // This replaces any options that came with the schema, as one of them would skip unsupported keywords.
    schema["x-guidance"] = json!({"whitespace_pattern": JSON_WHITESPACE});
    let expression = format!("%json {schema}");
    check_size("the schema", expression.len())?;
    Ok(expression)
}

/// Bounds the depth and the size of a client's JSON.
pub fn check_shape(value: &Value) -> Result<()> {
    check_shape_from(value, 1, &mut 0)
}

fn check_shape_from(value: &Value, depth: usize, values: &mut usize) -> Result<()> {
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
        check_shape_from(child, depth + 1, values)?;
    }
    Ok(())
}

pub fn check_properties(schema: &Value) -> Result<()> {
    let described = schema["properties"].as_object().map_or(0, Map::len);
    let count = described.max(schema["required"].as_array().map_or(0, Vec::len));
    ensure!(count <= MAX_PROPERTIES, "an object in the schema has {count} properties, the limit is {MAX_PROPERTIES}");
    Ok(())
}
