//! One line of a batch's output, in every version of the format. docs/cli.md describes them.
//!
//! A record has OpenAI's keys and no others. What made it is spelled in its `id`, which is opaque to OpenAI's clients.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tokmill_server::ApiError;

const ID_PREFIX: &str = "batch_req_";
const VERSION: u32 = 2;

/// How every record that we write starts.
pub const OPENING: &[u8] = br#"{"id":"batch_req_"#;

/// All that shapes an answer, apart from its request.
#[derive(Clone, Debug, PartialEq)]
pub struct Fingerprint {
    /// A digest of the files of weights.
    pub weights: String,
    /// A digest of the model's other files: configs, tokenizer and templates.
    pub settings: String,
    /// A digest of the flags that shape answers, the files that they name, and the platform.
    pub flags: String,
    /// The longest sequence that the engine took. It can vary with the memory that is free.
    pub context: usize,
}

/// What an earlier run wrote, without the answer itself.
pub struct Record {
    pub custom_id: Option<String>,
    pub request_digest: String,
    /// Version 1 has none.
    pub fingerprint: Option<Fingerprint>,
    /// False for a failure.
    pub is_answer: bool,
    /// The name in the answer's body.
    pub model: Option<String>,
    /// At least as many as the answer's longest sequence has.
    pub tokens: u64,
}

pub fn request_digest(parts: &[&[u8]]) -> String {
    blake3::hash(&parts.join(&b'\n')).to_hex()[..32].into()
}

/// Version 1 hashed `MODEL` as it was typed, and the line's text.
pub fn version_1_digest(model_argument: &str, line: &[u8]) -> String {
    request_digest(&[model_argument.as_bytes(), line])
}

#[derive(Serialize, Deserialize)]
struct Wire<Body> {
    id: String,
    custom_id: Option<String>,
    response: Response<Body>,
    error: Option<Value>,
}

#[derive(Serialize, Deserialize)]
struct Response<Body> {
    status_code: u16,
    request_id: String,
    body: Body,
}

/// The part of a body that a rerun looks at.
#[derive(Deserialize)]
struct Summary {
    model: Option<String>,
    #[serde(default)]
    usage: Value,
}

/// A whole line, with its line end.
pub fn write(
    custom_id: Option<String>,
    request_digest: &str,
    fingerprint: &Fingerprint,
    answer: Result<Vec<u8>, ApiError>,
) -> Result<Vec<u8>> {
    let Fingerprint { weights, settings, flags, context } = fingerprint;
    let id = format!("{ID_PREFIX}v{VERSION}_{request_digest}_{weights}_{settings}_{flags}_{context}");
    let (status_code, body, error) = match answer {
        Ok(body) => (200, RawValue::from_string(String::from_utf8(body)?)?, None),
        Err(error) => {
            let body = error.openai();
            (error.status.as_u16(), to_raw_value(&body)?, Some(body["error"].clone()))
        }
    };
    let response = Response { status_code, request_id: format!("{ID_PREFIX}{request_digest}"), body };
    let mut line = serde_json::to_vec(&Wire { id, custom_id, response, error })?;
    line.push(b'\n');
    Ok(line)
}

impl Record {
    /// `None` if the text is not a whole record. It is an error if a later release wrote it.
    pub fn parse(text: &[u8]) -> Result<Option<Self>> {
        let Ok(wire) = serde_json::from_slice::<Wire<Summary>>(text) else { return Ok(None) };
        let Some(id) = wire.id.strip_prefix(ID_PREFIX) else { return Ok(None) };
        let parts: Vec<&str> = id.split('_').collect();
        let version = parts[0].strip_prefix('v').and_then(|number| number.parse::<u32>().ok());
        let (request_digest, fingerprint) = match (version, &parts[..]) {
            (None, &[request]) => (request, None),
            (Some(VERSION), &[_, request, weights, settings, flags, context]) => {
                let Ok(context) = context.parse() else { return Ok(None) };
                let [weights, settings, flags] = [weights, settings, flags].map(String::from);
                (request, Some(Fingerprint { weights, settings, flags, context }))
            }
            (Some(later), _) if later > VERSION => {
                bail!("a later release wrote it, in version {later} of the format, and this one reads up to {VERSION}")
            }
            _ => return Ok(None),
        };
        Ok(Some(Self {
            custom_id: wire.custom_id,
            request_digest: request_digest.into(),
            fingerprint,
            is_answer: wire.error.is_none(),
            tokens: total_tokens(&wire.response.body.usage),
            model: wire.response.body.model,
        }))
    }
}

/// Anthropic's usage has no total, but its counts add up to one.
fn total_tokens(usage: &Value) -> u64 {
    let sum = || Some(usage.as_object()?.values().filter_map(Value::as_u64).fold(0, u64::saturating_add));
    usage["total_tokens"].as_u64().or_else(sum).unwrap_or(u64::MAX)
}
