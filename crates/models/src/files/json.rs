//! Typed fields of a JSON settings file, with errors that name the file and the field.

use std::fs;
use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokmill_program::TokenId;

/// A JSON object. A field that is `null` counts as absent.
#[derive(Clone, Default)]
pub struct Json {
    /// Where the object is, such as `config.json: rope_scaling.`; a key completes it.
    place: String,
    fields: Map<String, Value>,
}

impl Json {
    pub fn read(path: &Path) -> Result<Self> {
        let file = path.file_name().unwrap_or_default().display();
        Ok(Self { place: format!("{file}: "), fields: read(path, "a JSON object")? })
    }

    pub fn new(fields: Map<String, Value>) -> Self {
        Self { place: String::new(), fields }
    }

    /// The fields whose keys start with `prefix`, by the rest of their keys.
    pub fn within(fields: &Map<String, Value>, prefix: &str) -> Self {
        let inner = fields.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.into(), value.clone())));
        Self { place: prefix.into(), fields: inner.collect() }
    }

    pub fn fields_mut(&mut self) -> &mut Map<String, Value> {
        &mut self.fields
    }

    /// The file and the field, for a message.
    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.place)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// Gives a value to a field that is left out. One that is `null` stays so.
    pub fn set_default(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.entry(key).or_insert(value.into());
    }

    /// The same for each field of the object `defaults`.
    pub fn with_defaults(mut self, defaults: &Value) -> Self {
        defaults.as_object().into_iter().flatten().for_each(|(key, value)| self.set_default(key, value.clone()));
        self
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.insert(key.into(), value.into());
    }

    /// Lets the field `other`, if there is one, take the place of `key`.
    pub fn alias(&mut self, other: &str, key: &str) {
        if let Some(value) = self.fields.remove(other) {
            self.set(key, value);
        }
    }

    /// Whether a field is absent, or has this value. 1 and 1.0 are the same.
    fn is_neutral(&self, key: &str, neutral: &Value) -> bool {
        let is_same_number = |value: &Value| value.is_number() && value.as_f64() == neutral.as_f64();
        self.fields.get(key).is_none_or(|value| value.is_null() || value == neutral || is_same_number(value))
    }

    /// Refuses any other value than the one that is supported, which is also the default.
    pub fn expect(&self, key: &str, wanted: impl Into<Value>) -> Result<()> {
        let wanted = wanted.into();
        ensure!(self.is_neutral(key, &wanted), "{}, but only {wanted} is supported", self.statement(key));
        Ok(())
    }

    /// Names each field that has another value than in the object `neutral`.
    pub fn departures(&self, neutral: &Value) -> Vec<String> {
        let fields = neutral.as_object().into_iter().flatten();
        fields.filter(|(key, value)| !self.is_neutral(key, value)).map(|(key, _)| self.statement(key)).collect()
    }

    fn statement(&self, key: &str) -> String {
        format!("{} is {:.80}", self.name(key), self.fields[key].to_string())
    }

    /// An integer may be written as `4096.0`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.fields.get(key).unwrap_or(&Value::Null);
        let whole = value.as_f64().filter(|&float| float as i64 as f64 == float).map(|float| (float as i64).into());
        Option::<T>::deserialize(whole.as_ref().unwrap_or(value)).with_context(|| self.name(key))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("{} is missing", self.name(key)))
    }

    /// False when absent.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A positive count, small enough that the product of two cannot overflow.
    pub fn size(&self, key: &str) -> Result<usize> {
        Ok(self.require::<NonZeroU32>(key)?.get() as usize)
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        Ok(self.get::<NonZeroU32>(key)?.map(|size| size.get() as usize))
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        let number = self.require(key)?;
        ensure!(number > 0.0, "{} is {number}, but must be positive", self.name(key));
        Ok(number)
    }

    pub fn optional_positive(&self, key: &str) -> Result<Option<f64>> {
        self.get::<f64>(key)?.map(|_| self.positive(key)).transpose()
    }

    /// One id, a list of them, or none.
    pub fn ids(&self, key: &str) -> Result<Vec<TokenId>> {
        match self.fields.get(key) {
            Some(Value::Array(_)) => self.require(key),
            _ => Ok(Vec::from_iter(self.get(key)?)),
        }
    }

    pub fn require_object(&self, key: &str) -> Result<Json> {
        self.object(key)?.with_context(|| format!("{} is missing", self.name(key)))
    }

    /// A nested object. An empty one counts as absent.
    pub fn object(&self, key: &str) -> Result<Option<Json>> {
        let fields = self.get::<Map<_, _>>(key)?.filter(|fields| !fields.is_empty());
        Ok(fields.map(|fields| Json { place: format!("{}.", self.name(key)), fields }))
    }
}

/// A file that holds a list of objects.
pub fn json_list<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    read(path, "a JSON list of the objects that it should hold")
}

fn read<T: DeserializeOwned>(path: &Path, kind: &str) -> Result<T> {
    let file = path.file_name().unwrap_or_default().display();
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {file}"))?;
    serde_json::from_str(&tag_infinities(text.trim_start_matches('\u{feff}')))
        .with_context(|| format!("{file} is not {kind}"))
}

/// Python writes a bare `Infinity`, which is not JSON. This makes it the object that transformers now writes for it.
fn tag_infinities(text: &str) -> String {
    let mut tagged = String::new();
    let (mut is_in_string, mut is_escaped) = (false, false);
    for char in text.chars() {
        tagged.push(char);
        is_in_string ^= char == '"' && !is_escaped;
        is_escaped = char == '\\' && !is_escaped;
        if !is_in_string && let Some(before) = tagged.strip_suffix("Infinity") {
            tagged.truncate(before.len());
            tagged.push_str(r#"{"__float__": "Infinity"}"#);
        }
    }
    tagged
}
