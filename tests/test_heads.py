"""Draft heads: their logits against PyTorch, and replies with them against replies without. Needs no network."""

import contextlib
import functools
import json
import re
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import accuracy
import checkpoints
import draft_heads
import lora_files
import media_checkpoints
import packed_files
import test_qwen_vision
from conftest import BINARY, refusal
from pictures import ask

# Over a draft's 20 best logprobs. States in bf16 and an output head in 8 bits move them by about 0.01.
MEAN_ERROR = 0.03
IDS = accuracy.random_ids(checkpoints.VOCAB - 1, 200)
# Noise as large as bf16's rounding moves the Qwen3.5 target's state after this token by 2%, and after some by 30%.
LONE_TOKEN = IDS[101:102]
# The shared noise outweighs the logits at this temperature, so even a random head is often right.
HOT = {"temperature": 8, "seed": 1, "max_tokens": 40, "logprobs": 20, "ignore_eos": True, "return_token_ids": True}
NO_DRAFTS = ["--speculative-config", '{"num_speculative_tokens": 0}']
ONE_OF_EACH = ["mtp-qwen3.5", "eagle3", "dspark", "assistant"]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return functools.cache(lambda kind: draft_heads.KINDS[kind](tmp_path_factory.mktemp(kind)))


@pytest.fixture
def drafting(serve, platform, tmp_path_factory):
    """A server whose lookup finds nothing, and which records each of the head's drafts."""
    if platform == "wgpu":
        pytest.skip(f"the {platform} platform does not support draft heads")

    @contextlib.contextmanager
    def drafting(head, *flags, target=None):
        config = json.dumps(head.config | {"prompt_lookup_min": 64})
        record = tmp_path_factory.mktemp("drafts") / "record"
        environment = {"TOKMILL_DRAFTS_FILE": str(record)}
        with serve(target or head.target, "--speculative-config", config, *flags, environment=environment) as server:
            server.drafts = lambda: [json.loads(line) for line in record.read_text().splitlines()]
            yield server

    return drafting


@pytest.fixture
def in_f32(monkeypatch):
    """For `MEAN_ERROR`. A processor with bf16 instructions would otherwise round the inputs of each product too."""
    monkeypatch.setenv("TOKMILL_CPU_KERNELS", "portable")


def complete(server, prompt, **changes):
    return server.post("/v1/completions", prompt=prompt, **HOT | changes)


def answer(server, prompt, **changes):
    return [(it["token_ids"], it["logprobs"]) for it in complete(server, prompt, **changes)["choices"]]


def drafts_of(server, prompt, **changes):
    """The reply, and for each step the newest token's position and its drafts, each with its best logprobs."""
    before = len(server.drafts())
    reply = complete(server, prompt, **changes)
    steps = {}
    for line in server.drafts()[before:]:
        steps.setdefault(line["position"] - line["draft"] - 1, []).append((line["token"], dict(line["top"])))
    return reply, steps


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@torch.no_grad()
def expected_logprobs(head, model, prompt, reply, steps):
    """The reference's, for each draft's best tokens."""
    tokens = prompt + reply["choices"][0]["token_ids"]
    extra = {"return_shared_kv_states": True} if model.config.model_type == "gemma4_text" else {}
    outputs = model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False, **extra)
    for newest, drafts in steps.items():
        logits = head.reference(outputs, tokens[: newest + 1], [token for token, _ in drafts])
        for (_, top), expected in zip(drafts, logits.float().log_softmax(-1), strict=True):
            yield expected[list(top)]


def served_logprobs(steps):
    return [torch.tensor([*top.values()]) for drafts in steps.values() for _, top in drafts]


def errors(logprobs, exact):
    """Of each draft's mean error, the mean and the largest."""
    means = [(own - expected).abs().mean().item() for own, expected in zip(logprobs, exact, strict=True)]
    return accuracy.Errors.between(means, [0] * len(means))


