#!/usr/bin/env python3
"""Measure speculative decoding on real text: the same requests with and without drafts, in alternating runs.

It fails if any token or logprob differs.  Speeds count whole requests, prompts included.
The time that a draft adds, in plain steps, is the share of drafts that must be accepted to break even.

    drafts.py HuggingFaceTB/SmolLM2-360M-Instruct edit quote prose crowd
    drafts.py HuggingFaceTB/SmolLM2-1.7B-Instruct prose code --config '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}'
"""

import argparse
import json
import shlex
import sys
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from run import NO_DRAFTS, alternating, serving

FUNCTION = '''def total_price(items, discount, tax_rate):
    """Return the price of a basket, after its discount and with tax."""
    if not 0 <= discount <= 1:
        raise ValueError("the discount must be between 0 and 1")
    total = 0
    for item in items:
        if item["quantity"] < 0:
            raise ValueError("a quantity cannot be negative")
        total += item["price"] * item["quantity"]
    discounted = total * (1 - discount)
    return round(discounted * (1 + tax_rate), 2)
'''
CLAUSE = " ".join(
    (Path(__file__).parents[1] / "LICENSE").read_text().split("2. Grant of Copyright License.")[1].split()[:56]
)
TOPICS = [
    "a lighthouse",
    "the first frost",
    "a night train",
    "an old map",
    "a market day",
    "a flooded mine",
    "bees",
    "the moon",
]
FORMS = ["a short story", "a diary entry", "a letter", "an essay", "a speech", "a fable", "a news report", "a review"]
JOBS = [
    "merges two sorted lists",
    "tests for a prime",
    "turns a Roman numeral into an integer, with subtraction",
    "tells whether a text is a palindrome",
    "checks a text for balanced brackets",
    "converts Celsius to Fahrenheit",
    "counts a sentence's vowels",
    "applies a Caesar cipher",
]
ESSAYS = [f"Write {form} about {topic}." for form, topic in zip(FORMS, TOPICS, strict=True)]
PROGRAMS = [f"Write a Python function that {job}." for job in JOBS]


@dataclass(frozen=True)
class Task:
    prompts: list[str]
    max_tokens: int
    is_sent_together: bool = False
    fields: dict[str, Any] = field(default_factory=dict)


TASKS = {
    "edit": Task(
        [
            f"```python\n{FUNCTION}```\n\n{change} Reply with the whole function."
            for change in ["Rename `items` to `basket`.", "Round to 4 digits in place of 2.", "Add type hints."]
        ],
        130,
    ),
    "quote": Task([f"Repeat this text exactly:\n\n{CLAUSE}"], 80),
    "code": Task(PROGRAMS[:2], 100),
    "prose": Task(ESSAYS[:3], 130),
    "programs": Task(PROGRAMS, 130),
    "essays": Task(ESSAYS, 130),
    "crowd": Task([f"Write {form} about {topic}." for form in FORMS for topic in TOPICS], 48, is_sent_together=True),
    # The shared noise chooses between two tokens, so even a head with random weights is mostly right. Only its costs
    # mean anything.
    "coin": Task(
        ["Toss a coin."], 512, fields={"temperature": 6, "logit_bias": {"64": 100, "65": 100}, "ignore_eos": True}
    ),
}


def counters(url: str) -> list[float]:
    """Steps with drafts, draft tokens, and accepted ones."""
    lines = urllib.request.urlopen(f"{url}/metrics").read().decode().splitlines()
    names = [f"vllm:spec_decode_num_{kind}_total" for kind in ("drafts", "draft_tokens", "accepted_tokens")]
    return [float(line.split()[-1]) for name in names for line in lines if line.startswith(name)]


def attempt(url: str, task: Task, args: argparse.Namespace) -> tuple[float, list[Any]]:
    """Tokens a second, and every token with its logprob."""

    def ask(prompt: str) -> Any:
        body = {"model": args.model, "messages": [{"role": "user", "content": prompt}], "max_tokens": task.max_tokens}
        body |= {"temperature": args.temperature, "seed": 1, "logprobs": True, "cache_salt": uuid.uuid4().hex}
        body |= task.fields
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        return json.load(urllib.request.urlopen(request))["choices"][0]["logprobs"]["content"]

    start = time.monotonic()
    with ThreadPoolExecutor(len(task.prompts) if task.is_sent_together else 1) as pool:
        replies = list(pool.map(ask, task.prompts))
    return sum(map(len, replies)) / (time.monotonic() - start), replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--config", default='{"method": "ngram"}', help="the --speculative-config (%(default)s)")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many (3)")
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags to serve with, as --flags='--a 1'")
    args = parser.parse_args()
    command = [args.binary, "serve", args.model, *args.flags]
    sides = [command + NO_DRAFTS, [*command, "--speculative-config", args.config]]
    for task in args.tasks:
        speeds: list[list[float]] = [[], []]
        replies = []
        # A shared machine drifts, and two processes differ, so each run has a new one.
        for side in alternating(args.runs):
            with serving(sides[side]) as url:
                speed, reply = attempt(url, TASKS[task], args)
                speeds[side].append(speed)
                replies.append(reply)
                if side:
                    steps, drafted, accepted = counters(url)
        if any(reply != replies[0] for reply in replies):
            sys.exit(f"{task}: the replies differ")
        ratios = sorted(on / off for off, on in zip(*speeds, strict=True))
        print(f"{task}: {median(speeds[0]):.1f} tok/s plain, {median(speeds[1]):.1f} with drafts,", end=" ")
        print(f"{median(ratios):.3f} times ({ratios[0]:.2f} to {ratios[-1]:.2f});", end=" ")
        tokens = sum(map(len, replies[0]))
        print(f"{accepted:.0f} of {drafted:.0f} drafts accepted in {tokens} tokens", flush=True)
        if drafted and not TASKS[task].is_sent_together:
            # In plain steps: the run's time, less one for each step that it took.
            extra = tokens / median(ratios) - (tokens - accepted)
            print(f"  a step with {drafted / steps:.1f} drafts costs {1 + extra / steps:.2f} plain steps;", end=" ")
            print(f"{accepted / drafted:.0%} are accepted, and {extra / drafted:.0%} would break even", flush=True)


if __name__ == "__main__":
    main()
