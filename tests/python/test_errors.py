"""A mistake raises an ordinary exception that names the argument, and the model goes on working."""

import pytest
import torch

from tokmill import LLM, LoRARequest, SamplingParams, StructuredOutputsParams


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"max_model_length": 9}, TypeError, "unexpected keyword argument 'max_model_length'"),
        ({"max_model_len": "long"}, ValueError, "'long' for 'max_model_len"),
        ({"max_model_len": 10**6}, ValueError, "max_model_len"),
        ({"gpu_memory_utilization": float("nan")}, ValueError, "gpu_memory_utilization: "),
        ({"enable_lora": "yes"}, ValueError, "enable_lora: give true or false"),
        ({"hf_overrides": lambda config: config}, TypeError, "hf_overrides: .*function"),
        ({"dtype": torch.float32}, ValueError, "dtype float32 is not supported"),
        ({"skip_tokenizer_init": True}, ValueError, "skip_tokenizer_init is not supported"),
        ({"seed": "1"}, TypeError, "seed is '1'"),
    ],
)
def test_a_bad_argument_of_a_model_is_named(tiny, options, arguments, kind, words):
    with pytest.raises(kind, match=words):
        LLM(tiny, **options | arguments)


def test_vllms_defaults_and_hints_pass(tiny, options, caplog):
    defaults = {"trust_remote_code": False, "skip_tokenizer_init": False, "allowed_local_media_path": ""}
    defaults |= {"quantization": None, "enable_lora": False, "hf_token": True, "logits_processors": []}
    llm = LLM(tiny, enforce_eager=True, enable_prefix_caching=False, **options | defaults)
    assert [record.message.split(":")[0] for record in caplog.records] == ["enforce_eager has no effect"]
    assert [llm.generate("a" * 40)[0].num_cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature: "),
        ({"top_p": "high"}, "top_p: invalid type"),
        ({"n": 0}, r"\bn\b"),
        ({"max_tokens": -1}, "max_tokens: invalid value"),
        ({"logprobs": -1}, "logprobs: invalid value"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {9999: 1}}, "logit_bias"),
        ({"stop": "a", "detokenize": False}, "stop needs detokenize"),
        ({"logprob_token_ids": [0]}, "logprob_token_ids is not supported"),
        ({"structured_outputs": StructuredOutputsParams(regex="(")}, "regex"),
        ({"structured_outputs": StructuredOutputsParams()}, "structured_outputs needs one of"),
        ({"structured_outputs": StructuredOutputsParams(json={}, whitespace_pattern=" ")}, "whitespace_pattern"),
    ],
)
def test_a_bad_sampling_field_is_named(llm, fields, words):
    with pytest.raises(ValueError, match=words):
        llm.generate("a", SamplingParams(**fields))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda llm: llm.generate(["a", "b" * 5000]), ValueError, r"prompts\[1\]: .*4096"),
        (lambda llm: llm.generate(["a", None]), TypeError, r"prompts\[1\]: a prompt is a NoneType"),
        (lambda llm: llm.generate([[1, -1]]), ValueError, r"prompt_token_ids\[1\]"),
        (lambda llm: llm.generate("\ud800"), ValueError, "prompt: .*surrogates"),
        (lambda llm: llm.generate([{"role": "user", "content": "a"}]), ValueError, "goes to chat"),
        (lambda llm: llm.generate({"prompt_embeds": torch.ones(2, 2)}), ValueError, "prompt_embeds"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"video": 1}}), ValueError, "has video"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}}), ValueError, "no pictures"),
        (lambda llm: llm.generate("a", {"n": 2}), TypeError, "sampling_params is a dict"),
        (lambda llm: llm.generate(["a"], [SamplingParams()] * 2), ValueError, "sampling_params has 2 items for 1"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("a", 1, "b")), ValueError, "enable_lora=True"),
        (lambda llm: llm.generate("a", tokenization_kwargs={"padding": True}), ValueError, "has padding"),
        (lambda llm: llm.generate("a", tokenization_kwargs={"max_length": 8}), ValueError, "has max_length"),
        (lambda llm: llm.chat("Hello"), TypeError, "messages must be a list"),
        (lambda llm: llm.chat([{"content": "a"}]), ValueError, "role"),
        (lambda llm: llm.embed("a"), ValueError, 'convert="embed"'),
        (lambda llm: llm.sleep(), ValueError, "enable_sleep_mode"),
        (lambda llm: llm.sleep(3), ValueError, "level is 3"),
        (lambda llm: llm.wake_up(["all"]), ValueError, "tags is"),
    ],
)
def test_a_bad_argument_of_a_call_is_named(llm, call, kind, words):
    with pytest.raises(kind, match=words):
        call(llm)
    assert llm.generate("a")[0].finished
