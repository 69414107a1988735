"""How to generate a reply."""

import copy
import enum
from dataclasses import dataclass
from typing import Any


class RequestOutputKind(enum.Enum):
    """What `AsyncLLM.generate` yields."""

    CUMULATIVE = 0
    """All of the reply so far."""
    DELTA = 1
    """What is new."""
    FINAL_ONLY = 2
    """The whole reply, once."""


@dataclass
class StructuredOutputsParams:
    """What a reply must look like. Give one constraint."""

    json: str | dict[str, Any] | None = None
    """A JSON Schema."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    def _fields(self) -> dict[str, Any]:
        _refuse(self, "disable_any_whitespace", "for an exact layout, use a regex or a grammar")
        _refuse(self, "whitespace_pattern", "for an exact layout, use a regex or a grammar")
        _refuse(self, "disable_additional_properties", "set additionalProperties to false in the schema")
        return vars(self)


# The fields that the server has by the same names, and with the same meaning.
_SERVED = (
    "n",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "max_tokens",
    "min_tokens",
    "prompt_logprobs",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "allowed_token_ids",
    "bad_words",
    "thinking_token_budget",
    "sparse",
)

# What to do in place of each field that would change the answer, and is not implemented.
_REFUSED = {
    "watermarking": "replies are never watermarked",
    "logprob_token_ids": "ask for up to 20 alternatives, or score each token with prompt_logprobs",
    "prompt_logprob_token_ids": "ask for up to 20 alternatives in prompt_logprobs",
    "prompt_logprob_start": "drop the first entries of prompt_logprobs",
    "flat_logprobs": "read the lists of dicts",
    "extra_args": "there are no plugins to read it",
    "repetition_detection": "use repetition_penalty or max_tokens",
    "routed_experts_prompt_start": "drop the first rows of routed_experts",
    "trace_decode_token_ids": "score the tokens with prompt_logprobs",
}


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's fields and defaults. Their values are checked when they are used."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    """0 always picks the likeliest token."""
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 keeps all tokens."""
    min_p: float = 0.0
    seed: int | None = None
    """The same seed, prompt and parameters give the same reply, whatever else is running. Choice i uses `seed + i`."""
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    """With `None`, a reply may fill the context."""
    min_tokens: int = 0
    logprobs: int | None = None
    """Report each token's logprob, with up to 20 alternatives."""
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    """For `chat` alone."""
    sparse: bool | dict[str, Any] | None = None
    """The server's field for sparse attention, which vLLM lacks."""

    # These change no reply.
    spaces_between_special_tokens: bool = True
    stream_interval: int | None = None
    skip_clone: bool = False
    skip_reading_prefix_cache: bool | None = None

    # These are refused if they are set.
    watermarking: bool | None = None
    logprob_token_ids: list[int] | None = None
    prompt_logprob_token_ids: Any = None
    prompt_logprob_start: int | None = None
    flat_logprobs: bool = False
    extra_args: dict[str, Any] | None = None
    repetition_detection: Any = None
    routed_experts_prompt_start: int = 0
    trace_decode_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.bad_words = self.bad_words or []

    @staticmethod
    def from_optional(**fields: Any) -> "SamplingParams":
        """A field that is `None` gets its default, but for `max_tokens`."""
        given = {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
        return SamplingParams(**given)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def _fields(self) -> dict[str, Any]:
        """As the server takes them."""
        for name, remedy in _REFUSED.items():
            _refuse(self, name, remedy)
        if self.stop and not self.detokenize:
            raise ValueError("stop needs detokenize=True")
        fields = {name: getattr(self, name) for name in _SERVED}
        if self.logit_bias is not None:
            fields["logit_bias"] = {str(token): bias for token, bias in self.logit_bias.items()}
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                raise TypeError("structured_outputs must be a StructuredOutputsParams")
            fields["structured_outputs"] = self.structured_outputs._fields()
        return fields


def _refuse(params: object, name: str, remedy: str) -> None:
    value = getattr(params, name)
    if value is not None and (len(value) if hasattr(value, "__len__") else value):
        raise ValueError(f"{name} is not supported; {remedy}")
