"""Keys, proxies, keyboards and phones, and a server that is gone, asleep or refuses."""

import contextlib
import http.client
import http.server
import itertools
import re
import threading

import pytest
from playwright.sync_api import expect

from .tab import ENDLESS, PHONE, saying, text_of

PREFIX = "/team/llm"


@contextlib.contextmanager
def proxy(server):
    """It serves the server under PREFIX, and nothing else."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(PREFIX):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
                connection.request(self.command, self.path.removeprefix(PREFIX) or "/", body, dict(self.headers))
                reply = connection.getresponse()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(reply.read())

        do_GET = do_POST = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}{PREFIX}"
        finally:
            listener.shutdown()


@pytest.mark.parametrize("ending", ["/", ""])
def test_the_page_works_under_a_proxys_prefix(visit, server, ending):
    with proxy(server) as url:
        tab = visit(url + ending)
        expect(text_of(tab.ask("Hi", "Hello"))).to_have_text("Hello")
        assert f"'{url}/v1/chat/completions'" in tab.code("curl", tab.button("Request as code"))
        expect(tab.go("Engine").get_by_text("on average").first).to_be_visible()
        expect(tab.go("API").locator("summary").first).to_be_visible()
    assert all(request.startswith(url) for request in tab.requests if ending)


def test_a_name_that_the_server_does_not_trust_is_told_what_allows_it(visit, launch, server):
    with launch("--host-resolver-rules=MAP llm.test 127.0.0.1") as browser:
        tab = visit(f"http://llm.test:{server.port}", browser)
        reply = tab.ask("Hi")
        expect(reply).to_contain_text(f"""--allowed-origins '["http://llm.test:{server.port}"]'""")
        # Plain HTTP has no `navigator.clipboard`.
        tab.button("Copy text", tab.questions).click()
        tab.box.press("Control+v")
        expect(tab.box).to_have_value("Hi")


def test_the_key_is_asked_for_and_kept_only_on_request(visit, serve_tiny):
    with serve_tiny("--api-key", "clé") as server:
        tab = visit(server.url)

        def enter(tab, key):
            tab.page.get_by_label("Key", exact=True).fill(key)
            tab.page.keyboard.press("Enter")

        enter(tab, "wrong")
        expect(tab.page.get_by_role("dialog", name="API key")).to_contain_text("does not accept")
        enter(tab, " clé ")
        expect(text_of(tab.ask("Hi", "Hello"))).to_have_text("Hello")
        tab.page.reload()
        expect(tab.page.locator(".badge")).to_have_text("Ready")

        other = tab.another()
        other.page.get_by_label("Keep it in this browser").check()
        enter(other, "clé")
        expect(other.page.locator(".badge")).to_have_text("Ready")
        expect(tab.another().page.locator(".badge")).to_have_text("Ready")
        other.button("Change or forget the API key").click()
        enter(other, "")
        expect(tab.another().page.locator(".badge")).to_have_text("Needs a key")


def test_a_server_that_sleeps_dies_and_returns(visit, serve_tiny):
    with serve_tiny() as server:
        server.model = "tiny"
        tab = visit(server.url)
        banner = tab.page.locator(".banner")
        tab.page.request.post(f"{server.url}/sleep")
        expect(banner).to_contain_text("/wake_up")
        expect(tab.ask("Hi")).to_contain_text("/wake_up")
        tab.page.request.post(f"{server.url}/wake_up")
        expect(banner).to_be_hidden()
        tab.added = ENDLESS
        tab.button("Try again").click()
        expect(tab.replies).to_contain_text(["mill mill"])
        server.kill()
        expect(tab.replies).to_contain_text([re.compile("mill mill.*The connection broke", re.DOTALL)])
        expect(banner).to_contain_text("tokmill serve is still running")
    with serve_tiny("--port", server.port):
        expect(banner).to_be_hidden()
        tab.added = saying("Back")
        tab.button("Try again").click()
        expect(tab.replies).to_contain_text([re.compile("Back.*2/2")])


def test_a_refusal_is_shown_with_its_cause_and_roles_still_alternate(tab):
    reply = tab.finished(tab.send("One", {"messages": [{"role": "user", "content": "mill " * 70_000}]}))
    expect(reply).to_contain_text(re.compile("maximum context length.*start a new conversation"))
    tab.ask("Two", "Yes")
    assert tab.sent[1]["messages"] == [{"role": "user", "content": "One\n\nTwo"}]


def test_everything_is_reached_by_keyboard(tab):
    keyboard = tab.page.keyboard

    def reach(target, key="Tab"):
        for _ in range(40):
            if target.evaluate("it => it === document.activeElement"):
                return keyboard.press("Enter")
            keyboard.press(key)
        raise AssertionError(f"{target} has no focus")

    expect(tab.box).to_be_focused()
    tab.added = ENDLESS
    for key in ["a", "Shift+Enter", "b", "Enter"]:
        keyboard.press(key)
    expect(tab.replies).to_contain_text(["mill"])
    # These keys belong to an input method.
    tab.box.fill("にほ")
    for key, mark in itertools.product(["Enter", "Escape"], [{"isComposing": True}, {"keyCode": 229}]):
        event = "(box, fields) => box.dispatchEvent(new KeyboardEvent('keydown', fields))"
        assert tab.box.evaluate(event, {"key": key, "bubbles": True, "cancelable": True} | mark)
    expect(tab.replies).to_contain_text(["mill " * (text_of(tab.replies).inner_text().count("mill") + 20)])
    keyboard.press("Escape")
    expect(tab.replies).to_contain_text(["Stopped"])
    assert tab.sent[0]["messages"] == [{"role": "user", "content": "a\nb"}]
    tab.added = saying("Again")
    reach(tab.button("Regenerate"), "Shift+Tab")
    expect(tab.replies).to_contain_text([re.compile("Again.*2/2")])
    reach(tab.button("Previous version"))
    expect(tab.button("Next version")).to_be_focused()
    reach(tab.button("Settings"), "Shift+Tab")
    expect(tab.page.get_by_label("System prompt").first).to_be_visible()
    reach(tab.page.get_by_role("link", name="Inspect"), "Shift+Tab")
    reach(tab.page.get_by_role("button", name="Run", include_hidden=True))
    expect(tab.page.get_by_role("listbox").first).to_be_visible()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_fits_a_phone_in_both_themes(visit, server, scheme):
    tab = visit(server.url, color_scheme=scheme, **PHONE)
    wide = "w" * 120
    tab.ask(wide, f"{wide}\n\n```\n{wide}\n```\n\n| a | b |\n|-|-|\n| {wide} | c |")
    for name in ["Chat", "Inspect", "Engine", "API"]:
        expect(tab.go(name)).to_be_visible()
        overflowing = tab.page.locator("html, .top, .page, .scroller").evaluate_all(
            "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.className)"
        )
        assert overflowing == [], name
    tab.go("Chat")
    tab.button("Conversations").tap()
    tab.titles.tap()
    expect(tab.titles).to_be_hidden()

    def is_dark():
        return int(re.search(r"\d+", tab.page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert is_dark() == (scheme == "dark")
    tab.button("Switch between light and dark").tap()
    tab.page.reload()
    assert is_dark() == (scheme == "light")
