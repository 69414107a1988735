#!/usr/bin/env python3
"""Measure what hostile clients cost a normal stream, and the server's memory.

Each scenario starts its own server on loopback. A stream runs beside ordinary requests, and then beside as many hostile
ones. It must keep half its speed, and the server may grow by 256 MB plus ten times the bytes that were sent. Exits with
status 1 if a scenario fails. Needs Linux and aiohttp.

    hostile.py target/release/tokmill HuggingFaceTB/SmolLM2-135M-Instruct -- --platform cpu
"""

import argparse
import asyncio
import json
import random
import re
import string
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp

MB = 1_000_000
COMPLETIONS = "/v1/completions"
# How long a bystander's request may take beside the hostile clients.
PATIENCE_SECONDS = 10
# The commonest first.
LETTERS = " etaoinsrhldcumfpgwybvk"


@dataclass(frozen=True)
class Request:
    body: bytes
    path: str = COMPLETIONS
    times: int = 1  # one after the other
    stalls: bool = False  # the body never ends
    unread: bool = False  # the client takes the reply's headers and no more
    may_fail: bool = False  # it is meant to run into a limit on the way


@dataclass(frozen=True)
class Scenario:
    clients: int
    ordinary: Request
    hostile: Request
    bystander: Request | None = None  # it must be answered while the hostile clients run
    blocks_log: bool = False


def completion(**fields: Any) -> Request:
    return Request(json.dumps({"prompt": "Once upon a time", "max_tokens": 1, "seed": 1} | fields).encode())


def letter_grammar(count: int) -> str:
    """Each letter is a terminal, so the parser runs at every node of the vocabulary's trie that they spell."""
    return "start: item*\nitem: " + " | ".join(json.dumps(letter) for letter in LETTERS[:count])


async def slowest_grammar(url: str) -> str:
    """The slowest that stays within the server's limit on a mask's work, which depends on the vocabulary."""
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        for count in range(len(LETTERS), 0, -2):
            grammar = letter_grammar(count)
            async with session.post(COMPLETIONS, data=completion(guided_grammar=grammar, max_tokens=4).body) as reply:
                if reply.status == 200:
                    return grammar
    sys.exit("the server refused every grammar")


async def long_token(url: str) -> int:
    """The token for the longest run of dashes."""
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        reply = await session.post("/tokenize", json={"prompt": "-" * 1024, "add_special_tokens": False})
        token: int = (await reply.json())["tokens"][1]
        return token


