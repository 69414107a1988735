"""Inspect, Engine and the API reference."""

import json
import math
import re
import subprocess
import sys

from playwright.sync_api import expect

from .tab import ENDLESS, set_fields, text_of


def region(within, name):
    return within.get_by_role("region", name=name, exact=True)


def whole_reply(server, request):
    """The choice that the server gives one of the page's requests when it is sent again."""
    return server.post("/v1/chat/completions", **request | {"stream": False, "stream_options": None})["choices"][0]


def test_dense_and_sparse_are_marked_where_they_first_differ(tab, server):
    view = tab.go("Inspect")
    view.get_by_label("Prompt", exact=True).fill("The sails turn the stones. " * 20)
    for side in "AB":
        set_fields(region(view, f"Settings of {side}"), {"Max tokens": "30"})
    tab.button("Run").click()
    replies = [tab.finished(region(view, f"Reply of {side}")) for side in "AB"]

    requests = sorted(tab.sent, key=lambda request: bool(request["sparse"]))
    assert [request["sparse"] for request in requests] == [False, {"policy": "quest", "top_k": 1}]
    choices = [whole_reply(server, request) for request in requests]
    first = [a == b for a, b in zip(*(choice["token_ids"] for choice in choices), strict=True)].index(False)
    expect(view.get_by_role("status")).to_have_text(f"The replies first differ at token {first + 1}.")
    for reply, choice in zip(replies, choices, strict=True):
        expect(reply.locator(".differs")).to_have_count(1)
        expect(reply.get_by_role("option").nth(first)).to_have_class(re.compile("differs"))
        expect(reply.locator("caption")).to_have_text(f"Token {first + 1}, id {choice['token_ids'][first]}")

    set_fields(region(view, "Settings of B"), {"Attention": "Dense"})
    tab.button("Run").click()
    expect(view.get_by_role("status")).to_have_text("Both have the same 30 tokens, with the same probabilities.")


def test_a_reply_of_the_chat_is_inspected_with_the_probabilities_of_the_api(visit, smollm):
    tab = visit(smollm.url)
    tab.set({"Temperature": "1", "Max tokens": "12", "System prompt": "Answer in plain words."})
    tab.ask("Hello")
    said = text_of(tab.ask("Say something about wind.")).inner_text()
    tab.button("Inspect tokens").click()
    reply = tab.finished(region(tab.page, "Reply of A"))
    assert tab.sent[2] | tab.sent[1] == tab.sent[2] and said
    scores = whole_reply(smollm, tab.sent[2])["logprobs"]["content"]
    levels = [sum(math.exp(score["logprob"]) < least for least in [0.9, 0.5, 0.2, 0.05]) for score in scores]
    expect(reply.get_by_role("option")).to_have_class([f"token level-{level}" for level in levels])

    reply.get_by_role("listbox").press("ArrowRight")
    expect(reply.locator("caption")).to_contain_text("Token 2,")
    shown = [float(text) for text in reply.locator(".logprob").all_inner_texts()]
    assert shown[:8] == [round(each["logprob"], 3) for each in scores[1]["top_logprobs"]]
    assert float(reply.locator(".drawn .logprob").inner_text()) == round(scores[1]["logprob"], 3)


def test_the_charts_follow_the_engine(tab, server):
    tab.send("Go on", ENDLESS)
    view = tab.go("Engine")
    expect(region(view, "Queue").locator("b")).to_have_text(["1", "0"])
    for title in ["Generation", "Time between tokens", "KV in use"]:
        expect(region(view, title).locator("b")).to_have_text(re.compile("[1-9]"))
        expect(region(view, title).locator(".line")).to_have_attribute("d", re.compile("L"))
    server.post("/abort_requests")
    for _ in range(2):
        server.post("/v1/completions", prompt="mill " * 200, max_tokens=40, temperature=0, allowed_token_ids=[4000])
    expect(region(view, "Queue").locator("b")).to_have_text(["0", "0"])
    for title, names in {
        "Generation": ["generation_tokens_total"],
        "Cache hits": ["prefix_cache_hits_total", "prefix_cache_queries_total"],
        "Accepted drafts": ["spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"],
    }.items():
        totals = " of ".join(f"{server.metric(name):,.0f}" for name in names)
        expect(region(view, title).locator("small")).to_have_text(f"{totals} tokens in all")
    expect(region(view, "Time to first token").locator("b")).to_contain_text("s")
    expect(region(view, "Limits")).to_contain_text(re.compile("Context65,536 tokensKV pool131,072 tokens"))
    expect(region(view, "Model")).to_contain_text(json.loads(server.get("/info"))["text"]["device"])


def test_the_reference_has_every_route_and_examples_that_run(tab, server):
    paths = json.loads(server.get("/openapi.json"))["paths"]
    view = tab.go("API")
    routes = view.locator("summary code")
    expect(routes.first).to_have_text("/v1/chat/completions")
    assert set(routes.all_inner_texts()) == set(paths)

    def example(path, language):
        entry = view.locator("details", has=tab.page.get_by_text(path, exact=True))
        entry.locator("summary").click()
        tab.button(language, entry).click()
        return tab.copy(entry)

    for path, expected in [("/tokenize", b'"tokens"'), ("/v1/models/{name}", b'"root"'), ("/v1/messages", b'"usage"')]:
        assert expected in subprocess.check_output(["sh", "-c", example(path, "curl")])
    assert b'"choices"' in subprocess.check_output([sys.executable, "-c", example("/v1/completions", "Python")])
    expect(view.locator("dt", has_text="required")).to_contain_text(["prompt", "messages", "max_tokens"])
    view.get_by_role("searchbox").fill("model_path")
    expect(routes.filter(visible=True)).to_have_text(["/update_weights_from_disk"])
