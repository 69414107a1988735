//! Cuts llguidance's errors down to what a client can act on.

use anyhow::{Error, anyhow};

use super::spec::{Constraint, Grammar};
use super::{calls, gbnf};

/// An error can quote a whole pattern.
const MAX_CHARS: usize = 400;

const SET_ADVICE: &str = "; uniqueItems is enforced only on free strings, an enum, and integers with no maximum and no \
                          negative minimum, so make this set a list";

/// Why `source`, the Lark for `grammar`, did not compile. A place in it is given only if the client wrote it.
pub fn refusal(error: &Error, source: &str, grammar: &Grammar) -> Error {
    let text = cause(error);
    let (line, unplaced) = split_place(&text).unzip();
    let tool = line.and_then(|line| calls::tool_of(grammar.calls.as_ref()?, source.lines().nth(line.checked_sub(1)?)?));
    let subject = tool.map_or("the constraint".into(), |tool| format!("the tool {:?}", tool.name));
    let wrote_lark = matches!(grammar.answer.as_deref(), Some(Constraint::Grammar(text)) if !gbnf::is_gbnf(text));
    let advice = if text.contains("uniqueItems") && !wrote_lark { SET_ADVICE } else { "" };
    anyhow!("{subject} cannot be used: {}{advice}", unplaced.filter(|_| !wrote_lark).unwrap_or(&text))
}

/// Why a reply could not go on.
pub fn stuck(error: Error) -> Error {
    anyhow!("the constraint could not be followed: {}", cause(&error))
}

/// The error without its listing of the grammar, its backtrace, or advice on options that a client cannot set.
fn cause(error: &Error) -> String {
    let text = error.to_string();
    let is_listing = |line: &str| line.split_once(" |").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok());
    let lines: Vec<_> = text.lines().take_while(|line| !is_listing(line) && !line.starts_with('<')).collect();
    let text = lines.join("\n").replace("NoExtensionBias", "no text can satisfy it");
    text.split(" Enable 'coerce_one_of'").next().unwrap_or_default().trim().chars().take(MAX_CHARS).collect()
}

/// Splits `at 4(8): message` into its line and its message.
fn split_place(text: &str) -> Option<(usize, &str)> {
    let (place, message) = text.strip_prefix("at ")?.split_once("): ")?;
    Some((place.split_once('(')?.0.parse().ok()?, message))
}
