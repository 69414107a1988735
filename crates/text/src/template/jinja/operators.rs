//! The operators `%` and `~`. MiniJinja's `%` formats no strings, and its `~` prints some values unlike Python. Neither
//! can be replaced, so a template's source is rewritten.

use std::collections::BTreeMap;

use minijinja::machinery::{Token, parse, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, State, Value};
use serde_json::Value as Json;

use super::arguments::invalid;

pub fn install(jinja: &mut Environment) {
    jinja.add_function("tokmill_percent", percent);
}

/// `a % b` becomes `tokmill_percent(a, b)`, and `a ~ b ~ c` becomes `(a)|string ~ (b)|string ~ (c)|string`.
pub fn rewrite(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let tree = parse(source, "default", syntax.clone())?;
    let tree = serde_json::to_value(tree).map_err(|error| invalid(error.to_string()))?;
    let mut insertions = BTreeMap::<usize, String>::new();
    enclose(&tree, None, &mut insertions);

    let mut rewritten = String::new();
    let mut done = 0;
    for token in tokenize(source, false, syntax.clone()) {
        let (token, span) = token?;
        let [start, end] = [span.start_offset, span.end_offset].map(|offset| offset as usize);
        rewritten += &source[done..start];
        rewritten.extend(insertions.remove(&start));
        rewritten += match token {
            Token::Mod => ",",
            Token::Tilde => ")|string ~ (",
            _ => &source[start..end],
        };
        rewritten.extend(insertions.remove(&end));
        done = end;
    }
    Ok(rewritten + &source[done..])
}

/// Notes the text that goes around each of the two operations, by its offset. `chain` is where the nearest `~`
/// operation around this node starts.
fn enclose(node: &Json, mut chain: Option<usize>, insertions: &mut BTreeMap<usize, String>) {
    let [operation, span] = [&node["inner"][0], &node["inner"][1]];
    let [start, end] = ["start_offset", "end_offset"].map(|key| span[key].as_u64().map(|offset| offset as usize));
    let texts = match operation["op"].as_str() {
        Some("Rem") => Some([" tokmill_percent(", ")"]),
        Some("Concat") if std::mem::replace(&mut chain, start) != start => Some([" (", ")|string "]),
        _ => None,
    };
    if let (Some([before, after]), Some(start), Some(end)) = (texts, start, end) {
        insertions.entry(start).or_default().push_str(before);
        insertions.entry(end).or_default().insert_str(0, after);
    }
    let members = node.as_object().into_iter().flat_map(|members| members.values());
    for child in node.as_array().into_iter().flatten().chain(members) {
        enclose(child, chain, insertions);
    }
}

fn percent(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    if left.kind() == ValueKind::String {
        let mut arguments = vec![left.clone()];
        match right.downcast_object_ref::<Tuple>() {
            Some(_) => arguments.extend(right.try_iter()?),
            None => arguments.push(right.clone()),
        }
        return state.apply_filter("format", &arguments);
    }
    if !right.is_true() {
        return Err(invalid("the divisor of % is zero"));
    }
    // The result has the divisor's sign.
    if left.is_integer() && right.is_integer() {
        let [left, right] = [i128::try_from(left.clone())?, i128::try_from(right.clone())?];
        let rest = left.wrapping_rem(right);
        return Ok(Value::from(if rest != 0 && (rest < 0) != (right < 0) { rest + right } else { rest }));
    }
    let [left, right] = [f64::try_from(left.clone())?, f64::try_from(right.clone())?];
    let rest = left % right;
    Ok(Value::from(if rest != 0.0 && (rest < 0.0) != (right < 0.0) { rest + right } else { rest.copysign(right) }))
}
