"""Stages that do not fit on the card together take turns there."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from PIL import Image

import media_checkpoints
from media import paint, post, transcribe, wav


def ask(url, seed):
    """One request to each model."""
    file = io.BytesIO()
    Image.new("RGB", (90, 70), (seed, 200, 30)).save(file, "png")
    picture = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": picture}]}]
    chat = json.dumps({"messages": messages, "seed": seed, "max_tokens": 20, "logprobs": True}).encode()
    clip = wav(numpy.random.default_rng(seed).integers(-3000, 3000, 16_000, numpy.int16))
    return (
        post(f"{url}/v1/chat/completions", chat, "application/json")["choices"],
        transcribe(url, clip, max_completion_tokens=20, response_format="verbose_json", timestamp_granularities="word"),
        paint(url, prompt="An owl", size="64x64", num_inference_steps=5, seed=seed),
    )


def test_parked_stages_give_the_same_replies(serve, pytestconfig, tmp_path):
    if pytestconfig.option.platform != "cuda":
        pytest.skip("only a GPU has memory apart from the host's")
    names, file = ["idefics3", "whisper", "z_image"], tmp_path / "pipeline.toml"
    for name in names:
        getattr(media_checkpoints, name)(tmp_path / name)
    file.write_text("".join(f'[[stage]]\nmodel = "{name}"\n' for name in names))
    with serve(f"--pipeline={file}", "--max-generated-image-size", 512 * 512) as server:
        wanted, log = [ask(server.url, seed) for seed in range(6)], server.log.read_text()
    largest = max(map(float, re.findall(r"(\S+) GiB", re.search("cuda memory allowed: (.*)", log)[1])))
    share = (largest + 0.01) * 2**30 / torch.cuda.get_device_properties(0).total_memory
    flags = ["--max-generated-image-size", 512 * 512, "--gpu-memory-utilization", share]
    with serve(f"--pipeline={file}", *flags) as server, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda seed: ask(server.url, seed), range(6))) == wanted
        assert "parked" in server.log.read_text() and "parked" not in log
        print(
            re.search("cuda memory allowed: .*", server.log.read_text())[0],
            server.log.read_text().count("wake_up:"),
            "wakes",
        )
