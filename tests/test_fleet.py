"""Two workers behind the real vllm-router in each of its modes, and transfers between them that go wrong."""

import contextlib
import json
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import torch
import zmq
from safetensors.torch import load_file

import checkpoints
from fleet import COMMON, SECRET, Relay, eventually, holds_nothing, metric, router, transfers
from run import free_port

SETTINGS = {"max_tokens": 12, "seed": 5, "temperature": 0.8, "ignore_eos": True}
# 25 whole pages, of 16 KiB or more each.
PROMPT = {"prompt": "0123456789" * 40 + "and so", "logprobs": 1} | SETTINGS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tiny"), "llama", {})


@pytest.fixture(scope="module")
def worker(serve, model):
    @contextlib.contextmanager
    def worker(flags, folder=model, environment=SECRET):
        with serve(folder, *flags, environment=environment) as server:
            server.model = "tiny"
            yield server

    return worker


@pytest.fixture(scope="module")
def single(worker):
    with worker(COMMON) as server:
        yield server


def said(reply):
    """With each logprob as its own 32 bits: the router parses and prints them again, which moves the 17th digit."""
    parts = [(choice.get("text"), choice.get("message"), choice["logprobs"]) for choice in reply["choices"]]
    return json.loads(json.dumps(parts), parse_float=lambda text: struct.pack("f", float(text)))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_equal_and_cached(front, single):
    """Different prefixes at once, and then each again with another ending."""

    def ask(number, ending):
        text = f"{number} is the number of this prefix. " * 12 + ending
        chat = {"messages": [{"role": "user", "content": text}], "logprobs": True}
        route, body = (
            ("/v1/chat/completions", chat) if number % 2 else ("/v1/completions", {"prompt": text, "logprobs": 1})
        )
        reply = front.post(route, **body, **SETTINGS)
        assert said(reply) == said(single.post(route, **body, **SETTINGS))
        return cached(reply)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ask, range(6), ["first"] * 6))
        # Events are on their way.
        time.sleep(0.5)
        assert min(ask(number, "second") for number in range(6)) >= 352


def test_cache_aware_routing(worker, single, tmp_path):
    with (
        worker(COMMON) as a,
        worker(COMMON) as b,
        router(tmp_path / "log", "--policy", "cache_aware", "--worker-urls", a.url, b.url) as front,
    ):
        assert_equal_and_cached(front, single)


def events(port, topic=""):
    config = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{port}", "topic": topic}
    return [*COMMON, "--kv-events-config", json.dumps(config)]


def test_routing_by_kv_events(worker, single, tmp_path):
    ports = free_port(), free_port()
    with worker(events(ports[0])) as a, worker(events(ports[1])) as b:
        flags = [
            "--policy",
            "kv_aware",
            "--worker-urls",
            a.url,
            b.url,
            "--kv-event-model",
            "tiny",
            "--kv-event-block-size",
            16,
        ]
        for server, port in zip((a, b), ports, strict=True):
            flags += ["--kv-event-source", f"{server.url}=tcp://127.0.0.1:{port}"]
        with router(tmp_path / "log", *flags) as front:
            time.sleep(1)
            assert_equal_and_cached(front, single)
            # The router never saw these, so only events can lead it to them.
            for number, server in enumerate([a, b, b, a]):
                body = PROMPT | {"prompt": f"{number} behind its back " * 20}
                server.post("/v1/completions", **body)
                time.sleep(0.3)
                assert cached(front.post("/v1/completions", **body)) == 352


