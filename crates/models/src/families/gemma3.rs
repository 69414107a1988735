//! Gemma 3's text model: five sliding layers to each full one, and a norm both before and after each branch.

use anyhow::{Result, ensure};
use serde_json::json;
use tokmill_program::Value;

use super::family::{Family, Multimodal, nested_text_config};
use super::gemma3_vision;
use crate::config::{Config, TensorNames, Windows};
use crate::files::Json;
use crate::layers::{Builder, GatedMlp, Logits, SelfAttention};

pub const FAMILY: Family = Family::new(
    "gemma3_text",
    // The published configs leave most of these out.
    || {
        json!({
            "vocab_size": 262_208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 131_072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "layer_types": null,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "final_logit_softcapping": null,
            "tie_word_embeddings": true,
            "use_bidirectional_attention": false,
        })
    },
    build,
);

pub const MULTIMODAL: Multimodal = Multimodal {
    name: "gemma3",
    text_config,
    // As published, and as transformers has held them in memory.
    tensors: TensorNames {
        roots: &["language_model.model.", "model.language_model.", "model.language_model.model."],
        heads: &["language_model.lm_head.weight", "lm_head.weight"],
        encoder: &["vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."],
        ..TensorNames::USUAL
    },
    vision: Some(gemma3_vision::VISION),
};

fn text_config(whole: Json) -> Result<Json> {
    let mut text = nested_text_config(&whole, true)?;
    text.set_default("model_type", FAMILY.name);
    // transformers caps the logits of the text model, but not those of this one.
    text.expect("final_logit_softcapping", ())?;
    Ok(text)
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let json = &config.json;
    let period = json.size("sliding_window_pattern")?;
    b.attends_both_ways = json.flag("use_bidirectional_attention")?;
    ensure!(
        !(b.attends_both_ways && b.wanted_logits == Logits::All),
        "{} is true, so it cannot generate text",
        json.name("use_bidirectional_attention")
    );
    // In EmbeddingGemma, half of the window lies on each side.
    let window =
        json.optional_size("sliding_window")?.map(|size| if b.attends_both_ways { size / 2 + 1 } else { size });
    let windows = Windows::new(config, window, |layer| (layer + 1) % period != 0)?;
    let mut attention = SelfAttention { qk_norm: true, ..SelfAttention::with_optional_bias(config)? };
    attention.shape.scale = json.positive("query_pre_attn_scalar")?.powf(-0.5) as f32;
    attention.shape.bidirectional_embeddings = true;
    b.adds_one_to_gains = true;

    let x = b.embed()?;
    let x = b.scale(x, (config.hidden as f64).sqrt());
    let x = b.each_layer(x, |b, x, layer| {
        let x = b.residual(x, "input_layernorm", |b, h| {
            let branch = attention.window(windows.of(layer)).emit(b, h)?;
            b.norm(branch, "post_attention_layernorm", config.hidden)
        })?;
        b.residual(x, "pre_feedforward_layernorm", |b, h| {
            let branch = GatedMlp::PLAIN.emit(b, h)?;
            b.norm(branch, "post_feedforward_layernorm", config.hidden)
        })
    })?;
    let logits = b.logits(x)?;
    Ok(json.optional_positive("final_logit_softcapping")?.map_or(logits, |cap| b.soft_cap(logits, cap)))
}
