"""Writes the files in this folder. It needs ffmpeg, Pillow 13, torchvision and transformers."""

import json
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from transformers import (
    Gemma3ImageProcessor,
    Gemma4ImageProcessor,
    Idefics3ImageProcessorPil,
    Qwen2VLImageProcessor,
    WhisperFeatureExtractor,
)

HERE = Path(__file__).parent
TONE = "aevalsrc=0.6*sin(2*PI*440*t)|0.2*sin(2*PI*440*t):s=22050:d=0.2"


def pictures() -> None:
    quarters = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
    flag = Image.fromarray(quarters.repeat(8, 0).repeat(16, 1))
    exif = Image.Exif()
    exif[0x112] = 6
    for kind in ["png", "jpg", "webp"]:
        flag.rotate(90, expand=True).save(HERE / f"turned.{kind}", exif=exif, lossless=True, quality=95, subsampling=0)
    flag.convert("CMYK").save(HERE / "cmyk.jpg", quality=95)
    flag.save(HERE / "progressive.jpg", quality=95, progressive=True, subsampling=0)
    flag.quantize(4).save(HERE / "palette.png")
    for kind in ["png", "webp"]:
        flag.save(HERE / f"animated.{kind}", save_all=True, append_images=[ImageOps.invert(flag)], lossless=True)


def sounds() -> None:
    for name, options in {
        "tagged.mp3": "-b:a 64k -metadata title=Tone",
        "tone.flac": "-sample_fmt s16 -metadata_header_padding 0",
        "tone.ogg": "-c:a libvorbis -q:a 6",
        "aac.m4a": "-b:a 192k -aac_pns 0 -aac_is 0",
        "alac.m4a": "-c:a alac -sample_fmt s16p",
        "extensible.wav": "-c:a pcm_s24le -ar 4000",
        "mulaw.wav": "-c:a pcm_mulaw -ar 4000",
        "opus.ogg": "-c:a libopus -b:a 96k",
        "opus.webm": "-c:a libopus -b:a 96k",
        "opus.mp4": "-c:a libopus -b:a 96k",
        # As a browser writes it, without lengths; and with 2 s left out after its first 0.1 s.
        "live.webm": "-c:a libopus -b:a 96k -live 1 -cluster_time_limit 50",
        "paused.webm": "-c:a libopus -b:a 6k -bsf:a setts=ts=TS+gte(N\\,5)*2000",
        "long.webm": "-af aloop=14:4410 -ac 1 -c:a libopus -b:a 6k -frame_duration 60",
        "long.mp3": "-af aloop=14:4410 -ar 8000 -ac 1 -b:a 8k",
        "long.ogg": "-af aloop=14:4410 -ar 8000 -ac 1 -c:a libvorbis -page_duration 400000",
        # Its first frames are its largest, and it has no header to give its length.
        "headless.mp3": "-af apad=whole_dur=2 -q:a 4 -write_xing 0",
    }.items():
        command = f"ffmpeg -v error -y -f lavfi -i {TONE} -bitexact {options}"
        subprocess.run([*command.split(), HERE / name], check=True)


def noise(width: int, height: int) -> Image.Image:
    at = np.arange(width * height * 3)
    return Image.fromarray((at * at % 251).astype(np.uint8).reshape(height, width, 3))


def checksum(levels: np.ndarray) -> int:
    return int(levels.astype(np.int64).ravel() @ np.arange(1, levels.size + 1))


def scalings() -> list[dict[str, object]]:
    cases: list[dict[str, object]] = []
    sizes = [(1, 1), (37, 23), (80, 112), (200, 150), (64, 64), (400, 2), (5, 700), (96, 131), (641, 480)]
    for width, height in sizes:
        for pixels in [(4096, 16384), (1024, 2048), (65536, 1 << 24)]:
            size = {"shortest_edge": pixels[0], "longest_edge": pixels[1]}
            processor = Qwen2VLImageProcessor(size=size, patch_size=32, merge_size=1, temporal_patch_size=1)
            out = processor([noise(width, height)], do_rescale=False, do_normalize=False, return_tensors="np")
            _, rows, columns = out["image_grid_thw"][0].tolist()
            total = checksum(out["pixel_values"].reshape(rows, columns, 3, 32, 32).transpose(0, 3, 1, 4, 2))
            cases.append({"size": [width, height], "pixels": pixels, "scaled": [32 * columns, 32 * rows], "sum": total})
    return cases


def gemma_scalings() -> list[dict[str, object]]:
    cases: list[dict[str, object]] = []
    for width, height in [(1, 1), (37, 23), (96, 96), (96, 131), (120, 84), (400, 2), (5, 700), (641, 480)]:
        picture = noise(width, height)
        for side in [96, 896]:
            stretcher = Gemma3ImageProcessor(size={"height": side, "width": side})
            out = stretcher([picture], do_rescale=False, do_normalize=False, return_tensors="np")
            total = checksum(out["pixel_values"][0].transpose(1, 2, 0))
            cases.append({"size": [width, height], "scaled": [side, side], "sum": total})
        for tokens in [70, 280]:
            fitter = Gemma4ImageProcessor(patch_size=4, max_soft_tokens=tokens)
            out = fitter([picture], do_rescale=False, return_tensors="np")
            columns, rows = (out["image_position_ids"][0].max(0) + 1).tolist()
            patches = out["pixel_values"][0, : rows * columns].reshape(rows, columns, 4, 4, 3)
            total = checksum(patches.transpose(0, 2, 1, 3, 4))
            cases.append({"size": [width, height], "tokens": tokens, "scaled": [4 * columns, 4 * rows], "sum": total})
    return cases


def tilings() -> list[dict[str, object]]:
    cases: list[dict[str, object]] = []
    sizes = [(1, 1), (37, 23), (23, 37), (200, 150), (64, 64), (900, 2), (3, 700), (16, 9), (64, 128), (60, 128)]
    for width, height in sizes:
        for edge, splits in [(64, True), (50, True), (64, False), (None, True)]:
            processor = Idefics3ImageProcessorPil(
                do_resize=edge is not None,
                size={"longest_edge": edge or 1},
                max_image_size={"longest_edge": 16},
                do_image_splitting=splits,
            )
            out = processor([noise(width, height)], do_rescale=False, do_normalize=False, return_row_col_info=True)
            total = checksum(np.array(out["pixel_values"][0]).transpose(0, 2, 3, 1))
            grid = [out["rows"][0][0], out["cols"][0][0]]
            cases.append({"size": [width, height], "edge": edge, "splits": splits, "grid": grid, "sum": total})
    return cases


def mels() -> dict[int, list[float]]:
    at = np.arange(500)
    samples = ((at * at % 251) / 251 - 0.5).astype(np.float32)
    features = {
        bins: WhisperFeatureExtractor(bins)(samples, sampling_rate=16000, padding="longest") for bins in [80, 128]
    }
    return {bins: [round(float(x), 6) for x in out["input_features"][0].T.flat] for bins, out in features.items()}


pictures()
sounds()
(HERE / "tilings.json").write_text(json.dumps(tilings()) + "\n")
(HERE / "scalings.json").write_text(json.dumps(scalings()) + "\n")
(HERE / "gemma_scalings.json").write_text(json.dumps(gemma_scalings()) + "\n")
(HERE / "mels.json").write_text(json.dumps(mels()) + "\n")
