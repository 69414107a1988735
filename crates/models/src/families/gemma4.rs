//! Gemma 4's text model: Gemma 3's layers, with wider heads in the full ones. Some sizes have experts beside the MLP. Others
//! have an input for each layer, and their last layers read the keys and values of earlier ones.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tokmill_program::{Attention, Kv, Op, Slice, TokenId, Value, Weight};

use super::family::{Family, Multimodal, nested_text_config};
use super::gemma4_vision;
use crate::config::{Config, GLOBAL_HEADS, TensorNames, layer_kinds};
use crate::files::Json;
use crate::layers::moe::{Experts, Layout, Moe};
use crate::layers::{Builder, GatedMlp, Role};

pub const FAMILY: Family = Family { respell, placeholder, ..Family::new("gemma4_text", defaults, build) };

pub const MULTIMODAL: Multimodal = Multimodal {
    name: "gemma4",
    text_config,
    tensors: TensorNames {
        roots: &["model.language_model."],
        encoder: &["model.vision_tower.", "model.embed_vision."],
        unserved: &["model.audio_tower.", "model.embed_audio."],
        ..TensorNames::USUAL
    },
    vision: Some(gemma4_vision::VISION),
};

/// As published, and as quantisers save them.
const LAYOUTS: [Layout; 2] = [
    Layout {
        router: "router.proj",
        experts: Experts::Fused { gate_up: "experts.gate_up_proj", down: "experts.down_proj" },
    },
    Layout {
        router: "router.proj",
        experts: Experts::Separate { prefix: "experts", names: ["gate_proj", "up_proj", "down_proj"] },
    },
];

fn defaults() -> serde_json::Value {
    json!({
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "layer_types": null, "sliding_window": 512,
        "hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": null, "tie_word_embeddings": true,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144, "use_bidirectional_attention": null,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    })
}

fn text_config(whole: Json) -> Result<Json> {
    let mut text = nested_text_config(&whole, true)?;
    text.set_default("model_type", FAMILY.name);
    let own_ends = whole.require_object("text_config")?.ids("eos_token_id")?;
    text.set("eos_token_id", [whole.ids("eos_token_id")?, own_ends].concat());
    Ok(text)
}

/// The published configs give the heads of full layers under two keys. transformers saves them for each of those layers.
fn respell(json: &mut Json) -> Result<()> {
    json.set("num_experts_per_tok", json.optional_size("top_k_experts")?);
    let (usual_kv_heads, usual_head_dim) = (json.size("num_key_value_heads")?, json.size("head_dim")?);
    if json.get::<serde_json::Value>("per_layer_config")?.is_none() {
        let own = if json.flag("attention_k_eq_v")? { json.optional_size(GLOBAL_HEADS[0])? } else { None };
        json.set(GLOBAL_HEADS[0], own.unwrap_or(usual_kv_heads));
        return Ok(());
    }
    let mut of_layers = Vec::new();
    let listed = json.object("per_layer_config")?.unwrap_or_default();
    for layer in listed.keys() {
        let own = listed.object(layer)?.unwrap_or_default();
        if let Some(key) = own.keys().find(|key| !["num_key_value_heads", "head_dim"].contains(key)) {
            bail!("{} is set, but layers may differ only in their heads", own.name(key));
        }
        let kv_heads = own.optional_size("num_key_value_heads")?.unwrap_or(usual_kv_heads);
        of_layers.push([kv_heads, own.optional_size("head_dim")?.unwrap_or(usual_head_dim)]);
    }
    // A layer that has other heads than its kind has tensors of other shapes, and is refused for those.
    let heads = of_layers.into_iter().find(|&own| own != [usual_kv_heads, usual_head_dim]);
    for (key, size) in GLOBAL_HEADS.into_iter().zip(heads.unwrap_or([usual_kv_heads, usual_head_dim])) {
        json.set(key, size);
    }
    json.set("per_layer_config", ());
    Ok(())
}

