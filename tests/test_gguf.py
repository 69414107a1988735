"""GGUF files against the checkpoints and the tokenizers that they were made from."""

import functools
import itertools
import json
import re
import urllib.error
from pathlib import Path

import gguf
import numpy
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer

import accuracy
import checkpoints
import fleet
import gguf_files
import test_families
import test_prompts
from conftest import GRANITE, SMOLLM, refusal
from run import free_port

IDS = test_families.IDS[:600]
# K-quants need rows of 256 values.
WIDE = {"intermediate_size": 256, "moe_intermediate_size": 256, "num_local_experts": 4, "num_experts_per_tok": 2}
# llama.cpp tells Gemma 3 27B, whose scores have a scale of their own, by its depth.
DEEP = {"num_hidden_layers": 62, "num_attention_heads": 2, "num_key_value_heads": 1, "query_pre_attn_scalar": 128}
MODELS = (
    test_families.MODELS
    | test_families.UNLIKE_TRANSFORMERS
    | {
        "gemma3-deep": ("gemma3_text", test_families.GEMMA | DEEP | {"intermediate_size": 64}),
        "gemma3-patterned": ("gemma3_text", test_families.MODELS["gemma3-odd"][1] | {"query_pre_attn_scalar": 256}),
        "llama-rope-yarn-tuned": (
            "llama",
            test_families.rope(test_families.YARN | {"beta_fast": 8.0, "truncate": False}),
        ),
        # A file does not hold the limit.
        "gpt-oss": ("gpt_oss", test_families.GPT_OSS | {"swiglu_limit": 7.0}),
        "wide": ("llama", {"intermediate_size": 512}),
        "wide-moe": ("granitemoe", test_families.GRANITE | WIDE),
    }
)
LICENSE = (Path(__file__).parent.parent / "LICENSE").read_text()
HARD = [
    test_prompts.AWKWARD,
    LICENSE[:3000],
    "",
    " ",
    " Hello  world   \n\n\n \t x",
    "I'M sure they'RE OK; we'd've HTTPServer camelCase a/b/\n//\r\n!!! ?\n",
    "1 12  123 1234\n\n12345 3.14 ½ ٣٤٥ ²",
    "e\u0301 é Å \u212b 한국어 ไทย हिन्दी 👩\u200d👩\u200d👧 \x00\x7f\ufeff",
    "abc漢字def ひらがなとカタカナ、12345個。 x.y_z(a)[b]{c}\\d`e~f@g $h €i",
    "<think>a</think> <|end|> b<|end|><|en <s> c</s>d",
]
# To train on, so that no marker becomes a plain token.
UNMARKED = HARD[:-1]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: checkpoints.write(tmp_path_factory.mktemp(name), *MODELS[name]))


@pytest.fixture(scope="module")
def logprobs(serve):
    @functools.cache
    def logprobs(model):
        with serve(model) as server:
            return accuracy.served_logprobs(server.port, IDS)

    return logprobs


@pytest.fixture
def file(checkpoint, tmp_path):
    """A file of one of MODELS, with some keys and tensors replaced."""

    def file(model="llama", keys=None, tensors=None, name="model.gguf", **options):
        own_keys, own_tensors, _ = gguf_files.convert(checkpoint(model))
        return gguf_files.write(tmp_path / name, own_keys | (keys or {}), own_tensors | (tensors or {}), **options)

    return file


@pytest.mark.parametrize(
    "name",
    ["llama", "llama-biases", "llama-tied", "llama-rope-linear", "llama-rope-yarn", "llama-rope-yarn-tuned"]
    + ["mistral", "mistral-window", "mixtral", "qwen2", "qwen3", "qwen3-moe", "granite-moe"]
    + ["granite", "smollm3", "phi3", "phi4-short", "phi4-long", "gemma3", "gemma3-deep"]
    + ["gpt-oss", "glm4-moe", "glm4-moe-lite", "deepseek", "gemma4", "gemma4-moe", "gemma4-small", "lfm2"],
)
def test_a_file_gives_the_bits_of_its_checkpoint(checkpoint, file, logprobs, name):
    assert logprobs(file(name)) == logprobs(checkpoint(name))


