//! Grammars of tool calls, laid out as each family's template shows them to the model.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::lark::{any_literal, check_size, literal, regex};
use super::lark_pattern;
use super::schema::{check_properties, json_schema};
use super::spec::Calls;
use super::spelling::Spelling;
use crate::formats::{Body, INPUT, InputGrammar, Tool, VALUE_ENDS, is_free_text, other_keyword};
use crate::tokenizer::Tokenizer;

/// Lark rules, among which are `calls`, `list` for the calls without what starts them, and, if text may come first,
/// `text_or_calls`. A reply in channels gets the first and the last from [`super::channels`].
pub fn rules(calls: &Calls, tokenizer: &Tokenizer) -> Result<String> {
    let format = calls.format;
    let spelling = Spelling(tokenizer);
    let more = if calls.parallel { format!("({} call)*", spelling.all(format.separator)) } else { String::new() };
    let names: Vec<_> = (0..calls.tools.len()).map(|index| format!("tool{index}")).collect();
    let mut rules = format!("list: call {more} {}\ncall: {}\n", spelling.all(format.end), names.join(" | "));

    for (name, tool) in names.iter().zip(calls.tools.iter()) {
        let schema = (tool.strict || !calls.among_text).then_some(&tool.parameters);
        let call = match &tool.input {
            Some(input) => custom_call(format.body, name, &tool.name, input, &spelling),
            None => call(format.body, name, &tool.name, schema, &spelling),
        };
        rules += &format!("{name}: {}\n", call.with_context(|| format!("the tool {:?}", tool.name))?);
        check_size("the list of tools", rules.len())?;
    }
    if !format.in_channels {
        rules += &format!("calls: {} list\n", spelling.all(format.start));
        if calls.among_text {
            rules += &text_or_calls(calls, &spelling);
        }
    }
    let ends = any_literal(VALUE_ENDS.iter().copied());
    rules += "ANY: /(?s:.*)/\nVALUE_END: \"\\n</parameter>\\n\"\n";
    Ok(rules + &format!("TEXT: (ANY & ~(ANY ({ends}) ANY)) VALUE_END\n"))
}

/// The tool that a line of [`rules`] is about.
pub fn tool_of<'a>(calls: &'a Calls, line: &str) -> Option<&'a Tool> {
    calls.tools.get(line.strip_prefix("tool")?.split([':', '_']).next()?.parse::<usize>().ok()?)
}

