//! Gemma 4's assistant: narrow Gemma 4 layers that read the keys and values of the target's last sliding and full layers.

use std::path::Path;

use anyhow::{Result, ensure};
use tokmill_program::{Attention, Drafting, Head, Kv, Op, Program, Value, Vocabulary};

use super::target::TargetModel;
use crate::config::Config;
use crate::families::{Architecture, gemma4};
use crate::files::Json;
use crate::layers::Builder;
use crate::tensors::Tensors;

pub fn read(folder: &Path, json: &Json, target: &TargetModel) -> Result<Head> {
    let kind: String = json.require("model_type")?;
    ensure!(
        kind == "gemma4_assistant",
        "{} is `{kind}`, but the method mtp takes a gemma4_assistant, or no model for the checkpoint's own layer",
        json.name("model_type")
    );
    let mut text = (gemma4::MULTIMODAL.text_config)(json.clone())?;
    text.set("num_kv_shared_layers", text.size("num_hidden_layers")?);
    let Architecture { config, .. } = Architecture::new(text)?;
    let width = target.config.hidden;
    target.expect(json, "backbone_hidden_size", width)?;
    target.expect(&config.json, "vocab_size", target.config.vocab)?;
    let tensors = Tensors::open(folder, config.quantization.as_ref())?;

    let mut b = Builder::new(&config, &tensors);
    let embedding = b.push(Op::Embed { table: target.table()? });
    let embedding = b.scale(embedding, (width as f64).sqrt());
    let state = b.push(Op::Input { width });
    let x = b.side_by_side(&[embedding, state]);
    let x = b.linear(x, "pre_projection", config.hidden, false)?;
    let last_of_each_kind = target.program.attentions().enumerate();
    let caches = last_of_each_kind.map(|(layer, shape)| (shape.window.is_some(), Kv::Target { layer })).collect();
    let x = gemma4::layers(&config, &mut b, x, None, caches)?;
    let x = b.push(Op::Select { x });
    let x = b.norm(x, "model.norm", config.hidden)?;
    let state = b.linear(x, "post_projection", width, false)?;
    let vocabulary = clusters(json, &mut b, x, target)?;
    let output = if b.has("lm_head.weight") { "lm_head" } else { "model.embed_tokens" };
    b.linear(x, output, config.vocab, false)?;
    tensors.check(|name| name == "model.embed_tokens.weight")?;

    let decoder = b.finish();
    check_caches(&decoder, target.program)?;
    let (taps, projection) = target.final_state()?;
    Ok(Head { taps, projection, decoder, drafting: Drafting::Chain { state }, vocabulary })
}

fn clusters(json: &Json, b: &mut Builder, x: Value, target: &TargetModel) -> Result<Vocabulary> {
    if !json.flag("use_ordered_embeddings")? {
        return Ok(Vocabulary::All);
    }
    let Config { vocab, .. } = *b.config;
    let count = json.optional_size("num_centroids")?.unwrap_or(2048);
    ensure!(
        vocab.is_multiple_of(count),
        "{} is {count}, which does not divide {vocab} tokens",
        json.name("num_centroids")
    );
    let name = "masked_embedding.token_ordering";
    Ok(Vocabulary::Clusters {
        scores: b.linear(x, "masked_embedding.centroids", count, false)?,
        kept: json.optional_size("centroid_intermediate_top_k")?.unwrap_or(32),
        members: target.tokens(b.integers(name, vocab)?, name)?.into(),
    })
}

fn check_caches(decoder: &Program, target: &Program) -> Result<()> {
    let stored: Vec<Attention> = target.attentions().collect();
    let layout = |shape: &Attention| (shape.kv_heads, shape.head_dim, shape.value_dim, shape.window);
    for op in decoder.ops() {
        let Op::Attention { kv: Kv::Target { layer }, shape, .. } = op else { continue };
        let (own, wanted) = (layout(shape), layout(&stored[*layer]));
        ensure!(
            own == wanted && !stored[*layer].is_latent,
            "it reads the model's layer {layer}, whose KV heads, widths and window are {wanted:?}, but its own are \
             {own:?}; choose this model's assistant"
        );
        ensure!(shape.window != Some(1), "its sliding_window is 1, which leaves it no key to read");
    }
    Ok(())
}
