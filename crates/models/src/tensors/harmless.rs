//! The tensors that published checkpoints hold, and that no answer depends on. Any other unread tensor is refused.

/// The last parts of their names.
const ENDINGS: [&str; 21] = [
    // Buffers that transformers once saved. It now works them out from the config, whatever is stored.
    "rotary_emb.inv_freq",
    "rotary_emb.original_inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "position_ids",
    // Fixed scales for quantised activations and KV. Platforms take a scale from each token's own values, or need none.
    "input_global_scale",
    "input_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "q_scale",
    "q_zero_point",
    "k_scale",
    "k_zero_point",
    "v_scale",
    "v_zero_point",
    "kv_scale",
    "kv_cache_scaling_factor",
    "prob_scale",
    // Transformer Engine's records of training.
    "_extra_state",
];

/// Heads beside the one that gives the logits: TRL's value head, and those that draft tokens.
const BEGINNINGS: [&str; 3] = ["v_head.", "mtp.", "model.mtp_layers."];

pub fn is_harmless(name: &str) -> bool {
    let ends_with = |ending: &str| name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    ENDINGS.into_iter().any(ends_with) || BEGINNINGS.iter().any(|beginning| name.starts_with(beginning))
}

/// Some symmetric FP8 checkpoints store zero points all the same, and AutoGPTQ gives every layer a bias.
pub fn is_neutral(name: &str, bytes: &[u8]) -> bool {
    (name.ends_with(".weight_zero_point") || name.ends_with(".bias")) && bytes.iter().all(|&byte| byte == 0)
}
