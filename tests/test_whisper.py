"""Whisper against transformers."""

import copy
import itertools
import json
import subprocess
import urllib.error
import wave
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from scipy.signal import resample_poly
from transformers import WhisperForConditionalGeneration, WhisperProcessor, pipeline

import media_checkpoints
from media import transcribe, wav

TINY = "openai/whisper-tiny"
SHORT = "The quick brown fox jumps over the lazy dog."
LONG = " ".join(
    f"On {day} morning the baker opened his shop at {hour} o'clock. He sold {thing} to the people of the village."
    for day, hour, thing in zip(
        ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
        ["five", "six", "seven", "eight", "nine", "ten", "eleven"],
        ["bread", "apple pie", "biscuits", "butter", "coffee", "sugar", "honey"],
        strict=True,
    )
)
FRENCH = "Bonjour, je voudrais un café et un verre d'eau, s'il vous plaît. Merci beaucoup madame."


def features(processor, samples):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16_000 else {}
    return processor(samples / 32768, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **whole)


@torch.no_grad()
def scores(model, inputs, prompt, tokens):
    """The logprobs of every token, at each position of `tokens`."""
    ids = torch.tensor([prompt + tokens[:-1]])
    logits = model(inputs.input_features[..., :3000].to(model.dtype), decoder_input_ids=ids).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1)


@pytest.fixture(scope="module")
def random(serve, tmp_path_factory):
    folder = media_checkpoints.whisper(tmp_path_factory.mktemp("whisper"))
    with serve(folder, "--num-gpu-blocks-override", 400) as server:
        yield server


def noise(seed, seconds):
    return numpy.random.default_rng(seed).integers(-3000, 3000, seconds * 16_000, numpy.int16)


def test_random_weights_draw_the_tokens_that_transformers_ranks_first(random):
    processor, model = WhisperProcessor.from_pretrained(random.model), WhisperForConditionalGeneration.from_pretrained
    samples, marks = noise(0, 7), ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    text = transcribe(random.url, wav(samples), language="de", max_completion_tokens=200, top_k=1)["text"]
    tokens, prompt = [int(word[1:]) for word in text.split()], processor.tokenizer.convert_tokens_to_ids(marks)
    exact, bf16 = (
        scores(model(random.model, dtype=dtype), features(processor, samples), prompt, tokens)[:, 256:600]
        for dtype in [torch.float32, torch.bfloat16]
    )
    behind = exact.amax(-1) - exact[range(200), torch.tensor(tokens) - 256]
    print(
        f"{(behind > 0).sum()} of 200 are not first, and at most {behind.max():.3f} behind; {len(set(tokens))} differ"
    )
    # Two logprobs can swap places only within the error of transformers' own bf16.
    assert behind.max() <= (bf16 - exact).abs().max() and len(set(tokens)) > 20


def test_a_transcript_is_the_same_in_any_batch(random):
    """The pool holds three windows, so the others wait."""

    def run(seed):
        fields = {"response_format": "verbose_json", "max_completion_tokens": 20 + 9 * seed, "temperature": seed % 2}
        return transcribe(random.url, wav(noise(seed, 1)), seed=seed, timestamp_granularities="word", **fields)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(run, range(8)))
    assert together == [run(seed) for seed in range(8)] and len({str(reply) for reply in together}) == 8
    assert all([word["word"] for word in reply["words"]] == reply["text"].split() for reply in together)


def test_an_unlikely_transcript_is_drawn_again_with_a_seed_from_the_sound(random):
    def run(**fields):
        fields |= {"response_format": "verbose_json", "max_completion_tokens": 12}
        return transcribe(random.url, wav(noise(0, 1)), **fields)["segments"]

    first = run()
    assert first == run() != run(seed=1)
    assert first[0]["temperature"] == 1 and first[0]["avg_logprob"] < -1
    assert [run(temperature=0.5)[0]["temperature"], run(top_k=1)[0]["temperature"]] == [0.5, 0]


def test_each_sampling_field_is_obeyed(random):
    def text(**fields):
        return transcribe(random.url, wav(noise(0, 1)), max_completion_tokens=40, seed=1, **fields)["text"]

    greedy = text(top_k=1)
    assert text(temperature=1) != greedy
    assert [text(temperature=1, **field) for field in [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}]] == [greedy] * 3
    for penalty in [{"repetition_penalty": 0.1}, {"presence_penalty": -2}, {"frequency_penalty": -2}]:
        assert text(top_k=1, **penalty) != greedy
    assert text(top_k=1, use_beam_search=False, n=1, chunking_strategy="auto", unknown="a") == greedy


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"hotwords": "tokmill"},
        {"transcript_mode": "clean"},
        {"to_language": "de"},
        {"chunking_strategy[type]": "server_vad"},
        {"prompt": "a " * 300},
        {"prompt": "a <|de|>"},
        {"top_p": 2},
        {"timestamp_granularities[]": "word"},
        {"timestamp_granularities[]": "word", "response_format": "verbose_json", "task": "translations"},
    ],
)
def test_a_field_that_would_be_lost_is_refused_by_name(random, fields):
    with pytest.raises(urllib.error.HTTPError) as error:
        transcribe(random.url, wav(noise(0, 1)), **fields)
    assert (error.value.code, json.load(error.value)["error"]["param"]) == (400, next(iter(fields)).split("[")[0])


