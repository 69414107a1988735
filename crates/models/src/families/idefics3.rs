//! Idefics3 and SmolVLM: SigLIP looks at the tiles of a picture, and its vectors stand in for tokens of a Llama.

use anyhow::{Result, ensure};
use serde_json::json;
use tokmill_program::{Op, Window};

use super::family::{Cropping, Multimodal, Processing, Tower, VisionFamily, nested_text_config};
use crate::config::{TensorNames, processor};
use crate::files::Json;
use crate::layers::{Emitter, siglip};
use crate::tensors::Tensors;

pub const MULTIMODAL: Multimodal = Multimodal {
    name: "idefics3",
    text_config,
    tensors: TensorNames {
        roots: &["model.text_model."],
        encoder: &["model.vision_model.", "model.connector."],
        ..TensorNames::USUAL
    },
    vision: Some(VisionFamily { processing, tower }),
};

fn text_config(whole: Json) -> Result<Json> {
    let defaults = json!({"model_type": "llama", "num_attention_heads": 32, "rms_norm_eps": 1e-6});
    Ok(nested_text_config(&whole, false)?.with_defaults(&defaults))
}

/// With what transformers assumes for the keys that it leaves out.
fn vision_config(whole: &Json) -> Result<Json> {
    let defaults = json!({
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
        "image_size": 224, "patch_size": 32, "layer_norm_eps": 1e-6,
    });
    Ok(whole.object("vision_config")?.unwrap_or_default().with_defaults(&defaults))
}

/// The side of a token, in patches.
fn merge(whole: &Json) -> Result<usize> {
    Ok(whole.optional_size("scale_factor")?.unwrap_or(2))
}

fn processing(whole: &Json, processor: &Json) -> Result<Processing> {
    let config = vision_config(whole)?;
    let tile = config.size("image_size")?;
    let edge = |key| processor.require_object(key)?.size("longest_edge");
    let is_on = |key| anyhow::Ok(processor.get(key)?.unwrap_or(true));
    ensure!(
        edge("max_image_size")? == tile,
        "{} is not the model's image_size, {tile}",
        processor.name("max_image_size")
    );
    // PIL's number for Lanczos.
    processor.expect("resample", 1)?;
    let longest_edge = is_on("do_resize")?.then(|| edge("size")).transpose()?;
    let cropping = Cropping::Tiles { tile, longest_edge, splits: is_on("do_image_splitting")? };
    let [mean, std] = processor::normalization(processor, [[0.5; 3]; 2])?;
    let token = whole.require("image_token_id")?;
    Ok(Processing { cropping, patch: config.size("patch_size")?, merge: merge(whole)?, mean, std, token, frame: None })
}

fn tower(whole: &Json, tensors: &Tensors) -> Result<Tower> {
    let config = vision_config(whole)?;
    let shuffle = merge(whole)?;
    let side = config.size("image_size")? / config.size("patch_size")?;
    ensure!(
        side > 0 && side.is_multiple_of(shuffle),
        "{} does not divide a tile's {side} patches",
        whole.name("scale_factor")
    );

    let mut b = Emitter::new(tensors, config.positive("layer_norm_eps")? as f32);
    let x = siglip(&mut b, &config, "model.vision_model.")?;
    b.scope = "model.".into();
    // The pixel shuffle and the projection after it are one convolution.
    let window = Window::blocks(shuffle);
    let size = [whole.require_object("text_config")?.size("hidden_size")?, b.program.width(x) * window.taps()];
    let weight = b.weight("connector.modality_projection.proj.weight", &size)?;
    b.push(Op::Conv { x, weight, bias: None, window });
    Ok(Tower { program: b.program, parts: 1, positions: None })
}
