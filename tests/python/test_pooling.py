"""`embed`, `score` and `classify` give the server's bits."""

import pytest

import pooling_models
from pooling_models import QUERY, TEXTS
from tokmill import LLM, PoolingParams


def test_an_embedder_gives_the_servers_vectors_and_cosines(serve_pooling, platform, tmp_path):
    folder = pooling_models.write_embedder(tmp_path, "bert", "mean", prompts={"query": "Ask: "})
    llm = LLM(folder, platform=platform)

    def embed(texts, **arguments):
        return [output.outputs.embedding for output in llm.embed(texts, **arguments)]

    with serve_pooling(folder) as server:
        assert embed(TEXTS) == pooling_models.embed(server, TEXTS).tolist()
        fields = {"dimensions": 16, "use_activation": True, "prompt_name": "query"}
        expected = pooling_models.embed(server, TEXTS, truncate_prompt_tokens=20, **fields).tolist()
        cut = {"truncation": True, "max_length": 20}
        assert embed(TEXTS, pooling_params=PoolingParams(**fields), tokenization_kwargs=cut) == expected
        scores = [output.outputs.score for output in llm.score(QUERY, TEXTS)]
        assert scores == pooling_models.score(server, QUERY, TEXTS).astype("float32").tolist()

    (each,) = llm.encode(TEXTS[1], pooling_task="token_embed")
    assert [len(row) for row in each.outputs.data] == [128] * len(each.prompt_token_ids)
    assert embed(each.prompt_token_ids) == embed(TEXTS[1])
    # More than the server takes in one request.
    assert embed(["a"] * 2100) == embed("a") * 2100
    with pytest.raises(ValueError, match=r"prompts\[1\]: .*320"):
        llm.embed(["a", "b " * 4000])
    with pytest.raises(ValueError, match="is a pooling model"):
        llm.generate("a")


def test_a_reranker_gives_the_servers_scores_and_classes(serve_pooling, platform, tmp_path):
    folder = pooling_models.write(tmp_path, "bert", "ForSequenceClassification", num_labels=1)
    llm = LLM(folder, platform=platform)
    with serve_pooling(folder) as server:
        scores = [output.outputs.score for output in llm.score(TEXTS[:3], TEXTS[3:])]
        assert scores == pooling_models.score(server, TEXTS[:3], TEXTS[3:]).astype("float32").tolist()
        expected = [item["probs"] for item in server.post("/classify", input=TEXTS)["data"]]
    assert [output.outputs.probs for output in llm.classify(TEXTS)] == pooling_models.np.float32(expected).tolist()
    with pytest.raises(ValueError, match="data_1 has 2 items for 3"):
        llm.score(TEXTS[:2], TEXTS[:3])
    with pytest.raises(ValueError, match="cannot embed"):
        llm.embed("a")
