//! Z-Image, from a diffusers folder: Qwen3 reads the prompt, a transformer denoises patches of latents, and a VAE paints them.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Activation, Affine, Attention, Op, Program, Rope, Value, Weight};

pub use super::vae::Vae;
use super::{qwen3, vae};
use crate::config::{Config, Schedule, TensorNames};
use crate::files::Json;
use crate::layers::{Builder, Emitter, GatedMlp};
use crate::tensors::{Tensors, paired_by_halves};

pub const INDEX: &str = "model_index.json";
/// The folders that are read.
pub const PARTS: [&str; 5] = ["scheduler", "text_encoder", "tokenizer", "transformer", "vae"];

/// In both programs, `pads` has a 1 for each row that fills a sequence up, and `cos_sin` covers those rows too.
pub struct ZImage {
    /// From the prompt's rows of `table`, their cosines and sines by `text_rope`, `pads` and `cos_sin`, to the caption.
    pub captioner: Program,
    pub table: Weight,
    pub text_rope: Arc<Rope>,
    /// From patches, `pads`, `cos_sin`, the caption, the `cos_sin` of both and the time's waves, to each patch's velocity. The
    /// rows of the pads and the caption follow.
    pub denoiser: Program,
    /// The frequencies of the rope's three axes: the place in the text, the row, and the column.
    pub axes: [Vec<f64>; 3],
    pub time_scale: f32,
    pub schedule: Schedule,
    pub vae: Vae,
}

impl ZImage {
    /// Latents to a patch, down and across.
    pub const PATCH: usize = 2;
    /// Sequences are filled up to a multiple of this.
    pub const MULTIPLE: usize = 32;
    pub const WAVES: usize = 256;
}

/// The transformer's sizes.
struct Shape {
    width: usize,
    attention: Attention,
    qk_norm: bool,
    refiners: usize,
    eps: f32,
}

pub fn check_index(folder: &Path) -> Result<()> {
    Json::read(&folder.join(INDEX))?.expect("_class_name", "ZImagePipeline")
}

pub fn read(folder: &Path) -> Result<ZImage> {
    check_index(folder)?;
    let within = |part: &'static str| move || format!("in its folder {part}");
    let vae = vae::read(&folder.join("vae")).with_context(within("vae"))?;
    let schedule = Schedule::read(&folder.join("scheduler")).with_context(within("scheduler"))?;
    let (text, table, text_rope) = text_encoder(&folder.join("text_encoder")).with_context(within("text_encoder"))?;
    let transformer = || {
        let folder = folder.join("transformer");
        let (json, tensors) = (Json::read(&folder.join("config.json"))?, Tensors::open(&folder, None)?);
        json.expect("in_channels", vae.channels)?;
        let (width, heads, dims): (_, _, [usize; 3]) =
            (json.size("dim")?, json.size("n_heads")?, json.require("axes_dims")?);
        let is_usable = dims.iter().all(|dim| dim.is_multiple_of(2) && *dim <= width)
            && dims.iter().sum::<usize>() * heads == width;
        ensure!(is_usable, "{} must be even, and add up to dim / n_heads", json.name("axes_dims"));
        let shape = Shape {
            width,
            attention: Attention { causal: false, ..Attention::new(heads, heads, width / heads) },
            qk_norm: json.get("qk_norm")?.unwrap_or(true),
            refiners: json.require("n_refiner_layers")?,
            eps: json.positive("norm_eps")? as f32,
        };
        let theta = json.positive("rope_theta")?;
        let captioner = captioner(text, &tensors, &shape)?;
        let denoiser = denoiser(&tensors, &shape, json.size("n_layers")?, vae.channels * ZImage::PATCH.pow(2))?;
        tensors.check(is_of_another_patch_size)?;
        anyhow::Ok(ZImage {
            captioner,
            table,
            text_rope,
            denoiser,
            axes: dims.map(|dim| (0..dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / dim as f64)).collect()),
            time_scale: json.positive("t_scale")? as f32,
            schedule,
            vae,
        })
    };
    transformer().with_context(within("transformer"))
}

