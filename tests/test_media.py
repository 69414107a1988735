"""Pictures in and pictures out, through the official clients. The models are tiny and random."""

import base64
import contextlib
import http.client
import io
import json
import struct
import subprocess
import threading
import time
import urllib.error
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import numpy
import openai
import pytest
from PIL import Image

import media_checkpoints
from conftest import BINARY


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    media_checkpoints.idefics3(folder / "eyes")
    media_checkpoints.z_image(folder / "painter")
    (folder / "both.toml").write_text(
        '[[stage]]\nmodel = "painter"\n[[stage]]\nmodel = "eyes"\nmax-model-len = 512\n',
    )
    return folder


@pytest.fixture(scope="module")
def server(serve, folder):
    flags = ["--allowed-media-domains", "127.0.0.1", "--max-generated-image-size", 128 * 128]
    flags += ["--kv-transfer-config", '{"kv_role": "kv_producer", "kv_ip": "127.0.0.1", "kv_port": 0}']
    environment = {"NO_PROXY": "*", "no_proxy": "*", "TOKMILL_KV_SECRET": "a secret that is long enough"}
    with serve(f"--pipeline={folder / 'both.toml'}", *flags, environment=environment) as server:
        server.model = "eyes"
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture(scope="module")
def host():
    """A web server with a picture, which keeps the paths that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            if self.path == "/slow":
                self.server.goes_on.wait(9)
            status, body = {"/a.png": (200, picture()), "/huge": (200, bytes(33 << 20)), "/moved": (302, b"")}.get(
                self.path, (404, b"")
            )
            self.send_response(status)
            self.send_header("Location", "/a.png")
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.asked, host.goes_on, host.url = [], threading.Event(), f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def picture(seed=0, format="png"):
    file = io.BytesIO()
    pixels = numpy.random.default_rng(seed).integers(0, 256, (50, 50, 3), numpy.uint8)
    Image.fromarray(pixels).save(file, format, lossless=True)
    return file.getvalue()


def claiming(width, height):
    """A PNG whose header has this size."""
    file = picture()
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def url(file):
    return file if isinstance(file, str) else f"data:image/png;base64,{base64.b64encode(file).decode()}"


def showing(*files, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url(file)}} for file in files]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def ask(client, *files, text="What?", **extra):
    return client.chat.completions.create(
        model="eyes", messages=showing(*files, text=text), temperature=0, max_tokens=8, logprobs=True, extra_body=extra
    )


def scores(client, *files):
    return [token.logprob for token in ask(client, *files).choices[0].logprobs.content]


def paint(client, **fields):
    extra = {"seed": 1, "num_inference_steps": 2, "guidance_scale": 0} | fields.pop("extra", {})
    reply = client.images.generate(
        **{"model": "painter", "prompt": "A fox", "size": "48x32"} | fields, extra_body=extra
    )
    return [base64.b64decode(image.b64_json) for image in reply.data]


def test_the_pixels_and_the_order_of_pictures_decide_the_reply(client):
    both = scores(client, picture(1), picture(2))
    assert both == scores(client, picture(1, "webp"), picture(2)) != scores(client, picture(2), picture(1))


def test_every_dialect_and_counting_route_takes_a_picture(server, client):
    reply = ask(client, picture(), return_token_ids=True)
    text, ids = reply.choices[0].message.content, reply.prompt_token_ids
    assert server.post("/tokenize", messages=showing(picture()))["tokens"] == ids
    assert server.post("/v1/chat/completions/render", messages=showing(picture()))["token_ids"] == ids
    stream = client.chat.completions.create(
        model="eyes", messages=showing(picture()), temperature=0, max_tokens=8, stream=True
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text

    parts = [{"type": "input_image", "image_url": url(picture())}, {"type": "input_text", "text": "What?"}]
    response = server.client(strict=False).responses.create(
        model="eyes", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=8
    )
    assert (response.output_text, response.usage.input_tokens) == (text, len(ids))

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture()).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]}]
    claude = anthropic.Anthropic(base_url=server.url, api_key="unused").messages
    assert claude.count_tokens(model="eyes", messages=messages).input_tokens == len(ids)
    message = claude.create(model="eyes", messages=messages, max_tokens=8, extra_body={"temperature": 0})
    assert message.content[0].text == text


def test_a_picture_is_fetched_only_from_an_allowed_host(client, host):
    assert scores(client, host.url + "/a.png") == scores(client, picture())
    refused = {
        host.url + "/moved": "redirects are not followed",
        host.url + "/gone": "404",
        host.url + "/huge": "limit of 33554432 bytes",
        host.url.replace("127.0.0.1", "localhost") + "/a.png": "--allowed-media-domains",
        host.url.replace("//", "//me:secret@") + "/a.png": "password",
    }
    for address, cause in refused.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(client, address)
    assert host.asked == ["/a.png", "/moved", "/gone", "/huge"]


def test_a_slow_host_holds_up_only_the_requests_that_fetch(client, host):
    with ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(ask, client, host.url + "/slow") for _ in range(8)]
        until(lambda: host.asked.count("/slow") == 8)
        assert ask(client, picture()).choices and not any(request.done() for request in slow)
        host.goes_on.set()
    host.asked.clear()


def test_the_encoder_gets_only_a_little_ahead_of_the_engine(serve, folder):
    with serve(folder / "eyes", "--max-num-seqs", 1, "--max-model-len", 512) as server, contextlib.ExitStack() as stack:

        def send(**body):
            connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)))
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            return connection

        blocker = send(messages=showing(), n=128, max_tokens=450, ignore_eos=True)
        until(lambda: server.metric("num_requests_running"))
        waiting = [send(messages=showing(picture(seed)), max_tokens=1) for seed in range(20)]
        until(lambda: server.metric("stage_items_total"))
        time.sleep(1)
        ahead = server.metric("stage_items_total")
        blocker.close()
        assert {connection.getresponse().status for connection in waiting} == {200}
        assert ahead <= server.metric("stage_items_total") * 9 / 20


@pytest.mark.parametrize(
    ("files", "fields", "cause"),
    [
        ([picture(3), b"not a picture"], {}, r"picture 2: .*send PNG, JPEG or WebP"),
        ([picture(3, "jpeg")[:900]], {}, "cut short"),
        ([claiming(9000, 9000)], {}, "the limit is 67108864 pixels"),
        (["data:image/png;base64,!"], {}, "not base64"),
        ([picture(3)] * 33, {}, "32 pictures"),
        ([picture(3)] * 32, {}, "maximum context length is 512 tokens. The first 13 pictures"),
        ([picture(3)], {"text": "a " * 600}, "maximum context length is 512"),
        ([picture(3)], {"truncate_prompt_tokens": 30}, "would cut a picture"),
        ([picture(3)], {"n": 2**60}, "from 1 to 128"),
        ([picture(3)], {"kv_transfer_params": {"do_remote_decode": True}}, "between workers"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_pictures_are_refused_before_any_is_encoded(server, client, files, fields, cause):
    before = server.metric("stage_items_total", "picture encoder")
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(client, *files, **fields)
    assert server.metric("stage_items_total", "picture encoder") == before


def test_a_body_has_room_for_large_pictures_up_to_a_limit(server):
    assert server.post("/tokenize", prompt="a", unused=" " * (17 << 20))["count"] == 1
    with pytest.raises(urllib.error.HTTPError) as error:
        server.post("/v1/chat/completions", messages=showing(" " * (48 << 20)))
    assert error.value.code == 413 and b"50331648 bytes" in error.value.read()


def test_text_that_spells_a_pictures_marker_stays_text(client):
    texts = ["<image>", "<imagf>"]
    spelled, plain = (ask(client, picture(), text=text).usage.prompt_tokens for text in texts)
    assert spelled == plain


def test_a_batch_takes_pictures_and_the_terminal_takes_text(client, folder, pytestconfig):
    flags = ["--platform", pytestconfig.option.platform, "--num-gpu-blocks-override", "64"]
    body = {"messages": showing(picture()), "temperature": 0, "max_tokens": 8}
    (folder / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    subprocess.run([BINARY, "run-batch", "eyes", "-i", "in", "-o", "out", *flags], cwd=folder, check=True)
    [choice] = json.loads((folder / "out").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == ask(client, picture()).choices[0].message.content
    command = [BINARY, "chat", "eyes", "--max-tokens", "3", "--temperature", "0", *flags]
    assert b"token limit" in subprocess.run(command, cwd=folder, input=b"Hi", capture_output=True, check=True).stderr


def test_picture_i_has_the_seed_plus_i_and_each_setting_counts(client):
    first, second = paint(client, n=2)
    assert [first, second] == paint(client) + paint(client, extra={"seed": 2})
    changes = [{"seed": None}, {"seed": None}, {"num_inference_steps": 3}, {"guidance_scale": 2}]
    changes.append({"guidance_scale": 2, "negative_prompt": "A dog"})
    others = [paint(client, extra=extra)[0] for extra in changes] + paint(client, prompt="A cat")
    assert len({first, second, *others}) == 8


def test_each_format_holds_the_picture(client):
    png, webp, jpeg = (Image.open(io.BytesIO(*paint(client, output_format=name))) for name in ["png", "webp", "jpeg"])
    assert [(it.format, it.size) for it in [png, webp, jpeg]] == [(name, (48, 32)) for name in ["PNG", "WEBP", "JPEG"]]
    assert png.tobytes() == webp.convert("RGB").tobytes()
    rough, fine = (paint(client, output_format="jpeg", output_compression=quality)[0] for quality in [0, 100])
    assert len(rough) < len(fine)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"size": "large"}, "WIDTHxHEIGHT"),
        ({"size": "50x32"}, "multiple of 16"),
        ({"size": "auto"}, "1024x1024, which has 1048576 pixels; the limit is 16384"),
        ({"n": 11}, "from 1 to 10"),
        ({"response_format": "url"}, "b64_json"),
        ({"output_format": "gif"}, "`gif`"),
        ({"output_compression": 101}, "from 0 to 100"),
        ({"background": "transparent"}, "transparent"),
        ({"stream": True}, "not streamed"),
        ({"quality": "high"}, "quality can only be auto or standard"),
        ({"extra": {"lora": {"name": "ink"}}}, "lora is not supported"),
        ({"output_format": "webp", "output_compression": 50}, "only be 100 for webp"),
        ({"prompt": "é" * 600}, "prompt: it has .* the limit is 512"),
        ({"extra": {"negative_prompt": "é" * 600, "guidance_scale": 1}}, "negative_prompt: it has"),
        ({"extra": {"num_inference_steps": 0}}, "from 1 to 200"),
    ],
)
def test_a_request_for_a_picture_is_refused_with_the_cause(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        paint(client, **fields)


def test_a_hang_up_stops_the_denoiser(server):
    before = {stage: server.metric("stage_items_total", stage) for stage in ["denoiser", "VAE"]}
    body = {"prompt": "A fox", "size": "128x128", "n": 10, "num_inference_steps": 200, "guidance_scale": 0}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/images/generations", json.dumps(body))
        until(lambda: server.metric("stage_running", "denoiser"))
    server.wait_until_idle()
    assert server.metric("stage_items_total", "denoiser") - before["denoiser"] < 1000
    assert server.metric("stage_items_total", "VAE") == before["VAE"]


def test_the_openapi_document_has_the_routes_of_what_is_served(server):
    paths = json.loads(server.get("/openapi.json"))["paths"]
    assert {"/v1/images/generations", "/v1/chat/completions"} <= set(paths) and "/v1/audio/speech" not in paths
