"""Builds vLLM's results from the native module's updates."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tokmill.lora.request import LoRARequest
from tokmill.outputs import (
    CompletionOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    WeightVersionSpan,
)
from tokmill.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tokmill import _native


class Reply:
    """One request's output, as it grows."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        params: SamplingParams,
        lora_request: LoRARequest | None,
        token_text: Callable[[int], str],
    ) -> None:
        self.output = RequestOutput(request_id, prompt, [], None, [], finished=False, lora_request=lora_request)
        self._has_logprobs = params.logprobs is not None
        self._has_prompt_logprobs = params.prompt_logprobs is not None
        self._detokenizes = params.detokenize
        self._token_text = token_text
        self._choices: dict[int, CompletionOutput] = {}
        # The choices that have changed since the last delta, each with the characters and tokens that it had then.
        self._changed: dict[int, tuple[int, int]] = {}
        self._is_first_delta = True

    def add(self, update: _native.Update) -> None:
        output = self.output
        if prompt := update["prompt"]:
            output.prompt_token_ids = prompt["token_ids"]
            output.prompt = output.prompt if prompt["text"] is None else prompt["text"]
            if self._has_prompt_logprobs:
                output.prompt_logprobs = [None, *map(self._entries, prompt["logprobs"])]
        for choice in update["choices"]:
            self._add_choice(choice)
        output.outputs = [self._choices[index] for index in sorted(self._choices)]
        output.num_cached_tokens = update["cached_tokens"]
        output.finished = update["finished"]

    def so_far(self) -> RequestOutput:
        """A copy that later updates leave as it is."""
        return dataclasses.replace(self.output, outputs=[_after(choice, 0, 0) for choice in self.output.outputs])

    def delta(self) -> RequestOutput:
        """What is new since the last call."""
        outputs = [_after(self._choices[index], *start) for index, start in sorted(self._changed.items())]
        prompt_logprobs = self.output.prompt_logprobs if self._is_first_delta else None
        self._changed.clear()
        self._is_first_delta = False
        return dataclasses.replace(self.output, outputs=outputs, prompt_logprobs=prompt_logprobs)

    def _add_choice(self, new: _native.Choice) -> None:
        index = new["index"]
        if index not in self._choices:
            total, logprobs = (0.0, list[dict[int, Logprob]]()) if self._has_logprobs else (None, None)
            self._choices[index] = CompletionOutput(index, "", [], total, logprobs)
        choice = self._choices[index]
        self._changed.setdefault(index, (len(choice.text), len(choice.token_ids)))
        choice.text += new["text"] if self._detokenizes else ""
        choice.token_ids += new["token_ids"]
        if choice.logprobs is not None and choice.cumulative_logprob is not None:
            for candidates in new["logprobs"]:
                choice.logprobs.append(self._entries(candidates))
                choice.cumulative_logprob += candidates[0][1]
        if end := new["end"]:
            choice.finish_reason, choice.stop_reason = end["finish_reason"], end["stop_reason"]
            if end["weight_versions"] is not None:
                choice.weight_versions = [WeightVersionSpan(*span) for span in end["weight_versions"]]
            if end["routed_experts"] is not None:
                choice.routed_experts = _array(end["routed_experts"])

    def _entries(self, candidates: list[tuple[int, float, int]]) -> dict[int, Logprob]:
        if not self._detokenizes:
            return {token: Logprob(logprob, rank) for token, logprob, rank in candidates}
        return {token: Logprob(logprob, rank, self._token_text(token)) for token, logprob, rank in candidates}


def _after(choice: CompletionOutput, characters: int, tokens: int) -> CompletionOutput:
    logprobs = None if choice.logprobs is None else choice.logprobs[tokens:]
    return dataclasses.replace(
        choice, text=choice.text[characters:], token_ids=choice.token_ids[tokens:], logprobs=logprobs
    )


def _array(experts: _native.Experts) -> Any:
    import numpy

    ids = numpy.frombuffer(experts["ids"], numpy.uint16).reshape(-1, experts["layers"], experts["top_k"])
    return ids.astype(numpy.uint8 if experts["experts"] <= 256 else numpy.uint16)


def pooled(request_id: str, update: _native.Update, task: str | None) -> PoolingRequestOutput[PoolingOutput]:
    vectors, prompt = update["vectors"], update["prompt"]
    assert prompt is not None
    data = vectors if task in ("token_embed", "token_classify") else vectors[0]
    return PoolingRequestOutput(request_id, PoolingOutput(data), prompt["token_ids"], update["cached_tokens"], True)
