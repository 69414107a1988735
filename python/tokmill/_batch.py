"""Runs the requests of one blocking call, with its progress bar."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from tokmill import _native

if TYPE_CHECKING:
    from tokmill._native import Update

UseTqdm: TypeAlias = bool | Callable[..., Any]


def run(
    model: _native.Model,
    name: str,
    count: int,
    submit: Callable[[_native.Inbox, int], None],
    finish: Callable[[int, Update], None],
    use_tqdm: UseTqdm,
) -> None:
    """`name` is the argument that has the `count` items. However this ends, none of their requests stays open."""
    with contextlib.closing(_native.Inbox(model)) as inbox, _progress(count, use_tqdm) as advance:
        for index in range(count):
            try:
                submit(inbox, index)
            except (TypeError, ValueError) as error:
                raise _blamed(error, name, index, count) from None
        unfinished = count
        while unfinished:
            for index, update in inbox.wait():
                if isinstance(update, Exception):
                    raise _blamed(update, name, index, count)
                finish(index, update)
                advance(update)
                unfinished -= 1


def _blamed(error: Exception, name: str, index: int, count: int) -> Exception:
    if count > 1 and type(error) in (TypeError, ValueError):
        error.args = (f"{name}[{index}]: {error}",)
    return error


@contextlib.contextmanager
def _progress(count: int, use_tqdm: UseTqdm) -> Iterator[Callable[[Update], None]]:
    if not use_tqdm:
        yield lambda _: None
        return
    # It takes longer to import than all of this package.
    from tqdm.auto import tqdm

    bar = (use_tqdm if callable(use_tqdm) else tqdm)(total=count, desc="Processed prompts", dynamic_ncols=True)
    start = time.perf_counter()
    read = written = 0

    def advance(update: Update) -> None:
        nonlocal read, written
        read += len(update["prompt"]["token_ids"]) if update["prompt"] else 0
        written += sum(len(choice["token_ids"]) for choice in update["choices"])
        seconds = time.perf_counter() - start
        bar.postfix = f"input: {read / seconds:.0f} tok/s, output: {written / seconds:.0f} tok/s"
        bar.update(1)

    with contextlib.closing(bar):
        yield advance