/// A picture's tokens have the per-layer inputs of the padding token.
fn placeholder(config: &Config) -> Result<TokenId> {
    let (key, vocab) = ("pad_token_id", config.vocab);
    let token = config.json.get(key)?.unwrap_or(0);
    ensure!((token as usize) < vocab, "{} is {token}, but there are {vocab} tokens", config.json.name(key));
    Ok(token)
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let json = &config.json;
    json.expect("use_bidirectional_attention", "vision")?;
    let kinds = [("full_attention", false), ("sliding_attention", true)];
    let slides = layer_kinds(config, "layer_types", &kinds, |layer| (layer + 1) % 6 != 0)?;
    let first_sharing = config.layers.saturating_sub(json.get("num_kv_shared_layers")?.unwrap_or(0));
    let mut moe =
        json.flag("enable_moe_block")?.then(|| Moe::new(config, "moe_intermediate_size", true)).transpose()?;
    moe.iter_mut().for_each(|moe| moe.scales = Some("router.per_expert_scale"));
    let is_doubled = json.flag("use_double_wide_mlp")?;
    // The last attention so far of each kind that has stored keys and values.
    let mut caches = HashMap::new();

    let x = b.embed()?;
    let x = b.scale(x, (config.hidden as f64).sqrt());
    let inputs = per_layer_inputs(config, b, x)?;
    let x = b.each_layer(x, |b, x, layer| {
        // transformers makes the last layer full, whatever the list says.
        let (slides, shares) = (slides(layer) && layer + 1 < config.layers, layer >= first_sharing);
        let x = b.residual(x, "input_layernorm", |b, h| {
            let shared = shares.then(|| {
                caches.get(&slides).copied().with_context(|| {
                    format!(
                        "{} leaves layer {layer} no layer of its kind to share with",
                        json.name("num_kv_shared_layers")
                    )
                })
            });
            let mixed = attention(config, b, h, slides, shared.transpose()?)?;
            caches.extend((!shares).then_some((slides, mixed)));
            let branch = b.linear(mixed, "self_attn.o_proj", config.hidden, json.flag("attention_bias")?)?;
            b.norm(branch, "post_attention_layernorm", config.hidden)
        })?;
        let mut x = b.residual(x, "pre_feedforward_layernorm", |b, h| {
            let width = json.size("intermediate_size")? * if is_doubled && shares { 2 } else { 1 };
            let mut branch = GatedMlp::PLAIN.emit_with_width(b, h, width)?;
            if let Some(moe) = &moe {
                branch = add_experts(b, moe, x, branch)?;
            }
            b.norm(branch, "post_feedforward_layernorm", config.hidden)
        })?;
        if let Some(inputs) = inputs {
            x = add_layer_input(b, x, inputs, layer)?;
        }
        let factor = b.constant("layer_scalar")?;
        Ok(b.scale(x, factor.into()))
    })?;
    let logits = b.logits(x)?;
    Ok(json.optional_positive("final_logit_softcapping")?.map_or(logits, |cap| b.soft_cap(logits, cap)))
}

/// Up to the attention op. `shared` is the one whose keys and values it reads, if it has none of its own.
fn attention(config: &Config, b: &mut Builder, x: Value, slides: bool, shared: Option<Value>) -> Result<Value> {
    let json = &config.json;
    let window = slides.then(|| json.size("sliding_window")).transpose()?;
    let (shape, rope) =
        if slides { (config.attention, &config.sliding_rope) } else { (config.full_attention, &config.rope) };
    let bidirectional_embeddings = slides && json.get::<String>("use_bidirectional_attention")?.is_some();
    let shape = Attention { scale: 1.0, window, bidirectional_embeddings, ..shape };
    let Attention { heads, kv_heads, head_dim, .. } = shape;
    let bias = json.flag("attention_bias")?;
    let q = b.linear(x, "self_attn.q_proj", heads * head_dim, bias)?;
    let q = b.norm(q, "self_attn.q_norm", head_dim)?;
    let q = b.rope(q, rope);
    if let Some(attention) = shared {
        // The published checkpoints have these all the same.
        ["k_proj", "v_proj", "k_norm"].iter().for_each(|name| b.pass_over(&format!("self_attn.{name}")));
        return Ok(b.push(Op::Attention { q, kv: Kv::Shared { attention }, shape, sinks: None }));
    }
    let k = b.linear(x, "self_attn.k_proj", kv_heads * head_dim, bias)?;
    let has_values = slides || !json.flag("attention_k_eq_v")?;
    let v = if has_values { b.linear(x, "self_attn.v_proj", kv_heads * head_dim, bias)? } else { k };
    let v = b.push(Op::Norm { x: v, gain: Weight::filled(head_dim, 1.0), eps: config.eps });
    let k = b.norm(k, "self_attn.k_norm", head_dim)?;
    let k = b.rope(k, rope);
    Ok(b.push(Op::attention([q, k, v], shape)))
}

