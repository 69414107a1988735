"""The rollout engine of TRL's `GRPOTrainer`.

trainer = GRPOTrainer(model=MODEL, rollout_func=Rollout(MODEL), ...)
"""

import os
import random
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import is_peft_model
from transformers.core_model_loading import revert_weight_conversion

from tokmill.llm import LLM
from tokmill.sampling_params import SamplingParams


class Rollout:
    """A `rollout_func`. Each call takes the trainer's present weights, and samples with its `GRPOConfig`'s settings."""

    def __init__(self, model: str | os.PathLike[str], *, sleep: bool = False, **kwargs: Any) -> None:
        """With `sleep`, the engine gives the device's memory back while the trainer works. `kwargs` are `LLM`'s."""
        # The share is TRL's own default for an engine beside the trainer.
        kwargs.setdefault("gpu_memory_utilization", 0.3)
        kwargs.setdefault("logprobs_mode", "processed_logprobs")
        self.llm = LLM(model, enable_sleep_mode=True, **kwargs)
        self._sleeps = sleep
        self._step = -1
        self._seeds = random.Random()
        if sleep:
            self.llm.sleep(level=2)

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """The trainer has repeated each prompt already, so each gets one completion."""
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        _refuse(
            pictures=images is not None,
            tools=bool(trainer.tools),
            FSDP=trainer.is_fsdp_enabled,
            DeepSpeed=trainer.is_deepspeed_enabled,
        )
        params = self._sampling_params(trainer, len(prompts))
        if self._sleeps:
            torch.cuda.empty_cache()
        model = trainer.accelerator.unwrap_model(trainer.model)
        self.llm.update_weights(checkpoint_tensors(model), version=trainer.state.global_step)
        if self._sleeps:
            # An adapter's merged copies have been freed into PyTorch's cache.
            torch.cuda.empty_cache()
        self.llm.wake_up()
        choices = [result.outputs[0] for result in self.llm.generate(prompt_ids, params, use_tqdm=False)]
        if self._sleeps:
            self.llm.sleep(level=2)
        logprobs = [
            [entries[token].logprob for token, entries in zip(choice.token_ids, choice.logprobs or [], strict=True)]
            for choice in choices
        ]
        return {"prompt_ids": prompt_ids, "completion_ids": [it.token_ids for it in choices], "logprobs": logprobs}

    def _sampling_params(self, trainer: Any, count: int) -> list[SamplingParams]:
        args, step = trainer.args, trainer.state.global_step
        settings = {
            "temperature": args.temperature,
            "top_p": args.top_p,
            "top_k": args.top_k,
            "min_p": args.min_p,
            "repetition_penalty": args.repetition_penalty,
            "max_tokens": args.max_completion_length,
            "stop_token_ids": trainer.eos_token_ids,
        }
        settings |= args.generation_kwargs or {}
        # Seeds follow from the step, so that a run which is resumed does not draw the noise of its first steps again.
        if step != self._step:
            self._step = step
            self._seeds.seed(f"{settings.get('seed', args.seed)}/{args.process_index}/{step}")
        fixed = {"n": 1, "logprobs": 0}
        return [
            SamplingParams.from_optional(**settings | fixed | {"seed": self._seeds.getrandbits(62)})
            for _ in range(count)
        ]


def checkpoint_tensors(model: Any) -> dict[str, Any]:
    """The tensors of a transformers model as it would save them, with any LoRA adapter of PEFT's merged in."""
    if not is_peft_model(model):
        return dict(revert_weight_conversion(model, model.state_dict()))
    return dict(revert_weight_conversion(model.get_base_model(), dict(_merged(model))))


def _merged(model: Any) -> Iterator[tuple[str, Any]]:
    """The model stays as it is: to merge and unmerge in place would round its weights at every step."""
    from peft.tuners.lora import Embedding, Linear
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    base = model.get_base_model()
    _refuse(prompt_learning=model.active_peft_config.is_prompt_learning)
    updated = {}
    for name, module in base.named_modules():
        _refuse(modules_to_save=isinstance(module, AuxiliaryTrainingWrapper))
        if isinstance(module, BaseTunerLayer):
            is_plain = type(module) in (Linear, Embedding) and not module.lora_variant
            _refuse(**{"adapters other than plain LoRA": not is_plain or any(module.lora_bias.values())})
            updated[f"{name}.base_layer.weight"] = module
    for name, tensor in base.state_dict().items():
        if ".lora_" in name:
            continue
        if (layer := updated.get(name)) is not None and not layer.merged:
            with torch.no_grad():
                deltas = [layer.get_delta_weight(adapter) for adapter in layer.active_adapters if adapter in layer.r]
                tensor = sum(deltas, tensor).to(tensor.dtype)
        yield name.replace(".base_layer", ""), tensor


def _refuse(**features: bool) -> None:
    for name, is_used in features.items():
        if is_used:
            raise ValueError(f"tokmill's rollouts do not support {name}")
