//! How llama.cpp's converter renames and reorders a checkpoint's tensors.

use tokmill_program::Weight;

use crate::rope;

/// transformers' names and GGUF's, without the layer before them and the `.weight` or `.bias` after.
const NAMES: [(&str, &str); 14] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

#[derive(Clone, Copy)]
pub struct Layout {
    /// The size of a head, if q and k have the channels that turn together side by side.
    pub interleaved: Option<usize>,
}

/// What a file calls the tensor that a family asks for.
pub fn name(name: &str) -> String {
    let in_layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
    let (layer, name) = in_layer.map_or((String::new(), name), |(layer, name)| (format!("blk.{layer}."), name));
    let (stem, suffix) = name.rsplit_once('.').unwrap_or((name, ""));
    let stem = NAMES.iter().find(|names| names.0 == stem).map_or(stem, |names| names.1);
    format!("{layer}{stem}.{suffix}")
}

impl Layout {
    /// The weight with its channels in transformers' order, which is a copy if that is not the file's.
    pub fn restore(self, weight: Weight) -> Weight {
        let is_rotated = weight.name.contains(".attn_q.") || weight.name.contains(".attn_k.");
        match self.interleaved.filter(|_| is_rotated) {
            Some(head) => rope::paired_by_halves(&weight, head),
            None => weight,
        }
    }
}
