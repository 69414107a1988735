"""`generate` and `chat` give the server's bits, in vLLM's types."""

import io
import json
import re

import numpy
import pytest
from PIL import Image
from tqdm import tqdm
from transformers import AutoTokenizer

import checkpoints
import lora_files
import media_checkpoints
import pictures
import test_qwen_vision
from tokmill import LLM, EngineArgs, LoRARequest, SamplingParams, StructuredOutputsParams, TokensPrompt

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = SamplingParams(seed=1, logprobs=0, ignore_eos=True)


def logprobs(choice):
    return [entries[token].logprob for token, entries in zip(choice.token_ids, choice.logprobs, strict=True)]


def drawn(outputs):
    return [(choice.token_ids, choice.cumulative_logprob) for output in outputs for choice in output.outputs]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"n": 3, "temperature": 0.7, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "max_tokens": 40},
        {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "logit_bias": {300: 4.5}},
        {"stop": [" w3"], "min_tokens": 2, "include_stop_str_in_output": True, "max_tokens": 99},
        {"stop_token_ids": [300], "allowed_token_ids": [300, 301, 302, 40], "bad_words": ["I"]},
        {"logit_bias": {511: 100}, "skip_special_tokens": False, "ignore_eos": True, "max_tokens": 2},
    ],
)
def test_generate_gives_the_servers_bits(llm, server, fields):
    fields = {"seed": 7, "logprobs": 3, "prompt_logprobs": 2, "max_tokens": 16} | fields
    prompts = ["Größe 東京", "A longer prompt. " * 9]
    for prompt, output in zip(prompts, llm.generate(prompts, SamplingParams(**fields)), strict=True):
        asked = {"prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True}
        choices = server.post("/v1/completions", **asked | fields)["choices"]
        assert (output.prompt, output.prompt_token_ids) == (prompt, choices[0]["prompt_token_ids"])
        assert [
            it and {str(token): (entry.logprob, entry.rank) for token, entry in it.items()}
            for it in output.prompt_logprobs
        ] == [
            it and {token: (entry["logprob"], entry["rank"]) for token, entry in it.items()}
            for it in choices[0]["prompt_logprobs"]
        ]
        for ours, theirs in zip(output.outputs, choices, strict=True):
            names = ["index", "text", "token_ids", "finish_reason", "stop_reason"]
            assert [getattr(ours, name) for name in names] == [theirs[name] for name in names]
            top = [{f"token_id:{token}": entry.logprob for token, entry in it.items()} for it in ours.logprobs]
            assert top == theirs["logprobs"]["top_logprobs"]
            assert ours.cumulative_logprob == pytest.approx(sum(theirs["logprobs"]["token_logprobs"]), abs=1e-9)


def test_chat_gives_the_servers_bits(llm, server):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    asked = {"tools": tools, "chat_template_kwargs": {"greeting": "Hi. "}}
    conversations = [HELLO, [{"role": "system", "content": "Be <|end|> brief."}, *HELLO]]
    outputs = llm.chat(conversations, SEEDED, **asked)
    for messages, output in zip(conversations, outputs, strict=True):
        fields = {"seed": 1, "logprobs": True, "ignore_eos": True, "max_tokens": 16, "return_token_ids": True}
        reply = server.post("/v1/chat/completions", messages=messages, tool_choice="none", **asked | fields)
        assert output.prompt_token_ids == reply["prompt_token_ids"]
        assert logprobs(output.outputs[0]) == pictures.logprobs(reply)
    assert outputs[0].prompt == "Hi. [look]user: Hello<|end|>assistant: "
    assert drawn(llm.chat(HELLO, SEEDED, **asked)) == drawn(outputs[:1])


def test_a_call_may_bring_its_own_chat_template(llm):
    template = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
    assert llm.chat(HELLO, SEEDED, chat_template=template)[0].prompt == "<Hello>"
    assert llm.chat(HELLO, SEEDED, add_generation_prompt=False)[0].prompt == "user: Hello<|end|>"


def test_every_form_of_a_prompt_gives_the_same_reply(llm):
    ids = llm.get_tokenizer().encode("Hello")
    forms = ["Hello", {"prompt": "Hello", "cache_salt": "a"}, TokensPrompt(prompt_token_ids=ids), ids, numpy.array(ids)]
    expected = drawn(llm.generate("Hello", SEEDED))
    assert drawn(llm.generate(forms, SEEDED)) == expected * len(forms)
    assert [drawn(llm.generate(form, SEEDED)) for form in forms] == [expected] * len(forms)
    assert drawn(llm.generate("Oh. Hello", SEEDED, tokenization_kwargs={"truncate_prompt_tokens": 5})) == expected
    both = {"truncation": True, "max_length": 5, "truncate_prompt_tokens": 7}
    assert drawn(llm.generate("Oh. Hello", SEEDED, tokenization_kwargs=both)) == expected
    assert llm.generate([], SEEDED) == llm.chat([], SEEDED) == []


def test_results_keep_the_order_of_the_prompts_and_a_bar_counts_them(llm):
    lengths, file = [40, 1, 20, 3], io.StringIO()
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths]
    outputs = llm.generate(["a"] * 4, params, use_tqdm=lambda **settings: tqdm(file=file, **settings))
    assert [len(output.outputs[0].token_ids) for output in outputs] == lengths
    assert re.search(r"4/4.*output: \d+ tok/s", file.getvalue())