/// The pipeline uses patches of 2 by 2 alone.
fn is_of_another_patch_size(name: &str) -> bool {
    let size = name.strip_prefix("all_x_embedder.").or(name.strip_prefix("all_final_layer."));
    size.is_some_and(|size| !size.starts_with("2-1."))
}

/// Qwen3 without its last layer.
fn text_encoder(folder: &Path) -> Result<(Program, Weight, Arc<Rope>)> {
    let json = Json::read(&folder.join("config.json"))?;
    json.expect("model_type", "qwen3")?;
    json.expect("use_sliding_window", false)?;
    // It may have been saved without its head.
    let names = TensorNames { roots: &["model.", ""], ..TensorNames::USUAL };
    let mut config = Config::new(json, &(qwen3::FAMILY.defaults)(), names)?;
    let tensors = Tensors::open(folder, config.quantization.as_ref())?;
    config.layers -= 1;
    let (mut b, attention) = (Builder::new(&config, &tensors), qwen3::attention(&config)?);
    let [x, cos_sin] = [config.hidden, config.attention.head_dim].map(|width| b.push(Op::Input { width }));
    b.cos_sin = Some(cos_sin);
    let x = b.layers(x, |b, h, _| attention.emit(b, h), |b, h, _| GatedMlp::PLAIN.emit(b, h))?;
    ensure!(x == b.program.output(), "{} must be at least 2", config.json.name("num_hidden_layers"));
    // Prompts look their rows up for as long as the model is served, so this must not be the file's.
    let stored = b.table()?;
    let table = stored.detached();
    stored.evict();
    let unused = [format!("{}layers.{}.", b.root, config.layers), format!("{}norm.", b.root)];
    tensors.check(|name| name.starts_with("lm_head.") || unused.iter().any(|start| name.starts_with(start)))?;
    Ok((b.finish(), table, config.rope.clone()))
}

/// It goes on from the text encoder with the part of the transformer that is the same at every step.
fn captioner(text: Program, tensors: &Tensors, shape: &Shape) -> Result<Program> {
    let (mut b, x) = (Emitter::new(tensors, shape.eps), text.output());
    b.program = text;
    let x = b.norm(x, "cap_embedder.0", b.program.width(x))?;
    let x = b.linear(x, "cap_embedder.1", shape.width, true)?;
    let (mut x, cos_sin) = padded(&mut b, x, "cap_pad_token", shape)?;
    for layer in 0..shape.refiners {
        x = block(&mut b, &format!("context_refiner.{layer}."), [x, cos_sin], None, shape)?;
    }
    Ok(b.program)
}

fn denoiser(tensors: &Tensors, shape: &Shape, layers: usize, patch: usize) -> Result<Program> {
    let (mut b, width) = (Emitter::new(tensors, shape.eps), shape.width);
    let x = b.push(Op::Input { width: patch });
    let x = b.linear(x, "all_x_embedder.2-1", width, true)?;
    let (mut x, own_cos_sin) = padded(&mut b, x, "x_pad_token", shape)?;
    let [caption, cos_sin, time] =
        [width, shape.attention.head_dim, ZImage::WAVES].map(|width| b.push(Op::Input { width }));
    let time = b.linear(time, "t_embedder.mlp.0", 1024, true)?;
    let time = b.activate(time, Activation::Silu);
    let time = b.linear(time, "t_embedder.mlp.2", width.min(256), true)?;
    for layer in 0..shape.refiners {
        x = block(&mut b, &format!("noise_refiner.{layer}."), [x, own_cos_sin], Some(time), shape)?;
    }
    x = b.push(Op::Join { a: x, b: caption });
    for layer in 0..layers {
        x = block(&mut b, &format!("layers.{layer}."), [x, cos_sin], Some(time), shape)?;
    }
    b.scope = "all_final_layer.2-1.".into();
    let time = b.activate(time, Activation::Silu);
    let by = modulation(&mut b, time, "adaLN_modulation.1", 1, width)?[0];
    let [gain, bias] = [1.0, 0.0].map(|value| Weight::from_values("final norm", [1, width], vec![value; width]));
    let x = b.push(Op::LayerNorm { x, affine: Affine { gain, bias, eps: 1e-6 } });
    let x = b.push(Op::Modulate { x, by });
    b.linear(x, "linear", patch, true)?;
    Ok(b.program)
}

