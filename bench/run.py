#!/usr/bin/env python3
"""Start tokmill on each given shape, run its workloads, and print each figure beside its target.

A run is SHAPE[+fp8|+sparse|+lora][:WORKLOAD,...]; with no workloads, it has all that targets.tsv lists for it.
A GGUF file in the models' folder can stand for SHAPE.  Missing checkpoints are made first.
A failed workload does not stop the rest.

    run.py qwen3-0.6b qwen3-8b:single,chat64 qwen3-8b+fp8
"""

import argparse
import csv
import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import embed_load
import load

BENCH = Path(__file__).parent
TARGETS = list(csv.DictReader((BENCH / "targets.tsv").read_text().splitlines(), delimiter="\t"))
# Each mode's flags, and the modes of targets.tsv that a server with those flags answers for.
MODES = {
    "": ("", ["-", "grammar"]),
    "fp8": ("--quantization fp8", ["fp8"]),
    "lora": (f"--max-loras {len(load.ADAPTERS)}", ["lora"]),
    "sparse": (
        "--sparse-policy quest --sparse-top-k 125 --sparse-first 1 --sparse-last 2 --sparse-dense-layers 0,1",
        ["sparse"],
    ),
}
# Random weights repeat themselves, so drafts would flatter every figure.
NO_DRAFTS = ["--speculative-config", '{"num_speculative_tokens": 0}']
COLUMNS = "{:<18} {:<12} {:<13} {:>9} {:>8} {:>14}  {}"
POLL_SECONDS = 0.01
WORKLOADS = load.WORKLOADS | embed_load.WORKLOADS


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Client:
    """What asks one kind of model: the script that runs its workloads, and a request of one token."""

    script: str
    route: str
    fields: dict[str, Any]


COMPLETIONS = Client("load.py", "/v1/completions", {"prompt": [1], "max_tokens": 1})
EMBEDDINGS = Client("embed_load.py", "/v1/embeddings", {"input": [1]})


def client_of(workload: str) -> Client:
    return EMBEDDINGS if workload in embed_load.WORKLOADS else COMPLETIONS


@dataclass(frozen=True)
class Run:
    name: str
    shape: str
    flags: list[str]
    workloads: list[str]
    targets: list[dict[str, str]]


def parse_run(text: str) -> Run:
    name, _, listed = text.partition(":")
    shape, _, mode = name.partition("+")
    if mode not in MODES:
        raise argparse.ArgumentTypeError(f"unknown mode {mode!r}; the modes are fp8, sparse and lora")
    flags, modes = MODES[mode]
    targets = [row for row in TARGETS if row["shape"] == shape and row["mode"] in modes]
    workloads = listed.split(",") if listed else list(dict.fromkeys(row["workload"] for row in targets))
    if not workloads or not set(workloads) <= set(WORKLOADS):
        raise argparse.ArgumentTypeError(f"give {name}: a list of workloads from {', '.join(WORKLOADS)}")
    return Run(name, shape, flags.split() + NO_DRAFTS, workloads, targets)


@contextmanager
def started(command: list[str], output: IO[str]) -> Iterator[subprocess.Popen[bytes]]:
    """A process that is killed, with its children, when the block ends."""
    with subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def last_lines(output: IO[str], count: int) -> str:
    output.seek(0)
    return "".join(output.readlines()[-count:]).rstrip()


def make_checkpoints(shapes: set[str], folder: Path) -> None:
    def script(shape: str) -> Path:
        return BENCH / ("make_model.py" if (BENCH / f"shapes/{shape}.json").exists() else "make_checkpoint.py")

    missing = sorted(shape for shape in shapes if not (folder / shape / "config.json").exists())
    start = time.monotonic()
    makers = [subprocess.Popen([sys.executable, script(s), s, folder / s]) for s in missing]
    for shape, maker in zip(missing, makers, strict=True):
        outcome = "could not make" if maker.wait() else "made"
        print(f"{outcome} {folder / shape} after {time.monotonic() - start:.1f} s", flush=True)


