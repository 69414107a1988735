//! The filters that lay text out in lines and columns.

use minijinja::{Environment, Error, Value};

use super::arguments::{Arguments, bind, invalid, optional};
use super::printing::text;
use super::wrapping::Wrapper;
use crate::python;
use crate::template::limits::MAX_EXTRA_BYTES;

/// No template needs a wider indent, and each line of output repeats it.
const MAX_INDENT: usize = 64;

pub fn install(jinja: &mut Environment) {
    jinja.add_filter("indent", indent);
    jinja.add_filter("wordwrap", wordwrap);
    jinja.add_filter("center", |value: &Value, arguments: Arguments| {
        let [width] = bind(&arguments.into_values(), ["width"])?;
        pad("center", &text(value), optional(&width)?.unwrap_or(80), ' ')
    });
}

/// An indent given as a text or as a count of spaces.
pub fn indentation(width: &Value) -> String {
    width.as_str().map_or_else(|| " ".repeat(width.as_usize().unwrap_or(0).min(MAX_INDENT)), String::from)
}

pub fn check_added(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_EXTRA_BYTES {
        return Err(invalid(format!("laying a value out would add {bytes} bytes, the limit is {MAX_EXTRA_BYTES}")));
    }
    Ok(())
}

/// Python's method of this name: `ljust`, `rjust` or `center`.
pub fn pad(method: &str, text: &str, width: i64, fill: char) -> Result<String, Error> {
    let width = usize::try_from(width).unwrap_or(0);
    let missing = width.saturating_sub(text.chars().count());
    check_added(missing)?;
    let before = match method {
        "ljust" => 0,
        "rjust" => missing,
        _ if width % 2 == 1 => missing.div_ceil(2),
        _ => missing / 2,
    };
    let fill = fill.to_string();
    Ok([&fill.repeat(before), text, &fill.repeat(missing - before)].concat())
}

/// Jinja's keeps a final line end, and reads every kind of line end as a line feed.
fn indent(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let indent = optional(&width)?.map_or("    ".into(), indentation);
    let text = format!("{}\n", text(value));
    let lines = python::lines(&text, false);
    check_added(indent.len() * lines.len())?;
    let mut indented = String::new();
    for (index, line) in lines.into_iter().enumerate() {
        indented += if index > 0 { "\n" } else { "" };
        let is_indented = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        indented += if is_indented { &indent } else { "" };
        indented += line;
    }
    Ok(indented)
}

fn wordwrap(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [width, break_long_words, wrapstring, break_on_hyphens] =
        bind(&arguments.into_values(), ["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let wrapper = Wrapper {
        width: optional(&width)?.unwrap_or(79),
        breaks_long_words: break_long_words.is_undefined() || break_long_words.is_true(),
        breaks_on_hyphens: break_on_hyphens.is_undefined() || break_on_hyphens.is_true(),
    };
    if wrapper.width == 0 {
        return Err(invalid("the width of wordwrap must be at least 1"));
    }
    let mut lines = Vec::new();
    for paragraph in python::lines(&text(value), false) {
        let wrapped = wrapper.wrap(paragraph);
        lines.extend(if wrapped.is_empty() { vec![String::new()] } else { wrapped });
    }
    let line_end: &str = optional(&wrapstring)?.unwrap_or("\n");
    check_added(lines.len() * line_end.len())?;
    Ok(lines.join(line_end))
}

/// The sum of the depths of a value and of all within it.
pub fn total_depth(value: &serde_json::Value, depth: usize) -> usize {
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    let children = value.as_array().into_iter().flatten().chain(members);
    depth + children.map(|child| total_depth(child, depth + 1)).sum::<usize>()
}
