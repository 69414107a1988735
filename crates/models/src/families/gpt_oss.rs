//! gpt-oss: attention with sinks that slides in every second layer, and experts with biases and a clamped activation.

use anyhow::Result;
use serde_json::json;
use tokmill_program::{ExpertActivation, Value};

use super::family::Family;
use crate::config::{Config, Windows};
use crate::files::Json;
use crate::layers::moe::{Experts, Layout, Moe};
use crate::layers::{Builder, SelfAttention};

pub const FAMILY: Family = Family { respell, ..Family::new("gpt_oss", defaults, build) };

const LAYOUT: Layout = Layout {
    router: "mlp.router",
    experts: Experts::Interleaved { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" },
};

fn defaults() -> serde_json::Value {
    json!({
        "head_dim": 64, "attention_bias": true, "layer_types": null, "sliding_window": 128, "rope_theta": 150_000,
        "swiglu_alpha": 1.702, "swiglu_limit": 7,
    })
}

/// A config that says nothing of its rope has the published one.
fn respell(json: &mut Json) -> Result<()> {
    if json.object("rope_parameters")?.or(json.object("rope_scaling")?).is_none() {
        let yarn = json!({"type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
        json.set("rope_parameters", yarn);
    }
    Ok(())
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let json = &config.json;
    let windows = Windows::new(config, json.optional_size("sliding_window")?, |layer| layer % 2 == 0)?;
    let attention = SelfAttention { has_sinks: true, ..SelfAttention::with_optional_bias(config)? };
    let (alpha, limit) = (json.positive("swiglu_alpha")? as f32, json.positive("swiglu_limit")? as f32);
    let activation = ExpertActivation::Clamped { alpha, limit };
    let moe = Moe { activation, has_biases: true, ..Moe::new(config, "intermediate_size", true)? };
    let x = b.embed()?;
    let x =
        b.layers(x, |b, h, layer| attention.window(windows.of(layer)).emit(b, h), |b, h, _| moe.emit(b, h, &[LAYOUT]))?;
    b.logits(x)
}
