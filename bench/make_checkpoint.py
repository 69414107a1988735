#!/usr/bin/env python3
"""Write a Hugging Face checkpoint with a real model's shape and seeded random weights.

Speed depends on shape, not on training, so two engines can be compared on identical
files without a download.  Needs torch, numpy and tokenizers.

    make_checkpoint.py qwen3-8b models/qwen3-8b
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 151_936
SHARD_BYTES = 1 << 30  # each shard has its own writing thread
BUFFER_BYTES = 16 << 20
DTYPES = {torch.bfloat16: "BF16", torch.bool: "BOOL", torch.uint8: "U8", torch.int32: "I32", torch.int64: "I64"}
COMMON: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "attention_bias": False,
    "eos_token_id": VOCAB - 1,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": VOCAB,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "qwen3-8b": {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    # Qwen3-30B-A3B at a quarter of its depth: the same layers in 16 GB.
    "qwen3-moe-12l": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
    # Gemma 3 12B, with five sliding layers to each full one. Its vocabulary is that of the other shapes.
    "gemma3-12b": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 1024,
        "sliding_window_pattern": 6,
        "rope_local_base_freq": 10_000,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
}


def tensor_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield "model.embed_tokens", (VOCAB, hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm", (hidden,)
        yield f"{layer}.post_attention_layernorm", (hidden,)
        if config["model_type"] == "gemma3_text":
            yield f"{layer}.pre_feedforward_layernorm", (hidden,)
            yield f"{layer}.post_feedforward_layernorm", (hidden,)
        yield f"{layer}.self_attn.q_norm", (head,)
        yield f"{layer}.self_attn.k_norm", (head,)
        yield f"{layer}.self_attn.q_proj", (q, hidden)
        yield f"{layer}.self_attn.k_proj", (kv, hidden)
        yield f"{layer}.self_attn.v_proj", (kv, hidden)
        yield f"{layer}.self_attn.o_proj", (hidden, q)
        mlps, width = [f"{layer}.mlp"], config["intermediate_size"]
        if experts := config.get("num_experts"):
            yield f"{layer}.mlp.gate", (experts, hidden)
            mlps = [f"{layer}.mlp.experts.{e}" for e in range(experts)]
            width = config["moe_intermediate_size"]
        for mlp in mlps:
            yield f"{mlp}.gate_proj", (width, hidden)
            yield f"{mlp}.up_proj", (width, hidden)
            yield f"{mlp}.down_proj", (hidden, width)
    yield "model.norm", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head", (VOCAB, hidden)


def random_shards(config: dict[str, Any], q_norm_scale: float) -> Iterator[dict[str, torch.Tensor]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rng = torch.Generator(device).manual_seed(0)
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, shape in tensor_shapes(config):
        if size > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        values = torch.randn(shape, generator=rng, device=device)
        if len(shape) == 1:
            values = (1 + 0.1 * values) * (q_norm_scale if name.endswith("q_norm") else 1)
            if config["model_type"] == "gemma3_text":
                values -= 1  # it stores each gain less one
        elif name == "model.embed_tokens" and not config["tie_word_embeddings"]:
            values *= 4  # the token dominates the residual stream, so routing spreads over the experts
        else:
            values *= 0.02
        shard[f"{name}.weight"] = values.to(torch.bfloat16)
        size += 2 * values.numel()
    yield shard


def write_shard(shard: dict[str, torch.Tensor], path: Path) -> None:
    """Streams a safetensors file through one small buffer; the library would first copy it all to the host."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in shard.items():
        dtype = DTYPES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in shard.values():
            for part in tensor.flatten().view(torch.uint8).split(BUFFER_BYTES):
                file.write(buffer[: len(part)].copy_(part).numpy())


def write_weights(shards: Iterator[dict[str, torch.Tensor]], folder: Path, pool: ThreadPoolExecutor) -> None:
    weight_map: dict[str, str] = {}
    jobs = []
    for number, shard in enumerate(shards):
        file = f"model-{number:05}.safetensors"
        weight_map.update(dict.fromkeys(shard, file))
        jobs.append(pool.submit(write_shard, shard, folder / file))
    for job in jobs:
        job.result()
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_tokenizer(folder: Path, size: int = VOCAB) -> None:
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"Ġw{i}" for i in range(len(words), size - 1)]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="override the depth, for a quick check")
    parser.add_argument("--q-norm-scale", type=float, default=1.0, help="multiply q_norm; 4 makes attention sharp")
    args = parser.parse_args()
    config = COMMON | SHAPES[args.shape]
    if args.layers:
        config["num_hidden_layers"] = args.layers
    args.folder.mkdir(parents=True, exist_ok=True)
    # The config goes last, so a folder that has one is whole.
    (args.folder / "config.json").unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        tokenizer = pool.submit(write_tokenizer, args.folder)
        write_weights(random_shards(config, args.q_norm_scale), args.folder, pool)
        tokenizer.result()
    (args.folder / "config.json").write_text(json.dumps(config, indent=1))


if __name__ == "__main__":
    main()
