#!/usr/bin/env python3
"""Time the first token of a prompt whose pages are computed, come from the host tier, or come from another worker.

It fails if a reply differs between those.

    pages.py host models/qwen3-8b
    pages.py peer models/qwen3-0.6b
"""

import argparse
import json
import os
import random
import secrets
import statistics
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from run import free_port, serving

PAGE_TOKENS = 16


def complete(url: str, prompt: list[int], **more: Any) -> tuple[float, Any]:
    """The seconds that one token took, and the reply."""
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "seed": 1, "logprobs": 5} | more).encode()
    start = time.monotonic()
    reply = json.load(urllib.request.urlopen(f"{url}/v1/completions", body))
    return time.monotonic() - start, reply


def cpu_seconds() -> float:
    """What this program's children, the servers, have used so far."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    fields = [Path(f"/proc/{child}/stat").read_text().rpartition(") ")[2].split() for child in children]
    return sum(int(own[11]) + int(own[12]) for own in fields) / os.sysconf("SC_CLK_TCK")


def report(computed: list[tuple[float, Any]], moved: list[tuple[float, Any]], token_bytes: int) -> float:
    """Returns the GB of one prompt."""
    if [reply["choices"] for _, reply in computed] != [reply["choices"] for _, reply in moved]:
        sys.exit("a reply changed")
    cached = min(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for _, reply in moved)
    slow, fast = (statistics.median(seconds for seconds, _ in runs) for runs in (computed, moved))
    gb = cached * token_bytes / 1e9
    print(f"computed: {slow * 1e3:.1f} ms; moved: {fast * 1e3:.1f} ms, {slow / fast:.2f} times sooner")
    print(f"{cached} tokens, {gb:.2f} GB, at {gb / fast:.1f} GB/s over the whole request")
    return gb


def host(command: list[str], prompts: list[list[int]], token_bytes: int) -> None:
    # The pool holds little more than one prompt, so each pushes out the one before.
    tokens = len(prompts[0])
    pool = ["--num-gpu-blocks-override", str(tokens // PAGE_TOKENS + 2)]
    tier = ["--kv-offloading-size", str((len(prompts) + 2) * tokens * token_bytes / 2**30)]
    with serving([*command, *pool, *tier]) as url:
        computed, moved = ([complete(url, prompt) for prompt in prompts] for _ in range(2))
    report(computed, moved, token_bytes)


def peer(command: list[str], prompts: list[list[int]], token_bytes: int) -> None:
    os.environ["TOKMILL_KV_SECRET"] = secrets.token_hex()
    port = free_port()

    def worker(role: str) -> list[str]:
        config = {"kv_role": role, "kv_port": port, "kv_connector_extra_config": {"peers": [f"127.0.0.1:{port}"]}}
        pool = ["--num-gpu-blocks-override", str(4 * len(prompts[0]) // PAGE_TOKENS)]
        return [*command, *pool, "--kv-transfer-config", json.dumps(config)]

    computed, moved, used = [], [], []
    with serving(worker("kv_producer")) as prefill, serving(worker("kv_consumer")) as decode:
        for prompt in prompts:
            computed.append(complete(prefill, prompt, kv_transfer_params={"do_remote_decode": True}))
            before = cpu_seconds()
            moved.append(complete(decode, prompt, kv_transfer_params=computed[-1][1]["kv_transfer_params"]))
            used.append(cpu_seconds() - before)
    gb = report(computed, moved, token_bytes)
    print(f"{statistics.median(used) / gb:.2f} CPU seconds for each GB, in both workers together")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", choices=["host", "peer"])
    parser.add_argument("model", type=Path, help="a folder")
    parser.add_argument("--tokens", type=int, default=8192, help="in a prompt; default: %(default)s")
    parser.add_argument("--runs", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    args = parser.parse_args()
    config = json.loads((args.model / "config.json").read_bytes())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    # A key and a value, in 16 bits.
    token_bytes = config["num_hidden_layers"] * config["num_key_value_heads"] * head * 2 * 2
    prompts = [random.Random(seed).choices(range(config["vocab_size"]), k=args.tokens) for seed in range(args.runs)]
    command = [args.binary, "serve", str(args.model), "--max-model-len", str(args.tokens + 1)]
    {"host": host, "peer": peer}[args.source](command, prompts, token_bytes)


if __name__ == "__main__":
    main()
