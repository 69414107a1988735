//! Rewrites the look-aheads in a schema's `pattern`, which llguidance lacks, where that can be done without admitting
//! a string that the pattern forbids.

use serde_json::{Map, Value, json};

/// How the pattern of every pydantic `Decimal` starts.
const DECIMAL: &str = r"^(?!^[-+.]*$)";

/// Patterns that pydantic and zod write, each with one that matches the same strings, or their usual spellings.
const KNOWN: [(&str, &str); 3] = [
    (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^[+-]?(\d+\.?\d*|\.\d+)$"),
    (
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$",
    ),
    (
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
        r"^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)(T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))?|T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))$",
    ),
];

/// For the formats that llguidance lacks, or that a record's keys often have.
pub fn of_format(format: &str) -> Option<String> {
    if format == "date" {
        let day = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
        let leap_year = r"\d\d(0[48]|[2468][048]|[13579][26])|2000";
        return Some(format!(r"^(\d{{4}}-({day})|({leap_year})-02-29)$"));
    }
    let version = match format.strip_prefix("uuid")? {
        "" => "[1-8]",
        version @ ("1" | "2" | "3" | "4" | "5" | "6" | "7" | "8") => version,
        _ => return None,
    };
    let hex = "[0-9a-f]";
    Some(format!("^{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-[89ab]{hex}{{3}}-{hex}{{12}}$"))
}

pub fn fit(schema: &mut Map<String, Value>) {
    // A `Decimal` with a limit on its digits may be written as a number instead.
    if let Some(Value::Array(options)) = schema.get_mut("anyOf")
        && options.iter().any(|option| option["type"] == "number")
    {
        let is_limited = |pattern: &str| pattern.starts_with(DECIMAL) && pattern != KNOWN[0].0;
        options.retain(|option| !option["pattern"].as_str().is_some_and(is_limited));
    }

    let Some(pattern) = schema.get("pattern").and_then(Value::as_str) else { return };
    if let Some((_, plain)) = KNOWN.iter().find(|(known, _)| *known == pattern) {
        schema.insert("pattern".into(), (*plain).into());
        return;
    }
    // A look-ahead at the very start is a second pattern that the string must match.
    let Some(mut rest) = pattern.strip_prefix('^').filter(|pattern| top_level(pattern).all(|(_, c)| c != '|')) else {
        return;
    };
    let mut others = Vec::new();
    while let Some(inside) = rest.strip_prefix("(?=") {
        let Some((end, _)) = top_level(inside).find(|&(_, c)| c == ')') else { return };
        let options = &inside[..end];
        let is_one = top_level(options).all(|(_, c)| c != '|');
        others.push(json!({"pattern": if is_one { format!("^{options}") } else { format!("^(?:{options})") }}));
        rest = &inside[end + 1..];
    }
    if others.is_empty() {
        return;
    }
    schema.insert("pattern".into(), format!("^{rest}").into());
    if let Value::Array(all) = schema.entry("allOf").or_insert(json!([])) {
        all.append(&mut others);
    }
}

/// The characters of a pattern that are not escaped, nor inside a class or a group.
fn top_level(pattern: &str) -> impl Iterator<Item = (usize, char)> {
    let mut depth = 0_usize;
    let mut in_class = false;
    let mut escaped = false;
    pattern.char_indices().filter(move |&(_, c)| {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            ']' if in_class => in_class = false,
            _ if in_class => {}
            '[' => in_class = true,
            '(' => depth += 1,
            ')' if depth > 0 => depth -= 1,
            _ => return depth == 0,
        }
        false
    })
}
