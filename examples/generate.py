#!/usr/bin/env python3
"""Completions, a chat, a reply in JSON, and a stream."""

import argparse
import asyncio

from tokmill import LLM, AsyncLLM, RequestOutputKind, SamplingParams, StructuredOutputsParams

CITY = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}},
    "required": ["name", "is_capital"],
    "additionalProperties": False,
}


def batch(model: str) -> None:
    with LLM(model) as llm:
        for output in llm.generate(["The capital of France is", "1, 2, 3,"], SamplingParams(temperature=0)):
            print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

        params = SamplingParams(temperature=0, max_tokens=60, structured_outputs=StructuredOutputsParams(json=CITY))
        (output,) = llm.chat([{"role": "user", "content": "Describe Paris in JSON."}], params)
        print(output.outputs[0].text)


async def stream(model: str) -> None:
    async with AsyncLLM(model) as llm:
        params = SamplingParams(max_tokens=40, seed=1, temperature=0.7, output_kind=RequestOutputKind.DELTA)
        async for output in llm.generate("Once upon a time", params, request_id="story"):
            print(output.outputs[0].text, end="", flush=True)
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    model = parser.parse_args().model
    batch(model)
    asyncio.run(stream(model))


if __name__ == "__main__":
    main()
