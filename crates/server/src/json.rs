//! JSON in and out: bodies parsed with errors that name the field, replies, and server-sent events.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{DeserializeOwned, Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::error::Category;
use serde_json::value::RawValue;

use crate::error::{ApiError, Result, require};
use crate::limits;

/// Errors quote the value at fault, which may be as long as the body.
const QUOTED_CHARS: usize = 400;

/// These are read as plain numbers, or are limited as they are read.
const TOKEN_LISTS: [&str; 3] = ["prompt", "tokens", "allowed_token_ids"];

/// The members of a body, still as text.
pub type Members<'a> = HashMap<String, &'a RawValue>;

/// Refuses a body that would take far more memory than its size once it is parsed: a value can be two bytes as text,
/// and hundreds as a tree.
pub fn members(body: &[u8]) -> Result<Members<'_>> {
    let members: Members = parse(body)?;
    let mut count = members.len();
    for (name, value) in members.iter().filter(|(name, _)| !TOKEN_LISTS.contains(&name.as_str())) {
        count += count_values(value.get());
        let (name, limit) = (shorten(name), limits::JSON_VALUES);
        require!(count <= limit, &name, "with {name}, the body has too many JSON values; the limit is {limit}");
    }
    Ok(members)
}

/// The values inside a JSON text. An empty list or object counts as holding one.
fn count_values(json: &str) -> usize {
    let (mut count, mut in_string) = (0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'[' | b'{' | b',' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

pub fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    // Serde would read an array as the fields in order.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(ApiError::bad_request("the body must be a JSON object"));
    }
    let malformed = |error| ApiError::bad_request(format!("the body is not valid JSON: {error}"));
    let mut reader = serde_json::Deserializer::from_slice(body);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let path = error.path().iter().next().map(|_| shorten(&error.path().to_string()));
        let error = error.into_inner();
        match (path, error.classify()) {
            (Some(path), _) if error.to_string().starts_with("recursion limit") => {
                let field = path.split(['.', '[']).next().unwrap_or_default();
                ApiError::invalid(field, format!("{field} is nested too deeply: the limit for a body is 127 levels"))
            }
            (Some(path), Category::Data) => ApiError::invalid(&path, format!("{path}: {}", shorten(&cause(&error)))),
            (None, Category::Data) => ApiError::bad_request(cause(&error)),
            _ => malformed(error),
        }
    })?;
    reader.end().map_err(malformed)?;
    Ok(value)
}

/// Without its place in the body, which in a batch would pass for a line of the file.
fn cause(error: &serde_json::Error) -> String {
    let place = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&place).into()
}

/// A numeric field. vLLM also takes `3.0`, `"3"` and `true` for one, so its clients send them.
pub fn number<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<Option<T>, D::Error> {
    let value = match Value::deserialize(deserializer)? {
        Value::String(text) => text.trim().parse().map_or(Value::String(text), Value::Number),
        Value::Bool(flag) => u8::from(flag).into(),
        value => value,
    };
    let whole = value.as_f64().filter(|&float| value.is_f64() && float as i64 as f64 == float);
    Option::deserialize(whole.map_or(value, |float| (float as i64).into())).map_err(D::Error::custom)
}

/// Keeps the two ends of a long text.
pub fn shorten(text: &str) -> String {
    if text.len() <= QUOTED_CHARS {
        return text.into();
    }
    let head = text.floor_char_boundary(QUOTED_CHARS / 2);
    let tail = text.ceil_char_boundary(text.len() - QUOTED_CHARS / 2);
    format!("{}...{}", &text[..head], &text[tail..])
}

pub fn write(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("a reply has only string and integer keys");
}

pub fn respond(value: &impl Serialize) -> Response {
    let mut body = Vec::new();
    write(&mut body, value);
    respond_with(body)
}

pub fn respond_with(json: Vec<u8>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

/// Appends an unnamed server-sent event. Compact JSON has no line break, so it is always one `data` line.
pub fn event(out: &mut Vec<u8>, write_data: impl FnOnce(&mut Vec<u8>)) {
    out.extend(b"data: ");
    write_data(out);
    out.extend(b"\n\n");
}

/// Appends a server-sent event that is named after its `type` member.
pub fn named_event(out: &mut Vec<u8>, data: &Value) {
    out.extend(b"event: ");
    out.extend(data["type"].as_str().unwrap_or_default().as_bytes());
    out.push(b'\n');
    event(out, |out| write(out, data));
}

/// A string, or a list. Unlike an untagged enum, it reports what is wrong with an item.
#[derive(Clone)]
pub enum TextOr<T> {
    Text(String),
    List(Vec<T>),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Shapes<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Shapes<T> {
            type Value = TextOr<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a list")
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(TextOr::Text(text.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(TextOr::List)
            }
        }
        deserializer.deserialize_any(Shapes(PhantomData))
    }
}
