"""The ids of real models' prompts, against transformers."""

import json

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import checkpoints
from conftest import GRANITE, SMOLLM

pytestmark = pytest.mark.hub

# The larger SmolLM2 models have the same tokenizer and template, byte for byte.
MODELS = [SMOLLM, GRANITE]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]

AWKWARD = "  Café 🦀 龘\r\n\ttabs,   spaces, 1234567 and <|im_end|><|end_of_text|> {{ 1 }} \u00a0\n\n"
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
ANSWER = {"role": "assistant", "content": "It rains."}
SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "a<b & it's é",
        "parameters": {"type": "object", "properties": {"z": {"type": "number", "minimum": 1e-7}, "a": {"enum": []}}},
    },
}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": {"z": 1.0, "a": "é"}}}
CALLED = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": '{"celsius": 23}'},
]
CHATS = {
    "question": {"messages": [QUESTION]},
    "turns": {"messages": [SYSTEM, QUESTION, ANSWER, QUESTION]},
    "awkward": {"messages": [{"role": role, "content": AWKWARD} for role in ("system", "user", "assistant", "user")]},
    "closed": {"messages": [QUESTION, ANSWER], "add_generation_prompt": False},
    "continued": {"messages": [QUESTION, ANSWER], "add_generation_prompt": False, "continue_final_message": True},
    "tools": {"messages": [QUESTION], "tools": [TOOL, TOOL]},
    "tool-result": {"messages": [SYSTEM, *CALLED], "tools": [TOOL]},
    "documents": {"messages": [QUESTION], "documents": [{"title": "Paris", "text": AWKWARD}]},
    "variables": {"messages": [QUESTION], "chat_template_kwargs": {"controls": {"length": "short", "citations": True}}},
}


@pytest.fixture(scope="module", params=MODELS)
def pair(request, serve, tmp_path_factory):
    """A server with a model's tokenizer and template, and the same in transformers. The weights play no part."""
    tokenizer, folder = AutoTokenizer.from_pretrained(request.param), tmp_path_factory.mktemp("model")
    checkpoints.write_weights(folder, "llama", {"vocab_size": len(tokenizer), "tie_word_embeddings": True})
    for file in TOKENIZER_FILES:
        hf_hub_download(request.param, file, local_dir=folder)
    with serve(folder) as server:
        yield server, tokenizer


def expected(tokenizer, messages, chat_template_kwargs=None, **fields):
    fields = {"add_generation_prompt": True} | fields | (chat_template_kwargs or {})
    return tokenizer.apply_chat_template(messages, return_dict=True, **fields)["input_ids"]


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_has_transformers_ids(pair, name):
    server, tokenizer = pair
    assert server.post("/tokenize", **CHATS[name])["tokens"] == expected(tokenizer, **CHATS[name])


def test_a_chat_as_clients_write_it_runs_with_the_same_ids(pair):
    server, tokenizer = pair
    call = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    parts = QUESTION | {"content": [{"type": "text", "text": QUESTION["content"]}]}
    messages = [parts, {"role": "assistant", "content": None, "tool_calls": [call]}, CALLED[2]]
    fields = {"tools": [TOOL], "tool_choice": "none", "max_tokens": 1, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", messages=messages, **fields)
    assert reply["prompt_token_ids"] == expected(tokenizer, CALLED, tools=[TOOL])


def test_a_text_has_transformers_ids_and_decodes_as_it_does(pair):
    server, tokenizer = pair
    ids = server.post("/tokenize", prompt=AWKWARD)["tokens"]
    assert ids == tokenizer.encode(AWKWARD)
    assert server.post("/detokenize", tokens=ids)["prompt"] == tokenizer.decode(ids)