/// Free text, in which a call can only be opened in a way that leads into the grammar.
fn text_or_calls(calls: &Calls, spelling: &Spelling) -> String {
    let format = calls.format;
    let (opener, after_opener) = match format.start {
        [first, rest @ ..] if format.openers.contains(first) => (Some(*first), rest),
        all => (format.openers.first().copied(), all),
    };
    let mut rules = format!("opened: {} list\n", spelling.all(after_opener));
    let mut alternatives = vec!["FREE?".to_owned()];

    // An opener that is a word may be just that.
    let reserved: Vec<_> = format.openers.iter().filter(|opener| !opener.starts_with(char::is_alphabetic)).collect();
    let mut free = "ANY".to_owned();
    if !reserved.is_empty() {
        free += &format!(" & ~(ANY ({}) ANY)", any_literal(reserved.iter().map(|opener| **opener)));
    }
    if format.opener_is_optional {
        let bare = if after_opener.contains(&"[") { r"/\s*\[/" } else { r#"/\s*\{\s*"name"/"# };
        free += &format!(" & ~({bare} ANY)");
        rules += &format!("bare: {} list\n", spelling.all(after_opener.strip_prefix(&[" "]).unwrap_or(after_opener)));
        alternatives.push("bare".into());
    }
    match opener.map(|opener| (opener, spelling.special(opener))) {
        Some((_, Some(token))) => alternatives.push(format!("FREE? {token} opened")),
        Some((opener, None)) if reserved.contains(&&opener) => {
            rules += &format!("head[lazy]: FREE {}\n", literal(opener));
            alternatives.push("head opened".into());
        }
        Some((opener, None)) => {
            rules += &format!("head[lazy]: FREE {}\n", literal(&format!("{opener}{}", after_opener.concat())));
            alternatives.push("head list".into());
        }
        None => {}
    }
    rules + &format!("text_or_calls: {}\nFREE: {free}\n", alternatives.join(" | "))
}

/// One call, and after a line end any rules that it needs, which are named after `rule`. Without a schema, it may have
/// any arguments.
fn call(body: Body, rule: &str, name: &str, schema: Option<&Value>, spelling: &Spelling) -> Result<String> {
    let object = || json_schema(schema.unwrap_or(&json!({"type": "object"})));
    Ok(match body {
        Body::Json { key } => {
            let head = format!(r#"{{"name": {}, "{key}": "#, json!(name));
            format!(r#"{} {} "}}""#, literal(&head), object()?)
        }
        Body::NameThenJson { before, between } => {
            format!("{} {} {} {}", spelling.all(before), literal(name), spelling.all(between), object()?)
        }
        Body::Tagged => {
            let any = || Ok(r#"("<parameter=" /[^>\n]+>\n/ TEXT)*"#.to_owned());
            let parameters = schema.map_or_else(any, tagged_parameters)?;
            format!(r#"{} {parameters} "</function>""#, literal(&format!("<function={name}>\n")))
        }
        Body::Python => format!("{} {}", literal(&format!("{name}(")), keyword_arguments(rule, schema)?),
    })
}

/// A call whose one string must match a grammar.
fn custom_call(body: Body, rule: &str, name: &str, input: &InputGrammar, spelling: &Spelling) -> Result<String> {
    let pattern = match input {
        InputGrammar::Regex(pattern) => pattern.strip_prefix('^').unwrap_or(pattern).to_owned(),
        InputGrammar::Lark(grammar) => lark_pattern::to_pattern(grammar)?,
    };
    let pattern = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\')).unwrap_or(&pattern);
    if body == Body::Tagged {
        let head = literal(&format!("<function={name}>\n<parameter={INPUT}>\n"));
        let terminal = rule.to_uppercase();
        return Ok(format!("{head} {terminal} \"</function>\"\n{terminal}: ({} VALUE_END) & TEXT", regex(pattern)?));
    }
    let string = json!({"type": "string", "pattern": format!("^(?:{pattern})$")});
    let schema =
        json!({"type": "object", "properties": {INPUT: string}, "required": [INPUT], "additionalProperties": false});
    call(body, rule, name, Some(&schema), spelling)
}

/// A parameter of a format that has no JSON object around its arguments, and so is enforced one parameter at a time.
struct Parameter<'a> {
    name: &'a str,
    schema: &'a Value,
    is_required: bool,
}

fn parameters<'a>(schema: &'a Value, format_name: &str) -> Result<Vec<Parameter<'a>>> {
    let enforced = ["type", "properties", "required", "additionalProperties"];
    if let Some(keyword) = other_keyword(schema, &enforced) {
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

/// Python's arguments and the closing parenthesis. Rule `RULE_N` is one or more arguments, from the Nth parameter on.
fn keyword_arguments(rule: &str, schema: Option<&Value>) -> Result<String> {
    let Some(schema) = schema else {
        let argument = format!(r"/\w+=/ {}", json_schema(&json!({}))?);
        return Ok(format!("{rule}_0? \")\"\n{rule}_0: {argument} (\", \" {rule}_0)?"));
    };
    let parameters = parameters(schema, "pythonic")?;
    let from = |index: usize, prefix: &str| match &parameters[index..] {
        [] => String::new(),
        rest if rest.iter().any(|parameter| parameter.is_required) => format!("{prefix} {rule}_{index}"),
        _ => format!("({prefix} {rule}_{index})?"),
    };
    let mut rules = format!("{} \")\"", from(0, ""));
    for (index, &Parameter { name, schema: property, is_required }) in parameters.iter().enumerate() {
        let is_word = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.+-".contains(c));
        ensure!(is_word, "the parameter {name:?} cannot be named in the pythonic format");
        let argument = format!("{} {}", literal(&format!("{name}=")), json_value(property, schema)?);
        rules += &format!("\n{rule}_{index}: {argument} {}", from(index + 1, r#"", ""#));
        if !is_required && index + 1 < parameters.len() {
            rules += &format!(" | {rule}_{}", index + 1);
        }
        check_size("the schema", rules.len())?;
    }
    Ok(rules)
}

fn tagged_parameters(schema: &Value) -> Result<String> {
    let mut text = String::new();
    for Parameter { name, schema: property, is_required } in parameters(schema, "qwen3_coder")? {
        ensure!(!name.contains(['>', '\n']), "the parameter {name:?} cannot be named in the qwen3_coder format");
        let value = tagged_value(property, schema)?;
        let repeat = if is_required { "" } else { "?" };
        text += &format!(" ({} {value}){repeat}", literal(&format!("<parameter={name}>\n")));
        check_size("the schema", text.len())?;
    }
    Ok(text)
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
    Ok(format!("{} {close}", json_value(property, root)?))
}

/// One property as JSON, with the definitions in `root` that it may refer to.
fn json_value(property: &Value, root: &Value) -> Result<String> {
    let mut alone = json!({"allOf": [if property.is_null() { &Value::Bool(true) } else { property }]});
    let text = alone.to_string();
    ensure!(!text.contains(r##""$ref":"#""##), "a $ref to the root cannot be enforced one parameter at a time");
    for key in ["$defs", "definitions"].into_iter().filter(|key| text.contains("$ref") && root.get(key).is_some()) {
        alone[key] = root[key].clone();
    }
    json_schema(&alone)
}
