"""New weights from a trainer's tensors give what a fresh load of the same weights gives."""

import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import checkpoints
import media_checkpoints
import pictures
import test_families
import test_qwen_vision
from tokmill import LLM, SamplingParams, WeightVersionSpan

NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


def roll(llm, prompt="a" * 40):
    return llm.generate(prompt, SamplingParams(seed=1, logprobs=2, ignore_eos=True))[0].outputs[0].logprobs


def trained(source, folder, dtype, loader=AutoModelForCausalLM):
    """A model whose every parameter has moved, and a save of it."""
    model = loader.from_pretrained(source, dtype=dtype)
    for values in model.parameters():
        values.data.mul_(1 + torch.randn(values.shape) / 5)
    model.save_pretrained(folder / "saved")
    return model, checkpoints.edit(source, folder / "new", tensors=load_file(folder / "saved/model.safetensors"))


@pytest.fixture
def device(platform):
    return "cuda" if platform == "cuda" else "cpu"


@pytest.mark.parametrize(
    ("name", "dtype", "quantization"),
    [
        ("llama-tied", torch.float32, None),
        ("llama", torch.float16, "fp8"),
        *((name, torch.bfloat16, None) for name in ("qwen3-moe", "qwen3.5", "gpt-oss", "gemma4-small", "deepseek")),
    ],
)
def test_a_state_dict_gives_the_bits_of_a_fresh_load(options, device, tmp_path, name, dtype, quantization):
    old = checkpoints.write(tmp_path / "old", *test_families.MODELS[name])
    model, new = trained(old, tmp_path, dtype)
    expected = roll(LLM(new, quantization=quantization, **options))
    llm = LLM(old, quantization=quantization, enable_sleep_mode=True, **options)
    assert roll(llm) != expected
    llm.update_weights(model.to(device).state_dict())
    # The trainer goes on, and the engine has its own copy.
    for values in model.parameters():
        values.data.zero_()
    assert roll(llm) == expected


def test_a_vision_tower_takes_its_tensors_too(options, device, tmp_path):
    old = media_checkpoints.qwen_vision(tmp_path / "old", "qwen3_vl", *test_qwen_vision.MODELS["qwen3_vl"], 0)
    model, new = trained(old, tmp_path, torch.bfloat16, AutoModelForImageTextToText)
    text = "<|vision_start|><|image_pad|><|vision_end|>What?"
    prompt = {"prompt": text, "multi_modal_data": {"image": pictures.png(70, 90)}}
    llm = LLM(old, enable_sleep_mode=True, **options)
    before = roll(llm, prompt)
    llm.update_weights(model.to(device).state_dict())
    assert before != roll(llm, prompt) == roll(LLM(new, **options), prompt)


def test_parameters_arrays_strided_tensors_and_a_folder_all_work(tiny, options, tmp_path):
    model, new = trained(tiny, tmp_path, torch.float32)
    expected = roll(LLM(new, **options))
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    arrays[NORM].flags.writeable = False
    strided = model.state_dict() | {DOWN: model.state_dict()[DOWN].T.contiguous().T}
    llm, references = LLM(tiny, enable_sleep_mode=True, **options), sys.getrefcount(arrays[DOWN])
    for weights in (model.named_parameters(), strided, new, arrays):
        llm.update_weights(tiny)
        llm.update_weights(weights)
        assert roll(llm) == expected
    left = sys.getrefcount(arrays[DOWN])
    assert left == references
    llm.update_weights(arrays, version=70)
    (choice,) = llm.generate("a", SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs
    assert choice.weight_versions == [WeightVersionSpan("70", 0, 3)] and llm.get_weight_version() == "70"


def test_a_bad_update_leaves_the_old_weights_serving(tiny, options, device):
    tensors = {name: 2 * tensor.to(device) for name, tensor in load_file(tiny / "model.safetensors").items()}
    last_is_nan = tensors[DOWN].clone()
    last_is_nan[-1, -1] = torch.nan
    wrong = {
        f"{NORM} in the update has shape": tensors | {NORM: torch.ones(7)},
        f"{NORM} is missing": {name: tensors[name] for name in tensors if name != NORM},
        "lora_A is no part": tensors | {"lora_A": torch.ones(7)},
        f"{DOWN} in the update holds NaN": tensors | {DOWN: last_is_nan},
        f"{NORM} in the update is F64": tensors | {NORM: tensors[NORM].double()},
        f"{NORM} is given twice": [*tensors.items(), (NORM, tensors[NORM])],
        "tie_word_embeddings": tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]},
        f"{DOWN}: it is not contiguous": tensors | {DOWN: tensors[DOWN].float().cpu().T.contiguous().numpy().T},
        f"cannot use the tensor {DOWN}": tensors | {DOWN: tensors[DOWN].to("meta")},
    }
    llm = LLM(tiny, enable_sleep_mode=True, enable_prefix_caching=False, **options)
    before = roll(llm)
    for words, weights in wrong.items():
        with pytest.raises(ValueError, match=words):
            llm.update_weights(weights)
    for weights in (torch.nn.Linear(2, 2), tensors.values(), {NORM: [1.0]}):
        with pytest.raises(TypeError, match="weights"):
            llm.update_weights(weights)
    assert roll(llm) == before and llm.get_weight_version() == "0"


def test_dropped_tensors_are_never_replaced_by_the_older_weights_on_disk(tiny, options, tmp_path):
    model, _ = trained(tiny, tmp_path, torch.bfloat16)
    llm = LLM(tiny, enable_sleep_mode=True, **options)
    llm.update_weights(model.state_dict())
    expected = roll(llm)
    for level in (0, 1):
        llm.sleep(level)
        assert llm.is_sleeping() and llm.wake_up() and roll(llm) == expected

    llm.sleep(level=2)
    with pytest.raises(RuntimeError, match="asleep"):
        roll(llm)
    with pytest.raises(RuntimeError, match="came from tensors; update them"):
        llm.wake_up()
    llm.sleep(level=2)
    assert not llm.wake_up(tags=["weights"])
    llm.update_weights(model.state_dict())
    assert llm.wake_up(tags=["kv_cache"]) and roll(llm) == expected


def test_routed_experts_are_an_array(options, tmp_path):
    folder = checkpoints.write(tmp_path, *test_families.MODELS["mixtral"])
    llm = LLM(folder, enable_return_routed_experts=True, **options)
    experts = llm.generate("abc", SamplingParams(max_tokens=2, ignore_eos=True))[0].outputs[0].routed_experts
    assert (experts.shape, experts.dtype, experts.max() < 4) == ((4, 2, 2), "uint8", True)