def test_events_tell_of_stored_removed_and_cleared_pages_but_not_of_a_tenants(worker):
    port = free_port()
    with (
        worker([*events(port, "kv"), "--num-gpu-blocks-override", 4, "--max-model-len", 64]) as server,
        zmq.Context() as context,
    ):
        subscriber = context.socket(zmq.SUB)
        subscriber.linger, subscriber.rcvtimeo = 0, 10_000
        subscriber.subscribe(b"kv")
        subscriber.connect(f"tcp://127.0.0.1:{port}")
        eventually(lambda: server.post("/reset_prefix_cache") and subscriber.poll(100))
        while subscriber.poll(100):
            first = int.from_bytes(subscriber.recv_multipart()[1]) + 1
        server.post("/v1/completions", prompt=list(range(40)), max_tokens=1)
        server.post("/v1/completions", prompt=list(range(60)), max_tokens=1, cache_salt="tenant")
        server.post("/reset_prefix_cache")
        topics, numbers, batches = zip(*(subscriber.recv_multipart() for _ in range(3)), strict=True)
        subscriber.close()
    assert set(topics) == {b"kv"} and list(map(int.from_bytes, numbers)) == [first, first + 1, first + 2]
    [stored], [removed], [cleared] = (msgpack.unpackb(batch)[1] for batch in batches)
    hashes = stored.pop("block_hashes")
    fields = {"parent_block_hash": None, "block_size": 16, "lora_id": None, "lora_name": None, "medium": "GPU"}
    assert stored == {"type": "BlockStored", "token_ids": list(range(32))} | fields
    assert removed == {"type": "BlockRemoved", "block_hashes": hashes[::-1], "medium": "GPU"}
    assert cleared == {"type": "AllBlocksCleared"}


def test_prefill_and_decode_on_separate_workers_even_if_the_first_is_killed(worker, single, tmp_path):
    port = free_port()
    # The small buffers make each transfer take several turns.
    with worker(transfers("kv_producer", port, 2e5)) as prefill, worker(transfers("kv_consumer", port, 3e5)) as decode:
        flags = [
            "--policy",
            "cache_aware",
            "--vllm-pd-disaggregation",
            "--prefill",
            prefill.url,
            "--decode",
            decode.url,
        ]
        with router(tmp_path / "log", *flags) as front, ThreadPoolExecutor() as pool:
            assert_equal_and_cached(front, single)
            choices = front.post("/v1/completions", **PROMPT, n=2)
            assert said(choices) == said(single.post("/v1/completions", **PROMPT, n=2))
            eventually(lambda: holds_nothing(prefill))
            fetched = metric(decode, "kv_pages_fetched_total")
            # The second request of each prefix fetches only what it lacks.
            assert fetched == metric(prefill, "kv_pages_lent_total") and 6 * 22 + 25 <= fetched < 6 * 27 + 25
            assert metric(decode, "kv_transfer_failures_total") == 0

            decode.post("/pause")
            reply = pool.submit(front.post, "/v1/completions", **PROMPT)
            eventually(lambda: metric(decode, "num_requests_waiting") == 1)
            assert metric(prefill, "kv_leases") == 1
            prefill.kill()
            decode.post("/resume")
            assert said(reply.result()) == said(single.post("/v1/completions", **PROMPT))
            assert metric(decode, "kv_pages_fetched_total") == fetched
            assert holds_nothing(decode) and metric(decode, "kv_transfer_failures_total") == 1


def transfer_params(prefill, **changes):
    body = PROMPT | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}} | changes
    return prefill.post("/v1/completions", **body)["kv_transfer_params"]


def test_a_large_transfer_takes_several_streams_and_several_rounds(worker, tmp_path):
    # 128 KiB a page, so half of the buffer holds enough for two streams, and three quarters of the prompt.
    wide, port = checkpoints.write(tmp_path, "llama", {"head_dim": 256, "num_key_value_heads": 4}), free_port()
    long = {"prompt": "0123456789" * 160 + "and so"}
    with (
        worker(transfers("kv_producer", port, 2e7), wide) as prefill,
        worker(transfers("kv_consumer", port, 2e7), wide) as decode,
    ):
        params = transfer_params(prefill, **long)
        reply = decode.post("/v1/completions", **PROMPT | long, kv_transfer_params=params)
        assert said(reply) == said(prefill.post("/v1/completions", **PROMPT | long)) and cached(reply) == 1600
        eventually(lambda: holds_nothing(prefill))


