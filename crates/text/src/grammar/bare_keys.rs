//! The grammar of a call's arguments as Gemma 4 writes them. Plain strings, lists and objects are in its own notation.
//! Any other schema is enforced as JSON, which the parser reads too.

use anyhow::Result;
use serde_json::Value;

use super::lark::{any_literal, check_size, literal};
use super::parameters::{OBJECT_KEYWORDS, Parameter, bare_words, json_value, parameters, separated};
use super::schema::check_shape;
use super::spelling::Spelling;
use crate::formats::{QUOTE, is_bare_key, is_free_text, other_keyword};

/// Strings, and the values of a tool that is not held to its schema.
pub fn shared_rules(spelling: &Spelling) -> String {
    let text = spelling.text_until("quoted_text", "ANY", QUOTE);
    let quote = spelling.one(QUOTE);
    format!(
        r#"{text}
any_string: {quote} quoted_text
any_value: any_string | any_object | "[" (any_value ("," any_value)*)? "]" | SCALAR
any_object: "{{" (any_member ("," any_member)*)? "}}"
any_member: (/[^\s:,{{}}\[\]"'<]+:/ | any_string ":") any_value
SCALAR: /true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?/
"#
    )
}

/// An expression, and after a line end any rules that it needs, which are named after `rule`.
pub fn arguments(rule: &str, schema: Option<&Value>, spelling: &Spelling) -> Result<String> {
    let Some(root) = schema else { return Ok("any_object".into()) };
    check_shape(root)?;
    let mut writer = Writer { rule, root, quote: spelling.one(QUOTE), count: 0, rules: String::new() };
    Ok(writer.object(root)? + &writer.rules)
}

struct Writer<'a> {
    rule: &'a str,
    root: &'a Value,
    quote: String,
    /// Of the names that have been given out.
    count: usize,
    rules: String,
}

impl Writer<'_> {
    fn name(&mut self) -> String {
        self.count += 1;
        format!("{}_v{}", self.rule, self.count)
    }

    fn object(&mut self, schema: &Value) -> Result<String> {
        let mut parameters = parameters(schema, "gemma4")?;
        // The template shows the model every object in this order.
        parameters.sort_by_cached_key(|parameter| parameter.name.to_lowercase());
        let mut members = Vec::new();
        for Parameter { name, schema, is_required } in parameters {
            let key = if is_bare_key(name) { name.into() } else { Value::from(name).to_string() };
            members.push((format!("{} {}", literal(&format!("{key}:")), self.value(schema)?), is_required));
        }
        let (list, rules) = separated(&self.name(), &members, r#"",""#)?;
        self.rules += &rules;
        Ok(format!(r#""{{" {list} "}}""#))
    }

    /// The name of a rule.
    fn value(&mut self, schema: &Value) -> Result<String> {
        let has_only = |keywords: &[&str]| other_keyword(schema, keywords).is_none();
        let expression = if is_free_text(schema) {
            "any_string".into()
        } else if let Some(words) = bare_words(schema) {
            format!("{0} ({1}) {0}", self.quote, any_literal(words.into_iter()))
        } else if schema["type"] == "array" && schema["items"].is_object() && has_only(&["type", "items"]) {
            format!(r#""[" ({0} ("," {0})*)? "]""#, self.value(&schema["items"])?)
        } else if schema["type"] == "object" && is_closed(schema) && has_only(&OBJECT_KEYWORDS) {
            self.object(schema)?
        } else if let Some(options) = schema["anyOf"].as_array().filter(|it| !it.is_empty() && has_only(&["anyOf"])) {
            options.iter().map(|option| self.value(option)).collect::<Result<Vec<_>>>()?.join(" | ")
        } else {
            json_value(schema, self.root)?
        };
        let name = self.name();
        self.rules += &format!("\n{name}: {expression}");
        check_size("the schema", self.rules.len())?;
        Ok(name)
    }
}

/// Whether an object's listed properties are all that a reply needs.
fn is_closed(schema: &Value) -> bool {
    let has_properties = schema["properties"].as_object().is_some_and(|properties| !properties.is_empty());
    has_properties && schema.get("additionalProperties").is_none_or(|others| *others == false)
}
