//! Qwen3.5's text model: three Gated DeltaNet layers to each layer of gated attention.

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tokmill_program::Value;

use super::family::{Family, Multimodal, nested_text_config};
use super::{qwen_vision, qwen3};
use crate::config::Config;
use crate::files::Json;
use crate::layers::{Builder, DeltaNet, GatedMlp, MtpNames, Projections, SelfAttention};

pub const FAMILY: Family = Family { mtp: Some(MTP), ..Family::new("qwen3_5_text", defaults, build) };

const MTP: MtpNames = MtpNames {
    scope: |_, _| "mtp.".into(),
    embedding_norm: "pre_fc_norm_embedding",
    state_norm: "pre_fc_norm_hidden",
    join: "fc",
    layer: "layers.0.",
    norm: "norm",
};

pub const MULTIMODAL: Multimodal =
    Multimodal { name: "qwen3_5", text_config, tensors: qwen_vision::TENSORS, vision: Some(qwen_vision::VISION) };

fn defaults() -> serde_json::Value {
    json!({
        "layer_types": null, "full_attention_interval": 4,
        "head_dim": 256, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
    })
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    hybrid(config, b, Projections::Separate, |b, h, _| GatedMlp::PLAIN.emit(b, h))
}

fn text_config(whole: Json) -> Result<Json> {
    let mut text = nested_text_config(&whole, false)?;
    text.set_default("model_type", format!("{}_text", whole.require::<String>("model_type")?));
    // The published configs name their end token for the text model alone.
    let own_ends = whole.require_object("text_config")?.ids("eos_token_id")?;
    text.set("eos_token_id", [whole.ids("eos_token_id")?, own_ends].concat());
    Ok(text)
}

/// What Qwen's hybrids share: all but the MLP, which gets the layer's index.
pub fn hybrid(
    config: &Config,
    b: &mut Builder,
    projections: Projections,
    mlp: impl Fn(&mut Builder, Value, usize) -> Result<Value>,
) -> Result<Value> {
    let attention = SelfAttention { is_gated: true, ..qwen3::attention(config)? };
    let delta_net = DeltaNet::new(config, projections)?;
    let interval = config.json.size("full_attention_interval")?;
    let kinds: Option<Vec<String>> = config.json.get("layer_types")?;
    let (name, count) = (config.json.name("layer_types"), kinds.as_ref().map_or(config.layers, Vec::len));
    ensure!(count >= config.layers, "{name} has {count} entries for {} layers", config.layers);
    let mixer = |b: &mut Builder, h, layer: usize| {
        let usual = if (layer + 1).is_multiple_of(interval) { "full_attention" } else { "linear_attention" };
        match kinds.as_ref().map_or(usual, |kinds| &kinds[layer]) {
            "full_attention" => attention.emit(b, h),
            "linear_attention" => delta_net.emit(b, h),
            kind => bail!("{name} has `{kind}`, but the supported kinds are full_attention and linear_attention"),
        }
    };
    b.adds_one_to_gains = true;
    if let Some(shares) = b.mtp_shares.take() {
        return MTP.emit(b, shares, |b, h| attention.emit(b, h), |b, h| mlp(b, h, config.layers - 1));
    }

    let x = b.embed()?;
    let x = b.layers(x, mixer, mlp)?;
    b.logits(x)
}