@pytest.mark.usefixtures("in_f32")
@pytest.mark.parametrize("kind", draft_heads.KINDS)
def test_draft_logits_match_the_reference_and_a_cache_hit_changes_no_bit_of_them(drafting, head, platform, kind):
    head = head(kind)
    model = draft_heads.load(head.target)
    # They part where a page begins, so the last position of the shared pages is followed by other tokens.
    first, second, third = (IDS[:32] + IDS[start : start + 7] for start in (32, 50, 70))
    with drafting(head) as server:
        runs = [(prompt, *drafts_of(server, prompt, max_tokens=24)) for prompt in (LONE_TOKEN, first)]
        complete(server, second, max_tokens=4)
        warm, warm_steps = drafts_of(server, third, max_tokens=24)
        cold, cold_steps = drafts_of(server, third, max_tokens=24, cache_salt="cold")
        # Without the noise, a random head is wrong.
        complete(server, second, max_tokens=8, temperature=0)
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 20 < accepted < server.metric("spec_decode_num_draft_tokens_total") == len(server.drafts())
    assert (cached_tokens(warm), cached_tokens(cold)) == (32, 0) and warm_steps == cold_steps
    runs.append((third, warm, warm_steps))
    assert all(max(map(len, steps.values())) > 1 for *_, steps in runs)
    reference = lambda: [logprobs for run in runs for logprobs in expected_logprobs(head, model, *run)]  # noqa: E731
    served = [logprobs for *_, steps in runs for logprobs in served_logprobs(steps)]
    exact = reference()
    if platform == "cpu":
        found = errors(served, exact)
        print(kind, found)
        assert found.largest < MEAN_ERROR
        return
    # A card's products take bf16, so there the yardstick is the reference with such products.
    with torch.autocast("cpu", torch.bfloat16):
        rounded = reference()
    # Rounding can flip a near-tie between two clusters, and one side then has no logprob for some tokens.
    kept = [each for each in zip(served, rounded, exact, strict=True) if torch.stack(each).isfinite().all()]
    assert len(kept) > 0.8 * len(exact)
    served, rounded, exact = zip(*kept, strict=True)
    comparison = accuracy.Comparison(errors(served, exact), errors(rounded, exact))
    print(kind, comparison)
    assert comparison.passes


REQUESTS = [
    {"temperature": 0, "logit_bias": {"5": 30, "6": 30}},
    {"temperature": 1, "top_k": 4, "logit_bias": {"5": 30, "6": 30}, "frequency_penalty": 0.05},
    {"n": 6, "top_p": 0.95, "max_tokens": 70},
    {"structured_outputs": {"regex": "[a-c]{9,20}x[0-9]{5}"}, "ignore_eos": False},
]


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_a_head_changes_no_bit_of_a_reply_in_small_steps_and_a_small_pool(serve, drafting, head, kind):
    head = head(kind)
    with serve(head.target, *NO_DRAFTS) as plain:
        expected = [answer(plain, IDS[:75], **changes) for changes in REQUESTS]
    limits = ["--max-num-batched-tokens", 24, "--max-num-seqs", 6, "--num-gpu-blocks-override", 20]
    with drafting(head, *limits, "--max-model-len", 160) as server:
        for changes, wanted in zip(REQUESTS, expected, strict=True):
            before = server.metric("spec_decode_num_draft_tokens_total")
            assert answer(server, IDS[:75], **changes) == wanted
            assert server.metric("spec_decode_num_draft_tokens_total") > before


