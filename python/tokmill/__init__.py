"""A fast, deterministic model engine with vLLM's API.

from tokmill import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
print(llm.generate("The sky is", SamplingParams(max_tokens=20))[0].outputs[0].text)
"""

from tokmill._native import VERSION as __version__
from tokmill.async_llm import AsyncLLM
from tokmill.engine_args import AsyncEngineArgs, EngineArgs
from tokmill.inputs import PromptType, TextPrompt, TokensPrompt
from tokmill.llm import LLM
from tokmill.lora.request import LoRARequest
from tokmill.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    WeightVersionSpan,
)
from tokmill.pooling_params import PoolingParams
from tokmill.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tokmill.tokenizer import Tokenizer

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tokenizer",
    "TokensPrompt",
    "WeightVersionSpan",
    "__version__",
]
