//! The fields of a config that several architectures have.

use anyhow::Result;
use serde_json::Value;

use super::keys::Keys;

/// Adds the fields of DeepSeek's routing. A file that routes by a softmax may not say so, but it lacks the bias's tensor.
pub fn with_sigmoid(keys: &Keys, mut fields: Value) -> Result<Value> {
    const SIGMOID: f64 = 2.0;
    keys.only("expert_gating_func", &[SIGMOID])?;
    let groups = keys.nonzero_size("expert_group_count")?.unwrap_or(1);
    fields["n_group"] = groups.into();
    fields["topk_group"] = if groups > 1 { keys.size("expert_group_used_count")? } else { 1 }.into();
    fields["norm_topk_prob"] = keys.flag("expert_weights_norm")?.into();
    fields["routed_scaling_factor"] = keys.nonzero("expert_weights_scale")?.unwrap_or(1.0).into();
    fields["moe_intermediate_size"] = keys.size("expert_feed_forward_length")?.into();
    fields["n_shared_experts"] = keys.size("expert_shared_count")?.into();
    fields["first_k_dense_replace"] = keys.nonzero_size("leading_dense_block_count")?.unwrap_or(0).into();
    Ok(fields)
}

/// Adds the fields of Granite's multipliers.
pub fn granite_factors(keys: &Keys, mut fields: Value) -> Result<Value> {
    let usual_scale = (keys.head_dim()? as f64).powf(-0.5);
    fields["attention_multiplier"] = keys.nonzero("attention.scale")?.unwrap_or(usual_scale).into();
    fields["embedding_multiplier"] = keys.nonzero("embedding_scale")?.into();
    fields["residual_multiplier"] = keys.nonzero("residual_scale")?.into();
    fields["logits_scaling"] = keys.nonzero("logit_scale")?.into();
    Ok(fields)
}