def test_a_long_prompt_keeps_its_end_if_the_request_says_so(random):
    def text(prompt):
        fields = {"truncate_prompt_tokens": -1, "max_completion_tokens": 20, "top_k": 1}
        return transcribe(random.url, wav(noise(0, 1)), prompt=prompt, **fields)["text"]

    assert text("b " + "a " * 300) == text("c " + "a " * 300) != text("a " * 300 + "b c d")


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({"language": "French", "task": "translate", "repetition_penalty": 1.3}, 2),
        ({"forced_decoder_ids": [[1, 605], [2, 701]], "no_repeat_ngram_size": 1}, 2),
        ({"language": "<|de|>", "return_timestamps": True, "bad_words_ids": [[word] for word in range(256, 500)]}, 30),
        ({"language": "en", "condition_on_prev_tokens": True}, 35),
    ],
)
def test_the_generation_config_is_obeyed_as_transformers_does(serve, tmp_path, settings, seconds):
    folder, samples = media_checkpoints.whisper(tmp_path), noise(3, seconds)
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings | {"max_new_tokens": 8}))
    processor = WhisperProcessor.from_pretrained(folder)
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    near_ties = set()

    def note_near_ties(_, scores):
        # On this model, a logprob of transformers' own bf16 is off by up to 0.09.
        best, tokens = scores[0].topk(2)
        if best[0] - best[1] < 0.09:
            near_ties.add(tuple(tokens.tolist()))
        return scores

    [wanted] = model.generate(**features(processor, samples), logits_processor=[note_near_ties])
    wanted = wanted[wanted < 600].tolist()
    with serve(folder, "--num-gpu-blocks-override", 200) as server:
        got = [int(word[1:]) for word in transcribe(server.url, wav(samples), top_k=1)["text"].split()]
    # The two may part only at a near tie, and not before a few tokens have shown that the settings were obeyed.
    pairs = list(itertools.zip_longest(wanted, got))
    same = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    assert wanted and (got == wanted or same >= 4 and pairs[same] in near_ties), (wanted, got)


@pytest.fixture(scope="module")
def tiny(serve):
    with serve(TINY) as server:
        yield server, WhisperProcessor.from_pretrained(TINY), WhisperForConditionalGeneration.from_pretrained(TINY)


def speech(text, voice, folder):
    subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", folder / "speech.wav", text], check=True)
    with wave.open(str(folder / "speech.wav")) as file:
        samples = numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16)
        return (resample_poly(samples / 2, 16_000, file.getframerate())).astype(numpy.int16)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("text", "voice", "task", "prompt"),
    [
        (SHORT, "en-us", "transcribe", None),
        (SHORT, "en-us", "transcribe", "A Fox, A Dog"),
        (FRENCH, "fr", "translate", None),
    ],
)
def test_the_text_is_transformers(tiny, tmp_path, text, voice, task, prompt):
    (server, processor, model), samples = tiny, speech(text, voice, tmp_path)
    options = {"prompt_ids": processor.get_prompt_ids(prompt, return_tensors="pt")} if prompt else {}
    [wanted] = model.generate(**features(processor, samples), task=task, max_new_tokens=24, **options)
    route = "translations" if task == "translate" else "transcriptions"
    got = transcribe(server.url, wav(samples), route, max_completion_tokens=24, top_k=1, prompt=prompt or "")
    assert got["text"] == processor.decode(wanted, skip_special_tokens=True).strip() != ""


