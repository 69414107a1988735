"""The forms of a prompt."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None
    """`{"image": picture}`, or a list of pictures there. Each is a PIL image, an array of pixels or a file's bytes."""
    cache_salt: str


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt | Mapping[str, Any]

Message: TypeAlias = Mapping[str, Any]
"""As the chat completions API writes it."""
