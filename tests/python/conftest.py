"""Tests of the Python package, against the server.

    cargo build --workspace && pytest tests/python

The package is put together in target/python, from links to its sources and to the module beside TOKMILL_BIN.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest

import checkpoints
from conftest import BINARY

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "target/python"
MODULE = Path(BINARY).resolve().with_name("libtokmill_native.so")
TEMPLATE = (
    "{{ greeting }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

if not MODULE.exists():
    pytest.skip(f"{MODULE} is missing; run `cargo build --workspace`", allow_module_level=True)
shutil.rmtree(PACKAGES, ignore_errors=True)
shutil.copytree(
    ROOT / "python", PACKAGES, copy_function=os.symlink, ignore=shutil.ignore_patterns("__pycache__", "*.so")
)
(PACKAGES / "tokmill/_native.abi3.so").symlink_to(MODULE)
sys.path.insert(0, str(PACKAGES))


@pytest.fixture(scope="session")
def environment():
    """For a child process that imports the package."""
    return os.environ | {"PYTHONPATH": str(PACKAGES)}


@pytest.fixture(scope="session")
def options(platform):
    """Those that `serve` gives a server."""
    return {"platform": platform, "num_gpu_blocks_override": 512, "max_model_len": 4096}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = checkpoints.write(tmp_path_factory.mktemp("tiny"), "llama", {"tie_word_embeddings": True})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="package")
def llm(tiny, options):
    from tokmill import LLM

    with LLM(tiny, **options) as llm:
        yield llm


@pytest.fixture(scope="package")
def server(serve, tiny):
    with serve(tiny) as server:
        yield server