/// The sum of what the MLP and the experts make of the stream, each normed. The router has a norm of its own.
fn add_experts(b: &mut Builder, moe: &Moe, stream: Value, dense: Value) -> Result<Value> {
    let Config { hidden, eps, .. } = *b.config;
    let dense = b.norm(dense, "post_feedforward_layernorm_1", hidden)?;
    let stored = b.weight("router.scale", &[hidden])?;
    let gains = stored.row(0).into_iter().map(|gain| gain / (hidden as f32).sqrt());
    let by = b.push(Op::Norm { x: stream, gain: Weight::from_values(&stored.name, [1, hidden], gains), eps });
    let x = b.norm(stream, "pre_feedforward_layernorm_2", hidden)?;
    let routed = moe.emit_routed_by(b, x, by, &LAYOUTS)?;
    let routed = b.norm(routed, "post_feedforward_layernorm_2", hidden)?;
    Ok(b.push(Op::Add { a: dense, b: routed }))
}

/// Those of all layers, end to end: a mean of the token's row in a second table, and a projection of its embedding.
fn per_layer_inputs(config: &Config, b: &mut Builder, embedding: Value) -> Result<Option<Value>> {
    let json = &config.json;
    let width = json.get::<u32>("hidden_size_per_layer_input")?.unwrap_or(0) as usize;
    if width == 0 {
        return Ok(None);
    }
    let (key, root) = ("vocab_size_per_layer_input", b.root);
    let rows = json.size(key)?;
    ensure!(rows >= config.vocab, "{} is {rows}, but there are {} tokens", json.name(key), config.vocab);
    let name = format!("{root}embed_tokens_per_layer.weight");
    let table = b.weight(&name, &[rows, config.layers * width])?;
    let stored = b.push_target(Op::Embed { table }, &name, Role::Table);
    let stored = b.scale(stored, (width as f64).sqrt());
    let projected = b.linear(embedding, &format!("{root}per_layer_model_projection"), config.layers * width, false)?;
    let projected = b.scale(projected, (config.hidden as f64).powf(-0.5));
    let projected = b.norm(projected, &format!("{root}per_layer_projection_norm"), width)?;
    let sum = b.push(Op::Add { a: projected, b: stored });
    Ok(Some(b.scale(sum, 0.5f64.sqrt())))
}

fn add_layer_input(b: &mut Builder, x: Value, inputs: Value, layer: usize) -> Result<Value> {
    let Config { hidden, layers, activation, .. } = *b.config;
    let width = b.program.width(inputs) / layers;
    let slices = vec![Slice { x: inputs, channels: layer * width..(layer + 1) * width }];
    let own = b.push(Op::Concat { slices, heads: 1 });
    let gate = b.linear(x, "per_layer_input_gate", width, false)?;
    let gate = b.activate(gate, activation);
    let gated = b.push(Op::Mul { a: gate, b: own });
    let branch = b.linear(gated, "per_layer_projection", hidden, false)?;
    let branch = b.norm(branch, "post_per_layer_input_norm", hidden)?;
    Ok(b.push(Op::Add { a: x, b: branch }))
}
