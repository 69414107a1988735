"""Tests of the real binary, against transformers and through real clients.

    cargo build --workspace && pytest     # all but the slow ones, on the CPU
    pytest --platform cuda -m "not hub"   # on a GPU, with no network

TOKMILL_BIN names the binary; the default is target/debug/tokmill.
"""

import contextlib
import json
import os
import re
import subprocess
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import pytest

BINARY = os.environ.get("TOKMILL_BIN", str(Path(__file__).parent.parent / "target/debug/tokmill"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Long enough for a first download.
START_SECONDS = 900


def pytest_addoption(parser):
    parser.addoption("--platform", default="cpu", help="the platform that every server runs on")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"smollm", "granite"} & set(item.fixturenames):
            item.add_marker("hub")


def refusal(model, *flags):
    command = [BINARY, "serve", model, "--port", "0", "--platform", "cpu", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "panicked" not in result.stderr, result.stderr
    return result.stderr


@dataclass
class Server:
    port: int
    model: str
    process: subprocess.Popen | None
    log: Path
    # Of its other nodes.
    other_logs: list[Path] = field(default_factory=list)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process = None

    def post(self, route, **body):
        """The JSON reply to a request for this server's model."""
        data = json.dumps({"model": self.model} | body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as reply:
            return json.load(reply)

    def get(self, route):
        with urllib.request.urlopen(self.url + route, timeout=600) as reply:
            return reply.read().decode()

    def client(self, api_key="unused", strict=True):
        """If it is strict, a reply which lacks a field of the client's own types fails."""
        import openai

        return openai.OpenAI(
            base_url=self.url + "/v1", api_key=api_key, max_retries=0, _strict_response_validation=strict
        )

    def metric(self, name, *labels):
        """The sum of the samples that have all these values among their labels."""
        samples = re.findall(rf"^vllm:{name}{{(.*)}} (.*)", self.get("/metrics"), re.MULTILINE)
        return sum(float(value) for own, value in samples if all(f'"{label}"' in own for label in labels))

    def wait_until_idle(self):
        """Until no stage or engine has had work for half a second."""
        gauges = ["stage_running", "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        began = busy = time.monotonic()
        while time.monotonic() < busy + 0.5:
            if any(map(self.metric, gauges)):
                busy = time.monotonic()
            assert busy < began + 30, self.get("/metrics")
            time.sleep(0.02)


@pytest.fixture(scope="session")
def serve(pytestconfig, tmp_path_factory):
    """`with serve(model, *flags) as server` runs `tokmill serve` for the length of the block."""

    @contextlib.contextmanager
    def serve(model, *flags, environment=None, binary=BINARY):
        log = tmp_path_factory.mktemp("server") / "log"
        # A small pool, so that several servers and a reference model fit side by side.
        options = {"--num-gpu-blocks-override": 512, "--max-model-len": 4096}
        options |= {"--port": 0, "--platform": pytestconfig.option.platform}
        defaults = [word for option in options.items() if option[0] not in flags for word in option]
        with log.open("w") as output:
            command = [binary, "serve", *map(str, [model, *defaults, *flags])]
            process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (environment or {}))
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (listening := re.search(r"listening on https?://127.0.0.1:(\d+)\D", log.read_text())):
                # The CPU lacks nothing, so no test of a default run is skipped.
                if lacking := re.search(
                    f"the {pytestconfig.option.platform} platform does not support [^;]*", log.read_text()
                ):
                    pytest.skip(lacking[0])
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            server = Server(int(listening[1]), str(model), process, log)
            yield server
            assert server.process is None or process.poll() is None, log.read_text()
        finally:
            process.kill()
            process.wait()

    return serve


@pytest.fixture(scope="session")
def serve_pooling(serve):
    """The same for a model that keeps to the length limit of its own files."""
    return lambda model, *flags: serve(model, "--max-model-len", "auto", *flags)


@pytest.fixture(scope="session")
def platform(pytestconfig):
    return pytestconfig.option.platform


@pytest.fixture(scope="session")
def smollm(serve):
    with serve(SMOLLM) as server:
        yield server


@pytest.fixture(scope="session")
def granite(serve):
    with serve(GRANITE) as server:
        yield server
