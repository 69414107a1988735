//! The decoder of diffusers' `AutoencoderKL`: from a grid of latents to pixels between -1 and 1.

use std::path::Path;

use anyhow::{Result, ensure};
use tokmill_program::{Activation, Attention, Op, Program, Value, Window};

use crate::files::Json;
use crate::layers::Emitter;
use crate::tensors::Tensors;

const SQUARE: Window = Window { size: [3, 3], stride: [1, 1], padding: [1, 1], zoom: 1 };
const POINT: Window = Window { size: [1, 1], padding: [0, 0], ..SQUARE };

pub struct Vae {
    /// It takes `latent / scaling + shift`.
    pub program: Program,
    pub channels: usize,
    pub scaling: f32,
    pub shift: f32,
    /// Pixels to a latent, down and across.
    pub zoom: usize,
}

pub fn read(folder: &Path) -> Result<Vae> {
    let (json, tensors) = (Json::read(&folder.join("config.json"))?, Tensors::open(folder, None)?);
    json.expect("_class_name", "AutoencoderKL")?;
    json.expect("act_fn", "silu")?;
    let (widths, groups): (Vec<usize>, _) = (json.require("block_out_channels")?, json.size("norm_num_groups")?);
    let is_usable =
        (1..=8).contains(&widths.len()) && widths.iter().all(|width| *width > 0 && width.is_multiple_of(groups));
    ensure!(is_usable, "{} must be 1 to 8 multiples of norm_num_groups", json.name("block_out_channels"));
    json.expect("up_block_types", vec!["UpDecoderBlock2D"; widths.len()])?;

    let (mut b, channels, widest) =
        (Emitter::new(&tensors, 1e-6), json.size("latent_channels")?, widths[widths.len() - 1]);
    let mut x = b.push(Op::Input { width: channels });
    if json.get("use_post_quant_conv")?.unwrap_or(true) {
        x = b.conv(x, "post_quant_conv", channels, POINT)?;
    }
    b.scope = "decoder.".into();
    x = b.conv(x, "conv_in", widest, SQUARE)?;
    x = resnet(&mut b, x, "mid_block.resnets.0", widest, groups)?;
    if json.get("mid_block_add_attention")?.unwrap_or(true) {
        x = attention(&mut b, x, "mid_block.attentions.0", groups)?;
    }
    x = resnet(&mut b, x, "mid_block.resnets.1", widest, groups)?;
    for (block, &width) in widths.iter().rev().enumerate() {
        for layer in 0..=json.size("layers_per_block")? {
            x = resnet(&mut b, x, &format!("up_blocks.{block}.resnets.{layer}"), width, groups)?;
        }
        if block + 1 < widths.len() {
            x = b.conv(x, &format!("up_blocks.{block}.upsamplers.0.conv"), width, Window { zoom: 2, ..SQUARE })?;
        }
    }
    normed_conv(&mut b, x, ["conv_norm_out", "conv_out"], 3, groups)?;
    tensors.check(|name| name.starts_with("encoder.") || name.starts_with("quant_conv."))?;
    let (scaling, shift) = (json.positive("scaling_factor")? as f32, json.get("shift_factor")?.unwrap_or(0.0));
    Ok(Vae { program: b.program, channels, scaling, shift, zoom: 1 << (widths.len() - 1) })
}

fn normed_conv(b: &mut Emitter, x: Value, [norm, conv]: [&str; 2], width: usize, groups: usize) -> Result<Value> {
    let x = b.push(Op::GroupNorm { x, groups, affine: b.affine(x, norm)? });
    let x = b.activate(x, Activation::Silu);
    b.conv(x, conv, width, SQUARE)
}

fn resnet(b: &mut Emitter, x: Value, name: &str, width: usize, groups: usize) -> Result<Value> {
    let mut branch = x;
    for half in [1, 2] {
        branch = normed_conv(b, branch, [&format!("{name}.norm{half}"), &format!("{name}.conv{half}")], width, groups)?;
    }
    let x = if b.program.width(x) == width { x } else { b.conv(x, &format!("{name}.conv_shortcut"), width, POINT)? };
    Ok(b.push(Op::Add { a: x, b: branch }))
}

fn attention(b: &mut Emitter, x: Value, name: &str, groups: usize) -> Result<Value> {
    let (width, affine) = (b.program.width(x), b.affine(x, &format!("{name}.group_norm"))?);
    let normed = b.push(Op::GroupNorm { x, groups, affine });
    let [q, k, v] = ["q", "k", "v"].map(|part| b.linear(normed, &format!("{name}.to_{part}"), width, true));
    let mixed = b.push(Op::attention([q?, k?, v?], Attention { causal: false, ..Attention::new(1, 1, width) }));
    let branch = b.linear(mixed, &format!("{name}.to_out.0"), width, true)?;
    Ok(b.push(Op::Add { a: x, b: branch }))
}
