"""Pictures and speech, which appear when their stages are served."""

import base64
import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

import media_checkpoints
from pictures import png

from .tab import text_of

WHISPER = "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
# Notes how long each piece of sound that the page plays is, how loud, and whether it has ended.
LISTEN = """() => {
    window.played = [];
    const start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function (when) {
        const piece = [this.buffer.duration, this.buffer.getChannelData(0).reduce((a, b) => Math.max(a, b)), false];
        played.push(piece);
        this.addEventListener("ended", () => piece[2] = true);
        start.call(this, when);
    };
}"""


@pytest.fixture(scope="module")
def pipeline(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    models = [media_checkpoints.idefics3(folder / "vision"), media_checkpoints.z_image(folder / "z"), WHISPER, VOICE]
    (folder / "all.toml").write_text("".join(f'[[stage]]\nmodel = "{model}"\n' for model in models))
    with serve(f"--pipeline={folder / 'all.toml'}", "--max-generated-image-size", 128 * 128) as server:
        yield server


def test_a_picture_is_sent_and_kept_and_a_bad_one_is_refused(visit, pipeline):
    tab, picture = visit(pipeline.url), png(40, 30)
    for name, kind, cause in [("a.txt", "text/plain", "not a PNG"), ("a.png", "image/png", "damaged")]:
        tab.choose_file("Attach pictures", name, b"words", kind)
        expect(tab.notice).to_contain_text(cause)
    tab.choose_file("Attach pictures", "a.png", picture, "image/png")
    expect(tab.button("Remove picture 1")).to_be_visible()
    tab.reload()
    expect(tab.button("Remove picture 1")).to_be_visible()
    expect(text_of(tab.ask("What is it?", "Noise"))).to_have_text("Noise")
    [part, _] = tab.sent[0]["messages"][0]["content"]
    assert part["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    assert part["image_url"]["url"] in tab.code("Python", tab.button("Request as code"))
    tab.reload()
    expect(tab.questions.get_by_role("img")).to_have_js_property("naturalWidth", 40)
    expect(tab.button("Remove picture 1")).to_be_hidden()


def test_a_picture_is_made_and_the_text_model_does_not_see_it(visit, pipeline):
    tab = visit(pipeline.url)
    tab.set({"Size": "96x48", "Steps": "2"})
    tab.button("Make a picture").click()
    picture = tab.ask("A fox").get_by_role("img")
    expect(picture).to_have_js_property("naturalWidth", 96)
    again = json.loads(subprocess.check_output(["sh", "-c", tab.code("curl", tab.button("Request as code"))]))
    assert picture.get_attribute("src").endswith(again["data"][0]["b64_json"])
    tab.button("Make a picture").click()
    tab.ask("Hi", "Hello")
    assert tab.sent[0]["messages"] == [{"role": "user", "content": "Hi"}]


def test_a_reply_is_spoken_as_it_comes_and_on_request(visit, pipeline):
    tab = visit(pipeline.url)
    tab.page.evaluate(LISTEN)
    tab.button("Speak replies").click()
    read = tab.button("Read aloud", tab.ask("Hi", "The weather is very nice today."))
    for is_last in [False, True]:
        tab.wait_for("played.reduce((sum, [seconds]) => sum + seconds, 0) > 1 && played.every(it => it[2])")
        expect(read).to_have_attribute("aria-pressed", "false")
        seconds, peaks, _ = zip(*tab.page.evaluate("played.splice(0)"), strict=True)
        assert sum(seconds) < 4 and 0.1 < max(peaks) <= 1
        if not is_last:
            read.click()


def test_speech_at_the_microphone_becomes_the_message(visit, launch, pipeline, tmp_path):
    speech = pipeline.client().audio.speech.create(
        model=VOICE, voice="alloy", input="What is the capital of France?", extra_body={"seed": 1}
    )
    (tmp_path / "streamed.wav").write_bytes(speech.content)
    subprocess.run(["ffmpeg", "-i", "streamed.wav", "-af", "adelay=700", "speech.wav"], cwd=tmp_path, check=True)
    microphone = f"--use-file-for-fake-audio-capture={tmp_path / 'speech.wav'}%noloop"
    with launch("--use-fake-device-for-media-stream", microphone) as browser:
        tab = visit(pipeline.url, browser)
        tab.box.fill("Tell me:")
        tab.button("Dictate").click()
        expect(tab.button("Dictate")).to_have_attribute("aria-pressed", "true")
        tab.page.wait_for_timeout(4000)
        tab.button("Dictate").click()
        expect(tab.box).to_have_value(re.compile("Tell me: .*capital of France", re.IGNORECASE), timeout=120_000)
