"""Workers, the real router in front of them, and a relay that can damage what passes between two workers."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request

from conftest import Server
from run import free_port

SECRET = {"TOKMILL_KV_SECRET": "a secret that tests share"}
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
COMMON = ["--served-model-name", "tiny", "--chat-template", TEMPLATE, "--enable-sleep-mode"]


def eventually(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def metric(worker, name):
    with urllib.request.urlopen(f"{worker.url}/metrics") as page:
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", page.read().decode(), re.MULTILINE)[1])


def holds_nothing(worker):
    names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "kv_leases"]
    return not any(metric(worker, name) for name in names)


def transfers(role, port, buffer=1e8, **extra):
    """The flags of a producer that lends at `port`, or of a consumer whose one peer is there."""
    config = {"kv_role": role, "kv_port": port, "kv_buffer_size": buffer}
    config["kv_connector_extra_config"] = {"peers": [f"127.0.0.1:{port}"]} | extra
    return [*COMMON, "--kv-transfer-config", json.dumps(config)]


@contextlib.contextmanager
def router(log, *flags):
    front = Server(free_port(), "tiny", None, log)
    command = [sys.executable, "-m", "vllm_router.launch_router", "--host", "127.0.0.1", "--port", front.port]
    command += [
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
        "--worker-startup-check-interval",
        1,
    ]

    def answers():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{front.url}/health"):
            return True

    with (
        log.open("w") as output,
        subprocess.Popen(map(str, [*command, *flags]), stdout=output, stderr=output) as process,
    ):
        try:
            eventually(answers, 60)
            yield front
        finally:
            process.kill()


class Relay:
    """Passes one connection on to a port. After `after` bytes of the answer, it stalls, hangs up or flips a bit."""

    def __init__(self, port, after, fault):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.struck = self.listener.getsockname()[1], threading.Event()
        threading.Thread(target=self.run, args=(port, after, fault), daemon=True).start()

    def run(self, port, after, fault):
        self.ends = near, far = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        threading.Thread(target=self.copy, args=(near, far), daemon=True).start()
        while after > 0:
            chunk = far.recv(after)
            near.sendall(chunk)
            after -= len(chunk)
        self.struck.set()
        if fault == "flip":
            near.sendall(bytes([far.recv(1)[0] ^ 1]))
            self.copy(far, near)
        elif fault == "hang up":
            near.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def copy(source, to):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                to.sendall(chunk)
        with contextlib.suppress(OSError):
            to.shutdown(socket.SHUT_WR)
