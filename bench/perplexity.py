#!/usr/bin/env python3
"""Print a model's perplexity on a text, scored as `llama-perplexity -c 512 --chunks N` scores it.

The text is cut into chunks of 512 tokens, and in each, the tokens after the first 257 are scored.

    perplexity.py smollm2-360m-q8_0.gguf genesis.txt --chunks 8
"""

import argparse
import json
import math
import shlex
import urllib.request
from pathlib import Path
from statistics import fmean
from typing import Any

from run import serving

CHUNK = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--binary", default="target/release/tokmill", help="default: %(default)s")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags to serve with, as --flags='--a 1'")
    args = parser.parse_args()
    with serving([args.binary, "serve", args.model, *args.flags]) as url:

        def post(route: str, **body: Any) -> Any:
            return json.load(urllib.request.urlopen(url + route, json.dumps(body).encode()))

        tokens = post("/tokenize", prompt=args.text.read_text(encoding="utf-8-sig"))["tokens"]
        if len(tokens) < args.chunks * CHUNK:
            raise SystemExit(f"the text has {len(tokens)} tokens, too few for {args.chunks} chunks")
        # Each chunk starts with the BOS, if the tokenizer adds one.
        bos = post("/tokenize", prompt="")["tokens"]
        logprobs = []
        for start in range(0, args.chunks * CHUNK, CHUNK):
            chunk = bos + tokens[start + len(bos) : start + CHUNK]
            scores = post("/v1/completions", prompt=chunk, max_tokens=0, prompt_logprobs=0)["choices"][0]
            logprobs += [
                scores["prompt_logprobs"][at][str(chunk[at])]["logprob"] for at in range(CHUNK // 2 + 1, CHUNK)
            ]
    print(f"{args.model}: perplexity {math.exp(-fmean(logprobs)):.4f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
