#!/usr/bin/env python3
"""Serve GGUF files with tokmill and with llama.cpp in turn, and print their median speeds and their peak memory.

Both get every core that this process may use, 8 sequences and KV for 16,384 tokens.  It needs Linux, and `gguf`.

    cpu.py --llama-server llama.cpp/build/bin/llama-server smollm2-360m-q8_0.gguf
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from gguf import GGUFReader

from load import WORKLOADS
from run import NO_DRAFTS, Failure, alternating, answers, free_port, last_lines, measure, pause, started

KV_TOKENS = 16_384
FIGURES = {"cpu-single": "output_tok_s", "cpu-batch8": "output_tok_s", "cpu-prefill": "ttft_p50_ms"}
TIMEOUT = 600


def token_bytes(file: Path) -> int:
    """Of tokmill's KV: a key and a value for each layer and head, in f16 with an f32 scale."""
    fields = {name.partition(".")[2]: field for name, field in GGUFReader(file).fields.items()}
    layers, width, heads, kv_heads = (
        fields[name].contents()
        for name in ["block_count", "embedding_length", "attention.head_count", "attention.head_count_kv"]
    )
    head = fields["attention.key_length"].contents() if "attention.key_length" in fields else width // heads
    if "full_attention_interval" in fields:
        layers //= fields["full_attention_interval"].contents()
    return int(layers * kv_heads * 2 * (2 * head + 4))


def attempt(command: list[str], workloads: list[str]) -> dict[str, float]:
    """Each workload's figure, and the server's peak resident bytes."""
    port = free_port()
    with tempfile.TemporaryFile("a+") as log, started([*command, "--port", str(port)], log) as server:
        start = time.monotonic()
        try:
            while not is_ready(port):
                pause(server, start, TIMEOUT)
            figures = {name: measure(server, port, name, TIMEOUT)[FIGURES[name]] for name in workloads}
        except Failure as failure:
            raise SystemExit(f"{command[0]}: {failure}\n{last_lines(log, 10)}") from None
        status = Path(f"/proc/{server.pid}/status").read_text()
    return figures | {"peak": 1024 * int(status.split("VmHWM:")[1].split()[0])}


def is_ready(port: int) -> bool:
    try:
        return answers(port, TIMEOUT)
    except KeyError:  # llama.cpp answers with an error while it loads
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    parser.add_argument("--workloads", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--runs", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    cores = str(len(os.sched_getaffinity(0)))
    for file in args.files:
        pool = ["--max-num-seqs", "8", "--num-gpu-blocks-override", str(KV_TOKENS // 16)]
        commands = [
            [args.binary, "serve", str(file), *pool, *NO_DRAFTS],
            [args.llama_server, "-m", str(file), "-t", cores, "-np", "8", "-c", str(KV_TOKENS)],
        ]
        runs: dict[str, list[list[float]]] = defaultdict(lambda: [[], []])
        for side in alternating(args.runs):
            for name, value in attempt(commands[side], args.workloads).items():
                runs[name][side].append(value)
        for name in args.workloads:
            ours, theirs = map(median, runs[name])
            gain = theirs / ours if FIGURES[name].endswith("_ms") else ours / theirs
            print(f"{file.name} {name} {FIGURES[name]}: {ours} against {theirs}, {gain:.2f} times; {runs[name]}")
        # tokmill's pool takes memory as it fills, and llama.cpp's at the start.
        loads = [WORKLOADS[name] for name in args.workloads]
        unused = KV_TOKENS - sum(load.clients * load.rounds * (load.prompt + load.output) for load in loads)
        ours, theirs = map(max, runs["peak"])
        full = ours + unused * token_bytes(file)
        print(f"{file.name} peak MB: {ours / 1e6:.0f}, or at most {full / 1e6:.0f} with a full pool,", end=" ")
        print(f"against {theirs / 1e6:.0f}, {full / theirs:.2f} times", flush=True)


if __name__ == "__main__":
    main()
