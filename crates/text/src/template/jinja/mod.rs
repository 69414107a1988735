//! Makes MiniJinja behave like the Jinja environment that transformers sets up.

mod arguments;
mod filters;
mod layout;
mod methods;
mod operators;
mod printing;
mod typescript;
mod wrapping;

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};
use minijinja_contrib::globals;
use regex::Regex;

use self::arguments::invalid;
pub use self::filters::VERBATIM;
use super::limits::FUEL;

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_debug(false);
    jinja.set_formatter(|out, _, value| Ok(out.write_str(&printing::text(value))?));
    jinja.set_unknown_method_callback(methods::call);
    jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_function("joiner", globals::joiner);
    jinja.add_filter("harmony_functions", typescript::functions);
    filters::install(&mut jinja);
    layout::install(&mut jinja);
    operators::install(&mut jinja);
    jinja.add_test("callable", is_callable);
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    Ok(jinja)
}

/// Jinja reads every line end as a line feed. A `generation` block marks text for training, and here only opens a
/// scope.
pub fn translate(jinja: &Environment, source: &str) -> Result<String, Error> {
    let generation = Regex::new(r"(\{%[-+]?[ \t\n]*(?:end)?)generation([ \t\n]*[-+]?%\})").expect("a fixed pattern");
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    operators::rewrite(&generation.replace_all(&source, "${1}with${2}"), jinja.syntax())
}

/// Jinja's undefined value can be called too. MiniJinja's macro is a mapping that only its printed form gives away.
fn is_callable(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Plain | ValueKind::Undefined => true,
        ValueKind::Map => value.to_string().starts_with("<macro "),
        _ => false,
    }
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("bad date format {format:?}")))?;
    Ok(text)
}
