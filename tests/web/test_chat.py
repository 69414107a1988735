"""Holding a conversation."""

import json
import os
import re
import subprocess
import sys

from playwright.sync_api import expect

import lora_files

from .tab import ENDLESS, saying, text_of

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
AWKWARD = "it's \"$(touch made)\" `touch made` $HOME !! \\ '''\nJSON\ntouch made\n\x1b[2J \x9b \u202e é 😀 true null"


def contents(request):
    return [message["content"] for message in request["messages"]]


def test_a_real_model_answers_with_its_counts_of_tokens(visit, smollm):
    tab = visit(smollm.url)
    tab.set({"Temperature": "0", "Max tokens": "12"})
    expect(text_of(tab.ask("What is the capital of France?"))).to_contain_text("Paris")
    reply = tab.ask("And of Italy?")
    usage = smollm.post("/v1/chat/completions", messages=tab.sent[1]["messages"], temperature=0, max_tokens=12)["usage"]
    *_, tokens, _, cached = reply.locator(".stats span").all_inner_texts()
    assert tokens == f"{usage['completion_tokens']} tokens"
    assert int(re.fullmatch(rf"(\d+) of {usage['prompt_tokens']} cached", cached)[1]) >= 32
    for name in ["Attach pictures", "Dictate", "Speak replies", "Make a picture", "Read aloud"]:
        expect(tab.button(name)).to_be_hidden()


def test_the_speed_leaves_out_the_tokens_that_came_first(tab):
    figures = tab.page.evaluate(
        """async () => {
            const { describeStats, streamCompletion } = await import("./web/server/completion.js");
            const event = completion_tokens => {
                const usage = { completion_tokens, prompt_tokens: 9, prompt_tokens_details: { cached_tokens: 0 } };
                return `data: ${JSON.stringify({ choices: [{}], usage })}\\n\\n`;
            };
            const arrivals = [[500, event(1) + event(10)], [2500, `${event(30)}data: [DONE]\\n\\n`]];
            let now = 0, stats;
            const pull = controller => {
                const [time, text] = arrivals.shift();
                now = time;
                controller.enqueue(new TextEncoder().encode(text));
            };
            const real = fetch;
            performance.now = () => now;
            fetch = async () => new Response(new ReadableStream({ pull }, { highWaterMark: 0 }));
            const done = streamCompletion({ path: "/" }, undefined, (_, latest) => stats = latest);
            fetch = real;
            await done;
            return describeStats(stats);
        }"""
    )
    assert figures == ["10 tokens/s", "30 tokens", "first in 500 ms", "0 of 9 cached"]


def test_an_adapter_can_be_chosen(visit, serve_tiny, model, tmp_path):
    adapter = lora_files.write(model, tmp_path, target_modules=["down_proj"])
    with serve_tiny("--lora-modules", f"tuned={adapter}") as server:
        tab = visit(server.url)
        choice = tab.page.get_by_role("combobox", name="Model")
        expect(choice.locator("option")).to_have_text(["tiny", "other", "tuned"])
        choice.select_option("tuned")
        expect(text_of(tab.ask("Hi", "Hello."))).to_have_text("Hello.")
        assert tab.sent[0]["model"] == "tuned"


def test_an_example_adds_to_the_draft(tab):
    tab.box.fill("Briefly:")
    tab.page.reload()
    tab.button("Explain how a windmill works").click()
    expect(tab.box).to_have_value("Briefly: Explain how a windmill works")


def test_settings_and_the_model_reach_the_request(tab):
    tab.page.get_by_role("combobox", name="Model").select_option("other")
    tab.set({"System prompt": "Be brief.", "Temperature": "0,5", "Max tokens": "3", "Seed": "\uff17", "Top p": ".9"})
    tab.set({"Stop strings": "a b\nc d", "Attention": "Sparse: quest", "Top pages": "4", "Presence penalty": "\u22121"})
    expect(tab.ask("Hi")).to_contain_text("Cut off at the token limit")
    expected = {"model": "other", "temperature": 0.5, "max_tokens": 3, "seed": 7, "top_p": 0.9, "presence_penalty": -1}
    expected |= {"stop": ["a b", "c d"], "sparse": {"policy": "quest", "top_k": 4}}
    assert tab.sent[0] | expected == tab.sent[0] and contents(tab.sent[0]) == ["Be brief.", "Hi"]


def test_a_bad_setting_is_named_and_the_message_stays(tab):
    tab.box.fill("Hi")
    # Only the first bad one is named, and each of these comes before the last.
    for label, value, cause in [("Tools", "[1]", "Tool 1"), ("JSON Schema", "{", "not JSON"), ("Top p", "2", "0 to 1")]:
        tab.set({label: value})
        tab.box.press("Enter")
        expect(tab.notice).to_contain_text(re.compile(f"{label}.*{cause}"))
    expect(tab.box).to_have_value("Hi")
    assert tab.sent == []


