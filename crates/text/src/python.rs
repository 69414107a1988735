//! Values written as Python writes them, which is how models saw them in training.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// The options of `json.dumps`.
pub struct JsonStyle {
    pub indent: Option<String>,
    pub comma: String,
    pub colon: String,
    /// Escapes all but ASCII.
    pub ensure_ascii: bool,
    /// A character that is never escaped.
    pub verbatim: Option<char>,
}

impl Default for JsonStyle {
    fn default() -> Self {
        Self { indent: None, comma: ", ".into(), colon: ": ".into(), ensure_ascii: false, verbatim: None }
    }
}

/// JSON on one line, with a space after each comma and colon.
pub fn json(value: &Value) -> String {
    JsonStyle::default().write(value)
}

impl JsonStyle {
    pub fn write(&self, value: &Value) -> String {
        let mut text = String::new();
        self.value(value, 0, &mut text);
        text
    }

    fn value(&self, value: &Value, depth: usize, text: &mut String) {
        match value {
            Value::Array(items) => self.members(['[', ']'], items.iter().map(|item| (None, item)), depth, text),
            Value::Object(fields) => {
                self.members(['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)), depth, text);
            }
            Value::String(string) => self.string(string, text),
            Value::Number(number) if number.is_f64() => *text += &float(number.as_f64().unwrap_or_default()),
            plain => *text += &plain.to_string(),
        }
    }

    fn members<'a>(
        &self,
        [open, close]: [char; 2],
        members: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
        text: &mut String,
    ) {
        let count = members.len();
        text.push(open);
        for (index, (key, value)) in members.enumerate() {
            self.new_line(depth + 1, text);
            if let Some(key) = key {
                self.string(key, text);
                *text += &self.colon;
            }
            self.value(value, depth + 1, text);
            if index + 1 < count {
                *text += &self.comma;
            } else {
                self.new_line(depth, text);
            }
        }
        text.push(close);
    }

    fn new_line(&self, depth: usize, text: &mut String) {
        if let Some(indent) = &self.indent {
            text.push('\n');
            *text += &indent.repeat(depth);
        }
    }

    fn string(&self, string: &str, text: &mut String) {
        let quoted = Value::from(string).to_string();
        if !self.ensure_ascii {
            return text.push_str(&quoted);
        }
        for c in quoted.chars() {
            if c > '~' && Some(c) != self.verbatim {
                text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                text.push(c);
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

/// Python's `repr` of a string.
pub fn string_repr(text: &str) -> String {
    static ESCAPED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\\'\p{C}\p{Z}--\x20]").expect("a fixed pattern"));
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let inside = ESCAPED.replace_all(text, |found: &Captures| match found[0].chars().next().unwrap_or_default() {
        '\'' if quote == '"' => "'".to_owned(),
        c @ ('\\' | '\'' | '\n' | '\r' | '\t') => c.escape_default().to_string(),
        c @ ..='\u{ff}' => format!("\\x{:02x}", u32::from(c)),
        c @ ..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        c => format!("\\U{:08x}", u32::from(c)),
    });
    format!("{quote}{inside}{quote}")
}

/// Python counts four separator controls as whitespace too.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// What `strip` takes off with this argument.
pub fn stripped(chars: Option<&str>) -> impl Fn(char) -> bool {
    move |c| chars.map_or_else(|| is_space(c), |chars| chars.contains(c))
}

/// What `\w` matches.
pub fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Python's `splitlines`.
pub fn lines(mut text: &str, keep_ends: bool) -> Vec<&str> {
    let line_ends = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let mut lines = Vec::new();
    while !text.is_empty() {
        let (len, end) = text.match_indices(line_ends).next().unwrap_or((text.len(), ""));
        let whole = len + if text[len..].starts_with("\r\n") { 2 } else { end.len() };
        lines.push(&text[..if keep_ends { whole } else { len }]);
        text = &text[whole..];
    }
    lines
}

/// The inside of a JSON string.
pub fn json_escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// `True`, `False` or `None` as JSON spells it. Any other text stays as it is.
pub fn constant_as_json(text: &str) -> &str {
    match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    }
}
