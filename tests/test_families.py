"""Every family and checkpoint layout against transformers, by the rule in bench/accuracy.py. Needs no network."""

import functools
import json
import math
import urllib.error

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import accuracy
import checkpoints
from conftest import refusal

IDS = accuracy.random_ids(checkpoints.VOCAB, 1200)

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
TUNED_YARN = YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}
QWEN3_MOE = {"head_dim": 128, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 192}
DENSE_GRANITE = {
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.0625,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
GRANITE = DENSE_GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 4}
# Its rope covers 96 channels of 128, as Phi-4-mini's does.
PHI4 = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 64 for pair in range(48)],
    "long_factor": [1 + pair / 4 for pair in range(48)],
}
HYBRID = {"num_hidden_layers": 4, "head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID_MOE = HYBRID | {"num_experts": 8, "num_experts_per_tok": 4}
HYBRID_MOE |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
}
GEMMA = {"num_hidden_layers": 7, "sliding_window": 50, "head_dim": 64, "query_pre_attn_scalar": 64}
GEMMA |= {"rope_parameters": GEMMA_ROPES}
# Its experts' matrices are square, as the published ones are, and its limit is low enough to clamp many values.
GPT_OSS = {"intermediate_size": 256, "num_local_experts": 6, "sliding_window": 37, "swiglu_limit": 1.0}
GPT_OSS |= {"num_attention_heads": 6, "max_position_embeddings": 131072}
SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128, "num_key_value_heads": 4}
LATENT = SIGMOID | {"q_lora_rank": 96, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256}
DEEPSEEK = SIGMOID | {"q_lora_rank": None, "kv_lora_rank": 72, "qk_nope_head_dim": 24, "v_head_dim": 40}
DEEPSEEK |= {"qk_rope_head_dim": 16, "first_k_dense_replace": 1, "n_shared_experts": 2}
DEEPSEEK |= {"n_routed_experts": 12, "n_group": 3, "topk_group": 2}
DEEPSEEK_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
GEMMA4 = {"head_dim": 64, "global_head_dim": 128, "sliding_window": 37, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 4.0}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 96}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": checkpoints.VOCAB}
GEMMA4_SMALL |= {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"layer_types": ["sliding_attention", *GEMMA4["layer_types"] * 2], "intermediate_size": 136}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 40}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 64, "n_groups": 2, "num_hidden_layers": 3}
NEMOTRON_MOE = NEMOTRON | SIGMOID | {"moe_shared_expert_intermediate_size": 160, "routed_scaling_factor": 2.5}
GRANITE4 = GRANITE | {"layer_types": ["mamba", "attention"], "intermediate_size": 64, "shared_intermediate_size": 160}
GRANITE4 |= {"mamba_n_heads": 8, "mamba_d_state": 128, "mamba_chunk_size": 64}


def rope(fields):
    return {"rope_parameters": {"rope_theta": 5e5} | fields}


