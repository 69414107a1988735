"""Pictures in Qwen3-VL and Qwen3.5, against transformers, and what a trainer does to a model with a tower."""

import base64
import functools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

import checkpoints
import media_checkpoints
from conftest import BINARY
from pictures import ask, assert_matches_transformers, logprobs, png, refusal

HYBRID = {"num_hidden_layers": 4, "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
# A small base, so that a wrong coordinate shows in every pair.
ROPE = {"rope_type": "default", "rope_theta": 50.0}
MODELS = {
    "qwen3_vl": ({"rope_parameters": ROPE}, DEEPSTACK),
    "qwen3_vl_moe": (EXPERTS | {"rope_parameters": ROPE | {"mrope_section": [40, 16, 8]}}, DEEPSTACK),
    "qwen3_5": (HYBRID | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}, {}),
    "qwen3_5_moe": (HYBRID | EXPERTS | {"shared_expert_intermediate_size": 96}, {"depth": 1}),
}
# They are scaled down, up, and only to whole tokens.
PARTS = ["Is", png(430, 300), "like", png(1, 3), png(70, 290), "or not?"]
SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 100, "ignore_eos": True, "bad_words": ["<|image_pad|>"]}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def checkpoint(kind, seed=0):
        return media_checkpoints.qwen_vision(tmp_path_factory.mktemp(kind), kind, *MODELS[kind], seed)

    return checkpoint


@pytest.mark.parametrize("kind", MODELS)
def test_logprobs_match_transformers(checkpoint, serve, kind):
    with serve(checkpoint(kind)) as server:
        reply = ask(server, PARTS, **SAMPLED)
    assert_matches_transformers(server.model, PARTS, reply)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_bits_are_the_same_in_a_crowd_in_small_chunks_and_after_a_hit(checkpoint, serve, kind):
    requests = [PARTS, [png(300, 40), "What?"], ["No picture"], [*PARTS[:2], "and then?"]]
    with serve(checkpoint(kind), "--speculative-config", '{"num_speculative_tokens": 0}') as server:
        alone = [logprobs(ask(server, parts, cache_salt=str(index))) for index, parts in enumerate(requests)]
    with serve(server.model, "--max-num-batched-tokens", 23) as server, ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            replies = list(pool.map(functools.partial(ask, server), requests))
            assert [logprobs(reply) for reply in replies] == alone
        assert replies[0]["usage"]["prompt_tokens_details"]["cached_tokens"] > 96


def test_experts_may_be_stored_transposed_as_they_are_published(checkpoint, serve, tmp_path):
    folder = checkpoint("qwen3_vl_moe")
    tensors = load_file(folder / "model.safetensors")
    stacks = {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    with serve(folder) as one, serve(checkpoints.edit(folder, tmp_path / "other", tensors=tensors | stacks)) as other:
        assert stacks and logprobs(ask(one, PARTS)) == logprobs(ask(other, PARTS))


def test_rope_scaling_reaches_the_text_model(checkpoint, serve, tmp_path):
    folder = checkpoint("qwen3_vl")
    yarn = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 2048, "mrope_interleaved": True}
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"rope_parameters": ROPE | yarn}
    edited = checkpoints.edit(folder, tmp_path / "edited", {"text_config": text})
    with serve(folder) as plain, serve(folder, "--rope-scaling", json.dumps(yarn)) as scaled, serve(edited) as wanted:
        assert logprobs(ask(plain, PARTS)) != logprobs(ask(scaled, PARTS)) == logprobs(ask(wanted, PARTS))


def test_flags_bound_a_pictures_pixels_or_leave_the_tower_out(checkpoint, serve, tmp_path):
    folder = checkpoint("qwen3_vl")
    with serve(folder, "--mm-processor-kwargs", '{"images_kwargs": {"max_pixels": 12288}, "fps": 2}') as server:
        marker = json.loads((folder / "config.json").read_text())["image_token_id"]
        assert ask(server, [png(400, 300), "<|image_pad|>"])["prompt_token_ids"].count(marker) == 12
        assert "200 times" in refusal(lambda: ask(server, [png(1, 201)]))[1]
        expected = logprobs(ask(server, ["No picture"]))
    text = {name: values for name, values in load_file(folder / "model.safetensors").items() if "visual" not in name}
    towerless = checkpoints.edit(folder, tmp_path / "towerless", tensors=text)
    with serve(towerless, "--language-model-only") as server:
        assert logprobs(ask(server, ["No picture"])) == expected
        assert refusal(lambda: ask(server, PARTS))[0] == 400


def test_the_tower_sleeps_and_takes_new_weights_with_the_text_model(checkpoint, serve, tmp_path):
    first, second = checkpoint("qwen3_5"), checkpoint("qwen3_5", seed=1)
    tensors = load_file(second / "model.safetensors")
    with serve(second) as fresh:
        expected = logprobs(ask(fresh, PARTS))
    served = shutil.copytree(first, tmp_path / "served")
    with serve(served, "--enable-sleep-mode") as server:

        def update(tensors):
            (tmp_path / "model.safetensors").unlink(missing_ok=True)
            save_file(tensors, tmp_path / "model.safetensors")
            server.post("/update_weights_from_disk", model_path=str(tmp_path))

        original = logprobs(ask(server, PARTS))
        server.post("/sleep?level=1")
        assert refusal(lambda: ask(server, [png(50, 50)]))[0] == 503
        server.post("/wake_up")
        assert logprobs(ask(server, PARTS, cache_salt="uncached")) == original != expected

        name = "model.visual.merger.norm.bias"
        status, complaint = refusal(lambda: update(tensors | {name: tensors[name] / 0}))
        assert status == 400 and name in complaint
        assert logprobs(ask(server, PARTS, cache_salt="still uncached")) == original

        # Dropped weights come from their folder again.
        server.post("/sleep?level=2")
        shutil.copy(second / "model.safetensors", served)
        server.post("/wake_up")
        assert logprobs(ask(server, PARTS)) == expected

        server.post("/update_weights_from_disk", model_path=str(first))
        assert logprobs(ask(server, PARTS)) == original
        update(load_file(first / "model.safetensors") | {name: it for name, it in tensors.items() if "visual" in name})
        # Weights without a tower keep the one that is loaded.
        update({name: values for name, values in tensors.items() if "visual" not in name})
        assert logprobs(ask(server, PARTS)) == expected


def test_a_batch_is_answered_again_once_the_tower_is_loaded(checkpoint, pytestconfig, tmp_path):
    """Without a tower, a tool's picture becomes a line of text, and the request succeeds."""
    folder = checkpoint("qwen3_vl")
    url = f"data:image/png;base64,{base64.b64encode(png(64, 64)).decode()}"
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": {"url": url}}]},
    ]
    body = {"model": str(folder), "messages": messages, "max_tokens": 1}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))

    def prompt_tokens(*flags):
        files = ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
        small = [
            "--max-model-len",
            "512",
            "--num-gpu-blocks-override",
            "64",
            "--platform",
            pytestconfig.option.platform,
        ]
        subprocess.run([BINARY, "run-batch", "--model", folder, *files, *small, *flags], check=True)
        return json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["usage"]["prompt_tokens"]

    assert prompt_tokens("--language-model-only") != prompt_tokens()