def test_a_reply_follows_the_schema(tab):
    tab.set({"JSON Schema": "\ufeff" + json.dumps(CITY, indent=2).replace("\n", "\r\n")})
    assert json.loads(tab.copy(tab.ask("Where?"))) == {"city": "Oslo"}


def test_reasoning_is_folded(tab):
    reply = tab.ask("Hi", "<think>Let me **see**.</think>Hello.")
    expect(text_of(reply)).to_have_text("Hello.")
    expect(reply.get_by_text("Let me")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.locator("details strong")).to_have_text("see")


def test_a_tool_is_called_and_its_result_goes_back(tab):
    tab.set({"Tools": json.dumps([{"name": "weather", "parameters": CITY}]), "Tool choice": "Required"})
    reply = tab.finished(tab.send("Weather?", {"parallel_tool_calls": False}))
    expect(reply.locator(".call")).to_contain_text(re.compile(r'Calls weather.*"city".*"Oslo"', re.DOTALL))
    tab.set({"Tool choice": "None"})
    tab.added = saying("It rains.")
    tab.page.get_by_label("Result of weather").fill("Rain")
    tab.reload()
    tab.button("Send results").click()
    expect(text_of(tab.replies.nth(1))).to_have_text("It rains.")
    _, called, result = tab.sent[1]["messages"]
    assert result == {"role": "tool", "content": "Rain", "tool_call_id": called["tool_calls"][0]["id"]}


def test_stop_ends_the_request_and_keeps_the_text(tab, server):
    server.wait_until_idle()
    aborted = server.metric("request_success_total", "abort")
    reply = tab.send("Go on", ENDLESS)
    expect(reply).to_contain_text("tokens/s")
    tab.button("Stop").click()
    expect(reply).to_contain_text(re.compile("mill mill.*Stopped.*tokens/s", re.DOTALL))
    server.wait_until_idle()
    assert server.metric("request_success_total", "abort") == aborted + 1


def test_edit_and_regenerate_keep_the_earlier_versions(tab):
    tab.ask("One", "First")
    tab.added = saying("Second")
    tab.button("Regenerate").click()
    expect(tab.replies).to_contain_text([re.compile("Second.*2/2")])
    assert tab.sent[0]["seed"] != tab.sent[1]["seed"] and contents(tab.sent[1]) == ["One"]

    tab.added = saying("Third")
    tab.button("Edit", tab.questions).click()
    tab.page.get_by_label("Edited message").fill("Two")
    tab.button("Save and send").click()
    expect(text_of(tab.finished(tab.replies.filter(has_text="Third")))).to_have_text("Third")
    assert contents(tab.sent[2]) == ["Two"]

    tab.button("Previous version", tab.questions).click()
    expect(text_of(tab.replies)).to_have_text("Second")
    tab.button("Previous version", tab.replies).click()
    expect(text_of(tab.replies)).to_have_text("First")
    tab.button("Edit", tab.replies).click()
    tab.page.get_by_label("Edited message").fill("Mine")
    tab.button("Save").click()
    expect(tab.replies).to_contain_text([re.compile("Mine.*3/3.*Edited")])
    tab.ask("Next", "Done")
    assert contents(tab.sent[3]) == ["One", "Mine", "Next"]


def test_copied_code_gives_the_same_reply_and_holds_no_key(visit, serve_tiny, tmp_path):
    with serve_tiny("--api-key", "s3cret") as server:
        tab = visit(server.url)
        tab.page.get_by_label("Key", exact=True).fill("s3cret")
        tab.button("Connect").click()
        expect(tab.page.locator(".badge")).to_have_text("Ready")
        tab.set({"System prompt": AWKWARD, "Max tokens": "8", "Top k": "5", "Attention": "Dense"})
        tab.ask(AWKWARD)
        curl, python = (tab.code(language, tab.button("Request as code")) for language in ["curl", "Python"])
        exported = tab.export().decode()
        assert "s3cret" not in curl + python + exported and not re.search("[\x1b\x9b\u202e]", curl + python)

        def run(*command):
            environment = os.environ | {"TOKMILL_API_KEY": "s3cret"}
            return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True).stdout

        events = [json.loads(data) for data in re.findall(rb"^data: ({.*)", run("sh", "-c", curl), re.MULTILINE)]
        streamed = "".join(choice["delta"].get("content", "") for event in events for choice in event["choices"])
        shown = json.loads(exported)["conversations"][0]["messages"][1]["content"]
        assert shown and streamed == shown == run(sys.executable, "-c", python).decode()
        assert list(tmp_path.iterdir()) == []
