//! Loading, from whole folders. The arithmetic of each family is held to transformers' by `tests/test_families.py`.

mod faithful;
mod packed;
mod saves;

use std::collections::{BTreeMap, HashSet};
use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokmill_program::{Expert, Format, Op, Rope, Weight};

use crate::testing::{Stored, Tiny, random, save};
use crate::{Generation, Model, load};

const Q: &str = "model.layers.0.self_attn.q_proj.weight";
/// 1.0 in E4M3.
const FP8_ONE: u8 = 0x38;

struct Checkpoint {
    config: Value,
    tensors: BTreeMap<String, Stored>,
}

impl Checkpoint {
    /// A tiny Llama of one layer, with some fields of its config replaced.
    fn new(fields: Value) -> Self {
        let tiny = Tiny { layers: 1, ..Tiny::default() };
        let mut config = tiny.config();
        config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        Self { config, tensors: tiny.tensors() }
    }

    fn with(mut self, name: &str, tensor: Stored) -> Self {
        self.tensors.insert(name.into(), tensor);
        self
    }

    fn without(mut self, name: &str) -> Self {
        self.tensors.remove(name).unwrap();
        self
    }

    fn write(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        save(&self.tensors, &folder.path().join("model.safetensors")).unwrap();
        folder
    }

    fn load(&self) -> Model {
        load(self.write().path()).unwrap()
    }

    fn error(&self) -> String {
        error(&self.write())
    }
}

fn error(folder: &TempDir) -> String {
    format!("{:#}", load(folder.path()).err().unwrap())
}

#[track_caller]
pub fn assert_mentions(error: &str, words: &[&str]) {
    assert!(words.iter().all(|word| error.contains(word)), "`{error}` does not mention all of {words:?}");
}

fn floats(shape: &[usize], values: impl IntoIterator<Item = f32>) -> Stored {
    (Dtype::F32, shape.to_vec(), values.into_iter().flat_map(f32::to_le_bytes).collect())
}

/// 1, 2, 3 and so on.
fn counting(shape: &[usize]) -> Stored {
    floats(shape, (1..=shape.iter().product()).map(|n: usize| n as f32))
}

fn fp8_ones(shape: &[usize]) -> Stored {
    (Dtype::F8_E4M3, shape.to_vec(), vec![FP8_ONE; shape.iter().product()])
}

fn rope(fields: Value) -> Rope {
    let find = |op: &Op| if let Op::Rope { rope, .. } = op { Some(Rope::clone(rope)) } else { None };
    Checkpoint::new(fields).load().program.ops().iter().find_map(find).unwrap()
}

fn linears(model: &Model) -> Vec<Weight> {
    let find = |op: &Op| if let Op::Linear { weight, .. } = op { Some(weight.clone()) } else { None };
    model.program.ops().iter().filter_map(find).collect()
}

fn experts(model: &Model) -> &[Expert] {
    let mut ops = model.program.ops().iter();
    ops.find_map(|op| if let Op::Experts { experts, .. } = op { Some(experts) } else { None }).unwrap()
}

fn op_names(model: &Model) -> String {
    model.program.ops().iter().map(Op::name).collect::<Vec<_>>().join(" ")
}

/// Two fused experts of width 96.
fn granite(fields: Value) -> Checkpoint {
    let mut checkpoint = Checkpoint::new(json!({
        "model_type": "granitemoe", "num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 96,
    }));
    checkpoint.config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    checkpoint.tensors.retain(|name, _| !name.contains(".mlp."));
    checkpoint
        .with("model.layers.0.block_sparse_moe.router.layer.weight", random(1, &[2, 128]))
        .with("model.layers.0.block_sparse_moe.input_linear.weight", counting(&[2, 192, 128]))
        .with("model.layers.0.block_sparse_moe.output_linear.weight", counting(&[2, 128, 96]))
}

