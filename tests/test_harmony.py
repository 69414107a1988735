"""gpt-oss's prompts and replies, against `openai-harmony`. TOKMILL_SEEDS multiplies the random cases."""

import functools
import json
import os
import random
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import openai_harmony as oracle
import pytest

import harmony

TIMES = int(os.environ.get("TOKMILL_SEEDS", 1))
QUESTION = {"role": "user", "content": "Rain?"}
ANSWER = {"role": "assistant", "content": "Yes.", "reasoning": "Hm"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in harmony.NAMES]


def calling(*ids):
    called = [{"name": name, "arguments": '{"a":1}'} for name in harmony.NAMES]
    calls = [{"id": id, "type": "function", "function": it} for id, it in zip(ids, called, strict=False)]
    return {"role": "assistant", "reasoning": "Look", "tool_calls": calls}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": '{"wet": "très"}'}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("harmony")


@pytest.fixture(scope="module")
def encoding(folder):
    harmony.write_vocabulary(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return oracle.load_harmony_encoding(oracle.HarmonyEncodingName.HARMONY_GPT_OSS)


@pytest.fixture(scope="module")
def server(serve, folder, encoding):
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise tiktoken keeps a copy of the vocabulary.
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        harmony.write_model(folder, encoding)
    with serve(folder, "--max-model-len", 8192, "--num-gpu-blocks-override", 1024) as server:
        yield server


@pytest.fixture(scope="module")
def check(server, encoding):
    def check(expected, **body):
        ours = server.post("/v1/chat/completions/render", **body)["token_ids"]
        assert encoding.decode(ours) == encoding.decode(expected) and ours == expected, body

    return check


def test_random_chats_have_the_librarys_ids(check, encoding):
    for seed in range(80 * TIMES):
        body = harmony.conversation(random.Random(seed))
        check(harmony.prompt(encoding, **body), **body)


def test_reasoning_is_kept_and_dropped_as_the_library_itself_does_it(check, encoding):
    turn = [QUESTION, calling("a"), result("a")]
    for messages, count in [(turn, 1), ([*turn, ANSWER, QUESTION], 0)]:
        whole = oracle.Conversation.from_messages(harmony.oracle_messages(messages, TOOLS))
        dropping = oracle.RenderConversationConfig(auto_drop_analysis=True)
        expected = encoding.render_conversation_for_completion(whole, oracle.Role.ASSISTANT, dropping)
        assert encoding.decode(expected).count("<|channel|>analysis") == count
        check(expected, messages=messages, tools=TOOLS)


def test_a_chat_that_ends_with_an_answer_keeps_its_reasoning(check, encoding):
    messages = [QUESTION, calling("a"), result("a"), ANSWER | {"name": "bot"}]
    whole = oracle.Conversation.from_messages(harmony.oracle_messages(messages, identity="You are Bot."))
    expected = encoding.render_conversation_for_training(
        whole, oracle.RenderConversationConfig(auto_drop_analysis=False)
    )
    body = {"messages": messages, "chat_template_kwargs": {"model_identity": "You are Bot."}}
    check(expected, add_generation_prompt=False, **body)
    check(expected[:-1], add_generation_prompt=False, continue_final_message=True, **body)


def test_results_follow_the_order_of_calls_whose_ids_do_not_tell_them_apart(check, encoding):
    expected = harmony.prompt(encoding, messages=[QUESTION, calling("a", "b"), result("a"), result("b")])
    check(expected, messages=[QUESTION, calling("a", "a"), result("a"), result("a")])
    check(expected, messages=[QUESTION, calling("a", "b"), result("x"), result("y")])


def test_what_harmony_has_no_place_for_is_still_said_or_refused(server, encoding):
    tokens = server.post("/tokenize", messages=[QUESTION, result("a")], documents=[{"text": "Leaflet"}])["tokens"]
    assert "Leaflet" in encoding.decode(tokens) and "<tool_response>\n{" in encoding.decode(tokens)
    for body, cause in [
        ({"messages": [QUESTION], "chat_template_kwargs": {"builtin_tools": ["python"]}}, "builtin_tools is set"),
        ({"messages": [QUESTION, {"role": "critic", "content": "No"}]}, "critic"),
    ]:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            server.post("/tokenize", **body)
        assert refusal.value.code == 400 and cause in refusal.value.read().decode()


def as_response(messages, tools, reasoning_effort="medium"):
    items = []
    for message in messages:
        if "reasoning" in message:
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": message["reasoning"]}]})
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
        elif "content" in message:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", []):
            items.append({"type": "function_call", "call_id": call["id"]} | call["function"])
    opening = {"instructions": items.pop(0)["content"]} if messages[0]["role"] == "system" else {}
    tools = [{"type": "function"} | tool["function"] for tool in tools]
    return opening | {"input": items, "tools": tools, "reasoning": {"effort": reasoning_effort}, "max_output_tokens": 1}


def as_anthropic(messages, tools, reasoning_effort="medium"):
    turns = []
    for message in messages:
        blocks = [{"type": "thinking", "thinking": message["reasoning"]}] if "reasoning" in message else []
        if message["role"] == "tool":
            blocks.append(
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            )
        elif "content" in message:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", []):
            name, arguments = call["function"].values()
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(arguments)})
        role = {"tool": "user", "developer": "system"}.get(message["role"], message["role"])
        turns.append({"role": role, "content": blocks})
    opening = {"system": turns.pop(0)["content"]} if turns[0]["role"] == "system" else {}
    tools = [{"input_schema": tool["function"]["parameters"]} | tool["function"] for tool in tools]
    return opening | {"messages": turns, "tools": tools, "output_config": {"effort": reasoning_effort}, "max_tokens": 1}


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_the_other_dialects_have_the_librarys_ids(server, encoding, route):
    """They show no ids, but the prefix cache compares every whole page of them."""
    for seed in range(7 * TIMES):
        body = harmony.conversation(random.Random(seed))
        # What both dialects can say.
        for message in body["messages"]:
            message.pop("name", None)
            for call in message.get("tool_calls", []) if route == "/v1/messages" else []:
                call["function"]["arguments"] = json.dumps(
                    json.loads(call["function"]["arguments"]), ensure_ascii=False
                )
        for tool in body["tools"]:
            tool["function"].setdefault("parameters", {"type": "object"})
        expected, salt = harmony.prompt(encoding, **body), {"cache_salt": f"{route}{seed}"}
        usage = server.post(route, **(as_response if route == "/v1/responses" else as_anthropic)(**body), **salt)[
            "usage"
        ]
        again = server.post("/v1/completions", prompt=expected + [0] * 16, max_tokens=1, **salt)["usage"]
        assert usage["input_tokens"] == len(expected), body
        assert again["prompt_tokens_details"]["cached_tokens"] == len(expected) // 16 * 16, body


