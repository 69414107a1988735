"""Conversations are kept, and none is lost."""

import json
import re
from pathlib import Path

from playwright.sync_api import expect

from .tab import ENDLESS, text_of

# Every release must read it.
VERSION_1 = (Path(__file__).parent / "conversations-v1.json").read_text()


def import_file(tab, contents):
    tab.choose_file("Import", "saved.json", contents)


def test_messages_settings_and_drafts_survive_a_reload(tab):
    tab.set({"System prompt": "Be brief."})
    tab.ask("Hi", "Hello")
    tab.box.fill("Half a thou")
    tab.button("Edit", tab.questions).click()
    editor = tab.page.get_by_label("Edited message")
    editor.fill("Good mor")
    tab.reload()
    expect(text_of(tab.replies)).to_have_text("Hello")
    expect(tab.box).to_have_value("Half a thou")
    expect(editor).to_have_value("Good mor")
    tab.button("Cancel").click()
    tab.reload()
    expect(tab.questions).to_have_text("Hi")
    tab.ask("More", "Yes")
    assert [message["content"] for message in tab.sent[1]["messages"]] == ["Be brief.", "Hi", "Hello", "More"]


def test_a_reload_in_a_reply_keeps_what_had_come(tab):
    reply = tab.send("Go on", ENDLESS)
    expect(reply).to_contain_text("mill " * 20)
    seen = text_of(reply).inner_text()
    tab.reload()
    expect(text_of(tab.replies)).to_contain_text(seen)
    expect(tab.replies.locator(".ending, .problem")).to_be_visible()


def test_a_reply_goes_on_while_another_conversation_is_open(tab):
    tab.send("Long", ENDLESS)
    tab.button("New conversation").click()
    expect(tab.replies).to_have_count(0)
    tab.ask("Short", "Yes")
    tab.titles.filter(has_text="Long").click()
    expect(tab.replies).to_contain_text(["mill mill"])
    expect(tab.button("Stop")).to_be_visible()


def test_two_tabs_that_write_to_one_conversation_lose_nothing(tab):
    tab.ask("Hi", "Hello")
    other = tab.another()
    expect(other.replies).to_have_count(1)
    expect(tab.send("From one", ENDLESS)).to_contain_text("mill")
    expect(other.replies).to_have_count(2)
    other.ask("From two", "Both")
    tab.button("Stop").click()
    tab.finished(tab.replies.nth(1))
    tab.wait_until_stored()
    other.page.reload()
    expect(other.questions).to_have_text(["Hi", "From one", "From two"])
    expect(other.replies).to_contain_text(["Hello", "Stopped", "Both"])

    other.button("Delete").click()
    other.button("Delete").click()
    expect(tab.titles).to_have_count(0)
    expect(tab.replies).to_have_count(0)


def test_rename_search_and_delete(tab):
    tab.ask("Apples", "Yes")
    tab.button("New conversation").click()
    expect(tab.replies).to_have_count(0)
    tab.ask("Pears", "No")
    tab.button("Rename").click()
    tab.page.get_by_label("Title", exact=True).fill("<b>Plums</b>")
    tab.page.keyboard.press("Enter")
    expect(tab.titles).to_have_text(["<b>Plums</b>", "Apples"])
    tab.page.get_by_label("Search titles").fill("plum")
    expect(tab.titles).to_have_count(1)
    tab.button("Delete").click()
    tab.button("Delete").click()
    tab.reload()
    expect(tab.titles).to_have_text(["Apples"])


def test_a_full_storage_is_reported_and_caught_up_with(tab, server):
    devtools = tab.context.new_cdp_session(tab.page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    tab.ask("Hi", "Hello")
    warning = tab.page.locator(".unsaved")
    expect(warning).to_contain_text("storage is full")
    assert b"Hello" in tab.export("Export this one")

    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    tab.ask("Again", "Yes")
    expect(warning).to_be_hidden()
    tab.reload()
    expect(text_of(tab.replies)).to_have_text(["Hello", "Yes"])


def test_an_export_opens_in_another_browser(tab, visit, server):
    tab.set({"Top k": "3"})
    tab.ask("Héllo 😀", "<think>Hm</think>Hi")
    exported, other = tab.export(), visit(server.url)
    import_file(other, exported)
    other.titles.click()
    expect(text_of(other.replies)).to_have_text("Hi")
    assert json.loads(other.export()) == json.loads(exported)
    import_file(tab, exported)
    expect(tab.notice).to_have_text("Imported 0 conversations; 1 already here")


def test_version_1_is_read_as_editors_save_it_and_never_replaces_a_message(tab):
    import_file(tab, VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"))
    expect(tab.titles).to_have_text(["Weather in Tromsø"])
    assert json.loads(tab.export())["conversations"] == json.loads(VERSION_1)["conversations"]
    import_file(tab, VERSION_1.replace("It rains", "It snows").replace("Tromsø?", "Oslo?").encode())
    expect(tab.titles).to_have_count(2)
    for suffix, city, text in [("", "Tromsø", "It rains."), (" (imported)", "Oslo", "It snows.")]:
        tab.page.get_by_role("link", name=f"Weather in Tromsø{suffix}", exact=True).click()
        expect(tab.questions).to_have_text(f"Weather in {city}?")
        expect(text_of(tab.replies.last)).to_have_text(text)


def test_a_bad_file_is_refused_whole_with_its_cause(tab):
    for contents, cause in [
        (VERSION_1.encode("utf-16"), "not UTF-8"),
        (VERSION_1[:200].encode(), "not JSON"),
        (VERSION_1.encode("cp1252"), "not UTF-8"),
        (b"[]", "not a file that this page exported"),
        (VERSION_1.replace('"version": 1', '"version": 2').encode(), "upgrade tokmill"),
        (VERSION_1.replace('"Rain"', "7").encode(), "messages[2].content must be a string"),
        (VERSION_1.replace('"parent": null', '"parent": "d"').encode(), "messages[0].parent names no earlier"),
        (re.sub('"data:[^"]*', '"/version', VERSION_1).encode(), "pictures[0] must be a picture in a data URL"),
    ]:
        import_file(tab, contents)
        expect(tab.notice).to_contain_text(cause)
    tab.reload()
    expect(tab.button("Export all")).to_be_disabled()
