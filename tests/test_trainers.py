"""What a trainer relies on: new weights, exact logprobs, the experts of each token, and a loop that learns."""

import base64
import io
import json
import re
import subprocess
import sys
import urllib.error
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import checkpoints
import test_families
from conftest import SMOLLM

MOE = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "num_hidden_layers": 3}
ROLLOUT = {"prompt": list(range(5, 45)), "max_tokens": 30, "seed": 3, "logprobs": 2, "ignore_eos": True}
ROLLOUT |= {"return_token_ids": True}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("moe"), "qwen3_moe", MOE | {"mlp_only_layers": [1]})


def roll(server, **changes):
    return server.post("/v1/completions", **ROLLOUT | changes)["choices"][0]


def trained(source, folder, dtype):
    tensors = load_file(source / "model.safetensors")
    # Gemma 4's `layer_scalar` is no parameter.
    learned = {name: old * (1 + torch.randn(old.shape) / 5) for name, old in tensors.items() if "scalar" not in name}
    return checkpoints.edit(source, folder, tensors={name: it.to(dtype) for name, it in (tensors | learned).items()})


@pytest.mark.parametrize(("dtype", "flags"), [(torch.bfloat16, []), (torch.float32, ["--quantization", "fp8"])])
def test_after_an_update_replies_are_a_fresh_servers(serve, moe, tmp_path, dtype, flags):
    new = trained(moe, tmp_path / "new", dtype)
    with serve(new, *flags) as fresh:
        expected = roll(fresh)["logprobs"]
    with serve(moe, "--enable-sleep-mode", *flags) as server:
        assert roll(server)["logprobs"] != expected
        server.post("/update_weights_from_disk", model_path=str(new))
        assert roll(server)["logprobs"] == expected
        for level in (1, 2):
            server.post(f"/sleep?level={level}")
            server.post("/wake_up")
            assert roll(server)["logprobs"] == expected
        # Trainers write the next weights over the last.
        (new / "model.safetensors").write_bytes(b"")
        assert roll(server, cache_salt="uncached")["logprobs"] == expected


FAMILIES = ["gpt-oss", "deepseek", "glm4-moe", "glm4-moe-lite", "gemma4-moe", "gemma4-small", "lfm2", "nemotron-moe"]


@pytest.mark.parametrize("name", [*FAMILIES, "granite4"])
def test_a_family_sleeps_and_takes_new_values_for_every_parameter(serve, tmp_path, name):
    old = checkpoints.write(tmp_path / "old", *test_families.MODELS[name])
    new = trained(old, tmp_path / "new", torch.bfloat16)
    # Long enough to pass the windows, and to leave a snapshot in the cache.
    prompt = list(range(5, 105))
    with serve(new) as fresh:
        expected = roll(fresh, prompt=prompt)["logprobs"]
        warm = fresh.post("/v1/completions", **ROLLOUT | {"prompt": prompt})
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] and warm["choices"][0]["logprobs"] == expected
    with serve(old, "--enable-sleep-mode") as server:
        original = roll(server, prompt=prompt)["logprobs"]
        for level in (1, 2):
            server.post(f"/sleep?level={level}")
            server.post("/wake_up")
            assert roll(server, prompt=prompt)["logprobs"] == original != expected
        server.post("/update_weights_from_disk", model_path=str(new))
        assert roll(server, prompt=prompt)["logprobs"] == expected


def test_another_layer_scalar_is_refused_by_name(serve, tmp_path):
    old = checkpoints.write(tmp_path / "old", *test_families.MODELS["gemma4-small"])
    name = "model.layers.1.layer_scalar"
    new = checkpoints.edit(old, tmp_path / "new", tensors=load_file(old / "model.safetensors") | {name: torch.ones(1)})
    with serve(old, "--enable-sleep-mode") as server, pytest.raises(urllib.error.HTTPError) as refusal:
        server.post("/update_weights_from_disk", model_path=str(new))
    assert f"their {name} is 1," in json.load(refusal.value)["message"]


