"""GGUF files of checkpoints, written by the `gguf` package as llama.cpp's converter lays them out.

Run as a script, it writes TYPES_FILE again.
"""

import json
import math
import re
from pathlib import Path

import gguf
import numpy
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from safetensors.torch import load_file

from gguf_layouts import LAYOUTS, Layout

TYPES = [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q5_0, Type.Q4_K, Type.Q5_K, Type.Q6_K]
TYPES += [Type.Q4_1, Type.Q5_1, Type.Q2_K, Type.Q3_K, Type.IQ4_NL, Type.IQ4_XS, Type.IQ3_S, Type.IQ3_XXS, Type.MXFP4]
# A tensor of each type, and beside it the values that the package reads from it.
TYPES_FILE = Path(__file__).parent.parent / "crates/gguf/src/types.gguf"

# Where a block of each K-quant and IQ type has its f16 factors, and their ratio at which its values centre on zero.
K_FACTORS = {Type.Q4_K: (0, [1, 7.5]), Type.Q5_K: (0, [1, 15.5]), Type.Q6_K: (208, [1])}
K_FACTORS |= {Type.Q2_K: (80, [1, 1.5]), Type.Q3_K: (108, [1])}
K_FACTORS |= dict.fromkeys([Type.IQ4_NL, Type.IQ4_XS, Type.IQ3_S, Type.IQ3_XXS], (0, [1]))
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}
NO_ROPE = {"rope_type": "default", "rope_theta": None}
KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


def encode(values, kind, random):
    """The bytes of each row. The package cannot make K_FACTORS, so those are random blocks of that spread."""
    if kind not in K_FACTORS:
        return gguf.quants.quantize(values, kind).view(numpy.uint8)
    (start, ratios), (block_values, block_bytes) = K_FACTORS[kind], gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (values.size // block_values, block_bytes), numpy.uint8)
    factors = blocks[:, start : start + 2 * len(ratios)].view(numpy.float16)
    factors[:] = random.uniform(0.5, 1.5, (len(blocks), 1)) * ratios
    factors[:] = factors.astype(numpy.float32) * (values.std() / gguf.quants.dequantize(blocks, kind).std())
    return blocks.reshape(*values.shape[:-1], -1)


def with_whole_codebook(kind, random):
    """Rows of an IQ3 type that use each entry of its codebook."""
    rows = 8 if kind == Type.IQ3_S else 4
    raw = encode(random.normal(0, 0.1, (rows, 256)).astype(numpy.float32), kind, random)
    entries = random.permutation(64 * rows).reshape(rows, 64)
    raw[:, 2:66] = entries % 256
    if kind == Type.IQ3_S:
        raw[:, 66:74] = numpy.packbits(entries >= 256, axis=1, bitorder="little")
    return raw


def byte_level(tokens, kinds, merges, pre, **more):
    """The keys of a byte-level tokenizer."""
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": [int(kind) for kind in kinds]}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | {"merges": merges} | more).items()}


def tokenizer_keys(tokenizer, pre, vocab, **more):
    """The same for a `tokenizers.Tokenizer`, padded to `vocab`."""
    added = tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(id) or f"[PAD{id}]" for id in range(vocab)]
    kinds = [TokenType.NORMAL if tokenizer.id_to_token(id) else TokenType.UNUSED for id in range(vocab)]
    for id, token in added.items():
        kinds[id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    return byte_level(tokens, kinds, merges, pre, **more)


def plain_tokenizer(vocab):
    """The bytes, one merge, some words, and an end."""
    tokens = [*sorted(gguf.vocab.bytes_to_unicode().values()), "Ġw", *(f"Ġw{i}" for i in range(257, vocab - 1))]
    kinds = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL]
    return byte_level([*tokens, "<|end|>"], kinds, ["Ġ w"], "gpt-2", eos_token_id=vocab - 1)


def llama3_factors(rope, head_dim):
    turns = (
        rope["original_max_position_embeddings"] / math.tau / rope["rope_theta"] ** (numpy.r_[:head_dim:2] / head_dim)
    )
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clip(0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).astype(numpy.float32)


def hybrid_tensors(config, name, values):
    """What the converter makes of a tensor of one of Qwen's hybrids, before it renames it."""
    heads, per_key = config["linear_num_key_heads"], config["linear_num_value_heads"] // config["linear_num_key_heads"]
    key_dim, value_dim = config["linear_key_head_dim"], config["linear_value_head_dim"]
    name, values = name.replace("language_model.", ""), values.float().squeeze()
    part = name.partition("linear_attn.")[2].removesuffix(".weight")
    if part == "in_proj_qkvz":
        runs = values.unflatten(0, (heads, -1)).split([key_dim] * 2 + [per_key * value_dim] * 2, 1)
        *qkv, z = (run.flatten(0, 1) for run in runs)
        return [(name.replace("qkvz", "qkv"), torch.cat(qkv)), (name.replace("qkvz", "z"), z)]
    if part and part != "norm" and config["model_type"] != "qwen3_next":
        # The value heads come to take the key heads in turn.
        axis, kept = int(part == "out_proj"), 2 * heads * key_dim if part in ("in_proj_qkv", "conv1d") else 0
        moved = torch.arange(kept, values.shape[axis]).reshape(heads, per_key, -1).transpose(0, 1).flatten()
        values = values.index_select(axis, torch.cat([torch.arange(kept), moved]))
    if part == "A_log":
        values = -values.exp()
    elif name.endswith("norm.weight") and part != "norm":
        values = values + 1
    elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        name += ".weight"
    return [(name.replace("dt_bias", "dt_proj.bias"), values)]


