#!/usr/bin/env python3
"""Check and time the Python package beside PyTorch, on a device that nothing else uses.

It compares `LLM.generate` with the server, for bits and for speed, times updates from tensors on the device, and
checks that memory comes back. It fails if a check does, and needs aiohttp, safetensors and torch.

    library.py models/qwen3-8b
"""

import argparse
import contextlib
import json
import random
import resource
import statistics
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import load
from run import serving
from tokmill import LLM, SamplingParams

GIB = 1 << 30
# What may stay after a close: the driver's context grows with the kernels that it has run.
LEFT_GIB = 0.5
PROBE = list(range(1000, 1200))
SAMPLED: dict[str, Any] = {"seed": 1, "logprobs": 0, "max_tokens": 32, "ignore_eos": True}

failures: list[str] = []


def check(claim: str, holds: bool) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        failures.append(claim)


def used_gib(device: str) -> float:
    if device == "cpu":
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / GIB
    free, total = torch.cuda.mem_get_info()
    return float(total - free) / GIB


def probe(llm: LLM) -> list[float]:
    (choice,) = llm.generate(PROBE, SamplingParams(**SAMPLED), use_tqdm=False)[0].outputs
    return [entries[token].logprob for token, entries in zip(choice.token_ids, choice.logprobs or [], strict=True)]


def measure_server(model: Path, platform: str, workload: load.Workload) -> tuple[list[float], float]:
    """The logprobs of its reply to the probe, and its tokens a second."""
    with serving([sys.executable, "-m", "tokmill", "serve", str(model), "--platform", platform]) as url:
        neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
        body = json.dumps({"prompt": PROBE} | neutral | SAMPLED).encode()
        reply = json.load(urllib.request.urlopen(f"{url}/v1/completions", body))
        load.run(url, str(model), load.warm_up(workload), "warm")
        figures = load.summarize(workload, load.run(url, str(model), workload, "timed"))
    return reply["choices"][0]["logprobs"]["token_logprobs"], figures["output_tok_s"]


def generate_rate(llm: LLM, workload: load.Workload, seed: str) -> float:
    """For one call with the prompts that the server's clients send."""
    clients = [random.Random(f"{seed}/{index}") for index in range(workload.clients)]
    prompts = [rng.choices(load.TOKEN_IDS, k=workload.prompt) for _ in range(workload.rounds) for rng in clients]
    start = time.monotonic()
    outputs = llm.generate(prompts, SamplingParams(max_tokens=workload.output, ignore_eos=True), use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.monotonic() - start)


@contextlib.contextmanager
def busy_stream(device: str) -> Iterator[None]:
    """PyTorch's work in the block waits behind a long kernel, on a stream of its own."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        yield


def time_updates(llm: LLM, tensors: dict[str, Any], kind: str) -> None:
    seconds = []
    for _ in range(6):
        start = time.monotonic()
        llm.update_weights(tensors)
        seconds.append(time.monotonic() - start)
    size = sum(tensor.nbytes for tensor in tensors.values()) / GIB
    print(
        f"update from {size:.1f} GiB of {kind}: first {seconds[0]:.3f} s, then {statistics.median(seconds[1:]):.3f} s"
    )


def check_updates(llm: LLM, model: Path, device: str, expected: list[float]) -> None:
    files = sorted(model.glob("*.safetensors"))
    tensors = {name: tensor for file in files for name, tensor in load_file(file, device).items()}
    # Powers of two undo each other exactly.
    torch._foreach_mul_(list(tensors.values()), 0.5)
    llm.update_weights(tensors)
    check("other weights give other logprobs", probe(llm) != expected)
    with busy_stream(device):
        torch._foreach_mul_(list(tensors.values()), 2.0)
        llm.update_weights(tensors)
    check("an update waits for the work that writes its tensors", probe(llm) == expected)
    time_updates(llm, tensors, "bf16")
    check("after an update, logprobs are those of a fresh load", probe(llm) == expected)

    name = max(tensors, key=lambda name: tensors[name].numel())
    spoilt = tensors[name].clone()
    spoilt.view(-1)[-1] = torch.nan
    try:
        llm.update_weights(tensors | {name: spoilt})
        check("NaN is refused", False)
    except ValueError as error:
        llm.reset_prefix_cache()
        check(f"NaN is refused, and the old weights serve ({error})", probe(llm) == expected)

    llm.sleep(level=2)
    for name in tensors:
        tensors[name] = tensors[name].float()
    torch.cuda.empty_cache()
    llm.update_weights(tensors)
    llm.wake_up()
    time_updates(llm, tensors, "f32")
    # The CPU has other kernels for weights in f32.
    if device == "cuda":
        check("the same values in f32 give the same logprobs", probe(llm) == expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder of safetensors files in bf16")
    parser.add_argument("--platform", default="cuda", choices=["cuda", "cpu"], help="default: %(default)s")
    parser.add_argument("--workload", default="chat256", choices=load.WORKLOADS, help="default: %(default)s")
    args = parser.parse_args()
    device, workload = args.platform, load.WORKLOADS[args.workload]
    expected, server_rate = measure_server(args.model, device, workload)
    print(f"server: {server_rate:.0f} tok/s", flush=True)

    before, start = used_gib(device), time.monotonic()
    with LLM(args.model, platform=device) as llm:
        print(f"loaded in {time.monotonic() - start:.2f} s; in use: {before:.2f} -> {used_gib(device):.2f} GiB")
        check("logprobs are the server's", probe(llm) == expected)
        generate_rate(llm, load.warm_up(workload), "warm")
        rate = generate_rate(llm, workload, "timed")
        print(f"generate: {rate:.0f} tok/s, {rate / server_rate:.3f} times the server's", flush=True)
    check(f"after close, {used_gib(device):.2f} GiB are in use", used_gib(device) < before + LEFT_GIB)

    llm = LLM(args.model, platform=device, enable_sleep_mode=True, gpu_memory_utilization=0.3, max_model_len=2048)
    check_updates(llm, args.model, device, expected)
    del llm
    torch.cuda.empty_cache()
    check(f"after a drop, {used_gib(device):.2f} GiB are in use", used_gib(device) < before + LEFT_GIB)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
