"""The real chat templates of families with call formats of their own, as trl ships them, against transformers."""

import json
import re
from importlib.metadata import distribution

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

import checkpoints

WEATHER = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
PROPERTIES = {"city": {"type": "string", "description": "Its name"}, "days": {"type": "integer", "default": 1}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Rain?"}
ANSWER = {"role": "assistant", "content": "Yes."}
CALL = {"id": "c1", "type": "function", "function": WEATHER}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "Wet"}
THOUGHT = {"reasoning_content": "Hm", "thinking": "Hm"}
TEMPLATES = [
    "gptoss",
    "gemma4_v5",
    "gemma4_v9",
    "gemma4_v10",
    "glm4moe",
    "glm4_7",
    "deepseekv3_v4",
    "deepseekv3_v5",
    "lfm2_v2",
    "lfm2_2_5_v3",
    "nemotron_3_nano",
]
MARKER = r"<[|｜][^<>\s]+>|<\w+\|>|</?(?:tool_call|arg_key|arg_value)>"


@pytest.fixture(scope="module", params=TEMPLATES)
def pair(request, serve, tmp_path_factory):
    """A server and a tokenizer with a template, whose tokens are the bytes and that template's markers."""
    source = distribution("trl").locate_file(f"trl/chat_templates/{request.param}.jinja").read_text()
    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<think>", "</think>", *sorted(set(re.findall(MARKER, source)))])
    checkpoints.write_weights(folder, "llama", {"vocab_size": 320, "num_hidden_layers": 1})
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": source}))
    # gpt-oss's own gives way to ours, unless it is asked for.
    with serve(folder, *["--chat-template", source] if request.param == "gptoss" else []) as server:
        yield request.param, server, AutoTokenizer.from_pretrained(folder)


def for_transformers(name, message):
    """DeepSeek's templates take arguments only as text."""
    if name.startswith("deepseek") and "tool_calls" in message:
        return message | {
            "tool_calls": [CALL | {"function": WEATHER | {"arguments": json.dumps(WEATHER["arguments"])}}]
        }
    return message


def test_chats_have_transformers_ids(pair):
    name, server, tokenizer = pair
    # DeepSeek's have no place for tools, so they would be described in the system message.
    tools = None if name.startswith("deepseek") else TOOLS
    for messages in [
        [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER | THOUGHT, QUESTION],
        [QUESTION, CALLING | THOUGHT, RESULT],
        [QUESTION, CALLING, RESULT, ANSWER, QUESTION],
    ]:
        for variables in [{}, {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}]:
            ours = server.post("/tokenize", messages=messages, tools=tools, chat_template_kwargs=variables)["tokens"]
            theirs = [for_transformers(name, message) for message in messages]
            options = {"tools": tools, "add_generation_prompt": True, "return_dict": True}
            ids = tokenizer.apply_chat_template(theirs, **options, **variables)["input_ids"]
            assert tokenizer.decode(ours) == tokenizer.decode(ids) and ours == ids


def test_a_call_as_the_template_prints_it_is_read_with_no_flag(pair):
    name, server, tokenizer = pair
    answered = tokenizer.apply_chat_template([QUESTION, for_transformers(name, CALLING)], tokenize=False)
    openers = r" to=functions|<\|?tool_call(?:_start\|)?>|<｜tool▁calls▁begin｜>"
    call = answered[re.search(openers, answered).start() :]
    call = re.split(r"<\|call\|>|<\|tool_response>|<\|im_end\|>|<｜end▁of▁sentence｜>", call)[0]
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": call}}
    fields = {"messages": [QUESTION], "tools": TOOLS, "max_tokens": 300, "structured_outputs": {"structural_tag": tag}}
    message = server.post("/v1/chat/completions", thinking_token_budget=0, **fields)["choices"][0]["message"]
    calls = [call["function"] for call in message["tool_calls"]]
    assert [call | {"arguments": json.loads(call["arguments"])} for call in calls] == [WEATHER]
    assert not message["content"]


def test_an_agents_turn_keeps_the_templates_own_form_and_leaves_the_model_a_turn(pair):
    _, server, tokenizer = pair
    second = CALL | {"id": "c2", "function": WEATHER | {"arguments": {"city": "Bergen"}}}
    turn = CALLING | THOUGHT | {"content": "Looking.", "tool_calls": [CALL, second]}
    results = [RESULT, RESULT | {"tool_call_id": "c2", "content": "Wetter"}]
    undescribed = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
    ours, plain = (
        tokenizer.decode(server.post("/tokenize", messages=messages, tools=undescribed)["tokens"])
        for messages in [[QUESTION, turn, *results], [QUESTION, CALLING, results[1] | {"tool_call_id": "c1"}]]
    )
    assert re.search(r"Looking\..*Oslo.*Bergen.*Wetter", ours, re.DOTALL)
    assert ours.split("Wetter")[1] == plain.split("Wetter")[1]
