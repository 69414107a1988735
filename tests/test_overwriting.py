"""Once a server has started, nothing that happens to its models' files changes an answer."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import checkpoints
import gguf_files
import media_checkpoints
from test_parking import ask


def assert_files_do_not_matter(server, folder, answer):
    before = answer(0)
    if sys.platform == "linux":
        assert str(folder) not in Path(f"/proc/{server.process.pid}/maps").read_text()
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        with file.open("r+b") as opened:
            opened.write(b"\x3c" * file.stat().st_size)
    assert answer(1) == before
    for file in files:
        file.write_bytes(b"")
    assert answer(2) == before


@pytest.mark.parametrize("flags", [[], ["--enable-sleep-mode"]], ids=["plain", "asleep"])
@pytest.mark.parametrize("is_gguf", [False, True], ids=["tied-safetensors", "untied-gguf"])
def test_a_model_and_its_draft_model(serve, tmp_path, is_gguf, flags):
    def write(name):
        folder = checkpoints.write(tmp_path / name, "llama", {"tie_word_embeddings": not is_gguf})
        return gguf_files.write(folder / "model.gguf", *gguf_files.convert(folder)[:2]) if is_gguf else folder

    model, draft = write("model"), write("draft")
    with serve(model, "--speculative-config", json.dumps({"model": str(draft)}), *flags) as server:

        def answer(turn):
            if flags:
                server.post("/sleep?level=1")
                server.post("/wake_up")
            fields = {"prompt": list(range(40)), "max_tokens": 30, "seed": 1, "logprobs": 1, "cache_salt": str(turn)}
            return server.post("/v1/completions", **fields)["choices"]

        assert_files_do_not_matter(server, tmp_path, answer)


def test_encoders_and_denoisers(serve, tmp_path):
    names, file = ["idefics3", "whisper", "z_image"], tmp_path / "pipeline.toml"
    for name in names:
        getattr(media_checkpoints, name)(tmp_path / name)
    file.write_text("".join(f'[[stage]]\nmodel = "{name}"\n' for name in names))
    with serve(f"--pipeline={file}", "--max-generated-image-size", 64 * 64) as server:
        assert_files_do_not_matter(server, tmp_path, lambda turn: ask(server.url, 0))


@pytest.mark.hub
def test_a_voice(serve, tmp_path):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    for name in [voice, f"{voice}.json"]:
        shutil.copy(hf_hub_download("rhasspy/piper-voices", name), tmp_path)
    with serve(tmp_path) as server, contextlib.closing(server.client()) as client:
        fields = {"model": server.model, "input": "Hello.", "voice": "alloy", "extra_body": {"seed": 1}}
        assert_files_do_not_matter(server, tmp_path, lambda turn: client.audio.speech.create(**fields).content)
