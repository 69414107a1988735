"""Models of speech and pictures with seeded random weights, as transformers and diffusers write them.

The default sizes are tiny, for tests.  `WHISPER_SMALL` and `Z_IMAGE` are the real models'.
"""

from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from tokenizers import pre_tokenizers

WHISPER_SMALL = {"words": 50_257, "width": 768, "heads": 12, "layers": 12}
Z_IMAGE: dict[str, Any] = {
    "text": {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "transformer": {"dim": 3840, "n_heads": 30, "n_kv_heads": 30, "n_layers": 30, "axes_dims": [32, 48, 48]},
    "vae": {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2},
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think></think>{% endif %}"
)
PARTS = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<end_of_utterance>{% endfor %}assistant:"
)
GEMMA_TEXT: dict[str, Any] = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    # Less than a picture.
    "sliding_window": 37,
    "tie_word_embeddings": False,
}


def randomise(model: Any) -> Any:
    """Makes every weight count.  The libraries start some at zero, and most too small to move a result."""
    for name, values in model.named_parameters():
        if name.endswith("bias"):
            values.data.normal_(0, 0.2)
        elif values.ndim == 1:
            values.data.normal_(1, 0.2)
        else:
            values.data.normal_(0, 1 if "pad_token" in name else values[0].numel() ** -0.5)
    return model.eval()


def vocabulary(size: int) -> dict[str, Any]:
    """The 256 bytes, and then words whose number is their id."""
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"Ġw{i}" for i in range(256, size)]
    return {"vocab": {word: i for i, word in enumerate(words)}, "merges": []}


def whisper(folder: Path, words: int = 600, width: int = 128, heads: int = 2, layers: int = 2) -> Path:
    """It never ends a window by itself, and draws only whole words."""
    torch.manual_seed(0)
    languages = [f"<|{code}|>" for code in list(transformers.models.whisper.tokenization_whisper.LANGUAGES)[:99]]
    tasks = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
    specials = ["<|startoftranscript|>", *languages, *(f"<|{task}|>" for task in tasks)]
    tokenizer = transformers.WhisperTokenizer(**vocabulary(words), pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"additional_special_tokens": specials})
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)

    ids = tokenizer.get_vocab()
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], words) | {
        "decoder_start_token_id": words + 1
    }
    sides = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sizes = {f"{side}_{key}": size for side in ["encoder", "decoder"] for key, size in sides.items()}
    config = transformers.WhisperConfig(vocab_size=len(ids), d_model=width, begin_suppress_tokens=None, **sizes, **ends)
    # With a tied head, random weights would repeat one word.
    config.tie_word_embeddings = False
    model = randomise(transformers.WhisperForConditionalGeneration(config))
    # Or else the timestamps together would outweigh every word.
    model.proj_out.weight.data[:words] *= 3
    model.model.decoder.embed_positions.weight.data.normal_()
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={language: ids[language] for language in languages},
        task_to_id={task: ids[f"<|{task}|>"] for task in tasks[:2]},
        prev_sot_token_id=ids["<|startofprev|>"],
        no_timestamps_token_id=ids["<|notimestamps|>"],
        max_initial_timestamp_index=50,
        suppress_tokens=[*range(256), *range(words, ids["<|notimestamps|>"])],
        max_length=448,
        **ends,
    )
    model.half().save_pretrained(folder)
    return folder


def idefics3(folder: Path) -> Path:
    """Its tiles have 64 pixels to a side and 4 tokens, and a picture has up to 3 of them to a side."""
    torch.manual_seed(0)
    tokenizer = transformers.GPT2Tokenizer(**vocabulary(400))
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places]
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    pictures = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 192}, max_image_size={"longest_edge": 64})
    transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=PARTS).save_pretrained(folder)

    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "max_position_embeddings": 4096, "pad_token_id": 0}
    config = transformers.Idefics3Config(
        text_config=sizes | text,
        vision_config=sizes | {"image_size": 64, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    randomise(transformers.Idefics3ForConditionalGeneration(config)).bfloat16().save_pretrained(folder)
    return folder


def qwen_vision(folder: Path, kind: str, text: dict[str, Any], vision: dict[str, Any], seed: int = 0) -> Path:
    """A token has 32 pixels to a side, and a picture 4 to 96 tokens.  `text` and `vision` change those configs."""
    torch.manual_seed(seed)
    tokenizer = transformers.GPT2Tokenizer(**vocabulary(400))
    marks = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    marks |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    tokenizer.add_special_tokens({"additional_special_tokens": [*marks.values(), "<end_of_utterance>"]})
    size = {"shortest_edge": 4 * 32 * 32, "longest_edge": 96 * 32 * 32}
    pictures = transformers.Qwen2VLImageProcessor(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    template = PARTS.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    videos = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(pictures, tokenizer, videos, chat_template=template).save_pretrained(folder)

    text = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 3, "head_dim": 128} | text
    text = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)} | text
    tower = {"hidden_size": 144, "intermediate_size": 200, "depth": 3, "num_heads": 2, "num_position_embeddings": 49}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    vision = tower | {"out_hidden_size": text["hidden_size"]} | vision
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.model.visual.pos_embed.weight.data.normal_()
    model.bfloat16().save_pretrained(folder)
    return folder


def gemma_tokenizer(marks: dict[str, str]) -> Any:
    """Bytes, some words, and special tokens by their roles."""
    tokenizer = transformers.GPT2Tokenizer(**vocabulary(400), pad_token="<pad>", extra_special_tokens=marks)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end_of_utterance>"]})
    return tokenizer


