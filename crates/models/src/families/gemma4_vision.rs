//! The vision tower of Gemma 4. It has the layers of a Gemma with a rope over two axes, takes a picture in its own shape,
//! and pools squares of patches into tokens.

use anyhow::{Result, ensure};
use serde_json::json;
use tokmill_program::{Activation, Attention, Op, Value, Weight};

use super::family::{Cropping, Frame, LearnedPositions, PatchPositions, Processing, Tower, VisionFamily};
use crate::config::{axial_rope, processor};
use crate::files::Json;
use crate::layers::Emitter;
use crate::tensors::{Tensors, select_channels};

pub const VISION: VisionFamily = VisionFamily { processing, tower };

const ROOT: &str = "model.vision_tower.";
/// The values of `max_soft_tokens` that the processor takes.
const TOKEN_LIMITS: [usize; 5] = [70, 140, 280, 560, 1120];

/// With what transformers assumes for the keys that it leaves out.
fn vision_config(whole: &Json) -> Result<Json> {
    let defaults = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "num_key_value_heads": 12, "head_dim": 64, "rms_norm_eps": 1e-6, "patch_size": 16, "pooling_kernel_size": 3,
        "position_embedding_size": 10_240,
    });
    Ok(whole.object("vision_config")?.unwrap_or_default().with_defaults(&defaults))
}

fn processing(whole: &Json, processor: &Json) -> Result<Processing> {
    let config = vision_config(whole)?;
    let (patch, merge) = (config.size("patch_size")?, config.size("pooling_kernel_size")?);
    processor.expect("patch_size", patch)?;
    processor.expect("pooling_kernel_size", merge)?;
    processor.expect("do_resize", true)?;
    // PIL's number for bicubic.
    processor.expect("resample", 3)?;
    processor.expect("do_normalize", false)?;
    processor::check_rescaling(processor)?;
    let key = "max_soft_tokens";
    let max_tokens = processor.optional_size(key)?.unwrap_or(280);
    ensure!(
        TOKEN_LIMITS.contains(&max_tokens),
        "{} is {max_tokens}, but must be one of {TOKEN_LIMITS:?}",
        processor.name(key)
    );
    ensure!(
        max_tokens * merge <= config.size("position_embedding_size")?,
        "{} is too small for a line of {max_tokens} tokens; lower {key}",
        config.name("position_embedding_size")
    );
    let id = |key, default| anyhow::Ok(whole.get(key)?.unwrap_or(default));
    let token = id("image_token_id", 258_880)?;
    let frame =
        Frame { marker: token, open: id("boi_token_id", 255_999)?, close: id("eoi_token_id", 258_882)?, margin: "" };
    // The model itself moves the levels to the range from -1 to 1.
    let [mean, std] = [[0.5; 3]; 2];
    Ok(Processing { cropping: Cropping::Fitted { max_tokens }, patch, merge, mean, std, token, frame: Some(frame) })
}

fn tower(whole: &Json, tensors: &Tensors) -> Result<Tower> {
    let config = vision_config(whole)?;
    let layer = Layer::new(&config)?;
    let (width, head_dim) = (config.size("hidden_size")?, layer.shape.head_dim);
    let text_width = whole.require_object("text_config")?.size("hidden_size")?;

    let mut b = Emitter::new(tensors, config.positive("rms_norm_eps")? as f32);
    b.scope = format!("{ROOT}patch_embedder.");
    let positions = PatchPositions { learned: learned(&b, &config)?, rope: axial_rope(&config, head_dim, 100.0)? };
    let weight = patch_embedding(&b, &config)?;
    let [patches, learned, cos_sin] = [weight.cols, width, head_dim].map(|width| b.push(Op::Input { width }));
    let x = b.push(Op::Linear { x: patches, weight, bias: None });
    let mut x = b.push(Op::Add { a: x, b: learned });
    for index in 0..config.size("num_hidden_layers")? {
        b.scope = format!("{ROOT}encoder.layers.{index}.");
        x = layer.emit(&mut b, x, cos_sin)?;
    }
    b.scope = ROOT.into();
    let x = pool(&mut b, &config, x)?;

    b.scope = "model.embed_vision.".into();
    let x = b.push(Op::Norm { x, gain: Weight::filled(width, 1.0), eps: b.eps });
    let x = b.linear(x, "embedding_projection", text_width, false)?;
    // The decoder scales all that it embeds, and transformers scales tokens alone.
    b.scale(x, (text_width as f64).powf(-0.5));
    Ok(Tower { program: b.program, parts: 1, positions: Some(positions) })
}

fn learned(b: &Emitter, config: &Json) -> Result<LearnedPositions> {
    let count = config.size("position_embedding_size")?;
    let tables = b.slices("position_embedding_table", &[2, count, config.size("hidden_size")?], &[count])?;
    Ok(LearnedPositions::Summed { columns: tables[0].detached(), rows: tables[1].detached() })
}

/// The checkpoint's matrix takes a patch as `[y][x][channel]`.
fn patch_embedding(b: &Emitter, config: &Json) -> Result<Weight> {
    let (width, area) = (config.size("hidden_size")?, config.size("patch_size")?.pow(2));
    let stored = b.weight("input_proj.weight", &[width, 3 * area])?;
    let by_channel = |row: Vec<f32>| (0..3 * area).map(move |at| row[at % area * 3 + at / area]);
    Ok(Weight::from_values(&stored.name, [width, 3 * area], (0..width).flat_map(|row| by_channel(stored.row(row)))))
}