@pytest.mark.parametrize(("name", "architecture"), [("qwen3", "qwen3vl"), ("qwen3-moe", "qwen3vlmoe")])
def test_a_file_of_qwen3_vl_serves_its_text_model(checkpoint, logprobs, tmp_path, name, architecture):
    keys, tensors, _ = gguf_files.convert(checkpoint(name))
    keys = {key.replace(keys["general.architecture"], architecture): value for key, value in keys.items()}
    keys |= {f"{architecture}.rope.dimension_sections": [24, 20, 20, 0], f"{architecture}.n_deepstack_layers": 3}
    file = gguf_files.write(tmp_path / "model.gguf", keys | {"general.architecture": architecture}, tensors)
    assert logprobs(file) == logprobs(checkpoint(name))


def test_granite_4_without_mamba_layers_is_stored_as_a_granite_with_the_hybrids_keys(checkpoint, file, logprobs):
    keys = {"attention.head_count_kv": [2, 2], "rope.scaling.finetuned": True, "ssm.state_size": 256}
    keys |= {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 384}
    keys = {f"granite.{key}": value for key, value in keys.items()} | {"tokenizer.ggml.pre": "dbrx"}
    assert logprobs(file("granite", keys)) == logprobs(checkpoint("granite"))


def test_a_file_can_list_the_layers_that_slide_and_cap_its_logits(checkpoint, file, logprobs):
    keys = {"gemma3.attention.sliding_window_pattern": [False, True]}
    assert logprobs(file("gemma3-patterned", keys)) == logprobs(checkpoint("gemma3-patterned"))


@pytest.mark.parametrize(
    "name",
    ["qwen3.5", "qwen3.5-odd", "qwen3.5-moe", "qwen3-next", "nemotron", "nemotron-moe", "granite4", "granite4-odd"],
)
def test_a_hybrids_file_matches_transformers_with_or_without_a_draft_head(checkpoint, file, logprobs, name):
    """Not bit for bit: the file has the converter's own exp(A_log), and its value heads in another order."""
    keys, tensors = {}, {}
    if name == "qwen3.5-odd":
        keys = {"block_count": 4, "nextn_predict_layers": 1, "rope.dimension_sections": [11, 11, 10, 0]}
        keys["attention.recurrent_layers"] = [True, False, True, False]
        tensors = {"blk.3.nextn.enorm.weight": floats(256)}
    served = logprobs(file(name, {f"qwen35.{key}": value for key, value in keys.items()}, tensors))
    reference = accuracy.Reference(checkpoint(name), IDS)
    assert accuracy.Comparison(accuracy.Errors.between(served, reference.exact), reference.bf16).passes


def test_the_factors_of_llama_3s_rope_match_transformers(checkpoint, file, logprobs):
    reference = accuracy.Reference(checkpoint("llama-rope-llama3"), IDS)
    errors = accuracy.Errors.between(logprobs(file("llama-rope-llama3")), reference.exact)
    assert accuracy.Comparison(errors, reference.bf16).passes


def test_the_rust_tests_hold_each_type_to_the_values_that_the_package_reads():
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(gguf_files.TYPES_FILE).tensors}
    for kind in gguf_files.TYPES:
        stored, values = tensors[kind.name], tensors[f"{kind.name}.values"]
        assert stored.tensor_type == kind
        assert gguf.quants.dequantize(stored.data, kind).tobytes() == values.data.tobytes()


def mixed(name):
    """As llama.cpp mixes types, even among the matrices that share an input."""
    kinds = {"router": Type.F32, "embed": Type.Q6_K, "k_proj": Type.Q8_0, "v_proj": Type.F16, "output": Type.Q5_0}
    return next((kind for part, kind in kinds.items() if part in name), Type.Q4_K)