def test_an_own_head_changes_no_bit_with_pictures_or_an_adapter(serve, drafting, tmp_path):
    source = media_checkpoints.qwen_vision(tmp_path / "source", "qwen3_5", *test_qwen_vision.MODELS["qwen3_5"])
    tensors = load_file(source / "model.safetensors")
    layer = {name.partition("language_model.layers.1.")[2]: it.clone() for name, it in tensors.items()}
    own = {f"layers.0.{name}": values for name, values in layer.items() if name}
    shapes = {"pre_fc_norm_embedding": 128, "pre_fc_norm_hidden": 128, "norm": 128, "fc": (128, 256)}
    own |= draft_heads.random_tensors({f"{name}.weight": shape for name, shape in shapes.items()})
    target = checkpoints.edit(source, tmp_path / "target", tensors=tensors | {f"mtp.{it}": own[it] for it in own})
    modules = ["q_proj", "down_proj", "lm_head"]
    adapter = lora_files.write(source, tmp_path / "tuned", loader=AutoModelForImageTextToText, target_modules=modules)
    flags = ["--lora-modules", f"tuned={adapter}"]

    def reply(server, model):
        fields = test_qwen_vision.SAMPLED | {"temperature": 8, "max_tokens": 30}
        return ask(server, test_qwen_vision.PARTS, model=model, **fields)["choices"]

    head = draft_heads.Head(target, {}, None)
    with serve(target, *NO_DRAFTS, *flags) as plain, drafting(head, *flags, "--max-num-batched-tokens", 23) as server:
        expected = {model: reply(plain, model) for model in (plain.model, "tuned")}
        assert expected["tuned"] != expected[plain.model]
        # The second time, the pages come from the cache.
        for model, wanted in [*expected.items()] * 2:
            before = server.metric("spec_decode_num_accepted_tokens_total")
            assert reply(server, model) == wanted
            assert server.metric("spec_decode_num_accepted_tokens_total") > before


def test_pages_bring_their_states_back_from_the_host(drafting, head):
    flags = ["--num-gpu-blocks-override", 10, "--max-model-len", 128, "--kv-offloading-size", 0.01]
    with drafting(head("eagle3"), *flags, "--quantization", "int8", "--kv-cache-dtype", "fp8") as server:
        _, expected = drafts_of(server, IDS[:70])
        for salt in "ab":
            complete(server, IDS[100:], cache_salt=salt, max_tokens=20)
        reply, steps = drafts_of(server, IDS[:70])
        assert cached_tokens(reply) == 64 and len(steps) > 5 and steps == expected
        assert server.metric("kv_pages_loaded_total") == 4


def with_tensors(source, folder, change):
    """`change` gives a tensor's new values, or None to leave it out."""
    changed = {name: change(name, values) for name, values in load_file(source / "model.safetensors").items()}
    return checkpoints.edit(source, folder, tensors={name: it for name, it in changed.items() if it is not None})


def trained(_, values):
    return (values * (1 + torch.randn(values.shape) / 5)).to(values.dtype)


@pytest.mark.parametrize("kind", ["mtp-qwen3.5", "dspark"])
def test_a_head_sleeps_and_follows_new_weights(drafting, head, tmp_path, kind):
    head = head(kind)
    new = with_tensors(head.target, tmp_path / "new", trained)

    def observe(server):
        reply, steps = drafts_of(server, IDS[:40])
        assert steps
        return reply["choices"][0]["logprobs"], steps

    with drafting(head, target=new) as fresh:
        expected = observe(fresh)
    with drafting(head, "--enable-sleep-mode") as server:
        assert observe(server) != expected
        server.post("/update_weights_from_disk", model_path=str(new))
        assert observe(server) == expected
        for level in (1, 2):
            server.post(f"/sleep?level={level}")
            server.post("/wake_up")
            assert observe(server) == expected
        # transformers saves no MTP layer, and trainers write the next weights over the last.
        bare = with_tensors(new, tmp_path / "bare", lambda name, values: None if "mtp." in name else values)
        (new / "model.safetensors").write_bytes(b"")
        marker = {"mtp.pre_fc_norm_embedding.weight": torch.ones(draft_heads.HIDDEN)}
        broken = checkpoints.edit(bare, tmp_path / "broken", tensors=load_file(bare / "model.safetensors") | marker)
        for folder in (bare, broken):
            server.post("/update_weights_from_disk", model_path=str(folder))
            assert observe(server) == expected
        assert ("new MTP layer is left unused" in server.log.read_text()) == (kind == "mtp-qwen3.5")


@pytest.mark.parametrize("is_head_packed", [False, True])
def test_a_low_bit_checkpoint_drafts_with_its_head_in_either_form(serve, drafting, head, tmp_path, is_head_packed):
    head = head("mtp-glm")
    config, pack = packed_files.gptq(group_size=32)

    def packer_of(name):
        is_of_head = f"layers.{draft_heads.LAYERS}." in name
        return pack if name.endswith("_proj.weight") and (is_head_packed or not is_of_head) else None

    packed, _ = packed_files.quantize(head.target, tmp_path, config, packer_of)
    with serve(packed, *NO_DRAFTS) as plain, drafting(head, target=packed) as server:
        assert answer(server, IDS[:40]) == answer(plain, IDS[:40])
        assert len(server.drafts()) > 10