def scenarios(slow_grammar: str = "", dashes: int = 0) -> dict[str, Scenario]:
    rng = random.Random(0)
    words = " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(MB // 7))
    endless = {"max_tokens": 100_000, "ignore_eos": True, "stream": True}
    many = endless | {"prompt": [f"Story {index}" for index in range(1024)]}
    large_fields = {
        "allowed_token_ids": [index % 256 for index in range(250_000)],
        "cache_salt": words[: MB * 9 // 10],
        "stop": [f"{index:060}" for index in range(256)],
        "bad_words": [f"{index:012}" for index in range(1024)],
    }
    padded = completion(user=words * 2)
    logged = Request(b"", path="/" + "x" * 4000, times=100)
    scored = {"prompt": [[rng.randrange(10, 99) for _ in range(1000)] for _ in range(32)], "max_tokens": 0}
    long_text = Request(json.dumps({"tokens": [dashes] * 120_000}).encode(), path="/detokenize", unread=True)
    return {
        "many-prompts": Scenario(1, completion(**many), completion(**many, **large_fields)),
        "slow-grammar": Scenario(
            1, completion(**endless), completion(**endless, guided_grammar=slow_grammar), completion()
        ),
        # Truncation makes the server tokenize all of each prompt, where it could otherwise refuse it early.
        "huge-prompts": Scenario(16, completion(), completion(prompt=words, truncate_prompt_tokens=4), completion()),
        "stalled-uploads": Scenario(8, completion(), Request(padded.body, stalls=True), padded),
        # No further request is timed, as it would queue behind their prompts.
        "many-logprobs": Scenario(
            12,
            completion(**scored, prompt_logprobs=0),
            replace(completion(**scored, prompt_logprobs=20), unread=True),
        ),
        "growing-grammars": Scenario(
            8,
            completion(**endless),
            replace(completion(**endless, guided_regex="[a-z ]*[a-m][a-z ]{200}#"), may_fail=True),
            completion(guided_regex="[0-9]+"),
        ),
        "long-texts": Scenario(64, completion(), long_text, completion(prompt_logprobs=20)),
        "unread-log": Scenario(4, logged, logged, completion(), blocks_log=True),
    }


class Server:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.reads_log = threading.Event()
        self.reads_log.set()
        log = ""
        for line in process.stderr or []:
            log += line.decode(errors="replace")
            if found := re.search(r"listening on (http://127\.0\.0\.1:\d+)", log):
                self.url = found[1]
                threading.Thread(target=self.drain_log, daemon=True).start()
                return
        sys.exit(f"the server did not start:\n{log}")

    def drain_log(self) -> None:
        for _ in self.process.stderr or []:
            self.reads_log.wait()

    def peak_memory(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    def reset_peak_memory(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")


@contextmanager
def serve(command: list[str]) -> Iterator[Server]:
    # The last flags win, so the server stays on loopback, and logs its port.
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", "0", "--log-level", "info"], stderr=subprocess.PIPE
    )
    try:
        yield Server(process)
    finally:
        process.kill()
        process.wait()


async def send(session: aiohttp.ClientSession, request: Request) -> None:
    async def stalling() -> AsyncIterator[bytes]:
        yield request.body
        await asyncio.Event().wait()

    for _ in range(request.times):
        async with session.post(request.path, data=stalling() if request.stalls else request.body) as reply:
            # A request that is refused would cost nothing, and pass for harmless.
            if request.path in (COMPLETIONS, "/detokenize") and reply.status != 200:
                raise RuntimeError(f"{reply.status}: {await reply.text()}")
            if request.unread:
                await asyncio.Event().wait()
            async for chunk in reply.content.iter_any():
                if b'data: {"error"' in chunk and not request.may_fail:
                    raise RuntimeError(chunk[-500:])


class Stream:
    """Counts the tokens of a normal stream, which starts again whenever it fills the context."""

    def __init__(self) -> None:
        self.tokens = 0
        self.started = asyncio.Event()

    async def run(self, session: aiohttp.ClientSession) -> None:
        body = completion(max_tokens=100_000, ignore_eos=True, stream=True).body
        while True:
            async with session.post(COMPLETIONS, data=body, raise_for_status=True) as reply:
                async for line in reply.content:
                    self.tokens += line.startswith(b"data: {")
                    self.started.set()


async def answer_time(session: aiohttp.ClientSession, request: Request) -> float:
    began = time.monotonic()
    try:
        await asyncio.wait_for(send(session, request), PATIENCE_SECONDS)
    except TimeoutError:
        return float("inf")
    return time.monotonic() - began


async def measure(url: str, requests: list[Request], bystander: Request | None, seconds: float) -> tuple[float, float]:
    """The stream's tokens a second beside the requests, and the seconds that the bystander then waits."""
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        stream = Stream()
        tasks = [asyncio.create_task(stream.run(session))]
        try:
            await asyncio.wait_for(stream.started.wait(), 60)
            before, began = stream.tokens, time.monotonic()
            tasks += [asyncio.create_task(send(session, request)) for request in requests]
            await asyncio.sleep(seconds)
            speed = (stream.tokens - before) / (time.monotonic() - began)
            return speed, await answer_time(session, bystander) if bystander else 0.0
        finally:
            for task in tasks:
                if task.done():
                    task.result()
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def run(name: str, command: list[str], seconds: float) -> bool:
    with serve(command) as server:
        slow_grammar = asyncio.run(slowest_grammar(server.url)) if name == "slow-grammar" else ""
        scenario = scenarios(slow_grammar, asyncio.run(long_token(server.url)))[name]
        usual, _ = asyncio.run(measure(server.url, [scenario.ordinary] * scenario.clients, None, seconds))
        server.reset_peak_memory()
        before = server.peak_memory()
        if scenario.blocks_log:
            server.reads_log.clear()
        hostile = scenario.hostile
        speed, wait = asyncio.run(measure(server.url, [hostile] * scenario.clients, scenario.bystander, seconds))
        growth = server.peak_memory() - before
    allowed = 256 * MB + 10 * scenario.clients * hostile.times * (len(hostile.body) + len(hostile.path))
    passed = speed > 0 and speed >= usual / 2 and growth <= allowed and wait <= PATIENCE_SECONDS
    figures = {
        "scenario": name,
        "ordinary_tok_s": round(usual, 1),
        "hostile_tok_s": round(speed, 1),
        "growth_mb": round(growth / MB),
        "allowed_mb": round(allowed / MB),
        "bystander_s": f"{wait:.2f}" if scenario.bystander else None,
        "passed": passed,
    }
    print(json.dumps(figures), flush=True)
    return passed


def main() -> None:
    known = scenarios()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for `serve`, after --")
    parser.add_argument("--only", action="append", choices=known, help="run this scenario alone; may be repeated")
    parser.add_argument("--seconds", type=float, default=6, help="of each measurement")
    args = parser.parse_intermixed_args()
    command = [args.binary, "serve", args.model, *args.flags]
    results = [run(name, command, args.seconds) for name in args.only or known]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
