//! The ways in which one call is written, without the markers around it.

use serde_json::{Value, json};

use crate::python;

/// How one call is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// `{"name": "f", KEY: {...}}`
    Json { key: &'static str },
    /// `BEFORE f BETWEEN {...}`, as in `f[ARGS]{...}`
    NameThenJson { before: &'static [&'static str], between: &'static [&'static str] },
    /// `<function=f><parameter=a>1</parameter></function>`, on several lines
    Tagged,
    /// `f<arg_key>a</arg_key><arg_value>1</arg_value>`, with `gap` after the name and after each closing tag
    Keyed { gap: &'static str },
    /// `f(a=1)`
    Python,
    /// `call:f{a:1,b:<|"|>x<|"|>}`
    BareKeys,
}

/// What ends a value of a [`Body::Tagged`]. The last two stand in where a model leaves the closing tag out.
pub const VALUE_ENDS: &[&str] = &["\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>"];
/// The tags of a [`Body::Keyed`].
pub const KEY_TAGS: [&str; 2] = ["<arg_key>", "</arg_key>"];
pub const VALUE_TAGS: [&str; 2] = ["<arg_value>", "</arg_value>"];
/// What stands before the name of a [`Body::BareKeys`], and on both sides of its strings, which have no escapes.
pub const CALL_PREFIX: &str = "call:";
pub const QUOTE: &str = "<|\"|>";

impl Body {
    /// Arguments that are a string are the text of a call that was cut short.
    pub(super) fn write(self, name: &str, arguments: &Value) -> String {
        let bare = |value: &Value| value.as_str().map_or_else(|| python::json(value), String::from);
        let each = |write: &dyn Fn(&str, &Value) -> String| match arguments.as_object() {
            Some(members) => members.iter().map(|(key, value)| write(key, value)).collect(),
            None => vec![bare(arguments)],
        };
        match self {
            Self::Json { key } => format!(r#"{{"name": {}, "{key}": {}}}"#, json!(name), bare(arguments)),
            Self::NameThenJson { before, between } => before.concat() + name + &between.concat() + &bare(arguments),
            Self::Tagged => {
                let parameters = each(&|key, value| format!("<parameter={key}>\n{}\n</parameter>\n", bare(value)));
                format!("<function={name}>\n{}</function>", parameters.concat())
            }
            Self::Keyed { gap } => {
                let ([key_open, key_close], [open, close]) = (KEY_TAGS, VALUE_TAGS);
                let pair = |key: &str, value: &Value| {
                    format!("{key_open}{key}{key_close}{gap}{open}{}{close}{gap}", bare(value))
                };
                format!("{name}{gap}{}", each(&pair).concat())
            }
            Self::BareKeys if arguments.is_object() => format!("{CALL_PREFIX}{name}{}", with_bare_keys(arguments)),
            Self::BareKeys => format!("{CALL_PREFIX}{name}{}", bare(arguments)),
            Self::Python => {
                format!("{name}({})", each(&|key, value| format!("{key}={}", python::json(value))).join(", "))
            }
        }
    }
}

/// Whether a key of a [`Body::BareKeys`] can do without quotes.
pub fn is_bare_key(key: &str) -> bool {
    !key.is_empty() && key.trim() == key && !key.contains([':', ',', '{', '}', '[', ']', '"', '\'', '<', '\n'])
}

fn with_bare_keys(value: &Value) -> String {
    let string = |text: &str| format!("{QUOTE}{text}{QUOTE}");
    let member = |(key, value): (&String, &Value)| {
        format!("{}:{}", if is_bare_key(key) { key.clone() } else { string(key) }, with_bare_keys(value))
    };
    match value {
        Value::String(text) => string(text),
        Value::Array(items) => format!("[{}]", items.iter().map(with_bare_keys).collect::<Vec<_>>().join(",")),
        Value::Object(members) => format!("{{{}}}", members.iter().map(member).collect::<Vec<_>>().join(",")),
        _ => python::json(value),
    }
}
