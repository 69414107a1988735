"""The built-in sparse policies against sparse_reference.py, by the rule in bench/accuracy.py. Needs no network."""

import functools
import json
import random
import string
import subprocess
from collections import defaultdict
from dataclasses import asdict, dataclass

import pytest
import torch
from safetensors.torch import load_file

import accuracy
import checkpoints
import test_families
from conftest import BINARY, START_SECONDS
from sparse_reference import PAGE, POLICIES, Budget, Head, Model

CONFIG = {"num_hidden_layers": 3, "head_dim": 64}
DENSE_LAYER = 1
SPARSE_HEADS = [(layer, head) for layer in (0, 2) for head in (0, 1)]
# The reply starts inside page 31 and ends in page 36. So generated pages come to be scored, and the ratio gives first
# fewer pages than the rest of the budget, then more.
PROMPT_TOKENS, REPLY_TOKENS = 30 * PAGE + 11, 80
BUDGET = Budget(top_k=5, first=2, last=3, ratio=0.3125)
# The share of selections that must be the reference's, page for page.
IDENTICAL = 0.8


@dataclass
class Trace:
    """One policy's reply from tokmill, and what the reference makes of the same tokens and pages in f32 and bf16."""

    reply: list[int]
    logprobs: list[float]
    kept: dict[tuple[int, int], list[list[int]]]
    mass: dict[tuple[int, int], list[float]]
    exact_logprobs: list[float]
    exact_heads: dict[tuple[int, int], Head]
    bf16_logprobs: list[float]
    bf16_heads: dict[tuple[int, int], Head]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint in which a few channels dominate each value, so that values' norms differ enough to rank by."""
    root = tmp_path_factory.mktemp("sparse")
    plain = checkpoints.write(root / "plain", "qwen3", CONFIG)
    tensors = load_file(plain / "model.safetensors")
    for name, values in tensors.items():
        if name.endswith("v_proj.weight"):
            values[:: CONFIG["head_dim"] // 2] *= 8
    return checkpoints.edit(plain, root / "model", tensors=tensors)


def run_trace(platform, folder, policies, reply_tokens, *flags):
    """The prompt's ids, and each policy's lines, from one run of `tokmill sparse trace`."""
    text, draw = folder.parent / "prompt.txt", random.Random(0)
    # A character is a token. Each page has a few of its own, so that pages differ as topics do.
    pages = ("".join(draw.choices(draw.sample(string.ascii_letters, 4), k=PAGE)) for _ in range(0, PROMPT_TOKENS, PAGE))
    text.write_text("".join(pages)[:PROMPT_TOKENS])
    command = [BINARY, "sparse", "trace", folder, "--platform", platform, "--text", text]
    command += ["--max-tokens", reply_tokens, *flags]
    command += ["--num-gpu-blocks-override", 128, "--max-model-len", 1024]
    command += [f"--sparse-{name.replace('_', '-')}={value}" for name, value in asdict(BUDGET).items()]
    command += [f"--policy={policy}" for policy in policies]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=START_SECONDS)
    assert result.returncode == 0, result.stderr
    first, *lines = map(json.loads, result.stdout.splitlines())
    assert len(first["prompt_token_ids"]) == PROMPT_TOKENS
    return first["prompt_token_ids"], {name: [line for line in lines if line["policy"] == name] for name in policies}


@pytest.fixture(scope="module")
def printed(pytestconfig, folder):
    return run_trace(pytestconfig.option.platform, folder, POLICIES, REPLY_TOKENS, "--sparse-dense-layers", DENSE_LAYER)


@pytest.fixture(scope="module")
def models(folder):
    return Model(folder, torch.float32), Model(folder, torch.bfloat16)


@pytest.fixture(scope="module")
def trace(printed, models):
    @functools.cache
    def trace(policy):
        prompt, lines = printed[0], printed[1][policy]
        assert len(lines) == REPLY_TOKENS and not lines[0]["kept"]
        kept, mass = defaultdict(list), defaultdict(list)
        for line in lines[1:]:
            assert sorted((entry["layer"], entry["kv_head"]) for entry in line["kept"]) == SPARSE_HEADS
            for entry in line["kept"]:
                kept[entry["layer"], entry["kv_head"]].append(entry["pages"])
                mass[entry["layer"], entry["kv_head"]].append(entry["mass"])
        reply = [line["token_id"] for line in lines]
        exact, bf16 = (model.run(prompt, reply, kept) for model in models)
        return Trace(reply, [line["logprob"] for line in lines], kept, mass, *exact, *bf16)

    return trace


