//! Values as Python prints them.

use std::borrow::Cow;

use minijinja::Value;
use minijinja::value::{Tuple, ValueKind};

use crate::python;

/// Python's `str`.
pub fn text(value: &Value) -> Cow<'_, str> {
    if let Some(text) = value.as_str() {
        return text.into();
    }
    let mut text = String::new();
    repr(value, &mut text);
    text.into()
}

/// The same, without a copy of what is a string already.
pub fn string(value: &Value) -> Value {
    if value.kind() == ValueKind::String { value.clone() } else { text(value).into() }
}

/// Python's `repr`. MiniJinja's differs in the exponents of floats, and in which characters it escapes.
fn repr(value: &Value, text: &mut String) {
    let is_map = value.kind() == ValueKind::Map;
    // A slice of a list, or a sum of two, is lazy.
    let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    if let Some(items) = value.try_iter().ok().filter(|_| is_map || is_list) {
        let (open, close) = match value.downcast_object_ref::<Tuple>() {
            Some(_) if value.len() == Some(1) => ("(", ",)"),
            Some(_) => ("(", ")"),
            None if is_map => ("{", "}"),
            None => ("[", "]"),
        };
        *text += open;
        for (index, item) in items.enumerate() {
            *text += if index > 0 { ", " } else { "" };
            repr(&item, text);
            if is_map {
                *text += ": ";
                repr(&value.get_item(&item).unwrap_or_default(), text);
            }
        }
        *text += close;
    } else if value.kind() == ValueKind::Number && !value.is_integer() {
        *text += &python::float(f64::try_from(value.clone()).unwrap_or_default());
    } else if let Some(string) = value.as_str() {
        *text += &python::string_repr(string);
    } else {
        *text += &value.to_string();
    }
}
