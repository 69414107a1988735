//! Whisper: an encoder of 30 s of speech, and a decoder that attends across to it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokmill_program::Activation::Gelu;
use tokmill_program::{Attention, Op, PAGE_TOKENS, Program, Value, Window};

use super::family::{Family, Multimodal};
use super::whisper_alignment::{self, WhisperAlignment};
use crate::config::whisper_generation::{WhisperGeneration, WhisperTokens};
use crate::config::{Config, TensorNames, processor};
use crate::files::Json;
use crate::layers::{Builder, Emitter};
use crate::tensors::Tensors;

pub const FAMILY: Family = Family::new("whisper", || json!({"tie_word_embeddings": true}), decoder);

pub const MULTIMODAL: Multimodal = Multimodal {
    name: FAMILY.name,
    text_config: decoder_config,
    tensors: TensorNames {
        roots: &["model.decoder."],
        heads: &["proj_out.weight"],
        encoder: &["model.encoder."],
        unserved: &[],
        ..TensorNames::USUAL
    },
    vision: None,
};

/// PyTorch's default.
const EPS: f32 = 1e-5;

pub struct Whisper {
    /// From `frames` of `bins`, to the decoder's source. That has a row for every two frames.
    pub encoder: Program,
    pub frames: usize,
    pub bins: usize,
    pub tokens: WhisperTokens,
    pub generation: WhisperGeneration,
    pub alignment: WhisperAlignment,
}

/// The decoder's sizes, under the names that text models have for them.
fn decoder_config(mut json: Json) -> Result<Json> {
    json.expect("activation_function", "gelu")?;
    json.expect("scale_embedding", false)?;
    let [width, heads] = [json.size("d_model")?, json.size("decoder_attention_heads")?];
    ensure!(width.is_multiple_of(heads), "{} does not divide d_model", json.name("decoder_attention_heads"));
    let context =
        json.size("max_source_positions")?.next_multiple_of(PAGE_TOKENS) + json.size("max_target_positions")?;
    let layers = json.size("decoder_layers")?;
    for (key, size) in [
        ("hidden_size", width),
        ("num_attention_heads", heads),
        ("num_hidden_layers", layers),
        ("max_position_embeddings", context),
    ] {
        json.set(key, size);
    }
    json.set("rms_norm_eps", EPS);
    json.set("architectures", ());
    Ok(json)
}

fn decoder(config: &Config, b: &mut Builder) -> Result<Value> {
    let (json, across) = (&config.json, Attention { causal: false, ..config.attention });
    let source = b.push(Op::Source { width: config.hidden, len: json.size("max_source_positions")? });
    let x = b.embed()?;
    let mut x = b.positions(x, "model.decoder.embed_positions", json.size("max_target_positions")?)?;
    for layer in 0..config.layers {
        b.scope = format!("model.decoder.layers.{layer}.");
        x = b.pre_normed(x, "self_attn_layer_norm", |b, x| b.attention(x, x, "self_attn", config.attention))?;
        x = b.pre_normed(x, "encoder_attn_layer_norm", |b, x| b.attention(x, source, "encoder_attn", across))?;
        x = b.pre_normed(x, "final_layer_norm", |b, x| b.mlp(x, "", json.size("decoder_ffn_dim")?, Gelu))?;
    }
    b.scope.clear();
    let x = b.push(Op::Select { x });
    let x = b.layer_norm(x, "model.decoder.layer_norm")?;
    b.head(x)
}

/// Refuses a spectrogram with other settings than those that every Whisper has.
fn check_features(folder: &Path) -> Result<()> {
    let Some(features) = processor::settings(folder, "feature_extractor")? else { return Ok(()) };
    let usual = [("sampling_rate", 16_000), ("n_fft", 400), ("hop_length", 160), ("dither", 0), ("padding_value", 0)];
    usual.into_iter().try_for_each(|(key, value)| features.expect(key, value))
}

pub fn read(folder: &Path) -> Result<Whisper> {
    let json = decoder_config(Json::read(&folder.join("config.json"))?)?;
    let tensors = Tensors::open(folder, None)?;
    let [width, vocab] = [json.size("d_model")?, json.size("vocab_size")?];
    let [bins, rows, heads] =
        [json.size("num_mel_bins")?, json.size("max_source_positions")?, json.size("encoder_attention_heads")?];
    ensure!(width.is_multiple_of(heads), "{} does not divide d_model", json.name("encoder_attention_heads"));
    let (mut b, shape) =
        (Emitter::new(&tensors, EPS), Attention { causal: false, ..Attention::new(heads, heads, width / heads) });
    let mut x = b.push(Op::Input { width: bins });
    for stride in [1, 2] {
        let window = Window { size: [1, 3], stride: [1, stride], padding: [0, 1], zoom: 1 };
        x = b.conv(x, &format!("model.encoder.conv{stride}"), width, window)?;
        x = b.activate(x, Gelu);
    }
    x = b.positions(x, "model.encoder.embed_positions", rows)?;
    for layer in 0..json.size("encoder_layers")? {
        b.scope = format!("model.encoder.layers.{layer}.");
        x = b.pre_normed(x, "self_attn_layer_norm", |b, x| b.attention(x, x, "self_attn", shape))?;
        x = b.pre_normed(x, "final_layer_norm", |b, x| b.mlp(x, "", json.size("encoder_ffn_dim")?, Gelu))?;
    }
    b.scope.clear();
    b.layer_norm(x, "model.encoder.layer_norm")?;
    tensors.check(|name| !MULTIMODAL.tensors.is_of_encoder(name))?;
    check_features(folder)?;
    let settings = Json::read(&folder.join("generation_config.json"))?;
    let tokens = WhisperTokens::read(&settings, vocab)
        .context("copy generation_config.json from the Whisper model that this one was trained from")?;
    let generation = WhisperGeneration::read(&settings, &json, &tokens, vocab)?;
    let alignment = whisper_alignment::read(&json, &settings, Emitter::new(&tensors, EPS))?;
    Ok(Whisper { encoder: b.program, frames: 2 * rows, bins, tokens, generation, alignment })
}