def test_structured_outputs_hold(llm):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    wanted = [{"json": schema | {"additionalProperties": False}}, {"regex": r"\d{5}"}, {"choice": ["yes", "no"]}]
    params = [SamplingParams(max_tokens=99, structured_outputs=StructuredOutputsParams(**it)) for it in wanted]
    record, number, choice = (output.outputs[0].text for output in llm.generate(["a"] * 3, params))
    assert isinstance(json.loads(record)["ok"], bool) and re.fullmatch(r"\d{5}", number) and choice in ("yes", "no")


def test_the_models_seed_decides_replies_without_one(tiny, options):
    def run(**seed):
        return drawn(LLM(tiny, **options | seed).generate(["a"] * 8, SamplingParams(n=2)))

    first = run()
    assert first == run(seed=0) and first != run(seed=1) and run(seed=None) != run(seed=None)
    assert len({tuple(ids) for ids, _ in first}) == 16


def test_a_call_without_parameters_gets_the_models_defaults(tiny, options, tmp_path):
    folder = checkpoints.edit(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "max_new_tokens": 5}')
    llm = LLM.from_engine_args(EngineArgs(model=folder, **options | {"max_model_len": 32}))
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=5)
    assert drawn(llm.generate("a")) == drawn(llm.generate("a", SamplingParams(temperature=0, max_tokens=5)))
    assert len(llm.generate("a", SamplingParams(max_tokens=None, ignore_eos=True))[0].outputs[0].token_ids) == 31


def test_the_prefix_cache_can_be_reset_without_sleep_mode(llm):
    def cached():
        return llm.generate("r" * 40, SEEDED)[0].num_cached_tokens

    assert (cached(), cached(), llm.reset_prefix_cache(), cached()) == (0, 32, True, 0)


def test_an_adapter_gives_the_servers_bits_and_its_id_may_be_used_again(serve, tiny, options, tmp_path):
    one, two = (lora_files.write(tiny, tmp_path / str(seed), seed, target_modules=["q_proj"]) for seed in (1, 2))
    with serve(tiny, "--lora-modules", f"one={one}", f"two={two}") as server:
        asked = {"prompt": "a" * 40, "seed": 1, "logprobs": 0, "ignore_eos": True}
        replies = [server.post("/v1/completions", model=name, **asked) for name in (str(tiny), "one", "two")]
    base, first, second = (reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies)
    llm = LLM(tiny, enable_lora=True, **options)

    def run(*requests):
        return [
            logprobs(it.outputs[0]) for it in llm.generate(["a" * 40] * len(requests), SEEDED, lora_request=requests)
        ]

    assert run(None, LoRARequest("a", 1, one), LoRARequest("a", 1, two)) == [base, first, second]
    (one / lora_files.WEIGHTS).write_bytes((two / lora_files.WEIGHTS).read_bytes())
    assert run(LoRARequest("a", 1, one)) == [first] != [second] == run(LoRARequest("a", 1, one, load_inplace=True))


def test_pictures_give_the_servers_bits_in_a_chat_and_in_a_prompt(serve, options, tmp_path):
    folder = media_checkpoints.qwen_vision(tmp_path, "qwen3_vl", *test_qwen_vision.MODELS["qwen3_vl"], 0)
    file = pictures.png(70, 90)
    with serve(folder) as server:
        expected = pictures.logprobs(pictures.ask(server, [file, "What?"], max_tokens=8))
    llm, params = LLM(folder, **options), SamplingParams(temperature=0, logprobs=0, max_tokens=8)
    image = Image.open(io.BytesIO(file))
    content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}]
    prompt = llm.get_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompts = [{"prompt": prompt, "multi_modal_data": {"image": it}} for it in (image, [file], numpy.array(image))]
    for output in llm.chat(messages, params) + llm.generate(prompts, params):
        assert logprobs(output.outputs[0]) == expected
    with pytest.raises(ValueError, match="0 times for 1 pictures"):
        llm.generate({"prompt": "What?", "multi_modal_data": {"image": image}})


def test_the_tokenizer_agrees_with_transformers_and_outlives_its_model(tiny, options):
    with LLM(tiny, **options) as llm:
        ours, theirs = llm.get_tokenizer(), AutoTokenizer.from_pretrained(tiny)
    uses = [
        lambda it: (len(it), it.get_vocab(), it.eos_token, it.eos_token_id, it.bos_token_id, it.all_special_ids),
        lambda it: (it.encode("Größe<|end|>"), it.tokenize("a b"), dict(it(["a", "bc"])), it("abc").input_ids),
        lambda it: (it.decode([300, 511]), it.decode(300), it.batch_decode([[40, 511]], skip_special_tokens=True)),
        lambda it: (it.convert_ids_to_tokens([300, 511]), it.convert_tokens_to_ids("<|end|>")),
        lambda it: it.apply_chat_template([HELLO, HELLO * 2], tokenize=False, greeting="Hi"),
        lambda it: it.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"],
    ]
    assert [use(ours) for use in uses] == [use(theirs) for use in uses]
