"""LoRA adapters against PEFT, by the rule in bench/accuracy.py."""

import contextlib
import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import accuracy
import checkpoints
import gguf_files
import lora_files
import packed_files
import test_families
from conftest import SMOLLM, refusal
from test_gguf import LICENSE, BlockInputs

IDS = test_families.IDS[:150]
# Every token goes to all experts: rounding flips a near-tie between two, and a flip looks like a fault.
ALL_EXPERTS = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 3)
ALL_EXPERTS |= {"num_experts_per_tok": 3, "top_k_experts": 3, "n_group": 1, "topk_group": 1}
# Between them they have every way in which a family cuts up, reorders or names its matrices.
FAMILIES = ["llama-tied", "phi3", "gemma3", "gemma4-small", "lfm2", "qwen3.5", "qwen3-next", "mixtral"]
FAMILIES += ["gpt-oss-odd", "deepseek", "gemma4-moe", "nemotron-moe", "granite4"]
MODELS = test_families.MODELS | {
    "gemma3": ("gemma3_text", test_families.GEMMA | {"num_hidden_layers": 2, "tie_word_embeddings": False}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 3}),
    "gpt-oss-odd": ("gpt_oss", test_families.MODELS["gpt-oss-odd"][1] | {"num_experts_per_tok": 3}),
    "qwen3-next": (
        "qwen3_next",
        test_families.HYBRID_MOE | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    ),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def checkpoint(name):
        family, config = MODELS[name]
        config = config | {key: value for key, value in ALL_EXPERTS.items() if config.get(key)}
        return checkpoints.write(tmp_path_factory.mktemp(name), family, config)

    return checkpoint


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    return functools.cache(lambda name: lora_files.write(checkpoint(name), tmp_path_factory.mktemp("adapter")))


@pytest.fixture(scope="module")
def logprobs(serve):
    @functools.cache
    def logprobs(model, adapter, *flags):
        with serve(model, "--lora-modules", f"tuned={adapter}", *flags) as server:
            return accuracy.served_logprobs(server.port, IDS, "tuned")

    return logprobs


def compare(served, model, adapter):
    reference = accuracy.Reference(model, IDS, adapter)
    comparison = accuracy.Comparison(accuracy.Errors.between(served, reference.exact), reference.bf16)
    print(comparison)
    return comparison


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_on_every_matrix_of_a_family_matches_peft(checkpoint, adapter, logprobs, name):
    assert compare(logprobs(checkpoint(name), adapter(name)), checkpoint(name), adapter(name)).passes


@pytest.mark.parametrize(("name", "layer"), [("deepseek", "kv_b_proj"), ("mixtral", "1.mlp.experts.lora_B")])
def test_the_rule_catches_one_layer_that_is_left_out(checkpoint, adapter, logprobs, tmp_path, name, layer):
    def without(tensors):
        return {key: values * (layer not in key) for key, values in tensors.items()}

    lacking = lora_files.edit(adapter(name), tmp_path / "lacking", change=without)
    assert not compare(logprobs(checkpoint(name), adapter(name)), checkpoint(name), lacking).passes


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llama-tied",
            {"r": 5, "rank_pattern": {"k_proj": 33, r"^model.layers.1.mlp.\w+": 1}, "use_rslora": True}
            | {"lora_alpha": 2, "alpha_pattern": {"0.self_attn.v_proj": 9, "proj": 99}},
        ),
        ("llama-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama-tied", {"target_modules": "(?!.*mlp).*_proj", "exclude_modules": ["k_proj"]}),
        ("llama-tied", {"target_modules": ["v_proj"], "layers_to_transform": [1], "layers_pattern": "layers"}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    ],
    ids=["patterns", "tied", "look-ahead", "one-layer", "all-linear", "one-stack"],
)
def test_pefts_settings_are_followed(checkpoint, logprobs, tmp_path, name, settings):
    adapter = lora_files.write(checkpoint(name), tmp_path, **settings)
    assert compare(logprobs(checkpoint(name), adapter), checkpoint(name), adapter).passes


def test_an_adapter_with_a_module_for_each_expert_gives_the_bits_of_a_stacked_one(
    checkpoint, adapter, logprobs, tmp_path
):
    """That is how transformers 4 had them."""

    def unstack(tensors):
        for layer in range(2):
            old, new = (f"base_model.model.model.layers.{layer}.{name}" for name in ["block_sparse_moe", "mlp"])
            for factor in "AB":
                tensors[f"{old}.gate.lora_{factor}.weight"] = tensors.pop(f"{new}.gate.lora_{factor}.weight")
            for stack, names in [("experts.base_layer", ["w1", "w3"]), ("experts", ["w2"])]:
                a, b = (tensors.pop(f"{new}.{stack}.lora_{factor}.weight") for factor in "AB")
                for expert in range(3):
                    for name, rows in zip(names, b.chunk(len(names)), strict=True):
                        tensors[f"{old}.experts.{expert}.{name}.lora_A.weight"] = a.chunk(3)[expert]
                        tensors[f"{old}.experts.{expert}.{name}.lora_B.weight"] = rows[:, expert::3]
        return tensors

    config = {"target_parameters": None, "target_modules": r".*(_proj|gate|w\d|embed_tokens|lm_head)"}
    separate = lora_files.edit(adapter("mixtral"), tmp_path / "old", config, unstack)
    assert logprobs(checkpoint("mixtral"), separate) == logprobs(checkpoint("mixtral"), adapter("mixtral"))


