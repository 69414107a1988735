#!/usr/bin/env python3
"""Write a GGUF file with a real dense model's shape, whose matrices are seeded random blocks of one type.

Needs gguf, beside what make_checkpoint.py needs.

    make_gguf.py qwen3-8b Q4_K models/qwen3-8b-q4_k.gguf
"""

import argparse
from pathlib import Path
from typing import Any

import gguf
import numpy

from make_checkpoint import COMMON, SHAPES, VOCAB, tensor_shapes

# The f16 scales that a block starts with. They centre its values on zero, with a spread of about 0.02.
SCALES = {"Q8_0": [2.7e-4], "Q4_K": [7.7e-5, 7.5 * 7.7e-5]}
# Every matrix repeats this many blocks.
BLOCKS = 1_000_003


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter) -> None:
    words = [*sorted(gguf.vocab.bytes_to_unicode().values()), "Ġw"]
    words += [f"Ġw{i}" for i in range(len(words), VOCAB - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*words, "<|end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["Ġ w"])
    writer.add_eos_token_id(VOCAB - 1)


def add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], kind: gguf.GGMLQuantizationType) -> None:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = numpy.random.default_rng(0).integers(0, 256, (BLOCKS, block_bytes), numpy.uint8)
    blocks.view(numpy.float16)[:, : len(SCALES[kind.name])] = SCALES[kind.name]
    repeated = numpy.resize(blocks, (VOCAB * config["hidden_size"] // block_values, block_bytes)).ravel()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for source, shape in tensor_shapes(config):
        name = f"{names.get_name(source)}.weight"
        if len(shape) == 1:
            writer.add_tensor(name, numpy.ones(shape, numpy.float32))
        else:
            rows, row_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
            writer.add_tensor(name, repeated[: rows * row_bytes].reshape(rows, row_bytes), raw_dtype=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=[name for name, shape in SHAPES.items() if "model_type" not in shape])
    parser.add_argument("type", choices=SCALES)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    config, writer = COMMON | SHAPES[args.shape], gguf.GGUFWriter(args.file, "qwen3")
    add_shape(writer, config)
    writer.add_key_length(config["head_dim"])
    add_tokenizer(writer)
    add_weights(writer, config, gguf.GGMLQuantizationType[args.type])
    args.file.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
