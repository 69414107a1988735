#!/usr/bin/env python3
"""Run fixed closed-loop workloads against an OpenAI-compatible server on this machine.

Prompts are random token ids, sampled at temperature 1 with end-of-sequence
ignored, so every server does the same work.  Prints one JSON line per workload.
Needs aiohttp.

    load.py --port 8000 single chat64
"""

import argparse
import asyncio
import json
import random
import secrets
import statistics
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import aiohttp

CLIENTS_PER_PROCESS = 32
TOKEN_IDS = range(1000, 30_000)
ADAPTERS = [f"adapter{index}" for index in range(8)]
FIELDS = {
    "id": {"type": "integer", "minimum": 0, "maximum": 999},
    "name": {"type": "string", "maxLength": 24},
    "ok": {"type": "boolean"},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
RECORDS = {"type": "array", "items": RECORD, "minItems": 50}


@dataclass(frozen=True)
class Workload:
    clients: int
    rounds: int
    prompt: int
    output: int
    shared_prefix: int = 0
    ragged: bool = False  # each length is between a quarter of the stated one and four times it
    adapters: int = 0  # the clients take turns among this many of ADAPTERS
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def headline(self) -> str:
        return "output_tok_s" if self.output > 1 else "ttft_p50_ms"


WORKLOADS = {
    "single": Workload(clients=1, rounds=3, prompt=128, output=512),
    "batch16": Workload(clients=16, rounds=2, prompt=128, output=512),
    "chat64": Workload(clients=64, rounds=3, prompt=1024, output=256),
    "chat256": Workload(clients=256, rounds=2, prompt=1024, output=256),
    "chat64-json": Workload(
        clients=64, rounds=3, prompt=1024, output=256, options={"structured_outputs": {"json": RECORDS}}
    ),
    "mixed": Workload(clients=48, rounds=4, prompt=1024, output=128, ragged=True, options={"top_k": 20, "top_p": 0.95}),
    "agents": Workload(clients=64, rounds=2, prompt=128, output=256, shared_prefix=8192),
    "prefill": Workload(clients=1, rounds=5, prompt=8192, output=1),
    "long": Workload(clients=8, rounds=1, prompt=32_000, output=512),
    "lora-single": Workload(clients=1, rounds=3, prompt=128, output=512, adapters=1),
    "lora64": Workload(clients=64, rounds=3, prompt=1024, output=256, adapters=8),
    "cpu-single": Workload(clients=1, rounds=3, prompt=32, output=128),
    "cpu-batch8": Workload(clients=8, rounds=1, prompt=128, output=128),
    "cpu-prefill": Workload(clients=1, rounds=3, prompt=1024, output=1),
}


@dataclass(frozen=True)
class Timing:
    sent: float
    chunks: list[float]
    tokens: int
    cached: int


async def complete(http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    sent, chunks, last = time.monotonic(), [], {}
    async with http.post(f"{url}/v1/completions", json=body) as reply:
        if reply.status != 200:
            raise RuntimeError(f"HTTP {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                last = json.loads(line[6:])
                if any(choice["text"] or choice.get("finish_reason") for choice in last.get("choices", [])):
                    chunks.append(time.monotonic())
    usage = last.get("usage") or {}
    counted = (usage.get("prompt_tokens"), usage.get("completion_tokens"))
    if counted != (len(body["prompt"]), body["max_tokens"]):
        raise RuntimeError(f"the server did other work than was asked: {last!r}")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Timing(sent, chunks, body["max_tokens"], cached)


def run_clients(url: str, model: str, load: Workload, seed: str, clients: range, start: float) -> list[Timing]:
    prefix = random.Random(seed).choices(TOKEN_IDS, k=load.shared_prefix)

    async def client(http: aiohttp.ClientSession, index: int) -> list[Timing]:
        rng, lengths = random.Random(f"{seed}/{index}"), random.Random(index)

        def length(stated: int) -> int:
            return round(stated * 4 ** lengths.uniform(-1, 1)) if load.ragged else stated

        bodies = [
            {
                "model": ADAPTERS[index % load.adapters] if load.adapters else model,
                "prompt": prefix + rng.choices(TOKEN_IDS, k=length(load.prompt)),
                "max_tokens": length(load.output),
                "temperature": 1.0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            | load.options
            for _ in range(load.rounds)
        ]
        await asyncio.sleep(start - time.monotonic())
        return [await complete(http, url, body) for body in bodies]

    async def everyone() -> list[Timing]:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as http:
            return sum(await asyncio.gather(*(client(http, i) for i in clients)), [])

    return asyncio.run(everyone())


def run(url: str, model: str, load: Workload, seed: str) -> list[Timing]:
    groups = [range(load.clients)[i : i + CLIENTS_PER_PROCESS] for i in range(0, load.clients, CLIENTS_PER_PROCESS)]
    start = time.monotonic() + 0.5
    with ProcessPoolExecutor(len(groups)) as pool:
        jobs = [pool.submit(run_clients, url, model, load, seed, group, start) for group in groups]
        return [timing for job in jobs for timing in job.result()]


def warm_up(load: Workload) -> Workload:
    return replace(load, rounds=1, prompt=min(load.prompt, 256), output=8, shared_prefix=0)


def summarize(load: Workload, timings: list[Timing]) -> dict[str, float]:
    if max(t.cached for t in timings) > load.shared_prefix + 1:
        raise RuntimeError("the prefix cache answered prompts that should be new")
    tokens = sum(t.tokens for t in timings)
    seconds = max(t.chunks[-1] for t in timings) - min(t.sent for t in timings)
    gaps = sorted(b - a for t in timings for a, b in pairwise(t.chunks))
    figures = {
        "output_tok_s": tokens / seconds,
        "ttft_p50_ms": 1e3 * statistics.median(t.chunks[0] - t.sent for t in timings),
    }
    if load.output > 1:
        per_token = [(t.chunks[-1] - t.chunks[0]) / (t.tokens - 1) for t in timings]
        figures["tpot_p50_ms"] = 1e3 * statistics.median(per_token)
        # The gaps mean little unless this is near 1.
        figures["chunks_per_token"] = sum(len(t.chunks) for t in timings) / tokens
        figures["gap_p50_ms"] = 1e3 * gaps[len(gaps) // 2]
        figures["gap_p99_ms"] = 1e3 * gaps[len(gaps) * 99 // 100]
    return {name: round(value, 2) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--seed", default=secrets.token_hex(4), help="picks the prompts' tokens, not their lengths")
    args = parser.parse_args()
    url = f"http://127.0.0.1:{args.port}"
    with urllib.request.urlopen(f"{url}/v1/models") as reply:
        model = json.load(reply)["data"][0]["id"]
    for name in args.workloads:
        load = WORKLOADS[name]
        run(url, model, warm_up(load), f"warm/{name}/{args.seed}")
        figures = summarize(load, run(url, model, load, f"{name}/{args.seed}"))
        print(json.dumps({"workload": name} | figures), flush=True)


if __name__ == "__main__":
    main()
