//! Qwen3-VL's text models: Qwen3 and Qwen3-MoE with an M-RoPE, whose first layers get more of each picture (DeepStack).

use anyhow::{Result, ensure};
use serde_json::json;

use super::family::{Family, Multimodal, VisionFamily};
use super::{qwen_vision, qwen3, qwen3_5, qwen3_moe};
use crate::files::Json;

pub const FAMILY: Family = Family {
    name: "qwen3_vl_text",
    defaults: || json!({"head_dim": 128, "rope_theta": 5e5, "mrope_section": [24, 20, 20], "deepstack_layers": 0}),
    ..qwen3::FAMILY
};

pub const MOE_FAMILY: Family = Family {
    name: "qwen3_vl_moe_text",
    defaults: || json!({"rope_theta": 5e5, "mrope_section": [24, 20, 20], "deepstack_layers": 0}),
    ..qwen3_moe::FAMILY
};

pub const MULTIMODAL: Multimodal =
    Multimodal { name: "qwen3_vl", text_config, tensors: qwen_vision::TENSORS, vision: Some(VISION) };

pub const MOE_MULTIMODAL: Multimodal = Multimodal { name: "qwen3_vl_moe", ..MULTIMODAL };

const VISION: VisionFamily = VisionFamily {
    tower: |whole, tensors| qwen_vision::tower(whole, tensors, &deepstack(whole)?),
    ..qwen_vision::VISION
};

/// The tower's layers whose results the first layers of the decoder get.
fn deepstack(whole: &Json) -> Result<Vec<usize>> {
    let config = qwen_vision::vision_config(whole)?;
    let key = "deepstack_visual_indexes";
    let layers: Vec<usize> = config.get(key)?.unwrap_or(vec![8, 16, 24]);
    let (depth, text_layers) = (config.size("depth")?, whole.require_object("text_config")?.size("num_hidden_layers")?);
    ensure!(
        layers.is_sorted_by(|a, b| a < b) && layers.iter().all(|&layer| layer < depth) && layers.len() <= text_layers,
        "{} is {layers:?}, but must list up to {text_layers} of the tower's {depth} layers, in order",
        config.name(key)
    );
    Ok(layers)
}

fn text_config(whole: Json) -> Result<Json> {
    let layers = deepstack(&whole)?.len();
    let mut text = (qwen3_5::MULTIMODAL.text_config)(whole)?;
    text.set("deepstack_layers", layers);
    // Unlike their text-only kin, these have no windows, and always normalise their experts' shares.
    text.expect("use_sliding_window", false)?;
    text.set("norm_topk_prob", true);
    Ok(text)
}
