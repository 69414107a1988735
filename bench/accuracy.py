#!/usr/bin/env python3
"""Compare running servers' logprobs with transformers in f32, beside transformers' own bf16.

A server passes if its mean error is at most 1.25 times that of transformers' bf16, and its
largest error at most twice.  The reference runs on CUDA if there is a GPU; leave it memory for
the model in f32.  Needs torch and transformers.

    accuracy.py models/qwen3-0.6b --tokens 8192 --ports 8000 8001
    accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct --text LICENSE
"""

import argparse
import http.client
import json
import math
import random
import statistics
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, logging

MEAN_RATIO = 1.25
LARGEST_RATIO = 2.0
CHUNK_TOKENS = 512  # bounds the logits and attention scores held at once


@dataclass(frozen=True)
class Errors:
    """Absolute differences from the f32 logprobs."""

    mean: float
    largest: float
    largest_at: int  # the position of the token scored

    @classmethod
    def between(cls, logprobs: list[float], exact: list[float]) -> "Errors":
        errors = [abs(a - b) for a, b in zip(logprobs, exact, strict=True)]
        return cls(statistics.fmean(errors), max(errors), errors.index(max(errors)) + 1)

    def __str__(self) -> str:
        return f"mean error {self.mean:.5f}, largest {self.largest:.4f} at token {self.largest_at}"


@dataclass(frozen=True)
class Comparison:
    served: Errors
    bf16: Errors

    @property
    def mean_ratio(self) -> float:
        return self.served.mean / self.bf16.mean

    @property
    def largest_ratio(self) -> float:
        return self.served.largest / self.bf16.largest

    @property
    def passes(self) -> bool:
        return self.mean_ratio <= MEAN_RATIO and self.largest_ratio <= LARGEST_RATIO

    def __str__(self) -> str:
        return (
            f"{self.served}; against bf16, mean {self.mean_ratio:.2f}x (limit {MEAN_RATIO}), "
            f"largest {self.largest_ratio:.2f}x (limit {LARGEST_RATIO}): {'pass' if self.passes else 'FAIL'}"
        )


class Reference:
    """transformers' logprobs for one prompt, computed once for any number of servers."""

    def __init__(self, model: str | Path, ids: list[int], adapter: str | Path | None = None) -> None:
        self.ids = ids
        self.exact = transformers_logprobs(model, ids, torch.float32, adapter)
        self.bf16 = Errors.between(transformers_logprobs(model, ids, torch.bfloat16, adapter), self.exact)

    def compare(self, port: int) -> Comparison:
        return Comparison(Errors.between(served_logprobs(port, self.ids), self.exact), self.bf16)


def text_ids(model: str | Path, text: str, tokens: int) -> list[int]:
    """The first `tokens` of a text."""
    return list(AutoTokenizer.from_pretrained(model).encode(text)[:tokens])


def random_ids(vocab: int, tokens: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(vocab), k=tokens)


def transformers_logprobs(
    model: str | Path, ids: list[int], dtype: Any, adapter: str | Path | None = None
) -> list[float]:
    """The logprob of each token but the first. An adapter needs PEFT."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("highest")  # no TF32
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    if adapter:
        import peft

        network = peft.PeftModel.from_pretrained(network, adapter).get_base_model()
    tokens = torch.tensor([ids], device=device)
    logprobs: list[float] = []
    cache = DynamicCache(config=network.config)
    with torch.inference_mode():
        for inputs, targets in zip(*(t.split(CHUNK_TOKENS, 1) for t in (tokens[:, :-1], tokens[:, 1:])), strict=True):
            # By position: the cache's keyword differs between versions of transformers, and unknown ones are ignored.
            logits = network(inputs, None, None, cache, use_cache=True).logits
            logprobs += logits.float().log_softmax(-1).gather(-1, targets[..., None]).flatten().tolist()
    return logprobs


def served_logprobs(port: int, ids: list[int], model: str | None = None) -> list[float]:
    """The logprob of each token but the first, from the server on this port of this machine.

    Unless a model or an adapter is named, it is the server's first model's.
    """

    def call(method: str, path: str, body: str | None = None) -> Any:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{path} gave HTTP {reply.status}: {reply.read().decode()}")
            return json.load(reply)

    model = model or call("GET", "/v1/models")["data"][0]["id"]
    request = {"model": model, "prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    choice = call("POST", "/v1/completions", json.dumps(request))["choices"][0]
    logprobs: list[float] = choice["logprobs"]["token_logprobs"][1:-1]
    if len(logprobs) != len(ids) - 1 or not all(value is not None and math.isfinite(value) for value in logprobs):
        raise RuntimeError(f"expected {len(ids) - 1} finite logprobs, got {len(logprobs)}: {logprobs[:8]}...")
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a checkpoint folder or a hub name")
    parser.add_argument("--ports", type=int, nargs="+", default=[8000], help="servers of that model on this machine")
    parser.add_argument("--tokens", type=int, default=1024, help="the prompt's length (default 1024)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score, in place of random ids")
    parser.add_argument("--seed", type=int, default=0, help="picks the random ids")
    args = parser.parse_args()
    if args.text:
        try:
            text = args.text.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            parser.error(f"cannot read {args.text} as UTF-8: {error}")
        ids = text_ids(args.model, text, args.tokens)
    else:
        ids = random_ids(len(AutoTokenizer.from_pretrained(args.model)), args.tokens, args.seed)
    if len(ids) < 2:
        parser.error(f"scoring needs at least 2 tokens, and the prompt has {len(ids)}")

    logging.disable_progress_bar()
    reference = Reference(args.model, ids)
    print(f"transformers in bf16, {len(ids)} tokens: {reference.bf16}", flush=True)
    passed = 0
    for port in args.ports:
        try:
            comparison = reference.compare(port)
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            print(f"port {port}: {error}", flush=True)
            continue
        print(f"port {port}: {comparison}", flush=True)
        passed += comparison.passes
    sys.exit(passed < len(args.ports))


if __name__ == "__main__":
    main()
