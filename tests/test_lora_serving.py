"""LoRA adapters as users meet them: names, routes, slots, routers, batches and files that cannot be applied."""

import json
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import torch
import zmq

import checkpoints
import lora_files
from conftest import BINARY, refusal
from fleet import COMMON, SECRET, eventually, transfers
from run import free_port

REQUEST = {"prompt": list(range(40)), "max_tokens": 6, "seed": 1, "ignore_eos": True, "logprobs": 1}
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tiny"), "llama", {})


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return [lora_files.write(model, tmp_path_factory.mktemp("adapter"), seed, r=4 + seed) for seed in range(2)]


@pytest.fixture(scope="module")
def events_port():
    return free_port()


@pytest.fixture(scope="module")
def server(serve, model, adapters, events_port):
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{events_port}"}
    modules = [f"a={adapters[0]}", json.dumps({"name": "b", "path": str(adapters[1]), "base_model_name": "any"})]
    flags = ["--enable-lora", "--max-loras", 4, "--lora-modules", *modules, "--kv-events-config", json.dumps(events)]
    with serve(model, *COMMON, *flags, environment={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        server.model = "tiny"
        yield server


def call(server, route, **body):
    """The status and the text of a reply."""
    request = urllib.request.Request(server.url + route, json.dumps(body).encode())
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def load(server, name, path, **more):
    return call(server, "/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **more)


def said(server, name, **more):
    return server.post("/v1/completions", **REQUEST | {"model": name} | more)["choices"][0]["logprobs"]


def test_an_adapter_is_a_model_in_the_list_and_in_every_dialect(server, adapters):
    cards = {card.id: card for card in server.client().models.list()}
    assert list(cards)[:3] == ["tiny", "a", "b"] and (cards["b"].parent, cards["b"].root) == ("tiny", str(adapters[1]))
    messages = [{"role": "user", "content": "Hello"}]
    for route, body, text in [
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 12}, "choices"),
        ("/v1/chat/completions", {"messages": messages, "max_tokens": 12}, "choices"),
        ("/v1/messages", {"messages": messages, "max_tokens": 12}, "content"),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 12, "request_id": "same"}, "output"),
    ]:
        replies = [server.post(route, model=name, temperature=0, **body) for name in ["tiny", "a", "b"]]
        assert [reply["model"] for reply in replies] == ["tiny", "a", "b"]
        assert len({re.sub(r'"id": "\w+"', "", json.dumps(reply[text])) for reply in replies}) == 3
    status, text = call(server, "/v1/completions", model="c", prompt="Hello")
    assert status == 404 and "the adapters that /v1/models lists" in text
    assert call(server, "/v1/completions", lora_path="a", prompt="Hello")[0] == 400


def test_a_server_without_the_flags_has_the_same_bits_and_no_routes(serve, server, model, adapters):
    with serve(model, *COMMON) as plain:
        assert said(plain, "tiny") == said(server, "tiny")
        assert "lora" not in plain.get("/metrics")
    with serve(model, *COMMON, "--enable-lora") as closed:
        assert load(closed, "a", adapters[0])[0] == call(closed, "/v1/unload_lora_adapter", lora_name="a")[0] == 404
        assert "lora_adapter" not in closed.get("/openapi.json") and "lora_adapter" in server.get("/openapi.json")


def test_a_hundred_adapters_through_four_slots_each_give_the_bits_of_their_own_run(server, adapters, tmp_path):
    def one_layer(tensors):
        return {name: values for name, values in tensors.items() if "layers.0.mlp" in name}

    names = [f"many-{number}" for number in range(100)]
    for number, name in enumerate(names):
        folder = lora_files.edit(adapters[number % 2], tmp_path / name, {"lora_alpha": 2 + number / 8}, one_layer)
        assert load(server, name, folder)[0] == 200
    short = {"prompt": [1, 2, 3], "max_tokens": 4}
    alone = {name: said(server, name, **short) for name in [*names, "tiny", "a"]}
    assert len({json.dumps(logprobs) for logprobs in alone.values()}) == 102

    asked = [*names, *["tiny", "a"] * 10]
    server.post("/pause")
    with ThreadPoolExecutor(len(asked)) as pool:
        together = pool.map(lambda name: said(server, name, **short), asked)
        try:
            eventually(lambda: server.metric("num_requests_waiting") == len(asked))
            eventually(lambda: set(waiting(server)) == {*names, "a"})
        finally:
            server.post("/resume")
        assert list(together) == [alone[name] for name in asked]
    eventually(lambda: waiting(server) == [""])


def waiting(server):
    sample = r'vllm:lora_requests_info{.*max_lora="4",running_lora_adapters="",waiting_lora_adapters="(.*)"} \d{10}'
    found = re.search(sample, server.get("/metrics"))
    return found[1].split(",") if found else []


