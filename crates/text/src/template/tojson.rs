//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use minijinja::value::Kwargs;
use minijinja::{Error, Value};
use serde_json::Value as Json;

use super::jinja::invalid;

/// No template needs a wider indent, and each line of output repeats it.
const MAX_INDENT: usize = 64;

pub fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    if value.is_undefined() {
        return Err(invalid("an undefined value cannot be written as JSON"));
    }
    let option = |name| options.get::<Option<Value>>(name);
    let indent = option("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let (comma, colon) = match option("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = ensure_ascii.or(option("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let mut json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if option("sort_keys")?.is_some_and(|flag| flag.is_true()) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;

    let mut writer = Writer { indent, comma, colon, ensure_ascii, text: String::new() };
    writer.value(&json, 0);
    Ok(writer.text)
}

struct Writer {
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    text: String,
}

impl Writer {
    fn value(&mut self, value: &Json, depth: usize) {
        match value {
            Json::Array(items) => self.members('[', ']', items.iter().map(|item| (None, item)), depth),
            Json::Object(fields) => self.members('{', '}', fields.iter().map(|(key, item)| (Some(key), item)), depth),
            Json::String(text) => self.string(text),
            Json::Number(number) if number.is_f64() => self.text += &float(number.as_f64().unwrap_or_default()),
            plain => self.text += &plain.to_string(),
        }
    }

    fn members<'a>(
        &mut self,
        open: char,
        close: char,
        members: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Json)>,
        depth: usize,
    ) {
        let count = members.len();
        self.text.push(open);
        for (index, (key, value)) in members.enumerate() {
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.text += &self.colon;
            }
            self.value(value, depth + 1);
            if index + 1 < count {
                self.text += &self.comma;
            } else {
                self.new_line(depth);
            }
        }
        self.text.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for c in Json::from(text).to_string().chars() {
            if self.ensure_ascii && c > '~' {
                self.text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(c);
            }
        }
    }
}

/// Rust's debug form switches to an exponent where Python does, but Python gives it a sign and two digits.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
