//! The vision tower of Qwen3-VL and Qwen3.5. It takes a picture whole, and merges squares of patches into tokens.

use std::sync::Arc;

use anyhow::{Result, ensure};
use half::bf16;
use serde_json::json;
use tokmill_program::{Activation, Attention, Format, Op, Value, Weight, Window};

use super::family::{Cropping, LearnedPositions, PatchPositions, Processing, Tower, VisionFamily};
use crate::config::{TensorNames, axial_rope, processor};
use crate::files::Json;
use crate::layers::Emitter;
use crate::tensors::Tensors;

pub const VISION: VisionFamily = VisionFamily { processing, tower: |whole, tensors| tower(whole, tensors, &[]) };

pub const TENSORS: TensorNames =
    TensorNames { roots: &["model.language_model."], encoder: &[ROOT], ..TensorNames::USUAL };

const ROOT: &str = "model.visual.";
const EPS: f32 = 1e-6;
/// The mean and standard deviation that the processor assumes, which are CLIP's.
const NORMALIZATION: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];

/// With what transformers assumes for the keys that it leaves out.
pub fn vision_config(whole: &Json) -> Result<Json> {
    let defaults = json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 3584,
        "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304,
    });
    Ok(whole.object("vision_config")?.unwrap_or_default().with_defaults(&defaults))
}

fn processing(whole: &Json, processor: &Json) -> Result<Processing> {
    let config = vision_config(whole)?;
    let (patch, merge) = (config.size("patch_size")?, config.size("spatial_merge_size")?);
    processor.expect("patch_size", patch)?;
    processor.expect("merge_size", merge)?;
    processor.expect("do_resize", true)?;
    // PIL's number for bicubic.
    processor.expect("resample", 3)?;
    // For all their names, the two edges are counts of pixels.
    let size = processor.object("size")?.unwrap_or_default();
    let pixels =
        |key, edge, default| anyhow::Ok(processor.optional_size(key)?.or(size.optional_size(edge)?).unwrap_or(default));
    let cropping = Cropping::Whole {
        min_pixels: pixels("min_pixels", "shortest_edge", 56 * 56)?,
        max_pixels: pixels("max_pixels", "longest_edge", 28 * 28 * 1280)?,
    };
    let [mean, std] = processor::normalization(processor, NORMALIZATION)?;
    Ok(Processing { cropping, patch, merge, mean, std, token: whole.require("image_token_id")?, frame: None })
}

/// `deepstack` lists the layers whose results go to the decoder too, each as a further part.
pub fn tower(whole: &Json, tensors: &Tensors, deepstack: &[usize]) -> Result<Tower> {
    let config = vision_config(whole)?;
    config.expect("hidden_act", "gelu_pytorch_tanh")?;
    config.expect("in_channels", 3)?;
    let (width, heads) = (config.size("hidden_size")?, config.size("num_heads")?);
    ensure!(
        width.is_multiple_of(4 * heads),
        "{} must leave each head a multiple of 4 channels",
        config.name("num_heads")
    );
    let (out_width, text_width) =
        (config.size("out_hidden_size")?, whole.require_object("text_config")?.size("hidden_size")?);
    ensure!(out_width == text_width, "{} is not the text model's hidden_size", config.name("out_hidden_size"));
    let shape = Attention { causal: false, ..Attention::new(heads, heads, width / heads) };
    let merger = Merger::new(config.size("spatial_merge_size")?, width, out_width);

    let mut b = Emitter::new(tensors, EPS);
    b.scope = ROOT.into();
    let positions = patch_positions(&b, &config, shape.head_dim)?;
    let (weight, bias) = (patch_embedding(&b, &config)?, b.weight("patch_embed.proj.bias", &[width])?);
    let [patches, learned, cos_sin] = [weight.cols, width, shape.head_dim].map(|width| b.push(Op::Input { width }));
    let x = b.push(Op::Linear { x: patches, weight, bias: Some(bias) });
    let mut x = b.push(Op::Add { a: x, b: learned });
    let mut later_parts = Vec::new();
    for layer in 0..config.size("depth")? {
        b.scope = format!("{ROOT}blocks.{layer}.");
        x = b.pre_normed(x, "norm1", |b, x| attention(b, x, cos_sin, shape))?;
        x = b.pre_normed(x, "norm2", |b, x| {
            b.mlp(x, "mlp.linear_", config.size("intermediate_size")?, Activation::GeluTanh)
        })?;
        if deepstack.contains(&layer) {
            b.scope = format!("{ROOT}deepstack_merger_list.{}.", later_parts.len());
            later_parts.push(merger.norming_tokens(&mut b, x)?);
        }
    }
    b.scope = format!("{ROOT}merger.");
    let mut parts = merger.norming_patches(&mut b, x)?;
    for part in later_parts {
        parts = b.push(Op::Join { a: parts, b: part });
    }
    Ok(Tower { program: b.program, parts: 1 + deepstack.len(), positions: Some(positions) })
}

