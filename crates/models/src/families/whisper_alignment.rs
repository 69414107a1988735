//! Whisper's decoder as a program without KV, which reads a finished transcript and shows what its cross-attention
//! would compare. Words are timed from that.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tokmill_program::Activation::Gelu;
use tokmill_program::{Attention, Op, Program, Value, Weight};

use crate::files::Json;
use crate::layers::Emitter;
use crate::tensors::select_channels;

pub struct WhisperAlignment {
    /// Its inputs are the tokens' rows of `embedding`, and the encoder's output. For each layer with alignment heads in
    /// turn, its result has a row of their queries for each token, and then a row of their keys for each of the source.
    pub program: Program,
    /// It does not borrow from the checkpoint.
    pub embedding: Weight,
    /// For each of those layers, how many heads count, from the start of a row.
    pub head_counts: Vec<usize>,
    pub head_dim: usize,
    pub median_filter_width: usize,
    pub max_tokens: usize,
}

/// `json` is `config.json`, and `settings` is `generation_config.json`.
pub(super) fn read(json: &Json, settings: &Json, mut b: Emitter) -> Result<WhisperAlignment> {
    let [width, heads] = [json.size("d_model")?, json.size("decoder_attention_heads")?];
    let max_tokens = json.size("max_target_positions")?;
    let median_filter_width = json.optional_size("median_filter_width")?.unwrap_or(7);
    ensure!(median_filter_width % 2 == 1, "{} must be odd", json.name("median_filter_width"));
    let chosen = alignment_heads(settings, json.size("decoder_layers")?, heads)?;
    let head_counts: Vec<usize> = chosen.values().map(Vec::len).collect();
    let most_heads = head_counts.iter().copied().fold(0, usize::max);
    let last_layer = chosen.keys().copied().fold(0, usize::max);

    let shape = Attention::new(heads, heads, width / heads);
    let across = Attention { causal: false, ..shape };
    let [x, source] = [(); 2].map(|()| b.push(Op::Input { width }));
    let mut x = b.positions(x, "model.decoder.embed_positions", max_tokens)?;
    let mut result = None;
    for layer in 0..=last_layer {
        b.scope = format!("model.decoder.layers.{layer}.");
        x = b.pre_normed(x, "self_attn_layer_norm", |b, x| b.attention(x, x, "self_attn", shape))?;
        let normed = b.layer_norm(x, "encoder_attn_layer_norm")?;
        if let Some(heads) = chosen.get(&layer) {
            // A layer with fewer heads than another repeats them, so that all rows have one width.
            let starts = heads.iter().cycle().take(most_heads).map(|head| head * shape.head_dim);
            let channels: Vec<usize> = starts.flat_map(|start| start..start + shape.head_dim).collect();
            let queries = projection(&mut b, normed, "encoder_attn.q_proj", true, &channels)?;
            let keys = projection(&mut b, source, "encoder_attn.k_proj", false, &channels)?;
            let rows = b.push(Op::Join { a: queries, b: keys });
            result = Some(result.map_or(rows, |earlier| b.push(Op::Join { a: earlier, b: rows })));
        }
        if layer < last_layer {
            let attended = b.attention(normed, source, "encoder_attn", across)?;
            x = b.push(Op::Add { a: x, b: attended });
            x = b.pre_normed(x, "final_layer_norm", |b, x| b.mlp(x, "", json.size("decoder_ffn_dim")?, Gelu))?;
        }
    }

    b.scope.clear();
    // Of tied weights, a checkpoint may keep either.
    let table = "model.decoder.embed_tokens.weight";
    let table = if b.has(table) || !b.has("proj_out.weight") { table } else { "proj_out.weight" };
    let embedding = b.weight(table, &[json.size("vocab_size")?, width])?.detached();
    let head_dim = shape.head_dim;
    Ok(WhisperAlignment { program: b.program, embedding, head_counts, head_dim, median_filter_width, max_tokens })
}

/// By layer. OpenAI's default is every head in the upper half of the layers.
fn alignment_heads(settings: &Json, layers: usize, heads: usize) -> Result<BTreeMap<usize, Vec<usize>>> {
    let key = "alignment_heads";
    let mut listed: Vec<(usize, usize)> = settings.get(key)?.unwrap_or_default();
    // A distilled model may have kept its teacher's list.
    if listed.iter().any(|&(layer, head)| layer >= layers || head >= heads) {
        tracing::warn!("{} has heads that the model lacks, so its upper layers time words", settings.name(key));
        listed.clear();
    }
    if listed.is_empty() {
        return Ok((layers / 2..layers).map(|layer| (layer, (0..heads).collect())).collect());
    }
    let mut by_layer = BTreeMap::<usize, Vec<usize>>::new();
    listed.into_iter().for_each(|(layer, head)| by_layer.entry(layer).or_default().push(head));
    Ok(by_layer)
}

/// Some channels of a square projection.
fn projection(b: &mut Emitter, x: Value, name: &str, has_bias: bool, channels: &[usize]) -> Result<Value> {
    let width = b.program.width(x);
    let select = |whole: Weight| select_channels(&whole, &format!("{}[alignment]", whole.name), channels);
    let weight = select(b.weight(&format!("{name}.weight"), &[width, width])?);
    let bias = has_bias.then(|| b.weight(&format!("{name}.bias"), &[width]).map(select)).transpose()?;
    Ok(b.push(Op::Linear { x, weight, bias }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_upper_layers_stand_in_for_alignment_heads_that_are_missing_or_another_models() {
        let chosen = |listed| {
            let settings = Json::new(json!({"alignment_heads": listed}).as_object().unwrap().clone());
            Vec::from_iter(alignment_heads(&settings, 4, 2).unwrap())
        };
        assert_eq!(chosen(json!([[3, 1], [0, 1], [3, 0]])), [(0, vec![1]), (3, vec![1, 0])]);
        for listed in [json!(null), json!([]), json!([[1, 0], [4, 0]]), json!([[0, 2]])] {
            assert_eq!(chosen(listed), [(2, vec![0, 1]), (3, vec![0, 1])]);
        }
    }
}
