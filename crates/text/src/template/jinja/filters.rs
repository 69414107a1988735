//! The filters that MiniJinja lacks, or in which it differs from Jinja as transformers sets it up.

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, State, Value, filters};
use minijinja_contrib::filters as contrib;

use super::arguments::{Arguments, bind, invalid, optional, with_parameters};
use super::layout::{check_added, indentation, total_depth};
use super::printing::{string, text};
use crate::python::{self, JsonStyle};

/// The variable that holds a character which `tojson` must not escape.
pub const VERBATIM: &str = "tokmill_verbatim";

pub fn install(jinja: &mut Environment) {
    jinja.add_filter("string", string);
    jinja.add_filter("tojson", tojson);
    jinja.add_filter("join", join);
    jinja.add_filter("escape", escape);
    jinja.add_filter("e", escape);
    jinja.add_filter("forceescape", escape);
    jinja.add_filter("xmlattr", xmlattr);
    jinja.add_filter("default", default);
    jinja.add_filter("d", default);
    jinja.add_filter("format", format);
    jinja.add_filter("replace", replace);
    jinja.add_filter("int", int);
    jinja.add_filter("float", float);
    jinja.add_filter("trim", trim);
    jinja.add_filter("wordcount", wordcount);

    // These read any value as its text.
    for (name, filter) in [
        ("capitalize", Value::from_function(filters::capitalize)),
        ("lower", Value::from_function(filters::lower)),
        ("safe", Value::from_function(filters::safe)),
        ("striptags", Value::from_function(contrib::striptags)),
        ("title", Value::from_function(filters::title)),
        ("upper", Value::from_function(filters::upper)),
    ] {
        jinja.add_filter(name, move |state: &mut State, value: &Value| filter.call(state, &[string(value)]));
    }

    macro_rules! add {
        ($module:ident::$filter:ident, $names:expr, $positional:expr) => {
            let filter = with_parameters(Value::from_function($module::$filter), $names, $positional);
            jinja.add_filter(stringify!($filter), filter);
        };
    }
    add!(filters::batch, ["linecount", "fill_with"], 2);
    add!(filters::dictsort, ["case_sensitive", "by", "reverse"], 0);
    add!(filters::groupby, ["attribute", "default", "case_sensitive"], 1);
    add!(filters::max, ["case_sensitive", "attribute"], 0);
    add!(filters::min, ["case_sensitive", "attribute"], 0);
    add!(filters::slice, ["slices", "fill_with"], 2);
    add!(filters::sort, ["reverse", "case_sensitive", "attribute"], 0);
    add!(filters::unique, ["case_sensitive", "attribute"], 0);
    add!(contrib::filesizeformat, ["binary"], 1);
    add!(contrib::truncate, ["length", "killwords", "end", "leeway"], 0);
}

fn default(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [default, boolean] = bind(&arguments.into_values(), ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || boolean.is_true() && !value.is_true();
    Ok(match is_missing {
        true if default.is_undefined() => "".into(),
        true => default,
        false => value.clone(),
    })
}

/// MiniJinja's, but that it prints lists and mappings as Python does.
fn format(state: &mut State, pattern: &Value, mut arguments: Arguments) -> Result<Value, Error> {
    let pattern = string(pattern);
    if !text(&pattern).contains("%(") {
        for argument in arguments.iter_mut().filter(|argument| argument.as_object().is_some()) {
            *argument = string(argument).into();
        }
    }
    filters::format(state, &pattern, arguments)
}

fn replace(state: &mut State, value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [old, new, count] = bind(&arguments.into_values(), ["old", "new", "count"])?;
    string(value).call_method(state, "replace", &[string(&old), string(&new), count])
}

fn trim(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [chars] = bind(&arguments.into_values(), ["chars"])?;
    Ok(text(value).trim_matches(python::stripped(optional(&chars)?)).into())
}

fn wordcount(value: &Value) -> usize {
    text(value).split(|c| !python::is_word(c)).filter(|word| !word.is_empty()).count()
}

fn join(state: &mut State, items: &Value, arguments: Arguments) -> Result<String, Error> {
    let [separator, attribute] = bind(&arguments.into_values(), ["d", "attribute"])?;
    let mut items = items.clone();
    if !attribute.is_undefined() && !attribute.is_none() {
        items = state.apply_filter("map", &[items, Kwargs::from_iter([("attribute", attribute)]).into()])?;
    }
    let texts: Vec<String> = items.try_iter()?.map(|item| text(&item).into()).collect();
    let separator = text(&separator);
    check_added(texts.len() * separator.len())?;
    Ok(texts.join(&separator))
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
    filters::int(state, &trimmed(value), Some(default), base, options)
}

fn float(state: &State, value: &Value, default: Option<Value>, options: Kwargs) -> Result<Value, Error> {
    let default = default.or(options.get("default")?).unwrap_or(0.0.into());
    filters::float(state, &trimmed(value), Some(default), options)
}

fn trimmed(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim().into())
}

fn escape(value: &Value) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    entities.into_iter().fold(text(value).into(), |text, (c, entity)| text.replace(c, entity))
}

fn xmlattr(attributes: &Value, arguments: Arguments) -> Result<String, Error> {
    let [autospace] = bind(&arguments.into_values(), ["autospace"])?;
    let mut written = String::new();
    for name in attributes.try_iter()? {
        let value = attributes.get_item(&name)?;
        if value.is_none() || value.is_undefined() {
            continue;
        }
        if text(&name).contains(|c: char| c.is_ascii_whitespace() || "/>=".contains(c)) {
            return Err(invalid("the name of an attribute cannot have whitespace, `/`, `>` or `=`"));
        }
        written += if written.is_empty() && !optional(&autospace)?.unwrap_or(true) { "" } else { " " };
        written += &format!("{}=\"{}\"", escape(&name), escape(&value));
    }
    Ok(written)
}

/// transformers' filter is Python's `json.dumps`.
fn tojson(state: &State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&arguments.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    if value.is_undefined() {
        return Err(invalid("an undefined value cannot be written as JSON"));
    }
    let mut json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    let mut style = JsonStyle {
        ensure_ascii: ensure_ascii.is_true(),
        verbatim: state.lookup(VERBATIM).and_then(|c| c.as_str()?.chars().next()),
        ..JsonStyle::default()
    };
    if let Some(indent) = optional(&indent)?.map(indentation) {
        check_added(indent.len() * total_depth(&json, 0))?;
        style.indent = Some(indent);
        style.comma = ",".into();
    }
    if separators.is_true() {
        style.comma = separators.get_item_by_index(0)?.to_string();
        style.colon = separators.get_item_by_index(1)?.to_string();
    }
    if sort_keys.is_true() {
        json.sort_all_objects();
    }
    Ok(style.write(&json))
}
