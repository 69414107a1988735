"""Real embedders and a real reranker, against sentence-transformers and through real clients."""

from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

from conftest import SMOLLM
from pooling_models import LICENSE, TEXTS, assert_same_vectors, cosines, embed

pytestmark = pytest.mark.hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the capital of France?"
DOCUMENTS = [
    "Bread is made from flour, water and yeast.",
    "Lyon is a large city in France.",
    "Paris is the capital of France.",
    "Berlin is the capital of Germany.",
    "Москва — столица России.",
]
AWKWARD = ["", " \t\r\n", "[SEP] a</s>b <mask> [unused1]", "cafe\u0301 ﬁ ＡＢ \u200b\x00 🦀 İ " + "x" * 120]
ALL = [QUESTION, *DOCUMENTS, *TEXTS]


@pytest.fixture(scope="module")
def rag(serve_pooling):
    with serve_pooling(f"--pipeline={Path(__file__).parents[1] / 'examples/rag.toml'}") as server:
        yield server


@pytest.mark.parametrize("name", [MINILM, "intfloat/e5-small-v2", "FacebookAI/xlm-roberta-base"])
def test_vectors_and_rankings_are_those_of_sentence_transformers(serve_pooling, platform, name):
    model = SentenceTransformer(name, device="cpu")
    texts = [*ALL, LICENSE]
    with serve_pooling(name) as server:
        ours, theirs = (
            embed(server, texts, truncate_prompt_tokens=-1),
            model.encode(texts, batch_size=4, normalize_embeddings=True),
        )
        assert_same_vectors(ours, theirs, platform)
        assert np.argsort(cosines(ours, ours)[0, :6]).tolist() == np.argsort(cosines(theirs, theirs)[0, :6]).tolist()
        assert np.array_equal(ours[:-1], [embed(server, text)[0] for text in ALL])
        assert np.array_equal(embed(server, AWKWARD), embed(server, model.tokenizer(AWKWARD)["input_ids"]))


def test_scores_and_their_ranking_are_those_of_the_cross_encoder(rag, platform):
    texts = [*ALL[1:], LICENSE]
    theirs = CrossEncoder(MARCO, device="cpu").rank(QUESTION, texts)
    ours = rag.post("/v1/rerank", model=MARCO, query=QUESTION, documents=texts, truncate_prompt_tokens=-1)["results"]
    scores = {item["index"]: item["relevance_score"] for item in ours}
    assert scores == pytest.approx(
        {it["corpus_id"]: it["score"] for it in theirs}, abs=0.01 if platform == "cpu" else 0.1
    )
    assert list(scores)[:4] == [item["corpus_id"] for item in theirs[:4]]


def test_one_process_retrieves_reranks_and_answers_through_unchanged_clients(rag):
    client = rag.client(strict=False)
    assert {model.id for model in client.models.list()} == {MINILM, MARCO, SMOLLM}
    assert [rag.post("/tokenize", model=name, prompt="")["count"] for name in [MINILM, SMOLLM]] == [2, 0]
    vectors = np.array([it.embedding for it in client.embeddings.create(model=MINILM, input=ALL).data])
    found = [ALL[1 + index] for index in np.argsort(-vectors[1:] @ vectors[0])[:3]]
    ranking = cohere.ClientV2("unused", base_url=rag.url).rerank(model=MARCO, query=QUESTION, documents=found, top_n=1)
    [best] = (found[result.index] for result in ranking.results)
    assert best == "Paris is the capital of France."
    messages = [{"role": "user", "content": f"{best}\n\n{QUESTION}"}]
    reply = client.chat.completions.create(model=SMOLLM, messages=messages, temperature=0, max_tokens=16)
    assert "Paris" in reply.choices[0].message.content
    assert rag.metric("stage_passes_total", "pooling model") and rag.metric("stage_passes_total", "pooling model 2")


def test_the_openai_client(rag):
    expected = embed(rag, DOCUMENTS, model=MINILM)
    by_default = rag.client(strict=False).embeddings.create(model=MINILM, input=DOCUMENTS)
    as_floats = rag.client().embeddings.create(model=MINILM, input=DOCUMENTS, encoding_format="float")
    for reply in [by_default, as_floats]:
        assert np.array_equal(np.float32([item.embedding for item in reply.data]), expected)
    [short] = rag.client(strict=False).embeddings.create(model=MINILM, input=QUESTION, dimensions=64).data
    assert len(short.embedding) == 64 and np.linalg.norm(short.embedding) == pytest.approx(1)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens"):
        rag.client().embeddings.create(model=MINILM, input=LICENSE)


def test_the_cohere_clients(rag):
    first, second = (kind("unused", base_url=rag.url) for kind in (cohere.Client, cohere.ClientV2))
    ranking = first.rerank(model=MARCO, query=QUESTION, documents=DOCUMENTS, return_documents=True).results
    assert ranking[0].document.text == DOCUMENTS[2]
    again = second.rerank(model=MARCO, query=QUESTION, documents=DOCUMENTS, max_tokens_per_doc=100).results
    assert [(it.index, it.relevance_score) for it in again] == [(it.index, it.relevance_score) for it in ranking]

    expected = embed(rag, DOCUMENTS, model=MINILM)
    fields = {"model": MINILM, "texts": DOCUMENTS, "input_type": "search_document"}
    assert np.array_equal(np.float32(first.embed(**fields).embeddings), expected)
    assert np.array_equal(np.float32(second.embed(**fields, embedding_types=["float"]).embeddings.float_), expected)


def test_langchain(rag):
    settings = {"base_url": rag.url + "/v1", "api_key": "unused", "check_embedding_ctx_length": False}
    embeddings, expected = OpenAIEmbeddings(model=MINILM, **settings), embed(rag, DOCUMENTS, model=MINILM)
    assert np.array_equal(np.float32(embeddings.embed_documents(DOCUMENTS)), expected)
    assert np.array_equal(np.float32(embeddings.embed_query(DOCUMENTS[0])), expected[0])