def gemma3_vision(folder: Path, text: dict[str, Any], seed: int = 0) -> Path:
    """A picture has 112 pixels and 7 tokens to a side.  `text` changes that config."""
    torch.manual_seed(seed)
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = gemma_tokenizer(marks)
    pictures = transformers.Gemma3ImageProcessor(size={"height": 112, "width": 112})
    template = PARTS.replace("<image>", marks["boi_token"])
    transformers.Gemma3Processor(pictures, tokenizer, template, image_seq_length=49).save_pretrained(folder)

    tower = {"hidden_size": 144, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {f"{role}_index": tokenizer.convert_tokens_to_ids(mark) for role, mark in marks.items()}
    config = transformers.Gemma3Config(
        text_config=GEMMA_TEXT | {"vocab_size": len(tokenizer), "query_pre_attn_scalar": 64} | text,
        vision_config=tower | {"image_size": 112, "patch_size": 8},
        mm_tokens_per_image=49,
        tie_word_embeddings=False,
        **ids,
    )
    model = randomise(transformers.Gemma3ForConditionalGeneration(config))
    for name, values in model.named_parameters():
        # These norms add one to their gains.
        if name.endswith("norm.weight") and "vision_tower" not in name:
            values.data -= 1
    model.bfloat16().save_pretrained(folder)
    return folder


def gemma4_vision(folder: Path, text: dict[str, Any], vision: dict[str, Any], seed: int = 0) -> Path:
    """A token has 12 pixels to a side, and a picture up to 70 tokens.  `text` and `vision` change those configs."""
    torch.manual_seed(seed)
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokenizer = gemma_tokenizer(marks | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"})
    pictures = transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    sounds, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    template = PARTS.replace("<image>", marks["image_token"])
    transformers.Gemma4Processor(sounds, pictures, tokenizer, videos, template).save_pretrained(folder)

    sizes = dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], len(tokenizer))
    sizes |= {"global_head_dim": 128, "hidden_size_per_layer_input": 0, "pad_token_id": tokenizer.pad_token_id}
    tower = {"hidden_size": 144, "intermediate_size": 200, "num_hidden_layers": 2, "position_embedding_size": 420}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 72, "patch_size": 4}
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(mark) for role, mark in marks.items()}
    config = transformers.Gemma4Config(
        text_config=GEMMA_TEXT | sizes | text, vision_config=tower | vision, tie_word_embeddings=False, **ids
    )
    model = randomise(transformers.Gemma4ForConditionalGeneration(config))
    for name, values in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("q_norm.weight"):
            # Nothing else scales the scores.
            values.data *= 2 * len(values) ** -0.5
        elif name.endswith(("position_embedding_table", "std_bias")):
            values.data.normal_(0, 6 if name.endswith("std_bias") else 0.5)
        elif name.endswith("std_scale"):
            values.data.uniform_(0.5, 1.5)
        elif name.endswith(("_min", "_max")) and "layers.0.mlp" not in name:
            # The others stay infinite.
            values.data.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        elif ".experts." in name:
            values.data.normal_(0, values.shape[-1] ** -0.5)
    model.bfloat16().save_pretrained(folder)
    return folder


def z_image_pipeline(**sizes: dict[str, Any]) -> Any:
    """In bf16.  `sizes` changes the configs of its text encoder, transformer, VAE and scheduler."""
    import diffusers

    torch.manual_seed(0)
    tokenizer = transformers.Qwen2Tokenizer(**vocabulary(300), chat_template=CHATML)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    text = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": len(tokenizer)} | sizes.get("text", {})
    transformer = {"dim": 192, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "axes_dims": [16, 24, 24]}
    transformer |= {"cap_feat_dim": text["hidden_size"], "axes_lens": [1536, 512, 512]} | sizes.get("transformer", {})
    vae: dict[str, Any] = {"block_out_channels": [32, 32, 64, 160], "layers_per_block": 1, "latent_channels": 16}
    vae |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae |= {"scaling_factor": 0.3611, "shift_factor": 0.1159, "use_post_quant_conv": False} | sizes.get("vae", {})
    pipeline = diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**{"shift": 3.0} | sizes.get("scheduler", {})),
        vae=randomise(diffusers.AutoencoderKL(**vae)).bfloat16(),
        text_encoder=randomise(transformers.Qwen3Model(transformers.Qwen3Config(**text))).to(torch.bfloat16),
        tokenizer=tokenizer,
        transformer=randomise(diffusers.ZImageTransformer2DModel(**transformer)).bfloat16(),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def z_image(folder: Path, **sizes: dict[str, Any]) -> Path:
    z_image_pipeline(**sizes).save_pretrained(folder)
    return folder


def noise(seed: int, width: int, height: int) -> Any:
    """The latents that tokmill starts a picture from, as diffusers takes them."""

    def mix(x: Any) -> Any:
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        return x ^ x >> 31

    counts = numpy.arange(1, width * height // 4 + 1, dtype=numpy.uint64)
    bits = mix(mix(numpy.array([seed], numpy.uint64)) + counts * 0x9E3779B97F4A7C15)
    radius, angle = ((half + 0.5) / 2**32 for half in [bits >> 32, bits & 0xFFFFFFFF])
    values = torch.from_numpy(numpy.sqrt(-2 * numpy.log(radius)) * numpy.cos(2 * numpy.pi * angle)).float()
    return (
        values.view(height // 16, width // 16, 2, 2, 16).permute(4, 0, 2, 1, 3).reshape(1, 16, height // 8, width // 8)
    )
