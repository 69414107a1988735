//! Fits a schema's keywords to llguidance, without admitting any value that the schema forbids.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

/// llguidance holds numbers in `f64`, and works ranges out in `i64`.
const MAX_BOUND: f64 = 9e18;

/// The values of `format` that llguidance enforces. JSON Schema makes any other an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

pub fn fit(schema: &mut Value) -> Result<()> {
    schema.as_array_mut().into_iter().flatten().try_for_each(fit)?;
    let Some(keywords) = schema.as_object_mut() else { return Ok(()) };
    fit_uuid_version(keywords);
    let idle: Vec<_> = keywords.keys().filter(|keyword| constrains_nothing(keyword, keywords)).cloned().collect();
    keywords.retain(|keyword, _| !idle.contains(keyword));

    for (keyword, member) in keywords {
        match keyword.as_str() {
            // Their keys are names, not keywords.
            "properties" | "patternProperties" | "$defs" | "definitions" => {
                member.as_object_mut().into_iter().flatten().try_for_each(|(_, schema)| fit(schema))?;
            }
            "const" | "enum" => check_exact(member)?,
            "default" | "examples" => {}
            "minimum" | "exclusiveMinimum" => narrow(member, true),
            "maximum" | "exclusiveMaximum" => narrow(member, false),
            _ => fit(member)?,
        }
    }
    Ok(())
}

/// Whether a keyword that llguidance would refuse only annotates, or has a value with which it forbids nothing.
fn constrains_nothing(keyword: &str, schema: &Map<String, Value>) -> bool {
    let value = &schema[keyword];
    let admits_all = *value == true || *value == json!({});
    match keyword {
        "deprecated" | "contentSchema" | "$vocabulary" => true,
        "format" => value.as_str().is_some_and(|format| !FORMATS.contains(&format)),
        "uniqueItems" => *value == false,
        "propertyNames" => admits_all || *value == json!({"type": "string"}),
        "unevaluatedProperties" | "unevaluatedItems" | "dependentRequired" | "dependentSchemas" | "dependencies" => {
            admits_all
        }
        "not" => *value == false,
        "if" => !schema.contains_key("then") && !schema.contains_key("else"),
        "then" | "else" => !schema.contains_key("if"),
        "minContains" | "maxContains" => !schema.contains_key("contains"),
        _ => false,
    }
}

/// Pydantic writes `uuid4` and its like, and checks the version when it reads the reply.
fn fit_uuid_version(schema: &mut Map<String, Value>) {
    let version = schema.get("format").and_then(|format| format.as_str()?.strip_prefix("uuid")?.parse::<u8>().ok());
    if let Some(version @ 1..=8) = version {
        let hex = "[0-9a-f]";
        let pattern = format!("^{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-[89ab]{hex}{{3}}-{hex}{{12}}$");
        schema.entry("pattern").or_insert(pattern.into());
    }
}

/// Moves a bound inwards until llguidance can hold it. A reply within less still follows the schema. Generated
/// schemas often bound a number by its type's range, which is too wide.
fn narrow(bound: &mut Value, is_lower: bool) {
    let Some(rounded) = bound.as_f64() else { return };
    let exact = bound.as_number().and_then(|number| number.as_i128());
    *bound = match (is_lower, exact) {
        (true, _) if rounded < -MAX_BOUND => json!(-MAX_BOUND),
        (false, _) if rounded > MAX_BOUND => json!(MAX_BOUND),
        (true, Some(exact)) if (rounded as i128) < exact => json!(rounded.next_up()),
        (false, Some(exact)) if (rounded as i128) > exact => json!(rounded.next_down()),
        _ => return,
    };
}

/// The reply would hold a rounded integer in place of the one that was listed.
fn check_exact(value: &Value) -> Result<()> {
    if let Some(integer) = value.as_number().and_then(|number| number.as_i128()) {
        ensure!(integer as f64 as i128 == integer, "{integer} in the schema is too large to enforce; make it a string");
    }
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    value.as_array().into_iter().flatten().chain(members).try_for_each(check_exact)
}
