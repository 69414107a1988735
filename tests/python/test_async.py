"""`AsyncLLM` streams what `LLM` returns."""

import asyncio
import threading

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tokmill import AsyncEngineArgs, AsyncLLM, LoRARequest, RequestOutputKind, SamplingParams

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, seed=1)


@pytest.fixture
def engine(tiny, options):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny, max_num_seqs=2, **options))
    yield engine
    engine.shutdown()


async def read(stream):
    return [output async for output in stream]


def test_each_kind_of_output_adds_up_to_the_blocking_reply(engine, llm):
    fields = {"n": 2, "seed": 1, "logprobs": 1, "prompt_logprobs": 0, "max_tokens": 200, "ignore_eos": True}
    (whole,) = llm.generate("Hello", SamplingParams(**fields))

    async def all_kinds():
        params = [SamplingParams(output_kind=kind, **fields) for kind in RequestOutputKind]
        return await asyncio.gather(*(read(engine.generate("Hello", each, "id")) for each in params))

    cumulative, deltas, (final,) = asyncio.run(all_kinds())
    assert cumulative[-1].outputs == final.outputs == whole.outputs
    assert cumulative[-1].prompt_logprobs == deltas[0].prompt_logprobs == whole.prompt_logprobs
    assert len(cumulative[0].outputs[0].token_ids) < 200
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]
    for choice in whole.outputs:
        pieces = [piece for output in deltas for piece in output.outputs if piece.index == choice.index]
        assert len(pieces) > 1 and "".join(piece.text for piece in pieces) == choice.text
        assert [entry for piece in pieces for entry in piece.logprobs] == choice.logprobs
    # Another event loop.
    assert asyncio.run(all_kinds())[2][0].outputs == whole.outputs


def test_an_aborted_reply_ends_with_what_it_has(engine):
    async def main():
        stream = engine.generate("a", ENDLESS, "chosen")
        first = await anext(stream)
        await engine.abort("chosen")
        return first, (await read(stream))[-1]

    first, last = asyncio.run(main())
    assert last.finished and last.outputs[0].finish_reason == "abort"
    assert last.outputs[0].text.startswith(first.outputs[0].text)


def test_an_abort_reaches_a_request_whose_adapter_is_being_read(tiny, options, tmp_path):
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), LoraConfig()).save_pretrained(tmp_path)

    async def main():
        async with AsyncLLM(tiny, enable_lora=True, **options) as engine:
            stream = engine.generate("a", ENDLESS, "chosen", lora_request=LoRARequest("a", 1, str(tmp_path)))
            reader = asyncio.create_task(read(stream))
            # The reader runs up to its first wait, which is for the adapter.
            await asyncio.sleep(0)
            await engine.abort("chosen")
            return (await reader)[-1]

    assert asyncio.run(main()).outputs[0].finish_reason == "abort"


async def cancel_twice(call, release):
    """Whether the call had ended before its work was released."""
    task = asyncio.create_task(call)
    for _ in range(2):
        await asyncio.sleep(0.02)
        task.cancel()
    await asyncio.sleep(0.02)
    has_ended = task.done()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    return has_ended


def test_a_cancelled_update_or_sleep_ends_first(tiny, options, monkeypatch):
    may_update, may_sleep = threading.Event(), threading.Event()

    def tensors():
        may_update.wait()
        yield from load_file(tiny / "model.safetensors").items()

    async def main():
        async with AsyncLLM(tiny, enable_sleep_mode=True, **options) as engine:
            assert not await cancel_twice(engine.update_weights(tensors(), version=7), may_update)
            assert await engine.get_weight_version() == "7"
            with pytest.raises(ValueError, match="missing"):
                await engine.update_weights({})

            sleep = engine._engine.sleep
            monkeypatch.setattr(engine._engine, "sleep", lambda *arguments: may_sleep.wait() and sleep(*arguments))
            assert not await cancel_twice(engine.sleep(), may_sleep)
            assert await engine.is_sleeping()

    asyncio.run(main())


def test_a_reader_that_leaves_frees_its_row(engine):
    async def main():
        # These take both rows, and would hold them for 128 replies each.
        many = SamplingParams(n=128, max_tokens=None, ignore_eos=True)
        closed = engine.generate("a", many, "closed")
        await anext(closed)
        cancelled = asyncio.create_task(read(engine.generate("a", many, "cancelled")))
        await asyncio.sleep(0.01)
        cancelled.cancel()
        await closed.aclose()
        return await asyncio.wait_for(read(engine.generate("a", SamplingParams(), "next")), 30)

    assert asyncio.run(main())[-1].finished and engine.get_num_unfinished_requests() == 0


def test_a_request_waits_through_a_pause_and_fails_at_a_shutdown(engine):
    async def main():
        await engine.pause_generation()
        waiting = asyncio.create_task(read(engine.generate("a", SamplingParams(), "waiting")))
        await asyncio.sleep(0.1)
        assert await engine.is_paused() and not waiting.done()
        await engine.resume_generation()
        assert (await waiting)[-1].finished

        with pytest.raises(ValueError, match="top_p"):
            await read(engine.generate("a", SamplingParams(top_p=2), "bad"))
        stream = engine.generate("a", ENDLESS, "open")
        await anext(stream)
        engine.shutdown()
        with pytest.raises(RuntimeError, match="closed"):
            await read(stream)

    asyncio.run(main())
