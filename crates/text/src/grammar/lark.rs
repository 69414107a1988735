//! The strings of llguidance's dialect of Lark, and the limits on a grammar's size.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

/// For a schema, a list of choices, or the schemas of all the tools that can be called.
const MAX_BYTES: usize = 1 << 20;
/// For a regex or a grammar, which say far more with each byte.
const MAX_GRAMMAR_BYTES: usize = 64 << 10;
/// JSON values in one schema, or choices.
pub const MAX_VALUES: usize = 20_000;

pub fn check_size(what: &str, bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_BYTES, "{what} has {bytes} bytes, the limit is {MAX_BYTES}");
    Ok(())
}

pub fn check_text(what: &str, text: &str) -> Result<()> {
    match text.len() {
        0 => bail!("{what} is empty"),
        1..=MAX_GRAMMAR_BYTES => Ok(()),
        bytes => bail!("{what} has {bytes} bytes, the limit is {MAX_GRAMMAR_BYTES}"),
    }
}

pub fn regex(pattern: &str) -> Result<String> {
    check_text("the regex", pattern)?;
    let escapes = pattern.len() - pattern.trim_end_matches('\\').len();
    ensure!(escapes.is_multiple_of(2), "the regex ends with a lone backslash");
    Ok(format!("/{}/", llguidance::regex_to_lark(pattern, "dw")))
}

/// Lark's strings are JSON's, but for DEL.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub fn any_literal<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    texts.map(literal).collect::<Vec<_>>().join(" | ")
}
