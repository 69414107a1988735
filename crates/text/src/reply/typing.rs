//! Gives a type to a value in a format that writes strings bare. The text does not say whether `1` is a number or a
//! string, so the tool's schema decides.

use serde_json::Value;

use super::repair::repaired;
use crate::python;

/// How many schemas are looked at to learn a parameter's type, since references can loop.
const MAX_SCHEMAS: usize = 64;

/// The text as JSON if it is JSON of a type that the parameter can have, and otherwise as a string.
pub fn typed(text: String, parameter: &str, root: &Value) -> Value {
    let types = types(&root["properties"][parameter], root);
    // The template prints earlier calls' values as Python does. Text that may be a string is not taken for a slip.
    let is_nested = text.trim_start().starts_with(['[', '{']) && !types.is_empty() && !types.contains(&"string");
    let json = if is_nested { repaired(&text) } else { python::constant_as_json(text.trim()).into() };
    let Ok(value) = serde_json::from_str::<Value>(&json) else { return text.into() };
    if types.contains(&"string") && !types.contains(&type_of(&value)) { text.into() } else { value }
}

/// The types that a schema names, with `integer` as `number`.
fn types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let each = |value: Option<&'a Value>| match value {
        Some(Value::Array(list)) => list.as_slice(),
        Some(single) => std::slice::from_ref(single),
        None => &[],
    };
    let mut types = Vec::new();
    let mut schemas = vec![schema];
    for _ in 0..MAX_SCHEMAS {
        let Some(schema) = schemas.pop() else { break };
        let names = each(schema.get("type")).iter().filter_map(Value::as_str);
        types.extend(names.map(|name| if name == "integer" { "number" } else { name }));
        types.extend(each(schema.get("enum")).iter().chain(schema.get("const")).map(type_of));
        schemas.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|key| each(schema.get(key))));
        schemas.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
    }
    types
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
