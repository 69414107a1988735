"""The wgpu platform on whatever device it finds, and a platform from another crate."""

import os
import subprocess
from pathlib import Path

import pytest

import accuracy
import checkpoints
import gguf_files
import media_checkpoints
import test_gguf
import test_vision
import test_whisper
from conftest import BINARY, SMOLLM

EXAMPLE = str(Path(BINARY).with_name("tokmill-example"))
IDS = test_gguf.IDS[:150]


def run(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | environment)


@pytest.fixture(scope="module")
def wgpu():
    """What `tokmill doctor` says."""
    report = run(BINARY, "doctor").stdout
    if "wgpu: unavailable" in report:
        pytest.skip("needs a GPU or lavapipe")
    return report


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("llama"), *test_gguf.MODELS["llama"])


def test_wgpu_answers_as_the_cpu_does(wgpu, serve, smollm):
    def reply(server):
        prompt = "The capital of France is Paris. The capital of Italy is Rome. The capital of Spain is"
        return server.post("/v1/completions", prompt=prompt, temperature=0, max_tokens=8, logprobs=1)["choices"][0]

    with serve(SMOLLM, "--platform", "wgpu") as server:
        got, expected = reply(server), reply(smollm)
    assert got["text"].startswith(" Madrid") and got["text"] == expected["text"]
    assert got["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=0.05)


def test_wgpu_runs_a_gguf_file_of_mixed_types(wgpu, serve, tmp_path):
    # Every token goes to all four experts: rounding flips a near-tie between two, and a flip looks like a fault.
    family, fields = test_gguf.MODELS["wide-moe"]
    folder = checkpoints.write(tmp_path / "model", family, fields | {"num_experts_per_tok": 4})
    keys, tensors, exact = gguf_files.convert(folder, test_gguf.mixed)
    reference = accuracy.Reference(checkpoints.edit(folder, tmp_path / "twin", {"dtype": "float32"}, exact), IDS)
    with serve(gguf_files.write(tmp_path / "model.gguf", keys, tensors), "--platform", "wgpu") as server:
        assert reference.compare(server.port).passes


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"hidden_size": 204, "intermediate_size": 70, "head_dim": 256}),
        (
            "qwen3_moe",
            {"head_dim": 24, "num_attention_heads": 32, "num_key_value_heads": 1}
            | {"num_experts": 260, "num_experts_per_tok": 5, "moe_intermediate_size": 8, "num_hidden_layers": 1},
        ),
    ],
    ids=["large-heads", "many-heads-and-experts"],
)
def test_wgpu_runs_the_shapes_at_its_edges(wgpu, serve, tmp_path, family, fields):
    folder = checkpoints.write(tmp_path, family, fields)
    with serve(folder, "--platform", "wgpu", "--max-num-batched-tokens", 16) as server:
        assert accuracy.Reference(folder, IDS).compare(server.port).passes


def test_wgpu_takes_pictures(wgpu, serve, tmp_path):
    with serve(media_checkpoints.idefics3(tmp_path), "--platform", "wgpu") as server:
        test_vision.test_logprobs_match_transformers(server, [test_vision.png(300, 200), "What?"])


def test_wgpu_takes_speech(wgpu, serve, tmp_path):
    with serve(media_checkpoints.whisper(tmp_path), "--platform", "wgpu") as server:
        test_whisper.test_random_weights_draw_the_tokens_that_transformers_ranks_first(server)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantization fp8", "does not support FP8 weights"),
        ("--quantization int8", "does not support --quantization int8"),
        ("--kv-cache-dtype fp8", "does not support FP8 keys and values"),
        ("--sparse-policy quest --sparse-dense-layers 0", "does not support sparse attention"),
        ("--enable-sleep-mode", "does not support sleep"),
        ("--kv-offloading-size 1", "does not support moving pages"),
        ("--num-gpu-blocks-override 16000000", "lower --num-gpu-blocks-override"),
        ("--max-num-batched-tokens 16000000", "lower --max-num-batched-tokens"),
    ],
)
def test_wgpu_refuses_by_name_what_it_cannot_do(wgpu, llama, flags, message):
    result = run(BINARY, "serve", llama, "--port", "0", "--platform", "wgpu", *flags.split())
    assert result.returncode == 1 and message in result.stderr, result.stderr


def test_a_software_rasteriser_is_not_chosen_unless_it_is_named(wgpu):
    if "in software" not in wgpu:
        pytest.skip("the device is a real GPU")
    assert "wgpu: available, but only if --platform names it" in wgpu and "will run on wgpu" not in wgpu


def test_doctor_says_why_wgpu_finds_no_device(wgpu):
    assert 'WGPU_ADAPTER_NAME is "abacus"' in run(BINARY, "doctor", WGPU_ADAPTER_NAME="abacus").stdout


def test_a_registered_platform_is_chosen_unless_its_probe_fails():
    assert "will run on example" in run(EXAMPLE, "doctor").stdout
    report = run(EXAMPLE, "doctor", EXAMPLE_UNPLUGGED="1").stdout
    assert "example: unavailable\n  why: the device is unplugged" in report and "will run on example" not in report


def test_a_registered_platform_gets_the_whole_server(serve, llama):
    with serve(llama, "--platform", "auto", binary=EXAMPLE) as server:
        assert "plain loops" in server.log.read_text()
        assert accuracy.Reference(llama, IDS).compare(server.port).passes
