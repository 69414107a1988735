"""The lm-eval model `tokmill`. Importing this registers it, and running it is lm-eval's command with it registered.

python -m tokmill.lm_eval --model tokmill --model_args pretrained=Qwen/Qwen3-8B --tasks gsm8k
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any

# Only an empty registry is filled with lm-eval's own models, so they must come first.
import lm_eval.models  # noqa: F401
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    handle_stop_sequences,
    maybe_truncate,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tokmill.llm import LLM
from tokmill.lora.request import LoRARequest
from tokmill.outputs import RequestOutput
from tokmill.sampling_params import SamplingParams

# Requests run in calls of so many tokens. After each, its logprobs are summed and its results go to lm-eval's cache.
_CALL_TOKENS = 1 << 21


@register_model("tokmill")
class TokmillLM(TemplateLM):
    """It takes the `model_args` of lm-eval's `vllm` model. Those that are not listed here go to `LLM`."""

    def __init__(
        self,
        pretrained: str,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        lora_local_path: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        think_end_token: str | None = None,
        truncation_side: Any = "left",
        seed: int = 1234,
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        """The engine makes its own batches, so the batch sizes have no effect. Of the devices, only `cpu` has one."""
        super().__init__()
        given = {"max_model_len": max_length, "platform": "cpu" if device == "cpu" else None}
        self.llm = LLM(pretrained, seed=seed, **given | {"enable_lora": bool(lora_local_path)} | kwargs)
        self.tokenizer: Any = self.llm.get_tokenizer()
        self.max_length = self.llm.max_model_len
        self.max_gen_toks = max_gen_toks
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._adapter = LoRARequest("finetuned", 1, lora_local_path) if lora_local_path else None
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_variables = thinking | (chat_template_args or {})
        self._think_end_token = think_end_token
        self._truncation_side = truncation_side

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        candidates = (self._prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        return int(next(token for token in candidates if token is not None))

    @property
    def tokenizer_name(self) -> str:
        """It names the cache of rendered prompts."""
        variables = json.dumps(self._template_variables) if self._template_variables else ""
        return f"{self.tokenizer.name_or_path}{variables}".replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the record of a run: what the template makes of a message."""
        if isinstance(chat_template, str):
            raise ValueError("apply_chat_template takes no name here; give the template in the argument chat_template")
        return self.apply_chat_template([{"role": "user", "content": "{content}"}]) if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_variables,
        )
        return str(text)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._add_bos_token is not False
        bos = self.tokenizer.bos_token_id
        plain: list[int] = self.tokenizer.encode(string, add_special_tokens=False)
        # A chat template has written it already.
        if not add_special_tokens or plain[:1] == [bos]:
            return plain
        if self._add_bos_token and bos is not None:
            return [bos, *plain]
        return list(self.tokenizer.encode(string))

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        # The engine keeps room for one token after a prompt.
        prompts = [(context + continuation)[1 - self.max_length :] for _, context, continuation in requests]
        params = [SamplingParams(max_tokens=0, prompt_logprobs=1, detokenize=False)] * len(prompts)
        results = []
        for (key, _context, continuation), output in zip(
            requests, self._run(prompts, params, disable_tqdm), strict=True
        ):
            if len(continuation) >= len(output.prompt_token_ids):
                raise ValueError(f"a continuation has {len(continuation)} tokens; raise max_model_len to score it")
            scored = (output.prompt_logprobs or [])[len(output.prompt_token_ids) - len(continuation) :]
            pairs = [(entries or {}, token) for entries, token in zip(scored, continuation, strict=True)]
            total = sum(entries[token].logprob for entries, token in pairs)
            # The likeliest token is always among the entries, and of equals it is the one that greedy sampling takes.
            results.append((total, all(len(entries) == 1 for entries, _token in pairs)))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[tuple[None, list[int], list[int]]]:
            rolling = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length - 2, 1)
            return [(None, context, scored) for context, scored in map(make_disjoint_window, rolling)]

        texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens(list(itertools.chain(*texts)), disable_tqdm))
        totals = [sum(next(scores)[0] for _ in text) for text in texts]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, params, stops = [], [], []
        for context, given in (request.args for request in requests):
            settings: dict[str, Any] = dict(normalize_gen_kwargs(given, self.max_gen_toks))
            settings.setdefault("skip_special_tokens", False)
            if not settings.pop("do_sample"):
                settings["temperature"] = 0.0
            until = handle_stop_sequences(list(settings.pop("until", None) or []), self.tokenizer.eos_token)
            tokens = self.tok_encode(context) or [self.prefix_token_id]
            tokens, max_tokens = maybe_truncate(
                tokens, int(settings.pop("max_gen_toks")), self.max_length, side=self._truncation_side
            )
            # A task's stop strings are for the answer, and must not end the reasoning before it.
            stop = [] if self._think_end_token else [text for text in until if text]
            prompts.append(tokens)
            params.append(SamplingParams(**settings, max_tokens=max_tokens, stop=stop))
            stops.append(until)
        texts = []
        for request, until, output in zip(requests, stops, self._run(prompts, params, disable_tqdm), strict=True):
            texts.append(postprocess_generated_text(output.outputs[0].text, until, self._think_end_token))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _run(self, prompts: list[list[int]], params: list[SamplingParams], is_quiet: bool) -> Iterator[RequestOutput]:
        start = tokens = 0
        for end, prompt in enumerate(prompts, 1):
            tokens += len(prompt)
            if tokens >= _CALL_TOKENS or end == len(prompts):
                part = slice(start, end)
                yield from self.llm.generate(
                    prompts[part], params[part], use_tqdm=not is_quiet, lora_request=self._adapter
                )
                start, tokens = end, 0


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
