//! Fits a schema's keywords to llguidance, without admitting any value that the schema forbids, but for the repeats
//! that [`super::sets`] prevents.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::patterns;
use crate::formats::other_keyword;
use crate::python::json_escaped;

/// llguidance holds numbers in `f64`, and works ranges out in `i64`.
const MAX_BOUND: f64 = 9e18;

/// The values of `format` that llguidance enforces. JSON Schema makes any other an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// A set of more possible members has too many subsets to list.
const MAX_SET_MEMBERS: usize = 8;
/// Some keywords are replaced by several copies of a part of the schema. This bounds all copies together.
const MAX_COPIED_BYTES: usize = 256 << 10;

/// The whole schema.
struct Root<'a> {
    /// As references see it.
    schema: &'a Value,
    copied_bytes: usize,
}

impl Root<'_> {
    fn copy(&mut self, bytes: usize, keyword: &str) -> Result<()> {
        self.copied_bytes += bytes;
        ensure!(self.copied_bytes <= MAX_COPIED_BYTES, "the schema's {keyword} has too many cases to enforce");
        Ok(())
    }
}

pub fn fitted(schema: &Value) -> Result<Value> {
    let mut fitted = schema.clone();
    fit(&mut fitted, &mut Root { schema, copied_bytes: 0 })?;
    Ok(fitted)
}

fn fit(schema: &mut Value, root: &mut Root) -> Result<()> {
    schema.as_array_mut().into_iter().flatten().try_for_each(|schema| fit(schema, root))?;
    // This is how zod writes a value that cannot occur.
    if schema.get("not").is_some_and(admits_all) {
        *schema = false.into();
    }
    let Some(keywords) = schema.as_object_mut() else { return Ok(()) };
    fit_uuid_version(keywords);
    fit_property_names(keywords, root)?;
    fit_unique_items(keywords, root)?;
    patterns::fit(keywords);
    let idle: Vec<_> = keywords.keys().filter(|keyword| constrains_nothing(keyword, keywords)).cloned().collect();
    keywords.retain(|keyword, _| !idle.contains(keyword));

    for (keyword, member) in keywords {
        match keyword.as_str() {
            // Their keys are names, not keywords.
            "properties" | "patternProperties" | "$defs" | "definitions" => {
                member.as_object_mut().into_iter().flatten().try_for_each(|(_, schema)| fit(schema, root))?;
            }
            "const" | "enum" => check_exact(member)?,
            "default" | "examples" => {}
            "minimum" | "exclusiveMinimum" => narrow(member, true),
            "maximum" | "exclusiveMaximum" => narrow(member, false),
            _ => fit(member, root)?,
        }
    }
    Ok(())
}

/// Whether a keyword that llguidance would refuse only annotates, or has a value with which it forbids nothing.
fn constrains_nothing(keyword: &str, schema: &Map<String, Value>) -> bool {
    let value = &schema[keyword];
    let admits_all = admits_all(value);
    match keyword {
        "deprecated" | "contentSchema" | "$vocabulary" => true,
        "format" => value.as_str().is_some_and(|format| !FORMATS.contains(&format)),
        "uniqueItems" => {
            *value == false || schema.get("maxItems").and_then(Value::as_u64).is_some_and(|most| most <= 1)
        }
        "propertyNames" | "unevaluatedProperties" | "unevaluatedItems" => admits_all,
        "dependentRequired" | "dependentSchemas" | "dependencies" => admits_all,
        "not" => *value == false,
        "if" => !schema.contains_key("then") && !schema.contains_key("else"),
        "then" | "else" => !schema.contains_key("if"),
        "minContains" | "maxContains" => !schema.contains_key("contains"),
        _ => false,
    }
}

fn admits_all(schema: &Value) -> bool {
    *schema == true || *schema == json!({})
}

/// Says in other keywords what `propertyNames` says of a record's keys, if it lists them, or gives one pattern, a format
/// that has one, or a range of lengths.
fn fit_property_names(schema: &mut Map<String, Value>, root: &mut Root) -> Result<()> {
    let Some(names) = schema.get("propertyNames").map(|names| resolve(names, root.schema)) else { return Ok(()) };
    let pattern = names["pattern"].as_str().map(String::from);
    let pattern = pattern.or_else(|| patterns::of_format(names["format"].as_str()?));
    // zod's pattern spells the format out.
    let format: &[&str] = if pattern.is_some() || !has_enforced_format(names) { &["format"] } else { &[] };
    let has_only = |keywords: &[&str]| other_keyword(names, &[&["type"], format, keywords].concat()).is_none();
    if names.is_object() && has_only(&[]) && pattern.is_none() && names.get("type").is_none_or(|it| it == "string") {
        schema.shift_remove("propertyNames");
        return Ok(());
    }
    let values = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
    let (keyword, members) = match (listed_values(names), pattern) {
        _ if schema.contains_key("properties") || schema.contains_key("patternProperties") => return Ok(()),
        (Some(listed), _) if has_only(&["enum"]) || has_only(&["const"]) => {
            root.copy(names.to_string().len() + listed.len() * values.to_string().len(), "propertyNames")?;
            let members: Value = listed.iter().filter_map(|name| Some((name.as_str()?, values.clone()))).collect();
            ("properties", members)
        }
        (_, Some(pattern)) if has_only(&["pattern"]) => {
            root.copy(pattern.len(), "propertyNames")?;
            ("patternProperties", json!({pattern: values}))
        }
        (_, None) if !has_only(&[]) && has_only(&["minLength", "maxLength"]) => {
            let least = names["minLength"].as_u64().unwrap_or(0);
            let most = names["maxLength"].as_u64().map_or(String::new(), |most| most.to_string());
            ("patternProperties", json!({format!("^(?s:.){{{least},{most}}}$"): values}))
        }
        _ => return Ok(()),
    };
    schema.shift_remove("propertyNames");
    schema.insert(keyword.into(), members);
    schema.insert("additionalProperties".into(), false.into());
    Ok(())
}

