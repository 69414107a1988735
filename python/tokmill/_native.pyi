"""The module that crates/python builds. Its source documents each of these."""

import os
from typing import Final, TypeAlias, TypedDict, final, type_check_only

__all__ = ["Inbox", "Model", "Tokenizer", "VERSION", "run_command"]

VERSION: Final[str]

_Candidates: TypeAlias = list[tuple[int, float, int]]

@type_check_only
class Prompt(TypedDict):
    token_ids: list[int]
    text: str | None
    logprobs: list[_Candidates]

@type_check_only
class Experts(TypedDict):
    ids: bytes
    layers: int
    top_k: int
    experts: int

@type_check_only
class End(TypedDict):
    finish_reason: str
    stop_reason: int | str | None
    weight_versions: list[tuple[str, int, int]] | None
    routed_experts: Experts | None

@type_check_only
class Choice(TypedDict):
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[_Candidates]
    end: End | None

@type_check_only
class Update(TypedDict):
    prompt: Prompt | None
    choices: list[Choice]
    vectors: list[list[float]]
    cached_tokens: int
    finished: bool

@type_check_only
class Status(TypedDict):
    is_paused: bool
    is_asleep: bool
    weight_version: str

@type_check_only
class SamplingDefaults(TypedDict):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    max_tokens: int | None

@final
class Tokenizer:
    @property
    def size(self) -> int: ...
    @property
    def roles(self) -> tuple[int | None, int | None, int | None]: ...
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...
    def decode(self, ids: list[int], skip_special_tokens: bool) -> str: ...
    def token_text(self, id: int) -> str: ...
    def token_name(self, id: int) -> str | None: ...
    def token_id(self, name: str) -> int | None: ...
    def is_special(self, id: int) -> bool: ...
    def render(self, json: str, template: str | None) -> str: ...

@final
class Model:
    def __new__(cls, keywords: str, launcher: list[str]) -> Model: ...
    @property
    def max_model_len(self) -> int: ...
    def close(self) -> None: ...
    def tokenizer(self) -> Tokenizer: ...
    def sampling_defaults(self) -> SamplingDefaults: ...
    def load_adapter(self, name: str, root: str) -> None: ...
    def status(self) -> Status: ...
    def reset_prefix_cache(self) -> None: ...
    def pause(self, mode: str, clear_cache: bool) -> None: ...
    def resume(self) -> None: ...
    def sleep(self, mode: str, park_weights: bool) -> None: ...
    def wake(self, weights: bool, kv: bool) -> None: ...
    def update_from_path(self, path: str | os.PathLike[str], version: str | None) -> None: ...
    def update_from_tensors(self, tensors: list[tuple[str, object]], version: str | None) -> None: ...

@final
class Inbox:
    def __new__(cls, model: Model) -> Inbox: ...
    def generate(self, key: int, json: str, streams: bool, template: str | None) -> None: ...
    def pool(self, key: int, json: str) -> None: ...
    def wait(self) -> list[tuple[int, Update | Exception]]: ...
    def abort(self, key: int) -> None: ...
    def cancel(self, key: int) -> None: ...
    def close(self) -> None: ...

def run_command(arguments: list[str], launcher: list[str]) -> bool: ...
