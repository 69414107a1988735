"""Embedders of every family against sentence-transformers. Needs no network."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize

import checkpoints
from conftest import refusal
from pooling_models import (
    LICENSE,
    LIMIT,
    QUERY,
    TEXTS,
    assert_same_vectors,
    cosines,
    embed,
    refused,
    score,
    write,
    write_embedder,
)

PROMPTS = {"query": "Find what answers this: ", "document": "Passage: "}
ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
EMBEDDERS = {
    "bert": lambda at: write_embedder(at, "bert", "mean", Dense(128, 48), Normalize(), prompts=PROMPTS),
    "xlm-roberta": lambda at: write_embedder(at, "xlm-roberta", ALL_MODES, LayerNorm(6 * 128), prompts=PROMPTS),
    "modernbert": lambda at: write_embedder(at, "modernbert", "mean", include_prompt=False, prompts=PROMPTS),
    "qwen3": lambda at: write_embedder(at, "qwen3", "lasttoken", Normalize(), prompts=PROMPTS),
    "qwen3-dense": lambda at: write_embedder(at, "qwen3", "lasttoken", Dense(128, 40), prompts=PROMPTS),
    "llama-mean": lambda at: write_embedder(at, "llama", "weightedmean", prompts=PROMPTS, default_prompt_name="query"),
    "gemma": lambda at: write_embedder(
        at,
        "gemma3_text",
        "mean",
        *(Dense(*sizes, bias=False, activation_function=torch.nn.Identity()) for sizes in [(128, 256), (256, 128)]),
        Normalize(),
        prompts=PROMPTS,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = {}

    def folder(name):
        if name not in made:
            made[name] = EMBEDDERS[name](tmp_path_factory.mktemp(name))
        return made[name]

    return folder


@pytest.fixture(scope="module")
def bert(serve_pooling, folder):
    with serve_pooling(folder("bert")) as server:
        yield server


@pytest.fixture(scope="module")
def qwen3(serve_pooling, folder):
    with serve_pooling(folder("qwen3")) as server:
        yield server


def reference(server):
    return SentenceTransformer(server.model, device="cpu")


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_those_of_sentence_transformers_with_the_same_bits_in_any_batch(
    serve_pooling, folder, platform, name
):
    with serve_pooling(folder(name)) as server:
        model = reference(server)
        vectors = embed(server, TEXTS)
        assert_same_vectors(vectors, model.encode(TEXTS), platform)
        assert_same_vectors(embed(server, TEXTS, input_type="query"), model.encode_query(TEXTS), platform)
        long = [LICENSE, LICENSE[5000:]]
        cut = embed(server, long, prompt_name="document", truncate_prompt_tokens=-1)
        assert_same_vectors(cut, model.encode_document(long), platform)

        assert np.array_equal(vectors, [embed(server, text, cache_salt=text)[0] for text in TEXTS])
        with ThreadPoolExecutor(8) as pool:
            batches = pool.map(lambda turn: embed(server, (TEXTS[turn:] + TEXTS[:turn]) * 4), range(len(TEXTS)))
            for turn, batch in enumerate(batches):
                assert np.array_equal(batch, np.tile(np.roll(vectors, -turn, axis=0), (4, 1)))


def test_a_request_chooses_its_prompt(bert):
    [expected] = embed(bert, PROMPTS["query"] + QUERY)
    for fields in [{"prompt_name": "query"}, {"input_type": "search_query"}, {"instruction": PROMPTS["query"]}]:
        assert np.array_equal(embed(bert, QUERY, **fields)[0], expected)
    assert not np.array_equal(embed(bert, QUERY)[0], expected)
    assert "prompts are document, query" in refused(bert, "/v1/embeddings", input=QUERY, prompt_name="title")


def test_the_default_prompt_reaches_a_conversation_but_no_document(serve_pooling, folder, tmp_path, platform):
    copy = shutil.copytree(folder("qwen3"), tmp_path / "copy")
    settings = {"prompts": {"query": PROMPTS["query"]}, "default_prompt_name": "query"}
    (copy / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with serve_pooling(copy, "--chat-template", "{% for m in messages %}{{ m.content }}{% endfor %}</s>") as server:
        documents = embed(server, TEXTS, input_type="document")
        assert_same_vectors(documents, reference(server).encode_document(TEXTS), platform)
        assert np.array_equal(documents, embed(server, TEXTS, instruction=""))
        messages = [{"role": "user", "content": QUERY}]
        for fields in [{}, {"input_type": "document"}]:
            assert np.array_equal(embed(server, None, messages=messages, **fields), embed(server, QUERY, **fields))


def test_ids_base64_and_dimensions(bert, platform):
    model = reference(bert)
    vectors, ids = embed(bert, TEXTS), model.tokenizer(TEXTS)["input_ids"]
    assert np.array_equal(embed(bert, ids), vectors) and np.array_equal(embed(bert, ids[1])[0], vectors[1])
    reply = bert.post("/v1/embeddings", input=TEXTS, encoding_format="base64")
    assert [base64.b64decode(item["embedding"]) for item in reply["data"]] == [row.tobytes() for row in vectors]
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == sum(map(len, ids))
    short = model.encode(TEXTS, truncate_dim=24, normalize_embeddings=True)
    assert_same_vectors(embed(bert, TEXTS, dimensions=24), short, platform)


def test_a_client_can_count_the_tokens_of_a_text_that_is_too_long(bert):
    tokenizer = reference(bert).tokenizer
    reply = bert.post("/tokenize", prompt=LICENSE, prompt_name="query")
    assert (reply["tokens"], reply["max_model_len"]) == (tokenizer.encode(PROMPTS["query"] + LICENSE), LIMIT)
    assert bert.post("/detokenize", tokens=tokenizer.encode("two words")[1:-1])["prompt"] == "two words"


def test_an_embedder_scores_a_pair_by_its_cosine(bert):
    query, documents = embed(bert, QUERY, input_type="query"), embed(bert, TEXTS, input_type="document")
    assert score(bert, QUERY, TEXTS) == pytest.approx(cosines(query, documents)[0], abs=1e-6)


def test_pooling_gives_a_vector_for_each_token(serve_pooling, tmp_path, platform):
    """Without the files of sentence-transformers, the mean of those is normalised."""
    with serve_pooling(write(tmp_path, "bert", "ForMaskedLM")) as server:
        model = reference(server)
        [item] = server.post("/pooling", input=QUERY, task="token_embed", use_activation=False)["data"]
        assert_same_vectors(
            np.array(item["data"]), model.encode(QUERY, output_value="token_embeddings").numpy(), platform
        )
        pooled = np.array([item["data"] for item in server.post("/pooling", input=TEXTS)["data"]])
        assert_same_vectors(pooled, model.encode(TEXTS, normalize_embeddings=True), platform)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_cuts_only_the_text_of_a_last_token_model(qwen3, side):
    tokenizer = reference(qwen3).tokenizer
    prompt, text = (tokenizer.encode(part, add_special_tokens=False) for part in ["Find:", "\n" + LICENSE[:2000]])
    room = 50 - len(prompt) - 1
    kept = [*prompt, *(text[:room] if side == "right" else text[-room:]), tokenizer.eos_token_id]
    fields = {"truncate_prompt_tokens": 50, "truncation_side": side}
    assert np.array_equal(embed(qwen3, "\n" + LICENSE[:2000], instruction="Find:", **fields), embed(qwen3, kept))
    ids = [*text, tokenizer.eos_token_id]
    assert np.array_equal(
        embed(qwen3, ids, **fields), embed(qwen3, ids[:49] + ids[-1:] if side == "right" else ids[-50:])
    )


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_the_limit_is_that_of_the_files(request, name):
    server = request.getfixturevalue(name)
    assert json.loads(server.get("/v1/models"))["data"][0]["max_model_len"] == LIMIT
    assert len(embed(server, [7] * LIMIT)) == 1
    for inputs in [[[7], [7] * (LIMIT + 1)], ["short", LICENSE]]:
        message = refused(server, "/v1/embeddings", input=inputs)
        assert f"maximum context length is {LIMIT} tokens" in message and "input[1]" in message


def test_a_decoder_uses_the_prefix_cache(qwen3):
    replies = [qwen3.post("/v1/embeddings", input=LICENSE[7000:7200], cache_salt=salt) for salt in "aab"]
    first, again, salted = (reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert first == salted == 0 and again > 170
    assert replies[0]["data"] == replies[1]["data"] == replies[2]["data"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({}, "either input or messages"),
        ({"input": []}, "empty"),
        ({"input": [[]]}, "input[0] is empty"),
        ({"input": [100_000]}, "ids from its own tokenizer"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": ["a"] * 2048, "instruction": "b " * 5000}, "instruction counted for each"),
        ({"input": ["a"] * 2048, "chat_template_kwargs": {"b": "c" * 9000}}, "the limit is 16777216"),
        ({"input": ["a"] * 2048, "instruction": "b " * 4000}, "input[0] it gets 4003"),
        ({"input": {"text": "a"}}, "input"),
        ({"input": "a", "dimensions": 49}, "from 1 to 48"),
        ({"input": "a", "dimensions": 0}, "from 1 to 48"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ({"input": "a", "padding": "max_length"}, "padding"),
        ({"input": "a", "tools": [{}]}, "tools"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ({"input": "a", "input_type": "image"}, "input_type"),
        ({"input": [7], "prompt_name": "query"}, "cannot go before token ids"),
        ({"messages": [{"role": "user", "content": "a"}]}, "no chat template"),
    ],
)
def test_a_bad_request_is_told_why(bert, body, said):
    assert said in refused(bert, "/v1/embeddings", **body)


def test_another_kind_of_request_is_told_what_is_served(bert):
    assert "nobody" in refused(bert, "/v1/embeddings", 404, input="a", model="nobody")
    assert "at /v1/embeddings" in refused(bert, "/classify", 404, input="a")
    assert "at /v1/embeddings" in refused(bert, "/v1/completions", 404, prompt="a")


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_a_vector_that_is_not_finite_is_an_error(serve_pooling, folder, tmp_path, name):
    tensors = load_file(folder(name) / "model.safetensors")
    # Every weight is finite, but token 9 overflows: with its position, or under the last norm's gain.
    if name == "bert":
        tensors["embeddings.word_embeddings.weight"][9] = tensors["embeddings.position_embeddings.weight"][1] = 3e38
    else:
        tensors["embed_tokens.weight"][9, 0], tensors["norm.weight"][0] = 1e4, 5e37
    with serve_pooling(checkpoints.edit(folder(name), tmp_path / "copy", tensors=tensors)) as server:
        assert "not finite" in refused(server, "/v1/embeddings", 500, input=[[8], [8, 9]])
        assert np.isfinite(embed(server, [8])).all()


def test_the_files_of_older_versions_are_read(serve_pooling, folder, tmp_path, platform):
    old = shutil.copytree(folder("bert"), tmp_path / "old")
    modules = json.loads((old / "modules.json").read_text())
    files = {
        "modules.json": [it | {"type": "sentence_transformers.models." + it["type"].split(".")[-1]} for it in modules],
        "1_Pooling/config.json": {"word_embedding_dimension": 128, "pooling_mode_cls_token": True}
        | {"pooling_mode_mean_tokens": False},
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": False},
    }
    for name, content in files.items():
        (old / name).write_text(json.dumps(content))
    (old / "config_sentence_transformers.json").unlink()
    with serve_pooling(old) as server:
        assert_same_vectors(embed(server, TEXTS, truncate_prompt_tokens=-1), reference(server).encode(TEXTS), platform)
        assert "is 40 tokens" in refused(server, "/v1/embeddings", input=TEXTS)


@pytest.mark.parametrize(
    ("name", "edit", "said"),
    [
        ("modules.json", lambda text: text.replace("Dense", "CNN"), "CNN"),
        ("modules.json", lambda text: text.replace("2_Dense", "../2_Dense"), "directly inside"),
        ("modules.json", lambda text: text[:50], "modules.json"),
        ("1_Pooling/config.json", lambda text: text.replace('"mean"', '"median"'), "`median`"),
        ("2_Dense/config.json", lambda text: text.replace("Tanh", "Softplus"), "Softplus"),
        ("config.json", lambda text: text.replace("BertModel", "BertForTokenClassification"), "TokenClassification"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused_at_start(folder, tmp_path, name, edit, said):
    file = shutil.copytree(folder("bert"), tmp_path / "copy") / name
    file.write_text(edit(file.read_text()))
    assert said in refusal(tmp_path / "copy")
