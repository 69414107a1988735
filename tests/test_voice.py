"""Speech in, speech out and voice to voice, through the `openai` client."""

import base64
import contextlib
import io
import re
import shutil
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy
import openai
import pytest

from conftest import SMOLLM

pytestmark = pytest.mark.hub

WHISPER = "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
QUESTION = "What is the capital of France?"
SENTENCE = "The weather is very nice today."
SPOKEN = {"model": SMOLLM, "modalities": ["text", "audio"], "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    file = tmp_path_factory.mktemp("voice") / "voice.toml"
    stages = [f'model = "{WHISPER}"', f'model = "{SMOLLM}"\nreasoning-parser = "qwen3"', f'model = "{VOICE}"']
    file.write_text("".join(f"[[stage]]\n{stage}\n" for stage in stages))
    with serve(f"--pipeline={file}") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture(scope="module")
def question(client):
    return speak(client, QUESTION)


def speak(client, text, **fields):
    return client.audio.speech.create(
        **{"model": VOICE, "input": text, "voice": "alloy", "extra_body": {"seed": 1}} | fields
    ).content


def hear(client, file, **fields):
    return client.audio.transcriptions.create(**{"model": WHISPER, "file": file} | fields)


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def samples(file):
    with wave.open(io.BytesIO(file)) as sound:
        assert sound.getparams()[:3] == (1, 2, 22_050)
        return numpy.frombuffer(sound.readframes(len(file)), "<i2")


def wav(values, rate=22_050, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        sound.writeframes(numpy.repeat(values, channels).astype("<i2").tobytes())
    return file.getvalue()


def said(file):
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}
    return {"role": "user", "content": [part]}


def test_whisper_transcribes_pipers_speech_in_each_format(client, question):
    plain = hear(client, question)
    assert plain.text == QUESTION and plain.usage.seconds == 2
    assert hear(client, question, response_format="text", language="en-US") == QUESTION + "\n"
    cue = rf"00:00:00{{0}}000 --> 00:00:0[12]{{0}}\d\d0\n{re.escape(QUESTION)}\n\n"
    assert re.fullmatch("1\n" + cue.format(","), hear(client, question, response_format="srt"))
    assert re.fullmatch("WEBVTT\n\n" + cue.format(r"\."), hear(client, question, response_format="vtt"))


def test_pcm_is_the_same_speech_at_24_khz_and_a_seed_repeats_it(client, question):
    pcm = numpy.frombuffer(speak(client, QUESTION, response_format="pcm"), "<i2")
    assert len(pcm) / 24_000 == pytest.approx(len(samples(question)) / 22_050, abs=0.001)
    assert hear(client, wav(pcm, 24_000, channels=2)).text == QUESTION
    assert speak(client, QUESTION, voice={"id": "nova"}) == question != speak(client, QUESTION, extra_body={})
    assert len(speak(client, QUESTION, speed=2)) < 0.75 * len(question)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg writes the files")
def test_compressed_files_at_other_rates_are_heard_side_by_side(client, question, tmp_path):
    def convert(name, rate):
        command = ["ffmpeg", "-v", "error", "-i", "-", "-ac", "2", "-ar", str(rate), tmp_path / name]
        subprocess.run(command, input=question, check=True)
        return hear(client, tmp_path / name).text

    names = ["a.mp3", "a.flac", "a.ogg", "a.m4a", "a.opus", "a.webm"]
    with ThreadPoolExecutor() as pool:
        heard = pool.map(convert, names, [44_100, 96_000, 32_000, 48_000, 16_000, 48_000])
    assert list(heard) == [QUESTION] * len(names)


def test_speech_past_30_seconds_comes_a_window_at_a_time(client, question):
    first, last = samples(question), samples(speak(client, SENTENCE))
    file = wav(numpy.concatenate([first, numpy.zeros(31 * 22_050 - len(first)), last]))
    verbose = hear(client, file, response_format="verbose_json")
    assert (verbose.language, verbose.duration) == ("en", pytest.approx(31 + len(last) / 22_050, abs=0.001))
    assert words(verbose.text) == words(f"{QUESTION} {SENTENCE}")
    assert [segment.id for segment in verbose.segments] == [0, 1] and 30 < verbose.segments[1].end <= verbose.duration
    *deltas, done = hear(client, file, stream=True)
    assert len(deltas) >= 2 and "".join(event.delta for event in deltas) == done.text == verbose.text


def test_the_language_is_detected_and_can_be_translated(server):
    command = ["espeak-ng", "-v", "de", "-s", "140", "--stdout", "Guten Morgen. Ich habe heute keine Zeit."]
    german, client = subprocess.run(command, capture_output=True, check=True).stdout, server.client(strict=False)
    heard = hear(client, german, response_format="verbose_json")
    assert heard.language == "de" and "ich" in words(heard.text)
    assert "i" in words(client.audio.translations.create(model=WHISPER, file=german).text)


def test_a_spoken_question_gets_the_answer_to_its_text_and_in_speech(client, question):
    typed = client.chat.completions.create(
        model=SMOLLM, messages=[{"role": "user", "content": QUESTION}], temperature=0, max_tokens=7
    )
    audio = {"voice": "alloy", "format": "wav"}
    reply = client.chat.completions.create(**SPOKEN, messages=[said(question)], audio=audio, max_tokens=7, seed=1)
    message = reply.choices[0].message
    assert message.content == message.audio.transcript == typed.choices[0].message.content
    file = base64.b64decode(message.audio.data)
    assert file == wav(samples(file)) and words(hear(client, file).text) == words(message.content)
    assert "Paris" in message.content

    history = [said(question), {"role": "assistant", "audio": {"id": message.audio.id}}, *HELLO]
    with pytest.raises(openai.BadRequestError, match="send the text in content"):
        client.chat.completions.create(model=SMOLLM, messages=history)
    history[1]["content"] = message.content
    again = client.chat.completions.create(model=SMOLLM, messages=history, max_tokens=1)
    assert again.usage.prompt_tokens > reply.usage.total_tokens


def test_silence_in_a_conversation_puts_no_words_in_the_prompt(client):
    silent, empty = (
        client.chat.completions.create(model=SMOLLM, messages=[message], max_tokens=1).usage.prompt_tokens
        for message in [said(wav(numpy.zeros(50_000))), {"role": "user", "content": ""}]
    )
    assert silent == empty


def test_a_conversations_speech_is_transcribed_once_and_only_if_the_request_can_be_served(server, client):
    def windows(*files, **fields):
        before = server.metric("stage_items_total", "speech encoder")
        with pytest.raises(openai.BadRequestError) if fields.pop("refused", False) else contextlib.nullcontext():
            client.chat.completions.create(model=SMOLLM, messages=list(map(said, files)), max_tokens=1, **fields)
        return server.metric("stage_items_total", "speech encoder") - before

    first, second, long = speak(client, "One."), speak(client, "Two."), wav(numpy.zeros(2_000_000), 1000)
    assert windows(first, temperature=-1, refused=True) == windows(first, b"junk", refused=True) == 0
    assert windows(long, long, refused=True) == 0
    assert [windows(first), windows(first, second), windows(first, extra_body={"cache_salt": "other"})] == [1, 1, 1]


def test_reasoning_and_tool_calls_are_not_spoken(client):
    request = SPOKEN | {"audio": {"voice": "alloy", "format": "pcm16"}}
    messages = [*HELLO, {"role": "assistant", "content": "<think>The user wants"}]
    extra = {"continue_final_message": True, "min_tokens": 4}
    thought = client.chat.completions.create(**request, messages=messages, max_tokens=4, extra_body=extra)
    tool = {"type": "function", "function": {"name": "wave", "parameters": {"type": "object", "properties": {}}}}
    called = client.chat.completions.create(**request, messages=HELLO, tools=[tool], tool_choice=tool, max_tokens=40)
    thought, called = thought.choices[0].message, called.choices[0].message
    assert words(thought.reasoning) and called.tool_calls[0].function.name == "wave"
    assert [(it.audio.data, it.audio.transcript) for it in [thought, called]] == [("", "")] * 2


def test_markdowns_marks_are_written_but_not_spoken(client):
    def say(text):
        request = SPOKEN | {"audio": {"voice": "alloy", "format": "pcm16"}, "messages": HELLO, "seed": 1}
        reply = client.chat.completions.create(**request, extra_body={"structured_outputs": {"choice": [text]}})
        assert reply.choices[0].message.content == text
        return reply.choices[0].message.audio.data

    assert say("## A **big** `cat`") == say("A big cat") != ""


def test_a_spoken_stream_adds_up_to_the_whole_reply(client):
    answer = "Good morning. It is late."
    request = SPOKEN | {"messages": HELLO, "audio": {"voice": "alloy", "format": "pcm16"}, "seed": 1}
    request["extra_body"] = {"structured_outputs": {"choice": [answer]}}
    whole = client.chat.completions.create(**request).choices[0].message
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert whole.content == streamed.content == streamed.audio.transcript == answer
    assert whole.audio.data == streamed.audio.data and re.fullmatch("audio_[0-9a-f]{32}", streamed.audio.id)
    assert base64.b64decode(streamed.audio.data) == speak(client, answer, response_format="pcm")


def test_audio_comes_while_the_model_writes_and_a_hang_up_stops_every_stage(server, client, question):
    messages = [said(question), {"role": "assistant", "content": "The capital of France is"}]
    fields = {"ignore_eos": True, "continue_final_message": True}
    audio = {"voice": "alloy", "format": "pcm16"}
    aborted = server.metric("request_success_total", SMOLLM, "abort")
    with client.chat.completions.create(
        **SPOKEN, messages=messages, audio=audio, stream=True, max_tokens=3000, extra_body=fields
    ) as stream:
        deltas = (chunk.choices[0].delta for chunk in stream)
        assert any(delta.audio and delta.audio.data for delta in deltas)
        assert server.metric("num_requests_running", SMOLLM) == 1 and any(delta.content for delta in deltas)
    server.wait_until_idle()
    assert server.metric("request_success_total", SMOLLM, "abort") == aborted + 1


def test_a_hang_up_ends_speech_and_transcription_early(server, client, question):
    def passes():
        return [server.metric("stage_items_total", stage) for stage in ["voice", "speech encoder"]]

    before = passes()
    with client.audio.speech.with_streaming_response.create(model=VOICE, voice="alloy", input="Yes. " * 900) as reply:
        assert next(reply.iter_bytes()).startswith(b"RIFF")
    window = numpy.concatenate([samples(question), numpy.zeros(30 * 22_050)])
    with hear(client, wav(numpy.tile(window, 20)), stream=True) as stream:
        assert words(next(stream).delta)[:6] == words(QUESTION)
    server.wait_until_idle()
    assert all(1 <= done < 10 for done in numpy.subtract(passes(), before))


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"file": b"not a sound"}, 400, "send WAV, MP3"),
        ({"file": b""}, 400, "empty"),
        ({"file": lambda: wav(numpy.zeros(3_700_000), 1000)}, 400, "the limit is 3600"),
        ({"file": lambda: bytes((64 << 20) + 1)}, 400, "the limit is 67108864"),
        ({"file": lambda: bytes(66 << 20)}, 413, "limit of 68157440 bytes"),
        ({"language": "klingon"}, 400, "must be one of"),
        ({"temperature": -1}, 400, "temperature"),
        ({"response_format": "diarized_json"}, 400, "diarized_json"),
        ({"response_format": "srt", "stream": True}, 400, "json or text"),
        ({"timestamp_granularities": ["segment", "word"]}, 400, "needs the response_format verbose_json"),
        ({"timestamp_granularities": ["letter"]}, 400, "only have segment and word"),
        ({"languages": ["de"]}, 400, "name one in `language`"),
        ({"model": SMOLLM}, 404, WHISPER),
    ],
)
def test_a_transcription_is_refused_with_the_cause(client, question, fields, status, cause):
    fields = {"file": question} | {name: it() if callable(it) else it for name, it in fields.items()}
    with pytest.raises(openai.APIStatusError, match=cause) as error:
        hear(client, **fields)
    assert error.value.status_code == status


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": " "}, "empty"),
        ({"input": "é" * 20_001}, "20001 characters; the limit is 20000"),
        ({"voice": "nobody"}, "one of alloy"),
        ({"speed": 5}, "from 0.25 to 4"),
        ({"response_format": "mp3"}, "`mp3`, expected `wav` or `pcm`"),
        ({"stream_format": "sse"}, "stream_format"),
        ({"instructions": "Whisper it"}, "instructions"),
        ({"extra_body": {"ref_audio": "data:audio/wav;base64,AAAA"}}, "ref_audio"),
        ({"extra_body": {"language": "German"}}, "the voice's own, en"),
    ],
)
def test_speech_is_refused_with_the_cause(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        speak(client, "Hello", **fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "n must be 1"),
        ({"stream": True, "audio": {"voice": "alloy", "format": "wav"}}, "pcm16"),
        ({"audio": {"voice": "alloy", "format": "mp3"}}, "`mp3`"),
        ({"audio": {"voice": "nobody", "format": "wav"}}, "one of alloy"),
        ({"messages": [*HELLO, said(b"not a sound")]}, "sound 1: .*send WAV"),
        ({"messages": [said(b"a")] * 33}, "32 sounds"),
    ],
)
def test_a_spoken_chat_is_refused_with_the_cause(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(**SPOKEN | {"messages": HELLO} | fields)


def test_the_chat_model_is_listed_first_and_each_metric_has_one_heading(server, client):
    assert [model.id for model in client.models.list()] == [SMOLLM, WHISPER, VOICE]
    assert client.models.retrieve(WHISPER).id == WHISPER
    headings = re.findall("# TYPE .*", server.get("/metrics"))
    assert len(headings) == len(set(headings))
    assert server.metric("cache_config_info", WHISPER) == server.metric("cache_config_info", SMOLLM) == 1


def test_a_voice_is_served_alone_and_finishes_its_stream_after_sigterm(serve):
    with serve(VOICE, "--api-key", "secret") as server:
        assert server.get("/health") == "" and "--max-model-len has no effect on a voice" in server.log.read_text()
        with pytest.raises(openai.AuthenticationError):
            speak(server.client(), "Hello")
        client = server.client("secret")
        with pytest.raises(openai.NotFoundError, match="/v1/audio/speech"):
            client.chat.completions.create(model=VOICE, messages=HELLO)
        request = {"model": VOICE, "voice": "alloy", "input": "One. Two. Three.", "extra_body": {"seed": 1}}
        whole = client.audio.speech.create(**request).content
        with client.audio.speech.with_streaming_response.create(**request) as reply:
            server.process.terminate()
            assert reply.read() == whole
        assert server.process.wait(10) == 0
        server.process = None
