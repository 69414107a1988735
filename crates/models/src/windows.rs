//! Which layers attend through a sliding window.

use anyhow::{Context, Result, bail, ensure};

use crate::config::Config;

pub struct Windows {
    size: Option<usize>,
    first: usize,
    listed: Option<Vec<Option<usize>>>,
}

impl Windows {
    /// The layers that `layer_types` marks have a window of `size`. Without that list, those from `first` on do.
    pub fn new(config: &Config, size: Option<usize>, first: usize) -> Result<Self> {
        let name = config.json.name("layer_types");
        let window = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" => {
                size.map(Some).with_context(|| format!("{name} slides, but no window is switched on"))
            }
            _ => bail!("{name} has `{kind}`, but the supported kinds are full_attention and sliding_attention"),
        };
        let kinds: Option<Vec<String>> = config.json.get("layer_types")?;
        let count = kinds.as_ref().map_or(config.layers, Vec::len);
        ensure!(count >= config.layers, "{name} has {count} entries for {} layers", config.layers);
        Ok(Self { size, first, listed: kinds.map(|kinds| kinds.iter().map(window).collect()).transpose()? })
    }

    pub fn of(&self, layer: usize) -> Option<usize> {
        self.listed.as_ref().map_or(self.size.filter(|_| layer >= self.first), |listed| listed[layer])
    }
}