def adapter_flags(model: Path) -> list[str]:
    """Those that serve a model's adapters, which are made if they are missing."""
    folder = model.with_name(f"{model.name}-adapters")
    if not (folder / load.ADAPTERS[-1] / "adapter_config.json").exists():
        subprocess.run([sys.executable, BENCH / "make_adapters.py", model, folder], check=True)
    return ["--lora-modules", *(f"{name}={folder / name}" for name in load.ADAPTERS)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return int(unused.getsockname()[1])


def alternating(runs: int) -> list[int]:
    """The order in which to run sides 0 and 1, so that each goes first in turn."""
    return [run % 2 ^ turn for run in range(runs) for turn in (0, 1)]


def answers(port: int, timeout: float, client: Client = COMPLETIONS) -> bool:
    """Whether the server is up. If it is, this returns once it has answered a one-token request."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        try:
            connection.request("GET", "/v1/models")
            model = json.load(connection.getresponse())["data"][0]["id"]
            body = json.dumps({"model": model} | client.fields)
            connection.request("POST", client.route, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
        except ConnectionRefusedError:
            return False
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"the first request failed: {error}") from error
        if reply.status != 200:
            raise Failure(f"the first request got HTTP {reply.status}: {reply.read().decode()}")
        return True


def pause(server: subprocess.Popen[bytes], start: float, timeout: float) -> None:
    """One beat of waiting on a server, unless that has become pointless."""
    if server.poll() is not None:
        raise Failure(f"the server exited with status {server.returncode}")
    if time.monotonic() - start > timeout:
        raise Failure(f"not done after {timeout:g} s")
    time.sleep(POLL_SECONDS)


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """The URL of a server that answers until the block ends."""
    port = free_port()
    with started([*command, "--port", str(port), "--log-level", "warn"], sys.stderr) as server:
        start = time.monotonic()
        while not answers(port, 600):
            pause(server, start, 600)
        yield f"http://127.0.0.1:{port}"


def measure(server: subprocess.Popen[bytes], port: int, workload: str, timeout: float) -> dict[str, Any]:
    command = [sys.executable, str(BENCH / client_of(workload).script), "--port", str(port), workload]
    with tempfile.TemporaryFile("a+") as output, started(command, output) as client:
        start = time.monotonic()
        while client.poll() is None:
            pause(server, start, timeout)
        if client.returncode:
            raise Failure(last_lines(output, 1))
        return dict(json.loads(last_lines(output, 1)))


def against(value: float, figure: str, target: str) -> str:
    """A target, and whether it is met: a time is a maximum, and a rate a minimum."""
    if target == "-":
        return target
    met = value <= float(target) if figure.endswith("_ms") else value >= float(target)
    return f"{target} {'met' if met else 'MISSED'}"


def report(run: Run, figures: dict[str, Any]) -> None:
    workload = figures.pop("workload")
    untargeted = {"figure": WORKLOADS[workload].headline, "vllm": "-", "target": "-"}
    rows = [row for row in run.targets if row["workload"] == workload] or [untargeted]
    values = [figures.pop(row["figure"]) for row in rows]
    others = " ".join(f"{figure}={value}" for figure, value in figures.items())
    for row, value in zip(rows, values, strict=True):
        target = against(value, row["figure"], row["target"])
        print(COLUMNS.format(run.name, workload, row["figure"], value, row["vllm"], target, others), flush=True)
        others = ""


def serve(run: Run, pending: list[str], args: argparse.Namespace) -> bool:
    """Starts a server, and takes workloads from `pending` until one fails. One that cannot start takes them all."""
    port = free_port()
    command = [args.binary, "serve", str(args.models / run.shape), "--port", str(port), *run.flags, *args.flags]
    if run.name.endswith("+lora"):
        command += adapter_flags(args.models / run.shape)
    stage, start = "start-up", time.monotonic()
    with open(args.log, "a+") if args.log else tempfile.TemporaryFile("a+") as log:
        try:
            with started(command, log) as server:
                while not answers(port, args.timeout, client_of(pending[0])):
                    pause(server, start, args.timeout)
                print(f"{run.name:<18} first answer {time.monotonic() - start:.2f} s after launch", flush=True)
                while pending:
                    stage = pending.pop(0)
                    report(run, measure(server, port, stage, args.timeout))
        except (Failure, OSError) as failure:
            print(f"{run.name:<18} {stage} FAILED: {failure}\n{last_lines(log, 10)}", flush=True)
            if stage == "start-up":
                pending.clear()
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=parse_run, metavar="RUN")
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags to serve with, as --flags='--a 1'")
    parser.add_argument("--models", type=Path, default="models", help="holds a folder for each shape (%(default)s)")
    parser.add_argument("--timeout", type=float, default=90, help="seconds for start-up, and for each workload (90)")
    parser.add_argument("--log", type=Path, help="a file to append the servers' output to")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # unwinds, so no server is left behind

    make_checkpoints({run.shape for run in args.runs if not run.shape.endswith(".gguf")}, args.models)
    print(COLUMNS.format("shape", "workload", "figure", "tokmill", "vllm", "target", ""), flush=True)
    failures = 0
    for run in args.runs:
        pending = list(run.workloads)
        while pending:
            failures += not serve(run, pending, args)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
