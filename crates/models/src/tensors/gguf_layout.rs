//! How llama.cpp's converter renames and reorders a checkpoint's tensors.

use std::sync::Arc;

use tokmill_program::Weight;

/// transformers' names and GGUF's, without the layer before them and the `.weight` or `.bias` after.
const NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

#[derive(Clone, Copy)]
pub struct GgufLayout {
    /// The size of a head, if q and k have the channels that rotate together side by side.
    pub interleaved: Option<usize>,
    /// Names that take the place of the usual ones.
    pub renamed: &'static [(&'static str, &'static str)],
}

impl GgufLayout {
    /// What a file calls the tensor that a family asks for.
    pub fn name(self, name: &str) -> String {
        let in_layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
        let (layer, name) = in_layer.map_or((String::new(), name), |(layer, name)| (format!("blk.{layer}."), name));
        let (stem, suffix) = name.rsplit_once('.').unwrap_or((name, ""));
        let stem = self.renamed.iter().chain(NAMES).find(|names| names.0 == stem).map_or(stem, |names| names.1);
        format!("{layer}{stem}.{suffix}")
    }

    /// The weight with its channels in transformers' order, which is a copy if that is not the file's.
    pub fn restore(self, weight: Weight) -> Weight {
        let is_rotated = weight.name.contains(".attn_q.") || weight.name.contains(".attn_k.");
        match self.interleaved.filter(|_| is_rotated) {
            Some(head) => paired_by_halves(&weight, head),
            None => weight,
        }
    }
}

/// A copy of a projection or a vector whose heads have the channels that rotate together side by side, with those half a
/// head apart.
pub fn paired_by_halves(weight: &Weight, head: usize) -> Weight {
    let stored = |channel: usize| channel / head * head + channel % (head / 2) * 2 + channel % head / (head / 2);
    if weight.rows == 1 {
        let values = weight.row(0);
        return Weight::from_values(
            &weight.name,
            [1, weight.cols],
            (0..weight.cols).map(|channel| values[stored(channel)]),
        );
    }
    let rows: Vec<_> = (0..weight.rows).map(|channel| weight.row_bytes(stored(channel))).collect();
    let copy = Weight::new(&weight.name, [weight.rows, weight.cols], weight.format.clone(), Arc::new(rows.concat()), 0);
    weight.evict();
    copy
}
