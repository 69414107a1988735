"""The real Codex CLI against a scripted model.

Codex runs commands and calls home, so this runs only where loopback is the only network, with `codex` on the PATH:

    unshare -rn sh -c 'ip link set lo up && pytest tests/test_codex.py'
"""

import json
import os
import shutil
import socket
import subprocess
from itertools import pairwise

import numpy
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

pytestmark = pytest.mark.skipif(
    not shutil.which("codex") or [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="it needs Codex, and a network namespace with nothing but loopback",
)

WIDTH = 64
# A token is a byte, and Codex sends about 30 KB of instructions.
CONTEXT = 65536
ANSWER = "The file is written."
# The prompt ends with a cue, which depends on whether the model has seen its command's output.
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{% for message in messages %}{{ message.role }}: {{ message.content or "" }}
{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}
{{ "<answer>" if messages[-1].role == "tool" and "42" in messages[-1].content else "<act>" }}"""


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


# Codex sends custom tools, a tool search and a verbosity only to the models that it knows.
@pytest.mark.parametrize("name", ["scripted", "gpt-5.5"])
def test_codex_completes_a_task_with_a_tool_call(serve, tmp_path, name):
    model, home, project = (tmp_path / it for it in ["model", "home", "project"])
    for folder in [model, home, project]:
        folder.mkdir()
    command = {"name": "exec_command", "arguments": {"cmd": "echo $((6 * 7)) | tee answer.txt", "login": False}}
    call = ["<act>", "<tool_call>", f"\n{json.dumps(command)}\n", "</tool_call>", "<end>"]
    write_scripted_model(model, dict([*pairwise(call), *pairwise(["<answer>", ANSWER, "<end>"])]))
    flags = ["--max-model-len", CONTEXT, "--num-gpu-blocks-override", CONTEXT // 16, "--tool-call-parser", "hermes"]
    with serve(model, "--served-model-name", name, *flags) as server:
        provider = f'[model_providers.tokmill]\nname = "tokmill"\nbase_url = "{server.url}/v1"\n'
        (home / "config.toml").write_text(f'model = "{name}"\nmodel_provider = "tokmill"\n{provider}')
        codex = subprocess.run(
            ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Write the answer to a file."],
            cwd=project,
            env={"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
    assert (codex.returncode, codex.stdout.strip()) == (0, ANSWER), codex.stderr
    assert (project / "answer.txt").read_text() == "42\n"