#[test]
fn ops_come_in_the_order_that_platforms_fuse() {
    let norm = |name| format!("model.layers.0.self_attn.{name}_norm.weight");
    let qwen3 = Checkpoint::new(json!({"model_type": "qwen3", "head_dim": 64}));
    assert_eq!(
        op_names(&qwen3.with(&norm("q"), random(1, &[64])).with(&norm("k"), random(2, &[64])).load()),
        "embed norm linear linear linear norm norm rope rope attention linear add \
         norm linear linear swiglu linear add select norm linear"
    );
    let factors = json!({"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6.0});
    assert_eq!(
        op_names(&granite(factors).load()),
        "embed scale norm linear linear linear rope rope attention linear scale add \
         norm linear route experts scale add select norm linear scale"
    );
}

#[test]
fn a_hybrid_alternates_its_layers_and_parts_each_heads_query_from_its_gate() {
    let tiny = Tiny { is_recurrent: true, ..Tiny::default() };
    let q = "model.layers.1.self_attn.q_proj.weight";
    let model = Checkpoint { config: tiny.config(), tensors: tiny.tensors() }.with(q, counting(&[256, 128])).load();
    assert_eq!(
        op_names(&model),
        "embed norm linear linear linear linear causal conv activate gated delta norm swiglu linear add \
         norm linear linear swiglu linear add \
         norm linear linear linear linear norm norm rope rope attention activate mul linear add \
         norm linear linear swiglu linear add select norm linear"
    );
    let stored_rows = |weight: &Weight| [0, 63, 64, 127].map(|row| (weight.row(row)[0] as usize - 1) / 128);
    let parts: Vec<_> = linears(&model).iter().filter(|weight| weight.name.starts_with(q)).map(stored_rows).collect();
    assert_eq!(parts, [[0, 63, 128, 191], [64, 127, 192, 255]]);
}

#[test]
fn every_spelling_of_a_rope_gives_the_same_frequencies() {
    let plain = rope(json!({"rope_theta": 500_000, "rope_scaling": null}));
    assert_eq!(plain.frequencies[16], 1.0 / 500_000f32.sqrt());
    assert_eq!(plain, rope(json!({"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}})));

    let yarn = rope(json!({"rope_theta": 5e5, "rope_scaling": {"type": "yarn", "factor": 4}}));
    assert_eq!([yarn.frequencies[0], yarn.frequencies[31]], [1.0, plain.frequencies[31] / 4.0]);
    for fields in [
        json!({"rope_theta": 5e5, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        json!({"rope_parameters": {"rope_theta": 5e5, "rope_type": "yarn", "factor": 4.0}}),
        json!({"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ] {
        assert_eq!(rope(fields), yarn);
    }
}

#[test]
fn yarn_extends_the_context() {
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}});
    assert_eq!([json!({}), yarn].map(|fields| Checkpoint::new(fields).load().context), [512, 1024]);
}

#[test]
fn a_window_applies_only_where_the_config_turns_it_on() {
    let window = |mut fields: Value| {
        fields["max_position_embeddings"] = json!(8192);
        Checkpoint::new(fields).load().program.attentions().next().unwrap().window
    };
    assert_eq!(window(json!({"model_type": "mistral"})), Some(4096));
    assert_eq!(window(json!({"model_type": "mistral", "sliding_window": null})), None);
    assert_eq!(window(json!({"model_type": "mistral", "sliding_window": 8192})), None);
    assert_eq!(window(json!({"model_type": "mistral", "layer_types": ["full_attention"]})), None);
    assert_eq!(window(json!({"model_type": "llama", "sliding_window": 8, "use_sliding_window": false})), None);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let compressed = |weights| json!({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}});
    let cases: [(Value, &[&str]); 22] = [
        (json!({"model_type": "gpt2"}), &["gpt2", "llama"]),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), &["LlamaForSequenceClassification"]),
        (json!({"hidden_act": "gelu"}), &["hidden_act", "gelu"]),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), &["rope_scaling.type", "dynamic"]),
        (json!({"rope_parameters": {"rope_type": "longrope"}}), &["rope_parameters.short_factor is missing"]),
        (
            json!({"rope_scaling": {"type": "su", "short_factor": [1, 2]}}),
            &["rope_scaling.short_factor", "32 positive"],
        ),
        (json!({"model_type": "phi3", "partial_rotary_factor": 0.3}), &["partial_rotary_factor", "19 of"]),
        (json!({"model_type": "smollm3", "no_rope_layers": []}), &["no_rope_layers has 0 entries"]),
        (json!({"model_type": "gemma3_text", "attn_logit_softcapping": 50}), &["attn_logit_softcapping"]),
        (json!({"model_type": "gemma3_text", "use_bidirectional_attention": true}), &["use_bidirectional_attention"]),
        (json!({"rope_scaling": {"full_attention": {"rope_theta": 1}}}), &["full_attention"]),
        (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), &["rope_scaling.low_freq_factor is missing"]),
        (json!({"partial_rotary_factor": 0.5}), &["partial_rotary_factor", "0.5"]),
        (json!({"model_type": "mistral", "layer_types": ["linear_attention"]}), &["linear_attention"]),
        (json!({"quantization_config": {"quant_method": "hqq"}}), &["hqq"]),
        (compressed(json!({"type": "int", "num_bits": 3})), &["3-bit int"]),
        (compressed(json!({"type": "float", "num_bits": 8, "strategy": "group"})), &["strategy", "`group`"]),
        (json!({"hidden_size": "128"}), &["config.json: hidden_size", "\"128\""]),
        (json!({"num_attention_heads": 0}), &["num_attention_heads", "0"]),
        (json!({"num_key_value_heads": 3}), &["num_key_value_heads", "3"]),
        (json!({"head_dim": 4_000_000_000u32}), &["head_dim", "4000000000"]),
        (json!({"rope_theta": -1}), &["rope_theta", "-1"]),
    ];
    for (fields, words) in cases {
        assert_mentions(&Checkpoint::new(fields).error(), words);
    }
    assert_mentions(&granite(json!({"num_experts_per_tok": 3})).error(), &["num_experts_per_tok", "2 experts"]);
}

#[test]
fn a_bad_tensor_is_named() {
    let llama = || Checkpoint::new(json!({}));
    assert_mentions(&llama().without(Q).error(), &[Q, "missing"]);
    assert_mentions(&llama().with(Q, random(0, &[64, 128])).error(), &[Q, "[64, 128]", "[128, 128]"]);
    assert_mentions(&llama().with(Q, (Dtype::I8, vec![128, 128], vec![0; 128 * 128])).error(), &[Q, "I8"]);
    assert_mentions(&Checkpoint::new(json!({"num_hidden_layers": 4_000_000_000u32})).error(), &["model.layers.1."]);
    let fp8 = || llama().with(Q, fp8_ones(&[128, 128]));
    assert_mentions(&fp8().error(), &[Q, "weight_scale_inv"]);
    assert_mentions(&fp8().with(&format!("{Q}_scale"), counting(&[2, 2])).error(), &["weight_scale", "[2, 2]"]);
}

#[test]
fn a_bad_file_is_named() {
    let folder = Checkpoint::new(json!({})).write();
    let weights = folder.path().join("model.safetensors");
    let bytes = fs::read(&weights).unwrap();
    let contents: [(&[u8], _); 3] = [
        (&bytes[..bytes.len() - 1], "cut short"),
        (b"", "cut short"),
        (b"version https://git-lfs.github.com", "lfs pull"),
    ];
    for (content, cause) in contents {
        fs::write(&weights, content).unwrap();
        assert_mentions(&error(&folder), &["model.safetensors", cause]);
    }
    fs::remove_file(weights).unwrap();
    assert_mentions(&error(&folder), &["no .safetensors files"]);
    fs::write(folder.path().join("config.json"), "{\n\"a\": 1,\n}").unwrap();
    assert_mentions(&error(&folder), &["config.json", "line 3"]);
}

#[test]
fn generation_settings_are_read_as_windows_saves_them() {
    let folder = Checkpoint::new(json!({"eos_token_id": 7})).write();
    let settings = "\u{feff}{\r\n\"eos_token_id\": [9, 7], \"temperature\": 1, \"top_k\": -1.0, \"top_p\": null}\r\n";
    fs::write(folder.path().join("generation_config.json"), settings).unwrap();
    let model = load(folder.path()).unwrap();
    assert_eq!(model.eos, [7, 9]);
    assert_eq!(model.generation, Generation { temperature: Some(1.0), top_k: Some(0), ..Generation::default() });
}

#[test]
fn fused_experts_are_cut_into_slices_with_their_own_names() {
    let model = granite(json!({})).load();
    let weights: Vec<_> = experts(&model).iter().flat_map(Expert::matrices).collect();
    let first_rows: Vec<_> = weights.iter().map(|weight| (weight.row(0)[0] as usize - 1) / weight.cols).collect();
    assert_eq!(first_rows, [0, 96, 0, 192, 288, 128]);
    assert_eq!(weights.iter().map(|weight| &weight.name).collect::<HashSet<_>>().len(), 6);
}

#[test]
fn the_shape_of_fp8_scales_tells_their_layout() {
    let corners = |scheme: Value, suffix: &str, shape: &[usize]| {
        let checkpoint = Checkpoint::new(json!({"quantization_config": scheme})).with(Q, fp8_ones(&[128, 128]));
        let weight = linears(&checkpoint.with(&format!("{Q}{suffix}"), counting(shape)).load()).remove(0);
        assert!(matches!(weight.format, Format::Fp8(_)));
        [weight.row(0)[0], weight.row(0)[127], weight.row(127)[0], weight.row(127)[127]]
    };
    let fp8 = || json!({"quant_method": "fp8"});
    assert_eq!(corners(fp8(), "_scale", &[]), [1.0; 4]);
    assert_eq!(corners(fp8(), "_scale", &[128, 1]), [1.0, 1.0, 128.0, 128.0]);
    let blocks = json!({"quant_method": "fp8", "weight_block_size": [96, 96]});
    assert_eq!(corners(blocks, "_scale_inv", &[2, 2]), [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn fused_projections_are_cut_by_rows_and_each_row_keeps_its_scale() {
    let mut phi = Checkpoint::new(json!({
        "model_type": "phi3", "quantization_config": {"quant_method": "fp8", "weight_block_size": [96, 128]},
    }));
    phi.tensors
        .retain(|name, _| !["q", "k", "v", "gate", "up"].iter().any(|part| name.contains(&format!(".{part}_proj"))));
    let qkv = "model.layers.0.self_attn.qkv_proj.weight";
    let phi = phi.with(qkv, fp8_ones(&[256, 128])).with(&format!("{qkv}_scale_inv"), counting(&[3, 1]));
    let weights = linears(&phi.with("model.layers.0.mlp.gate_up_proj.weight", counting(&[256, 128])).load());
    let ends: Vec<_> = weights.iter().map(|weight| [weight.row(0)[0], weight.row(weight.rows - 1)[127]]).collect();
    assert_eq!(ends[..3], [[1.0, 2.0], [2.0, 2.0], [3.0, 3.0]]);
    assert_eq!(ends[4..6], [[1.0, 16384.0], [16385.0, 32768.0]]);
}

#[test]
fn selected_rows_keep_their_fp8_scales_in_the_tallest_blocks_that_they_can() {
    let scales = tokmill_program::BlockScales::new([4, 2], (1..=8).map(|scale| scale as f32).collect());
    let weight = Weight::new("w", [16, 3], Format::Fp8(scales), std::sync::Arc::new(Vec::from_iter(1..=48u8)), 0);
    for (rows, height) in [(&[8, 9, 10, 11, 0, 1][..], 4), (&[0, 1, 4, 5, 8, 9], 2), (&[15, 3, 2], 1)] {
        let copy = crate::tensors::select_channels(&weight, "copy", rows);
        assert!(rows.iter().enumerate().all(|(at, &row)| copy.row(at) == weight.row(row)));
        assert!(matches!(copy.format, Format::Fp8(scales) if scales.rows == height));
    }
}

#[test]
fn a_cut_through_an_fp8_block_keeps_each_row_its_scale() {
    let name = "model.layers.0.block_sparse_moe.input_linear.weight";
    let scheme = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    let checkpoint = granite(scheme).with(name, fp8_ones(&[2, 192, 128]));
    let model = checkpoint.with(&format!("{name}_scale_inv"), counting(&[2, 2, 1])).load();
    let Expert { gate: Some(gate), up, .. } = &experts(&model)[1] else { panic!("it has no gate") };
    assert_eq!([gate.row(95)[0], up.row(31)[0], up.row(32)[0], up.row(95)[0]], [3.0, 3.0, 4.0, 4.0]);
}
