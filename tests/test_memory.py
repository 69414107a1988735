"""Small files that take much memory to decode, several at once: the server grows by less than 256 MB."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from PIL import Image

import media_checkpoints
from media import transcribe, wav


def growth(server, request, clients):
    """Of the server's peak resident memory, in bytes, while all the clients make the request."""
    process = Path(f"/proc/{server.process.pid}")

    def peak():
        return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    (process / "clear_refs").write_text("5")
    before = peak()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(request, range(clients)))
    print(f"it grew by {(peak() - before) / 1e6:.0f} MB")
    return peak() - before


def test_flat_pictures_are_decoded_in_turn(serve, tmp_path):
    file = io.BytesIO()
    Image.new("RGB", (7000, 6000)).save(file, "png")
    part = {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"}}
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
    with serve(media_checkpoints.idefics3(tmp_path)) as server:
        assert growth(server, lambda it: server.post("/v1/chat/completions", cache_salt=str(it), **body), 2) < 256e6


def test_sounds_at_a_rate_that_needs_long_transforms_are_resampled_in_turn(serve, tmp_path):
    file = wav(numpy.zeros(100, numpy.int16), 383_999)
    with serve(media_checkpoints.whisper(tmp_path)) as server:
        assert growth(server, lambda _: transcribe(server.url, file, max_completion_tokens=1), 8) < 256e6
