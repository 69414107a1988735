//! Pooling models, each with two layers and a small vocabulary.

use serde_json::{Value, json};
use tokmill_program::Program;

use crate::checkpoint::Checkpoint;
use crate::others::VOCAB;

pub fn bert_large() -> Program {
    let mut config: Value = serde_json::from_str(include_str!("../../../../bench/shapes/bert-large.json")).unwrap();
    config["num_hidden_layers"] = json!(2);
    config["vocab_size"] = json!(VOCAB);
    let mut checkpoint = Checkpoint::default();
    for (name, rows) in [("word", VOCAB), ("token_type", 2), ("position", 512)] {
        checkpoint.add(&format!("embeddings.{name}_embeddings.weight"), &[rows, 1024]);
    }
    let mut add_with_bias = |name: &str, shape: &[usize]| {
        checkpoint.add(&format!("{name}.weight"), shape);
        checkpoint.add(&format!("{name}.bias"), &shape[..1]);
    };
    add_with_bias("embeddings.LayerNorm", &[1024]);
    let layer: [(&str, &[usize]); 8] = [
        ("attention.self.query", &[1024, 1024]),
        ("attention.self.key", &[1024, 1024]),
        ("attention.self.value", &[1024, 1024]),
        ("attention.output.dense", &[1024, 1024]),
        ("attention.output.LayerNorm", &[1024]),
        ("intermediate.dense", &[4096, 1024]),
        ("output.dense", &[1024, 4096]),
        ("output.LayerNorm", &[1024]),
    ];
    for index in 0..2 {
        layer.iter().for_each(|(name, shape)| add_with_bias(&format!("encoder.layer.{index}.{name}"), shape));
    }
    checkpoint.pooling_program(&config)
}

/// ModernBERT-base as a reranker.
pub fn modernbert() -> Program {
    let mut checkpoint = Checkpoint::default();
    checkpoint.add("model.embeddings.tok_embeddings.weight", &[VOCAB, 768]);
    for norm in ["embeddings.norm", "layers.0.mlp_norm", "layers.1.attn_norm", "layers.1.mlp_norm", "final_norm"] {
        checkpoint.add(&format!("model.{norm}.weight"), &[768]);
    }
    let linears =
        [("attn.Wqkv", [2304, 768]), ("attn.Wo", [768, 768]), ("mlp.Wi", [2304, 768]), ("mlp.Wo", [768, 1152])];
    for layer in 0..2 {
        linears.iter().for_each(|(name, shape)| checkpoint.add(&format!("model.layers.{layer}.{name}.weight"), shape));
    }
    checkpoint.add("head.dense.weight", &[768, 768]);
    checkpoint.add("head.norm.weight", &[768]);
    checkpoint.add("classifier.weight", &[1, 768]);
    checkpoint.add("classifier.bias", &[1]);
    checkpoint.pooling_program(&json!({
        "architectures": ["ModernBertForSequenceClassification"], "model_type": "modernbert", "num_labels": 1,
        "num_hidden_layers": 2, "vocab_size": VOCAB,
    }))
}

/// The layers of a Qwen3 or a Gemma 3 that was saved without a head.
fn bare_decoder([hidden, queries, keys, head, inner]: [usize; 5], norms: &[&str]) -> Checkpoint {
    let mut checkpoint = Checkpoint::default();
    checkpoint.add("embed_tokens.weight", &[VOCAB, hidden]);
    checkpoint.add("norm.weight", &[hidden]);
    let tensors: [(&str, &[usize]); 9] = [
        ("self_attn.q_proj", &[queries, hidden]),
        ("self_attn.k_proj", &[keys, hidden]),
        ("self_attn.v_proj", &[keys, hidden]),
        ("self_attn.o_proj", &[hidden, queries]),
        ("self_attn.q_norm", &[head]),
        ("self_attn.k_norm", &[head]),
        ("mlp.gate_proj", &[inner, hidden]),
        ("mlp.up_proj", &[inner, hidden]),
        ("mlp.down_proj", &[hidden, inner]),
    ];
    for layer in 0..2 {
        tensors.iter().for_each(|(name, shape)| checkpoint.add(&format!("layers.{layer}.{name}.weight"), shape));
        norms.iter().for_each(|name| checkpoint.add(&format!("layers.{layer}.{name}_layernorm.weight"), &[hidden]));
    }
    checkpoint
}

/// Without its dense layers.
pub fn embedding_gemma() -> Program {
    let norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"];
    bare_decoder([768, 768, 256, 256, 1152], &norms).pooling_program(&json!({
        "model_type": "gemma3_text", "use_bidirectional_attention": true, "vocab_size": VOCAB, "hidden_size": 768,
        "intermediate_size": 1152, "num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1,
        "head_dim": 256, "sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"],
    }))
}

pub fn qwen3_embedding() -> Program {
    bare_decoder([1024, 2048, 1024, 128, 3072], &["input", "post_attention"]).pooling_program(&json!({
        "model_type": "qwen3", "vocab_size": VOCAB, "hidden_size": 1024, "intermediate_size": 3072,
        "num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6,
    }))
}
