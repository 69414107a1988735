//! Readers for the fields that clients write in more than one shape.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{DeserializeOwned, Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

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

/// A switch. vLLM also takes 0 and 1 for one, and words such as `"true"`.
pub fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<bool>, D::Error> {
    let word = match Value::deserialize(deserializer)? {
        Value::Null => return Ok(None),
        Value::String(text) => text.to_ascii_lowercase(),
        value => value.to_string(),
    };
    match word.as_str() {
        "true" | "1" | "1.0" | "yes" | "on" | "t" | "y" => Ok(Some(true)),
        "false" | "0" | "0.0" | "no" | "off" | "f" | "n" => Ok(Some(false)),
        _ => Err(D::Error::custom("expected true or false")),
    }
}

/// A limit, for which -1 means none.
pub fn limit<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    let given: Option<i64> = number(deserializer)?;
    let negative = |_| D::Error::custom("expected 0 or more, or -1 for no limit");
    given.filter(|&limit| limit != -1).map(usize::try_from).transpose().map_err(negative)
}

/// An object of [`number`]s. One that is `null` is left out.
pub fn numbers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<BTreeMap<String, f32>>, D::Error> {
    #[derive(Deserialize)]
    struct Entry(#[serde(deserialize_with = "number")] Option<f32>);
    let entries = Option::<BTreeMap<String, Entry>>::deserialize(deserializer)?;
    Ok(entries.map(|entries| entries.into_iter().filter_map(|(key, entry)| Some((key, entry.0?))).collect()))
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
