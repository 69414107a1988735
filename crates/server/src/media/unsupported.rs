//! Refuses the fields with which OpenAI or vLLM would change the answer, and which we lack.

use serde_json::Value;

use crate::http::error::{Result, require};
use crate::http::json;

/// A field's name, the values that ask for nothing, and what to do instead. The name also stands for the members that a
/// form spells `name[member]` or `name.member`.
pub type Unsupported = (&'static str, &'static [&'static str], &'static str);

/// No neutral value is longer, so longer ones need not be parsed.
const NEUTRAL_BYTES: usize = 64;

/// `body` is a JSON object. A field that is null or empty is unset.
pub fn check(body: &[u8], unsupported: &[Unsupported]) -> Result<()> {
    check_members(&json::members(body)?, unsupported)
}

pub fn check_members(members: &json::Members, unsupported: &[Unsupported]) -> Result<()> {
    for &(name, neutral, remedy) in unsupported {
        let mut spellings = members.iter().filter(|(key, _)| key.split(['[', '.']).next() == Some(name));
        let asks_for_nothing = spellings.all(|(_, value)| is_neutral(value.get(), neutral));
        let problem = match neutral {
            [] => "is not supported".into(),
            _ => format!("can only be {}", neutral.join(" or ")),
        };
        require!(asks_for_nothing, name, "{name} {problem}; {remedy}");
    }
    Ok(())
}

fn is_neutral(value: &str, neutral: &[&str]) -> bool {
    if value.len() > NEUTRAL_BYTES {
        return false;
    }
    let text = match serde_json::from_str(value) {
        Ok(Value::Null) => return true,
        Ok(Value::Array(list)) => return list.is_empty(),
        Ok(Value::Object(members)) => return members.is_empty(),
        Ok(Value::String(text)) => text,
        _ => value.into(),
    };
    let number = |text: &str| if text == "false" { Some(0.0) } else { text.parse::<f64>().ok() };
    let is_same =
        |other: &&str| text.eq_ignore_ascii_case(other) || number(&text).is_some_and(|it| Some(it) == number(other));
    text.is_empty() || neutral.iter().any(is_same)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_is_refused_by_name_unless_its_value_asks_for_nothing() {
        let table: [Unsupported; 3] = [("lora", &[], "merge it"), ("scale", &["1"], ""), ("vad", &["false"], "")];
        let blamed = |body: Value| check(body.to_string().as_bytes(), &table).err().and_then(|error| error.param);
        for body in [
            json!({"lora": null, "scale": 1.0, "vad": false, "unknown": 3}),
            json!({"lora": {}, "scale": "1", "vad.enabled": "False"}),
            json!({"lora": "", "scale": [], "vad[enabled]": "0"}),
        ] {
            assert_eq!(blamed(body), None);
        }
        assert_eq!(blamed(json!({"lora": {"name": "a"}})).unwrap(), "lora");
        assert_eq!(blamed(json!({"scale": 2})).unwrap(), "scale");
        assert_eq!(blamed(json!({"vad[type]": "server_vad"})).unwrap(), "vad");
    }
}
