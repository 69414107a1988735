"""From vLLM's forms of a prompt, and its arguments about them, to the parts of a request."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from tokmill import _pictures

_Item = TypeVar("_Item")

# The keys of a prompt that would change the answer, and are not implemented.
_REFUSED_KEYS = ("prompt_embeds", "encoder_prompt", "token_type_ids", "mm_processor_kwargs", "media_io_kwargs")


@dataclass
class Input:
    """`value` is the native module's `input`."""

    value: dict[str, Any]
    text: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)


def listed(prompts: Any) -> list[Any]:
    """One prompt, or any number."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts is a {type(prompts).__name__}; give a prompt, or a list of them")
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and isinstance(items[0], numbers.Integral) else items


def for_each(name: str, given: _Item | Sequence[_Item], count: int) -> Sequence[_Item]:
    """An argument that is one value for all prompts, or a list of one for each."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [cast(_Item, given)] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} items for {count} prompts; give one, or one for each")
    return given


def read(prompt: Any) -> Input:
    if isinstance(prompt, str):
        return Input({"prompt": prompt}, prompt)
    if isinstance(prompt, list | tuple) or hasattr(prompt, "tolist"):
        return Input({"prompt_token_ids": prompt})
    if not isinstance(prompt, Mapping):
        raise TypeError(f"a prompt is a {type(prompt).__name__}; give a text, token ids, or a dict with either")
    for key in _REFUSED_KEYS:
        if prompt.get(key) is not None and len(prompt[key]):
            raise ValueError(f"{key} is not supported in a prompt")
    text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    fields = {"cache_salt": prompt.get("cache_salt")}
    if text is None and ids is None:
        raise ValueError("a prompt needs the key prompt or prompt_token_ids; a conversation goes to chat")
    if parts := _picture_parts(prompt.get("multi_modal_data") or {}):
        if ids is not None:
            raise ValueError("multi_modal_data needs a prompt in text, and not prompt_token_ids")
        chat = {"prompt": text, "messages": [{"role": "user", "content": parts}], "tools": []}
        return Input({"chat": chat}, text, fields)
    return Input({"prompt": text} if ids is None else {"prompt_token_ids": ids}, text, fields)


def _picture_parts(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    given = {kind: items for kind, items in data.items() if items is not None}
    pictures = given.pop("image", [])
    if given:
        raise ValueError(f"multi_modal_data has {', '.join(given)}; only image is supported")
    return [_pictures.part(picture) for picture in (pictures if isinstance(pictures, list | tuple) else [pictures])]


def tokenization_fields(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    fields = dict(kwargs or {})
    truncation, max_length = fields.pop("truncation", None), fields.pop("max_length", None)
    if truncation not in (None, False, True, "longest_first", "do_not_truncate"):
        raise ValueError(f"tokenization_kwargs has truncation={truncation!r}; give True or False")
    if truncation in (True, "longest_first"):
        fields["truncate_prompt_tokens"] = -1 if max_length is None else max_length
    elif max_length is not None:
        raise ValueError("tokenization_kwargs has max_length without truncation; add truncation=True, or leave it out")
    known = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
    known_of_pairs = ("max_tokens_per_query", "max_tokens_per_doc")
    for name, value in fields.items():
        if name not in known + known_of_pairs and value:
            raise ValueError(
                f"tokenization_kwargs has {name}; supported are truncation, max_length, {', '.join(known)}"
            )
    return fields


def refuse(remedy: str, **arguments: Any) -> None:
    """Refuses the first of these that is set."""
    for name, value in arguments.items():
        if value:
            raise ValueError(f"{name} is not supported here; {remedy}")
