#!/usr/bin/env python3
"""Measure what hostile clients cost a normal stream, and the server's memory.

Each scenario starts its own server on loopback. A stream runs beside ordinary requests, and then beside as many hostile
ones. It must keep half its speed, and the server may grow by 256 MB plus ten times the bytes that were sent. Exits with
status 1 if a scenario fails. `many-pictures` runs only with --only, as it needs a model that takes pictures.
Needs Linux and aiohttp.

    hostile.py target/release/tokmill HuggingFaceTB/SmolLM2-135M-Instruct -- --platform cpu
"""

import argparse
import asyncio
import base64
import itertools
import json
import random
import re
import string
import struct
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import aiohttp

MB = 1_000_000
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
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
    refusals: tuple[int, ...] = ()  # the statuses that it is meant to get, beside 200


@dataclass(frozen=True)
class Scenario:
    clients: int
    ordinary: Request
    hostile: list[Request]  # the clients take these in turn
    bystander: Request | None = None  # it must be answered while the hostile clients run
    blocks_log: bool = False
    flags: tuple[str, ...] = ()


def completion(**fields: Any) -> Request:
    return Request(json.dumps({"prompt": "Once upon a time", "max_tokens": 1, "seed": 1} | fields).encode())


def letter_grammar(count: int) -> str:
    """Each letter is a terminal, so the parser runs at every node of the vocabulary's trie that they spell."""
    return "start: item*\nitem: " + " | ".join(json.dumps(letter) for letter in LETTERS[:count])


def doubling_schema(levels: int, leaf: str) -> dict[str, Any]:
    """Each level holds two copies of the next, once its references are resolved."""
    definitions: dict[str, Any] = {str(levels): {"type": "object", "properties": {"c": {"const": leaf}}}}
    for level in range(levels):
        child = {"type": "object", "$ref": f"#/$defs/{level + 1}"}
        definitions[str(level)] = {"type": "object", "properties": {"a": child, "b": child}}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def picture_chat(side: int, count: int, salt: str) -> Request:
    """Flat pictures, each of another shade. Their files are tiny."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    def part(shade: int) -> dict[str, Any]:
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
        pixels = chunk(b"IDAT", zlib.compress((b"\0" + bytes([shade]) * side) * side))
        file = base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{file}"}}

    messages = [{"role": "user", "content": [part(shade) for shade in range(count)]}]
    return Request(json.dumps({"messages": messages, "max_tokens": 1, "cache_salt": salt}).encode(), path=CHAT)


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


@cache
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
    slow_masks = completion(**endless, guided_grammar=slow_grammar)
    # Truncation makes the server tokenize all of a prompt, where it could otherwise refuse it early.
    huge = completion(prompt=words, truncate_prompt_tokens=4)
    many_logprobs = replace(completion(**scored, prompt_logprobs=20), unread=True)
    growing = replace(completion(**endless, guided_regex="[a-z ]*[a-m][a-z ]{200}#"), may_fail=True)
    # About 100,000 tokens in 4 MB, which fit the longer context.
    roomy_text = ("a" + "-" * 1024 + " ") * 3900
    tokenized = [{"prompt": roomy_text}, {"prompt": words * 4, "return_token_strs": True}]
    long_prompts = [Request(json.dumps(body).encode(), path="/tokenize", unread=True) for body in tokenized]
    long_context = ("--hf-overrides", '{"max_position_embeddings": 131072}', "--max-model-len", "131072")
    # About the most text that cannot be tokenized in pieces.
    unbroken = replace(completion(prompt="!\n" * 250_000, truncate_prompt_tokens=4), refusals=(503,))
    # The first two would take gigabytes, and the last is about the most that compiles.
    schemas = [doubling_schema(24, "a"), doubling_schema(16, "a" * 20_000), doubling_schema(9, "a" * 20_000)]
    compiles = [replace(completion(guided_json=schema), refusals=(400,)) for schema in schemas]
    mixed = [growing, many_logprobs, long_text, huge, unbroken, *compiles]
    small_regex = completion(guided_regex="[0-9]+")
    return {
        "many-prompts": Scenario(1, completion(**many), [completion(**many, **large_fields)]),
        "slow-grammar": Scenario(1, completion(**endless), [slow_masks], completion()),
        "huge-prompts": Scenario(16, completion(), [huge], completion()),
        "long-prompts": Scenario(4, completion(), long_prompts, completion(), flags=long_context),
        "unbroken-text": Scenario(8, completion(), [unbroken], completion()),
        "stalled-uploads": Scenario(8, completion(), [Request(padded.body, stalls=True)], padded),
        # No further request is timed, as it would queue behind their prompts.
        "many-logprobs": Scenario(12, completion(**scored, prompt_logprobs=0), [many_logprobs]),
        "growing-grammars": Scenario(8, completion(**endless), [growing], small_regex),
        "costly-compiles": Scenario(12, completion(), compiles, small_regex),
        "long-texts": Scenario(64, completion(), [long_text], completion(prompt_logprobs=20)),
        "unread-log": Scenario(4, logged, [logged], completion(), blocks_log=True),
        "all-at-once": Scenario(4 * len(mixed), completion(**scored, prompt_logprobs=0), mixed),
        "many-pictures": Scenario(16, picture_chat(512, 1, "a"), [picture_chat(4096, 6, str(n)) for n in range(16)]),
    }


class Server:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.growth = 0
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

    @contextmanager
    def watch_memory(self) -> Iterator[None]:
        """Sets `growth`: the server's own peak, or the most that it and its children were seen to take together."""
        pid, done = str(self.process.pid), threading.Event()
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        before = memory(pid, "VmHWM")
        samples = []

        def sample() -> None:
            while not done.wait(0.05):
                # A thread or a child may end meanwhile.
                with suppress(OSError, IndexError):
                    lists = Path(f"/proc/{pid}/task").glob("*/children")
                    children = [child for path in lists for child in path.read_text().split()]
                    # Until a child has started its program, it shows the server's own memory.
                    started = [
                        child for child in children if b"serve" not in Path(f"/proc/{child}/cmdline").read_bytes()
                    ]
                    samples.append(sum(memory(child, "RssAnon") for child in started) + memory(pid, "VmRSS"))

        threading.Thread(target=sample, daemon=True).start()
        try:
            yield
        finally:
            done.set()
        self.growth = max([memory(pid, "VmHWM"), *samples]) - before


def memory(pid: str, key: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{key}:")[1].split()[0]) * 1024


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
            if request.body and reply.status not in (200, *request.refusals):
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
    with serve([*command, *scenarios()[name].flags]) as server:
        slow_grammar = asyncio.run(slowest_grammar(server.url)) if name == "slow-grammar" else ""
        scenario = scenarios(slow_grammar, asyncio.run(long_token(server.url)))[name]
        # Watching takes some time of a core, so both measurements have it.
        with server.watch_memory():
            usual, _ = asyncio.run(measure(server.url, [scenario.ordinary] * scenario.clients, None, seconds))
        if scenario.blocks_log:
            server.reads_log.clear()
        hostile = list(itertools.islice(itertools.cycle(scenario.hostile), scenario.clients))
        with server.watch_memory():
            speed, wait = asyncio.run(measure(server.url, hostile, scenario.bystander, seconds))
    growth = server.growth
    allowed = 256 * MB + 10 * sum(request.times * (len(request.body) + len(request.path)) for request in hostile)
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
    names = args.only or [name for name in known if name != "many-pictures"]
    results = [run(name, command, args.seconds) for name in names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
