//! A config's list of what kind each layer is.

use anyhow::{Context, Result, ensure};

use super::decoder::Config;

/// Gives the kind of a layer: what the list under `key` calls it, or without that list what `usual` says.
pub fn layer_kinds<T: Copy, F: Fn(usize) -> T>(
    config: &Config,
    key: &str,
    known: &[(&str, T)],
    usual: F,
) -> Result<impl Fn(usize) -> T + use<T, F>> {
    let name = config.json.name(key);
    let kind = |given: &String| {
        known.iter().find(|known| known.0 == given).map(|known| known.1).with_context(|| {
            let names: Vec<_> = known.iter().map(|known| known.0).collect();
            format!("{name} has `{given}`, but the supported kinds are {}", names.join(", "))
        })
    };
    let given: Option<Vec<String>> = config.json.get(key)?;
    let count = given.as_ref().map_or(config.layers, Vec::len);
    ensure!(count >= config.layers, "{name} has {count} entries for {} layers", config.layers);
    let listed: Option<Vec<T>> = given.map(|given| given.iter().map(kind).collect()).transpose()?;
    Ok(move |layer: usize| listed.as_ref().map_or_else(|| usual(layer), |listed| listed[layer]))
}