def test_an_adapter_over_fp8_weights_matches_peft(checkpoint, adapter, logprobs, tmp_path):
    stored, twin = checkpoints.quantize(checkpoint("llama-tied"), tmp_path, *test_families.FP8_LAYOUTS["fp8-block"])
    assert compare(logprobs(stored, adapter("llama-tied")), twin, adapter("llama-tied")).passes


class BlockInputsOfBase(BlockInputs):
    """PEFT keeps an adapter in f32, and the inputs of its products are not rounded."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear and args[1].dtype == torch.float32:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def test_an_adapter_over_4_bit_weights_matches_peft(checkpoint, adapter, logprobs, platform, tmp_path):
    config, pack = packed_files.LAYOUTS["awq"]
    packed, twin = packed_files.quantize(checkpoint("llama-tied"), tmp_path, config, lambda it: "proj" in it and pack)
    exact = accuracy.transformers_logprobs(twin, IDS, torch.float32, adapter("llama-tied"))
    # The CPU's integer products take both operands in blocks, so the yardstick must round them too.
    with BlockInputsOfBase(unrounded=[checkpoints.VOCAB]) if platform == "cpu" else contextlib.nullcontext():
        rounded = accuracy.transformers_logprobs(twin, IDS, torch.bfloat16, adapter("llama-tied"))
    served = logprobs(packed, adapter("llama-tied"))
    comparison = accuracy.Comparison(*(accuracy.Errors.between(own, exact) for own in (served, rounded)))
    print(comparison)
    assert comparison.passes


@pytest.mark.parametrize("name", ["llama-tied", "deepseek"])
def test_an_adapter_over_a_gguf_file_gives_the_bits_of_its_checkpoint(checkpoint, adapter, logprobs, tmp_path, name):
    file = gguf_files.write(tmp_path / "model.gguf", *gguf_files.convert(checkpoint(name))[:2])
    assert logprobs(file, adapter(name)) == logprobs(checkpoint(name), adapter(name))


def test_an_adapter_is_refused_for_the_heads_that_a_gguf_file_has_reordered(checkpoint, adapter, tmp_path):
    file = gguf_files.write(tmp_path / "model.gguf", *gguf_files.convert(checkpoint("qwen3.5"))[:2])
    assert "linear_attn" in refusal(file, "--lora-modules", f"tuned={adapter('qwen3.5')}")


def test_an_adapter_fits_a_text_model_and_its_multimodal_wrapper_whichever_it_was_trained_on(
    checkpoint, adapter, logprobs, tmp_path
):
    text, flag = checkpoint("gemma3"), "--language-model-only"
    model = AutoModelForCausalLM.from_pretrained(text)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings = {"text_config": model.config.to_dict(), "vision_config": vision, "tie_word_embeddings": False}
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model("gemma3", **settings))
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    wrapper = checkpoints.edit(text, tmp_path / "whole")
    whole.bfloat16().save_pretrained(wrapper)
    assert logprobs(wrapper, adapter("gemma3"), flag) == logprobs(text, adapter("gemma3"))

    # Training on text alone leaves the tower's updates at zero.
    settings = {"loader": AutoModelForImageTextToText, "target_modules": ["q_proj", "v_proj"]}
    of_text = lora_files.write(wrapper, tmp_path / "of-text", only="language_model", **settings)
    assert logprobs(wrapper, of_text, flag) == logprobs(text, of_text) != logprobs(text, adapter("gemma3"))
    of_both = lora_files.write(wrapper, tmp_path / "of-both", **settings)
    assert "vision_tower" in refusal(wrapper, flag, "--lora-modules", f"tuned={of_both}")


@pytest.mark.hub
def test_an_adapter_that_is_trained_on_smollm_matches_peft_and_finds_its_base_model(serve, tmp_path):
    torch.manual_seed(0)
    ids = accuracy.text_ids(SMOLLM, LICENSE, 128)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([values for values in model.parameters() if values.requires_grad], 1e-3)
    trained, losses = torch.tensor([ids[:32]]), []
    for _ in range(3):
        loss = model(trained, labels=trained).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        served = accuracy.served_logprobs(server.port, ids)
    reference = accuracy.Reference(SMOLLM, ids, tmp_path)
    comparison = accuracy.Comparison(accuracy.Errors.between(served, reference.exact), reference.bf16)
    print(comparison)
    assert comparison.passes and -sum(served[:31]) / 31 < losses[0] / 2
