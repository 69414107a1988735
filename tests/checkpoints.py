"""Small random checkpoints, written by transformers, and their FP8 versions in each published layout."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB = 512
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "eos_token_id": VOCAB - 1,
    "bos_token_id": None,
    "pad_token_id": None,
}
FP8_MAX = 448
# The families that store each gain less one.
GAINS_LESS_ONE = ("gemma3", "qwen3_5", "qwen3_next")


def write_weights(folder, family, config, dtype=torch.bfloat16, **saving):
    """A model in which every feature moves the logits. With transformers' own initial values, most would not."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | config))
    for name, values in model.named_parameters():
        if family == "gemma4_text" and name.endswith("q_norm.weight"):
            # Nothing else scales its scores.
            values.data.normal_(1.25, 0.25).mul_(len(values) ** -0.5)
        elif name.endswith(("router.scale", "per_expert_scale")):
            values.data.normal_(8 if "router.scale" in name else 1, 0.25)
        elif re.search(r"norm(_\d|_f)?\.weight", name):
            is_less_one = family.startswith(GAINS_LESS_ONE) and "linear_attn" not in name
            values.data.normal_(0.25 if is_less_one else 1.25, 0.25)
        elif name.endswith("A_log"):
            # From heads that remember hundreds of tokens to those that forget within a few.
            values.data.uniform_(-6, 0)
        elif name.endswith((".mamba.dt_bias", ".mixer.dt_bias")):
            # With steps as small as in trained models, what a head recalls is about as large as what skips it.
            values.data.uniform_(-5, -2)
        elif name.endswith(".D"):
            values.data.normal_(1, 0.5)
        elif name.endswith("sinks"):
            values.data.normal_(4, 2)
        elif name.endswith("bias"):
            values.data.normal_(0, 0.5)
        else:
            values.data.normal_(0, values.shape[-1] ** -0.5)
    for name, values in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            values.normal_(0, 0.1)
        elif name.endswith("layer_scalar"):
            values.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, **saving)


def write(folder, family, config, **options):
    """Those weights, and a tokenizer for them."""
    write_weights(folder, family, config, **options)
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"Ġw{i}" for i in range(256, VOCAB - 1)]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>").save_pretrained(folder)
    return folder


def edit(source, folder, config=None, tensors=None):
    """A copy of a checkpoint, with fields of its config replaced (or removed, by None) or with other tensors."""
    shutil.copytree(source, folder)
    fields = json.loads((folder / "config.json").read_text()) | (config or {})
    removed = [key for key, value in (config or {}).items() if value is None]
    (folder / "config.json").write_text(json.dumps({key: fields[key] for key in fields if key not in removed}))
    if tensors:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def quantize(source, folder, scheme, suffix, block, scale_dtype):
    """An FP8 copy of a checkpoint, and its twin: an f32 checkpoint of exactly the values that the copy stands for.

    `block` is the rows and columns that share a scale, where None is all of them.
    """
    stored, exact = {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        stored[name], exact[name] = values, values.float()
        if name.endswith(
            (
                "_proj.weight",
                "_proj",
                "_mqa.weight",
                "_qkv.weight",
                "_z.weight",
                "_qkvz.weight",
                ".w1.weight",
                ".w2.weight",
                ".w3.weight",
            )
        ):
            stored[name], scales, exact[name] = to_fp8(values.float(), block, scale_dtype)
            stored[name + suffix] = scales.squeeze() if block == (None, None) else scales
            if scheme.get("activation_scheme") == "static":
                stored[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.05)
    copy = edit(source, folder / "fp8", {"quantization_config": scheme}, stored)
    return copy, edit(source, folder / "twin", {"dtype": "float32"}, exact)


def to_fp8(values, block, scale_dtype):
    rows, cols = values.shape[-2:]
    size = (block[0] or rows, block[1] or cols)
    peaks = torch.nn.functional.max_pool2d(values.abs()[None], size, ceil_mode=True)[0]
    # Random blocks have nearly one peak. Spread the scales, so that a wrong one shows.
    scales = (peaks / FP8_MAX * torch.empty_like(peaks).uniform_(1.01, 4)).to(scale_dtype)
    spread = scales.float().repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)[..., :rows, :cols]
    stored = (values / spread).to(torch.float8_e4m3fn)
    return stored, scales, stored.float() * spread