def scripted(text, max_tokens):
    """A request to which the model writes this text, in tokens of its own choice."""
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": text}}
    fields = {
        "max_tokens": max_tokens,
        "seed": 1,
        "return_token_ids": True,
        "structured_outputs": {"structural_tag": tag},
    }
    return {"messages": [QUESTION], "tools": TOOLS, "extra_body": fields}


def whole(create, request):
    choice = create(**request).choices[0]
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    return choice.token_ids, (getattr(choice.message, "reasoning", None) or "", choice.message.content or "", calls)


def streamed(create, request):
    tokens, reasoning, content, calls = [], "", "", {}
    for chunk in create(stream=True, **request):
        choice = chunk.choices[0]
        tokens += getattr(choice, "token_ids", None) or []
        reasoning += getattr(choice.delta, "reasoning", None) or ""
        content += choice.delta.content or ""
        for call in choice.delta.tool_calls or []:
            name, arguments = calls.get(call.index, (call.function.name, ""))
            calls[call.index] = name, arguments + (call.function.arguments or "")
    return tokens, (reasoning, content, list(calls.values()))


@pytest.mark.parametrize("ask", [whole, streamed])
def test_random_replies_are_read_as_the_library_reads_them(server, encoding, ask):
    create = functools.partial(server.client().chat.completions.create, model=server.model)

    def compare(seed):
        rng = random.Random(f"{ask.__name__}{seed}")
        text, max_tokens = harmony.reply(rng), rng.choice([999, 999, rng.randint(1, 60)])
        tokens, ours = ask(create, scripted(text, max_tokens))
        assert len(tokens) == max_tokens or encoding.decode(tokens[:-1]) == text
        assert ours == harmony.read(encoding, tokens), encoding.decode(tokens)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(compare, range(7 * TIMES)))