/// `(mean * sqrt(width) - std_bias) * std_scale`, over each square of patches.
fn pool(b: &mut Emitter, config: &Json, x: Value) -> Result<Value> {
    let (width, side) = (config.size("hidden_size")?, config.size("pooling_kernel_size")?);
    let factor = (width as f64).sqrt() / (side * side) as f64;
    let sums = if config.flag("standardize")? {
        let (shifts, gains) = (b.weight("std_bias", &[width])?, b.weight("std_scale", &[width])?.row(0));
        let biases = shifts.row(0).into_iter().zip(&gains).map(|(shift, gain)| -shift * gain / factor as f32);
        b.sum_pool(x, side, &gains, Some(Weight::from_values(&shifts.name, [1, width], biases)))
    } else {
        b.sum_pool(x, side, &vec![1.0; width], None)
    };
    Ok(b.scale(sums, factor))
}

struct Layer {
    shape: Attention,
    mlp_width: usize,
    /// The input and the output of each projection have bounds.
    is_clamped: bool,
}

impl Layer {
    fn new(config: &Json) -> Result<Self> {
        config.expect("hidden_activation", "gelu_pytorch_tanh")?;
        let (heads, kv_heads) = (config.size("num_attention_heads")?, config.size("num_key_value_heads")?);
        let head_dim = config.size("head_dim")?;
        ensure!(heads.is_multiple_of(kv_heads), "{} does not divide the heads", config.name("num_key_value_heads"));
        ensure!(head_dim.is_multiple_of(4), "{} must be a multiple of 4", config.name("head_dim"));
        Ok(Self {
            shape: Attention { scale: 1.0, causal: false, ..Attention::new(heads, kv_heads, head_dim) },
            mlp_width: config.size("intermediate_size")?,
            is_clamped: config.flag("use_clipped_linears")?,
        })
    }

    fn emit(&self, b: &mut Emitter, x: Value, cos_sin: Value) -> Result<Value> {
        let width = b.program.width(x);
        let normed = b.norm(x, "input_layernorm", width)?;
        let branch = self.attention(b, normed, cos_sin)?;
        let branch = b.norm(branch, "post_attention_layernorm", width)?;
        let x = b.push(Op::Add { a: x, b: branch });

        let normed = b.norm(x, "pre_feedforward_layernorm", width)?;
        let gate = self.linear(b, normed, "mlp.gate_proj", self.mlp_width, |weight| weight)?;
        let up = self.linear(b, normed, "mlp.up_proj", self.mlp_width, |weight| weight)?;
        let gate = b.activate(gate, Activation::GeluTanh);
        let gated = b.push(Op::Mul { a: gate, b: up });
        let branch = self.linear(b, gated, "mlp.down_proj", width, |weight| weight)?;
        let branch = b.norm(branch, "post_feedforward_layernorm", width)?;
        Ok(b.push(Op::Add { a: x, b: branch }))
    }

    fn attention(&self, b: &mut Emitter, x: Value, cos_sin: Value) -> Result<Value> {
        let Attention { heads, kv_heads, head_dim, .. } = self.shape;
        let mut rotated = |part: &str, heads: usize| {
            let name = format!("self_attn.{part}_proj");
            let x = self.linear(b, x, &name, heads * head_dim, |weight| in_rope_order(&weight, head_dim))?;
            let gain = in_rope_order(&b.weight(&format!("self_attn.{part}_norm.weight"), &[head_dim])?, head_dim);
            let x = b.push(Op::Norm { x, gain, eps: b.eps });
            anyhow::Ok(b.push(Op::Rotate { x, cos_sin }))
        };
        let (q, k) = (rotated("q", heads)?, rotated("k", kv_heads)?);
        let v = self.linear(b, x, "self_attn.v_proj", kv_heads * head_dim, |weight| weight)?;
        let v = b.push(Op::Norm { x: v, gain: Weight::filled(head_dim, 1.0), eps: b.eps });
        let mixed = b.push(Op::attention([q, k, v], self.shape));
        let width = b.program.width(x);
        self.linear(b, mixed, "self_attn.o_proj", width, |weight| weight)
    }

    fn linear(
        &self,
        b: &mut Emitter,
        mut x: Value,
        name: &str,
        width: usize,
        reorder: impl Fn(Weight) -> Weight,
    ) -> Result<Value> {
        let weight = reorder(b.weight(&format!("{name}.linear.weight"), &[width, b.program.width(x)])?);
        if self.is_clamped {
            x = b.clamp(x, &format!("{name}.input"))?;
        }
        x = b.push(Op::Linear { x, weight, bias: None });
        if self.is_clamped { b.clamp(x, &format!("{name}.output")) } else { Ok(x) }
    }
}

/// A stored head turns its first quarter with its second by the column, and its third with its fourth by the row. This
/// gives the order of [`PatchPositions::rope`].
fn in_rope_order(weight: &Weight, head_dim: usize) -> Weight {
    let quarter = head_dim / 4;
    let stored = |at: usize| at / head_dim * head_dim + [2, 0, 3, 1][at % head_dim / quarter] * quarter + at % quarter;
    let count = if weight.rows == 1 { weight.cols } else { weight.rows };
    select_channels(weight, &weight.name, &Vec::from_iter((0..count).map(stored)))
}
