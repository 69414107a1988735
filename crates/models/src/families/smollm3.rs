//! SmolLM3: Llama, but every fourth layer has no rope. Those layers are the ones that a window would apply to.

use anyhow::{Result, ensure};
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use super::qwen2;
use crate::config::{Config, Windows};
use crate::layers::{Builder, GatedMlp, SelfAttention};

pub const FAMILY: Family = Family::new(
    "smollm3",
    || {
        json!({
            "rope_theta": 2e6,
            "tie_word_embeddings": true,
            "no_rope_layers": null,
            "no_rope_layer_interval": 4,
            "sliding_window": null,
            "layer_types": null,
        })
    },
    build,
);

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let interval = config.json.size("no_rope_layer_interval")?;
    // Despite the name, 1 marks a layer that has a rope.
    let marks: Option<Vec<u8>> = config.json.get("no_rope_layers")?;
    let count = marks.as_ref().map_or(config.layers, Vec::len);
    ensure!(
        count >= config.layers,
        "{} has {count} entries for {} layers",
        config.json.name("no_rope_layers"),
        config.layers
    );
    let has_rope =
        |layer: usize| marks.as_ref().map_or(!(layer + 1).is_multiple_of(interval), |marks| marks[layer] != 0);
    let windows = Windows::new(config, qwen2::window(config)?, |layer| !has_rope(layer))?;
    let usual = SelfAttention::with_optional_bias(config)?;
    let attention = |layer| SelfAttention { has_rope: has_rope(layer), ..usual }.window(windows.of(layer));
    let mlp = GatedMlp::with_optional_bias(config)?;

    let x = b.embed()?;
    let x = b.layers(x, |b, h, layer| attention(layer).emit(b, h), |b, h, _| mlp.emit(b, h))?;
    b.logits(x)
}
