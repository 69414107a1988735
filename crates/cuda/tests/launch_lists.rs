//! The launches of the benchmark's shapes, as snapshots: a lost fusion or another tiling shows here, with no GPU.
//!
//! After a change that is meant, `INSTA_UPDATE=always cargo test -p tokmill-cuda --test launch_lists` rewrites them.

use std::fs::{self, File};
use std::io::Write;
use std::sync::LazyLock;

use serde_json::{Map, Value, json};
use tokmill_program::Program;
use tokmill_runtime::sparse::Sparsity;
use tokmill_runtime::{Batching, Options, Precision};

const VOCAB: usize = 151_936;
/// The second layer shows how one hands over to the next.
const LAYERS: usize = 2;

/// The sizes of a Qwen3 or Qwen3.5 model.
struct Shape {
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

const QWEN3_8B: Shape = Shape {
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
const QWEN3_0_6B: Shape = Shape { hidden: 1024, heads: 16, inner: 3072, tied: true, ..QWEN3_8B };
const QWEN3_MOE: Shape = Shape { hidden: 2048, kv_heads: 4, inner: 768, experts: Some(128), ..QWEN3_8B };
const QWEN3_5_9B: Shape = Shape { heads: 16, kv_heads: 4, head: 256, is_hybrid: true, ..QWEN3_8B };

/// Loading reads every weight, so the tests share this one.
static PROGRAM_8B: LazyLock<Program> = LazyLock::new(|| QWEN3_8B.program());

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

    /// The family's own program, over a checkpoint whose weights are one hole in a file.
    fn program(&self) -> Program {
        let mut header = Map::new();
        let mut end = 0;
        let mut add = |name: String, (dtype, bytes): (&str, usize), shape: &[usize]| {
            let start = end;
            end += bytes * shape.iter().product::<usize>();
            header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
        };
        for (name, shape) in self.tensors() {
            if self.is_w4a16 && name.ends_with("_proj.weight") {
                add(format!("{name}_packed"), ("I32", 4), &[shape[0], shape[1] / 8]);
                add(format!("{name}_scale"), ("BF16", 2), &[shape[0], shape[1] / 128]);
            } else {
                add(name, ("BF16", 2), &shape);
            }
        }
        let header = Value::Object(header).to_string();
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), self.config().to_string()).unwrap();
        let mut file = File::create(folder.path().join("model.safetensors")).unwrap();
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
        file.set_len((8 + header.len() + end) as u64).unwrap();
        tokmill_models::load(folder.path()).unwrap().program
    }
}

fn options() -> Options {
    Options::new(Batching::new(512, 512, 2048), 40_960, VOCAB)
}

/// Decode steps of four sizes, and a prefill.
fn launch_lists(program: &Program, options: &Options) -> String {
    let step = |(tokens, picks)| {
        let list = tokmill_cuda::launch_list(program, options, tokens, picks).unwrap();
        format!("# {tokens} tokens, {picks} picks\n{list}")
    };
    [(1, 1), (16, 16), (64, 64), (256, 256), (2048, 1)].map(step).join("\n")
}

#[test]
fn qwen3_8b() {
    insta::assert_snapshot!(launch_lists(&PROGRAM_8B, &options()));
}

#[test]
fn qwen3_8b_fp8() {
    insta::assert_snapshot!(launch_lists(&PROGRAM_8B, &Options { weights: Precision::Fp8, ..options() }));
}

#[test]
fn qwen3_8b_w4a16() {
    insta::assert_snapshot!(launch_lists(&Shape { is_w4a16: true, ..QWEN3_8B }.program(), &options()));
}

#[test]
fn qwen3_8b_sparse() {
    let program = &*PROGRAM_8B;
    let policies = tokmill_conformance::policies(&program.attentions().next().unwrap()).unwrap();
    let options = Options { sparsity: Sparsity { policies, dense_layers: vec![0] }, ..options() };
    insta::assert_snapshot!(tokmill_cuda::launch_list(program, &options, 8, 8).unwrap());
}

#[test]
fn qwen3_0_6b() {
    insta::assert_snapshot!(launch_lists(&QWEN3_0_6B.program(), &options()));
}

#[test]
fn qwen3_moe() {
    insta::assert_snapshot!(launch_lists(&QWEN3_MOE.program(), &options()));
}

#[test]
fn qwen3_5_9b() {
    insta::assert_snapshot!(launch_lists(&QWEN3_5_9B.program(), &options()));
}
