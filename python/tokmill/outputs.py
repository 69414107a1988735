"""What the calls return."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tokmill.lora.request import LoRARequest


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """One more than the number of likelier tokens."""
    decoded_token: str | None = None


@dataclass
class WeightVersionSpan:
    """The weights that drew a reply's tokens from `start` to before `end`."""

    version: str
    start: int
    end: int


@dataclass
class CompletionOutput:
    """One choice."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each token: its own entry, and then those of its alternatives."""
    routed_experts: Any = None
    """With `enable_return_routed_experts`, a NumPy array of `[token][layer][rank]`."""
    finish_reason: str | None = None
    """`stop`, `length` or `abort`."""
    stop_reason: int | str | None = None
    """The stop string or stop token that ended it, unless that was the model's own end token."""
    lora_request: LoRARequest | None = None
    weight_versions: list[WeightVersionSpan] | None = None
    """With `enable_sleep_mode`, once it has finished."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """The reply to one prompt or conversation."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """The first token has none."""
    outputs: list[CompletionOutput]
    finished: bool
    metrics: None = None
    lora_request: LoRARequest | None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    num_cached_tokens: int | None = None


@dataclass
class PoolingOutput:
    data: list[Any]
    """A vector, or a list of one for each token."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


_Output = TypeVar("_Output")


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    """The result for one text or pair."""

    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> "EmbeddingRequestOutput":
        outputs = EmbeddingOutput(base.outputs.data)
        return cls(base.request_id, outputs, base.prompt_token_ids, base.num_cached_tokens, base.finished)


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> "ClassificationRequestOutput":
        outputs = ClassificationOutput(base.outputs.data)
        return cls(base.request_id, outputs, base.prompt_token_ids, base.num_cached_tokens, base.finished)


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> "ScoringRequestOutput":
        outputs = ScoringOutput(base.outputs.data[0])
        return cls(base.request_id, outputs, base.prompt_token_ids, base.num_cached_tokens, base.finished)
