"""The official `anthropic` client against the real server."""

import pytest

anthropic = pytest.importorskip("anthropic")

QUESTION = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]
GREEDY = {"extra_body": {"temperature": 0}}


def connect(server, api_key="unused"):
    # Strict, so that a reply which lacks a field of the client's own types fails.
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0, _strict_response_validation=True)


def test_a_message_is_the_chats_answer_streamed_or_not(smollm):
    messages = connect(smollm).messages
    request = {"model": smollm.model, "system": "Be brief.", "messages": QUESTION}
    plain = messages.create(max_tokens=200, **request, **GREEDY)
    with messages.stream(max_tokens=200, **request, **GREEDY) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    history = [{"role": "system", "content": "Be brief."}, *QUESTION]
    chat = smollm.post("/v1/chat/completions", messages=history, temperature=0)

    assert plain.content[0].text == text == chat["choices"][0]["message"]["content"]
    assert messages.count_tokens(**request).input_tokens == chat["usage"]["prompt_tokens"]
    for reply in plain, streamed:
        assert (reply.stop_reason, reply.usage.output_tokens) == ("end_turn", chat["usage"]["completion_tokens"])
        # In this API the two counts do not overlap.
        assert reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0) == chat["usage"]["prompt_tokens"]


def test_the_stop_reason_names_the_cause(smollm):
    messages, request = connect(smollm).messages, {"model": smollm.model, "messages": QUESTION} | GREEDY
    assert messages.create(max_tokens=2, **request).stop_reason == "max_tokens"
    stopped = messages.create(max_tokens=50, stop_sequences=["Paris"], **request)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    assert "Paris" not in stopped.content[0].text


def test_a_last_assistant_message_is_continued(smollm):
    history = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    reply = connect(smollm).messages.create(model=smollm.model, messages=history, max_tokens=1, **GREEDY)
    assert reply.content[0].text == " Paris"


def test_a_faulty_request_raises_the_clients_own_error(smollm):
    history = [{"role": "user", "content": "word " * 5000}]
    with pytest.raises(anthropic.BadRequestError, match="4096") as raised:
        connect(smollm).messages.create(model=smollm.model, messages=history, max_tokens=1)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_key_is_checked(serve, smollm):
    request = {"model": smollm.model, "messages": QUESTION}
    with serve(smollm.model, "--api-key", "right") as server:
        assert connect(server, "right").messages.count_tokens(**request).input_tokens > 0
        with pytest.raises(anthropic.AuthenticationError):
            connect(server, "wrong").messages.count_tokens(**request)


def test_a_tool_is_called_and_its_result_read(granite):
    messages = connect(granite).messages
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Get the current weather in a city", "input_schema": schema}
    request = {"model": granite.model, "max_tokens": 60, "tools": [tool]} | GREEDY
    history = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    plain = messages.create(messages=history, **request)
    with messages.stream(messages=history, **request) as stream:
        streamed = stream.get_final_message()
    for reply in plain, streamed:
        [call] = reply.content
        assert (reply.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": '{"celsius": 23}'}
    history += [{"role": "assistant", "content": streamed.content}, {"role": "user", "content": [result]}]
    assert "23" in messages.create(messages=history, **request).content[0].text
