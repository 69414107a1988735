#!/usr/bin/env python3
"""Write LoRA adapters with seeded random weights for every projection of a model, each in a folder of its own.

Needs torch and safetensors.

    make_adapters.py models/qwen3-8b models/qwen3-8b-adapters
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from load import ADAPTERS

MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SPREAD = 0.02


def projections(model: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in sorted(model.glob("*.safetensors")):
        with safe_open(path, "pt") as tensors:
            names = [name for name in tensors.keys() if name.split(".")[-2] in MODULES]  # noqa: SIM118
            shapes |= {name.removesuffix(".weight"): tensors.get_slice(name).get_shape() for name in names}
    return shapes


def write(model: Path, folder: Path, rank: int, seed: int) -> None:
    rng = torch.Generator().manual_seed(seed)
    factors = {}
    for name, (outputs, inputs) in projections(model).items():
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            values = SPREAD * torch.randn(shape, generator=rng)
            factors[f"base_model.model.{name}.lora_{factor}.weight"] = values.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": MODULES}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(model)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rank", type=int, default=16, help="default: %(default)s")
    args = parser.parse_args()
    for seed, name in enumerate(ADAPTERS):
        write(args.model, args.folder / name, args.rank, seed)


if __name__ == "__main__":
    main()
