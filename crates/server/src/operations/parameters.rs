//! The parameters of a control route, from its query and its JSON body alike.
//!
//! These routes abort requests and drop weights by default, so a name that is not known is refused, not ignored.

use serde_json::{Map, Value};
use tokmill_frontend::shorten;

use crate::http::error::{ApiError, Result, require};
use crate::http::json;

/// Every route takes it, since some clients name the model in all that they send.
pub const MODEL: &str = "model";

/// Each name with its value. A list gives its name once for each item, as a query does.
pub struct Parameters {
    values: Vec<(String, String)>,
    /// The request has no parameter but `model`, not even with `null`.
    pub is_empty: bool,
}

impl Parameters {
    pub fn read(query: Option<&str>, body: &[u8], known: &[&str]) -> Result<Self> {
        let check_name = |name: &str| {
            let takes = if known.is_empty() { "none".into() } else { known.join(", ") };
            let short = shorten(name);
            require!(
                name == MODEL || known.contains(&name),
                &short,
                "there is no parameter {short:?}; this route takes {takes}"
            );
            Ok(())
        };
        let pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes()).into_owned();
        let mut given: Vec<_> = pairs.map(|(name, value)| (name, Value::from(value))).collect();
        given.iter().try_for_each(|(name, _)| check_name(name))?;
        if !matches!(body.trim_ascii(), b"" | b"null") {
            json::members(body)?.keys().try_for_each(|name| check_name(name))?;
            given.extend(json::parse::<Map<String, Value>>(body)?);
        }
        let mut parameters = Self { values: Vec::new(), is_empty: given.iter().all(|(name, _)| name == MODEL) };
        for (name, value) in given {
            let items = if let Value::Array(items) = value { items } else { vec![value] };
            require!(!items.is_empty(), &name, "{name} is an empty list; give a value, or leave it out");
            for item in items {
                let text = match item {
                    Value::Null => continue,
                    Value::String(text) => text,
                    Value::Bool(_) | Value::Number(_) => item.to_string(),
                    _ => return Err(ApiError::invalid(&name, format!("{name} must be a string, number or boolean"))),
                };
                parameters.values.push((name.clone(), text));
            }
        }
        Ok(parameters)
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.values.iter().filter(move |(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    pub fn one(&self, name: &str) -> Result<Option<&str>> {
        let first = self.all(name).next();
        require!(self.all(name).all(|value| Some(value) == first), name, "{name} has several values; give one");
        Ok(first)
    }

    /// What the parameter's value stands for.
    pub fn choice<T: Copy>(&self, name: &str, meanings: &[(&str, T)]) -> Result<Option<T>> {
        self.one(name)?.map(|value| meaning(name, value, meanings)).transpose()
    }

    /// What each of its values stands for.
    pub fn choices<T: Copy>(&self, name: &str, meanings: &[(&str, T)]) -> Result<Vec<T>> {
        self.all(name).map(|value| meaning(name, value, meanings)).collect()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.choice(name, &[("true", true), ("false", false), ("1", true), ("0", false)])
    }
}

fn meaning<T: Copy>(name: &str, value: &str, meanings: &[(&str, T)]) -> Result<T> {
    let found = meanings.iter().find(|(word, _)| word.eq_ignore_ascii_case(value));
    found.map(|(_, meaning)| *meaning).ok_or_else(|| {
        let words: Vec<_> = meanings.iter().map(|(word, _)| *word).collect();
        ApiError::invalid(name, format!("{name} is {:?}; it must be one of {}", shorten(value), words.join(", ")))
    })
}
