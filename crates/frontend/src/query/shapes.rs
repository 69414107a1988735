//! Readers for the fields that clients write in more than one shape.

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
