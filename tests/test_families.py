"""Every family and checkpoint layout against transformers, by the rule in bench/accuracy.py. Needs no network."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file

import accuracy
import checkpoints

IDS = accuracy.random_ids(checkpoints.VOCAB, 1200)

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
TUNED_YARN = YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}
QWEN3_MOE = {"head_dim": 128, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 192}
GRANITE = {
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.0625,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}


def rope(fields):
    return {"rope_parameters": {"rope_theta": 5e5} | fields}


MODELS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama-rope-llama3": ("llama", rope(LLAMA3)),
    "llama-rope-linear": ("llama", rope({"rope_type": "linear", "factor": 2.0})),
    "llama-rope-yarn": ("llama", rope(YARN)),
    "llama-rope-yarn-tuned": ("llama", rope(TUNED_YARN)),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 128}),
    "mistral-window": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", {"hidden_size": 448, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2-late-window": ("qwen2", LATE_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3-early-window": ("qwen3", LATE_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-partly-dense": (
        "qwen3_moe",
        QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 300}),
    "granite-moe": ("granitemoe", GRANITE),
}


def compressed(strategy, **fields):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy} | fields
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


# The config's scheme, the scales' suffix, the rows and columns that share a scale, and the scales' type.
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8_LAYOUTS = {
    "fp8-tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (None, None), torch.float32),
    "fp8-block": (BLOCKS, "_scale_inv", (128, 128), torch.float32),
    "compressed-tensor": (compressed("tensor"), "_scale", (None, None), torch.bfloat16),
    "compressed-channel": (compressed("channel"), "_scale", (1, None), torch.bfloat16),
    "compressed-block": (compressed("block", block_structure=[128, 128]), "_scale", (128, 128), torch.bfloat16),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The folder of one of MODELS, saved as the options say."""
    return functools.cache(
        lambda name, **options: checkpoints.write(tmp_path_factory.mktemp(name), *MODELS[name], **options)
    )


@pytest.fixture(scope="module")
def logprobs(serve):
    @functools.cache
    def logprobs(folder):
        with serve(folder) as server:
            return accuracy.served_logprobs(server.port, IDS)

    return logprobs


def compare(served, folder):
    reference = accuracy.Reference(folder, IDS)
    comparison = accuracy.Comparison(accuracy.Errors.between(served, reference.exact), reference.bf16)
    print(comparison)
    return comparison


@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_transformers(checkpoint, logprobs, name):
    assert compare(logprobs(checkpoint(name)), checkpoint(name)).passes


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("mistral-window", {"sliding_window": 38}),
        ("llama-rope-llama3", rope(LLAMA3 | {"high_freq_factor": 3.0})),
        ("llama-rope-yarn", rope(YARN | {"attention_factor": 1.1})),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("granite-moe", {"attention_multiplier": 0.07}),
    ],
)
def test_the_rule_catches_a_small_mistake(checkpoint, logprobs, tmp_path, name, mistake):
    assert not compare(logprobs(checkpoint(name)), checkpoints.edit(checkpoint(name), tmp_path / "m", mistake)).passes


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_float_types_match_transformers(checkpoint, logprobs, dtype):
    folder = checkpoint("qwen2", dtype=dtype)
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {dtype}
    assert compare(logprobs(folder), folder).passes


def test_shards_give_the_same_bits(checkpoint, logprobs):
    sharded = checkpoint("llama", max_shard_size="500KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert logprobs(sharded) == logprobs(checkpoint("llama"))


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "granite-moe"])
def test_experts_as_transformers_holds_them_give_the_same_bits(checkpoint, logprobs, name):
    folders = checkpoint(name), checkpoint(name, save_original_format=False)
    published, held = (load_file(folder / "model.safetensors").keys() for folder in folders)
    if published == held:
        pytest.skip("this version of transformers holds them as published")
    assert logprobs(folders[1]) == logprobs(folders[0])


def test_a_stored_copy_of_a_tied_head_changes_nothing(checkpoint, logprobs, tmp_path):
    tied = checkpoint("llama-tied")
    tensors = load_file(tied / "model.safetensors")
    assert "lm_head.weight" not in tensors
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    assert logprobs(checkpoints.edit(tied, tmp_path / "copy", tensors=tensors)) == logprobs(tied)


@pytest.mark.parametrize("has_embedding", [True, False])
def test_a_tied_head_of_other_values_is_used_as_in_transformers(checkpoint, logprobs, tmp_path, has_embedding):
    tensors = load_file(checkpoint("llama-tied") / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
    if not has_embedding:
        del tensors["model.embed_tokens.weight"]
    folder = checkpoints.edit(checkpoint("llama-tied"), tmp_path / "head", tensors=tensors)
    assert compare(logprobs(folder), folder).passes


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_the_older_spelling_of_a_rope_gives_the_same_bits(checkpoint, logprobs, tmp_path, key):
    scaling = {key if name == "rope_type" else name: value for name, value in YARN.items()}
    fields = {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": scaling}
    newer = checkpoint("llama-rope-yarn")
    assert logprobs(checkpoints.edit(newer, tmp_path / "older", fields)) == logprobs(newer)


def test_windows_follow_an_older_config_without_layer_types(checkpoint, logprobs, tmp_path):
    late = checkpoint("qwen2-late-window")
    assert logprobs(checkpoints.edit(late, tmp_path / "on", {"layer_types": None})) == logprobs(late)
    off = LATE_WINDOW | {"layer_types": None, "use_sliding_window": False}
    assert logprobs(checkpoints.edit(checkpoint("qwen2"), tmp_path / "off", off)) == logprobs(checkpoint("qwen2"))


@pytest.mark.parametrize(
    ("name", "layout"),
    [("qwen3", layout) for layout in FP8_LAYOUTS]
    + [("qwen2", "fp8-block"), ("qwen3-moe", "fp8-block"), ("mixtral", "compressed-channel")],
)
def test_an_fp8_checkpoint_matches_the_values_that_it_stands_for(
    checkpoint, logprobs, tmp_path, pytestconfig, name, layout
):
    stored, twin = checkpoints.quantize(checkpoint(name), tmp_path, *FP8_LAYOUTS[layout])
    comparison = compare(logprobs(stored), twin)
    if pytestconfig.option.platform == "cuda":
        # Tensor cores take both operands in FP8, as these layouts intend, so the yardstick must round them too.
        exact = accuracy.transformers_logprobs(twin, IDS, torch.float32)
        with Fp8Inputs(twin):
            rounded = accuracy.transformers_logprobs(twin, IDS, torch.bfloat16)
        comparison = accuracy.Comparison(comparison.served, accuracy.Errors.between(rounded, exact))
        print("with FP8 inputs:", comparison)
    assert comparison.passes


class Fp8Inputs(torch.overrides.TorchFunctionMode):
    """Rounds the input of every product but the head and the routers to FP8, with a scale for each token."""

    def __init__(self, folder):
        super().__init__()
        config = json.loads((folder / "config.json").read_text())
        self.exempt = {config.get(size) for size in ["vocab_size", "num_experts", "num_local_experts"]}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_linear = func is torch.nn.functional.linear and len(args[1]) not in self.exempt
        if is_linear or "grouped_mm" in func.__name__:
            scales = args[0].float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / checkpoints.FP8_MAX
            args = (((args[0] / scales).to(torch.float8_e4m3fn).float() * scales).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))
