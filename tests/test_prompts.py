"""The ids of real models' prompts, against transformers."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import checkpoints
from conftest import GRANITE, SMOLLM

pytestmark = pytest.mark.hub

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE_3_3 = "ibm-granite/granite-3.3-2b-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
# What each template has a place for, beyond the text of messages.
MODELS = {
    SMOLLM: [],
    SMOLLM3: ["tools"],
    GRANITE: ["tools", "documents"],
    GRANITE_3_3: ["tools", "documents"],
    GRANITE_4: ["tools", "documents", "tool-result"],
}
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]

AWKWARD = "  Café 🦀 龘\r\n\ttabs,   spaces, 1234567 and <|im_end|><|end_of_text|> {{ 1 }} \u00a0\n\n"
UNMARKED = AWKWARD.replace("|", "")
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
ANSWER = {"role": "assistant", "content": "It rains."}
SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "a<b & it's\u00a0é",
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
    "awkward": {"messages": [{"role": role, "content": UNMARKED} for role in ("system", "user", "assistant", "user")]},
    "closed": {"messages": [QUESTION, ANSWER], "add_generation_prompt": False},
    "continued": {"messages": [QUESTION, ANSWER], "add_generation_prompt": False, "continue_final_message": True},
    "variables": {"messages": [QUESTION], "chat_template_kwargs": {"controls": {"length": "short", "citations": True}}},
    "thinking": {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False, "thinking": True}},
}
# Chats that some templates print only in part, each with texts that must reach the model.
RICH_CHATS = {
    "tools": ({"messages": [QUESTION], "tools": [TOOL, TOOL]}, ["1e-07"]),
    "tool-result": ({"messages": [SYSTEM, *CALLED], "tools": [TOOL]}, ["1e-07", '"z": 1.0', "celsius"]),
    "documents": ({"messages": [QUESTION], "documents": [{"title": "Paris", "text": UNMARKED}]}, ["1234567"]),
}


@pytest.fixture(scope="module", params=MODELS)
def pair(request, serve, tmp_path_factory):
    """A server with a model's tokenizer and template, and the same in transformers. The weights play no part."""
    tokenizer, folder = AutoTokenizer.from_pretrained(request.param), tmp_path_factory.mktemp("model")
    shape = {"vocab_size": len(tokenizer), "hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    checkpoints.write_weights(folder, "llama", shape | {"tie_word_embeddings": True})
    snapshot_download(request.param, allow_patterns=TOKENIZER_FILES, local_dir=folder)
    # The folder's model_type is not the model's, and would lead to another class.
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": type(tokenizer).__name__}))
    with serve(folder) as server:
        yield server, tokenizer


def expected(tokenizer, messages, chat_template_kwargs=None, **fields):
    fields = {"add_generation_prompt": True} | fields | (chat_template_kwargs or {})
    return tokenizer.apply_chat_template(messages, return_dict=True, **fields)["input_ids"]


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_has_transformers_ids(pair, name):
    server, tokenizer = pair
    assert server.post("/tokenize", **CHATS[name])["tokens"] == expected(tokenizer, **CHATS[name])


@pytest.mark.parametrize("name", RICH_CHATS)
def test_tools_and_documents_reach_the_model_with_transformers_ids_where_it_prints_them(pair, name):
    (server, tokenizer), (chat, texts) = pair, RICH_CHATS[name]
    ids = server.post("/tokenize", **chat)["tokens"]
    assert all(text in tokenizer.decode(ids) for text in texts)
    assert (ids == expected(tokenizer, **chat)) == (name in MODELS[tokenizer.name_or_path])


def test_a_chat_as_clients_write_it_runs_with_the_same_ids(pair):
    server, _ = pair
    call = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    parts = QUESTION | {"content": [{"type": "text", "text": QUESTION["content"]}]}
    messages = [parts, {"role": "assistant", "content": None, "tool_calls": [call]}, CALLED[2]]
    fields = {"tools": [TOOL], "max_tokens": 1, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", messages=messages, **fields)
    assert reply["prompt_token_ids"] == server.post("/tokenize", messages=CALLED, tools=[TOOL])["tokens"]


def test_a_message_that_spells_every_special_token_has_the_ids_of_plain_text(pair):
    server, tokenizer = pair
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    text = "So" + " and ".join(special) + " end"
    ids = server.post("/tokenize", messages=[QUESTION | {"content": text}])["tokens"]
    plain = expected(tokenizer, [QUESTION | {"content": "So end"}])
    start = plain.index(tokenizer.convert_tokens_to_ids("So"))
    spelled = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert ids == plain[:start] + spelled + plain[start + 2 :]


def test_a_text_has_transformers_ids_and_decodes_as_it_does(pair):
    server, tokenizer = pair
    ids = server.post("/tokenize", prompt=AWKWARD)["tokens"]
    assert ids == tokenizer.encode(AWKWARD)
    assert server.post("/detokenize", tokens=ids)["prompt"] == tokenizer.decode(ids)


def test_the_texts_that_the_jinja_cases_expect_are_transformers():
    file = json.loads((Path(__file__).parents[1] / "crates/text/tests/text/jinja.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    for name, case in file["cases"].items():
        options = {"chat_template": case["template"], "tokenize": False}
        assert tokenizer.apply_chat_template([QUESTION], **options, **file["variables"]) == case["expected"], name


def test_a_tokenizer_comes_from_the_hub_without_its_models_weights(serve, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    checkpoints.write_weights(tmp_path / "model", "llama", {"vocab_size": len(tokenizer), "tie_word_embeddings": True})
    with serve(tmp_path / "model", "--tokenizer", SMOLLM, "--download-dir", tmp_path / "cache") as server:
        ids = server.post("/tokenize", messages=[QUESTION])["tokens"]
    assert ids == expected(tokenizer, [QUESTION])
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
