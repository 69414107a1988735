//! The Qwen shapes of the benchmark.

use serde_json::{Value, json};
use tokmill_program::Program;

use crate::checkpoint::Checkpoint;

pub const VOCAB: usize = 151_936;
/// The second layer shows how one hands over to the next.
const LAYERS: usize = 2;

/// The sizes of a Qwen3 or Qwen3.5 model.
pub struct Shape {
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head: usize,
    /// Of the MLP, or of each expert.
    inner: usize,
    experts: Option<usize>,
    tied: bool,
    /// Its first layer is a Gated DeltaNet of 16 key heads and 32 value heads, and its attention has a gate.
    is_hybrid: bool,
    /// Its layers' matrices are in 4 bits, with groups of 128.
    is_w4a16: bool,
}

pub const QWEN3_8B: Shape = Shape {
    hidden: 4096,
    heads: 32,
    kv_heads: 8,
    head: 128,
    inner: 12288,
    experts: None,
    tied: false,
    is_hybrid: false,
    is_w4a16: false,
};
pub const QWEN3_0_6B: Shape = Shape { hidden: 1024, heads: 16, inner: 3072, tied: true, ..QWEN3_8B };
pub const QWEN3_8B_W4A16: Shape = Shape { is_w4a16: true, ..QWEN3_8B };
pub const QWEN3_MOE: Shape = Shape { hidden: 2048, kv_heads: 4, inner: 768, experts: Some(128), ..QWEN3_8B };
pub const QWEN3_5_9B: Shape = Shape { heads: 16, kv_heads: 4, head: 256, is_hybrid: true, ..QWEN3_8B };

impl Shape {
    fn config(&self) -> Value {
        let mut config = json!({
            "model_type": "qwen3", "vocab_size": VOCAB, "hidden_size": self.hidden, "intermediate_size": self.inner,
            "num_hidden_layers": LAYERS, "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads,
            "head_dim": self.head, "max_position_embeddings": 40_960, "rms_norm_eps": 1e-6, "tie_word_embeddings": self.tied,
        });
        if let Some(experts) = self.experts {
            config["model_type"] = json!("qwen3_moe");
            config["moe_intermediate_size"] = json!(self.inner);
            config["num_experts"] = json!(experts);
            config["num_experts_per_tok"] = json!(8);
        }
        if self.is_hybrid {
            config["model_type"] = json!("qwen3_5_text");
            let sizes = json!({
                "full_attention_interval": 2, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
                "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            });
            config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
        }
        if self.is_w4a16 {
            let weights =
                json!({"num_bits": 4, "type": "int", "symmetric": true, "strategy": "group", "group_size": 128});
            config["quantization_config"] = json!({
                "quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"],
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            });
        }
        config
    }

    fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let Self { hidden, heads, kv_heads, head, inner, .. } = *self;
        let attention = vec![
            ("self_attn.q_proj.weight", vec![(1 + usize::from(self.is_hybrid)) * heads * head, hidden]),
            ("self_attn.k_proj.weight", vec![kv_heads * head, hidden]),
            ("self_attn.v_proj.weight", vec![kv_heads * head, hidden]),
            ("self_attn.q_norm.weight", vec![head]),
            ("self_attn.k_norm.weight", vec![head]),
            ("self_attn.o_proj.weight", vec![hidden, heads * head]),
        ];
        let delta_net = vec![
            ("linear_attn.in_proj_qkv.weight", vec![8192, hidden]),
            ("linear_attn.in_proj_z.weight", vec![4096, hidden]),
            ("linear_attn.in_proj_a.weight", vec![32, hidden]),
            ("linear_attn.in_proj_b.weight", vec![32, hidden]),
            ("linear_attn.conv1d.weight", vec![8192, 1, 4]),
            ("linear_attn.A_log", vec![32]),
            ("linear_attn.dt_bias", vec![32]),
            ("linear_attn.norm.weight", vec![128]),
            ("linear_attn.out_proj.weight", vec![hidden, 4096]),
        ];
        let mut layer =
            vec![("input_layernorm.weight", vec![hidden]), ("post_attention_layernorm.weight", vec![hidden])];
        layer.extend(match self.experts {
            Some(experts) => [
                ("mlp.gate.weight", vec![experts, hidden]),
                ("mlp.experts.gate_up_proj", vec![experts, 2 * inner, hidden]),
                ("mlp.experts.down_proj", vec![experts, hidden, inner]),
            ],
            None => [
                ("mlp.gate_proj.weight", vec![inner, hidden]),
                ("mlp.up_proj.weight", vec![inner, hidden]),
                ("mlp.down_proj.weight", vec![hidden, inner]),
            ],
        });
        let mut all = vec![("model.embed_tokens.weight".into(), vec![VOCAB, hidden])];
        all.push(("model.norm.weight".into(), vec![hidden]));
        if !self.tied {
            all.push(("lm_head.weight".into(), vec![VOCAB, hidden]));
        }
        for index in 0..LAYERS {
            let mixer = if self.is_hybrid && index == 0 { &delta_net } else { &attention };
            all.extend(
                layer.iter().chain(mixer).map(|(name, shape)| (format!("model.layers.{index}.{name}"), shape.clone())),
            );
        }
        all
    }

    pub fn program(&self) -> Program {
        let mut checkpoint = Checkpoint::default();
        for (name, shape) in self.tensors() {
            if self.is_w4a16 && name.ends_with("_proj.weight") {
                checkpoint.add_as(&format!("{name}_packed"), ("I32", 4), &[shape[0], shape[1] / 8]);
                checkpoint.add(&format!("{name}_scale"), &[shape[0], shape[1] / 128]);
            } else {
                checkpoint.add(&name, &shape);
            }
        }
        checkpoint.program(&self.config())
    }
}