MODELS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama-rope-llama3": ("llama", rope(LLAMA3)),
    "llama-rope-linear": ("llama", rope({"rope_type": "linear", "factor": 2.0})),
    "llama-rope-yarn": ("llama", rope(YARN)),
    "llama-rope-yarn-tuned": ("llama", rope(TUNED_YARN)),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 128}),
    "mistral-window": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", {"hidden_size": 448, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2-late-window": ("qwen2", LATE_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3-early-window": ("qwen3", LATE_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-partly-dense": (
        "qwen3_moe",
        QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 300}),
    "granite-moe": ("granitemoe", GRANITE),
    "granite": ("granite", DENSE_GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "smollm3-window": ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 37}),
    "phi3": ("phi3", {"hidden_size": 288, "num_attention_heads": 3, "num_key_value_heads": 3, "sliding_window": 299}),
    "phi4-short": ("phi3", PHI4 | rope(LONGROPE) | {"sliding_window": 262144}),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-odd": (
        "qwen3_5_text",
        {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 64, "attention_bias": True}
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"tie_word_embeddings": True},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_MOE),
    "qwen3-next": ("qwen3_next", HYBRID_MOE),
    "qwen3-next-partly-dense": ("qwen3_next", HYBRID_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3-odd": (
        "gemma3_text",
        {"hidden_size": 288, "intermediate_size": 352, "num_attention_heads": 3, "num_key_value_heads": 1}
        | {"head_dim": 256, "query_pre_attn_scalar": 168, "final_logit_softcapping": 4.0, "sliding_window": 129}
        | {"layer_types": ["full_attention", "sliding_attention"], "tie_word_embeddings": False},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss-odd": (
        "gpt_oss",
        GPT_OSS
        | {"hidden_size": 200, "intermediate_size": 72, "swiglu_alpha": 1.2, "attention_bias": False}
        | {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 129},
    ),
    "glm4-moe": (
        "glm4_moe",
        SIGMOID | {"num_key_value_heads": 2, "head_dim": 128, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", LATENT),
    "deepseek": ("deepseek_v3", DEEPSEEK | rope(DEEPSEEK_YARN)),
    "deepseek-odd": (
        "deepseek_v3",
        DEEPSEEK
        | rope(TUNED_YARN)
        | {"q_lora_rank": 56, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}
        | {"num_attention_heads": 3, "num_key_value_heads": 3, "first_k_dense_replace": 0},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 3, "num_key_value_heads": 1},
    ),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "lfm2": ("lfm2", LFM2),
    "lfm2-odd": ("lfm2", LFM2 | {"conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.3}),
    "nemotron": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-", "use_bias": True, "mlp_bias": True}),
    "nemotron-moe": ("nemotron_h", NEMOTRON_MOE | {"hybrid_override_pattern": "ME*", "moe_latent_size": 96}),
    "granite4": ("granitemoehybrid", GRANITE4),
    "granite4-odd": (
        "granitemoehybrid",
        GRANITE4
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "hidden_size": 288}
        | {"mamba_n_heads": 12, "mamba_n_groups": 3, "mamba_d_state": 24, "mamba_d_conv": 3, "mamba_conv_bias": False},
    ),
}
# transformers agrees with these only once it is told to.
UNLIKE_TRANSFORMERS = {"phi4-long": ("phi3", PHI4 | rope(LONGROPE) | {"original_max_position_embeddings": 1024})}


def compressed(strategy, **fields):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy} | fields
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