def test_weights_with_a_wrong_name_shape_or_value_leave_the_old_ones_serving(serve, moe, tmp_path):
    tensors, norm = load_file(moe / "model.safetensors"), "model.norm.weight"
    wrong = {
        norm + " in model.safetensors has shape": tensors | {norm: torch.ones(7)},
        norm + " is missing": {name: tensors[name] for name in tensors if name != norm},
        "lora_A is no part": tensors | {"lora_A": torch.ones(7)},
        norm + " in model.safetensors holds NaN": tensors | {norm: tensors[norm] / 0},
    }
    with serve(moe, "--enable-sleep-mode") as server:
        before = roll(server)
        for index, (complaint, tensors) in enumerate(wrong.items()):
            with pytest.raises(urllib.error.HTTPError) as refusal:
                folder = checkpoints.edit(moe, tmp_path / str(index), tensors=tensors)
                server.post("/update_weights_from_disk", model_path=str(folder))
            body = json.load(refusal.value)
            assert (refusal.value.code, body["success"]) == (400, False) and complaint in body["message"]
        assert roll(server, cache_salt="uncached") == before


def test_generated_logprobs_are_those_of_scoring_the_same_tokens(serve, moe):
    with serve(moe, "--enable-sleep-mode") as server:
        drawn = roll(server, temperature=0.7, top_p=0.9)
        scored = roll(server, prompt=ROLLOUT["prompt"] + drawn["token_ids"], echo=True, max_tokens=0)
    assert scored["logprobs"]["token_logprobs"][40:] == drawn["logprobs"]["token_logprobs"]


def test_routed_experts_are_transformers_own_with_or_without_a_cache_hit(serve, moe):
    with serve(moe, "--enable-sleep-mode") as server:
        cold = roll(server, return_routed_experts=True, cache_salt="cold")
        assert "routed_experts" not in roll(server)
        warm = server.post("/v1/completions", **ROLLOUT, return_routed_experts=True)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 32 and warm["choices"][0] == cold

    experts = numpy.load(io.BytesIO(base64.b64decode(cold["routed_experts"])))
    model = AutoModelForCausalLM.from_pretrained(moe, dtype=torch.float32)
    routers = model(torch.tensor([ROLLOUT["prompt"] + cold["token_ids"][:-1]]), output_router_logits=True).router_logits
    expected = torch.stack(routers, 1).topk(4).indices.numpy()
    assert (experts.shape, experts.dtype) == ((69, 2, 4), numpy.uint8)
    # Rounding swaps experts that nearly tie.
    assert (experts == expected).mean() > 0.9


def test_a_recurrent_model_reports_the_experts_of_the_tokens_before_its_snapshot(serve, tmp_path):
    hybrid = {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    folder = checkpoints.write(tmp_path, "qwen3_5_moe_text", MOE | hybrid | {"shared_expert_intermediate_size": 64})
    request = ROLLOUT | {"prompt": list(range(5, 105)), "return_routed_experts": True}
    with serve(folder, "--enable-return-routed-experts") as server:
        cold, warm = (server.post("/v1/completions", **request) for _ in range(2))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 64 and warm["choices"] == cold["choices"]

    [choice] = warm["choices"]
    experts = numpy.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    routers = model(
        torch.tensor([request["prompt"] + choice["token_ids"][:-1]]), output_router_logits=True
    ).router_logits
    assert (experts == torch.stack(routers, 1).topk(4).indices.numpy()).mean() > 0.9


@pytest.mark.hub
def test_the_example_raises_its_reward(serve):
    with serve(SMOLLM, "--enable-sleep-mode") as server:
        command = [
            sys.executable,
            Path(__file__).parents[1] / "examples/train.py",
            "--url",
            server.url,
            "--rounds",
            "10",
        ]
        printed = subprocess.check_output(command, text=True)
    versions, rewards = zip(*re.findall(r"^weights (\d+): reward (\S+)", printed, re.MULTILINE), strict=True)
    assert versions == tuple(map(str, range(10))) and float(rewards[-1]) > 1.5 * float(rewards[0]), printed
