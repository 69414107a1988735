//! The request field `sparse`.

use serde::Deserialize;
use serde_json::Value;
use tokmill_engine::{Attend, SparseSettings};

use crate::error::{Result, invalid, shorten};
use crate::query::number;

/// A misspelt key would silently change the answer, so unknown ones are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    policy: Option<String>,
    #[serde(default, deserialize_with = "number")]
    top_k: Option<usize>,
    #[serde(default, deserialize_with = "number")]
    first: Option<usize>,
    #[serde(default, deserialize_with = "number")]
    last: Option<usize>,
    #[serde(default, deserialize_with = "number")]
    ratio: Option<f64>,
}

pub fn attend(field: Option<Value>) -> Result<Attend> {
    let refuse = |cause: &str| invalid("sparse", format!("sparse: {}", shorten(cause)));
    let object = match field {
        None => return Ok(Attend::AsUsual),
        Some(Value::Bool(false)) => return Ok(Attend::Densely),
        Some(Value::Bool(true)) => return Ok(Attend::Sparsely(SparseSettings::default())),
        Some(object @ Value::Object(_)) => object,
        Some(_) => return Err(refuse(r#"give false, or an object such as {"policy": "quest", "top_k": 61}"#)),
    };
    let Settings { policy, top_k, first, last, ratio } =
        serde_path_to_error::deserialize(object).map_err(|error| refuse(&error.to_string()))?;
    Ok(Attend::Sparsely(SparseSettings { policy, top_k, first, last, ratio, report: false }))
}
