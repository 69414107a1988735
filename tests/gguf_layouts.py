"""What llama.cpp's converter does to the families whose files differ most from their checkpoints."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch


class Layout(NamedTuple):
    architecture: str
    # From a config to the keys beyond the common ones. None removes one.
    keys: Callable = lambda config: {}
    # From a config, and a tensor's name and values, to what is stored in its place, by names that `gguf` maps.
    tensors: Callable = lambda config, name, values: {name: values}


def gpt_oss_tensors(config, name, values):
    if ".experts." not in name:
        return {name.replace("sinks", "sinks.weight"): values}
    name, values = (name.replace("_bias", ".bias"), values) if "_bias" in name else (f"{name}.weight", values.mT)
    if "gate_up" not in name:
        return {name: values}
    return {name.replace("gate_up", part): values[:, first::2] for first, part in enumerate(["gate", "up"])}


def sigmoid_keys(config):
    fields = {
        "n_routed_experts": "expert_count",
        "n_shared_experts": "expert_shared_count",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
        "norm_topk_prob": "expert_weights_norm",
        "routed_scaling_factor": "expert_weights_scale",
    }
    keys = {key: config[field] for field, key in fields.items()}
    return keys | {"expert_gating_func": 2, "leading_dense_block_count": config.get("first_k_dense_replace", 1)}


def latent_keys(config):
    rank, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
    sizes = {"head_count_kv": 1, "q_lora_rank": config["q_lora_rank"], "kv_lora_rank": rank}
    sizes |= {"key_length": rank + rotated, "value_length": rank}
    sizes |= {"key_length_mla": config["qk_nope_head_dim"] + rotated, "value_length_mla": config["v_head_dim"]}
    keys = sigmoid_keys(config) | {f"attention.{key}": size for key, size in sizes.items()}
    tenth = 0.1 * config["rope_parameters"].get("mscale_all_dim", 0)
    return keys | {"rope.dimension_count": rotated, "rope.scaling.yarn_log_multiplier": tenth or None}


def deepseek_tensors(config, name, values):
    if "kv_b_proj" not in name:
        return {name.replace("correction_bias", "correction.bias"): values}
    sizes = [config["qk_nope_head_dim"], config["v_head_dim"]]
    of_keys, of_values = values.unflatten(0, (-1, sum(sizes))).split(sizes, 1)
    return {name.replace("kv_b", "k_b"): of_keys.mT, name.replace("kv_b", "v_b"): of_values}


def glm_keys(config):
    return sigmoid_keys(config) | {"rope.dimension_count": config["head_dim"] // 2}


def gemma4_keys(config):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    full = config | next(iter(config["per_layer_config"].values()))
    first_sharing = len(slides) - config["num_kv_shared_layers"]
    keys = {
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "attention.head_count_kv": [(config if it else full)["num_key_value_heads"] for it in slides],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "expert_used_count": config["top_k_experts"],
    }
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"]:
        keys |= {key: full["head_dim"], f"{key}_swa": config["head_dim"]}
    if config["use_double_wide_mlp"]:
        width = config["intermediate_size"]
        keys["feed_forward_length"] = [width if layer < first_sharing else 2 * width for layer in range(len(slides))]
    return keys


def gemma4_tensors(config, name, values):
    if name == "model.norm.weight":
        pairs = next(iter(config["per_layer_config"].values()))["head_dim"] // 2
        return {name: values, "rope_freqs.weight": torch.where(torch.arange(pairs) < pairs // 4, 1, 1e30)}
    name = re.sub(r"model.layers.(\d+).router.scale", r"blk.\1.ffn_gate_inp.scale", name)
    name = re.sub(r"model.layers.(\d+).router.per_expert_scale", r"blk.\1.ffn_down_exps.scale", name)
    return {name + ".weight" * name.endswith(("_proj", "layer_scalar")): values}


def kv_heads(config, kinds):
    return {"attention.head_count_kv": [config["num_key_value_heads"] * (kind == "full_attention") for kind in kinds]}


def lfm2_keys(config):
    unit = config["block_multiple_of"]
    width = math.ceil(int(2 * config["intermediate_size"] // 3 * config["block_ffn_dim_multiplier"]) / unit) * unit
    keys = {"shortconv.l_cache": config["conv_L_cache"], "attention.layer_norm_rms_epsilon": config["norm_eps"]}
    return keys | {"feed_forward_length": width} | kv_heads(config, config["layer_types"])


def mamba_keys(config, *fields):
    heads, head_dim, groups, state, taps = (config[field] for field in fields)
    sizes = {"time_step_rank": heads, "inner_size": heads * head_dim, "group_count": groups}
    return {f"ssm.{key}": size for key, size in (sizes | {"state_size": state, "conv_kernel": taps}).items()}


def granite_keys(config):
    keys = mamba_keys(config, "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
    keys["expert_shared_feed_forward_length"] = config["shared_intermediate_size"]
    keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    return keys | kv_heads(config, config["layer_types"])


def nemotron_keys(config):
    kinds = config["layers_block_type"]
    keys = mamba_keys(config, "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
    widths = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
    keys |= {"block_count": len(kinds), "feed_forward_length": [widths.get(kind, 0) for kind in kinds]}
    keys["attention.layer_norm_rms_epsilon"] = config["layer_norm_epsilon"]
    if "moe" in kinds:
        keys |= sigmoid_keys(config) | {"expert_gating_func": None, "moe_latent_size": config["moe_latent_size"]}
        keys["expert_shared_feed_forward_length"] = config["moe_shared_expert_intermediate_size"]
    return keys | kv_heads(config, kinds)


def hybrid_tensors(config, name, values):
    layer = "blk." + re.sub(r"\D*(\d*).*", r"\1", name)
    if "shared_mlp" in name:
        parts = ["gate", "up"] if "input" in name else ["down"]
        names = [f"{layer}.ffn_{part}{'_shexp' * bool(config['num_local_experts'])}.weight" for part in parts]
        return dict(zip(names, values.chunk(len(parts)), strict=True))
    if name.endswith("A_log"):
        values = -values.float().exp()[:, None]
    elif name.endswith(".D"):
        values = values[:, None]
    elif re.search(r"(mamba|mixer)\.norm", name):
        values = values.reshape(config.get("n_groups") or config["mamba_n_groups"], -1)
    name = re.sub(r"backbone(.*)mixer(?=\.experts)", r"model\1mlp", name)
    name = name.replace("correction_bias", "correction.bias")
    return {
        f"{layer}.ssm_dt.bias" if "dt_bias" in name else name: values.squeeze(1)
        if "conv" in name and values.dim() == 3
        else values
    }


LAYOUTS = {
    "granitemoehybrid": Layout("granitehybrid", granite_keys, hybrid_tensors),
    "lfm2": Layout("lfm2", lfm2_keys, hybrid_tensors),
    "nemotron_h": Layout("nemotron_h_moe", nemotron_keys, hybrid_tensors),
    "gemma4_text": Layout("gemma4", gemma4_keys, gemma4_tensors),
    "deepseek_v3": Layout("deepseek2", latent_keys, deepseek_tensors),
    "glm4_moe": Layout("glm4moe", glm_keys, deepseek_tensors),
    "glm4_moe_lite": Layout("deepseek2", latent_keys, deepseek_tensors),
    "gpt_oss": Layout("gpt-oss", lambda config: {"rope.scaling.yarn_truncate": None}, gpt_oss_tensors),
}
