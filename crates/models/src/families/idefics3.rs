//! Idefics3 and SmolVLM: SigLIP looks at the tiles of a picture, and its vectors stand in for tokens of a Llama.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Activation, Attention, Op, Program, TokenId, Window};

use super::family::{Multimodal, nested_text_config};
use crate::config::{TensorNames, processor};
use crate::files::Json;
use crate::layers::Emitter;
use crate::tensors::Tensors;

pub const MULTIMODAL: Multimodal = Multimodal {
    name: "idefics3",
    text_config,
    tensors: TensorNames {
        roots: &["model.text_model."],
        encoder: &["model.vision_model.", "model.connector."],
        ..TensorNames::USUAL
    },
};

/// What transformers assumes for the fields that a config leaves out.
const VISION_DEFAULTS: [(&str, u32); 6] = [
    ("hidden_size", 1152),
    ("intermediate_size", 3072),
    ("num_hidden_layers", 12),
    ("num_attention_heads", 16),
    ("image_size", 224),
    ("patch_size", 32),
];

pub struct Vision {
    /// From a tile's patches, each as `[channel][y][x]`, to the vectors of its tokens.
    pub program: Program,
    /// In pixels, as are the next two.
    pub patch: usize,
    pub tile: usize,
    /// What a picture is first scaled to, if it is.
    pub longest_edge: Option<usize>,
    pub splits: bool,
    pub mean: [f32; 3],
    pub std: [f32; 3],
    pub token: TokenId,
    pub tile_tokens: usize,
}

fn text_config(whole: Json) -> Result<Json> {
    let mut text = nested_text_config(&whole, false)?;
    text.set_default("model_type", "llama");
    text.set_default("num_attention_heads", 32);
    text.set_default("rms_norm_eps", 1e-6);
    Ok(text)
}

pub fn vision(folder: &Path) -> Result<Vision> {
    let json = Json::read(&folder.join("config.json"))?;
    let processor = processor::settings(folder, "image_processor")?.context("preprocessor_config.json is missing")?;
    let mut config = json.object("vision_config")?.unwrap_or_default();
    VISION_DEFAULTS.into_iter().for_each(|(key, value)| config.set_default(key, value));
    config.expect("hidden_act", "gelu_pytorch_tanh")?;
    let [width, heads, tile, patch] =
        ["hidden_size", "num_attention_heads", "image_size", "patch_size"].map(|key| config.size(key));
    let (width, heads, tile, patch, shuffle) =
        (width?, heads?, tile?, patch?, json.optional_size("scale_factor")?.unwrap_or(2));
    let side = tile / patch;
    ensure!(width.is_multiple_of(heads), "{} does not divide hidden_size", config.name("num_attention_heads"));
    ensure!(
        side > 0 && side.is_multiple_of(shuffle),
        "{} does not divide a tile's {side} patches",
        json.name("scale_factor")
    );

    let tensors = Tensors::open(folder, None)?;
    let mut b = Emitter::new(&tensors, config.optional_positive("layer_norm_eps")?.unwrap_or(1e-6) as f32);
    b.scope = "model.vision_model.embeddings.".into();
    let (weight, bias) =
        (b.flat("patch_embedding.weight", &[width, 3, patch, patch])?, b.weight("patch_embedding.bias", &[width])?);
    let x = b.push(Op::Input { width: weight.cols });
    let x = b.push(Op::Linear { x, weight, bias: Some(bias) });
    let mut x = b.positions(x, "position_embedding", side * side)?;
    let (shape, hidden) =
        (Attention { causal: false, ..Attention::new(heads, heads, width / heads) }, config.size("intermediate_size")?);
    for layer in 0..config.size("num_hidden_layers")? {
        b.scope = format!("model.vision_model.encoder.layers.{layer}.");
        x = b.pre_normed(x, "layer_norm1", |b, x| b.attention(x, x, "self_attn", shape))?;
        x = b.pre_normed(x, "layer_norm2", |b, x| b.mlp(x, "mlp.", hidden, Activation::GeluTanh))?;
    }
    b.scope = "model.".into();
    let x = b.layer_norm(x, "vision_model.post_layernorm")?;
    // The pixel shuffle and the projection after it are one convolution.
    let window = Window { size: [shuffle; 2], stride: [shuffle; 2], padding: [0; 2], zoom: 1 };
    let size = [json.require_object("text_config")?.size("hidden_size")?, width * window.taps()];
    let weight = b.weight("connector.modality_projection.proj.weight", &size)?;
    b.push(Op::Conv { x, weight, bias: None, window });
    tensors.check(|name| !MULTIMODAL.tensors.is_of_encoder(name))?;

    let edge = |key| processor.require_object(key)?.size("longest_edge");
    let is_on = |key| anyhow::Ok(processor.get(key)?.unwrap_or(true));
    ensure!(
        edge("max_image_size")? == tile,
        "{} is not the model's image_size, {tile}",
        processor.name("max_image_size")
    );
    ["do_rescale", "do_normalize"].into_iter().try_for_each(|key| processor.expect(key, true))?;
    let factor = processor.optional_positive("rescale_factor")?.unwrap_or(1.0 / 255.0);
    ensure!((255.0 * factor - 1.0).abs() < 1e-6, "{} is {factor}, but must be 1/255", processor.name("rescale_factor"));
    // PIL's number for Lanczos.
    processor.expect("resample", 1)?;
    Ok(Vision {
        program: b.program,
        patch,
        tile,
        longest_edge: is_on("do_resize")?.then(|| edge("size")).transpose()?,
        splits: is_on("do_image_splitting")?,
        mean: processor.get("image_mean")?.unwrap_or([0.5; 3]),
        std: processor.get("image_std")?.unwrap_or([0.5; 3]),
        token: json.require("image_token_id")?,
        tile_tokens: (side / shuffle).pow(2),
    })
}
