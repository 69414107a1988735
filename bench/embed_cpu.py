#!/usr/bin/env python3
"""Embed the passages of a text with tokmill, sentence-transformers and ONNX Runtime in turn, on the CPU.

Each gets every core that this process may use, and starts from text.  tokmill is asked over HTTP, in the text's order.
The other two run in this process, on passages sorted by length so that they pad little, at two batch sizes.
It needs Linux, `sentence-transformers` and `onnxruntime`.

    embed_cpu.py sentence-transformers/all-MiniLM-L6-v2 model.onnx genesis.txt
"""

import argparse
import base64
import json
import os
import random
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from run import EMBEDDINGS, answers, free_port, pause, started

Vectors = NDArray[np.float32]
WORDS = (10, 150)
BATCH_SIZES = (8, 32)
CLIENTS, TEXTS_PER_REQUEST = 4, 32


def passages(file: Path, count: int) -> list[str]:
    words, rng = file.read_text().split(), random.Random(0)
    starts = (rng.randrange(len(words) - WORDS[1]) for _ in range(count))
    return [" ".join(words[start : start + rng.randint(*WORDS)]) for start in starts]


def with_tokmill(port: int, texts: list[str]) -> Vectors:
    def send(start: int) -> bytes:
        body = {"input": texts[start : start + TEXTS_PER_REQUEST], "encoding_format": "base64"}
        data = json.dumps(body | {"truncate_prompt_tokens": -1}).encode()
        url, headers = f"http://127.0.0.1:{port}/v1/embeddings", {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as reply:
            return b"".join(base64.b64decode(item["embedding"]) for item in json.load(reply)["data"])

    with ThreadPoolExecutor(CLIENTS) as pool:
        values = b"".join(pool.map(send, range(0, len(texts), TEXTS_PER_REQUEST)))
    return np.frombuffer(values, np.float32).reshape(len(texts), -1)


def with_onnx(session: Any, tokenizer: Any, texts: list[str], batch_size: int) -> Vectors:
    """The mean of each text's tokens."""
    encoded = tokenizer(texts, truncation=True)
    order = np.argsort([len(ids) for ids in encoded["input_ids"]])
    means = []
    for start in range(0, len(texts), batch_size):
        some = {name: [rows[index] for index in order[start : start + batch_size]] for name, rows in encoded.items()}
        batch = tokenizer.pad(some, return_tensors="np").data
        mask = batch["attention_mask"][:, None].astype(np.float32)
        means.append((mask @ session.run(None, batch)[0])[:, 0] / mask.sum(axis=2))
    return np.concatenate(means)[np.argsort(order)]


def cpu_seconds(server: int) -> float:
    """Of this process and the server together."""
    user, system = Path(f"/proc/{server}/stat").read_text().rpartition(")")[2].split()[11:13]
    return time.process_time() + (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def least_cosine(a: Vectors, b: Vectors) -> float:
    return float(np.min(np.sum(a * b, axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def compare(engines: dict[str, Callable[[], Vectors]], tokens: int, runs: int, server: int) -> None:
    """The first engine is tokmill, and the second gives the reference vectors."""
    vectors = [run() for run in engines.values()]
    rates: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for turn in range(runs):
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            start, cpu_start = time.monotonic(), cpu_seconds(server)
            engines[name]()
            rates[name].append((tokens / (time.monotonic() - start), tokens / (cpu_seconds(server) - cpu_start)))
    medians = [[median(column) for column in zip(*rates[name], strict=True)] for name in engines]
    for name, (wall, cpu), own in zip(engines, medians, vectors, strict=True):
        print(f"{name:<32} {wall:7.0f} tok/s {cpu:7.0f} per CPU second  cosine {least_cosine(own, vectors[1]):.6f}")
    wall, cpu = (column[0] / max(column[1:]) for column in zip(*medians, strict=True))
    print(f"tokmill is {wall:.2f} times as fast as the best other, and {cpu:.2f} times by CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="an embedder that pools by the mean")
    parser.add_argument("onnx", help="its body, exported in f32")
    parser.add_argument("text", type=Path)
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    parser.add_argument("--passages", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--runs", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    session, model = onnxruntime.InferenceSession(args.onnx, options), SentenceTransformer(args.model, device="cpu")
    texts = passages(args.text, args.passages)
    tokens = sum(map(len, model.tokenizer(texts, truncation=True)["input_ids"]))
    print(f"{len(texts)} passages, {tokens} tokens, {cores} cores")

    port = free_port()
    engines: dict[str, Callable[[], Vectors]] = {"tokmill": partial(with_tokmill, port, texts)}
    for size in BATCH_SIZES:
        engines[f"sentence-transformers, batch {size}"] = partial(model.encode, texts, batch_size=size)
        engines[f"ONNX Runtime, batch {size}"] = partial(with_onnx, session, model.tokenizer, texts, size)
    command = [args.binary, "serve", args.model, "--platform", "cpu", "--port", str(port), "--log-level", "warn"]
    with started(command, sys.stderr) as server:
        start = time.monotonic()
        while not answers(port, 600, EMBEDDINGS):
            pause(server, start, 600)
        compare(engines, tokens, args.runs, server.pid)


if __name__ == "__main__":
    main()