def test_a_name_can_be_loaded_replaced_and_unloaded_and_never_reads_its_old_pages(server, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], tmp_path / "policy")
    name, prompt = 'a "policy"', {"prompt": list(range(100, 140))}
    assert load(server, name, folder) == (200, f"Success: LoRA adapter '{name}' added successfully.")
    shutil.copytree(adapters[1], folder, dirs_exist_ok=True)
    assert said(server, name, **prompt) == said(server, "a", **prompt, cache_salt="cold")
    status, text = load(server, name, folder)
    assert status == 400 and "load_inplace" in text
    assert load(server, name, folder, load_inplace=True)[0] == 200
    assert said(server, name, **prompt) == said(server, "b", **prompt, cache_salt="cold")
    assert [call(server, "/v1/unload_lora_adapter", lora_name=name)[0] for _ in range(2)] == [200, 404]
    assert call(server, "/v1/completions", model=name, **REQUEST)[0] == 404
    # A name is judged before its path, which may be a download.
    for taken in ["tiny", "a", "", "a,b", "two\nlines"]:
        status, text = load(server, taken, tmp_path / "absent")
        assert (status, json.loads(text)["error"]["param"]) == (400, "lora_name")


def test_kv_events_name_the_adapter(server, events_port):
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.linger, subscriber.rcvtimeo = 0, 10_000
        subscriber.subscribe(b"")
        subscriber.connect(f"tcp://127.0.0.1:{events_port}")
        eventually(lambda: server.post("/reset_prefix_cache") and subscriber.poll(100))
        for name in ["tiny", "a", "b"]:
            said(server, name)
        stored = []
        while len(stored) < 3:
            events = msgpack.unpackb(subscriber.recv_multipart()[2])[1]
            stored += [event for event in events if event["type"] == "BlockStored"]
    assert [(event["lora_id"], event["lora_name"]) for event in stored] == [(None, None), (1, "a"), (2, "b")]
    assert len({block for event in stored for block in event["block_hashes"]}) == 6


