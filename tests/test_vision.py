"""Idefics3 and SmolVLM against transformers."""

import base64

import numpy
import openai
import pytest
import torch

import media_checkpoints
from accuracy import MEAN_RATIO
from pictures import PHOTOGRAPH, ask, logprobs, png, reference

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    with serve(media_checkpoints.idefics3(tmp_path_factory.mktemp("idefics3"))) as server:
        yield server


@pytest.mark.parametrize(
    "parts", [[png(300, 200), "What?"], ["Is", png(1, 1), "like", png(30, 290), png(64, 64)]], ids=len
)
def test_logprobs_match_transformers(server, parts):
    reply = ask(server, parts, temperature=1, seed=1, max_tokens=100, ignore_eos=True, bad_words=["<image>"])
    exact, bf16 = (reference(server.model, parts, reply, dtype)[1] for dtype in [torch.float32, torch.bfloat16])
    ours, theirs = (abs(scores - exact).mean() for scores in [numpy.array(logprobs(reply)), bf16])
    print(f"off by {ours:.4f}, and transformers' bf16 by {theirs:.4f}")
    assert ours <= MEAN_RATIO * theirs


def test_the_cache_knows_a_picture_by_its_content(server):
    def run(picture, **fields):
        reply = ask(server, [picture, "And this one?"], **fields)
        return (
            logprobs(reply),
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            reply["usage"]["prompt_tokens"],
        )

    first, other, again, salted = run(png(90, 91)), run(png(91, 92)), run(png(90, 91)), run(png(90, 91), cache_salt="a")
    assert first[0] == again[0] == salted[0] != other[0]
    assert [other[1], again[1], salted[1]] == [0, (first[2] - 1) // 16 * 16, 0] and other[2] == first[2]


def test_each_key_has_its_own_cache_of_pictures_and_the_flag_limits_their_count(server, serve):
    url = f"data:image/png;base64,{base64.b64encode(png(90, 91)).decode()}"
    picture = {"type": "image_url", "image_url": {"url": url}}
    with serve(server.model, "--api-key", "one", "two", "--limit-mm-per-prompt", '{"image": 1}') as locked:

        def is_encoded(key, count=1):
            before = locked.metric("stage_items_total")
            messages = [{"role": "user", "content": [picture] * count}]
            locked.client(key).chat.completions.create(model=locked.model, messages=messages, max_tokens=1)
            return locked.metric("stage_items_total") > before

        assert [is_encoded(key) for key in ["one", "two", "one", "two"]] == [True, True, False, False]
        with pytest.raises(openai.BadRequestError, match="the limit is 1 pictures"):
            is_encoded("one", count=2)


@pytest.mark.hub
def test_smolvlm_describes_a_photograph_as_transformers_does(serve):
    parts = [PHOTOGRAPH.read_bytes(), "Describe this picture in one sentence."]
    with serve(SMOLVLM) as server:
        reply = ask(server, parts)
    every, chosen = reference(SMOLVLM, parts, reply, torch.float32)
    text, error = reply["choices"][0]["message"]["content"], abs(numpy.array(logprobs(reply)) - chosen)
    print(f"{text!r}: logprobs are off by {error.mean():.4f}, and at most {error.max():.4f}")
    assert "flower" in text and every.argmax(-1).tolist() == reply["choices"][0]["token_ids"]
    # Transformers' own bf16 is off by about 0.03 on the text model that this one is built on.
    assert error.mean() < 0.03
