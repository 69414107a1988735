#!/usr/bin/env python3
"""Write a checkpoint with seeded random weights for a config in shapes/, in its family's published layout.

transformers supplies the tensors' names and sizes.  Needs it, beside what make_checkpoint.py needs.

    make_model.py qwen3.5-9b models/qwen3.5-9b
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from make_checkpoint import SHARD_BYTES, write_tokenizer, write_weights

SHAPES = Path(__file__).parent / "shapes"


def tensor_shapes(config: dict[str, Any]) -> dict[str, torch.Size]:
    unquantised = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device("meta"):
        model = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.for_model(**unquantised))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if config.get("tie_word_embeddings"):
        del shapes["lm_head.weight"]
    if config["model_type"] == "glm4_moe_lite":
        return dict(part for item in shapes.items() for part in unstacked(*item))
    text = config.get("text_config", config)
    return shapes | mtp_shapes(text, shapes) if text.get("mtp_num_hidden_layers") else shapes


def mtp_shapes(config: dict[str, Any], shapes: dict[str, torch.Size]) -> dict[str, torch.Size]:
    """Qwen3.5's MTP layer, which transformers leaves out. It is like the model's layers of full attention."""
    layer = f".layers.{config['layer_types'].index('full_attention')}."
    own = {f"mtp.layers.0.{name.partition(layer)[2]}": shape for name, shape in shapes.items() if layer in name}
    hidden = config["hidden_size"]
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        own[f"mtp.{norm}.weight"] = torch.Size([hidden])
    return own | {"mtp.fc.weight": torch.Size([hidden, 2 * hidden])}


def unstacked(name: str, shape: torch.Size) -> Iterator[tuple[str, torch.Size]]:
    """A stack of experts as a tensor for each of their matrices. Any other tensor stays as it is."""
    module, _, stack = name.rpartition(".")
    if not stack.endswith("_proj"):
        yield name, shape
        return
    parts = stack.split("_")[:-1]
    for expert in range(shape[0]):
        for part in parts:
            yield f"{module}.{expert}.{part}_proj.weight", torch.Size([shape[1] // len(parts), shape[2]])


def mean_and_spread(config: dict[str, Any], name: str, shape: torch.Size) -> tuple[float, float]:
    if len(shape) == 1 and not name.endswith(("bias", "A_log", "sinks")):
        return 1.0, 0.1
    if name.endswith("embed_tokens.weight") and not config.get("tie_word_embeddings"):
        return 0.0, 4.0  # the token dominates the residual stream, so routing spreads over the experts
    return 0.0, 0.02


def random_w4a16(config: dict[str, Any], name: str, shape: torch.Size, rng: torch.Generator) -> dict[str, torch.Tensor]:
    """A matrix as compressed-tensors stores it, with codes from -7 to 7 and about the spread of the other weights."""
    (scheme,) = config["quantization_config"]["config_groups"].values()
    rows, cols = shape
    low, high = torch.randint(1, 16, (2, rows, cols // 2), generator=rng, device=rng.device, dtype=torch.uint8)
    noise = torch.randn((rows, cols // scheme["weights"]["group_size"]), generator=rng, device=rng.device)
    return {
        f"{name}_packed": (low + 16 * high).view(torch.int32),
        f"{name}_scale": (0.005 + 0.0005 * noise).bfloat16(),
        f"{name}_shape": torch.tensor(shape),
    }


def random_mxfp4(name: str, shape: torch.Size, rng: torch.Generator) -> dict[str, torch.Tensor]:
    """A stack of experts as gpt-oss has it, with about the spread of the other weights."""
    experts, inputs, outputs = shape
    blocks = (experts, outputs, inputs // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*blocks, 16), generator=rng, device=rng.device, dtype=torch.uint8),
        f"{name}_scales": torch.randint(119, 121, blocks, generator=rng, device=rng.device, dtype=torch.uint8),
    }


def random_shards(config: dict[str, Any]) -> Iterator[dict[str, torch.Tensor]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rng = torch.Generator(device).manual_seed(0)
    method = config.get("quantization_config", {}).get("quant_method")
    shard: dict[str, torch.Tensor] = {}
    for name, shape in tensor_shapes(config).items():
        if sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        if method == "mxfp4" and name.endswith("_proj"):
            shard |= random_mxfp4(name, shape, rng)
            continue
        if method == "compressed-tensors" and name.endswith("_proj.weight"):
            shard |= random_w4a16(config, name, shape, rng)
            continue
        mean, spread = mean_and_spread(config, name, shape)
        shard[name] = (mean + spread * torch.randn(shape, generator=rng, device=device)).bfloat16()
    yield shard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", help="a name in shapes/, or the path of a config")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    path = Path(args.shape) if args.shape.endswith(".json") else SHAPES / f"{args.shape}.json"
    config = json.loads(path.read_bytes())
    args.folder.mkdir(parents=True, exist_ok=True)
    # The config goes last, so a folder that has one is whole.
    (args.folder / "config.json").unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        tokenizer = pool.submit(write_tokenizer, args.folder, config.get("text_config", config)["vocab_size"])
        write_weights(random_shards(config), args.folder, pool)
        tokenizer.result()
    (args.folder / "config.json").write_text(json.dumps(config, indent=1))


if __name__ == "__main__":
    main()
