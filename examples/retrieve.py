#!/usr/bin/env python3
"""Finds documents with an embedder, and orders them with a reranker."""

import operator

from tokmill import LLM

QUERY = "What do cats eat?"
DOCUMENTS = ["Cats hunt mice and like fish.", "A cat sleeps for most of the day.", "Prices rose in March."]


def main() -> None:
    with LLM("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        query, *vectors = (output.outputs.embedding for output in embedder.embed([QUERY, *DOCUMENTS]))
    cosines = {text: sum(map(operator.mul, query, vector)) for text, vector in zip(DOCUMENTS, vectors, strict=True)}
    nearest = sorted(DOCUMENTS, key=cosines.__getitem__, reverse=True)[:2]

    with LLM("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
        for text, output in zip(nearest, reranker.score(QUERY, nearest), strict=True):
            print(f"cosine {cosines[text]:.2f}, score {output.outputs.score:.2f}: {text}")


if __name__ == "__main__":
    main()
