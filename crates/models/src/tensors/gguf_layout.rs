//! How llama.cpp's converter renames and reorders a checkpoint's tensors.

use tokmill_program::Weight;

use super::reorder::paired_by_halves;

/// transformers' names and GGUF's, without the layer before them and the `.weight` or `.bias` after.
const NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mamba.in_proj", "ssm_in"),
    ("mamba.conv1d", "ssm_conv1d"),
    ("mamba.norm", "ssm_norm"),
    ("mamba.out_proj", "ssm_out"),
];

/// The same for the tensors whose names have no such ending.
const WHOLE_NAMES: &[(&str, &str)] = &[
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("mamba.A_log", "ssm_a"),
    ("mamba.D", "ssm_d"),
    ("mamba.dt_bias", "ssm_dt.bias"),
    ("mixer.A_log", "ssm_a"),
    ("mixer.D", "ssm_d"),
    ("mixer.dt_bias", "ssm_dt.bias"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("ffn_gate_inp.e_score_correction_bias", "exp_probs_b.bias"),
];

#[derive(Clone, Copy)]
pub struct GgufLayout {
    /// The size of a head, if q and k have the channels that rotate together side by side.
    pub interleaved: Option<usize>,
    /// Names that take the place of the usual ones.
    pub renamed: &'static [(&'static str, &'static str)],
    /// The first layer of the draft head, if the file has one after the model's own layers.
    pub draft_head: Option<usize>,
}

impl GgufLayout {
    /// What a file calls the tensor that a family asks for.
    pub fn name(self, name: &str) -> String {
        let in_layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
        let (layer, name) = in_layer.map_or((String::new(), name), |(layer, name)| (format!("blk.{layer}."), name));
        if let Some((_, stored)) = WHOLE_NAMES.iter().find(|names| names.0 == name) {
            return format!("{layer}{stored}");
        }
        let (stem, suffix) = name.rsplit_once('.').unwrap_or((name, ""));
        let stem = self.renamed.iter().chain(NAMES).find(|names| names.0 == stem).map_or(stem, |names| names.1);
        format!("{layer}{stem}.{suffix}")
    }

    pub fn is_of_draft_head(self, stored_name: &str) -> bool {
        let layer = stored_name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')?.0.parse::<usize>().ok());
        layer.zip(self.draft_head).is_some_and(|(layer, first)| layer >= first)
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
