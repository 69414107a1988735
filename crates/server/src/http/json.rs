//! Parses bodies, with errors that name the field.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::Deserialize;
use serde_json::error::Category;
use serde_json::value::RawValue;
use tokmill_frontend::shorten;

use super::error::{ApiError, Result};
use crate::limits;

/// These are read as plain numbers, or are limited as they are read.
const TOKEN_LISTS: [&str; 3] = ["prompt", "tokens", "allowed_token_ids"];

/// The members of a body, still as text.
pub type Members<'a> = HashMap<String, &'a RawValue>;

/// JavaScript cuts strings between the halves of a surrogate pair, and writes the half that is left as an escape. This
/// makes it U+FFFD, which is as long.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    const ESCAPE_LEN: usize = r"\ud800".len();
    /// An escaped backslash and a whole pair are matched so that their ends are not taken for a lone half.
    static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)\\\\|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:d[89a-f][0-9a-f]{2})")
            .expect("it is valid")
    });

    let mut start = 0;
    while let Some(found) = ESCAPES.find_at(json, start).map(|found| found.range()) {
        start = found.end;
        if found.len() == ESCAPE_LEN {
            json[found].copy_from_slice(br"\ufffd");
        }
    }
}

/// Refuses a body that would take far more memory than its size once it is parsed: a value can be two bytes as text,
/// and hundreds as a tree.
pub fn members(body: &[u8]) -> Result<Members<'_>> {
    members_with(body, &TOKEN_LISTS)
}

/// The same for a body whose lists of token ids have other names.
pub fn members_with<'a>(body: &'a [u8], token_lists: &[&str]) -> Result<Members<'a>> {
    let members: Members = parse(body)?;
    let count_in = |name: &str| members.get(name).map_or(0, |member| count_values(member.get().as_bytes()));
    // The whole body is counted, since a member whose name comes again is parsed too.
    let count = count_values(body) - token_lists.iter().map(|name| count_in(name)).sum::<usize>();
    if count > limits::JSON_VALUES {
        let counted = members.keys().filter(|name| !token_lists.contains(&name.as_str()));
        let largest = shorten(counted.max_by_key(|name| count_in(name)).map_or("prompt", String::as_str));
        let message = format!("with {largest}, the body has {count} JSON values; the limit is {}", limits::JSON_VALUES);
        return Err(ApiError::invalid(largest, message));
    }
    Ok(members)
}

/// The values inside a JSON text. An empty list or object counts as holding one.
fn count_values(json: &[u8]) -> usize {
    let (mut count, mut in_string) = (0, false);
    let mut bytes = json.iter();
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
