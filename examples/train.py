#!/usr/bin/env python3
"""Reinforcement learning against a tokmill server that shares the trainer's device.

The toy reward is the share of a reply's characters that are the letter e.  Each round samples replies, puts the server
to sleep, takes one policy-gradient step, and hands the server the new weights.

    tokmill serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-sleep-mode &
    examples/train.py
"""

import argparse
import json
import tempfile
import urllib.request
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["Once upon a time", "I think that"]
REPLIES, REPLY_TOKENS = 16, 8


def post(url: str, **body: Any) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def sample(url: str, prompt: list[int], seed: int) -> list[dict[str, Any]]:
    settings = {"temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    reply = post(f"{url}/v1/completions", prompt=prompt, n=REPLIES, max_tokens=REPLY_TOKENS, seed=seed, **settings)
    return list(reply["choices"])


def reward(choice: dict[str, Any]) -> float:
    return float(choice["text"].count("e") / max(len(choice["text"]), 1))


def loss(model: Any, prompt: list[int], choices: list[dict[str, Any]]) -> torch.Tensor:
    """Each reply is judged against the others to its prompt, and weighted for the gap between trainer and server."""
    tokens = torch.tensor([prompt + choice["token_ids"] for choice in choices], device=model.device)
    sampled = torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices], device=model.device)
    rewards = torch.tensor([reward(choice) for choice in choices], device=model.device)
    logits = model(tokens[:, :-1], logits_to_keep=REPLY_TOKENS).logits
    logprobs = -torch.nn.functional.cross_entropy(logits.mT, tokens[:, -REPLY_TOKENS:], reduction="none")
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    return -((logprobs - sampled).exp().clamp(max=2) * advantages[:, None]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one that is served")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--folder", help="where the weights are handed over; a RAM disk such as /dev/shm is fastest")
    args = parser.parse_args()
    prompts = AutoTokenizer.from_pretrained(args.model)(PROMPTS).input_ids
    post(f"{args.url}/sleep?level=1")
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5, fused=True)

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for number in range(args.rounds):
            post(f"{args.url}/wake_up")
            groups = [sample(args.url, prompt, seed=number * REPLIES) for prompt in prompts]
            mean = sum(reward(choice) for group in groups for choice in group) / (REPLIES * len(groups))
            first = groups[0][0]
            print(f"weights {first['weight_versions'][0]['version']}: reward {mean:.3f} {first['text']!r}", flush=True)

            post(f"{args.url}/sleep?level=2")
            for prompt, group in zip(prompts, groups, strict=True):
                torch.autograd.backward(loss(model, prompt, group))
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.empty_cache()
            model.save_pretrained(folder)
            post(f"{args.url}/update_weights_from_disk", model_path=folder)
    post(f"{args.url}/wake_up")


if __name__ == "__main__":
    main()
