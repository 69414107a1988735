"""Checkpoints with low-bit weights in each published layout, and the values that those stand for.

A packer takes a matrix. It returns its tensors, by what follows the layer's name in theirs, and their values in f32.
Run as a script, it writes LAYOUTS_FILE again.
"""

import json
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import checkpoints

# A matrix in each of LAYOUTS and its values, for the Rust tests. Each one's config is in the file's metadata.
LAYOUTS_FILE = Path(__file__).parent.parent / "crates/models/src/tests/layouts.safetensors"


def words(codes, bits):
    """Packs the last axis into integers of 32 bits, the first lowest."""
    return (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)


def round_to_integers(values, bits, groups, symmetric):
    """Codes [N, K], scales and zero points [G, N], and the values. `groups` is each input's."""
    top = 2**bits - 1
    own = [values[:, groups == group] for group in range(groups.max() + 1)]
    peaks = torch.stack([part.abs().amax(1) for part in own])
    # Random groups have nearly one peak and one middle. Spread both, so that a wrong one shows.
    scales = (2 * peaks / top * torch.empty_like(peaks).uniform_(1, 1.5)).half()
    zeros = torch.full_like(peaks, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint_like(zeros, -2, 3)
        zeros[0, 1], zeros[-1, 2] = 0, top
    steps, middles = scales.float()[groups].T, zeros[groups].T
    codes = (values / steps + middles).round().clamp(0, top)
    return codes, scales, zeros, (codes - middles) * steps


def gptq(bits=4, group_size=128, sym=True, desc_act=False, checkpoint_format="gptq"):
    def pack(values):
        rows, cols = values.shape
        groups = torch.arange(cols) // (cols if group_size == -1 else group_size)
        if desc_act:
            groups = groups[torch.randperm(cols)]
        codes, scales, zeros, exact = round_to_integers(values, bits, groups, sym)
        zeros = words(zeros, bits)
        if checkpoint_format == "gptq":
            zeros -= words(torch.ones(32 // bits), bits)
        tensors = {"qweight": words(codes, bits).T.int(), "qzeros": zeros.int(), "scales": scales}
        return tensors | {"g_idx": groups.int(), "bias": torch.zeros(rows).half()}, exact

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return config | {"checkpoint_format": checkpoint_format}, pack


def awq(group_size=128):
    def shuffled_words(codes):
        return words(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4).int()

    def pack(values):
        codes, scales, zeros, exact = round_to_integers(values, 4, torch.arange(values.shape[1]) // group_size, False)
        return {"qweight": shuffled_words(codes.T), "qzeros": shuffled_words(zeros), "scales": scales}, exact

    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "GEMM"}, pack


def observe(values, args):
    """The parameters with which compressed-tensors rounds a matrix to the nearest codes."""
    groups = values.unflatten(1, (-1, args.group_size or values.shape[1]))
    whole = generate_gparam(values.min(), values.max()) if args.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args, whole)
    return {"weight_scale": scales, "weight_zero_point": zeros} | ({"weight_global_scale": whole} if whole else {})


def decompress(tensors, scheme):
    """As the library does it, but in f32."""
    scales = tensors["weight_scale"]
    if scheme.format == "nvfp4-pack-quantized":
        rows, cols = tensors["weight_packed"].shape
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], rows, 2 * cols, torch.float32)
        return dequantize(codes, scales.float(), args=scheme.weights, global_scale=tensors["weight_global_scale"])
    wide = tensors | {"weight_scale": scales.float() if scales.is_floating_point() else scales}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(wide, scheme)["weight"].float()


def compressed(preset, layout="pack-quantized", **changes):
    """By compressed-tensors itself."""
    args = preset_name_to_scheme(preset, ["Linear"]).weights.model_dump() | changes
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**args), format=layout)

    def pack(values):
        state = {"weight": values} | observe(values.bfloat16(), scheme.weights)
        tensors = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
        return tensors, decompress(tensors, scheme)

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, pack