@pytest.mark.parametrize("fault", ["stall", "hang up", "flip"])
def test_after_a_broken_transfer_the_rest_is_computed_here(worker, single, fault):
    port = free_port()
    relay = Relay(port, 100_000, fault)
    with (
        worker(transfers("kv_producer", port)) as prefill,
        worker(transfers("kv_consumer", relay.port, timeout_seconds=1)) as decode,
    ):
        reply = decode.post("/v1/completions", **PROMPT, kv_transfer_params=transfer_params(prefill))
        assert said(reply) == said(single.post("/v1/completions", **PROMPT)) and 0 < cached(reply) < 400
        eventually(lambda: holds_nothing(prefill) and holds_nothing(decode))


def test_others_run_during_a_transfer_and_a_client_that_leaves_in_it_holds_nothing(worker, single):
    port = free_port()
    relay = Relay(port, 100_000, "stall")
    with (
        worker(transfers("kv_producer", port, timeout_seconds=3)) as prefill,
        worker(transfers("kv_consumer", relay.port, timeout_seconds=600)) as decode,
    ):
        body = json.dumps(PROMPT | {"kv_transfer_params": transfer_params(prefill)})
        with socket.create_connection(("127.0.0.1", decode.port)) as client:
            client.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            assert relay.struck.wait(30)
            other = PROMPT | {"prompt": "something else"}
            assert said(decode.post("/v1/completions", **other)) == said(single.post("/v1/completions", **other))
            assert metric(decode, "num_requests_waiting") == 1 and metric(decode, "kv_cache_usage_perc") > 0
        eventually(lambda: holds_nothing(decode) and holds_nothing(prefill))


def test_pages_go_only_to_a_configured_peer_that_would_have_computed_the_same(worker, model, tmp_path):
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][200, 100] += torch.tensor(1)
    edited, port = checkpoints.edit(model, tmp_path / "edited", tensors=tensors), free_port()
    consumer = transfers("kv_consumer", port)
    with worker(transfers("kv_producer", port, lease_seconds=1.5)) as prefill:

        def assert_refused(decode, cause, params=None, **changes):
            reply = decode.post(
                "/v1/completions", **PROMPT | changes, kv_transfer_params=params or transfer_params(prefill)
            )
            assert cached(reply) == 0
            eventually(lambda: cause in decode.log.read_text())
            decode.post("/reset_prefix_cache")

        for cause, decoding in {
            "its KV type": worker([*consumer, "--kv-cache-dtype", "fp8"]),
            "its quantization": worker([*consumer, "--quantization", "fp8"]),
            "its set of sparse policies": worker([*consumer, "--policy", "quest", "--sparse-dense-layers", "0"]),
            "its model": worker(consumer, edited),
            "another TOKMILL_KV_SECRET": worker(
                consumer, environment={"TOKMILL_KV_SECRET": "not the one that is shared"}
            ),
            "no configured peer": worker(transfers("kv_consumer", prefill.port, timeout_seconds=0.3)),
        }.items():
            with decoding as decode:
                assert_refused(decode, cause)
        with worker(consumer) as decode:
            assert_refused(decode, "another prompt", prompt="9" + PROMPT["prompt"])
            assert_refused(decode, "is another worker", transfer_params(prefill) | {"remote_engine_id": "a stranger"})
            unused = transfer_params(prefill)
            eventually(lambda: holds_nothing(prefill))
            assert_refused(decode, "expired", unused)
            decode.post("/update_weights_from_disk", model_path=str(model))
            assert_refused(decode, "its weight version")
            prefill.post("/update_weights_from_disk", model_path=str(model))
            assert cached(decode.post("/v1/completions", **PROMPT, kv_transfer_params=transfer_params(prefill))) == 400


def test_rendered_ids_are_those_of_the_request(single):
    chat = {"messages": [{"role": "user", "content": "Hello"}], "return_token_ids": True, "max_tokens": 1}
    ids = single.post("/v1/chat/completions", **chat)["prompt_token_ids"]
    assert single.post("/v1/chat/completions/render", **chat) == {"token_ids": ids, "features": None}
    rendered = single.post("/v1/completions/render", prompt=[[1, 2, 3], [4]], truncate_prompt_tokens=2)
    assert rendered == [{"token_ids": [2, 3], "features": None}, {"token_ids": [4], "features": None}]
