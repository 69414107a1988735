"""Each way in which a model can hold its tokenizer, against the ids of transformers' AutoTokenizer."""

import base64
import functools
import io
import json
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

import checkpoints
import gguf_files
import test_prompts

LICENSE = (Path(__file__).parent.parent / "LICENSE").read_text()
TEXTS = [
    LICENSE[:1500],
    "a<s>[INST] Hello [/INST] there</s><s> the</s>  the<unk>\n<s>",
    " the  work   1234 cafe\u0301 x\u0301y हिन्दी 🦀\r\n\tI'M we'd a/b/\n/ ",
    "a <|extra|> the<|listed|>the <|spaced|> the<user>the <|endoftext|> the<pad>",
]
ROLES = {"bos_token": "<s>", "eos_token": "</s>"}


@functools.cache
def pieces(kind="bpe"):
    """A `tokenizer.model` with the settings of Llama 2's, or a unigram one with SentencePiece's defaults."""
    llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False} if kind == "bpe" else {}
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LICENSE.splitlines()),
        model_writer=file,
        model_type=kind,
        vocab_size=600,
        byte_fallback=True,
        control_symbols=["[INST]", "[/INST]"],
        user_defined_symbols=["<user>"],
        num_threads=1,
        minloglevel=2,
        **llama,
    )
    return file.getvalue()


def llama_2_json():
    """Its normalizer puts a space after every special token."""
    model = sentencepiece.SentencePieceProcessor(model_proto=pieces())
    vocab = {model.id_to_piece(id): id for id in range(len(model))}
    tokenizer = Tokenizer(models.BPE(vocab, generate_merges(vocab), unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return {"tokenizer.json": tokenizer.to_str()}


@functools.cache
def byte_level():
    """Its merges cross the borders of words, so that the way of splitting them shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=spell.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*LICENSE.splitlines(), *[TEXTS[2]] * 20], trainer)
    return tokenizer.to_str()


def byte_level_json():
    return {"tokenizer.json": byte_level()}


def vocab_and_merges():
    model = json.loads(byte_level())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    added = json.dumps({"<|endoftext|>": 600, "<|listed|>": 601})
    return {
        "vocab.json": json.dumps(model["vocab"]),
        "merges.txt": "#version: 0.2\n" + merges,
        "added_tokens.json": added,
    }


def ranks():
    byte = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocab = json.loads(byte_level())["model"]["vocab"]
    return [base64.b64encode(bytes(map(byte.get, word))).decode() for word in sorted(vocab, key=vocab.get)]


def tiktoken():
    return {"tokenizer.model": "".join(f"{token} {rank}\n" for rank, token in enumerate(ranks()))}


def tekken():
    config = {"pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+", "default_vocab_size": 500}
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    file = {
        "config": config | {"default_num_special_tokens": 10},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(ranks())],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(specials)],
    }
    return {"tekken.json": json.dumps(file)}


def model_file(kind="bpe"):
    return {"tokenizer.model": pieces(kind)}


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
LISTED = {
    "added_tokens_decoder": {
        "1": {"content": "<s>", "special": True, "rstrip": True, "normalized": False},
        "600": {"content": "<|listed|>", "special": False},
        "601": {"content": "<|spaced|>", "special": True, "lstrip": True, "rstrip": True},
    },
    "additional_special_tokens": ["<|extra|>"],
    "pad_token": "<pad>",
}
# The family in config.json, the files, and tokenizer_config.json.
FOLDERS = {
    "llama-2": ("llama", llama_2_json, LLAMA | {"legacy": False, "add_bos_token": False, "add_eos_token": True}),
    "legacy": ("llama", llama_2_json, LLAMA | LISTED | {"legacy": True}),
    "no-prefix": ("llama", llama_2_json, LLAMA | {"add_prefix_space": False}),
    "mistral": ("mistral", llama_2_json, LLAMA | ROLES),
    "gemma-class": ("llama", llama_2_json, {"tokenizer_class": "GemmaTokenizerFast"}),
    "llama-3-misnamed": ("llama", byte_level_json, LLAMA),
    "gpt-2-class": ("llama", byte_level_json, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "qwen3.5-class": ("llama", byte_level_json, {"tokenizer_class": "Qwen3_5Tokenizer"}),
    "qwen2-misnamed": ("qwen2", byte_level_json, LLAMA),
    "model-llama": ("llama", model_file, LLAMA | LISTED | {"add_bos_token": True}),
    "model-mistral": ("mistral", model_file, LLAMA | LISTED | {"add_eos_token": True}),
    "model-not-legacy": ("mistral", model_file, {"legacy": False}),
    "model-unigram": ("llama", functools.partial(model_file, "unigram"), {"tokenizer_class": "TokenizersBackend"}),
    "tiktoken": ("mistral", tiktoken, {"added_tokens_decoder": {"603": {"content": "<|listed|>", "special": True}}}),
    "tekken": ("mistral", tekken, ROLES | {"add_bos_token": True}),
    "vocab-qwen3": ("qwen3", vocab_and_merges, {}),
    "vocab-gpt-2": ("llama", vocab_and_merges, {"tokenizer_class": "GPT2Tokenizer"}),
}


def write_tokenizer(folder, files, settings):
    for name, contents in (files | {"tokenizer_config.json": json.dumps(settings)}).items():
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_has_the_ids_of_autotokenizer(serve, tmp_path, name):
    family, files, settings = FOLDERS[name]
    shape = {"vocab_size": 640, "hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    checkpoints.write_weights(tmp_path, family, shape)
    write_tokenizer(tmp_path, files(), settings)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    with serve(tmp_path) as server:
        for text in TEXTS:
            assert server.post("/tokenize", prompt=text)["tokens"] == tokenizer.encode(text), text


def assert_gguf_has_the_ids(serve, folder, tokenizer, family, pre):
    size = tokenizer.get_vocab_size()
    shape = {"vocab_size": size, "hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    checkpoints.write_weights(folder, family, shape | {"num_hidden_layers": 1, "tie_word_embeddings": True})
    keys, tensors, _ = gguf_files.convert(folder)
    keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer.")}
    keys |= gguf_files.tokenizer_keys(tokenizer, pre, size)
    with serve(gguf_files.write(folder / "model.gguf", keys, tensors)) as server:
        for text in [*TEXTS, test_prompts.AWKWARD]:
            assert server.post("/tokenize", prompt=text)["tokens"] == tokenizer.encode(text).ids, text


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "family", "pre"),
    [
        (test_prompts.SMOLLM3, "llama", "smaug-bpe"),
        (test_prompts.GRANITE_3_3, "granite", "refact"),
        (test_prompts.GRANITE_4, "granite", "dbrx"),
    ],
)
def test_a_real_vocabulary_in_a_gguf_file_has_the_ids_of_autotokenizer(serve, tmp_path, model, family, pre):
    assert_gguf_has_the_ids(serve, tmp_path, AutoTokenizer.from_pretrained(model).backend_tokenizer, family, pre)


@pytest.mark.parametrize("pre", ["gpt-4o", "qwen35"])
def test_a_gguf_pre_tokenizer_splits_words_as_in_transformers(serve, tmp_path, pre):
    tokenizer = Tokenizer.from_str(byte_level())
    split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[pre]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    tokenizer.normalizer = normalizers.NFC() if pre == "qwen35" else None
    assert_gguf_has_the_ids(serve, tmp_path, tokenizer, "llama", pre)
