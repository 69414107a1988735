"""A model's arguments as one object."""

from types import SimpleNamespace


class EngineArgs(SimpleNamespace):
    """The keyword arguments of `LLM`. They are checked when the model is loaded."""


class AsyncEngineArgs(EngineArgs):
    """The same, for `AsyncLLM`."""
