//! A tiny random Llama or Qwen3.5 for tests, with a tokenizer of bytes and a ChatML template.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tokmill_runtime::sampler::noise_key;

use crate::files::folder::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};

/// The tokens from id 256 on. Below that, an id is a byte's value. The last one ends a sequence.
const SPECIALS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                        {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const HIDDEN: usize = 128;
const HEAD_DIM: usize = 64;
const INNER: usize = 128;

#[derive(Clone, Debug)]
pub struct Tiny {
    pub seed: u64,
    /// The tokenizer has 259 tokens; the rest are padding.
    pub vocab: usize,
    pub layers: usize,
    pub context: usize,
    /// A Qwen3.5, whose layers are a DeltaNet and gated attention in turn.
    pub is_recurrent: bool,
    /// That Qwen3.5 has an MTP layer.
    pub has_mtp: bool,
}

impl Default for Tiny {
    fn default() -> Self {
        Self { seed: 0, vocab: 320, layers: 2, context: 512, is_recurrent: false, has_mtp: false }
    }
}

/// A tensor's type, shape and bytes.
pub(crate) type Stored = (Dtype, Vec<usize>, Vec<u8>);

impl Tiny {
    /// Writes the config, weights, tokenizer and template.
    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let settings = json!({"eos_token": SPECIALS[2], "chat_template": TEMPLATE});
        for (name, json) in [("config", self.config()), ("tokenizer", tokenizer()), ("tokenizer_config", settings)] {
            fs::write(folder.join(format!("{name}.json")), json.to_string())?;
        }
        save(&self.tensors(), &folder.join("model.safetensors"))
    }

    pub(crate) fn config(&self) -> Value {
        let mut config = json!({
            "model_type": "llama",
            "vocab_size": self.vocab,
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_hidden_layers": self.layers,
            "num_attention_heads": HIDDEN / HEAD_DIM,
            "num_key_value_heads": 1,
            "max_position_embeddings": self.context,
            "rms_norm_eps": 1e-6,
            "eos_token_id": 258,
        });
        if self.is_recurrent {
            config["model_type"] = json!("qwen3_5_text");
            for (key, size) in [
                ("head_dim", HEAD_DIM),
                ("full_attention_interval", 2),
                ("linear_conv_kernel_dim", 4),
                ("linear_num_key_heads", 1),
                ("linear_num_value_heads", 2),
                ("linear_key_head_dim", HEAD_DIM),
                ("linear_value_head_dim", HEAD_DIM),
            ] {
                config[key] = json!(size);
            }
        }
        config
    }

    pub(crate) fn tensors(&self) -> BTreeMap<String, Stored> {
        let mut shapes = vec![
            ("model.embed_tokens".to_string(), vec![self.vocab, HIDDEN]),
            ("model.norm".into(), vec![HIDDEN]),
            ("lm_head".into(), vec![self.vocab, HIDDEN]),
        ];
        let layer: [(&str, &[usize]); 9] = [
            ("input_layernorm", &[HIDDEN]),
            ("self_attn.q_proj", &[HIDDEN, HIDDEN]),
            ("self_attn.k_proj", &[HEAD_DIM, HIDDEN]),
            ("self_attn.v_proj", &[HEAD_DIM, HIDDEN]),
            ("self_attn.o_proj", &[HIDDEN, HIDDEN]),
            ("post_attention_layernorm", &[HIDDEN]),
            ("mlp.gate_proj", &[INNER, HIDDEN]),
            ("mlp.up_proj", &[INNER, HIDDEN]),
            ("mlp.down_proj", &[HIDDEN, INNER]),
        ];
        for index in 0..self.layers {
            shapes.extend(layer.map(|(name, shape)| (format!("model.layers.{index}.{name}"), shape.to_vec())));
        }
        let seeded = shapes.into_iter().enumerate().map(|(index, named)| (noise_key(self.seed, index), named));
        let mut tensors =
            seeded.map(|(seed, (name, shape))| (format!("{name}.weight"), random(seed, &shape))).collect();
        if self.is_recurrent {
            self.make_recurrent(&mut tensors);
        }
        if self.has_mtp {
            self.add_mtp(&mut tensors);
        }
        tensors
    }

    /// Its layer is a copy of the first one with attention.
    fn add_mtp(&self, tensors: &mut BTreeMap<String, Stored>) {
        for (name, tensor) in tensors.clone() {
            tensors.extend(name.strip_prefix("model.layers.1.").map(|name| (format!("mtp.layers.0.{name}"), tensor)));
        }
        for name in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] {
            tensors.insert(format!("mtp.{name}.weight"), tensors["model.norm.weight"].clone());
        }
        tensors.insert("mtp.fc.weight".into(), random(self.seed, &[HIDDEN, 2 * HIDDEN]));
    }

    /// Replaces the attention of a Llama's layers.
    fn make_recurrent(&self, tensors: &mut BTreeMap<String, Stored>) {
        let delta_net: [(&str, &[usize]); 8] = [
            ("linear_attn.in_proj_qkv.weight", &[4 * HEAD_DIM, HIDDEN]),
            ("linear_attn.in_proj_z.weight", &[2 * HEAD_DIM, HIDDEN]),
            ("linear_attn.in_proj_a.weight", &[2, HIDDEN]),
            ("linear_attn.in_proj_b.weight", &[2, HIDDEN]),
            ("linear_attn.conv1d.weight", &[4 * HEAD_DIM, 1, 4]),
            ("linear_attn.dt_bias", &[2]),
            ("linear_attn.norm.weight", &[HEAD_DIM]),
            ("linear_attn.out_proj.weight", &[HIDDEN, 2 * HEAD_DIM]),
        ];
        let attention: [(&str, &[usize]); 3] = [
            ("self_attn.q_proj.weight", &[2 * HIDDEN, HIDDEN]),
            ("self_attn.q_norm.weight", &[HEAD_DIM]),
            ("self_attn.k_norm.weight", &[HEAD_DIM]),
        ];
        for layer in 0..self.layers {
            let scope = format!("model.layers.{layer}.");
            if layer % 2 == 0 {
                tensors.retain(|name, _| !name.starts_with(&format!("{scope}self_attn.")));
                // Heads that remember about 200 tokens and about 20, so that a stale state shows.
                let rates = [-5.5f32, -3.0].map(f32::to_le_bytes).concat();
                tensors.insert(format!("{scope}linear_attn.A_log"), (Dtype::F32, vec![2], rates));
            }
            let own = if layer % 2 == 0 { &delta_net[..] } else { &attention };
            for (index, (name, shape)) in own.iter().enumerate() {
                let seed = noise_key(noise_key(!self.seed, layer), index);
                tensors.insert(format!("{scope}{name}"), random(seed, shape));
            }
        }
    }
}

