//! Whatever in a checkpoint would change an answer is used, or refused by name.

use super::*;
use crate::parts::Kind;

const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn tied() -> Checkpoint {
    Checkpoint::new(json!({"tie_word_embeddings": true}))
}

fn table_and_head(program: &tokmill_program::Program) -> [Weight; 2] {
    let weights: Vec<_> = program.ops().iter().flat_map(Op::weights).collect();
    [weights[0].clone(), weights[weights.len() - 1].clone()]
}

#[test]
fn a_stored_head_that_differs_from_a_tied_embedding_is_used() {
    let [table, head] = table_and_head(&tied().load().program);
    assert_eq!([table.bytes(), head.bytes()], [TABLE, HEAD].map(|name| tied().tensors[name].2.clone()));

    let mut nearly = tied().tensors[TABLE].clone();
    *nearly.2.last_mut().unwrap() ^= 0x80;
    assert_eq!(&*table_and_head(&tied().with(HEAD, nearly).load().program)[1].name, HEAD);
}

#[test]
fn a_tied_head_and_its_embedding_are_one_weight_whichever_is_stored() {
    let stored = table_and_head(&tied().load().program)[0].clone();
    let widened = floats(&[stored.rows, stored.cols], (0..stored.rows).flat_map(|row| stored.row(row)));
    let copy = tied().tensors[TABLE].clone();
    for checkpoint in [tied().without(HEAD), tied().without(TABLE), tied().with(HEAD, copy), tied().with(HEAD, widened)]
    {
        let [table, head] = table_and_head(&checkpoint.load().program);
        assert_eq!((table.name.clone(), table.bytes().as_ptr()), (head.name.clone(), head.bytes().as_ptr()));
    }
    assert_mentions(&Checkpoint::new(json!({})).without(HEAD).error(), &["lm_head.weight is missing"]);
}

#[test]
fn new_weights_can_join_a_head_to_its_embedding_but_not_part_them() {
    let (apart, joined) = (tied().write(), tied().without(HEAD).write());
    let (_, program) = load(apart.path()).unwrap().checkpoint.successor(joined.path()).unwrap();
    let [table, head] = table_and_head(&program);
    assert!(table.name != head.name && table.bytes() == head.bytes());
    let refusal = load(joined.path()).unwrap().checkpoint.successor(apart.path()).err().unwrap();
    assert_mentions(&format!("{refusal:#}"), &["tie_word_embeddings", HEAD]);
}

#[test]
fn a_tensor_that_the_family_never_reads_is_refused_by_name() {
    for name in [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.sinks",
        "model.layers.0.self_attn.q_proj.lora_A.default.weight",
        "model.layers.0.self_attn.q_proj.weight_scale",
        "model.layers.0.self_attn.q_proj.weight_zero_point",
        "model.layers.0.self_attn.q_proj.pre_quant_scale",
        "model.layers.0.attention_mask_scale",
        "model.layers.1.input_layernorm.weight",
        "lm_head.bias",
    ] {
        assert_mentions(&Checkpoint::new(json!({})).with(name, counting(&[128])).error(), &[name, "no part"]);
    }
    let mut many = Checkpoint::new(json!({}));
    many.tensors.extend((0..9).map(|index| (format!("x{index}"), counting(&[1]))));
    assert_mentions(&many.error(), &["tensor x0 is", "x1, x2, x3 and 5 more"]);
}

#[test]
fn tensors_that_are_known_to_be_harmless_change_nothing() {
    let mut checkpoint = Checkpoint::new(json!({}));
    let in_attention = [
        "rotary_emb.inv_freq",
        "k_scale",
        "v_scale",
        "kv_scale",
        "attn.k_scale",
        "k_proj.k_scale",
        "v_proj.output_scale",
        "q_proj.input_scale",
        "prob_scale",
    ];
    let names = in_attention.map(|name| format!("model.layers.0.self_attn.{name}"));
    for name in names.iter().map(String::as_str).chain(["v_head.summary.weight"]) {
        checkpoint = checkpoint.with(name, counting(&[1]));
    }
    let [plain, with_extras] =
        [Checkpoint::new(json!({})).load(), checkpoint.with(&format!("{Q}_zero_point"), floats(&[1], [0.0])).load()];
    assert_eq!(plain.checkpoint.digest(&plain.program), with_extras.checkpoint.digest(&with_extras.program));
}