/// Follows `x` with a learned row for each row of a new input. Returns the input of their `cos_sin` too.
fn padded(b: &mut Emitter, x: Value, token: &str, shape: &Shape) -> Result<(Value, Value)> {
    let weight = Weight::from_values(token, [shape.width, 1], b.weight(token, &[1, shape.width])?.row(0));
    let [ones, cos_sin] = [1, shape.attention.head_dim].map(|width| b.push(Op::Input { width }));
    let pads = b.push(Op::Linear { x: ones, weight, bias: None });
    Ok((b.push(Op::Join { a: x, b: pads }), cos_sin))
}

/// What the time multiplies by: a scale of `1 + x`, a gate of `tanh(x)`, and so on in turn.
fn modulation(b: &mut Emitter, time: Value, name: &str, parts: usize, width: usize) -> Result<Vec<Value>> {
    let weights = b.slices(&format!("{name}.weight"), &[parts * width, b.program.width(time)], &vec![width; parts])?;
    let biases = b.weight(&format!("{name}.bias"), &[parts * width])?.row(0);
    let part = |((weight, bias), is_scale): ((Weight, &[f32]), bool)| {
        let bias = Weight::from_values(&weight.name, [1, width], bias.iter().map(|bias| bias + f32::from(is_scale)));
        let x = b.push(Op::Linear { x: time, weight, bias: Some(bias) });
        if is_scale { x } else { b.activate(x, Activation::Tanh) }
    };
    Ok(weights.into_iter().zip(biases.chunks(width)).zip([true, false].into_iter().cycle()).map(part).collect())
}

fn block(
    b: &mut Emitter,
    scope: &str,
    [mut x, cos_sin]: [Value; 2],
    time: Option<Value>,
    shape: &Shape,
) -> Result<Value> {
    b.scope = scope.into();
    let factors = time.map(|time| modulation(b, time, "adaLN_modulation.0", 4, shape.width)).transpose()?;
    let mut factors = factors.into_iter().flatten();
    let mut modulated = |b: &mut Emitter, x, norm: String| {
        let x = b.norm(x, &norm, shape.width)?;
        anyhow::Ok(factors.next().map_or(x, |by| b.push(Op::Modulate { x, by })))
    };
    for name in ["attention", "ffn"] {
        let normed = modulated(b, x, format!("{name}_norm1"))?;
        let branch =
            if name == "ffn" { feed_forward(b, normed, shape.width)? } else { attention(b, normed, cos_sin, shape)? };
        let branch = modulated(b, branch, format!("{name}_norm2"))?;
        x = b.push(Op::Add { a: x, b: branch });
    }
    Ok(x)
}

fn attention(b: &mut Emitter, x: Value, cos_sin: Value, shape: &Shape) -> Result<Value> {
    let (width, head) = (shape.width, shape.attention.head_dim);
    let [q, k] = ["q", "k"].map(|part| {
        let weight = paired_by_halves(&b.weight(&format!("attention.to_{part}.weight"), &[width, width])?, head);
        let mut x = b.push(Op::Linear { x, weight, bias: None });
        if shape.qk_norm {
            let gain = paired_by_halves(&b.weight(&format!("attention.norm_{part}.weight"), &[head])?, head);
            x = b.push(Op::Norm { x, gain, eps: 1e-5 });
        }
        anyhow::Ok(b.push(Op::Rotate { x, cos_sin }))
    });
    let v = b.linear(x, "attention.to_v", width, false)?;
    let mixed = b.push(Op::attention([q?, k?, v], shape.attention));
    b.linear(mixed, "attention.to_out.0", width, false)
}

fn feed_forward(b: &mut Emitter, x: Value, width: usize) -> Result<Value> {
    let [gate, up] = ["w1", "w3"].map(|name| b.linear(x, &format!("feed_forward.{name}"), width * 8 / 3, false));
    let gated = b.push(Op::SwiGlu { gate: gate?, up: up? });
    b.linear(gated, "feed_forward.w2", width, false)
}