def test_an_own_head_is_used_unless_the_lookup_is_asked_for_or_it_is_broken(serve, drafting, head, tmp_path):
    target = head("mtp-qwen3.5").target
    broken = with_tensors(target, tmp_path / "broken", lambda name, values: None if "mtp.fc" in name else values)
    cases = [(target, "{}", True), (target, '{"method": "ngram"}', False), (broken, "{}", False)]
    for folder, config, is_used in cases:
        with serve(folder, "--speculative-config", config) as server:
            complete(server, IDS[:20])
            assert (server.metric("spec_decode_num_accepted_tokens_total") > 5) == is_used
    assert "MTP layer is left unused: the tensor mtp.fc.weight is missing" in server.log.read_text()
    assert "mtp.fc.weight is missing" in refusal(broken, "--speculative-config", '{"method": "qwen3_5_mtp"}')


def test_an_own_head_neither_stops_the_start_nor_shortens_the_context(head, tmp_path):
    target = checkpoints.edit(head("mtp-glm").target, tmp_path / "long", {"max_position_embeddings": 2**30})

    def start(*flags):
        """The context and the pool's pages that a small share of memory gives, and whether the head is left unused."""
        command = [BINARY, "serve", target, "--port", 0, "--platform", "cpu", "--gpu-memory-utilization", 0.02, *flags]
        with subprocess.Popen(map(str, command), stderr=subprocess.PIPE, text=True) as process:
            log = ""
            while "listening on" not in log and (line := process.stderr.readline()):
                log += line
            process.kill()
        sizes = re.search(r"max_model_len=(\d+).* kv_pages=(\d+)", log)
        assert sizes, log
        return (int(sizes[1]), int(sizes[2])), "MTP layer is left unused: it does not fit" in log

    (context, pages), _ = start("--speculative-config", '{"method": "ngram"}')
    assert start() == ((context, pages), True)
    assert start("--max-model-len", context - 64) == ((context - 64, pages - 4), True)
    assert start("--num-gpu-blocks-override", pages) == ((context, pages), True)
    assert not start("--max-model-len", context // 2)[1]
    (shorter, _), is_unused = start("--speculative-config", '{"method": "mtp"}')
    assert shorter < context and not is_unused


def test_asking_for_an_mtp_layer_that_is_not_there_is_an_error(head):
    asking = ["--speculative-config", '{"method": "mtp"}']
    assert "no MTP layer: the tensor mtp.pre_fc_norm_embedding" in refusal(
        head("mtp-qwen3.5").target.parent / "source", *asking
    )
    assert "no MTP layer is read for the family qwen3" in refusal(head("eagle3").target, *asking)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle3", {"hidden_size": 128}, "hidden_size is 128, but the model's is 64"),
        ("eagle3", {"vocab_size": 600}, "vocab_size is 600, but the model's is 512"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "a layer past the model's 8"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight in model.safetensors has shape [64, 192]"),
        ("eagle3", {"architectures": ["DFlashDraftModel"]}, "its method is dflash, but eagle3 was asked for"),
        ("dflash", {"num_target_layers": 36}, "num_target_layers is 36, but the model's is 8"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "architectures is `DFlash2DraftModel`"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, "layer_types has `sliding_attention`"),
        ("dspark", {"mask_token_id": 512}, "mask_token_id is 512, but there are 512 tokens"),
        ("assistant", {"backbone_hidden_size": 96}, "backbone_hidden_size is 96, but the model's is 64"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(head, tmp_path, kind, changes, message):
    head = head(kind)
    folder = checkpoints.edit(head.config["model"], tmp_path / "head", changes)
    assert message in refusal(head.target, "--speculative-config", json.dumps(head.config | {"model": str(folder)}))


def test_an_assistant_needs_a_model_with_its_kinds_of_layers(head):
    config = json.dumps(head("assistant").config)
    assert "no layer of its kind" in refusal(head("eagle3").target, "--speculative-config", config)