@pytest.mark.parametrize("kind", [*gguf_files.TYPES, None], ids=lambda kind: "mixed" if kind is None else kind.name)
def test_a_type_matches_the_values_that_it_stands_for(checkpoint, serve, tmp_path, pytestconfig, kind):
    folder = checkpoint("wide-moe" if kind is None else "wide")
    keys, tensors, exact = gguf_files.convert(folder, mixed if kind is None else lambda name: kind)
    with serve(gguf_files.write(tmp_path / "model.gguf", keys, tensors)) as server:
        served = accuracy.served_logprobs(server.port, IDS)
    twin = checkpoints.edit(folder, tmp_path / "twin", {"dtype": "float32"}, exact)
    reference = accuracy.Reference(twin, IDS)
    yardstick, has_blocks = reference.bf16, kind not in (Type.F32, Type.F16, Type.BF16)
    if has_blocks and pytestconfig.option.platform != "cuda":
        # Integer products take both operands in blocks, so the yardstick must round them too.
        with BlockInputs(unrounded=[WIDE["num_local_experts"]]):
            rounded = accuracy.transformers_logprobs(twin, IDS, torch.bfloat16)
        yardstick = accuracy.Errors.between(rounded, reference.exact)
    comparison = accuracy.Comparison(accuracy.Errors.between(served, reference.exact), yardstick)
    print(comparison)
    assert comparison.passes


