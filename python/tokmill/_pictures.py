"""Pictures in Python's memory, as the parts of a message that the frontend takes."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokmill.inputs import Message

# The types of part whose member of the same name holds a picture itself.
_HOLDERS = ("image_pil", "image")
# PIL's modes that a PNG file keeps as they are.
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def part(picture: Any) -> dict[str, Any]:
    """Of a URL, a file's bytes, a PIL image or an array of pixels."""
    if not isinstance(picture, str):
        file = picture if isinstance(picture, bytes | bytearray) else _png(picture)
        picture = "data:image/*;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": picture}}


def _png(picture: Any) -> bytes:
    if hasattr(picture, "__array_interface__") and not hasattr(picture, "save"):
        from PIL import Image

        picture = Image.fromarray(picture)
    if not hasattr(picture, "save"):
        raise TypeError(f"image is a {type(picture).__name__}; give a PIL image, an array of pixels or a file's bytes")
    file = io.BytesIO()
    # The file is decoded again at once, so it is not worth compressing.
    (picture if picture.mode in _PNG_MODES else picture.convert("RGB")).save(file, "png", compress_level=0)
    return file.getvalue()


def as_urls(messages: Sequence[Message]) -> list[Any]:
    def convert(kind: Any, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return part(given[kind]) if kind in _HOLDERS and given.get(kind) is not None else given

    return _map_parts(messages, convert)


def as_markers(messages: Sequence[Message]) -> list[Any]:
    """For a chat template, which needs only their places."""
    return _map_parts(messages, lambda kind, given: {"type": "image"} if kind in (*_HOLDERS, "image_url") else given)


def _map_parts(messages: Sequence[Message], convert: Callable[[Any, Mapping[str, Any]], Any]) -> list[Any]:
    """Whatever has another shape is left for the frontend to refuse."""

    def of_message(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple):
            return message
        parts = [convert(it.get("type"), it) if isinstance(it, Mapping) else it for it in content]
        return {**message, "content": parts}

    return [of_message(message) for message in messages]
