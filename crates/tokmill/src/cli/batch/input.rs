//! Reads a batch's input: one request on each line.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::record;

pub const BOM: &[u8] = "\u{feff}".as_bytes();

/// A line of the input that is not blank.
pub struct Line<'a> {
    /// From 1, as editors count.
    pub number: usize,
    /// Without the white space around it.
    pub text: &'a [u8],
    pub custom_id: Option<String>,
    /// Of the request. A line that holds none has a digest of its number.
    pub digest: String,
    pub request: Result<Request<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with custom_id, method, url and body")]
pub struct Request<'a> {
    custom_id: String,
    method: Option<String>,
    pub url: String,
    #[serde(borrow)]
    pub body: &'a RawValue,
}

pub fn parse(input: &[u8]) -> Result<Vec<Line<'_>>> {
    ensure!(!input.starts_with(b"\xff\xfe") && !input.starts_with(b"\xfe\xff"), "it is UTF-16; save it as UTF-8");
    let is_array = serde_json::from_slice::<Vec<IgnoredAny>>(input.strip_prefix(BOM).unwrap_or(input)).is_ok();
    ensure!(!is_array, "it is one JSON array; put each request on a line of its own, as `jq -c '.[]'` does");

    let line_end = if input.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut first_use = HashMap::new();
    let mut lines = Vec::new();
    for (number, text) in (1_usize..).zip(input.split(|&byte| byte == line_end)) {
        // Files that were joined have a byte-order mark at the start of each.
        let text = text.strip_prefix(BOM).unwrap_or(text).trim_ascii();
        if text.is_empty() {
            continue;
        }
        let request = Request::parse(text).and_then(|request| {
            let first = *first_use.entry(request.custom_id.clone()).or_insert(number);
            ensure!(first == number, "its custom_id is that of line {first}; give each request its own");
            Ok(request)
        });
        let (custom_id, digest) = match &request {
            Ok(request) => (Some(request.custom_id.clone()), request.digest()),
            Err(_) => (custom_id_of_bad_line(text), record::request_digest(&[number.to_string().as_bytes()])),
        };
        lines.push(Line { number, text, custom_id, digest, request });
    }
    Ok(lines)
}

fn custom_id_of_bad_line(text: &[u8]) -> Option<String> {
    Some(serde_json::from_slice::<Value>(text).ok()?["custom_id"].as_str()?.into())
}

impl<'a> Request<'a> {
    fn parse(text: &'a [u8]) -> Result<Self> {
        // The parser sees one line, so its own line number would mislead.
        let request: Self = serde_json::from_slice(text).map_err(|error| {
            anyhow!("not a batch request: {}", error.to_string().replace("at line 1 column", "at column"))
        })?;
        let is_post = request.method.as_deref().is_none_or(|method| method.eq_ignore_ascii_case("POST"));
        ensure!(is_post, "method must be POST");
        Ok(request)
    }

    /// Spaces and escapes do not count. The order of the body's keys does, since it can reach the prompt or a grammar.
    fn digest(&self) -> String {
        let body = match serde_json::from_str::<Value>(self.body.get()) {
            Ok(body) => body.to_string(),
            Err(_) => self.body.get().into(),
        };
        let address = Value::from([self.custom_id.as_str(), self.url.as_str()]).to_string();
        record::request_digest(&[address.as_bytes(), body.as_bytes()])
    }

    /// The name that it asks for, if any.
    pub fn model(&self) -> Option<String> {
        serde_json::from_str(self.fields()?.get("model")?.get()).ok().filter(|name: &String| !name.is_empty())
    }

    /// Whether its prompt may have been cut to fit the context.
    pub fn asks_for_truncation(&self) -> bool {
        self.fields().is_some_and(|fields| fields.keys().any(|name| name.starts_with("truncat")))
    }

    /// The body. Under `--seed`, one that has no seed gets one made from that and its `custom_id`. The engine would use
    /// the order of arrival, which varies, and which starts again in a rerun and so would repeat the first run's seeds.
    pub fn seeded_body(&self, batch_seed: Option<u64>) -> Vec<u8> {
        let seeded = || {
            let key = [&batch_seed?.to_le_bytes()[..], self.custom_id.as_bytes()].concat();
            let seed = u64::from_le_bytes(*blake3::hash(&key).as_bytes().first_chunk()?);
            let seed = to_raw_value(&seed).ok()?;
            let mut fields = self.fields()?;
            // To vLLM's clients, -1 means no seed.
            if fields.get("seed").is_some_and(|own| !["null", "-1"].contains(&own.get())) {
                return None;
            }
            fields.insert("seed".into(), &seed);
            serde_json::to_vec(&fields).ok()
        };
        seeded().unwrap_or_else(|| self.body.get().into())
    }

    /// `None` if the body is no object.
    fn fields(&self) -> Option<BTreeMap<String, &RawValue>> {
        serde_json::from_str(self.body.get()).ok()
    }
}