/// The checkpoint's convolution spans some frames of a video. A picture is the same in each, so their weights add up.
fn patch_embedding(b: &Emitter, config: &Json) -> Result<Weight> {
    let (width, frames, patch) =
        (config.size("hidden_size")?, config.size("temporal_patch_size")?, config.size("patch_size")?);
    let stored = b.flat("patch_embed.proj.weight", &[width, 3, frames, patch, patch])?;
    let area = patch * patch;
    let mut sums = Vec::with_capacity(width * 3 * area);
    for row in 0..width {
        for channel in stored.row(row).chunks(frames * area) {
            sums.extend((0..area).map(|pixel| channel[pixel..].iter().step_by(area).sum::<f32>()));
        }
    }
    Ok(Weight::from_values(&stored.name, [width, 3 * area], sums))
}

fn patch_positions(b: &Emitter, config: &Json, head_dim: usize) -> Result<PatchPositions> {
    let key = "num_position_embeddings";
    let count = config.size(key)?;
    ensure!(count.isqrt().pow(2) == count, "{} is {count}, but must be a square", config.name(key));
    let table = b.weight("pos_embed.weight", &[count, config.size("hidden_size")?])?.detached();

    Ok(PatchPositions { learned: LearnedPositions::Stretched(table), rope: axial_rope(config, head_dim, 10_000.0)? })
}

fn attention(b: &mut Emitter, x: Value, cos_sin: Value, shape: Attention) -> Result<Value> {
    let width = b.program.width(x);
    let [q, k, v] = b.grouped_linears(x, "attn.qkv", true, (1, &[width; 3]), [&[0], &[1], &[2]])?;
    let [q, k] = [q, k].map(|x| b.push(Op::Rotate { x, cos_sin }));
    let mixed = b.push(Op::attention([q, k, v], shape));
    b.linear(mixed, "attn.proj", width, true)
}

/// An MLP over each square of patches, laid end to end.
struct Merger {
    window: Window,
    /// Of a square.
    width: usize,
    out_width: usize,
}

impl Merger {
    fn new(side: usize, patch_width: usize, out_width: usize) -> Self {
        Self { window: Window::blocks(side), width: side * side * patch_width, out_width }
    }

    /// With a norm of each patch.
    fn norming_patches(&self, b: &mut Emitter, x: Value) -> Result<Value> {
        let x = b.layer_norm(x, "norm")?;
        let (weight, bias) =
            (b.weight("linear_fc1.weight", &[self.width; 2])?, b.weight("linear_fc1.bias", &[self.width])?);
        let hidden = b.push(Op::Conv { x, weight, bias: Some(bias), window: self.window });
        self.finish(b, hidden)
    }

    /// With a norm of the whole square. A convolution by the identity lays it out, for under 1% of the tower's work.
    fn norming_tokens(&self, b: &mut Emitter, x: Value) -> Result<Value> {
        let x = b.push(Op::Conv { x, weight: identity(self.width), bias: None, window: self.window });
        let x = b.layer_norm(x, "norm")?;
        let hidden = b.linear(x, "linear_fc1", self.width, true)?;
        self.finish(b, hidden)
    }

    fn finish(&self, b: &mut Emitter, hidden: Value) -> Result<Value> {
        let hidden = b.activate(hidden, Activation::Gelu);
        b.linear(hidden, "linear_fc2", self.out_width, true)
    }
}

fn identity(size: usize) -> Weight {
    let mut bytes = vec![0; Format::Bf16.bytes(size * size)];
    bytes.as_chunks_mut().0.iter_mut().step_by(size + 1).for_each(|one| *one = bf16::ONE.to_le_bytes());
    Weight::new("identity", [size; 2], Format::Bf16, Arc::new(bytes), 0)
}