def reordered(layout):
    """As earlier releases of compressed-tensors wrote `actorder: group`."""
    config, inner = layout
    weights = config["config_groups"]["group_0"]["weights"]
    weights["actorder"] = "group"

    def pack(values):
        cols, bits = values.shape[1], weights["num_bits"]
        order = torch.randperm(cols)
        tensors, exact = inner(values[:, order])
        codes = (tensors["weight_packed"][..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(1)
        places = order.argsort()
        tensors["weight_packed"] = words(codes[:, places], bits).int()
        return tensors | {"weight_g_idx": (places // weights["group_size"]).int()}, exact[:, places]

    return config, pack


NVFP4 = compressed("NVFP4A16", "nvfp4-pack-quantized")
MXFP4 = compressed("MXFP4A16", "mxfp4-pack-quantized")


def pack_modelopt(values):
    own, _ = NVFP4[1](values)
    codes, scales, whole = own["weight_packed"], own["weight_scale"], 1 / own["weight_global_scale"][0]
    steps = (scales.float() * whole).repeat_interleave(16, 1)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.tensor(0.05)}
    return tensors, unpack_fp4_from_uint8(codes, *values.shape, torch.float32) * steps


def pack_blocks(values):
    """A matrix or a stack of them, with the values that transformers reads."""
    own, _ = MXFP4[1](values.flatten(0, -2))
    blocks = own["weight_packed"].reshape(*values.shape[:-1], -1, 16)
    scales = own["weight_scale"].reshape(blocks.shape[:-1])
    exact = convert_moe_packed_tensors(blocks.flatten(0, -3)[None], scales.flatten(0, -2)[None], dtype=torch.float32)
    return {"weight_blocks": blocks, "weight_scales": scales}, exact[0].T.reshape(values.shape)


LAYOUTS = {
    "gptq": gptq(),
    "gptq-desc-act": gptq(group_size=32, sym=False, desc_act=True),
    "gptq-8-bits": gptq(bits=8, group_size=-1, sym=False),
    "gptq-v2": gptq(bits=8, group_size=96, sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "awq": awq(64),
    "w4a16": compressed("W4A16", group_size=64),
    "w4a16-zero-points": compressed("W4A16_ASYM", group_size=32),
    "w4a16-actorder": reordered(compressed("W4A16", group_size=64)),
    "w8a16": compressed("W8A16", strategy="channel", group_size=None),
    "w8a16-zero-points": compressed("W8A16", strategy="group", group_size=64, symmetric=False),
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, pack_modelopt),
    "mxfp4-blocks": ({"quant_method": "mxfp4"}, pack_blocks),
}


def quantize(source, folder, config, packer_of):
    """A packed copy of a checkpoint, and its twin in f32. `packer_of` gives a tensor's packer by its name, or None."""
    torch.manual_seed(0)
    stored, exact = {}, {}
    for name, values in sorted(load_file(source / "model.safetensors").items()):
        if pack := packer_of(name):
            tensors, exact[name] = pack(values.float())
            for part, tensor in tensors.items():
                own = name + part.removeprefix("weight") if "weight_" in part else name.removesuffix("weight") + part
                # A layer's real bias sorts before its weight.
                stored.setdefault(own, tensor.contiguous())
            exact[name] = exact[name].contiguous()
        else:
            stored[name], exact[name] = values, values.float()
    copy = checkpoints.edit(source, folder / "packed", {"quantization_config": config}, stored)
    return copy, checkpoints.edit(source, folder / "twin", {"dtype": "float32"}, exact)


def samples():
    torch.manual_seed(0)
    tensors = {}
    for layout, (_, pack) in LAYOUTS.items():
        own, exact = pack(torch.randn(16, 192) * torch.empty(16, 1).uniform_(0.02, 0.2))
        tensors |= {f"{layout}.{part}": tensor.contiguous() for part, tensor in (own | {"values": exact}).items()}
    return tensors


if __name__ == "__main__":
    save_file(samples(), LAYOUTS_FILE, {layout: json.dumps(config) for layout, (config, _) in LAYOUTS.items()})
