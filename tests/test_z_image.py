"""Z-Image against diffusers, on small random checkpoints and from the same noise."""

import urllib.error
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from diffusers import ZImagePipeline

import media_checkpoints
from accuracy import MEAN_RATIO
from media import paint, pixels

FLAGS = ["--max-generated-image-size", 256 * 256]
FOX = {"prompt": "A fox, à l'aube", "size": "96x48", "num_inference_steps": 4, "guidance_scale": 0, "seed": 7}
GUIDED = FOX | {"size": "128x64", "guidance_scale": 2.5, "negative_prompt": "blurred " * 80, "num_inference_steps": 3}
# That negative prompt is too long, and diffusers cuts it.
GUIDED["truncate_prompt_tokens"] = -1


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    with serve(media_checkpoints.z_image(tmp_path_factory.mktemp("z-image")), *FLAGS) as server:
        yield server


def reference(folder, dtype, size, seed, truncate_prompt_tokens=None, **settings):
    pipeline, (width, height) = ZImagePipeline.from_pretrained(folder, dtype=dtype), map(int, size.split("x"))
    pipeline.set_progress_bar_config(disable=True)
    latents = media_checkpoints.noise(seed, width, height)
    return 255 * pipeline(width=width, height=height, latents=latents, output_type="np", **settings).images[0]


def check(server, request):
    """As for logprobs, the yardstick is the library's own error in bf16."""
    exact, bf16 = (reference(server.model, dtype, **request) for dtype in [torch.float32, torch.bfloat16])
    ours, theirs = (abs(picture - exact).mean() for picture in [pixels(paint(server.url, **request)[0]), bf16.round()])
    print(f"off by {ours:.2f} levels, and diffusers' bf16 by {theirs:.2f}, of a spread of {exact.std():.0f}")
    assert ours <= MEAN_RATIO * theirs < exact.std() / 8


@pytest.mark.parametrize("request_", [FOX, GUIDED, FOX | {"size": "16x16", "prompt": "x", "num_inference_steps": 1}])
def test_a_picture_matches_diffusers(server, request_):
    check(server, request_)


def test_the_other_settings_of_a_checkpoint_match_too(serve, tmp_path):
    others = {"transformer": {"qk_norm": False}, "scheduler": {"use_dynamic_shifting": True}}
    vae = {"use_post_quant_conv": True, "block_out_channels": [32, 32, 32, 64]}
    with serve(media_checkpoints.z_image(tmp_path, vae=vae, **others), *FLAGS) as server:
        check(server, FOX)


def denoiser(server):
    return numpy.array([server.metric(f"stage_{name}_total", "denoiser") for name in ["passes", "items"]])


def test_a_picture_has_the_same_bits_whoever_joins_and_leaves_its_batch(server):
    requests = [
        FOX | {"num_inference_steps": 60},
        GUIDED,
        FOX | {"seed": 8},
        FOX | {"size": "32x64", "prompt": "An owl"},
    ]
    alone, before = [paint(server.url, **request) for request in requests], denoiser(server)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda request: paint(server.url, **request), requests)) == alone
    passes, items = denoiser(server) - before
    assert items == 60 + 2 * 3 + 4 + 4 and passes < 60 + 3 + 4 + 4
    assert len({picture for [picture] in alone}) == len(requests)


@pytest.mark.parametrize(
    ("field", "value", "says"),
    [("size", "100x96", "multiple of 16"), ("size", "272x256", "65536"), ("num_inference_steps", 0, "from 1 to")],
)
def test_what_cannot_be_painted_is_refused(server, field, value, says):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        paint(server.url, **FOX | {field: value})
    assert refusal.value.code == 400 and says in refusal.value.read().decode()