@pytest.mark.hub
@pytest.mark.parametrize(("text", "voice"), [(LONG, "en-us"), (FRENCH, "fr")], ids=["long", "french"])
def test_the_language_the_segments_and_their_logprobs_are_transformers(tiny, tmp_path, text, voice):
    (server, processor, model), samples = tiny, speech(text, voice, tmp_path)
    inputs, end = features(processor, samples), model.generation_config.eos_token_id
    [wanted] = model.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
    got = transcribe(server.url, wav(samples), response_format="verbose_json", top_k=1)
    assert got["language"] == voice[:2] and (got["duration"] > 30) == (text == LONG)
    assert [it["tokens"] for it in got["segments"]] == [it["tokens"][it["tokens"] < end].tolist() for it in wanted]
    times = [min(float(it[edge]), got["duration"]) for it in wanted for edge in ["start", "end"]]
    assert [it[edge] for it in got["segments"] for edge in ["start", "end"]] == pytest.approx(times, abs=0.011)

    # The figures are of the first window, with the logprobs that are left after the masks.
    options = {"return_dict_in_generate": True, "output_scores": True, "force_unique_generate_call": True}
    window = model.generate(inputs.input_features[..., :3000], return_timestamps=True, **options)
    tokens = window.sequences[0, -len(window.scores) :]
    mean = torch.cat(window.scores).log_softmax(-1)[range(len(tokens)), tokens].mean().item()
    start = model.generation_config.decoder_start_token_id
    no_speech = scores(model, inputs, [start], [0])[0, model.generation_config.no_timestamps_token_id - 1].exp().item()
    text = processor.decode(tokens[tokens < end]).strip().encode()
    first = got["segments"][0]
    print(f"a mean logprob of {first['avg_logprob']:.5f}, against {mean:.5f}")
    assert first["avg_logprob"] == pytest.approx(mean, abs=0.01)
    assert first["no_speech_prob"] == pytest.approx(no_speech, abs=0.01)
    assert first["compression_ratio"] == pytest.approx(len(text) / len(zlib.compress(text)), rel=0.05)
    assert (first["seek"], first["temperature"]) == (0, 0)


def timed_words(processor, model, samples, language):
    # The pipeline splits words by its tokenizer's language, and not by the transcript's.
    parts = {"tokenizer": copy.copy(processor.tokenizer), "feature_extractor": processor.feature_extractor}
    parts["tokenizer"].language = language
    run = pipeline("automatic-speech-recognition", model, device="cpu", **parts)
    options = {"language": language, "num_beams": 1}
    return run(samples.astype(numpy.float32) / 32768, return_timestamps="word", generate_kwargs=options)["chunks"]


def check_words(server, processor, model, samples, language):
    wanted = timed_words(processor, model, samples, language)
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word", "language": language, "top_k": 1}
    got = transcribe(server.url, wav(samples), **fields)["words"]
    assert [it["word"] for it in got] == [it["text"].strip() for it in wanted] and len(got) > 5
    errors = numpy.abs(numpy.array([(it["start"], it["end"]) for it in got]) - [it["timestamp"] for it in wanted])
    print(f"{(errors > 0.001).sum()} of {errors.size} times differ, by at most {errors.max():.2f} s")
    # On the long sound, transformers' own bf16 is off by 0.0028 s on average, and by up to 0.26 s.
    assert errors.mean() <= 1.25 * 0.0028 and errors.max() <= 0.26


@pytest.mark.hub
@pytest.mark.parametrize(("text", "language"), [(LONG, "english"), (SHORT, "chinese")], ids=["long", "without-spaces"])
def test_words_and_their_times_are_transformers(tiny, tmp_path, text, language):
    check_words(*tiny, speech(text, "en-us", tmp_path), language)


@pytest.mark.hub
def test_the_upper_layers_time_words_if_the_checkpoint_names_no_heads(serve, tiny, tmp_path):
    processor, model = tiny[1], copy.deepcopy(tiny[2])
    del model.generation_config.alignment_heads
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    model.generation_config.alignment_heads = list(itertools.product([2, 3], range(6)))
    with serve(tmp_path / "model") as server:
        check_words(server, processor, model, speech(SHORT, "en-us", tmp_path), "english")


@pytest.mark.hub
def test_silence_hiss_and_hum_give_no_text_and_hide_no_speech(tiny, tmp_path):
    url, hiss = tiny[0].url, numpy.random.default_rng(0).normal(0, 20, 80_000)
    for samples in [numpy.zeros(80_000), hiss, 3000 * numpy.sin(numpy.arange(80_000) * 0.04)]:
        assert transcribe(url, wav(samples.astype(numpy.int16)))["text"] == ""
    word = speech("Yes.", "en-us", tmp_path)
    hiss[40_000 : 40_000 + len(word)] += word / 10
    assert "yes" in transcribe(url, wav(hiss.astype(numpy.int16)))["text"].lower()

    # The silent window does not decide the language.
    samples = numpy.concatenate([numpy.zeros(30 * 16_000, numpy.int16), speech(FRENCH, "fr", tmp_path)])
    got = transcribe(url, wav(samples), response_format="verbose_json", top_k=1)
    assert (got["language"], got["segments"][0]["seek"]) == ("fr", 3000)


@pytest.mark.hub
def test_a_loop_is_drawn_again_though_it_is_likely(tiny, tmp_path):
    url, file = tiny[0].url, wav(speech("Thank you very much. " * 6, "en-us", tmp_path))
    fields = {"response_format": "verbose_json", "max_completion_tokens": 40}
    greedy = transcribe(url, file, top_k=1, **fields)["segments"][0]
    assert greedy["compression_ratio"] > 2.4 and greedy["avg_logprob"] > -1
    assert transcribe(url, file, **fields)["segments"][0]["temperature"] > 0
