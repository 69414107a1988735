#!/usr/bin/env python3
"""Time sleep, wake-up and weight updates on a GPU that nothing else uses, and check that PyTorch can take its memory.

It fails if a reply changes on the way.

    sleep.py models/qwen3-8b --ram-disk /dev/shm
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import torch

from run import serving

GIB = 1 << 30


def post(url: str, **body: Any) -> Any:
    return json.load(urllib.request.urlopen(url, json.dumps(body).encode()))


def used_gib() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ram-disk", default="/dev/shm", help="default: %(default)s")
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    args = parser.parse_args()
    with (
        serving([args.binary, "serve", str(args.model), "--enable-sleep-mode"]) as url,
        tempfile.TemporaryDirectory(dir=args.ram_disk) as folder,
    ):

        def timed(route: str, **body: Any) -> None:
            start = time.monotonic()
            post(url + route, **body)
            print(f"{route}: {time.monotonic() - start:.2f} s, then {used_gib():.2f} GiB in use", flush=True)

        def reply() -> Any:
            prompt = list(range(1000, 3000))
            return post(f"{url}/v1/completions", prompt=prompt, seed=1, logprobs=1)["choices"][0]["logprobs"]

        replies = [reply()]
        shutil.copytree(args.model, folder, dirs_exist_ok=True)
        # The first sleep pins the host buffer. An update makes each later one copy the weights out again.
        for level in (1, 1, 1, 2):
            timed(f"/sleep?level={level}")
            timed("/wake_up")
            replies.append(reply())
            timed("/update_weights_from_disk", model_path=folder)
            replies.append(reply())

        timed("/sleep?level=2")
        taken = torch.zeros(torch.cuda.mem_get_info()[0] - GIB // 8, dtype=torch.uint8, device="cuda")
        print(f"PyTorch took {len(taken) / GIB:.2f} of {torch.cuda.mem_get_info()[1] / GIB:.2f} GiB")
        try:
            post(f"{url}/wake_up")
            sys.exit("it woke up without memory")
        except urllib.error.HTTPError as error:
            print(f"/wake_up meanwhile: {error.code} {json.load(error)['error']['message']}")
        del taken
        torch.cuda.empty_cache()
        timed("/wake_up")
        if any(other != replies[0] for other in [*replies, reply()]):
            sys.exit("a reply changed")


if __name__ == "__main__":
    main()
