//! The benchmark's other shapes. Each has two layers of its config in `bench/shapes`, and a small vocabulary.

use serde_json::{Value, json};
use tokmill_program::Program;

use crate::checkpoint::Checkpoint;

pub const VOCAB: usize = 4096;

/// With the tensors outside the layers.
fn start(config: &str) -> (Value, Checkpoint) {
    let mut config: Value = serde_json::from_str(config).unwrap();
    config["num_hidden_layers"] = json!(2);
    config["vocab_size"] = json!(VOCAB);
    config["eos_token_id"] = json!(1);
    config["tie_word_embeddings"] = json!(true);
    let hidden = config["hidden_size"].as_u64().unwrap() as usize;
    let mut checkpoint = Checkpoint::default();
    checkpoint.add("model.embed_tokens.weight", &[VOCAB, hidden]);
    checkpoint.add("model.norm.weight", &[hidden]);
    for layer in 0..2 {
        let norms = ["input_layernorm.weight", "post_attention_layernorm.weight"];
        add_to_layer(&mut checkpoint, layer, &norms.map(|name| (name, vec![hidden])));
    }
    (config, checkpoint)
}

fn add_to_layer(checkpoint: &mut Checkpoint, layer: usize, tensors: &[(&str, Vec<usize>)]) {
    tensors.iter().for_each(|(name, shape)| checkpoint.add(&format!("model.layers.{layer}.{name}"), shape));
}

fn add_mlp(checkpoint: &mut Checkpoint, layer: usize, prefix: &str, [hidden, inner]: [usize; 2]) {
    for (name, shape) in [("gate", [inner, hidden]), ("up", [inner, hidden]), ("down", [hidden, inner])] {
        checkpoint.add(&format!("model.layers.{layer}.{prefix}.{name}_proj.weight"), &shape);
    }
}

pub fn gpt_oss() -> Program {
    let (mut config, mut checkpoint) = start(include_str!("../../../../bench/shapes/gpt-oss-20b.json"));
    config["layer_types"] = json!(["sliding_attention", "full_attention"]);
    let linears = [
        ("self_attn.q_proj", [4096, 2880]),
        ("self_attn.k_proj", [512, 2880]),
        ("self_attn.v_proj", [512, 2880]),
        ("self_attn.o_proj", [2880, 4096]),
        ("mlp.router", [32, 2880]),
    ];
    for layer in ["model.layers.0", "model.layers.1"] {
        checkpoint.add(&format!("{layer}.self_attn.sinks"), &[64]);
        for (name, shape) in linears {
            checkpoint.add(&format!("{layer}.{name}.weight"), &shape);
            checkpoint.add(&format!("{layer}.{name}.bias"), &shape[..1]);
        }
        for (name, rows) in [("gate_up_proj", 5760), ("down_proj", 2880)] {
            let name = format!("{layer}.mlp.experts.{name}");
            checkpoint.add_as(&format!("{name}_blocks"), ("U8", 1), &[32, rows, 90, 16]);
            checkpoint.add_as(&format!("{name}_scales"), ("U8", 1), &[32, rows, 90]);
            checkpoint.add(&format!("{name}_bias"), &[32, rows]);
        }
    }
    checkpoint.program(&config)
}

/// Its first layer is dense.
pub fn glm() -> Program {
    let (config, mut checkpoint) = start(include_str!("../../../../bench/shapes/glm4.7-flash-12l.json"));
    let attention = [
        ("self_attn.q_a_proj.weight", vec![768, 2048]),
        ("self_attn.q_a_layernorm.weight", vec![768]),
        ("self_attn.q_b_proj.weight", vec![20 * 256, 768]),
        ("self_attn.kv_a_proj_with_mqa.weight", vec![576, 2048]),
        ("self_attn.kv_a_layernorm.weight", vec![512]),
        ("self_attn.kv_b_proj.weight", vec![20 * 448, 512]),
        ("self_attn.o_proj.weight", vec![2048, 20 * 256]),
    ];
    let experts = [
        ("mlp.gate.weight", vec![64, 2048]),
        ("mlp.gate.e_score_correction_bias", vec![64]),
        ("mlp.experts.gate_up_proj", vec![64, 2 * 1536, 2048]),
        ("mlp.experts.down_proj", vec![64, 2048, 1536]),
    ];
    (0..2).for_each(|layer| add_to_layer(&mut checkpoint, layer, &attention));
    add_mlp(&mut checkpoint, 0, "mlp", [2048, 10240]);
    add_mlp(&mut checkpoint, 1, "mlp.shared_experts", [2048, 1536]);
    add_to_layer(&mut checkpoint, 1, &experts);
    checkpoint.program(&config)
}

/// With a quarter of its experts.
pub fn gemma4() -> Program {
    let (mut config, mut checkpoint) = start(include_str!("../../../../bench/shapes/gemma4-moe-12l.json"));
    config["layer_types"] = json!(["sliding_attention", "full_attention"]);
    config["num_experts"] = json!(32);
    let gains = [
        "pre_feedforward_layernorm.weight",
        "pre_feedforward_layernorm_2.weight",
        "post_feedforward_layernorm.weight",
        "post_feedforward_layernorm_1.weight",
        "post_feedforward_layernorm_2.weight",
        "router.scale",
    ];
    for (layer, kv_heads, head) in [(0, 8, 256), (1, 2, 512)] {
        let tensors = [
            ("self_attn.q_proj.weight", vec![16 * head, 2816]),
            ("self_attn.k_proj.weight", vec![kv_heads * head, 2816]),
            ("self_attn.q_norm.weight", vec![head]),
            ("self_attn.k_norm.weight", vec![head]),
            ("self_attn.o_proj.weight", vec![2816, 16 * head]),
            ("router.proj.weight", vec![32, 2816]),
            ("router.per_expert_scale", vec![32]),
            ("experts.gate_up_proj", vec![32, 2 * 704, 2816]),
            ("experts.down_proj", vec![32, 2816, 704]),
            ("layer_scalar", vec![1]),
        ];
        add_to_layer(&mut checkpoint, layer, &tensors);
        add_to_layer(&mut checkpoint, layer, &gains.map(|name| (name, vec![2816])));
        add_mlp(&mut checkpoint, layer, "mlp", [2816, 2112]);
    }
    // The full layer's keys are also its values.
    checkpoint.add("model.layers.0.self_attn.v_proj.weight", &[8 * 256, 2816]);
    checkpoint.program(&config)
}
