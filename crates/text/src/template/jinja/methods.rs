//! Python's methods that `pycompat` lacks or treats differently. transformers forbids those that change a value.

use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::arguments::{bind, invalid, optional};
use super::layout::{check_added, pad};
use crate::python;

pub fn call(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    if let Some(text) = value.as_str()
        && let Some(result) = of_string(text, name, args)?
    {
        return Ok(result);
    }
    match (value.kind(), name) {
        (ValueKind::Seq | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| invalid("the value is not in the list"))
        }
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}

fn of_string(text: &str, name: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match name {
        "strip" => text.trim_matches(python::stripped(from_args::<(_,)>(args)?.0)).into(),
        "lstrip" => text.trim_start_matches(python::stripped(from_args::<(_,)>(args)?.0)).into(),
        "rstrip" => text.trim_end_matches(python::stripped(from_args::<(_,)>(args)?.0)).into(),
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let (halves, absent) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = halves.map_or(absent, |(before, after)| [before, separator, after]);
            Tuple::from(parts.map(Value::from)).into()
        }
        "split" | "rsplit" => split(text, name == "rsplit", args)?,
        "splitlines" => {
            let [keepends] = bind(args, ["keepends"])?;
            python::lines(text, keepends.is_true()).into_iter().map(Value::from).collect()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => search(text, name, args)?,
        "ljust" | "rjust" | "center" => {
            let (width, fill): (i64, Option<char>) = from_args(args)?;
            pad(name, text, width, fill.unwrap_or(' '))?.into()
        }
        "zfill" => {
            let (width,): (i64,) = from_args(args)?;
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            format!("{sign}{}", pad("rjust", digits, width.saturating_sub(sign.len() as i64), '0')?).into()
        }
        "expandtabs" => {
            let [size] = bind(args, ["tabsize"])?;
            expand_tabs(text, optional(&size)?.unwrap_or(8))?.into()
        }
        "isidentifier" => (text.starts_with(|c: char| !c.is_numeric()) && text.chars().all(python::is_word)).into(),
        "title" => title(text).into(),
        "istitle" => (text.chars().any(is_cased) && title(text) == text).into(),
        "swapcase" => text.chars().map(|c| with_case(c, !c.is_uppercase())).collect::<String>().into(),
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        _ => return Ok(None),
    }))
}

fn split(text: &str, from_the_end: bool, args: &[Value]) -> Result<Value, Error> {
    let [separator, splits] = bind(args, ["sep", "maxsplit"])?;
    let splits = optional::<i64>(&splits)?.and_then(|splits| usize::try_from(splits).ok());
    let count = splits.map_or(usize::MAX, |splits| splits + 1);
    let mut parts: Vec<&str> = match optional::<&str>(&separator)? {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_the_end => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => split_at_spaces(text, from_the_end, count),
    };
    if from_the_end {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}

/// At most `count` parts, in the order in which they are found. The last keeps the spaces at its far end.
fn split_at_spaces(mut text: &str, from_the_end: bool, count: usize) -> Vec<&str> {
    let mut parts = Vec::new();
    loop {
        let halves;
        if from_the_end {
            text = text.trim_end_matches(python::is_space);
            halves = text.rsplit_once(python::is_space).map(|(rest, part)| (part, rest));
        } else {
            text = text.trim_start_matches(python::is_space);
            halves = text.split_once(python::is_space);
        }
        let Some((part, rest)) = halves.filter(|_| parts.len() + 1 < count) else { break };
        parts.push(part);
        text = rest;
    }
    parts.extend((!text.is_empty()).then_some(text));
    parts
}

/// The methods that look for something between two optional indices, which count characters.
fn search(text: &str, name: &str, args: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<isize>, Option<isize>) = from_args(args)?;
    let offset = |index: isize| match usize::try_from(index) {
        Ok(index) => text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset),
        Err(_) => text.char_indices().nth_back(index.unsigned_abs() - 1).map_or(0, |(offset, _)| offset),
    };
    let start = start.map_or(0, offset);
    let within = &text[start..end.map_or(text.len(), offset).max(start)];
    let string = |value: &Value| value.to_str().ok_or_else(|| invalid(format!("{name} looks for a string")));
    let found = match name {
        "startswith" | "endswith" => {
            let affixes: Vec<Value> =
                if wanted.kind() == ValueKind::Seq { wanted.try_iter()?.collect() } else { vec![wanted.clone()] };
            let affixes = affixes.iter().map(string).collect::<Result<Vec<_>, Error>>()?;
            let has =
                |affix: &str| if name == "endswith" { within.ends_with(affix) } else { within.starts_with(affix) };
            return Ok(affixes.iter().any(|affix| has(affix)).into());
        }
        "count" => return Ok(within.matches(&*string(wanted)?).count().into()),
        "find" | "index" => within.find(&*string(wanted)?),
        _ => within.rfind(&*string(wanted)?),
    };
    match found {
        Some(offset) => Ok(text[..start + offset].chars().count().into()),
        None if name.ends_with("find") => Ok(Value::from(-1)),
        None => Err(invalid("the substring is not found")),
    }
}

fn expand_tabs(text: &str, size: usize) -> Result<String, Error> {
    check_added(text.matches('\t').count().saturating_mul(size))?;
    let mut expanded = String::new();
    let mut column = 0;
    for c in text.chars() {
        if c == '\t' {
            expanded += &" ".repeat(size - column % size.max(1));
        } else {
            expanded.push(c);
        }
        column = if "\t\n\r".contains(c) { 0 } else { column + 1 };
    }
    Ok(expanded)
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

fn with_case(c: char, is_upper: bool) -> String {
    if is_upper { c.to_uppercase().collect() } else { c.to_lowercase().collect() }
}

/// Unlike in Jinja's filter, a word starts after any character that has no case, such as `_`.
fn title(text: &str) -> String {
    let before = std::iter::once(' ').chain(text.chars());
    text.chars().zip(before).map(|(c, before)| with_case(c, !is_cased(before))).collect()
}
