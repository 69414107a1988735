"""A model for blocking calls."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokmill import _batch, _native, _pictures, _prompts, _replies
from tokmill._batch import UseTqdm
from tokmill._engine import Engine, PauseMode, Weights
from tokmill._prompts import Input, for_each
from tokmill.engine_args import EngineArgs
from tokmill.inputs import Message, PromptType
from tokmill.lora.request import LoRARequest
from tokmill.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from tokmill.pooling_params import PoolingParams, PoolingTask
from tokmill.sampling_params import SamplingParams
from tokmill.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokmill._native import Update

_AT_LOAD = "give it to LLM()"


class LLM:
    """A text model, an embedder, a reranker or a classifier, in this process.

    Calls from several threads share its batches. It gives its memory back at `close`, at the end of a `with` block, or
    when it is dropped.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **kwargs: Any) -> None:
        """`model` is a name on the Hugging Face hub, a folder or a GGUF file.

        `seed` decides the replies that have no seed of their own; with `None` they differ from run to run. The other
        keywords are the flags of `tokmill serve`, such as `max_model_len` and `gpu_memory_utilization`.
        """
        self._engine = Engine(model, seed, kwargs)
        self._numbers = itertools.count()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLM:
        return cls(**vars(engine_args))

    def close(self) -> None:
        """Fails any call that is under way, and gives the model's memory back."""
        self._engine.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its reply together."""
        return self._engine.max_model_len

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's `generation_config.json`, which a call without `sampling_params` gets."""
        return self._engine.default_sampling_params()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Sequence[LoRARequest | None] | LoRARequest | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. The results are in the prompts' order."""
        _prompts.refuse(_AT_LOAD, mm_processor_kwargs=mm_processor_kwargs)
        fields = _prompts.tokenization_fields(tokenization_kwargs)
        items = _prompts.listed(prompts)
        return self._generate(
            "prompts", items, _prompts.read, sampling_params, use_tqdm, lora_request, priority, fields
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: Sequence[LoRARequest | None] | LoRARequest | None = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Writes the next turn of a conversation, or of each in a list. Reasoning and tool calls stay in the text."""
        _prompts.refuse(_AT_LOAD, mm_processor_kwargs=mm_processor_kwargs)
        _prompts.refuse("the template decides", chat_template_content_format=chat_template_content_format != "auto")
        fields = _prompts.tokenization_fields(tokenization_kwargs) | {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }

        def read(conversation: Any) -> Input:
            if not isinstance(conversation, list | tuple):
                raise TypeError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
            return Input({"chat": {"messages": _pictures.as_urls(conversation), "tools": tools or []}})

        items = _prompts.listed(messages)
        if not all(isinstance(item, list | tuple) for item in items):
            items = [messages]
        return self._generate(
            "messages", items, read, sampling_params, use_tqdm, lora_request, priority, fields, chat_template
        )

    def _generate(
        self,
        name: str,
        items: Sequence[Any],
        read: Callable[[Any], Input],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: UseTqdm,
        lora_request: Sequence[LoRARequest | None] | LoRARequest | None,
        priority: int | Sequence[int] | None,
        fields: dict[str, Any],
        template: str | None = None,
    ) -> list[RequestOutput]:
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params = for_each("sampling_params", given, len(items))
        adapters: Sequence[LoRARequest | None] = for_each("lora_request", lora_request, len(items))
        priorities: Sequence[int | None] = for_each("priority", priority, len(items))
        self._engine.load_adapters(adapters)
        replies: list[_replies.Reply] = []

        def submit(inbox: _native.Inbox, index: int) -> None:
            own = fields | {"priority": priorities[index]}
            request_id = str(next(self._numbers))
            request = self._engine.text_request(request_id, read(items[index]), params[index], adapters[index], own)
            replies.append(request.reply)
            inbox.generate(index, request.json, streams=False, template=template)

        def finish(index: int, update: Update) -> None:
            replies[index].add(update)

        _batch.run(self._engine.native, name, len(items), submit, finish, use_tqdm)
        return [reply.output for reply in replies]

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: None = None,
        pooling_task: PoolingTask | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """What a pooling model yields for each prompt, or with a `token_` task for each of its tokens."""
        _prompts.refuse("merge the adapter into the model", lora_request=lora_request)
        fields = _prompts.tokenization_fields(tokenization_kwargs) | {"cache_salt": cache_salt}
        items = _prompts.listed(prompts)
        return self._pool("prompts", items, _prompts.read, pooling_params, pooling_task, fields, use_tqdm)

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Each prompt's embedding."""
        results = self.encode(
            prompts,
            pooling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            pooling_task="embed",
            tokenization_kwargs=tokenization_kwargs,
            cache_salt=cache_salt,
        )
        return [EmbeddingRequestOutput.from_base(result) for result in results]

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Each prompt's probability for each of the model's labels."""
        results = self.encode(
            prompts,
            pooling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            pooling_task="classify",
            tokenization_kwargs=tokenization_kwargs,
            cache_salt=cache_salt,
        )
        return [ClassificationRequestOutput.from_base(result) for result in results]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: None = None,
        cache_salt: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """How well each document in `data_2` suits its query in `data_1`, which may be one for all.

        It is a reranker's score, or the cosine of an embedder's two vectors.
        """
        _prompts.refuse("merge the adapter into the model", lora_request=lora_request)
        _prompts.refuse(_AT_LOAD, chat_template=chat_template)
        fields = _prompts.tokenization_fields(tokenization_kwargs) | {"cache_salt": cache_salt}
        queries, documents = _prompts.listed(data_1), _prompts.listed(data_2)
        if not all(isinstance(text, str) for text in queries + documents):
            raise TypeError("data_1 and data_2 must be texts, or lists of them")
        each_query = for_each("data_1", queries[0] if len(queries) == 1 else queries, len(documents))
        pairs = list(zip(each_query, documents, strict=True))
        results = self._pool(
            "data_2", pairs, lambda pair: Input({"pair": pair}), pooling_params, None, fields, use_tqdm
        )
        return [ScoringRequestOutput.from_base(result) for result in results]

    def _pool(
        self,
        name: str,
        items: Sequence[Any],
        read: Callable[[Any], Input],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None,
        task: PoolingTask | None,
        fields: dict[str, Any],
        use_tqdm: UseTqdm,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        params = for_each("pooling_params", PoolingParams() if pooling_params is None else pooling_params, len(items))
        request_ids = [str(next(self._numbers)) for _ in items]
        results = {}

        def submit(inbox: _native.Inbox, index: int) -> None:
            inbox.pool(index, self._engine.pooling_request(read(items[index]), params[index], task, fields))

        def finish(index: int, update: Update) -> None:
            results[index] = _replies.pooled(request_ids[index], update, task or params[index].task)

        _batch.run(self._engine.native, name, len(items), submit, finish, use_tqdm)
        return [results[index] for index in range(len(items))]

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Forgets every cached prefix. Its arguments make no difference here, and it always succeeds."""
        self._engine.native.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        """Gives the device's memory back, which needs `enable_sleep_mode=True`.

        Level 1 parks the weights in host memory, and level 2 drops them. Level 0 only pauses. `mode` says what becomes
        of other threads' requests.
        """
        self._engine.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Takes the memory again: all, or that of `weights` or `kv_cache`. Returns whether the model is now awake."""
        return self._engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping()

    def update_weights(self, weights: Weights, version: str | int | None = None) -> None:
        """Replaces all the weights, awake or asleep. It needs `enable_sleep_mode=True`.

        `weights` is a trainer's `state_dict()` or its items, or the path of a save. Tensors are read where they lie, on
        the CPU or on the engine's card, and nothing may write to them until this returns. If they do not fit the model,
        it raises `ValueError` and the old weights go on serving. The default `version` counts the updates.
        """
        self._engine.update_weights(weights, version)

    def get_weight_version(self) -> str:
        return self._engine.native.status()["weight_version"]
