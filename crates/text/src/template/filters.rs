//! The filters in which MiniJinja differs from Jinja as transformers sets it up.

use minijinja::value::{Kwargs, Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use serde_json::Value as Json;

use super::limits::MAX_EXTRA_BYTES;
use crate::python::{self, JsonStyle};

/// The variable that holds a character which `tojson` must not escape.
pub const VERBATIM: &str = "tokmill_verbatim";

/// No template needs a wider indent, and each line of output repeats it.
const MAX_INDENT: usize = 64;

pub fn install(jinja: &mut Environment) {
    jinja.set_formatter(|out, _, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&string(value))?),
    });
    jinja.add_filter("string", string);
    jinja.add_filter("tojson", tojson);
    jinja.add_filter("indent", indent);
    jinja.add_filter("join", join);
    jinja.add_filter("escape", escape);
    jinja.add_filter("e", escape);
    jinja.add_filter("int", int);
    jinja.add_filter("float", float);
    jinja.add_filter("trim", |value: &Value, chars: Option<&str>| strip("strip", &string(value), chars).to_owned());
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Python's method of this name: `strip`, `lstrip` or `rstrip`.
pub fn strip<'a>(method: &str, text: &'a str, chars: Option<&str>) -> &'a str {
    let unwanted = |c| chars.map_or_else(|| python::is_space(c), |chars| chars.contains(c));
    match method {
        "lstrip" => text.trim_start_matches(unwanted),
        "rstrip" => text.trim_end_matches(unwanted),
        _ => text.trim_matches(unwanted),
    }
}

/// Python's `str`.
fn string(value: &Value) -> String {
    if value.is_undefined() || value.kind() == ValueKind::String {
        return value.to_string();
    }
    let mut text = String::new();
    repr(value, &mut text);
    text
}

/// Python's `repr`. MiniJinja's differs in the exponents of floats, and in which characters it escapes.
fn repr(value: &Value, text: &mut String) {
    let is_map = value.kind() == ValueKind::Map;
    let is_list = value.kind() == ValueKind::Seq && value.downcast_object_ref::<Tuple>().is_none();
    if let Some(items) = value.try_iter().ok().filter(|_| is_map || is_list) {
        text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.enumerate() {
            *text += if index > 0 { ", " } else { "" };
            repr(&item, text);
            if is_map {
                *text += ": ";
                repr(&value.get_item(&item).unwrap_or_default(), text);
            }
        }
        text.push(if is_map { '}' } else { ']' });
    } else if value.kind() == ValueKind::Number && !value.is_integer() {
        *text += &python::float(f64::try_from(value.clone()).unwrap_or_default());
    } else if let Some(string) = value.as_str() {
        *text += &python::string_repr(string);
    } else {
        *text += &value.to_string();
    }
}

fn join(items: &Value, separator: Option<&str>, options: Kwargs) -> Result<String, Error> {
    let attribute: Option<Value> = options.get("attribute")?;
    options.assert_all_used()?;
    let text = |item: Value| Ok(string(&attribute.as_ref().map_or(Ok(item.clone()), |key| item.get_item(key))?));
    let texts = items.try_iter()?.map(text).collect::<Result<Vec<_>, Error>>()?;
    Ok(texts.join(separator.unwrap_or_default()))
}

/// What is not a number gives 0, unless there is another default.
fn int(
    state: &State,
    value: &Value,
    default: Option<Value>,
    base: Option<u32>,
    options: Kwargs,
) -> Result<Value, Error> {
    let default = default.or(options.get("default")?).unwrap_or(0.into());
    filters::int(state, value, Some(default), base, options)
}

fn float(state: &State, value: &Value, default: Option<Value>, options: Kwargs) -> Result<Value, Error> {
    let default = default.or(options.get("default")?).unwrap_or(0.0.into());
    filters::float(state, value, Some(default), options)
}

fn escape(value: &Value) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    entities.into_iter().fold(string(value), |text, (c, entity)| text.replace(c, entity))
}

/// An indent given as a text or as a count of spaces.
fn indentation(width: &Value) -> String {
    width.as_str().map_or_else(|| " ".repeat(width.as_usize().unwrap_or(0).min(MAX_INDENT)), String::from)
}

fn check_indented(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_EXTRA_BYTES {
        return Err(invalid(format!("indenting a value would add {bytes} bytes, the limit is {MAX_EXTRA_BYTES}")));
    }
    Ok(())
}

/// Jinja's keeps a final line end, and reads every kind of line end as a line feed.
fn indent(
    value: &Value,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = width.or(options.get("width")?).map_or("    ".into(), |width| indentation(&width));
    let first = first.or(options.get("first")?).unwrap_or(false);
    let blank = blank.or(options.get("blank")?).unwrap_or(false);
    options.assert_all_used()?;

    let text = string(value).replace("\r\n", "\n");
    let line_ends = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    check_indented(indent.len() * text.matches(line_ends).count())?;
    let mut indented = String::new();
    for (index, line) in text.split(line_ends).enumerate() {
        indented += if index > 0 { "\n" } else { "" };
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        indented += if is_indented { &indent } else { "" };
        indented += line;
    }
    Ok(indented)
}

/// transformers' filter is Python's `json.dumps`.
fn tojson(state: &State, value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    if value.is_undefined() {
        return Err(invalid("an undefined value cannot be written as JSON"));
    }
    let mut json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    let option = |name| options.get::<Option<Value>>(name);
    let mut style = JsonStyle {
        ensure_ascii: ensure_ascii.or(option("ensure_ascii")?).is_some_and(|flag| flag.is_true()),
        verbatim: state.lookup(VERBATIM).and_then(|c| c.as_str()?.chars().next()),
        ..JsonStyle::default()
    };
    if let Some(indent) = option("indent")?.map(|width| indentation(&width)) {
        check_indented(indent.len() * total_depth(&json, 0))?;
        style.indent = Some(indent);
        style.comma = ",".into();
    }
    if let Some(pair) = option("separators")? {
        style.comma = pair.get_item_by_index(0)?.to_string();
        style.colon = pair.get_item_by_index(1)?.to_string();
    }
    if option("sort_keys")?.is_some_and(|flag| flag.is_true()) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(style.write(&json))
}

/// The sum of the depths of a value and of all within it.
fn total_depth(value: &Json, depth: usize) -> usize {
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    let children = value.as_array().into_iter().flatten().chain(members);
    depth + children.map(|child| total_depth(child, depth + 1)).sum::<usize>()
}
