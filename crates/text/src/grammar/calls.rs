//! Grammars that force tool calls, laid out as each family's template shows them to the model.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::lark::{any_literal, check_properties, check_size, json_schema, literal};
use crate::Tokenizer;
use crate::reply::{Tool, ToolFormat, VALUE_ENDS, is_free_text, other_keyword};

#[derive(Clone, Debug)]
pub struct Calls {
    pub format: ToolFormat,
    pub tools: Vec<Tool>,
    /// More than one call may follow.
    pub parallel: bool,
}

impl Calls {
    /// Lark rules, of which the first is `calls`.
    pub fn rules(&self, tokenizer: &Tokenizer) -> Result<String> {
        // No text matches a special token, so it is named by its id.
        let marker = |text: &str| match tokenizer.token_id(text).filter(|&token| tokenizer.is_special(token)) {
            Some(token) => format!("<[{token}]>"),
            None => literal(text),
        };
        let opener = marker(self.format.openers()[0]);
        let (before, each, separator, after) = match self.format {
            ToolFormat::Hermes | ToolFormat::Qwen3Coder => {
                (String::new(), format!(r#"{opener} "\n" call "\n" {}"#, marker("</tool_call>")), r#""\n""#, "")
            }
            ToolFormat::Llama3 => (String::new(), "call".into(), r#""; ""#, ""),
            ToolFormat::Granite | ToolFormat::Mistral => {
                (format!(r#"{opener} " "? "[""#), "call".into(), r#"", ""#, r#""]""#)
            }
            ToolFormat::MistralArgs => (String::new(), format!("{opener} call"), "", ""),
        };
        let more = if self.parallel { format!("({separator} {each})*") } else { String::new() };
        let names: Vec<_> = (0..self.tools.len()).map(|index| format!("tool{index}")).collect();
        let mut rules = format!("calls: {before} {each} {more} {after}\ncall: {}\n", names.join(" | "));

        for (name, tool) in names.iter().zip(&self.tools) {
            let call = self.call(tool, &marker("[ARGS]")).with_context(|| format!("the tool {:?}", tool.name))?;
            rules += &format!("{name}: {call}\n");
            check_size("the list of tools", rules.len())?;
        }
        let ends = any_literal(VALUE_ENDS.iter().copied());
        Ok(rules + &format!("ANY: /(?s:.*)/\nTEXT: (ANY & ~(ANY ({ends}) ANY)) \"\\n</parameter>\\n\"\n"))
    }

    /// The tool that a line of [`Self::rules`] is about.
    pub fn tool_of(&self, line: &str) -> Option<&Tool> {
        self.tools.get(line.strip_prefix("tool")?.split_once(':')?.0.parse::<usize>().ok()?)
    }

    fn call(&self, tool: &Tool, args_marker: &str) -> Result<String> {
        let in_object = |key: &str| -> Result<String> {
            let head = format!(r#"{{"name": {}, "{key}": "#, json!(tool.name));
            Ok(format!(r#"{} {} "}}""#, literal(&head), json_schema(&tool.parameters)?))
        };
        match self.format {
            ToolFormat::Hermes | ToolFormat::Granite | ToolFormat::Mistral => in_object("arguments"),
            ToolFormat::Llama3 => in_object("parameters"),
            ToolFormat::MistralArgs => {
                Ok(format!("{} {args_marker} {}", literal(&tool.name), json_schema(&tool.parameters)?))
            }
            ToolFormat::Qwen3Coder => tagged_call(tool),
        }
    }
}

/// Qwen3-Coder writes each parameter between tags of its own, so the schema is enforced one property at a time.
fn tagged_call(tool: &Tool) -> Result<String> {
    let schema = &tool.parameters;
    let enforced = ["type", "properties", "required", "additionalProperties"];
    if let Some(keyword) = other_keyword(schema, &enforced) {
        bail!("{keyword} at the top of the parameters cannot be enforced in the qwen3_coder format");
    }
    check_properties(schema)?;
    let none = Map::new();
    let properties = schema["properties"].as_object().unwrap_or(&none);
    let required: Vec<_> = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let undescribed = required.iter().copied().filter(|name| !properties.contains_key(*name));

    let mut call = literal(&format!("<function={}>\n", tool.name));
    for name in properties.keys().map(String::as_str).chain(undescribed) {
        ensure!(!name.contains(['>', '\n']), "the parameter {name:?} cannot be named in the qwen3_coder format");
        let value = tagged_value(&schema["properties"][name], schema)?;
        let repeat = if required.contains(&name) { "" } else { "?" };
        call += &format!(" ({} {value}){repeat}", literal(&format!("<parameter={name}>\n")));
        check_size("the schema", call.len())?;
    }
    Ok(call + r#" "</function>""#)
}

/// A value and its closing tag. Plain strings and their enums are bare, and everything else is JSON.
fn tagged_value(property: &Value, root: &Value) -> Result<String> {
    let close = r#""\n</parameter>\n""#;
    if is_free_text(property) {
        return Ok("TEXT".into());
    }
    let words =
        property["enum"].as_array().and_then(|words| words.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
    let is_bare = |word: &&str| !word.contains(['"', '<']);
    let words = words.filter(|words| !words.is_empty() && words.iter().all(is_bare));
    if let Some(words) = words.filter(|_| other_keyword(property, &["type", "enum"]).is_none()) {
        return Ok(format!("({}) {close}", any_literal(words.into_iter())));
    }
    let mut alone = json!({"allOf": [if property.is_null() { &Value::Bool(true) } else { property }]});
    let text = alone.to_string();
    ensure!(!text.contains(r##""$ref":"#""##), "a $ref to the root cannot be enforced in the qwen3_coder format");
    for key in ["$defs", "definitions"].into_iter().filter(|key| text.contains("$ref") && root.get(key).is_some()) {
        alone[key] = root[key].clone();
    }
    Ok(format!("{} {close}", json_schema(&alone)?))
}
