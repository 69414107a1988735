"""The engine's tokenizer, with the commonest methods of transformers'."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

from tokmill import _native, _pictures, _serialize
from tokmill.inputs import Message


class Encoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as items or as attributes."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class Tokenizer:
    """It gives lists, and neither pads nor truncates. It goes on working after its model is closed."""

    def __init__(self, native: _native.Tokenizer, name_or_path: str) -> None:
        self._native = native
        self.name_or_path = name_or_path
        self.bos_token_id, self.eos_token_id, self.pad_token_id = native.roles
        self.bos_token, self.eos_token, self.pad_token = (
            None if token is None else native.token_name(token) for token in native.roles
        )

    def __len__(self) -> int:
        return self._native.size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return Encoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(each, add_special_tokens) for each in text]
        return Encoding(input_ids=rows, attention_mask=[[1] * len(ids) for ids in rows])

    @property
    def vocab_size(self) -> int:
        """Added tokens count too, which they do not in transformers."""
        return len(self)

    @property
    def all_special_ids(self) -> list[int]:
        return [token for token in range(len(self)) if self._native.is_special(token)]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._native.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        return self._native.decode(list(ids) if isinstance(ids, Iterable) else [ids], skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def tokenize(self, text: str) -> list[str | None]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False))

    def get_vocab(self) -> dict[str, int]:
        names = enumerate(self.convert_ids_to_tokens(range(len(self))))
        return {name: token for token, name in names if name is not None}

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int | None: ...  # type: ignore[overload-overlap]
    @overload
    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int | None]: ...
    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | None | list[int | None]:
        """A token that the vocabulary lacks gives `None`."""
        return self._native.token_id(tokens) if isinstance(tokens, str) else list(map(self._native.token_id, tokens))

    @overload
    def convert_ids_to_tokens(self, ids: int) -> str | None: ...
    @overload
    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str | None]: ...
    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | None | list[str | None]:
        return list(map(self._native.token_name, ids)) if isinstance(ids, Iterable) else self._native.token_name(ids)

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        tools: Sequence[Any] | None = None,
        documents: Sequence[Any] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Text, or with `tokenize` an `Encoding`, or without `return_dict` its ids. `kwargs` go to the template."""
        for name in ("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask"):
            if kwargs.pop(name, None):
                raise ValueError(f"{name} is not supported; use transformers' AutoTokenizer for it")
        settings = {
            "tools": tools or [],
            "documents": documents or [],
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "kwargs": kwargs,
        }

        def render(messages: Any) -> str:
            request = settings | {"messages": _pictures.as_markers(messages)}
            return self._native.render(_serialize.dumps(request), chat_template)

        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        text = [render(each) for each in conversation] if is_batch else render(conversation)
        if not tokenize:
            return text
        encoding = self(text, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids
