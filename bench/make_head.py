#!/usr/bin/env python3
"""Write a draft head with seeded random weights for a checkpoint, in its authors' layout.

Its layers are as wide as the model's, which gives the published heads' shapes for Qwen3-8B.
Needs what make_checkpoint.py needs.

    make_head.py eagle3 models/qwen3-8b models/qwen3-8b-eagle3
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from make_checkpoint import write_shard

Shapes = dict[str, tuple[int, ...]]
EAGLE3_VOCAB = 32_000
DFLASH_LAYERS, DFLASH_BLOCK = 5, 16


def layer_config(target: dict[str, Any]) -> dict[str, Any]:
    """The settings that a head's layers take from the model's."""
    sizes = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"]
    config = {key: target[key] for key in [*sizes, "max_position_embeddings", "rms_norm_eps"]}
    config["head_dim"] = target.get("head_dim") or target["hidden_size"] // target["num_attention_heads"]
    config["rope_theta"] = target.get("rope_parameters", target)["rope_theta"]
    return config | {"hidden_act": "silu", "tie_word_embeddings": False, "torch_dtype": "bfloat16"}


def layer_shapes(config: dict[str, Any], scope: str, inputs: int) -> Shapes:
    """A Llama layer whose attention reads `inputs` channels."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    q, kv = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    shapes: Shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes |= {"self_attn.q_proj": (q, inputs), "self_attn.k_proj": (kv, inputs), "self_attn.v_proj": (kv, inputs)}
    shapes |= {"self_attn.o_proj": (hidden, q), "mlp.down_proj": (hidden, width)}
    shapes |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden)}
    return {f"{scope}.{name}": shape for name, shape in shapes.items()}


def eagle3_config(target: dict[str, Any], draft_vocab: int) -> dict[str, Any]:
    kind = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    return kind | layer_config(target) | {"draft_vocab_size": draft_vocab}


def eagle3_shapes(config: dict[str, Any]) -> Shapes:
    hidden = config["hidden_size"]
    shapes: Shapes = {"fc": (hidden, 3 * hidden), "midlayer.hidden_norm": (hidden,), "norm": (hidden,)}
    return shapes | layer_shapes(config, "midlayer", 2 * hidden) | {"lm_head": (config["draft_vocab_size"], hidden)}


def vocabulary_tensors(tokens: torch.Tensor, vocab: int) -> dict[str, torch.Tensor]:
    """How a head says that it drafts only these tokens, which are sorted."""
    ids = torch.arange(vocab, device=tokens.device)
    return {"d2t": tokens - ids[: len(tokens)], "t2d": torch.isin(ids, tokens)}


def dflash_config(target: dict[str, Any]) -> dict[str, Any]:
    depth = target["num_hidden_layers"]
    # It reads the outputs of as many layers as it has, evenly spaced.
    taps = [round(1 + index * (depth - 4) / (DFLASH_LAYERS - 1)) for index in range(DFLASH_LAYERS)]
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": DFLASH_LAYERS}
    config |= {"block_size": DFLASH_BLOCK, "num_target_layers": depth}
    config |= {"dflash_config": {"mask_token_id": target["vocab_size"] - 2, "target_layer_ids": taps}}
    return config | layer_config(target)


def dflash_shapes(config: dict[str, Any]) -> Shapes:
    hidden = config["hidden_size"]
    shapes: Shapes = {"fc": (hidden, DFLASH_LAYERS * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    for index in range(DFLASH_LAYERS):
        shapes |= layer_shapes(config, f"layers.{index}", hidden)
        shapes |= {f"layers.{index}.self_attn.{name}_norm": (config["head_dim"],) for name in "qk"}
    return shapes


def random_weights(shapes: Shapes, rng: torch.Generator) -> dict[str, torch.Tensor]:
    weights = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=rng, device=rng.device)
        weights[f"{name}.weight"] = (1 + 0.1 * values if len(shape) == 1 else 0.02 * values).bfloat16()
    return weights


def random_vocabulary(count: int, vocab: int, rng: torch.Generator) -> torch.Tensor:
    """Frequent tokens have low ids, so half of them are the first, and the others are spread over the rest."""
    first = count // 2
    others = first + torch.randperm(vocab - first, generator=rng, device=rng.device)[: count - first]
    return torch.cat([torch.arange(first, device=rng.device), others.sort().values])


def write_head(config: dict[str, Any], tensors: dict[str, torch.Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The config goes last, so a folder that has one is whole.
    (folder / "config.json").unlink(missing_ok=True)
    write_shard(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=["eagle3", "dflash"])
    parser.add_argument("model", type=Path, help="the folder of the checkpoint that it drafts for")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.folder.resolve() == args.model.resolve():
        parser.error("the head would overwrite the model; give it a folder of its own")
    target = json.loads((args.model / "config.json").read_bytes())
    target = target.get("text_config", target)
    rng = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    if args.method == "eagle3":
        vocab = target["vocab_size"]
        tokens = random_vocabulary(min(EAGLE3_VOCAB, vocab), vocab, rng)
        config = eagle3_config(target, len(tokens))
        tensors = random_weights(eagle3_shapes(config), rng) | vocabulary_tensors(tokens, vocab)
    else:
        config = dflash_config(target)
        tensors = random_weights(dflash_shapes(config), rng)
    write_head(config, tensors, args.folder)


if __name__ == "__main__":
    main()
