"""Low-bit safetensors checkpoints against their dequantised selves in transformers."""

import json
import re

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, apply_quantization_config
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import accuracy
import checkpoints
import packed_files
import test_families
from conftest import SMOLLM
from packed_files import LAYOUTS
from test_gguf import LICENSE, BlockInputs

IDS = test_families.IDS[:300]
PROJECTIONS = r"(_proj|_proj_qkvz|\.w[123])\.weight$"
# Every token goes to all experts: rounding flips a near-tie between two, and a flip looks like a fault.
ALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4}
MODELS = test_families.MODELS | {
    "qwen3-moe": ("qwen3_moe", test_families.QWEN3_MOE | ALL_EXPERTS),
    "qwen3-next": ("qwen3_next", test_families.HYBRID_MOE | ALL_EXPERTS),
    "gemma4-moe": ("gemma4_text", test_families.GEMMA4_MOE | {"num_experts": 4, "top_k_experts": 4}),
    "nemotron-moe": (
        "nemotron_h",
        test_families.NEMOTRON_MOE
        | {"hybrid_override_pattern": "ME*", "n_routed_experts": 4, "num_experts_per_tok": 4},
    ),
    "gpt-oss": ("gpt_oss", test_families.GPT_OSS | {"num_local_experts": 4}),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        test_families.LATENT | {"n_routed_experts": 4, "num_experts_per_tok": 4, "q_lora_rank": 128},
    ),
}


@pytest.fixture
def assert_matches(serve, pytestconfig):
    def assert_matches(packed, twin, ids=IDS):
        with serve(packed) as server:
            served = accuracy.served_logprobs(server.port, ids)
        exact = accuracy.transformers_logprobs(twin, ids, torch.float32)
        if pytestconfig.option.platform == "cpu":
            # Integer products take both operands in blocks, so the yardstick must round them too.
            vocab = json.loads((twin / "config.json").read_text())["vocab_size"]
            with BlockInputs(unrounded=(1, ALL_EXPERTS["num_experts"], vocab)):
                rounded = accuracy.transformers_logprobs(twin, ids, torch.bfloat16)
        else:
            rounded = accuracy.transformers_logprobs(twin, ids, torch.bfloat16)
        comparison = accuracy.Comparison(*(accuracy.Errors.between(own, exact) for own in (served, rounded)))
        print(comparison)
        assert comparison.passes

    return assert_matches


@pytest.fixture
def quantize(tmp_path):
    def quantize(model, config, packers, **saving):
        """A tensor gets the packer of the first pattern that is in its name."""

        def packer_of(name):
            return next((pack for pattern, pack in packers.items() if re.search(pattern, name)), None)

        source = checkpoints.write(tmp_path / "source", *MODELS[model], **saving)
        return packed_files.quantize(source, tmp_path, config, packer_of)

    return quantize


def test_the_rust_tests_hold_each_layout_to_the_values_that_its_packer_gives():
    stored = load_file(packed_files.LAYOUTS_FILE)
    assert {name.partition(".")[0] for name in stored} == set(LAYOUTS)
    for layout, (config, _) in LAYOUTS.items():
        if config["quant_method"] == "compressed-tensors" and "actorder" not in layout:
            own = {name.partition(".")[2]: tensor for name, tensor in stored.items() if name.startswith(f"{layout}.")}
            values = own.pop("values")
            assert packed_files.decompress(own, QuantizationScheme(**config["config_groups"]["group_0"])).equal(values)


@pytest.mark.parametrize(
    ("model", "layout"),
    [("qwen2", "gptq"), ("phi3", "gptq-desc-act"), ("qwen3-next", "awq"), ("qwen3-moe", "gptq-desc-act")]
    + [("glm4-moe-lite", "awq"), ("nemotron-moe", "nvfp4")],
)
def test_a_layout_matches_the_values_that_it_stands_for(quantize, assert_matches, model, layout):
    config, pack = LAYOUTS[layout]
    assert_matches(*quantize(model, config, {PROJECTIONS: pack}))