#[test]
fn a_key_that_would_change_the_arithmetic_is_refused_unless_it_is_neutral() {
    let cases = json!({
        "is_causal": [true, false],
        "per_layer_config": [{}, {"0": {"rms_norm_eps": 1}}],
        "final_logit_softcapping": [null, 30],
        "logits_scaling": [1.0, 8],
        "sliding_window": [512, 511],
        "layer_types": [["full_attention"], ["full_attention", "sliding_attention"]],
        "clip_qkv": [null, 8],
        "rope_interleaved": [false, true],
        "transformers_weights": [null, "other.safetensors"],
        "auto_map": [{"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}, {"AutoModelForCausalLM": "m.BitnetForCausalLM"}],
        "rope_parameters": [{"llama_4_scaling_beta": 0.0}, {"llama_4_scaling_beta": 0.1}],
    });
    for (key, values) in cases.as_object().unwrap() {
        assert_eq!(Checkpoint::new(json!({key: values[0]})).load().vocab, 320);
        assert_mentions(&Checkpoint::new(json!({key: values[1]})).error(), &[&format!("config.json: {key}")]);
    }
}

#[test]
fn a_window_that_is_switched_on_has_transformers_default_size() {
    let mut qwen2 = Checkpoint::new(json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 0}));
    qwen2.config["max_position_embeddings"] = json!(8192);
    for (part, width) in [("q", 128), ("k", 64), ("v", 64)] {
        qwen2 = qwen2.with(&format!("model.layers.0.self_attn.{part}_proj.bias"), counting(&[width]));
    }
    assert_eq!(qwen2.load().program.attentions().next().unwrap().window, Some(4096));
}

#[test]
fn an_adapter_beside_the_weights_is_refused_by_name() {
    let served = Checkpoint::new(json!({})).load().checkpoint;
    for name in ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"] {
        let folder = Checkpoint::new(json!({})).write();
        fs::write(folder.path().join(name), "{}").unwrap();
        assert_mentions(&error(&folder), &[name, "merge"]);
        fs::remove_file(folder.path().join("config.json")).unwrap();
        for refusal in [
            Kind::of(folder.path(), &Default::default(), Default::default()).err(),
            served.successor(folder.path()).err(),
        ] {
            assert_mentions(&format!("{:#}", refusal.unwrap()), &[name, "merge"]);
        }
    }
}

#[test]
fn sampling_defaults_are_obeyed_or_named() {
    let generation = |settings: Value| {
        let folder = Checkpoint::new(json!({"top_p": 0.5})).write();
        fs::write(folder.path().join("generation_config.json"), settings.to_string()).unwrap();
        load(folder.path()).unwrap().generation
    };
    assert_eq!(generation(json!({"do_sample": false, "temperature": 0.6})).temperature, Some(0.0));
    assert_eq!(generation(json!({"do_sample": true, "temperature": 0.6})).temperature, Some(0.6));
    let neutral =
        json!({"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "max_length": 20, "use_cache": false});
    assert_eq!(generation(neutral), Generation::default());
    let refusal = generation(json!({"num_beams": 4, "suppress_tokens": [7]})).check().unwrap_err().to_string();
    assert_mentions(&refusal, &["num_beams is 4", "suppress_tokens is [7]", "--generation-config neutral"]);
    assert_eq!(Checkpoint::new(json!({"top_p": 0.5})).load().generation.top_p, Some(0.5));
}