/// Writes a random adapter for the MLP of a [`Tiny`]'s first layer.
pub fn write_adapter(folder: &Path, seed: u64) -> Result<()> {
    const RANK: usize = 2;
    fs::create_dir_all(folder)?;
    let config = json!({"peft_type": "LORA", "r": RANK, "lora_alpha": 8, "target_modules": ["up_proj"]});
    fs::write(folder.join(ADAPTER_CONFIG), config.to_string())?;
    let factors = [("A", [RANK, HIDDEN]), ("B", [INNER, RANK])].into_iter().enumerate();
    let tensors = factors.map(|(index, (factor, shape))| {
        let name = format!("base_model.model.model.layers.0.mlp.up_proj.lora_{factor}.weight");
        (name, random(noise_key(seed, index), &shape))
    });
    save(&tensors.collect(), &folder.join(ADAPTER_WEIGHTS))
}

/// Bf16 gains near one, or a matrix that keeps its input's variance.
pub(crate) fn random(seed: u64, shape: &[usize]) -> Stored {
    let (middle, reach) = if shape.len() == 1 { (1.0, 0.25) } else { (0.0, (3.0 / HIDDEN as f32).sqrt()) };
    let value = |index| middle + reach * (noise_key(seed, index) as i64 as f32 / i64::MAX as f32);
    let bytes = (0..shape.iter().product()).flat_map(|index| ((value(index).to_bits() >> 16) as u16).to_le_bytes());
    (Dtype::BF16, shape.to_vec(), bytes.collect())
}

pub(crate) fn save(tensors: &BTreeMap<String, Stored>, path: &Path) -> Result<()> {
    let views =
        tensors.iter().map(|(name, (dtype, shape, bytes))| Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?)));
    Ok(safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, None, path)?)
}

fn tokenizer() -> Value {
    // Byte-level BPE spells a byte that does not print as the next unused character from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => Some(char::from(byte)),
        _ => stand_ins.next(),
    };
    let vocab: Map<_, _> = (0..=255).filter_map(|byte| Some((spell(byte)?.to_string(), byte.into()))).collect();
    let special = |(id, content)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    json!({
        "version": "1.0",
        "added_tokens": (256..).zip(SPECIALS).map(special).collect::<Vec<_>>(),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}