def convert(folder, kind=lambda name: Type.BF16):
    """A checkpoint as keys and as (bytes, type) by name, and the values that those stand for, by its own names.

    `kind` gives the type of each matrix.
    """
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"]
    layout = LAYOUTS.get(family) or Layout(ARCHITECTURES.get(family, family))
    architecture = layout.architecture
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope, tensors, exact, experts = config.get("rope_parameters") or NO_ROPE, {}, {}, {}
    sliding_rope, rope = rope.get("sliding_attention"), rope.get("full_attention", rope)
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = llama3_factors(rope, head_dim).view(numpy.uint8), Type.F32
    fields = config | (rope if rope["rope_type"] in ("linear", "yarn") else {"rope_theta": rope["rope_theta"]})
    keys = {f"{architecture}.{key}": fields[field] for field, key in KEYS.items() if fields.get(field) is not None}
    keys |= {"general.architecture": architecture} | plain_tokenizer(config["vocab_size"])
    if sliding_rope:
        keys[f"{architecture}.rope.freq_base_swa"] = sliding_rope["rope_theta"]
    if architecture == "phi3":
        keys["phi3.rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
        keys["phi3.attention.sliding_window"] = config["sliding_window"] or 0
    keys |= {f"{architecture}.{key}": value for key, value in layout.keys(config).items()}
    stored_tensors = {}
    for item in load_file(folder / "model.safetensors").items():
        stored_tensors |= layout.tensors(config, *item)
    if "linear_num_key_heads" in config:
        keys[f"{architecture}.rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
        keys[f"{architecture}.ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        stored_tensors = dict(part for item in stored_tensors.items() for part in hybrid_tensors(config, *item))
    if rope["rope_type"] == "longrope":
        trained = config["original_max_position_embeddings"]
        keys["phi3.rope.scaling.attn_factor"] = math.sqrt(math.log(config["max_position_embeddings"], trained))
        for length in ["short", "long"]:
            factors = numpy.array(rope[f"{length}_factor"], numpy.float32)
            tensors[f"rope_factors_{length}.weight"] = factors.view(numpy.uint8), Type.F32

    [arch] = [arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, random = gguf.get_tensor_name_map(arch, keys[f"{architecture}.block_count"]), numpy.random.default_rng(0)
    for name, values in sorted(stored_tensors.items()):
        stored = (
            kind(name)
            if values.dim() > 1 and not re.search(r"conv1d|conv\.conv|bias|A_log|\.D$|norm", name)
            else Type.F32
        )
        raw = encode(values.float().contiguous().numpy(), stored, random)
        exact[name] = torch.tensor(gguf.quants.dequantize(raw, stored))
        if architecture == "gemma3" and name.endswith("norm.weight"):
            raw = encode(values.float().numpy() + 1, stored, random)
        if architecture in ("llama", "granite", "granitemoe", "granitehybrid", "smollm3") and re.search(
            r"\.[qk]_proj\.", name
        ):
            raw = raw.reshape(len(values) // head_dim, 2, head_dim // 2, -1).swapaxes(1, 2).reshape(raw.shape)
        if expert := re.fullmatch(r"model.layers.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            part = {"w1": "gate", "w2": "down", "w3": "up"}.get(expert[3], expert[3].removesuffix("_proj"))
            experts.setdefault((f"blk.{expert[1]}.ffn_{part}_exps.weight", stored), {})[int(expert[2])] = raw
        elif fused := re.fullmatch(r"model.layers.(\d+)\.block_sparse_moe\.input_linear\.weight", name):
            for part, half in zip(["gate", "up"], numpy.split(raw, 2, axis=1), strict=True):
                tensors[f"blk.{fused[1]}.ffn_{part}_exps.weight"] = half, stored
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))] = raw, stored
    for (name, stored), each in experts.items():
        tensors[name] = numpy.stack([each[index] for index in sorted(each)]), stored
    return keys, tensors, exact


def write(path, keys, tensors, **options):
    """Leaves out the keys and tensors that are None."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, numpy.ascontiguousarray(tensor[0]), raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


if __name__ == "__main__":
    random, samples = numpy.random.default_rng(0), {}
    for kind in TYPES:
        raw = encode(random.normal(0, 0.1, (2, 256)).astype(numpy.float32), kind, random)
        if kind in (Type.IQ3_S, Type.IQ3_XXS):
            raw = with_whole_codebook(kind, random)
        samples[kind.name] = raw, kind
        samples[f"{kind.name}.values"] = gguf.quants.dequantize(raw, kind).view(numpy.uint8), Type.F32
    write(TYPES_FILE, {"general.architecture": "none"}, samples)
