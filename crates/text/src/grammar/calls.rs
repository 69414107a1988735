//! Grammars of tool calls, laid out as each family's template shows them to the model.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::lark::{any_literal, check_size, literal, regex};
use super::parameters::{Parameter, bare_words, json_value, parameters, separated};
use super::schema::json_schema;
use super::spec::Calls;
use super::spelling::Spelling;
use super::{bare_keys, lark_pattern};
use crate::formats::{
    Body, CALL_PREFIX, INPUT, InputGrammar, KEY_TAGS, QUOTE, Tool, VALUE_ENDS, VALUE_TAGS, is_free_text,
};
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
    match format.body {
        Body::Keyed { .. } => rules += &(spelling.text_until("keyed_text", "ANY", VALUE_TAGS[1]) + "\n"),
        Body::BareKeys => rules += &bare_keys::shared_rules(&spelling),
        _ => {}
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
        Body::Keyed { gap } => format!("{} {}", literal(name), keyed_parameters(schema, gap, spelling)?),
        Body::BareKeys => {
            format!("{} {}", literal(&format!("{CALL_PREFIX}{name}")), bare_keys::arguments(rule, schema, spelling)?)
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
    let input_rule = format!("{rule}_input");
    match body {
        Body::Tagged => {
            let head = literal(&format!("<function={name}>\n<parameter={INPUT}>\n"));
            let terminal = rule.to_uppercase();
            return Ok(format!(
                "{head} {terminal} \"</function>\"\n{terminal}: ({} VALUE_END) & TEXT",
                regex(pattern)?
            ));
        }
        Body::Keyed { gap } => {
            let head = spelling.all(&[name, gap, KEY_TAGS[0], INPUT, KEY_TAGS[1], gap, VALUE_TAGS[0]]);
            let input = spelling.text_until(&input_rule, &regex(pattern)?, VALUE_TAGS[1]);
            return Ok(format!("{head} {input_rule} {}\n{input}", spelling.all(&[gap])));
        }
        Body::BareKeys => {
            let head = spelling.all(&[&format!("{CALL_PREFIX}{name}"), "{", &format!("{INPUT}:"), QUOTE]);
            let input = spelling.text_until(&input_rule, &regex(pattern)?, QUOTE);
            return Ok(format!("{head} {input_rule} \"}}\"\n{input}"));
        }
        Body::Json { .. } | Body::NameThenJson { .. } | Body::Python => {}
    }
    let string = json!({"type": "string", "pattern": format!("^(?:{pattern})$")});
    let schema =
        json!({"type": "object", "properties": {INPUT: string}, "required": [INPUT], "additionalProperties": false});
    call(body, rule, name, Some(&schema), spelling)
}

/// Python's arguments and the closing parenthesis.
fn keyword_arguments(rule: &str, schema: Option<&Value>) -> Result<String> {
    let Some(schema) = schema else {
        let argument = format!(r"/\w+=/ {}", json_schema(&json!({}))?);
        return Ok(format!("{rule}_0? \")\"\n{rule}_0: {argument} (\", \" {rule}_0)?"));
    };
    let mut arguments = Vec::new();
    let mut size = 0;
    for Parameter { name, schema: property, is_required } in parameters(schema, "pythonic")? {
        let is_word = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.+-".contains(c));
        ensure!(is_word, "the parameter {name:?} cannot be named in the pythonic format");
        let argument = format!("{} {}", literal(&format!("{name}=")), json_value(property, schema)?);
        size += argument.len();
        check_size("the schema", size)?;
        arguments.push((argument, is_required));
    }
    let (list, rules) = separated(rule, &arguments, r#"", ""#)?;
    Ok(format!("{list} \")\"{rules}"))
}

/// `keyed_text` is a bare value with its closing tag.
fn keyed_parameters(schema: Option<&Value>, gap: &str, spelling: &Spelling) -> Result<String> {
    let gap = if gap.is_empty() { String::new() } else { literal(gap) };
    let [key_open, key_close, open, close] =
        [KEY_TAGS[0], KEY_TAGS[1], VALUE_TAGS[0], VALUE_TAGS[1]].map(|tag| spelling.one(tag));
    let pair = |key: &str, value: &str| format!("({key_open} {key} {key_close} {gap} {open} {value} {gap})");
    let Some(schema) = schema else { return Ok(format!("{gap} {}*", pair(r"/[^<\n]+/", "keyed_text"))) };
    let mut text = gap.clone();
    for Parameter { name, schema: property, is_required } in parameters(schema, "GLM")? {
        ensure!(!name.contains('<') && name.trim() == name, "the parameter {name:?} cannot be named in the GLM format");
        let value = match bare_words(property) {
            _ if is_free_text(property) => "keyed_text".into(),
            Some(words) => format!("({}) {close}", any_literal(words.into_iter())),
            None => format!("{} {close}", json_value(property, schema)?),
        };
        text += &format!(" {}{}", pair(&literal(name), &value), if is_required { "" } else { "?" });
        check_size("the schema", text.len())?;
    }
    Ok(text)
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
    if let Some(words) = bare_words(property) {
        return Ok(format!("({}) {close}", any_literal(words.into_iter())));
    }
    Ok(format!("{} {close}", json_value(property, root)?))
}
