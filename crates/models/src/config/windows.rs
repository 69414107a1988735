//! Which layers attend through a sliding window.

use anyhow::{Context, Result, bail, ensure};

use super::decoder::Config;
use crate::files::Json;

pub struct Windows<F> {
    size: Option<usize>,
    slides: F,
    listed: Option<Vec<Option<usize>>>,
}

impl<F: Fn(usize) -> bool> Windows<F> {
    /// The layers that `layer_types` marks have a window of `size`. Without that list, those that `slides` picks do.
    pub fn new(config: &Config, size: Option<usize>, slides: F) -> Result<Self> {
        Self::of_layers(&config.json, config.layers, size, slides)
    }

    /// The same for a model that is no decoder.
    pub fn of_layers(json: &Json, layers: usize, size: Option<usize>, slides: F) -> Result<Self> {
        let name = json.name("layer_types");
        let window = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" => {
                size.map(Some).with_context(|| format!("{name} slides, but no window is switched on"))
            }
            _ => bail!("{name} has `{kind}`, but the supported kinds are full_attention and sliding_attention"),
        };
        let kinds: Option<Vec<String>> = json.get("layer_types")?;
        let count = kinds.as_ref().map_or(layers, Vec::len);
        ensure!(count >= layers, "{name} has {count} entries for {layers} layers");
        Ok(Self { size, slides, listed: kinds.map(|kinds| kinds.iter().map(window).collect()).transpose()? })
    }

    pub fn of(&self, layer: usize) -> Option<usize> {
        self.listed.as_ref().map_or(self.size.filter(|_| (self.slides)(layer)), |listed| listed[layer])
    }
}
