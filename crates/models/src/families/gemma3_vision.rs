//! The vision tower of Gemma 3: SigLIP looks at a picture that is stretched to a square, and its patches are pooled.

use anyhow::{Result, ensure};
use serde_json::json;
use tokmill_program::Op;

use super::family::{Cropping, Frame, Processing, Tower, VisionFamily};
use crate::config::processor;
use crate::files::Json;
use crate::layers::{Emitter, siglip};
use crate::tensors::{Tensors, transposed_as_floats};

pub const VISION: VisionFamily = VisionFamily { processing, tower };

/// What SigLIP's names start with: as published, and as transformers has held them in memory.
const ROOTS: [&str; 4] =
    ["vision_tower.vision_model.", "vision_tower.", "model.vision_tower.vision_model.", "model.vision_tower."];

/// With what transformers assumes for the keys that it leaves out.
fn vision_config(whole: &Json) -> Result<Json> {
    let defaults = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6,
    });
    let config = whole.object("vision_config")?.unwrap_or_default().with_defaults(&defaults);
    config.expect("model_type", "siglip_vision_model")?;
    Ok(config)
}

/// The side of a token, in patches.
fn merge(whole: &Json, config: &Json) -> Result<usize> {
    let key = "mm_tokens_per_image";
    let tokens = whole.optional_size(key)?.unwrap_or(256);
    let side = config.size("image_size")? / config.size("patch_size")?;
    ensure!(
        side > 0 && tokens.isqrt().pow(2) == tokens && side.is_multiple_of(tokens.isqrt()),
        "{} is {tokens}, but must be a square that divides a picture's {side} by {side} patches",
        whole.name(key)
    );
    Ok(side / tokens.isqrt())
}

fn processing(whole: &Json, processor: &Json) -> Result<Processing> {
    let config = vision_config(whole)?;
    let side = config.size("image_size")?;
    let size = processor.object("size")?.unwrap_or_default().with_defaults(&json!({"height": 224, "width": 224}));
    ensure!(
        [size.size("height")?, size.size("width")?] == [side; 2],
        "{} is not the model's image_size, {side}",
        processor.name("size")
    );
    processor.expect("do_resize", true)?;
    processor.expect("do_pan_and_scan", false)?;
    // PIL's number for bilinear.
    processor.expect("resample", 2)?;
    let [mean, std] = processor::normalization(processor, [[0.5; 3]; 2])?;
    let id = |name: &str, default| {
        let named = whole.get(&format!("{name}_token_id"))?.or(whole.get(&format!("{name}_token_index"))?);
        anyhow::Ok(named.unwrap_or(default))
    };
    let open = id("boi", 255_999)?;
    Ok(Processing {
        cropping: Cropping::Stretched { side },
        patch: config.size("patch_size")?,
        merge: merge(whole, &config)?,
        mean,
        std,
        token: id("image", 262_144)?,
        frame: Some(Frame { marker: open, open, close: id("eoi", 256_000)?, margin: "\n\n" }),
    })
}

fn tower(whole: &Json, tensors: &Tensors) -> Result<Tower> {
    let config = vision_config(whole)?;
    let (width, merge) = (config.size("hidden_size")?, merge(whole, &config)?);
    let text_width = whole.require_object("text_config")?.size("hidden_size")?;
    let root = ROOTS.iter().find(|root| tensors.has(&format!("{root}post_layernorm.weight"))).unwrap_or(&ROOTS[0]);

    let mut b = Emitter::new(tensors, config.positive("layer_norm_eps")? as f32);
    let x = siglip(&mut b, &config, root)?;
    // It sums up a whole picture, which Gemma has no use for.
    b.pass_over("head");
    let x = b.sum_pool(x, merge, &vec![1.0; width], None);
    let x = b.scale(x, (merge as f64).powi(-2));

    b.scope = if root.starts_with("model.") { "model.multi_modal_projector." } else { "multi_modal_projector." }.into();
    b.adds_one_to_gains = true;
    let x = b.norm(x, "mm_soft_emb_norm", width)?;
    let weight = transposed_as_floats(&b.weight("mm_input_projection_weight", &[width, text_width])?);
    let x = b.push(Op::Linear { x, weight, bias: None });
    // The decoder scales all that it embeds, and transformers scales tokens alone.
    b.scale(x, (text_width as f64).powf(-0.5));
    Ok(Tower { program: b.program, parts: 1, positions: None })
}
