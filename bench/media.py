#!/usr/bin/env python3
"""Time Whisper-small against transformers' pipeline, and Z-Image against diffusers, on one GPU.

Both sides read the same random weights, of the real model's shape, one after the other.

    media.py whisper z-image
"""

import argparse
import base64
import gc
import io
import json
import sys
import time
import urllib.request
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy
import torch
import transformers
from PIL import Image

import media_checkpoints as checkpoints
from run import free_port, pause, started

CLIENTS = 32
CLIPS = 4 * CLIENTS
# About what 30 s of brisk speech takes.
TOKENS = 96
PROMPT = "A red fox crosses a frozen river at dawn."
# Z-Image-Turbo's settings, and some with guidance.
PAINTINGS = [{"num_inference_steps": 9, "guidance_scale": 0.0}, {"num_inference_steps": 9, "guidance_scale": 4.0}]
RUNS = 3


def wav(samples: Any, rate: int = 16_000) -> bytes:
    """From 16-bit samples."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def post(url: str, body: bytes, kind: str) -> Any:
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": kind}), timeout=600) as reply:
        return json.load(reply)


def transcribe(url: str, file: bytes, task: str = "transcriptions", **fields: Any) -> Any:
    boundary = "tokmill-form-boundary"
    head = f"--{boundary}\r\nContent-Disposition: form-data; name="
    text = "".join(f'{head}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
    body = f'{text}{head}"file"; filename="clip.wav"\r\n\r\n'.encode() + file + f"\r\n--{boundary}--\r\n".encode()
    return post(f"{url}/v1/audio/{task}", body, f"multipart/form-data; boundary={boundary}")


def paint(url: str, **fields: Any) -> list[bytes]:
    reply = post(f"{url}/v1/images/generations", json.dumps(fields).encode(), "application/json")
    return [base64.b64decode(picture["b64_json"]) for picture in reply["data"]]


def pixels(png: bytes) -> Any:
    return numpy.asarray(Image.open(io.BytesIO(png)), numpy.float32)


@contextmanager
def serving(binary: str, folder: Path) -> Iterator[str]:
    """Gives the card to tokmill, and yields its URL."""
    gc.collect()
    torch.cuda.empty_cache()
    port, start = free_port(), time.monotonic()
    with started([binary, "serve", str(folder), "--port", str(port)], sys.stderr) as server:
        while True:
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                pause(server, start, 300)
        yield f"http://127.0.0.1:{port}"


def timed(work: Callable[[int], Any]) -> tuple[list[float], Any]:
    """The seconds of each run after a first one, and the last result.  `work` gets the run's number."""
    result, seconds = work(0), []
    for run in range(1, RUNS + 1):
        start = time.monotonic()
        result = work(run)
        seconds.append(round(time.monotonic() - start, 3))
    return seconds, result


def report(name: str, ours: list[float], theirs: list[float]) -> None:
    own, other = median(ours), median(theirs)
    print(f"{name}: {own} s against {other} s, {other / own:.2f} times; {ours} {theirs}")


def whisper(binary: str, folder: Path) -> None:
    checkpoints.whisper(folder, **checkpoints.WHISPER_SMALL)
    # No clip comes twice, so that nothing is cached.
    clips = numpy.random.default_rng(0).integers(-3000, 3000, (RUNS + 1, CLIPS, 30 * 16_000), numpy.int16)
    floats, files = clips.astype(numpy.float32) / 32768, [[wav(clip) for clip in run] for run in clips]
    pipeline = transformers.pipeline("automatic-speech-recognition", str(folder), device="cuda", dtype=torch.float16)
    settings = {"language": "en", "max_new_tokens": TOKENS, "num_beams": 1}
    theirs, wanted = timed(lambda run: pipeline(list(floats[run]), batch_size=CLIENTS, generate_kwargs=settings))
    # The pipeline spends much of its time on spectrograms, so the model is timed without them too.
    features = pipeline.feature_extractor(floats[0, :CLIENTS], sampling_rate=16_000, return_tensors="pt")
    batches = [features.input_features.half().cuda()] * (CLIPS // CLIENTS)
    bare, _ = timed(lambda _: [pipeline.model.generate(batch, **settings).cpu() for batch in batches])
    pipeline = None
    with serving(binary, folder) as url, ThreadPoolExecutor(CLIENTS) as pool:
        # One greedy attempt, as on the other side: with random weights, every window would be decoded six times.
        fields: dict[str, Any] = {"language": "en", "max_completion_tokens": TOKENS, "top_k": 1}
        ours, got = timed(lambda run: list(pool.map(lambda file: transcribe(url, file, **fields), files[run])))
    report(f"whisper, {CLIPS} clips", ours, theirs)
    report("  against generate() alone", ours, bare)
    words = [sum(len(reply["text"].split()) for reply in replies) for replies in [got, wanted]]
    print(f"whisper: {words[0]} words against {words[1]}")


def z_image(binary: str, folder: Path) -> None:
    with torch.device("cuda"):
        pipeline = checkpoints.z_image_pipeline(**checkpoints.Z_IMAGE)
    pipeline.save_pretrained(folder)
    latents = checkpoints.noise(1, 1024, 1024)

    def reference(painting: dict[str, Any]) -> Any:
        return pipeline(PROMPT, latents=latents, **painting).images[0]

    theirs = [timed(lambda _, it=painting: reference(it)) for painting in PAINTINGS]  # type: ignore[misc]
    pipeline = None
    with serving(binary, folder) as url:
        for painting, (seconds, wanted) in zip(PAINTINGS, theirs, strict=True):
            ours, got = timed(lambda _, it=painting: paint(url, prompt=PROMPT, seed=1, **it)[0])  # type: ignore[misc]
            report(f"z-image {painting}", ours, seconds)
            wanted = numpy.asarray(wanted, numpy.float32)
            print(
                f"  pixels differ by {abs(pixels(got) - wanted).mean():.2f} levels, of a spread of {wanted.std():.0f}"
            )


def main() -> None:
    benchmarks = {"whisper": whisper, "z-image": z_image}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    parser.add_argument("--binary", default="target/release/tokmill")
    parser.add_argument("--models", type=Path, default=Path("models"), help="where the checkpoints are written")
    args = parser.parse_args()
    for name in args.names:
        benchmarks[name](args.binary, args.models / name)


if __name__ == "__main__":
    main()
