import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from transformers import AutoTokenizer

import checkpoints
from conftest import SMOLLM

from .tab import Tab

CONTEXT = 65536
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
FLAGS = ["--served-model-name", "tiny", "other", "--max-model-len", CONTEXT, "--num-gpu-blocks-override", 8192]
FLAGS += ["--reasoning-parser", "qwen3", "--tool-call-parser", "hermes", "--enable-sleep-mode"]
FLAGS += ["--sparse-policy", "quest", "--sparse-dense-layers", "none", "--sparse-top-k", 1024]
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("hub")


@pytest.fixture(scope="package")
def launch():
    """Playwright runs an event loop on this thread, so it ends before the other tests start."""
    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "install Chromium, or name it in CHROMIUM"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield lambda *flags: playwright.chromium.launch(executable_path=path, args=[*QUIET, *flags])


@pytest.fixture(scope="package")
def browser(launch):
    with launch() as browser:
        yield browser


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Random weights, which are fast, with a real tokenizer. A test says what it replies by a constraint."""
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), AutoTokenizer.from_pretrained(SMOLLM)
    shape = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    shape |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": CONTEXT}
    checkpoints.write_weights(folder, "llama", shape)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def serve_tiny(serve, model):
    return lambda *flags: serve(model, *FLAGS, *flags, environment={"TOKMILL_CPU_THREADS": "1"})


@pytest.fixture(scope="package")
def server(serve_tiny):
    with serve_tiny() as server:
        server.model = "tiny"
        yield server


@pytest.fixture
def visit(browser):
    """Opens an address in a new profile. The test fails if the page throws, breaks its policy or calls another host."""
    tabs = []

    def visit(url, browser=browser, **options):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write", "microphone"], **options)
        tabs.append(Tab(context, url))
        return tabs[-1]

    yield visit
    for tab in tabs:
        tab.context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.fixture
def tab(visit, server):
    return visit(server.url)
