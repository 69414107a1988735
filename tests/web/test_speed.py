"""The page's size, and how smoothly it draws a long reply. `pytest -s` prints the figures."""

import json
import statistics

import pytest
from playwright.sync_api import expect

from .tab import repeating, saying, text_of

SECTION = """## Step {0}

The **sails** of mill {0} turn a `shaft`, and the *gears* turn the [stones](https://mill.test/{0}) much faster.

1. Open the sluice.
   - Watch the wheel.
2. Pour the grain.

| Part | Turns |
|---|--:|
| Sails | {0} |

```python
def flour(grain):  # by weight
    return grain * 0.{0}
```

"""
REPLIES = {
    "mixed": "".join(map(SECTION.format, range(30))),
    "code": "```python\n" + "".join(f'total += grind("sack", {n})  # by weight\n' for n in range(220)) + "```\n\n",
    "table": "| Sack | Grain |\n|---|---|\n" + "".join(f"| {n} | some **fine** wheat |\n" for n in range(265)) + "\n",
}
# At 1,200 tokens/s.
TOKENS_PER_FRAME = 20
COUNT_FRAMES = """() => {
    window.frameTimes = [];
    const note = time => {
        if (document.querySelector("article[aria-busy=true] .markdown > *")) frameTimes.push(time);
        requestAnimationFrame(note);
    };
    requestAnimationFrame(note);
}"""


def test_the_page_is_under_300_kb(browser, server):
    with browser.new_context() as context:
        page, responses = context.new_page(), []
        page.on("response", lambda response: responses.append(response))
        page.goto(server.url)
        expect(page.locator(".badge")).to_have_text("Ready")
        sizes = [len(it.body()) for it in responses if it.request.resource_type != "fetch"]
    print(f"{len(sizes)} files, {sum(sizes)} bytes")
    assert len(sizes) > 10 and sum(sizes) < 300_000


@pytest.mark.parametrize("kind", REPLIES)
def test_a_reply_of_5000_tokens_streams_without_stutter(tab, browser, kind):
    """It is judged by the main thread's own time, since the server and other tests compete for the cores."""
    tab.page.evaluate(COUNT_FRAMES)
    tab.added = saying(REPLIES[kind] + "The end.")
    tab.box.fill("Go on")
    browser.start_tracing(page=tab.page, categories=["disabled-by-default-devtools.timeline", "devtools.timeline"])
    tab.box.press("Enter")
    # Playwright's own searches of the page would be the longest tasks.
    tab.page.evaluate("""() => new Promise(resolve => setInterval(
        () => document.querySelector("article[aria-busy=false]") && resolve(), 100))""")
    events = json.loads(browser.stop_tracing())["traceEvents"]

    [main] = {(event["pid"], event["tid"]) for event in events if event["name"] == "FireAnimationFrame"}
    tasks = [it.get("tdur", 0) / 1000 for it in events if it["name"] == "RunTask" and (it["pid"], it["tid"]) == main]
    times = tab.page.evaluate("frameTimes")
    gaps = [later - earlier for earlier, later in zip(times, times[1:], strict=False)]
    speed, tokens, *_ = tab.replies.locator(".stats span").all_inner_texts()
    print(
        f"{kind}: {tokens} at {speed}; {1000 / statistics.mean(gaps):.1f} frames/s, longest gap {max(gaps):.0f} ms; "
        f"work per frame {sum(tasks) / len(times):.1f} ms, longest task {max(tasks):.1f} ms"
    )
    count = int(tokens.split()[0].replace(",", ""))
    assert count >= 5000
    # A browser that waits for a core draws fewer frames, and one of them may have to catch up with many tokens.
    frames = max(len(times), count / TOKENS_PER_FRAME)
    assert sum(tasks) / frames < 1000 / 60
    assert sum(task > 50 for task in tasks) < frames / 50
    expect(text_of(tab.replies).get_by_text("The end.")).to_be_in_viewport()


def test_a_growing_reply_leaves_the_scroll_position_and_the_selection_alone(tab):
    reply = tab.send("Go on", repeating("## Step\n\nThe sails turn a shaft, and the gears turn the stones.\n\n"))
    expect(reply.locator("h4").nth(20)).to_be_attached()
    reply.hover(position={"x": 0, "y": 0}, force=True)
    tab.page.get_by_role("region", name="Conversation", exact=True).press("Home")
    heading = reply.locator("h4").first
    expect(heading).to_be_in_viewport()
    heading.select_text()
    expect(reply.locator("h4").nth(reply.locator("h4").count() + 2)).to_be_attached()
    expect(heading).to_be_in_viewport()
    assert tab.page.evaluate("getSelection().toString()").strip() == "Step"
    tab.button("Go to the end").click()
    expect(heading).not_to_be_in_viewport()
