"""Arguments as the JSON text that the native module reads."""

import json
import os
from collections.abc import Mapping, Sequence, Set
from typing import Any


def _plain(value: Any) -> Any:
    # The arrays and numbers of NumPy and PyTorch.
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be used")


_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def dumps(arguments: Mapping[str, Any]) -> str:
    """An error names the argument at fault, which may be a member of one of these."""
    try:
        return _checked(arguments)
    except (TypeError, ValueError):
        _blame(arguments)
        raise


def _checked(value: Any) -> str:
    text = _encode(value)
    # Half of a surrogate pair is no text.
    text.encode()
    return text


def _blame(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name in ("input", "fields", "chat"):
            _blame(value)
        try:
            _checked(value)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
