"""TRL's trainer and lm-eval, on the package's adapters for them."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import checkpoints
import test_families
import test_lm_eval
import tokmill.lm_eval
from tokmill import LLM, SamplingParams
from tokmill.trl import Rollout, checkpoint_tensors

from .conftest import ROOT
from .test_weights import roll, trained

TEMPERATURE = 0.7


def gap_to_trainer(model, rollouts):
    """The mean distance between the logprobs of the rollouts and those that the model has now."""
    gaps = []
    for prompt, completion, logprobs in zip(*rollouts.values(), strict=True):
        ids = torch.tensor([prompt + completion], device=model.device)
        with torch.no_grad():
            logits = model(ids).logits[0, len(prompt) - 1 : -1].cpu() / TEMPERATURE
        gaps.append(logits.log_softmax(-1)[range(len(completion)), completion] - torch.tensor(logprobs))
    return torch.cat(gaps).abs().mean().item()


@pytest.mark.parametrize("is_lora", [False, True])
def test_each_step_of_grpo_samples_from_the_trainers_present_weights(tiny, options, tmp_path, monkeypatch, is_lora):
    rollout, seen = Rollout(tiny, sleep=is_lora, **options), []
    calls = Mock()
    for owner, name in ((torch.cuda, "empty_cache"), (rollout.llm, "update_weights"), (rollout.llm, "wake_up")):
        getattr(calls, name).side_effect = getattr(owner, name)
        monkeypatch.setattr(owner, name, getattr(calls, name))

    def watched(prompts, trainer):
        calls.reset_mock()
        rollouts = rollout(prompts, trainer)
        # An engine that wakes needs the memory of the merged copies, which PyTorch would keep in its cache.
        between = ["empty_cache"] if is_lora else []
        assert [name for name, *_ in calls.mock_calls] == [*between, "update_weights", *between, "wake_up"]
        seen.append((rollouts, gap_to_trainer(trainer.model, rollouts)))
        return rollouts

    settings = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
    settings |= {"max_steps": 2, "learning_rate": 0.01, "temperature": TEMPERATURE, "bf16": False}
    trainer = GRPOTrainer(
        model=str(tiny),
        reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        args=GRPOConfig(tmp_path, use_cpu=options["platform"] != "cuda", save_strategy="no", **settings),
        train_dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": "Hi"}] if is_lora else "Hi"]}),
        peft_config=LoraConfig(target_modules="all-linear") if is_lora else None,
        rollout_func=watched,
    )
    trainer.train()
    (first, first_gap), (second, second_gap) = seen
    assert len({tuple(ids) for ids in first["completion_ids"] + second["completion_ids"]}) == 8
    # The step has moved the logprobs far more than rounding does.
    assert (
        max(first_gap, second_gap) < 0.05 and gap_to_trainer(AutoModelForCausalLM.from_pretrained(tiny), second) > 0.3
    )
    assert rollout.llm.is_sleeping() == is_lora


def test_an_adapter_that_merging_would_get_wrong_is_refused(tiny):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), LoraConfig(use_dora=True))
    with pytest.raises(ValueError, match="plain LoRA"):
        checkpoint_tensors(model)


@pytest.mark.parametrize("name", ["mixtral", "granite-moe", "nemotron-moe"])
def test_a_model_that_transformers_renames_is_handed_over_as_it_would_be_saved(options, tmp_path, name):
    old = checkpoints.write(tmp_path / "old", *test_families.MODELS[name])
    model, new = trained(old, tmp_path, torch.bfloat16)
    llm = LLM(old, enable_sleep_mode=True, **options)
    llm.update_weights(checkpoint_tensors(model))
    assert roll(llm) == roll(LLM(new, **options))


def test_lm_eval_gives_the_scores_that_it_gives_through_the_server(tiny, server, options):
    ours = test_lm_eval.evaluate("tokmill", pretrained=str(tiny), **options)
    served = test_lm_eval.evaluate("local-completions", model=str(tiny), base_url=server.url + "/v1/completions")
    assert len(ours) == 6 and ours == pytest.approx(served, rel=1e-9)


def test_lm_eval_generates_until_a_stop_and_scores_past_the_context(tiny, llm, options):
    model = tokmill.lm_eval.TokmillLM(str(tiny), **options | {"max_model_len": 32})

    def ask(method, *arguments):
        return getattr(model, method)([tokmill.lm_eval.Instance(method, {}, arguments, 0)])[0]

    (greedy,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8, logprobs=0))[0].outputs
    stop = greedy.text[-2:]
    assert ask("generate_until", "Hello", {"until": [stop], "max_gen_toks": 8}) == greedy.text.split(stop)[0]
    prompt = model.tok_encode("Hello")
    requests = [(None, prompt, greedy.token_ids), (None, prompt, [token ^ 1 for token in greedy.token_ids])]
    (total, is_greedy), (_, is_other_greedy) = model._loglikelihood_tokens(requests)
    assert (total, is_greedy, is_other_greedy) == (pytest.approx(greedy.cumulative_logprob), True, False)
    assert ask("loglikelihood", "x" * 99, "abc") == ask("loglikelihood", "x" * 28, "abc")
    assert ask("loglikelihood_rolling", "abc" * 40) < ask("loglikelihood_rolling", "abc" * 10) < 0


@pytest.mark.slow
@pytest.mark.hub
def test_the_grpo_example_raises_its_reward(environment):
    printed = subprocess.check_output([sys.executable, ROOT / "examples/grpo.py"], env=environment, text=True)
    rewards = [float(word) for word in printed.split("rewards:")[1].split()]
    assert sum(rewards[-3:]) > 1.5 * sum(rewards[:3]), rewards