class BlockInputs(torch.overrides.TorchFunctionMode):
    """Rounds each product's input to 8 bits, with a scale for each 32 values, unless its width is in `unrounded`."""

    def __init__(self, unrounded):
        super().__init__()
        self.unrounded = unrounded

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_linear = func is torch.nn.functional.linear and len(args[1]) not in self.unrounded
        if is_linear or "grouped_mm" in func.__name__:
            blocks = args[0].float().unflatten(-1, (-1, 32))
            scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
            args = (((blocks / scales).round() * scales).flatten(-2).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_gives_the_same_bits_by_any_part(checkpoint, file, logprobs, tmp_path, small_first_shard):
    file(name="m-Q8_0.gguf", split_max_tensors=8, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3 + small_first_shard
    for model in [parts[-1], f"{tmp_path}:q8_0"] if small_first_shard else [parts[0], tmp_path]:
        assert logprobs(model) == logprobs(checkpoint("llama"))
    parts[2].replace(parts[1])
    assert f"{parts[1].name} is not part 2 of" in refusal(parts[0])
    parts[1].unlink()
    assert f"{parts[1].name} is missing" in refusal(parts[0])
    assert f"one of {len(parts)} parts" in refusal(parts[0].rename(tmp_path / "renamed.gguf"))


def floats(*shape):
    return numpy.ones(shape, numpy.float32).view(numpy.uint8), Type.F32


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "gemma\x1b3"}, {}, r'general.architecture is "gemma\u{1b}3"'),
        ({"general.type": "adapter"}, {}, 'general.type is "adapter"'),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.block_count": 1}, {}, "blk.1.attn_k.weight is no part"),
        ({"llama.block_count": 2**31 - 1}, {}, "blk.2.attn_norm.weight is missing"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "llama.attention.head_count_kv is a list"),
        ({"llama.attention.head_count": 0}, {}, "llama.attention.head_count: invalid value"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal is false"),
        ({"llama.pooling_type": 3}, {}, "llama.pooling_type is 3"),
        ({"llama.logit_scale": 2.0}, {}, "llama.logit_scale is 2"),
        ({"llama.attn_logit_softcapping": 50.0}, {}, "llama.attn_logit_softcapping is 50"),
        ({"general.sampling.mirostat": 2}, {}, "general.sampling.mirostat is 2"),
        (
            {},
            {"output.weight": (numpy.full((512, 272), 255, numpy.uint8), Type.Q8_0)},
            "output.weight in model.gguf holds",
        ),
        ({"llama.rope.dimension_count": 32}, {}, "llama.rope.dimension_count is 32"),
        ({"llama.rope.freq_base": float("nan")}, {}, "llama.rope.freq_base: invalid"),
        ({"llama.rope.scaling.type": "longrope"}, {}, 'llama.rope.scaling.type is "longrope"'),
        ({"llama.expert_count": 4, "llama.expert_used_count": 2}, {}, "blk.0.ffn_gate_inp.weight is missing"),
        ({}, {"blk.0.attn_q.weight": floats(255, 256)}, "blk.0.attn_q.weight in model.gguf has shape [255, 256]"),
        ({}, {"blk.1.attn_sinks.weight": floats(4)}, "blk.1.attn_sinks.weight is no part"),
        ({}, {"output.weight": (numpy.zeros((512, 54), numpy.uint8), Type.TQ1_0)}, "output.weight has the type TQ1_0"),
        ({"tokenizer.ggml.model": "bert"}, {}, 'tokenizer.ggml.model is "bert"'),
        ({"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": None}, {}, "tokenizer.ggml.merges is missing"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, 'tokenizer.ggml.pre is "falcon"'),
        ({"tokenizer.ggml.pre": None}, {}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.merges": ["Ġw510 Ġw510"]}, {}, 'tokenizer.ggml.merges has "Ġw510 Ġw510"'),
        ({"tokenizer.ggml.tokens": ["a"] * 512}, {}, 'the tokens 0 and 1 are both "a"'),
        ({"tokenizer.ggml.token_type": [1, 1]}, {}, "token_type has 2 entries for 512 tokens"),
        ({"tokenizer.ggml.eos_token_id": 512}, {}, "eos_token_id is 512, but there are 512 tokens"),
        ({"tokenizer.chat_template": "{% if"}, {}, "model.gguf is not valid"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused_by_name(file, keys, tensors, message):
    assert message in refusal(file(keys=keys, tensors=tensors))


def test_ends_and_sampling_defaults_come_from_the_file(file, serve):
    tokens = gguf_files.plain_tokenizer(512)["tokenizer.ggml.tokens"]
    tokens[300:302] = ["<|eom_id|>", "</s>"]
    keys = {"tokens": tokens, "token_type": [3 if id in (300, 511) else 1 for id in range(512)], "eot_token_id": 302}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"general.sampling.top_k": 1}
    with serve(file(keys=keys)) as server:

        def reply(**fields):
            return server.post("/v1/completions", prompt=[1, 2], max_tokens=8, **fields)["choices"][0]

        reasons = [reply(logit_bias={id: 100})["finish_reason"] for id in (300, 301, 302, 511)]
        assert reasons == ["stop", "length", "stop", "stop"]
        assert reply(seed=1) == reply(temperature=0) != reply(seed=1, top_k=0)


def test_a_file_drafts_sleeps_and_replaces_weights(checkpoint, logprobs, serve, tmp_path):
    def quantized(kind):
        keys, tensors, _ = gguf_files.convert(checkpoint("wide"), lambda name: kind)
        return gguf_files.write(tmp_path / f"{kind.name}.gguf", keys, tensors)

    old, new = quantized(Type.Q8_0), quantized(Type.Q4_K)
    with serve(old, "--enable-sleep-mode", "--speculative-config", json.dumps({"model": str(new)})) as server:
        for update in [old, new, checkpoint("wide")]:
            if update != old:
                server.post("/update_weights_from_disk", model_path=str(update))
            server.post("/sleep?level=2")
            server.post("/wake_up")
            assert accuracy.served_logprobs(server.port, IDS) == logprobs(update)
        other = gguf_files.write(tmp_path / "other.gguf", *gguf_files.convert(checkpoint("llama"))[:2])
        with pytest.raises(urllib.error.HTTPError) as error:
            server.post("/update_weights_from_disk", model_path=str(other))
        assert "another model's" in error.value.read().decode()


def test_workers_share_pages_if_their_files_have_the_same_weights(file, serve, tmp_path):
    file(name="split.gguf", split_max_tensors=20)
    same, other = (
        tmp_path / "split-00001-of-00002.gguf",
        file(tensors={"output_norm.weight": floats(256)}, name="o.gguf"),
    )
    port, request = free_port(), {"model": "tiny", "prompt": IDS[:40], "max_tokens": 1}
    with serve(file(), *fleet.transfers("kv_producer", port), environment=fleet.SECRET) as producer:
        for model, cached in [(same, 32), (other, 0)]:
            lent = producer.post("/v1/completions", **request, kv_transfer_params={"do_remote_decode": True})
            with serve(model, *fleet.transfers("kv_consumer", port), environment=fleet.SECRET) as consumer:
                reply = consumer.post("/v1/completions", **request, kv_transfer_params=lent["kv_transfer_params"])
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


@pytest.fixture
def speaker(serve, tmp_path):
    """A server with these keys for a tokenizer. The weights play no part."""

    def speaker(keys, family="llama"):
        shape = {"vocab_size": len(keys["tokenizer.ggml.tokens"]), "hidden_size": 128, "num_attention_heads": 2}
        checkpoints.write_weights(tmp_path, family, shape | {"num_hidden_layers": 1, "tie_word_embeddings": True})
        own, tensors, _ = gguf_files.convert(tmp_path)
        own = {key: value for key, value in own.items() if not key.startswith("tokenizer.")}
        return serve(gguf_files.write(tmp_path / "model.gguf", own | keys, tensors))

    return speaker


def assert_same_ids(server, tokenizer, bos=()):
    for text in HARD:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert server.post("/tokenize", prompt=text)["tokens"] == [*bos, *ids], text
        assert server.post("/detokenize", tokens=ids)["prompt"] == tokenizer.decode(ids, skip_special_tokens=False)


@pytest.mark.hub
@pytest.mark.parametrize(("model", "family", "pre"), [(SMOLLM, "llama", "smollm"), (GRANITE, "granitemoe", "refact")])
def test_a_real_vocabulary_has_its_tokenizers_ids(speaker, model, family, pre):
    original, chat = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")), AutoTokenizer.from_pretrained(model)
    keys = gguf_files.tokenizer_keys(original, pre, len(chat), eos_token_id=chat.eos_token_id)
    with speaker(keys | {"tokenizer.chat_template": chat.chat_template}, family) as server:
        assert_same_ids(server, original)
        for fields in test_prompts.CHATS.values():
            assert server.post("/tokenize", **fields)["tokens"] == test_prompts.expected(chat, **fields)


# As the models' own tokenizer.json files have them.
LLAMA_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = {
    "llama-bpe": LLAMA_WORDS,
    "lfm2": LLAMA_WORDS,
    "glm4": LLAMA_WORDS,
    "qwen2": LLAMA_WORDS.replace("{1,3}", ""),
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "deepseek-v3": r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
EARLIER_PASSES = {"deepseek-v3": [r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+"]}


@pytest.mark.parametrize("pre", WORDS)
def test_a_pre_tokenizer_cuts_words_as_its_original_does(speaker, pre):
    original = Tokenizer(models.BPE(ignore_merges=pre not in ("qwen2", "deepseek-v3")))
    original.pre_tokenizer = spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained on text that is not cut, so that there are merges across every cut.
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=spell.alphabet(), max_token_length=12)
    original.train_from_iterator(UNMARKED, trainer)
    splits = [pre_tokenizers.Split(Regex(words), "isolated") for words in [*EARLIER_PASSES.get(pre, []), WORDS[pre]]]
    original.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    original.normalizer, original.decoder = normalizers.NFC() if pre == "qwen2" else None, decoders.ByteLevel()
    original.add_special_tokens(["<|start|>", "<|end|>"])
    original.add_tokens(["<think>", "</think>"])
    bos, size = original.token_to_id("<|start|>"), original.get_vocab_size()
    plain = original.token_to_id("!")
    roles = {"bos_token_id": bos, "eos_token_id": bos + 1, "padding_token_id": plain}
    with speaker(gguf_files.tokenizer_keys(original, pre, size + 50, **roles)) as server:
        assert_same_ids(server, original, [] if pre in ("qwen2", "glm4", "deepseek-v3") else [bos])
        for id, text in [(bos, ""), (plain, "!"), (original.token_to_id("<think>"), "<think>")]:
            reply = server.post("/v1/completions", prompt="a", max_tokens=1, logit_bias={id: 100})
            assert reply["choices"][0]["text"] == text
        with pytest.raises(urllib.error.HTTPError, match="400"):
            server.post("/v1/completions", prompt=[size], max_tokens=1)


def test_gemma_4s_tokenizer_merges_as_its_original_does(speaker):
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    # The rarer letters are left to their bytes.
    trained.train_from_iterator(UNMARKED, trainers.BpeTrainer(vocab_size=900, limit_alphabet=70, max_token_length=12))
    model = json.loads(trained.to_str())["model"]
    marks = dict.fromkeys(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], TokenType.CONTROL)
    kinds = marks | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(model["vocab"], TokenType.NORMAL)
    vocab = {token: id for id, token in enumerate(kinds)}
    original = GemmaTokenizer(vocab, list(map(tuple, model["merges"]))).backend_tokenizer
    keys = {"model": "gemma4", "tokens": list(kinds), "token_type": [int(kind) for kind in kinds.values()]}
    keys |= {"merges": [" ".join(pair) for pair in model["merges"]], "scores": [-1000.0] * len(kinds)}
    keys |= {"eos_token_id": 1, "bos_token_id": 2, "unknown_token_id": 3, "add_space_prefix": False}
    with speaker({f"tokenizer.ggml.{key}": value for key, value in keys.items()}) as server:
        assert_same_ids(server, original, [2])


def sentencepiece(text, ids, scores):
    """The algorithm itself: join the neighbours that score best, the first of equals, and spell the rest in bytes."""
    pieces = list(text.replace(" ", "▁"))
    while joins := [(-scores[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in scores]:
        at = min(joins)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    spelled = ([piece] if piece in scores else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return [ids[piece] for each in spelled for piece in each]


@pytest.mark.parametrize("prefix", [" ", ""])
def test_sentencepiece_joins_pieces_by_their_scores(speaker, prefix):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(LICENSE.split(), trainers.BpeTrainer(vocab_size=700))
    scores = {trained.id_to_token(id): -float(id) for id in range(700)} | {"▁" * run: -1e9 for run in range(2, 9)}
    marks = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    kinds = marks | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | dict.fromkeys(scores, TokenType.NORMAL)
    keys = {"model": "llama", "tokens": list(kinds), "token_type": [int(kind) for kind in kinds.values()]}
    keys |= {"scores": [scores.get(token, 0.0) for token in kinds], "add_space_prefix": None if prefix else False}
    ids = {token: id for id, token in enumerate(kinds)}
    with speaker({f"tokenizer.ggml.{key}": value for key, value in keys.items()}) as server:
        for text in HARD:
            runs = filter(None, re.split("(</?s>)", text))
            runs = [
                prefix + run if at == 0 and run not in marks and run[0] != " " else run for at, run in enumerate(runs)
            ]
            each = ([ids[run]] if run in marks else sentencepiece(run, ids, scores) for run in runs)
            expected = [id for run in each for id in run]
            assert server.post("/tokenize", prompt=text)["tokens"] == [1, *expected], text
            if "<s>" not in text and not text.startswith(" "):
                assert server.post("/detokenize", tokens=expected)["prompt"] == text
        reply = server.post("/v1/completions", prompt="a", guided_choice=["the Work é🦀"], max_tokens=30)
        assert reply["choices"][0]["text"] == "the Work é🦀"
