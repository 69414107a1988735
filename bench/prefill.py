#!/usr/bin/env python3
"""Time short requests among long prompts, and the scoring of several endings of one context.

It fails if a score differs from that of a cold cache.

    prefill.py models/qwen3-8b
    prefill.py http://127.0.0.1:8000 --only scoring
"""

import argparse
import json
import random
import secrets
import statistics
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from load import TOKEN_IDS
from run import NO_DRAFTS, serving

LONG_PROMPTS = 4
ENDINGS = 4
ENDING_TOKENS = 10
# As lm-eval asks for a loglikelihood.
SCORE = {"echo": True, "logprobs": 1}

Prompt = list[int]


def fresh(tokens: int) -> Prompt:
    return random.choices(TOKEN_IDS, k=tokens)


def complete(url: str, prompt: Prompt | list[Prompt], **more: Any) -> tuple[float, bytes]:
    """The seconds that one token took, and the reply. Parsing it is the client's time, so that is left out."""
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0} | more).encode()
    start = time.monotonic()
    with urllib.request.urlopen(f"{url}/v1/completions", body) as reply:
        data = reply.read()
    return time.monotonic() - start, data


def at_most(value: float, target: float) -> str:
    return f"{target} {'met' if value <= target else 'MISSED'}"


def long_prompts(url: str, tokens: int, short_tokens: int | None) -> tuple[list[float], list[float]]:
    """The seconds of each long prompt, and of the short requests that one client sends for as long as any is open."""
    prompts = [fresh(tokens) for _ in range(LONG_PROMPTS)]
    short = []
    with ThreadPoolExecutor(LONG_PROMPTS) as pool:
        replies = [pool.submit(complete, url, prompt) for prompt in prompts]
        while short_tokens and not all(reply.done() for reply in replies):
            # So that requests arrive at any moment of a step.
            time.sleep(random.uniform(0.02, 0.2))
            short.append(complete(url, fresh(short_tokens))[0])
        return sorted(reply.result()[0] for reply in replies), short


def fairness(url: str, args: argparse.Namespace) -> None:
    long_prompts(url, args.long // 6, args.short)
    alone, _ = long_prompts(url, args.long, None)
    shared, short = long_prompts(url, args.long, args.short)
    median, worst = 1e3 * statistics.median(short), 1e3 * max(short)
    print(f"first token of {len(short)} short requests: median {median:.0f} ms, at most {worst:.0f};", end=" ")
    print("target", at_most(worst, 250))
    for before, after in zip(alone, shared, strict=True):
        later = 100 * (after / before - 1)
        print(f"long prompt: {before:.2f} s alone, {after:.2f} s among them, {later:+.1f}%;", end=" ")
        print("target", at_most(later, 15))


def logprobs(replies: list[bytes]) -> list[Any]:
    return [choice["logprobs"] for reply in replies for choice in json.loads(reply)["choices"]]


def scoring(url: str, args: argparse.Namespace) -> None:
    def score(prompt: Prompt | list[Prompt]) -> bytes:
        return complete(url, prompt, **SCORE)[1]

    pool = ThreadPoolExecutor(ENDINGS)
    ways: dict[str, Callable[[list[Prompt]], list[bytes]]] = {
        "plain prefill": lambda prompts: [complete(url, prompts[0][: args.context])[1]],
        "one ending": lambda prompts: [score(prompts[0])],
        f"{ENDINGS} endings in one request": lambda prompts: [score(prompts)],
        f"{ENDINGS} endings in requests at once": lambda prompts: list(pool.map(score, prompts)),
        f"{ENDINGS} endings in requests in turn": lambda prompts: list(map(score, prompts)),
    }
    seconds = defaultdict(list)
    for run in range(1 + args.runs):
        for way, send in ways.items():
            context = fresh(args.context)
            prompts = [context + fresh(ENDING_TOKENS) for _ in range(ENDINGS)]
            start = time.monotonic()
            replies = send(prompts)
            # The first run is a warm-up, and checks the last ending's scores.
            if run > 0:
                seconds[way].append(time.monotonic() - start)
            elif len(scores := logprobs(replies)) == ENDINGS:
                _, cold = complete(url, prompts[-1], cache_salt=secrets.token_hex(), **SCORE)
                if scores[-1:] != logprobs([cold]):
                    sys.exit(f"{way}: the scores differ from those of a cold cache")
    plain = statistics.median(seconds["plain prefill"])
    for way, times in seconds.items():
        median = statistics.median(times)
        target = f"; target {at_most(median / plain, 1.6)}" if "endings" in way else ""
        print(f"{way}: {1e3 * median:.1f} ms, {median / plain:.2f} plain prefills{target}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a model to serve, or the URL of a running server")
    parser.add_argument("--only", choices=["fairness", "scoring"])
    parser.add_argument("--long", type=int, default=30_000, help="tokens in a long prompt; default: %(default)s")
    parser.add_argument("--short", type=int, default=200, help="tokens in a short prompt; default: %(default)s")
    parser.add_argument("--context", type=int, default=1500, help="tokens before the endings; default: %(default)s")
    parser.add_argument("--runs", type=int, default=7, help="of each way to score; default: %(default)s")
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    args = parser.parse_args()
    is_running = args.model.startswith("http://")
    with nullcontext(args.model) if is_running else serving([args.binary, "serve", args.model, *NO_DRAFTS]) as url:
        for measure in (scoring, fairness):
            if args.only in (None, measure.__name__):
                measure(url, args)


if __name__ == "__main__":
    main()
