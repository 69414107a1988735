"""Real weights against transformers, by the rule in bench/accuracy.py."""

from pathlib import Path

import pytest

import accuracy

TEXT = (Path(__file__).parent.parent / "LICENSE").read_text()


@pytest.mark.hub
@pytest.mark.parametrize(("name", "tokens"), [("smollm", 1024), ("granite", 512)])
def test_logprobs_match_transformers(request, name, tokens):
    server = request.getfixturevalue(name)
    comparison = accuracy.Reference(server.model, accuracy.text_ids(server.model, TEXT, tokens)).compare(server.port)
    print(f"bf16: {comparison.bf16}; ours: {comparison}")
    assert comparison.passes


def test_granite_holds_a_conversation(granite):
    messages = [{"role": "system", "content": "Answer in one short sentence."}]
    for question, answer in [("What is the capital of France?", "Paris"), ("Which river runs through it?", "Seine")]:
        messages.append({"role": "user", "content": question})
        [choice] = granite.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=60)["choices"]
        assert answer in choice["message"]["content"] and choice["finish_reason"] == "stop"
        messages.append(choice["message"])
