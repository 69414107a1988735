"""Several ranks, replicas and nodes, as real processes on loopback, against one process. Needs no network."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import accuracy
import checkpoints
import draft_heads
import gguf_files
import lora_files
import media_checkpoints
import packed_files
import pictures
import test_families as families
import test_qwen_vision
from conftest import BINARY, Server
from fleet import SECRET, eventually, transfers
from run import free_port
from test_packed import PROJECTIONS

IDS = accuracy.random_ids(checkpoints.VOCAB - 1, 200)
REPLY = {"max_tokens": 10, "seed": 1, "logprobs": 5, "ignore_eos": True, "return_token_ids": True}
EIGHT_HEADS = {"num_attention_heads": 8}
MODELS = families.MODELS | {
    "dense": ("qwen3", EIGHT_HEADS | {"head_dim": 32, "tie_word_embeddings": True}),
    "experts": ("qwen3_moe", families.QWEN3_MOE | EIGHT_HEADS | {"head_dim": 32}),
    "hybrid": (
        "qwen3_5_text",
        EIGHT_HEADS
        | {"head_dim": 32, "num_hidden_layers": 4}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    ),
    # With two KV heads. No rank's rows of this width are a whole number of groups.
    "width-896": ("qwen2", EIGHT_HEADS | {"hidden_size": 896, "intermediate_size": 128, "num_hidden_layers": 1}),
}
NODE_SECRET = {"TOKMILL_NODE_SECRET": "a secret that nodes share"}


@pytest.fixture(scope="module")
def serve(serve, platform, tmp_path_factory):
    """On CUDA, the ranks share one card. NCCL allows that only between hosts, so each rank is a node with a host id."""

    @contextlib.contextmanager
    def on_one_card(folder, *flags, environment=None):
        if "-dp" in flags:
            pytest.skip("replicas need a card each")
        size = flags[flags.index("-tp") + 1] if "-tp" in flags else 1
        if size == 1:
            with serve(folder, *flags, environment=environment) as server:
                yield server
            return
        shared = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"} | NODE_SECRET
        of_node = lambda number: shared | {"NCCL_HOSTID": f"node-{number}"} | (environment or {})  # noqa: E731
        flags = [*flags, "--nnodes", size, "--master-port", free_port()]
        logs = tmp_path_factory.mktemp("nodes")
        with contextlib.ExitStack() as others:
            for number in range(1, size):
                command = [BINARY, "serve", folder, "--platform", platform, *flags, "--node-rank", number]
                log = others.enter_context((logs / str(number)).open("w"))
                others.callback(subprocess.Popen(map(str, command), stderr=log, env=os.environ | of_node(number)).kill)
            with serve(folder, *flags, environment=of_node(0)) as server:
                server.other_logs = sorted(logs.iterdir())
                yield server

    return on_one_card if platform == "cuda" else serve


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def model(name):
        folder = tmp_path_factory.mktemp(name)
        if name in packed_files.LAYOUTS:
            config, pack = packed_files.LAYOUTS[name]
            packer_of = lambda tensor: pack if re.search(PROJECTIONS, tensor) else None  # noqa: E731
            return packed_files.quantize(model("width-896"), folder, config, packer_of)[0]
        if name == "hybrid-gguf":
            # Its value heads take the key heads in turn.
            gguf_files.write(folder / "model.gguf", *gguf_files.convert(model("hybrid"))[:2])
            return folder / "model.gguf"
        return checkpoints.write(folder, *MODELS[name])

    return model


def complete(server, prompt=IDS[:50], **changes):
    return server.post("/v1/completions", prompt=prompt, **REPLY | changes)


def choices(reply):
    return [choice | {"weight_versions": None} for choice in reply["choices"]]


def said(server, prompt=IDS[:50], **changes):
    return choices(complete(server, prompt, **changes))


def scored(server):
    return said(server, prompt_logprobs=1)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def alone(serve):
    """What a script gets from one process."""

    @functools.cache
    def alone(script, folder, *flags):
        with serve(folder, *flags) as server:
            return script(server)

    return alone


def ranks_of(log):
    return [int(pid) for pid in re.findall(r"started rank.* pid=(\d+)", log.read_text())]


def all_ranks_of(server):
    return [pid for log in [server.log, *server.other_logs] for pid in ranks_of(log)]


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (name, ["-tp", size, *more])
        for name, *more in [["dense"], ["experts"], ["experts", "-ep"], ["hybrid"], ["gptq"]]
        for size in (2, 4, 8)
    ]
    + [("awq", ["-tp", 4]), ("hybrid-gguf", ["-tp", 2]), ("hybrid-gguf", ["-tp", 8])]
    + [(name, ["-tp", 2]) for name in ["deepseek", "gemma4-small", "gpt-oss", "granite4", "lfm2", "nemotron-moe"]],
    ids=str,
)
def test_tokens_and_logprobs_are_those_of_one_device(serve, alone, model, name, flags):
    with serve(model(name), *flags) as server:
        assert scored(server) == alone(scored, model(name))


@pytest.mark.parametrize("kind", ["mtp-qwen3.5", "dspark", "assistant-clusters"])
def test_a_draft_head_drafts_what_it_does_on_one_device(serve, tmp_path, kind):
    head = draft_heads.KINDS[kind](tmp_path)
    config = json.dumps(head.config | {"prompt_lookup_min": 64})
    runs = []
    for size in (1, 2):
        record = tmp_path / f"drafts-{size}"
        flags = ["--speculative-config", config, "-tp", size, "--enable-sleep-mode"]
        with serve(head.target, *flags, environment={"TOKMILL_DRAFTS_FILE": str(record)}) as server:
            server.post("/update_weights_from_disk", model_path=str(head.target))
            runs.append((said(server, temperature=8, max_tokens=20), record.read_text()))
    assert runs[0] == runs[1] and runs[0][1]


def test_adapters_sparse_attention_the_host_tier_sleep_and_new_weights_change_no_bit(serve, model, tmp_path):
    folder = model("experts")
    tensors = {name: values.roll(1, 0) for name, values in load_file(folder / "model.safetensors").items()}
    newer = checkpoints.edit(folder, tmp_path / "newer", tensors=tensors)
    flags = ["--lora-modules", f"own={lora_files.write(folder, tmp_path / 'adapter')}", "--enable-sleep-mode"]
    flags += ["--policy", "quest", "--sparse-top-k", 1, "--sparse-dense-layers", 0]
    flags += ["--kv-offloading-size", 0.05, "--num-gpu-blocks-override", 16, "--max-model-len", 256]
    flags += ["--speculative-config", json.dumps({"model": str(model("dense"))})]

    def script(server):
        replies = [said(server, IDS), said(server, IDS, model="own"), said(server, IDS[::-1])]
        again = complete(server, IDS)
        assert cached(again) > 100 and server.metric("kv_pages_loaded_total") > 0
        replies.append(choices(again))
        for level in (1, 2):
            server.post(f"/sleep?level={level}")
            server.post("/wake_up")
            replies.append(said(server, model="own"))
        server.post("/update_weights_from_disk", model_path=str(newer))
        return [*replies, said(server, structured_outputs={"regex": "[a-c]{20}"}), said(server, model="own")]

    runs = []
    for more in [[], ["-tp", 4], ["-tp", 2, "-ep"]]:
        with serve(folder, *flags, *more) as server:
            runs.append(script(server))
    assert runs[1] == runs[0] and runs[2] == runs[0]
    assert runs[0][0] != runs[0][1] and runs[0][-1] != runs[0][-3]


def test_a_picture_reaches_every_rank(serve, tmp_path):
    folder = media_checkpoints.qwen_vision(tmp_path, "qwen3_vl", *test_qwen_vision.MODELS["qwen3_vl"], 0)
    replies = []
    for size in (1, 2):
        with serve(folder, "-tp", size) as server:
            replies.append(pictures.logprobs(pictures.ask(server, ["Is", pictures.png(70, 90), "red?"])))
    assert replies[0] == replies[1]


def test_pages_go_between_workers_of_as_many_ranks_and_no_others(serve, alone, model):
    port = free_port()

    def worker(role, size):
        return serve(model("dense"), *transfers(role, port), "-tp", size, environment=SECRET)

    with worker("kv_producer", 2) as prefill:
        for size, tokens in [(2, 48), (1, 0)]:
            lease = complete(prefill, model="tiny", kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]
            with worker("kv_consumer", size) as decode:
                reply = complete(decode, model="tiny", kv_transfer_params=lease)
                assert (choices(reply), cached(reply)) == (alone(said, model("dense")), tokens)
        assert "number of ranks" in prefill.log.read_text()


def test_replicas_share_the_load_keep_a_conversation_and_take_controls_together(serve, alone, model, tmp_path):
    folder = model("dense")
    tensors = {name: values.roll(1, 0) for name, values in load_file(folder / "model.safetensors").items()}
    newer = checkpoints.edit(folder, tmp_path / "newer", tensors=tensors)
    with serve(folder, "-dp", 3, "-tp", 2, "--enable-sleep-mode") as server, ThreadPoolExecutor(12) as pool:
        for first in range(5):
            complete(server, IDS[first : first + 64])
        assert [cached(complete(server, IDS[first : first + 90])) for first in (3, 3, 1, 4, 0, 2)] == [64, 80] + [
            64
        ] * 4
        assert server.metric("request_success_total") == 11
        unseeded = [said(server, IDS[:5], seed=None)[0]["token_ids"] for _ in range(3)]
        assert len(set(map(tuple, unseeded))) == 3

        # While they wait, one replica's queue grows until the others get the same prompt too.
        server.post("/update_weights_from_disk", model_path=str(newer))
        server.post("/pause")
        replies = [pool.submit(complete, server) for _ in range(12)]
        eventually(lambda: server.metric("num_requests_waiting") == 12)
        server.post("/resume")
        assert all(choices(reply.result()) == alone(said, newer) for reply in replies)
        assert sum(cached(reply.result()) == 0 for reply in replies) == 3


def stream(server):
    body = json.dumps({"prompt": [1], "max_tokens": 4000, "ignore_eos": True, "stream": True}).encode()
    reply = urllib.request.urlopen(server.url + "/v1/completions", body, timeout=60)
    reply.readline()
    return reply


def assert_all_end_naming(server, rank):
    assert server.process.wait(30) == 1
    server.process = None
    assert re.search(rf"^error: .*rank {rank}\b", server.log.read_text(), re.MULTILINE), server.log.read_text()
    # A process that has been killed takes a moment to end.
    eventually(lambda: not any(map(is_running, all_ranks_of(server))))


@pytest.mark.parametrize(
    ("fault", "is_streaming", "flag"),
    [(signal.SIGKILL, False, "-dp"), (signal.SIGKILL, True, "-tp"), (signal.SIGSTOP, True, "-tp")],
)
def test_a_rank_that_dies_or_hangs_fails_the_open_requests_and_ends_every_process(
    serve, model, fault, is_streaming, flag
):
    timeout = 3 if fault == signal.SIGSTOP else 600
    with serve(model("dense"), flag, 4, "--distributed-timeout-seconds", timeout) as server:
        reply = stream(server) if is_streaming else None
        os.kill(all_ranks_of(server)[2], fault)
        if reply:
            assert "rank 2" in reply.read().decode()
        assert_all_end_naming(server, 2)
        with pytest.raises(OSError):
            server.get("/health")


def test_ranks_end_with_their_server_but_outlast_its_ctrl_c(serve, model):
    with serve(model("dense"), "-tp", 2) as server:
        assert all(os.getpgid(pid) != os.getpgid(server.process.pid) for pid in ranks_of(server.log))
        server.kill()
        eventually(lambda: not any(map(is_running, ranks_of(server.log))))


@pytest.fixture
def node(tmp_path):
    """Starts a node of a model that is spread over two. It has a `log`."""
    port, started = free_port(), []

    def node(number, folder, *flags, ranks=4, environment=NODE_SECRET):
        command = [BINARY, "serve", folder, "--platform", "cpu", "--port", 0, "--max-model-len", 256, "-tp", ranks]
        command += ["--nnodes", 2, "--node-rank", number, "--master-addr", "127.0.0.1", "--master-port", port, *flags]
        log = tmp_path / f"node-{len(started)}.log"
        with log.open("w") as output:
            started.append(subprocess.Popen(map(str, command), stderr=output, env=os.environ | environment))
        started[-1].log = log
        return started[-1]

    yield node
    for process in started:
        process.kill()
        process.wait()


def server_of(first, folder):
    eventually(lambda: "listening on" in first.log.read_text() or first.poll() is not None)
    return Server(int(re.search(r"http://127.0.0.1:(\d+)", first.log.read_text())[1]), str(folder), first, first.log)


def test_nodes_with_their_own_copies_give_one_devices_bits_and_stop_together(node, alone, model, tmp_path):
    folder = model("gptq")
    stranger = node(1, folder, environment={"TOKMILL_NODE_SECRET": "not the one that is shared"})
    first = node(0, folder)
    assert stranger.wait(30) == 1 and "another TOKMILL_NODE_SECRET" in stranger.log.read_text()
    second = node(1, checkpoints.edit(folder, tmp_path / "copy"), "--headless")
    assert scored(server_of(first, folder)) == alone(scored, folder)
    first.terminate()
    assert (first.wait(30), second.wait(30)) == (0, 0), second.log.read_text()


def test_a_node_that_is_lost_ends_the_server(node, model):
    first, second = (node(number, model("dense")) for number in (0, 1))
    server = server_of(first, model("dense"))
    second.kill()
    assert_all_end_naming(server, r"[23] \(on node 1")
    eventually(lambda: not any(map(is_running, ranks_of(second.log))))


def test_a_node_kills_its_only_rank_if_that_is_frozen(node, model):
    first, second = (node(number, model("dense"), "--distributed-timeout-seconds", 3, ranks=2) for number in (0, 1))
    server = server_of(first, model("dense"))
    os.kill(*ranks_of(second.log), signal.SIGSTOP)
    assert_all_end_naming(server, 1)
    assert second.wait(30) == 1 and not any(map(is_running, ranks_of(second.log)))


def test_a_rank_that_ends_during_the_start_ends_it(node, model):
    first = node(0, model("dense"))
    eventually(lambda: len(ranks_of(first.log)) == 2)
    os.kill(ranks_of(first.log)[1], signal.SIGKILL)
    assert first.wait(30) == 1 and "error: rank 1 " in first.log.read_text()
    assert not any(map(is_running, ranks_of(first.log)))


def test_nodes_that_differ_in_one_weight_or_in_their_flags_refuse_each_other(node, model, tmp_path):
    tensors = load_file(model("dense") / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, 100] += torch.tensor(1)
    edited = checkpoints.edit(model("dense"), tmp_path / "edited", tensors=tensors)
    for arguments, cause in [
        ([edited], "weights differ.*layers.1.mlp.up_proj"),
        ([model("dense"), "-dp", 2], "layout"),
    ]:
        nodes = node(0, model("dense")), node(1, *arguments)
        assert [each.wait(30) for each in nodes] == [1, 1]
        assert re.search(cause, nodes[0].log.read_text()), nodes[0].log.read_text()


def test_a_failed_join_ends_the_start_of_every_replica(node, model):
    nodes = node(0, model("dense"), "-dp", 2, ranks=2), node(1, model("dense"))
    assert [each.wait(30) for each in nodes] == [1, 1]
    log = nodes[0].log.read_text()
    assert "layout" in log and log.count("waiting for the other nodes") == 1, log
