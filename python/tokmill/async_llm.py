"""A model that streams its replies to asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokmill import _native, _prompts, _replies
from tokmill._engine import Engine, PauseMode, Weights
from tokmill.engine_args import EngineArgs
from tokmill.inputs import PromptType
from tokmill.lora.request import LoRARequest
from tokmill.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from tokmill.pooling_params import PoolingParams
from tokmill.sampling_params import RequestOutputKind, SamplingParams
from tokmill.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokmill._native import Update


@dataclass
class _Stream:
    request_id: str
    loop: asyncio.AbstractEventLoop
    updates: asyncio.Queue[Update | Exception]
    is_aborted: bool = False


class AsyncLLM:
    """It takes the arguments of `LLM`, and may be used from any event loop. Loading blocks."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **kwargs: Any) -> None:
        self._engine = Engine(model, seed, kwargs)
        self._inbox = _native.Inbox(self._engine.native)
        self._keys = itertools.count()
        self._streams: dict[int, _Stream] = {}
        reader = threading.Thread(target=_deliver, args=(self._inbox, self._streams), name="tokmill", daemon=True)
        reader.start()
        self._finalizer = weakref.finalize(self, _stop, self._inbox, reader)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> AsyncLLM:
        return cls(**vars(engine_args))

    def shutdown(self, timeout: float | None = None) -> None:
        """Fails the open requests, and gives the model's memory back."""
        self._engine.close()
        self._finalizer()

    async def __aenter__(self) -> AsyncLLM:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.shutdown)

    @property
    def max_model_len(self) -> int:
        return self._engine.max_model_len

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_num_unfinished_requests(self) -> int:
        return len(self._streams)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the reply as `sampling_params.output_kind` says. To cancel the task or close the generator ends it."""
        fields = _prompts.tokenization_fields(tokenization_kwargs) | {"priority": priority}
        given = _prompts.read(prompt)
        kind: RequestOutputKind
        reply: _replies.Reply

        async def submit(key: int) -> None:
            nonlocal kind, reply
            if lora_request is not None:
                await self.add_lora(lora_request)
            request = self._engine.text_request(request_id, given, sampling_params, lora_request, fields)
            kind, reply = RequestOutputKind(sampling_params.output_kind), request.reply
            self._inbox.generate(key, request.json, streams=kind != RequestOutputKind.FINAL_ONLY, template=None)

        async with contextlib.aclosing(self._updates(request_id, submit)) as batches:
            async for updates in batches:
                for update in updates:
                    reply.add(update)
                yield reply.delta() if kind == RequestOutputKind.DELTA else reply.so_far()

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields, once, what a pooling model makes of the prompt."""
        fields = _prompts.tokenization_fields(tokenization_kwargs) | {"priority": priority}
        json = self._engine.pooling_request(_prompts.read(prompt), pooling_params, None, fields)

        async def submit(key: int) -> None:
            self._inbox.pool(key, json)

        async with contextlib.aclosing(self._updates(request_id, submit)) as batches:
            async for (update,) in batches:
                yield _replies.pooled(request_id, update, pooling_params.task)

    async def _updates(
        self, request_id: str, submit: Callable[[int], Awaitable[None]]
    ) -> AsyncGenerator[list[Update], None]:
        """Each time, all that have come. So a slow reader gets fewer and larger pieces."""
        key = next(self._keys)
        stream = self._streams[key] = _Stream(request_id, asyncio.get_running_loop(), asyncio.Queue())
        try:
            await submit(key)
            # The inbox ignores the abort of a request that it does not have yet.
            if stream.is_aborted:
                self._inbox.abort(key)
            updates: list[Update] = []
            while True:
                update = await stream.updates.get()
                if isinstance(update, Exception):
                    raise update
                updates.append(update)
                if update["finished"]:
                    break
                if stream.updates.empty():
                    yield updates
                    updates = []
        finally:
            del self._streams[key]
            self._inbox.cancel(key)
        yield updates

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends these replies with what they have. Their `finish_reason` is `abort`."""
        chosen = {request_id} if isinstance(request_id, str) else set(request_id)
        for key, stream in self._streams.copy().items():
            if stream.request_id in chosen:
                stream.is_aborted = True
                self._inbox.abort(key)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads an adapter ahead of its first request."""
        await asyncio.to_thread(self._engine.load_adapters, [lora_request])
        return True

    async def check_health(self) -> None:
        """Raises `RuntimeError` if the model has failed or is closed."""
        self._engine.native.status()

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """New requests wait until `resume_generation`."""
        await asyncio.to_thread(self._engine.native.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._engine.native.resume)

    async def is_paused(self) -> bool:
        return self._engine.native.status()["is_paused"]

    # The rest are as in `LLM`.

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        await asyncio.to_thread(self._engine.native.reset_prefix_cache)
        return True

    async def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        await _run_to_end(lambda: self._engine.sleep(level, mode))

    async def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        return await asyncio.to_thread(self._engine.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._engine.is_sleeping()

    async def update_weights(self, weights: Weights, version: str | int | None = None) -> None:
        """Open requests go on with the new weights. Tensors on the card must be ready on its default stream."""
        await _run_to_end(lambda: self._engine.update_weights(weights, version))

    async def get_weight_version(self) -> str:
        return self._engine.native.status()["weight_version"]


async def _run_to_end(work: Callable[[], None]) -> None:
    """Runs it on a thread. Nothing can stop that, so a cancellation is raised only once the work has ended."""
    # Unlike a task, this future is not cancelled when `asyncio.run` ends.
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        raise


def _deliver(inbox: _native.Inbox, streams: dict[int, _Stream]) -> None:
    """Hands each update to its request's event loop, until the inbox is closed."""
    while updates := inbox.wait():
        _post([(stream, update) for key, update in updates if (stream := streams.get(key))])
    _post([(stream, RuntimeError("the model has been closed")) for stream in streams.copy().values()])


def _post(updates: Sequence[tuple[_Stream, Update | Exception]]) -> None:
    def put(loop: asyncio.AbstractEventLoop) -> None:
        for stream, update in updates:
            if stream.loop is loop:
                stream.updates.put_nowait(update)

    for loop in {stream.loop for stream, _ in updates}:
        # A loop that has been closed has no readers.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(put, loop)


def _stop(inbox: _native.Inbox, reader: threading.Thread) -> None:
    inbox.close()
    # The garbage collector may call this on any thread.
    if reader is not threading.current_thread():
        reader.join()