def selects_as(trace, policy):
    """Whether most of a trace's selections are this policy's, and the others only swap pages that tie within rounding.

    Each of two swapped pages may be off by as much as the rule allows, given the reference's own scores in bf16.
    """
    identical, worst = [], 0.0
    for head in SPARSE_HEADS:
        steps = trace.kept[head], trace.exact_heads[head].scores(policy), trace.bf16_heads[head].scores(policy)
        for kept, scores, rounded in zip(*steps, strict=True):
            expected = BUDGET.select(scores)
            assert len(kept) == len(expected) and kept == sorted(set(kept))
            assert kept[: BUDGET.first] + kept[-BUDGET.last :] == expected[: BUDGET.first] + expected[-BUDGET.last :]
            identical.append(kept == expected)
            if kept != expected:
                missed, extra = ([scores[p] for p in a if p not in b] for a, b in [(expected, kept), (kept, expected)])
                rounding = accuracy.Errors.between(rounded, scores).largest
                worst = max(worst, (max(missed) - min(extra)) / (2 * accuracy.LARGEST_RATIO * rounding))
    share = sum(identical) / len(identical)
    print(f"as {policy}: {share:.1%} of {len(identical)} identical, the worst swap {worst:.2f}x its allowance")
    return share >= IDENTICAL and worst <= 1


def compare(served, exact, bf16):
    comparison = accuracy.Comparison(accuracy.Errors.between(served, exact), accuracy.Errors.between(bf16, exact))
    print(comparison)
    return comparison


def test_every_built_in_has_a_reference():
    listed = subprocess.run([BINARY, "sparse", "show"], capture_output=True, text=True, check=True).stdout
    assert {line.split()[0] for line in listed.splitlines()} == set(POLICIES)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_keeps_the_pages_that_the_reference_does(trace, policy):
    assert selects_as(trace(policy), policy)


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_passes_for_another(trace, policy):
    assert [other for other in POLICIES if other != policy and selects_as(trace(policy), other)] == []


def test_logprobs_match_the_reference(trace):
    """The policies are pooled, because one reply is too short for a steady ratio."""
    runs = [(t.logprobs, t.exact_logprobs, t.bf16_logprobs) for t in map(trace, POLICIES)]
    assert compare(*(sum(column, []) for column in zip(*runs, strict=True))).passes


@pytest.mark.parametrize(
    ("name", "full_layers"),
    [("gemma3", {5}), ("smollm3", {0, 1, 2, 3, 4}), ("phi4-short", {0, 1}), ("granite", {0, 1})],
)
def test_a_family_is_sparse_in_its_full_attention_layers(pytestconfig, tmp_path, name, full_layers):
    folder = checkpoints.write(tmp_path / name, *test_families.MODELS[name])
    prompt, lines = run_trace(
        pytestconfig.option.platform, folder, ["quest"], 3 * REPLY_TOKENS, "--sparse-dense-layers", 0
    )
    kept = defaultdict(list)
    for entry in (entry for line in lines["quest"] for entry in line["kept"]):
        kept[entry["layer"], entry["kv_head"]].append(entry["pages"])
    assert {layer for layer, _ in kept} == full_layers - {0}
    reply, served = ([line[key] for line in lines["quest"]] for key in ["token_id", "logprob"])
    exact, bf16 = (Model(folder, dtype).run(prompt, reply, kept)[0] for dtype in [torch.float32, torch.bfloat16])
    assert compare(served, exact, bf16).passes


def test_the_rule_catches_dense_attention_and_one_wrong_page(trace, printed, models):
    quest, head = trace("quest"), SPARSE_HEADS[-1]
    wrong = [[min(set(range(pages[-1])) - set(pages)), *pages[1:]] for pages in quest.kept[head]]
    for kept in {}, quest.kept | {head: wrong}:
        logprobs, _ = models[0].run(printed[0], quest.reply, kept)
        assert not compare(logprobs, quest.exact_logprobs, quest.bf16_logprobs).passes


def test_the_mass_kept_matches_the_reference(trace):
    runs = [
        (t.mass[head], t.exact_heads[head].mass(t.kept[head]), t.bf16_heads[head].mass(t.kept[head]))
        for t in map(trace, POLICIES)
        for head in SPARSE_HEADS
    ]
    assert compare(*(sum(column, []) for column in zip(*runs, strict=True))).passes


def test_a_server_repeats_the_trace_and_a_full_budget_gives_the_bits_of_dense(serve, folder, printed):
    prompt, lines = printed
    flags = [f"--sparse-policy={policy}" for policy in POLICIES]
    with serve(folder, "--sparse-dense-layers", DENSE_LAYER, *flags) as server:

        def logprobs(sparse):
            request = {
                "prompt": prompt,
                "max_tokens": REPLY_TOKENS,
                "temperature": 0,
                "logprobs": 0,
                "ignore_eos": True,
            }
            return server.post("/v1/completions", sparse=sparse, **request)["choices"][0]["logprobs"]["token_logprobs"]

        dense = logprobs(False)
        pages = (PROMPT_TOKENS + REPLY_TOKENS - 2) // PAGE + 1
        just_enough = {"top_k": pages - 2, "first": 1, "last": 1}
        for policy in POLICIES:
            assert logprobs({"policy": policy} | asdict(BUDGET)) == [line["logprob"] for line in lines[policy]] != dense
            assert logprobs({"policy": policy} | just_enough) == dense
        assert logprobs({"top_k": 1, "ratio": 1}) == dense
        assert logprobs(just_enough | {"top_k": pages - 3}) != dense
