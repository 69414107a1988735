#!/usr/bin/env python3
"""Run fixed closed-loop workloads against /v1/embeddings of a server on this machine.

Inputs are random token ids, and vectors come back in base64.  Prints one JSON line per workload.
Needs aiohttp.

    embed_load.py --port 8000 embed-query embed-corpus
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass

import aiohttp

from load import TOKEN_IDS


@dataclass(frozen=True)
class Workload:
    clients: int
    warm_up_rounds: int
    rounds: int
    inputs: int
    shortest: int
    longest: int
    headline: str


WORKLOADS = {
    "embed-query": Workload(1, 20, 200, inputs=1, shortest=24, longest=24, headline="latency_p50_ms"),
    "embed-corpus": Workload(16, 1, 8, inputs=32, shortest=64, longest=500, headline="input_tok_s"),
}


@dataclass(frozen=True)
class Request:
    body: bytes
    inputs: int
    tokens: int


def draw_request(model: str, load: Workload, lengths: random.Random) -> Request:
    inputs = [random.choices(TOKEN_IDS, k=lengths.randint(load.shortest, load.longest)) for _ in range(load.inputs)]
    body = json.dumps({"model": model, "input": inputs, "encoding_format": "base64"})
    return Request(body.encode(), len(inputs), sum(map(len, inputs)))


async def send_in_turn(http: aiohttp.ClientSession, requests: list[Request]) -> list[float]:
    """The seconds that each took."""
    waits = []
    for request in requests:
        sent = time.monotonic()
        async with http.post("/v1/embeddings", data=request.body) as reply:
            answer = await reply.json()
        waits.append(time.monotonic() - sent)
        if reply.status != 200:
            raise RuntimeError(f"HTTP {reply.status}: {answer}")
        if (len(answer["data"]), answer["usage"]["prompt_tokens"]) != (request.inputs, request.tokens):
            raise RuntimeError(f"the server did other work than was asked: {answer['usage']}")
    return waits


async def run(http: aiohttp.ClientSession, clients: list[list[Request]]) -> dict[str, float]:
    start = time.monotonic()
    waits = await asyncio.gather(*(send_in_turn(http, requests) for requests in clients))
    seconds = time.monotonic() - start
    return {
        "latency_p50_ms": round(1e3 * statistics.median(wait for own in waits for wait in own), 2),
        "input_tok_s": round(sum(request.tokens for requests in clients for request in requests) / seconds),
    }


async def measure(port: int, load: Workload) -> dict[str, float]:
    lengths = random.Random(0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers={"Content-Type": "application/json"}) as http:
        async with http.get("/v1/models") as reply:
            model = (await reply.json())["data"][0]["id"]
        warm_up, measured = (
            [[draw_request(model, load, lengths) for _ in range(rounds)] for _ in range(load.clients)]
            for rounds in (load.warm_up_rounds, load.rounds)
        )
        await run(http, warm_up)
        return await run(http, measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    for name in args.workloads:
        print(json.dumps({"workload": name} | asyncio.run(measure(args.port, WORKLOADS[name]))), flush=True)


if __name__ == "__main__":
    main()
