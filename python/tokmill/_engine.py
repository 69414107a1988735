"""What `LLM` and `AsyncLLM` share: the native model, its lifetime, and the making of requests."""

import functools
import os
import random
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tokmill import _native, _serialize
from tokmill._interpreter import launcher, use_packaged_nvrtc
from tokmill._prompts import Input
from tokmill._replies import Reply
from tokmill.lora.request import LoRARequest
from tokmill.pooling_params import PoolingParams
from tokmill.sampling_params import SamplingParams
from tokmill.tokenizer import Tokenizer

PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
Weights: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]

# DLPack's number for a CUDA device, and for its legacy default stream.
_CUDA, _DEFAULT_STREAM = 2, 1


@dataclass
class Request:
    json: str
    reply: Reply


class Engine:
    def __init__(self, model: str | os.PathLike[str], seed: int | None, keywords: dict[str, Any]) -> None:
        if seed is not None and not hasattr(seed, "__index__"):
            raise TypeError(f"seed is {seed!r}; give an integer or None")
        if keywords.get("dtype") is not None:
            keywords["dtype"] = str(keywords["dtype"]).removeprefix("torch.")
        # True stands for the stored token, which is used anyway.
        if isinstance(keywords.get("hf_token"), bool):
            del keywords["hf_token"]
        use_packaged_nvrtc()
        self.native = _native.Model(_serialize.dumps({"model": model} | keywords), launcher())
        # It also runs when this is dropped, and when the interpreter exits.
        self._finalizer = weakref.finalize(self, self.native.close)
        self.max_model_len = self.native.max_model_len
        self.tokenizer = Tokenizer(self.native.tokenizer(), os.fspath(model))
        self._token_text = functools.cache(self.tokenizer._native.token_text)
        # Requests reach the engine in no fixed order, so those without a seed get theirs here.
        self._seeds = random.Random(None if seed is None else int(seed))
        self._adapters: dict[tuple[int, str], str] = {}
        self._adapters_lock = threading.Lock()
        self._sleep_is_pause = False

    def close(self) -> None:
        self._finalizer()

    def default_sampling_params(self) -> SamplingParams:
        defaults = self.native.sampling_defaults()
        return SamplingParams.from_optional(**{name: value for name, value in defaults.items() if value is not None})

    def text_request(
        self,
        request_id: str,
        given: Input,
        params: SamplingParams,
        lora_request: LoRARequest | None,
        fields: Mapping[str, Any],
    ) -> Request:
        """Its adapter must have been loaded."""
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params is a {type(params).__name__}; give a SamplingParams")
        merged = params._fields() | given.fields | dict(fields)
        if params.seed in (None, -1):
            merged["seed"] = self._seeds.getrandbits(62)
        # Unset, it would be the model's max_new_tokens. Only a prompt that is cut to fit beside it needs it so.
        if params.max_tokens is None and merged.get("truncate_prompt_tokens") != -1:
            merged["max_tokens"] = self.max_model_len
        if lora_request is not None:
            merged["model"] = self._adapters[lora_request.lora_int_id, lora_request.path]
        json = _serialize.dumps({"input": given.value, "fields": merged, "logprobs": params.logprobs})
        return Request(json, Reply(request_id, given.text, params, lora_request, self._token_text))

    def pooling_request(self, given: Input, params: PoolingParams, task: str | None, fields: Mapping[str, Any]) -> str:
        if not isinstance(params, PoolingParams):
            raise TypeError(f"pooling_params is a {type(params).__name__}; give a PoolingParams")
        if "chat" in given.value:
            raise ValueError("multi_modal_data is not supported with a pooling model")
        if task is not None and params.task not in (None, task):
            raise ValueError(f"pooling_params has the task {params.task}, and this call's is {task}")
        task = task or params.task
        own = {name: value for name, value in given.fields.items() if value is not None}
        return _serialize.dumps({"input": given.value, "task": task, "fields": params._fields() | dict(fields) | own})

    def load_adapters(self, requests: Iterable[LoRARequest | None]) -> None:
        """Each is read at most once in a call."""
        loaded = set()
        for request in requests:
            if request is None:
                continue
            if not isinstance(request, LoRARequest):
                raise TypeError(f"lora_request is a {type(request).__name__}; give a LoRARequest")
            key = (request.lora_int_id, request.path)
            with self._adapters_lock:
                if key not in self._adapters or (request.load_inplace and key not in loaded):
                    name = self._adapters.get(key, f"LoRARequest {len(self._adapters) + 1}")
                    self.native.load_adapter(name, request.path)
                    self._adapters[key] = name
                    loaded.add(key)

    def sleep(self, level: int, mode: PauseMode) -> None:
        if level not in (0, 1, 2):
            raise ValueError(f"level is {level!r}; it must be 0, 1 or 2")
        if level == 0:
            self.native.pause(mode, clear_cache=False)
            self._sleep_is_pause = True
        else:
            self.native.sleep(mode, park_weights=level == 1)

    def wake_up(self, tags: Sequence[str] | None) -> bool:
        known = ["weights", "kv_cache", "scheduling"]
        wanted = {tags} if isinstance(tags, str) else set(tags or known)
        if not wanted <= set(known):
            raise ValueError(f"tags is {tags!r}; each must be one of {', '.join(known)}")
        if self.native.status()["is_asleep"]:
            self.native.wake(weights="weights" in wanted, kv="kv_cache" in wanted)
        if self._sleep_is_pause and not self.native.status()["is_asleep"]:
            self.native.resume()
            self._sleep_is_pause = False
        return not self.is_sleeping()

    def is_sleeping(self) -> bool:
        status = self.native.status()
        return status["is_asleep"] or (self._sleep_is_pause and status["is_paused"])

    def update_weights(self, weights: Weights, version: str | int | None) -> None:
        name = None if version is None else str(version)
        if isinstance(weights, str | os.PathLike):
            return self.native.update_from_path(weights, name)
        if not isinstance(weights, Iterable):
            raise TypeError(f"weights is a {type(weights).__name__}; give its state_dict(), or a path")
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        self.native.update_from_tensors([_export(pair) for pair in pairs], name)


def _export(pair: Any) -> tuple[str, object]:
    """A tensor's name, and a DLPack capsule that shares its memory."""
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError("weights must give each tensor with its name, as state_dict() does")
    name, tensor = pair
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"weights has a {type(tensor).__name__} for {name}; give a tensor that supports DLPack")
    try:
        # PyTorch exports no tensor that needs gradients.
        tensor = tensor.detach().contiguous() if hasattr(tensor, "detach") else tensor
        stream = _DEFAULT_STREAM if tensor.__dlpack_device__()[0] == _CUDA else None
        try:
            return name, tensor.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            # The protocol's way to ask a library from before its version 1.
            return name, tensor.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ValueError(f"cannot use the tensor {name}: {error}") from error
