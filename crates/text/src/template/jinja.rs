//! Makes MiniJinja behave like the Jinja environment that transformers sets up.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{Environment, Error, State, Value};
use minijinja_contrib::pycompat;
use regex::Regex;

use super::filters::{self, invalid, strip};
use super::limits::FUEL;

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_debug(false);
    jinja.set_unknown_method_callback(method);
    jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    jinja.add_function("strftime_now", strftime_now);
    filters::install(&mut jinja);
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    Ok(jinja)
}

/// Jinja reads every line end as a line feed. A `generation` block marks text for training, and here only opens a
/// scope.
pub fn translate(source: &str) -> String {
    let generation = Regex::new(r"(\{%[-+]?[ \t\n]*(?:end)?)generation([ \t\n]*[-+]?%\})").expect("a fixed pattern");
    generation.replace_all(&source.replace("\r\n", "\n").replace('\r', "\n"), "${1}with${2}").into_owned()
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("bad date format {format:?}")))?;
    Ok(text)
}

/// Python's methods: those that `pycompat` lacks or treats differently, then its own.
fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name) {
        (Some(text), "strip" | "lstrip" | "rstrip") => {
            let (chars,) = from_args(args)?;
            Ok(strip(name, text, chars).into())
        }
        (Some(text), "removeprefix" | "removesuffix") => {
            let (affix,): (&str,) = from_args(args)?;
            let rest = if name == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) };
            Ok(rest.unwrap_or(text).into())
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(args)?;
            let (halves, absent) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = halves.map_or(absent, |(before, after)| [before, separator, after]);
            Ok(Tuple::from(parts.map(Value::from)).into())
        }
        (Some(text), "rsplit") => {
            let (separator, splits): (&str, Option<i64>) = from_args(args)?;
            let count = splits.and_then(|splits| usize::try_from(splits).ok()).map_or(usize::MAX, |splits| splits + 1);
            let parts: Vec<_> = text.rsplitn(count, separator).collect();
            Ok(parts.into_iter().rev().map(Value::from).collect())
        }
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}
