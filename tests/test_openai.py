"""The official `openai` client against the real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER_QUESTION = [{"role": "user", "content": "What is the weather in Paris right now?"}]
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


class Answer(pydantic.BaseModel):
    is_a_capital: bool


@pytest.fixture
def client(smollm):
    return smollm.client()


@pytest.fixture
def greedy(smollm):
    return {"model": smollm.model, "temperature": 0}


def test_the_model_is_listed(client, smollm):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == (smollm.model, 4096)


def test_a_chat_is_answered_and_ends_by_itself(client, greedy):
    reply = client.chat.completions.create(messages=QUESTION, max_tokens=200, **greedy)
    [choice] = reply.choices
    assert "Paris" in choice.message.content and "<|im_end|>" not in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_a_streamed_chat_equals_a_plain_one(client, greedy):
    request = {"messages": QUESTION, "max_tokens": 5, "logprobs": True, "top_logprobs": 2} | greedy
    plain = client.chat.completions.create(**request)
    with client.chat.completions.stream(stream_options={"include_usage": True}, **request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert streamed.choices[0].message.content == plain.choices[0].message.content
    assert streamed.choices[0].logprobs.content == plain.choices[0].logprobs.content
    assert [len(entry.top_logprobs) for entry in plain.choices[0].logprobs.content] == [2] * 5
    assert (streamed.choices[0].finish_reason, streamed.usage.completion_tokens) == ("length", 5)
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


def test_a_completion_stops_at_a_stop_string(client, greedy):
    request = {"prompt": "1, 2, 3, 4,", "stop": " 8", "max_tokens": 40} | greedy
    [choice] = client.completions.create(**request).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 5, 6, 7,", "stop", " 8")
    # The client's own type for a chunk does not allow the null `finish_reason` that OpenAI sends.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(stream=True, **request)) == choice.text


def test_token_ids_complete_as_their_text_does(client, greedy, smollm):
    text = "The quick brown fox"
    ids = smollm.post("/tokenize", prompt=text)["tokens"]
    replies = [client.completions.create(prompt=prompt, max_tokens=6, **greedy) for prompt in (text, ids)]
    assert replies[0].choices[0].text == replies[1].choices[0].text
    assert replies[1].usage.prompt_tokens == len(ids)


def test_ignore_eos_runs_to_the_limit(client, greedy):
    natural = client.chat.completions.create(messages=QUESTION, **greedy).usage.completion_tokens
    request = {"messages": QUESTION, "max_tokens": natural + 3, "extra_body": {"ignore_eos": True}} | greedy
    reply = client.chat.completions.create(**request)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", natural + 3)


def test_each_seeded_choice_equals_its_own_request_in_a_crowd(client, smollm):
    def sample(**fields):
        request = {"messages": [{"role": "user", "content": "Invent a name."}], "max_tokens": 10, "logprobs": True}
        choices = client.chat.completions.create(model=smollm.model, temperature=1.2, **request, **fields).choices
        return [tuple((entry.token, entry.logprob) for entry in choice.logprobs.content) for choice in choices]

    together = sample(seed=7, n=4)
    with ThreadPoolExecutor(4) as pool:
        assert [choice for [choice] in pool.map(lambda seed: sample(seed=seed), range(7, 11))] == together
    assert len(set(together)) > 1


def test_a_faulty_request_raises_the_clients_own_error(client, greedy):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens"):
        client.completions.create(prompt=[5] * 5000, **greedy)
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.chat.completions.create(messages=QUESTION, top_p=2, stream=True, **greedy)
    with pytest.raises(openai.NotFoundError, match="another-model"):
        client.chat.completions.create(messages=QUESTION, model="another-model")


def test_a_key_is_checked(serve, smollm):
    with serve(smollm.model, "--api-key", "right") as server:
        assert server.client("right").models.list().data[0].id == smollm.model
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()


def test_a_reply_parses_into_a_class(client, greedy):
    reply = client.chat.completions.parse(messages=QUESTION, response_format=Answer, **greedy)
    assert isinstance(reply.choices[0].message.parsed, Answer)
    assert isinstance(client.responses.parse(input=QUESTION, text_format=Answer, **greedy).output_parsed, Answer)


def test_a_response_is_the_chats_answer_streamed_or_not(client, greedy):
    chat = client.chat.completions.create(messages=[{"role": "system", "content": "Be brief."}, *QUESTION], **greedy)
    request = {"instructions": "Be brief.", "input": QUESTION[0]["content"]} | greedy
    plain = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert plain.output_text == streamed.output_text == "".join(deltas) == chat.choices[0].message.content
    assert (plain.status, plain.usage.input_tokens) == ("completed", chat.usage.prompt_tokens)


def test_a_response_that_is_cut_off_says_so(client, greedy):
    reply = client.responses.create(input=QUESTION, max_output_tokens=2, **greedy)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_chat_calls_a_tool_and_reads_its_result(granite):
    chat = granite.client().chat.completions
    request = {"model": granite.model, "temperature": 0, "max_tokens": 60}
    request["tools"] = [{"type": "function", "function": WEATHER}]
    with chat.stream(messages=WEATHER_QUESTION, **request) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}
    reply = chat.create(messages=[*WEATHER_QUESTION, choice.message, result], **request)
    assert "23" in reply.choices[0].message.content


def test_a_response_calls_a_tool_and_reads_its_result(granite):
    responses = granite.client().responses
    request = {"model": granite.model, "temperature": 0, "max_output_tokens": 60}
    request["tools"] = [{"type": "function"} | WEATHER]
    with responses.stream(input=WEATHER_QUESTION, **request) as stream:
        [streamed] = stream.get_final_response().output
    [call] = responses.create(input=WEATHER_QUESTION, **request).output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "get_weather", {"city": "Paris"})
    assert (streamed.name, streamed.arguments) == (call.name, call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": '{"celsius": 23}'}
    assert "23" in responses.create(input=[*WEATHER_QUESTION, call, result], **request).output_text