def test_pages_go_to_another_worker_only_for_the_same_weights(serve, server, model, adapters):
    port = free_port()
    ours, theirs = ([f"a={adapters[0]}", f"b={adapters[second]}"] for second in (1, 0))
    with (
        serve(model, *transfers("kv_producer", port), "--lora-modules", *theirs, environment=SECRET) as prefill,
        serve(model, *transfers("kv_consumer", port), "--lora-modules", *ours, environment=SECRET) as decode,
    ):
        for name, fetched in [("b", 0), ("a", 2)]:
            first = REQUEST | {"model": name, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            params = prefill.post("/v1/completions", **first)["kv_transfer_params"]
            assert said(decode, name, kv_transfer_params=params) == said(server, name)
            assert decode.metric("kv_pages_fetched_total") == fetched


ENDINGS = ["lm_head", "model.embed_tokens", *(f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"])]


def with_tensor(name, values):
    return lambda tensors: tensors | {name: values}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): values for name, values in tensors.items()}


@pytest.mark.parametrize(
    ("config", "change", "cause"),
    [
        ({"use_dora": True}, dict, "use_dora"),
        ({"alora_invocation_tokens": [1]}, dict, "alora_invocation_tokens"),
        ({"peft_type": "IA3"}, dict, "peft_type"),
        ({"task_type": "SEQ_CLS"}, dict, "task_type"),
        ({"init_lora_weights": "pissa_niter_4"}, dict, "init_lora_weights"),
        ({"rank_pattern": {"(?<=a)b": 4}}, dict, "rank_pattern"),
        ({"target_modules": ["q_proj"]}, dict, "target_modules in adapter_config.json leaves out lm_head"),
        ({"target_modules": None}, dict, "target_modules in adapter_config.json leaves out"),
        ({"target_modules": "all-linear"}, dict, "leaves out lm_head"),
        ({"target_modules": "(?!.*v_proj).*"}, dict, "leaves out model.layers.0.self_attn.v_proj"),
        ({"target_modules": "("}, dict, "target_modules"),
        ({"exclude_modules": ["1.mlp.up_proj"]}, dict, "exclude_modules in adapter_config.json leaves out"),
        ({"target_modules": ENDINGS, "layers_to_transform": 0}, dict, "leaves out model.layers.1"),
        ({"r": 8}, dict, "rank of 8"),
        ({}, with_tensor("base_model.model.model.norm.weight", torch.ones(256)), "model.norm.weight"),
        ({}, with_tensor(f"{LAYER}.lora_B.bias", torch.ones(256)), "lora_B.bias"),
        ({}, with_tensor("base_model.model.lm_head.base_layer.weight", torch.ones(512, 256)), "differs from"),
        ({}, with_tensor(f"{LAYER}.lora_A.weight", torch.ones(4, 255)), "[4, 255]"),
        ({}, with_tensor(f"{LAYER}.lora_A.weight", torch.ones(4, 256, dtype=torch.int8)), "I8"),
        ({}, with_tensor(f"{LAYER}.lora_B.weight", torch.full((256, 4), torch.nan)), "NaN"),
        ({}, renamed("layers.1", "layers.2"), "layers.2"),
        ({}, renamed("0.self_attn.q_proj.lora_A", "0.self_attn.q_proj.lora_C"), "q_proj.lora_A.weight is missing"),
        ({}, lambda tensors: {}, "none of the model's layers"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(server, adapters, tmp_path, config, change, cause):
    status, text = load(server, "refused", lora_files.edit(adapters[0], tmp_path / "adapter", config, change))
    assert status == 400 and cause in text
    assert "refused" not in server.get("/v1/models")


def test_a_rank_past_the_limit_and_a_pickle_are_refused(server, model, adapters, tmp_path):
    wide = lora_files.write(model, tmp_path / "wide", r=17, target_modules=["q_proj"])
    assert "--max-lora-rank is 16" in load(server, "wide", wide)[1]
    assert "--max-lora-rank is 4" in refusal(model, "--max-lora-rank", "4", "--lora-modules", f"b={adapters[1]}")
    (wide / lora_files.WEIGHTS).rename(wide / "adapter_model.bin")
    assert "adapter_model.bin" in load(server, "wide", wide)[1]


def test_an_adapter_that_is_served_by_itself_answers_every_request_with_its_own_template(
    serve, server, model, adapters, tmp_path
):
    folder = shutil.copytree(adapters[0], tmp_path / "tuned")
    for file in model.glob("tokenizer*"):
        shutil.copy(file, folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with serve(folder) as own:
        assert said(own, str(folder)) == said(own, None) == said(server, "a")
        reply = own.post("/v1/chat/completions", messages=[{"role": "user", "content": "ab"}], max_tokens=1)
        assert (reply["model"], reply["usage"]["prompt_tokens"]) == (str(folder), 2)
    lost = lora_files.edit(adapters[0], tmp_path / "lost", {"base_model_name_or_path": str(tmp_path / "gone")})
    assert "base_model_name_or_path" in refusal(lost)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_template_counts_without_a_tokenizer_beside_it(adapters, tmp_path, file):
    folder = shutil.copytree(adapters[0], tmp_path / "tuned")
    body = {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 1}
    line = {"custom_id": "one", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    flags = ["-i", "in", "-o", "out", "--platform", "cpu", "--num-gpu-blocks-override", "512"]
    for template, tokens in [("{{ messages[0].content }}", 2), ("{{ messages[0].content }}?", 3)]:
        (folder / file).write_text(json.dumps({"chat_template": template}) if file.endswith("json") else template)
        subprocess.run([BINARY, "run-batch", folder, *flags], cwd=tmp_path, capture_output=True, check=True)
        assert json.loads((tmp_path / "out").read_text())["response"]["body"]["usage"]["prompt_tokens"] == tokens


@pytest.mark.parametrize("command", [["chat"], ["sparse", "eval"]])
def test_a_command_that_names_no_model_in_its_requests_refuses_named_adapters(model, adapters, command):
    line = [BINARY, *command, model, "--platform", "cpu", "--lora-modules", f"a={adapters[0]}"]
    result = subprocess.run(line, input="", capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "give the adapter as MODEL" in result.stderr


def test_a_batch_keeps_an_adapters_answers_until_its_files_change(server, model, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], tmp_path / "policy")
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": REQUEST | {"model": name}}
        for name in ["tiny", "policy"]
    ]
    (tmp_path / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def run():
        flags = ["--served-model-name", "tiny", "--platform", "cpu", "--num-gpu-blocks-override", "512"]
        command = [BINARY, "run-batch", model, "-i", "in", "-o", "out", *flags, "--lora-modules", "policy=policy"]
        log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        bodies = [json.loads(line)["response"]["body"] for line in (tmp_path / "out").read_text().splitlines()]
        return re.search(r"(\d) kept", log)[1], {body["model"]: body["choices"][0]["text"] for body in bodies}

    def texts(adapter):
        replies = (server.post("/v1/completions", **REQUEST, model=name) for name in ["tiny", adapter])
        return {name: reply["choices"][0]["text"] for name, reply in zip(["tiny", "policy"], replies, strict=True)}

    assert [run(), run()] == [("0", texts("a")), ("2", texts("a"))]
    shutil.copytree(adapters[1], folder, dirs_exist_ok=True)
    assert run() == ("0", texts("b")) and texts("a") != texts("b")
