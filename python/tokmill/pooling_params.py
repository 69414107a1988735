"""How an embedder, a reranker or a classifier reads a text."""

import copy
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

PoolingTask: TypeAlias = Literal["embed", "classify", "token_embed", "token_classify"]


@dataclass
class PoolingParams:
    """A field that is unset has the model's own default."""

    use_activation: bool | None = None
    """Whether an embedding is normalised, or logits go through their sigmoid or softmax."""
    dimensions: int | None = None
    """Keep this many of an embedding's first values, before it is normalised."""
    task: PoolingTask | None = None
    prompt_name: str | None = None
    """One of the model's prompts, such as `query`. vLLM lacks this field and the next."""
    instruction: str | None = None
    """The text of a prompt, in place of any of the model's own."""

    def clone(self) -> "PoolingParams":
        return copy.copy(self)

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("use_activation", "dimensions", "prompt_name", "instruction")}
