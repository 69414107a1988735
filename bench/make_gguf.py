#!/usr/bin/env python3
"""Write a GGUF file with a real model's shape, whose matrices are seeded random blocks of one type.

Needs gguf, beside what make_checkpoint.py needs.

    make_gguf.py qwen3-8b Q4_K models/qwen3-8b-q4_k.gguf
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy

from make_checkpoint import COMMON, SHAPES, VOCAB, tensor_shapes

# The f16 scales that a block starts with. They centre its values on zero, with a spread of about 0.02.
SCALES = {"Q8_0": [2.7e-4], "Q4_K": [7.7e-5, 7.5 * 7.7e-5], "IQ3_XXS": [1.5e-4]}
# Every matrix repeats this many blocks.
BLOCKS = 1_000_003
# Each fourth layer attends, and the others are Gated DeltaNets with `delta_heads` heads of 128 channels.
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 248_320}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "delta_heads": 16}
}

Shapes = dict[str, tuple[int, ...]]
Tensors = Iterator[tuple[str, tuple[int, ...]]]


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_delta_net(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_full_attention_interval(4)
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_state_size(128)
    writer.add_ssm_group_count(config["delta_heads"])
    writer.add_ssm_time_step_rank(config["delta_heads"])
    writer.add_ssm_inner_size(128 * config["delta_heads"])


def add_tokenizer(writer: gguf.GGUFWriter, vocab: int) -> None:
    words = [*sorted(gguf.vocab.bytes_to_unicode().values()), "Ġw"]
    words += [f"Ġw{i}" for i in range(len(words), vocab - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*words, "<|end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["Ġ w"])
    writer.add_eos_token_id(vocab - 1)


def dense_tensors(config: dict[str, Any]) -> Tensors:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    return ((f"{names.get_name(source)}.weight", tuple(shape)) for source, shape in tensor_shapes(config))


def hybrid_tensors(config: dict[str, Any]) -> Tensors:
    hidden, inner, head, heads = (
        config[key] for key in ["hidden_size", "intermediate_size", "head_dim", "delta_heads"]
    )
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    common: Shapes = {"attn_norm": (hidden,), "post_attention_norm": (hidden,)}
    mlp = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    attention: Shapes = {"attn_q": (2 * queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    attention |= {"attn_output": (hidden, queries), "attn_q_norm": (head,), "attn_k_norm": (head,)}
    delta_net: Shapes = {"attn_qkv": (3 * 128 * heads, hidden), "attn_gate": (128 * heads, hidden), "ssm_norm": (128,)}
    delta_net |= {"ssm_alpha": (heads, hidden), "ssm_beta": (heads, hidden), "ssm_out": (hidden, 128 * heads)}
    delta_net |= {"ssm_conv1d": (3 * 128 * heads, 4)}
    yield from [("token_embd.weight", (config["vocab_size"], hidden)), ("output_norm.weight", (hidden,))]
    for layer in range(config["num_hidden_layers"]):
        attends = layer % 4 == 3
        for name, shape in (common | mlp | (attention if attends else delta_net)).items():
            yield f"blk.{layer}.{name}.weight", shape
        if not attends:
            yield from [(f"blk.{layer}.ssm_a", (heads,)), (f"blk.{layer}.ssm_dt.bias", (heads,))]


def add_weights(writer: gguf.GGUFWriter, tensors: Tensors, kind: gguf.GGMLQuantizationType) -> None:
    shapes = dict(tensors)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = numpy.random.default_rng(0).integers(0, 256, (BLOCKS, block_bytes), numpy.uint8)
    blocks.view(numpy.float16)[:, : len(SCALES[kind.name])] = SCALES[kind.name]
    repeated = numpy.resize(blocks, (math.prod(shapes["token_embd.weight"]) // block_values, block_bytes)).ravel()
    for name, shape in shapes.items():
        if len(shape) == 1 or "conv1d" in name:
            # `ssm_a` is minus the rate at which a state decays.
            writer.add_tensor(name, numpy.full(shape, -0.1 if name.endswith("ssm_a") else 1, numpy.float32))
        else:
            rows, row_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
            writer.add_tensor(name, repeated[: rows * row_bytes].reshape(rows, row_bytes), raw_dtype=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "shape", choices=[name for name, shape in SHAPES.items() if "model_type" not in shape] + [*HYBRIDS]
    )
    parser.add_argument("type", choices=SCALES)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    is_hybrid = args.shape in HYBRIDS
    config = COMMON | {"vocab_size": VOCAB} | (HYBRIDS | SHAPES)[args.shape]
    writer = gguf.GGUFWriter(args.file, "qwen35" if is_hybrid else "qwen3")
    add_shape(writer, config)
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    if is_hybrid:
        add_delta_net(writer, config)
    add_tokenizer(writer, config["vocab_size"])
    tensors = hybrid_tensors(config) if is_hybrid else dense_tensors(config)
    add_weights(writer, tensors, gguf.GGMLQuantizationType[args.type])
    args.file.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
