"""Asks a server about pictures, and transformers about the same reply."""

import base64
import io
import urllib.error
from pathlib import Path

import numpy
import pytest
import sklearn
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from accuracy import LARGEST_RATIO, MEAN_RATIO

# A dahlia, by vultilion on Flickr (CC BY 2.0), which scikit-learn ships.
PHOTOGRAPH = Path(sklearn.__file__).parent / "datasets/images/flower.jpg"


def png(width, height):
    file = io.BytesIO()
    Image.open(PHOTOGRAPH).crop((200, 100, 200 + width, 100 + height)).save(file, "png")
    return file.getvalue()


def ask(server, parts, earlier=(), **fields):
    """A part is a text, or the file of a picture."""

    def part(it):
        url = isinstance(it, bytes) and f"data:image/png;base64,{base64.b64encode(it).decode()}"
        return {"type": "image_url", "image_url": {"url": url}} if url else {"type": "text", "text": it}

    messages = [*earlier, {"role": "user", "content": [part(it) for it in parts]}]
    fields = {"temperature": 0, "logprobs": True, "return_token_ids": True, "max_tokens": 30} | fields
    return server.post("/v1/chat/completions", messages=messages, **fields)


def logprobs(reply):
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


def processed(model, parts):
    """What transformers' processor makes of the message."""
    processor = AutoProcessor.from_pretrained(model)
    content = [{"type": "image"} if isinstance(it, bytes) else {"type": "text", "text": it} for it in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [Image.open(io.BytesIO(it)) for it in parts if isinstance(it, bytes)]
    return processor(text=text, images=pictures, return_tensors="pt")


@torch.no_grad()
def reference(model, parts, reply, dtype):
    """Transformers' logprobs of every token, at each position of the reply. Its prompt must be the reply's."""
    inputs, tokens = processed(model, parts), reply["choices"][0]["token_ids"]
    assert inputs.input_ids[0].tolist() == reply["prompt_token_ids"]
    ids = torch.tensor([reply["prompt_token_ids"] + tokens[:-1]])
    model = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    seen = {"pixel_values": inputs.pixel_values.to(dtype)}
    seen |= {key: inputs[key] for key in ["image_grid_thw", "image_position_ids"] if key in inputs}
    for key in {"mm_token_type_ids", "token_type_ids"} & set(inputs):
        seen[key] = torch.nn.functional.pad(inputs[key], (0, len(tokens) - 1))
    logits = model(input_ids=ids, logits_to_keep=len(tokens), **seen).logits
    every = logits[0].float().log_softmax(-1)
    return every, every[range(len(tokens)), tokens].numpy()


def assert_matches_transformers(model, parts, reply):
    """By the rule in bench/accuracy.py."""
    exact, bf16 = (reference(model, parts, reply, dtype)[1] for dtype in [torch.float32, torch.bfloat16])
    ours, theirs = (abs(scores - exact) for scores in [numpy.array(logprobs(reply)), bf16])
    print(
        f"off by {ours.mean():.4f} and {ours.max():.4f}; transformers' bf16 by {theirs.mean():.4f}, {theirs.max():.4f}"
    )
    assert ours.mean() <= MEAN_RATIO * theirs.mean() and ours.max() <= LARGEST_RATIO * theirs.max(), "inaccurate"


def refusal(request):
    with pytest.raises(urllib.error.HTTPError) as error:
        request()
    return error.value.code, error.value.read().decode()
