//! Fits a schema's numbers to llguidance, which holds them in `f64` and works ranges out in `i64`.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

const MAX_BOUND: f64 = 9e18;

/// Generated schemas bound a number by its type's range, which is too wide. A reply within less still follows them.
pub fn fit(schema: &mut Value) -> Result<()> {
    schema.as_array_mut().into_iter().flatten().try_for_each(fit)?;
    for (key, member) in schema.as_object_mut().into_iter().flatten() {
        match (key.as_str(), member.as_f64()) {
            ("minimum" | "exclusiveMinimum", Some(bound)) if bound < -MAX_BOUND => *member = json!(-MAX_BOUND),
            ("maximum" | "exclusiveMaximum", Some(bound)) if bound > MAX_BOUND => *member = json!(MAX_BOUND),
            ("const" | "enum", _) => check_exact(member)?,
            _ => fit(member)?,
        }
    }
    Ok(())
}

/// The reply would hold a rounded integer in place of the one that was listed.
fn check_exact(value: &Value) -> Result<()> {
    if let Some(integer) = value.as_number().and_then(|number| number.as_i128()) {
        ensure!(integer as f64 as i128 == integer, "{integer} in the schema is too large to enforce; make it a string");
    }
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    value.as_array().into_iter().flatten().chain(members).try_for_each(check_exact)
}