def test_gptq_may_give_some_layers_other_settings_and_leave_some_out(quantize, assert_matches):
    config, usual = packed_files.gptq()
    other = {"bits": 8, "group_size": 64, "sym": False, "desc_act": True}
    dynamic = {r"-:.*\.0\.self_attn\.[qo]_proj": {}, r"+:.*\.(k|down)_proj": other}
    packers = {r"\.0\.self_attn\.[qo]_proj": None, r"(k|down)_proj": packed_files.gptq(**other)[1]}
    assert_matches(*quantize("llama", config | {"dynamic": dynamic}, packers | {PROJECTIONS + "|lm_head": usual}))


def test_compressed_tensors_may_mix_formats(quantize, assert_matches):
    targets = {"q_proj|embed": "w8a16", "k_proj": "w4a16-actorder", "v_proj": "w8a16-zero-points"}
    targets |= {"gate_proj": "mxfp4", "up_proj": "nvfp4", r"1\.mlp.*down_proj": "w4a16"}
    groups = {
        name: LAYOUTS[name][0]["config_groups"]["group_0"] | {"targets": [f"re:.*({pattern}).*"]}
        for pattern, name in targets.items()
    }
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    assert_matches(*quantize("qwen3-moe", config, {pattern: LAYOUTS[name][1] for pattern, name in targets.items()}))


def test_modelopt_may_have_its_scheme_in_a_file_of_its_own(quantize, assert_matches):
    packed, twin = quantize("llama", None, {"0.self_attn": None, PROJECTIONS: packed_files.pack_modelopt})
    scheme = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "model.layers.0.self_attn*"]}
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    assert_matches(packed, twin)


@pytest.mark.parametrize("model", ["qwen3-moe", "gemma4-moe"])
def test_stacks_of_experts_may_be_in_mxfp4(model, quantize, assert_matches):
    config, pack = LAYOUTS["mxfp4-blocks"]
    assert_matches(*quantize(model, config, {r"experts\.(gate_up|down)_proj$": pack}, save_original_format=False))


def test_gpt_oss_matches_from_its_published_layout(assert_matches, tmp_path):
    """Packed, its experts have a row for each output. In 16 bits they have one for each input."""

    def transposed(source, name):
        tensors = load_file(source / "model.safetensors")
        tensors |= {key: tensors[key].mT.contiguous() for key in tensors if key.endswith("_proj")}
        return checkpoints.edit(source, tmp_path / name, tensors=tensors)

    config, pack = LAYOUTS["mxfp4-blocks"]
    source = transposed(checkpoints.write(tmp_path / "source", *MODELS["gpt-oss"]), "by-output")
    packed, twin = packed_files.quantize(
        source, tmp_path, config, lambda name: pack if name.endswith("_proj") else None
    )
    assert_matches(packed, transposed(twin, "by-input"))


def quantize_with_the_library(model, folder, scheme):
    """A checkpoint as compressed-tensors saves it, and its twin in f32."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    apply_quantization_config(network, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    layers = {name: layer for name, layer in network.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        for part, values in packed_files.observe(layer.weight.data, scheme.weights).items():
            if hasattr(layer, part):
                getattr(layer, part).data.copy_(values)
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    network.save_pretrained(folder / "packed")
    compressor.update_config(folder / "packed")
    AutoTokenizer.from_pretrained(model).save_pretrained(folder / "packed")

    twin = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for name, layer in layers.items():
        twin.get_submodule(name).weight.data = packed_files.decompress(layer.state_dict(), scheme)
    twin.save_pretrained(folder / "twin")
    return folder / "packed", folder / "twin"


@pytest.mark.hub
def test_a_real_model_that_compressed_tensors_quantised_matches_its_dequantised_self(assert_matches, tmp_path):
    scheme = QuantizationScheme(**LAYOUTS["w4a16"][0]["config_groups"]["group_0"])
    assert_matches(*quantize_with_the_library(SMOLLM, tmp_path, scheme), accuracy.text_ids(SMOLLM, LICENSE, 256))
