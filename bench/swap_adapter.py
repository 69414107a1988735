#!/usr/bin/env python3
"""Time the swap of a LoRA adapter: from the request that replaces it until the first token that the new weights give.

It fails if an adapter's reply depends on the swaps before it.

    swap_adapter.py models/qwen3-8b models/qwen3-8b-adapters
"""

import argparse
import json
import statistics
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from load import ADAPTERS
from run import serving


def post(url: str, **body: Any) -> bytes:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        return bytes(reply.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("adapters", type=Path, help="what make_adapters.py wrote")
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    args = parser.parse_args()
    flags = ["--enable-lora", "--allow-runtime-lora-updating"]
    reads, swaps = [], []
    replies: dict[str, Any] = {}
    with serving([args.binary, "serve", str(args.model), *flags]) as url:
        # There are more adapters than slots, so each is copied to the device again.
        for name in 2 * ADAPTERS:
            start = time.monotonic()
            post(
                f"{url}/v1/load_lora_adapter",
                lora_name="policy",
                lora_path=str(args.adapters / name),
                load_inplace=True,
            )
            reads.append(1e3 * (time.monotonic() - start))
            reply = post(f"{url}/v1/completions", model="policy", prompt=[1], max_tokens=1, seed=1, logprobs=1)
            swaps.append(1e3 * (time.monotonic() - start))
            logprobs = json.loads(reply)["choices"][0]["logprobs"]
            if replies.setdefault(name, logprobs) != logprobs:
                sys.exit(f"{name} gave another reply the second time")
    print(f"a swap takes {statistics.median(swaps):.0f} ms at the median, and {max(swaps):.0f} ms at most")
    print(f"reading the files takes {statistics.median(reads):.0f} ms of that")


if __name__ == "__main__":
    main()
