"""Pictures in Gemma 3 and Gemma 4, whose tokens see each other both ways."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution

import pytest
from safetensors.torch import load_file

import checkpoints
import conftest
import media_checkpoints
from pictures import ask, assert_matches_transformers, logprobs, png, processed, refusal

BOTH_WAYS = {"use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 96}
SMALL = {"hidden_size_per_layer_input": 24, "num_kv_shared_layers": 1}
MODELS = {
    "gemma3": (media_checkpoints.gemma3_vision, {}),
    "gemma4": (media_checkpoints.gemma4_vision, BOTH_WAYS, {"standardize": True}),
    "gemma4-moe": (media_checkpoints.gemma4_vision, BOTH_WAYS | EXPERTS, {"num_key_value_heads": 1}),
    "gemma4-small": (media_checkpoints.gemma4_vision, SMALL, {"use_clipped_linears": True, "head_dim": 64}),
}
# They are scaled down, up, and to one line of tokens.
PARTS = ["Is", png(430, 300), "like", png(1, 3), png(400, 2), "or not?"]
# In a reply, transformers would take these for pictures.
MARKS = ["<image_soft_token>", "<|image|>"]
NO_DRAFTS = ["--speculative-config", '{"num_speculative_tokens": 0}']


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def checkpoint(name, seed=0):
        write, *configs = MODELS[name]
        return write(tmp_path_factory.mktemp(name), *configs, seed)

    return checkpoint


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_match_transformers(checkpoint, serve, name):
    with serve(checkpoint(name)) as server:
        reply = ask(server, PARTS, temperature=1, seed=1, max_tokens=100, ignore_eos=True, bad_words=MARKS)
    assert_matches_transformers(server.model, PARTS, reply)


@pytest.mark.parametrize(("name", "template"), [("gemma3", "gemma3"), ("gemma4", "gemma4_v10")])
def test_a_real_template_gives_the_processors_ids(checkpoint, serve, tmp_path, name, template):
    folder = checkpoints.edit(checkpoint(name), tmp_path / "real")
    source = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    (folder / "chat_template.jinja").write_text(source.read_text())
    with serve(folder) as server:
        assert ask(server, PARTS)["prompt_token_ids"] == processed(folder, PARTS).input_ids[0].tolist()


def test_the_rule_catches_pictures_that_are_causal(checkpoint, serve):
    causal = json.dumps({"text_config": {"use_bidirectional_attention": None}})
    with serve(checkpoint("gemma4"), "--hf-overrides", causal) as server:
        reply = ask(server, PARTS, temperature=1, seed=1, max_tokens=100, ignore_eos=True, bad_words=MARKS)
    with pytest.raises(AssertionError, match="inaccurate"):
        assert_matches_transformers(server.model, PARTS, reply)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4-small"])
def test_bits_are_the_same_in_a_crowd_in_small_chunks_after_a_hit_and_after_a_preemption(checkpoint, serve, name):
    requests = [PARTS, [png(300, 40), "What?"], ["No picture"], [*PARTS[:2], "and then?"]]
    long = {"max_tokens": 150, "ignore_eos": True}
    with serve(checkpoint(name), *NO_DRAFTS) as server:
        alone = [logprobs(ask(server, parts, cache_salt=str(index), **long)) for index, parts in enumerate(requests)]
        scored = ask(server, PARTS, prompt_logprobs=0)["prompt_logprobs"]

        # The last whole page of a prompt that ends just after a picture ends inside that picture.
        parts = ["A picture", png(90, 90)]
        ids = ask(server, parts, cache_salt="other")["prompt_token_ids"]
        marker = max(ids, key=ids.count)
        end = ids.index(marker) + ids.count(marker)
        up_to = functools.partial(ask, server, parts, truncation_side="right")
        cold, warm = (up_to(truncate_prompt_tokens=end + 1) for _ in range(2))
        assert ids.index(marker) < cached(warm) < end and logprobs(warm) == logprobs(cold)
        assert "would cut a picture" in refusal(lambda: up_to(truncate_prompt_tokens=end))[1]

    small = ["--max-num-batched-tokens", 23, "--max-num-seqs", 4, "--num-gpu-blocks-override", 20]
    with serve(server.model, *small, "--max-model-len", 400) as server, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(functools.partial(ask, server, **long), 2 * requests))
        assert [logprobs(reply) for reply in replies] == 2 * alone
        assert server.metric("num_preemptions_total") > 0
        assert ask(server, PARTS, prompt_logprobs=0)["prompt_logprobs"] == scored
        assert ("--max-num-batched-tokens is raised" in server.log.read_text()) == (name != "gemma4-small")


def test_gemma_3s_tower_has_the_same_bits_under_its_published_names(checkpoint, serve, tmp_path):
    folder = checkpoint("gemma3")
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        plain = name.replace("vision_model.", "")
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.") if name == plain else plain] = values
    with serve(folder) as one, serve(checkpoints.edit(folder, tmp_path / "other", tensors=tensors)) as other:
        assert logprobs(ask(one, PARTS)) == logprobs(ask(other, PARTS))


def test_a_picture_token_outside_a_picture_is_text_or_is_refused(checkpoint, serve):
    with serve(checkpoint("gemma3")) as server:
        marker = json.loads((checkpoint("gemma3") / "config.json").read_text())["image_token_index"]
        assert ask(server, [png(9, 9), "<image_soft_token><start_of_image>"])["prompt_token_ids"].count(marker) == 49
        earlier = [{"role": "assistant", "content": "<image_soft_token>"}]
        status, complaint = refusal(lambda: ask(server, [png(9, 9)], earlier))
        assert status == 400 and "outside a picture" in complaint


def test_flags_set_a_pictures_tokens_or_leave_the_tower_out(checkpoint, serve):
    folder = checkpoint("gemma4")
    marker = json.loads((folder / "config.json").read_text())["image_token_id"]
    with serve(folder, "--mm-processor-kwargs", '{"max_soft_tokens": 140}') as server:
        assert ask(server, [png(140, 100), "<|image|>"])["prompt_token_ids"].count(marker) == 140
        expected = logprobs(ask(server, ["No picture"]))
    with serve(folder, "--language-model-only", "--max-num-batched-tokens", 23) as server:
        assert logprobs(ask(server, ["No picture"])) == expected
        assert refusal(lambda: ask(server, PARTS))[0] == 400
        assert "is raised" not in server.log.read_text()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan is true"),
        ("gemma3", {"size": {"height": 64}}, "size is not the model's image_size"),
        ("gemma4", {"max_soft_tokens": 100}, "max_soft_tokens is 100"),
        ("gemma4", {"max_soft_tokens": 280}, "position_embedding_size is too small"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(checkpoint, name, settings, message):
    assert message in conftest.refusal(checkpoint(name), "--mm-processor-kwargs", json.dumps(settings))


@pytest.mark.parametrize("name", ["gemma3", "gemma4-small"])
def test_the_tower_sleeps_and_takes_new_weights_with_the_text_model(checkpoint, serve, name):
    with serve(checkpoint(name, seed=1)) as fresh:
        expected = logprobs(ask(fresh, PARTS))
    with serve(checkpoint(name), "--enable-sleep-mode") as server:
        original = logprobs(ask(server, PARTS))
        for level in [1, 2]:
            server.post(f"/sleep?level={level}")
            assert refusal(lambda: ask(server, [png(50, 50)]))[0] == 503
            server.post("/wake_up")
            assert logprobs(ask(server, PARTS, cache_salt=str(level))) == original != expected
        server.post("/update_weights_from_disk", model_path=fresh.model)
        assert logprobs(ask(server, PARTS)) == expected
