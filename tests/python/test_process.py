"""The package as a guest in a process: signals, threads, forks, memory and exit. And the command that comes with it."""

import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file

import checkpoints
from tokmill import LLM, SamplingParams

from .conftest import ROOT
from .test_weights import roll

# It would take many minutes.
ENDLESS = SamplingParams(n=128, max_tokens=None, ignore_eos=True)
SEEDED = SamplingParams(seed=1, ignore_eos=True)


@pytest.fixture
def run(tiny, options, environment):
    """Runs a script in which `load()` gives a model, and returns what it printed."""

    def run(script, model=tiny):
        start = f"from tokmill import *\nload = lambda kind=LLM: kind({str(model)!r}, **{options})\n"
        command = [sys.executable, "-c", start + textwrap.dedent(script)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.splitlines()

    return run


def test_after_ctrl_c_the_next_call_gets_its_own_results_at_once(tiny, options):
    llm = LLM(tiny, max_num_seqs=2, **options)
    expected = llm.generate("a", SEEDED)[0].outputs
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["b"] * 50, ENDLESS)
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert [output.outputs for output in llm.generate("a", SEEDED)] == [expected]


def test_other_threads_run_during_a_call_and_may_close_the_model(tiny, options):
    llm = LLM(tiny, **options)
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(llm.generate, prompt, SEEDED, use_tqdm=False) for prompt in "abab"]
        first, second, third, fourth = (reply.result()[0].outputs for reply in replies)
        assert first == third != second == fourth
        endless = pool.submit(llm.generate, "a", ENDLESS, use_tqdm=False)
        time.sleep(0.2)
        llm.close()
        assert "has been closed" in str(endless.exception(30))
    llm.close()
    with pytest.raises(RuntimeError, match="has been closed"):
        llm.generate("a")


def test_a_child_builds_a_model_after_a_fork_unless_its_parent_had_one(run):
    script = """
        import os, sys
        def in_child(work):
            if not (child := os.fork()):
                try:
                    print(work().generate("a", use_tqdm=False)[0].finished)
                except RuntimeError as error:
                    print("spawn" in str(error))
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        in_child(load)
        llm, other = load(), load(AsyncLLM)
        in_child(load)
        in_child(lambda: llm)
        print(llm.generate("a", use_tqdm=False)[0].finished, "torch" in sys.modules)
    """
    assert run("import warnings; warnings.simplefilter('ignore')" + textwrap.dedent(script)) == [
        *["True"] * 3,
        "True False",
    ]


def test_a_model_that_is_closed_or_dropped_gives_back_its_memory_and_threads(run, tmp_path):
    script = """
        import os, time
        def held():
            # A thread that nobody joins takes a moment to end.
            time.sleep(0.2)
            return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20, len(os.listdir("/proc/self/task"))
        def used():
            llm = load()
            llm.generate("a", SamplingParams(max_tokens=1), use_tqdm=False)
            return llm
        used().close()
        print(*held())
        llm = used()
        print(*held())
        del llm
        print(*held())
        load(AsyncLLM)
        print(*held())
    """
    model = checkpoints.write(tmp_path, "llama", {"intermediate_size": 16384})
    before, loaded, *after = ([*map(int, line.split())] for line in run(script, model))
    assert loaded[0] > before[0] + 40
    assert [(megabytes < before[0] + 10, threads) for megabytes, threads in after] == [(True, before[1])] * 2


def test_the_interpreter_exits_quietly_while_requests_are_open(run):
    script = """
        import asyncio, threading, time
        endless = SamplingParams(n=128, max_tokens=None, ignore_eos=True)
        llm, streaming = load(), load(AsyncLLM)
        def work():
            try:
                llm.generate("a", endless, use_tqdm=False)
            except RuntimeError:
                time.sleep(60)
        threading.Thread(target=work, daemon=True).start()
        stream = streaming.generate("a", endless, "open")
        async def start():
            print((await anext(stream)).finished)
        asyncio.new_event_loop().run_until_complete(start())
    """
    assert run(script) == ["False"]


def test_the_command_serves_tries_grammars_in_a_child_and_stops_at_a_signal(serve, tiny, environment, tmp_path):
    # As pip writes it.
    command = tmp_path / "tokmill"
    command.write_text(f"#!{sys.executable}\nimport sys\nfrom tokmill.__main__ import main\nsys.exit(main())\n")
    command.chmod(0o755)
    with serve(tiny, binary=command, environment=environment) as server:
        reply = server.post("/v1/completions", prompt="a", structured_outputs={"regex": "yes!"})
        assert reply["choices"][0]["text"] == "yes!"
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        server.process = None
    failed = subprocess.run([sys.executable, "-m", "tokmill", "serve", tmp_path], env=environment, capture_output=True)
    assert failed.returncode == 1 and b"error: " in failed.stderr


def test_two_ranks_give_the_bits_of_one_take_tensors_and_end_with_their_model(tiny, llm, options):
    def children():
        return {child for file in Path("/proc/self/task").glob("*/children") for child in file.read_text().split()}

    before, expected = children(), roll(llm)
    tensors = load_file(tiny / "model.safetensors")
    with LLM(tiny, tensor_parallel_size=2, enable_sleep_mode=True, **options) as split:
        assert len(children() - before) == 2
        split.update_weights({name: 2 * tensor for name, tensor in tensors.items()})
        assert roll(split) != expected
        split.update_weights(tensors)
        assert roll(split) == expected
    assert children() == before


def test_the_stubs_describe_the_module(environment, tmp_path):
    # Alone, since the package's other modules bring in large ones.
    (tmp_path / "tokmill").mkdir()
    (tmp_path / "tokmill/__init__.pyi").touch()
    (tmp_path / "tokmill/_native.pyi").symlink_to(ROOT / "python/tokmill/_native.pyi")
    command = [sys.executable, "-m", "mypy.stubtest", "tokmill._native"]
    result = subprocess.run(command, env=environment | {"MYPYPATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