/// The items of a set that [`super::sets`] can keep apart.
#[derive(Clone, PartialEq)]
pub enum SetItems {
    /// Strings or integers, any of which can be made longer.
    Open,
    /// Different strings, none of which needs an escape.
    Listed(Vec<String>),
}

/// `None` for a set whose subsets can be listed, and for any other schema.
pub fn set_items(schema: &Map<String, Value>, root: &Value) -> Option<SetItems> {
    let items = items_of_set(schema, root)?;
    let has_only = |keywords: &[&str]| other_keyword(items, &[&["type"], keywords].concat()).is_none();
    if let Some(members) = items["enum"].as_array() {
        let plain = |member: &Value| member.as_str().filter(|text| json_escaped(text) == *text).map(String::from);
        let members: BTreeSet<String> = members.iter().map(plain).collect::<Option<_>>()?;
        let is_large = members.len() > MAX_SET_MEMBERS && has_only(&["enum"]);
        return is_large.then(|| SetItems::Listed(members.into_iter().collect()));
    }
    let is_negative = |bound: &str| items[bound].as_f64().is_some_and(|bound| bound < 0.0);
    let is_open = match items["type"].as_str()? {
        "string" => !has_enforced_format(items) && has_only(&["minLength", "format"]),
        "integer" if is_negative("minimum") || is_negative("exclusiveMinimum") => false,
        "integer" => has_only(&["minimum", "exclusiveMinimum"]),
        _ => false,
    };
    is_open.then_some(SetItems::Open)
}

fn items_of_set<'a>(schema: &'a Map<String, Value>, root: &'a Value) -> Option<&'a Value> {
    let is_set = schema.get("uniqueItems") == Some(&Value::Bool(true)) && !constrains_nothing("uniqueItems", schema);
    let is_plain = !schema.contains_key("prefixItems") && !schema.contains_key("enum");
    schema.get("items").filter(|_| is_set && is_plain).map(|items| resolve(items, root))
}

/// No grammar can keep items apart in general. A set of a few listed members becomes a choice among its subsets, each
/// in the order of the list. Some others are left to [`super::sets`].
fn fit_unique_items(schema: &mut Map<String, Value>, root: &mut Root) -> Result<()> {
    if let Some(items) = set_items(schema, root.schema) {
        schema.shift_remove("uniqueItems");
        if let SetItems::Listed(members) = items {
            let most = schema.get("maxItems").and_then(Value::as_u64).unwrap_or(u64::MAX);
            schema.insert("maxItems".into(), most.min(members.len() as u64).into());
        }
    }
    let Some(items) = items_of_set(schema, root.schema) else { return Ok(()) };
    let booleans = [false.into(), true.into()];
    let members = listed_values(items).or((items["type"] == "boolean").then_some(&booleans));
    let Some(members) = members.filter(|members| members.len() <= MAX_SET_MEMBERS) else { return Ok(()) };
    root.copy(json!(members).to_string().len() << members.len(), "uniqueItems")?;
    let mut subsets = vec![Vec::new()];
    for member in members {
        let without = subsets.iter().filter(|subset: &&Vec<Value>| !subset.contains(member));
        let with: Vec<_> = without.map(|subset| [subset, std::slice::from_ref(member)].concat()).collect();
        subsets.extend(with);
    }
    schema.shift_remove("uniqueItems");
    schema.insert("enum".into(), subsets.into());
    Ok(())
}

fn listed_values(schema: &Value) -> Option<&[Value]> {
    schema["enum"].as_array().map(Vec::as_slice).or(schema.get("const").map(std::slice::from_ref))
}

/// The schema that this one refers to, if that is all that it does.
fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let path = schema["$ref"].as_str().filter(|_| other_keyword(schema, &["$ref"]).is_none());
    path.and_then(|path| root.pointer(path.strip_prefix('#')?)).unwrap_or(schema)
}

fn has_enforced_format(schema: &Value) -> bool {
    schema["format"].as_str().is_some_and(|format| FORMATS.contains(&format) || patterns::of_format(format).is_some())
}

/// Pydantic writes `uuid4` and its like, and checks the version when it reads the reply.
fn fit_uuid_version(schema: &mut Map<String, Value>) {
    let format = schema.get("format").and_then(Value::as_str).filter(|format| !FORMATS.contains(format));
    if let Some(pattern) = format.and_then(patterns::of_format) {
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
