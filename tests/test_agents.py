"""Real coding agents against a scripted model, each with the settings that docs/agents.md gives.

They run commands and call home, so this runs only where loopback is the only network, with the agents on the PATH:

    unshare -rn sh -c 'ip link set lo up && pytest tests/test_agents.py'
"""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

pytestmark = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="it needs a network namespace with nothing but loopback",
)

WIDTH = 64
DOCS = Path(__file__).parents[1] / "docs" / "agents.md"
# A token is a byte, and an agent sends about 30 KB of instructions.
CONTEXT = 65536
COMMAND = "expr 4000 + 242 | tee answer.txt"
ANSWER = "The file is written."
# The prompt ends with a cue, which depends on whether the model has seen its command's output.
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{% for message in messages %}{{ message.role }}: {{ message.content or "" }}
{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}
{{ "<answer>" if "4242" in messages | selectattr("role", "eq", "tool") | join(attribute="content") else "<act>" }}"""


def write_scripted_model(folder, script):
    """A Llama whose layer does nothing, so that its next token follows from its last alone, as `script` says."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.add_tokens(list(script))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": TEMPLATE}))

    vocab = 320
    embeddings, head = numpy.zeros((2, vocab, WIDTH), numpy.float32)
    for channel, (token, following) in enumerate(script.items()):
        embeddings[tokenizer.token_to_id(token), channel] = 1
        head[tokenizer.token_to_id(following), channel] = 16
    weights = {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        weights[f"model.{name}.weight"] = numpy.ones(WIDTH, numpy.float32)
    for name in [*(f"self_attn.{it}" for it in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj.weight"] = numpy.zeros((WIDTH, WIDTH), numpy.float32)
    save_file(weights, folder / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": vocab, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    config |= {"max_position_embeddings": CONTEXT, "eos_token_id": tokenizer.token_to_id("<end>")}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def scripted(serve, tmp_path):
    """Serves a model that calls one tool, and then answers."""

    @contextmanager
    def scripted(tool, arguments, name="coder"):
        folder = tmp_path / "model"
        folder.mkdir()
        text = json.dumps({"name": tool, "arguments": arguments})
        call = ["<act>", "<tool_call>", f"\n{text}\n", "</tool_call>", "<end>"]
        write_scripted_model(folder, dict([*pairwise(call), *pairwise(["<answer>", ANSWER, "<end>"])]))
        flags = ["--max-model-len", CONTEXT, "--num-gpu-blocks-override", CONTEXT // 8, "--tool-call-parser", "hermes"]
        with serve(folder, "--served-model-name", name, *flags) as server:
            yield server

    return scripted


def documented(heading, server):
    """The first block of code under a heading of the docs."""
    block = re.search(f"## {heading}\n.*?```\\w+\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    return block.replace("http://127.0.0.1:8000", server.url)


def check_task(command, home):
    environment = {"PATH": os.environ["PATH"], "HOME": home}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 240}
    agent = subprocess.run([*command, "Write the answer to a file."], cwd=home, env=environment, check=False, **options)
    assert (agent.returncode, agent.stdout.strip()) == (0, ANSWER), agent.stderr
    assert (home / "answer.txt").read_text() == "4242\n"


# Codex sends custom tools, a tool search and a verbosity only to the models that it knows.
@pytest.mark.parametrize("name", ["coder", "gpt-5.5"])
@pytest.mark.skipif(not shutil.which("codex"), reason="it needs Codex")
def test_codex_completes_a_task_with_a_tool_call(scripted, tmp_path, name):
    with scripted("exec_command", {"cmd": COMMAND, "login": False}, name) as server:
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex" / "config.toml").write_text(documented("Codex", server).replace("coder", name))
        check_task(["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"], tmp_path)


@pytest.mark.skipif(not shutil.which("claude"), reason="it needs Claude Code")
def test_claude_code_completes_a_task_and_finds_its_first_turn_cached(scripted, tmp_path):
    with scripted("Bash", {"command": COMMAND}) as server:
        script = documented("Claude Code", server).rstrip() + ' --allowedTools=Bash --print "$0"'
        check_task(["sh", "-c", script], tmp_path)
        assert server.metric("prefix_cache_hits_total") > 0.45 * server.metric("prefix_cache_queries_total")


@pytest.mark.skipif(not shutil.which("opencode"), reason="it needs opencode")
def test_opencode_completes_a_task_with_a_tool_call(scripted, tmp_path):
    with scripted("bash", {"command": COMMAND, "description": "Add"}) as server:
        (tmp_path / "opencode.json").write_text(documented("opencode", server))
        check_task(["opencode", "run"], tmp_path)
