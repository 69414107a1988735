"""Asks a server about pictures, and transformers about the same reply."""

import base64
import io
from pathlib import Path

import sklearn
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

# A dahlia, by vultilion on Flickr (CC BY 2.0), which scikit-learn ships.
PHOTOGRAPH = Path(sklearn.__file__).parent / "datasets/images/flower.jpg"


def png(width, height):
    file = io.BytesIO()
    Image.open(PHOTOGRAPH).crop((200, 100, 200 + width, 100 + height)).save(file, "png")
    return file.getvalue()


def ask(server, parts, **fields):
    """A part is a text, or the file of a picture."""

    def part(it):
        url = isinstance(it, bytes) and f"data:image/png;base64,{base64.b64encode(it).decode()}"
        return {"type": "image_url", "image_url": {"url": url}} if url else {"type": "text", "text": it}

    messages = [{"role": "user", "content": [part(it) for it in parts]}]
    fields = {"temperature": 0, "logprobs": True, "return_token_ids": True, "max_tokens": 30} | fields
    return server.post("/v1/chat/completions", messages=messages, **fields)


def logprobs(reply):
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


@torch.no_grad()
def reference(model, parts, reply, dtype):
    """Transformers' logprobs of every token, at each position of the reply. Its prompt must be the reply's."""
    processor, tokens = AutoProcessor.from_pretrained(model), reply["choices"][0]["token_ids"]
    content = [{"type": "image"} if isinstance(it, bytes) else {"type": "text", "text": it} for it in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [Image.open(io.BytesIO(it)) for it in parts if isinstance(it, bytes)]
    inputs = processor(text=text, images=pictures, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == reply["prompt_token_ids"]
    ids = torch.tensor([reply["prompt_token_ids"] + tokens[:-1]])
    model = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    seen = {"pixel_values": inputs.pixel_values.to(dtype)}
    if "image_grid_thw" in inputs:
        kinds = torch.nn.functional.pad(inputs.mm_token_type_ids, (0, len(tokens) - 1))
        seen |= {"image_grid_thw": inputs.image_grid_thw, "mm_token_type_ids": kinds}
    logits = model(input_ids=ids, logits_to_keep=len(tokens), **seen).logits
    every = logits[0].float().log_softmax(-1)
    return every, every[range(len(tokens)), tokens].numpy()
