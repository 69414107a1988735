"""Whisper against transformers."""

import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from scipy.signal import resample_poly
from transformers import WhisperForConditionalGeneration, WhisperProcessor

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
    text = transcribe(random.url, wav(samples), language="de", max_completion_tokens=200)["text"]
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
        return transcribe(random.url, wav(noise(seed, 1)), seed=seed, **fields)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(run, range(8)))
    assert together == [run(seed) for seed in range(8)] and len({str(reply) for reply in together}) == 8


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
    got = transcribe(
        server.url, wav(samples), route, max_completion_tokens=24, **({"prompt": prompt} if prompt else {})
    )
    assert got["text"] == processor.decode(wanted, skip_special_tokens=True).strip() != ""


@pytest.mark.hub
@pytest.mark.parametrize(("text", "voice"), [(LONG, "en-us"), (FRENCH, "fr")], ids=["long", "french"])
def test_the_language_the_segments_and_their_logprobs_are_transformers(tiny, tmp_path, text, voice):
    (server, processor, model), samples = tiny, speech(text, voice, tmp_path)
    inputs, end = features(processor, samples), model.generation_config.eos_token_id
    [wanted] = model.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
    got = transcribe(server.url, wav(samples), response_format="verbose_json")
    assert got["language"] == voice[:2] and (got["duration"] > 30) == (text == LONG)
    assert [it["tokens"] for it in got["segments"]] == [it["tokens"][it["tokens"] < end].tolist() for it in wanted]
    times = [min(float(it[edge]), got["duration"]) for it in wanted for edge in ["start", "end"]]
    assert [it[edge] for it in got["segments"] for edge in ["start", "end"]] == pytest.approx(times, abs=0.011)

    marks, tokens = ["<|startoftranscript|>", f"<|{voice[:2]}|>", "<|transcribe|>"], wanted[0]["tokens"]
    every = scores(model, inputs, processor.tokenizer.convert_tokens_to_ids(marks), tokens.tolist())
    mean = every[range(len(tokens)), tokens][tokens < end].mean().item()
    print(f"a mean logprob of {got['segments'][0]['avg_logprob']:.5f}, against {mean:.5f}")
    assert got["segments"][0]["avg_logprob"] == pytest.approx(mean, abs=0.01)