# The config's scheme, the scales' suffix, the rows and columns that share a scale, and the scales' type.
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8_LAYOUTS = {
    "fp8-tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (None, None), torch.float32),
    "fp8-block": (BLOCKS, "_scale_inv", (128, 128), torch.float32),
    "compressed-tensor": (compressed("tensor"), "_scale", (None, None), torch.bfloat16),
    "compressed-channel": (compressed("channel"), "_scale", (1, None), torch.bfloat16),
    "compressed-block": (compressed("block", block_structure=[128, 128]), "_scale", (128, 128), torch.bfloat16),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The folder of one of MODELS, saved as the options say."""
    models = MODELS | UNLIKE_TRANSFORMERS
    return functools.cache(
        lambda name, **options: checkpoints.write(tmp_path_factory.mktemp(name), *models[name], **options)
    )


@pytest.fixture(scope="module")
def logprobs(serve):
    @functools.cache
    def logprobs(folder):
        with serve(folder) as server:
            return accuracy.served_logprobs(server.port, IDS)

    return logprobs


def compare(served, folder):
    reference = accuracy.Reference(folder, IDS)
    comparison = accuracy.Comparison(accuracy.Errors.between(served, reference.exact), reference.bf16)
    print(comparison)
    return comparison


@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_transformers(checkpoint, logprobs, name):
    assert compare(logprobs(checkpoint(name)), checkpoint(name)).passes


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("mistral-window", {"sliding_window": 38}),
        ("llama-rope-llama3", rope(LLAMA3 | {"high_freq_factor": 3.0})),
        ("llama-rope-yarn", rope(YARN | {"attention_factor": 1.1})),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("granite-moe", {"attention_multiplier": 0.07}),
        ("smollm3", {"no_rope_layers": [1] * 5}),
        ("gemma3", {"sliding_window": 51}),
        ("qwen3-next", {"norm_topk_prob": False}),
        ("gemma3", {"rope_parameters": GEMMA_ROPES | {"sliding_attention": {"rope_theta": 1e4}}}),
        ("gemma3-odd", {"final_logit_softcapping": 5.0}),
        ("gpt-oss", {"swiglu_limit": 1.2}),
        ("deepseek", {"topk_group": 3}),
        ("gemma4-small", {"sliding_window": 38}),
        ("granite4", {"position_embedding_type": "rope"}),
    ],
)
def test_the_rule_catches_a_small_mistake(checkpoint, logprobs, tmp_path, name, mistake):
    assert not compare(logprobs(checkpoint(name)), checkpoints.edit(checkpoint(name), tmp_path / "m", mistake)).passes


def test_a_long_context_takes_longropes_long_factors_from_the_first_token(checkpoint, logprobs, tmp_path):
    folder = checkpoint("phi4-long")
    forced = checkpoints.edit(folder, tmp_path / "forced", rope(LONGROPE | {"short_factor": LONGROPE["long_factor"]}))
    assert compare(logprobs(folder), forced).passes


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_phis_published_spellings_give_the_same_bits(checkpoint, logprobs, tmp_path, kind):
    scaling = {"type": kind} | {key: LONGROPE[key] for key in ["short_factor", "long_factor"]}
    fields = {"rope_parameters": None, "rope_theta": 5e5, "partial_rotary_factor": 0.75, "rope_scaling": scaling}
    fields["auto_map"] = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert logprobs(checkpoints.edit(checkpoint("phi4-long"), tmp_path / "m", fields)) == logprobs(
        checkpoint("phi4-long")
    )


def test_gemmas_published_spelling_gives_the_same_bits(checkpoint, logprobs, tmp_path):
    fields = dict.fromkeys(["rope_parameters", "layer_types", "hidden_activation", "tie_word_embeddings"])
    fields |= {"rope_local_base_freq": 2e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    assert logprobs(checkpoints.edit(checkpoint("gemma3"), tmp_path / "m", fields)) == logprobs(checkpoint("gemma3"))


@pytest.mark.parametrize(
    ("name", "kind", "as_published"),
    [
        ("gemma3", "gemma3", True),
        ("gemma3", "gemma3", False),
        ("qwen3.5", "qwen3_5", True),
        ("qwen3.5-moe", "qwen3_5_moe", True),
    ],
)
def test_a_model_that_sees_serves_its_text_model(checkpoint, logprobs, serve, tmp_path, name, kind, as_published):
    text = AutoModelForCausalLM.from_pretrained(checkpoint(name))
    vision = {"hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1} if kind == "gemma3" else {"depth": 1, "num_heads": 1}
    config = AutoConfig.for_model(kind, text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    folder = checkpoints.edit(checkpoint(name), tmp_path / "whole")
    whole.bfloat16().save_pretrained(folder, save_original_format=as_published)
    with serve(folder, "--language-model-only", "--chat-template", "{{ messages[0].content }}") as server:
        assert accuracy.served_logprobs(server.port, IDS) == logprobs(checkpoint(name))
        picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            server.post("/v1/chat/completions", messages=[{"role": "user", "content": [picture]}])
        assert "image_url" in refusal.value.read().decode()


def test_a_recurrent_state_does_not_drift_in_8192_tokens(checkpoint, serve, tmp_path):
    folder = checkpoints.edit(checkpoint("qwen3.5-odd"), tmp_path / "long", {"max_position_embeddings": 8200})
    with serve(folder, "--max-model-len", 8200, "--num-gpu-blocks-override", 1024) as server:
        comparison = accuracy.Reference(folder, accuracy.random_ids(checkpoints.VOCAB, 8192)).compare(server.port)
    print(comparison)
    assert comparison.passes


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_float_types_match_transformers(checkpoint, logprobs, dtype):
    folder = checkpoint("qwen2", dtype=dtype)
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {dtype}
    assert compare(logprobs(folder), folder).passes


def test_shards_give_the_same_bits(checkpoint, logprobs):
    sharded = checkpoint("llama", max_shard_size="500KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert logprobs(sharded) == logprobs(checkpoint("llama"))


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "granite-moe", "qwen3.5-moe", "qwen3-next", "nemotron-moe"])
def test_experts_as_transformers_holds_them_give_the_same_bits(checkpoint, logprobs, name):
    folders = checkpoint(name), checkpoint(name, save_original_format=False)
    published, held = (load_file(folder / "model.safetensors").keys() for folder in folders)
    if published == held:
        pytest.skip("this version of transformers holds them as published")
    assert logprobs(folders[1]) == logprobs(folders[0])


def test_a_draft_head_that_is_stored_as_one_more_layer_changes_nothing(checkpoint, logprobs, tmp_path):
    tensors = load_file(checkpoint("deepseek") / "model.safetensors")
    tensors |= {f"model.layers.2.{name}.weight": torch.ones(256) for name in ["enorm", "input_layernorm"]}
    folder = checkpoints.edit(checkpoint("deepseek"), tmp_path / "head", tensors=tensors)
    assert logprobs(folder) == logprobs(checkpoint("deepseek"))


@pytest.mark.parametrize("name", ["gemma4-moe", "gemma4-small"])
def test_gemma_4_as_it_is_published_gives_the_same_bits(checkpoint, logprobs, tmp_path, name):
    """It has towers, the keys of layers that share others', and two keys for the heads of its full layers."""
    text = json.loads((checkpoint(name) / "config.json").read_text()) | {"use_bidirectional_attention": "vision"}
    del text["per_layer_config"]
    text |= {"global_head_dim": 128, "num_global_key_value_heads": 1}
    tensors = load_file(checkpoint(name) / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): values for name, values in tensors.items()}
    unused = ["vision_tower.norm", "embed_audio.embedding_projection"]
    unused += ["language_model.layers.3.self_attn.k_proj"] * (name == "gemma4-small")
    tensors |= {f"model.{name}.weight": torch.ones(4) for name in unused}
    folder = checkpoints.edit(checkpoint(name), tmp_path / "whole", tensors=tensors)
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    assert logprobs(folder) == logprobs(checkpoint(name))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1], "intermediate_size": None, "block_ff_dim": 384}),
        ("nemotron", {"layers_block_type": None, "hybrid_override_pattern": "M*-", "time_step_limit": [0.0, math.inf]}),
    ],
)
def test_a_hybrids_published_spelling_gives_the_same_bits(checkpoint, logprobs, tmp_path, name, fields):
    folder = checkpoints.edit(checkpoint(name), tmp_path / "m", fields | {"note": 'To "Infinity\\'})
    assert logprobs(folder) == logprobs(checkpoint(name))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("deepseek", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("deepseek", {"n_group": 5}, "n_group is 5 and topk_group is 2"),
        ("deepseek", {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight is no part"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention is "all"'),
        ("gemma4-small", {"num_kv_shared_layers": 5}, "leaves layer 0 no layer of its kind"),
        ("gemma4-small", {"per_layer_config": {"0": {"sliding_window": 9}}}, "per_layer_config.0.sliding_window"),
        ("nemotron", {"time_step_limit": [0.0, 0.1]}, "time_step_limit limits the step"),
        ("nemotron", {"mlp_hidden_act": "gelu"}, 'mlp_hidden_act is "gelu"'),
        ("granite4", {"layer_types": ["mamba", "conv"]}, "layer_types has `conv`"),
    ],
)
def test_what_a_family_cannot_follow_is_refused_by_name(checkpoint, tmp_path, name, fields, message):
    assert message in refusal(checkpoints.edit(checkpoint(name), tmp_path / "m", fields))


def test_a_stored_copy_of_a_tied_head_changes_nothing(checkpoint, logprobs, tmp_path):
    tied = checkpoint("llama-tied")
    tensors = load_file(tied / "model.safetensors")
    assert "lm_head.weight" not in tensors
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    assert logprobs(checkpoints.edit(tied, tmp_path / "copy", tensors=tensors)) == logprobs(tied)


@pytest.mark.parametrize("has_embedding", [True, False])
def test_a_tied_head_of_other_values_is_used_as_in_transformers(checkpoint, logprobs, tmp_path, has_embedding):
    tensors = load_file(checkpoint("llama-tied") / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
    if not has_embedding:
        del tensors["model.embed_tokens.weight"]
    folder = checkpoints.edit(checkpoint("llama-tied"), tmp_path / "head", tensors=tensors)
    assert compare(logprobs(folder), folder).passes


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_the_older_spelling_of_a_rope_gives_the_same_bits(checkpoint, logprobs, tmp_path, key):
    scaling = {key if name == "rope_type" else name: value for name, value in YARN.items()}
    fields = {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": scaling}
    newer = checkpoint("llama-rope-yarn")
    assert logprobs(checkpoints.edit(newer, tmp_path / "older", fields)) == logprobs(newer)


def test_windows_follow_an_older_config_without_layer_types(checkpoint, logprobs, tmp_path):
    late = checkpoint("qwen2-late-window")
    assert logprobs(checkpoints.edit(late, tmp_path / "on", {"layer_types": None})) == logprobs(late)
    off = LATE_WINDOW | {"layer_types": None, "use_sliding_window": False}
    assert logprobs(checkpoints.edit(checkpoint("qwen2"), tmp_path / "off", off)) == logprobs(checkpoint("qwen2"))


@pytest.mark.parametrize(
    ("name", "layout"),
    [("qwen3", layout) for layout in FP8_LAYOUTS]
    + [("qwen2", "fp8-block"), ("qwen3-moe", "fp8-block"), ("mixtral", "compressed-channel")]
    + [("phi3", "fp8-tensor"), ("phi3", "compressed-channel"), ("phi4-short", "fp8-block")]
    + [("qwen3.5-moe", "fp8-block"), ("qwen3-next", "fp8-block"), ("qwen3.5", "compressed-channel")]
    + [
        ("gpt-oss", "fp8-block"),
        ("glm4-moe-lite", "fp8-block"),
        ("gemma4-moe", "compressed-channel"),
        ("nemotron-moe", "fp8-block"),
    ],
)
def test_an_fp8_checkpoint_matches_the_values_that_it_stands_for(
    checkpoint, logprobs, tmp_path, pytestconfig, name, layout
):
    stored, twin = checkpoints.quantize(checkpoint(name), tmp_path, *FP8_LAYOUTS[layout])
    comparison = compare(logprobs(stored), twin)
    if pytestconfig.option.platform == "cuda":
        # Tensor cores take both operands in FP8, as these layouts intend, so the yardstick must round them too.
        exact = accuracy.transformers_logprobs(twin, IDS, torch.float32)
        with Fp8Inputs(twin):
            rounded = accuracy.transformers_logprobs(twin, IDS, torch.bfloat16)
        comparison = accuracy.Comparison(comparison.served, accuracy.Errors.between(rounded, exact))
        print("with FP8 inputs:", comparison)
    assert comparison.passes


class Fp8Inputs(torch.overrides.TorchFunctionMode):
    """Rounds the input of every product but the head and the routers to FP8, with a scale for each token."""

    def __init__(self, folder):
        super().__init__()
        config = json.loads((folder / "config.json").read_text())
        self.exempt = {config.get(size) for size in ["vocab_size", "num_experts", "num_local_experts"]}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_linear = func is torch.nn.functional.linear and len(args[1]) not in self.exempt
        if is_linear or "grouped_mm" in func.__name__:
            scales = args[0].float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / checkpoints.FP8_MAX
            args = (((args[0] / scales).to(torch.float8_e4m3fn).float() * scales).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))
