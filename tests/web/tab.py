"""A tab with the page in it, and what a user does there."""

import json
from urllib.parse import urlsplit

from playwright.sync_api import expect

PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


def repeating(text):
    """A reply that goes on for minutes, unless it is stopped."""
    return {"structured_outputs": {"regex": f"({text})+"}, "min_tokens": 60_000}


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


ENDLESS = repeating("mill ")


class Tab:
    def __init__(self, context, url, faults=None):
        self.context, self.page = context, context.new_page()
        self.faults = [] if faults is None else faults
        self.requests = []
        # The page's chat requests as it sent them, and the fields that are added on their way to the server.
        self.sent, self.added = [], {}
        self.host = urlsplit(url).netloc
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._note_message)
        self.page.on("request", self._note_request)
        self.page.route("**/v1/chat/completions", self._steer)
        self.page.goto(url)
        expect(self.page.locator(".badge")).not_to_have_text("Connecting")
        self.box = self.page.get_by_role("textbox", name="Message", exact=True)
        self.replies = self.page.get_by_role("article", name="Reply")
        self.questions = self.page.get_by_role("article", name="You")
        self.titles = self.page.locator(".conversations a")
        self.notice = self.page.locator(".notice")

    def _note_message(self, message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            self.faults.append(message.text)

    def _note_request(self, request):
        if not request.url.startswith(("data:", "blob:")):
            self.requests.append(request.url)
            if urlsplit(request.url).netloc != self.host:
                self.faults.append(f"fetched {request.url}")

    def _steer(self, route):
        self.sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.sent[-1] | self.added))

    def another(self):
        """A second tab of the same browser, at the same address."""
        return Tab(self.context, self.page.url, self.faults)

    def wait_until_stored(self):
        """Transactions run in order, so an empty one waits for those that have begun."""
        self.page.evaluate("import('./web/chat/database.js').then(database => database.write([]))")

    def reload(self):
        self.wait_until_stored()
        self.page.reload()

    def wait_for(self, expression):
        """Its value, once that is true. Playwright's own wait needs `eval`, which the page forbids."""
        return self.page.evaluate(f"""async () => {{
            for (let tries = 0; tries < 2000; tries++) {{
                const value = await ({expression});
                if (value) return value;
                await new Promise(resolve => setTimeout(resolve, 30));
            }}
            throw new Error("timed out");
        }}""")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True).last

    def go(self, view):
        self.page.get_by_role("navigation").get_by_role("link", name=view).click()
        return self.page.get_by_role("region", name=view, exact=True)

    def send(self, text, added=None):
        self.added = added or {}
        count = self.replies.count()
        self.box.fill(text)
        self.button("Send").click()
        expect(self.replies).to_have_count(count + 1)
        return self.replies.last

    def ask(self, text, reply=None):
        """Sends a message, and waits for the whole reply."""
        return self.finished(self.send(text, reply and saying(reply)))

    def finished(self, reply):
        expect(reply).to_have_attribute("aria-busy", "false", timeout=120_000)
        return reply

    def set(self, values):
        self.button("Settings").click()
        panel = self.page.get_by_role("dialog", name="Settings")
        set_fields(panel, values)
        self.button("Close settings").click()

    def choose_file(self, button, name, contents, kind="application/json"):
        with self.page.expect_file_chooser() as chooser:
            self.button(button).click()
        chooser.value.set_files({"name": name, "mimeType": kind, "buffer": contents})

    def export(self, button="Export all"):
        with self.page.expect_download() as download:
            self.button(button).click()
        return download.value.path().read_bytes()

    def copy(self, within):
        self.page.evaluate("navigator.clipboard.writeText('')")
        self.button("Copy", within).click()
        return self.wait_for("navigator.clipboard.readText()")

    def code(self, language, opener):
        opener.click()
        dialog = self.page.get_by_role("dialog", name="Request as code")
        self.button(language, dialog).click()
        code = self.copy(dialog)
        self.page.keyboard.press("Escape")
        return code


def set_fields(form, values):
    for label, value in values.items():
        field = form.get_by_label(label, exact=True)
        if not field.is_visible():
            form.locator("details", has=form.page.get_by_label(label, exact=True)).locator("summary").click()
        if field.evaluate("field => field.tagName") == "SELECT":
            field.select_option(label=value)
        else:
            field.fill(value)


def text_of(reply):
    return reply.locator(".body > .markdown")
