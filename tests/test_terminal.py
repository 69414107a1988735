"""`tokmill chat` in a terminal."""

import contextlib
import os
import pty
import re
import select
import subprocess
import termios

from conftest import BINARY, SMOLLM

DIM, PLAIN = "\x1b[2m", "\x1b[0m"
SPEED = r"(\d+) tokens, [\d.]+ tokens/s, first after \d+ ms, (\d+) of (\d+) prompt tokens cached"
# The editor turns bracketed paste on when it is ready for a line.
READY = r"\x1b\[\?2004h"


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, b""

    def type(self, *lines):
        for line in lines:
            self.expect(READY)
            os.write(self.descriptor, f"{line}\r".encode())

    def expect(self, pattern):
        while not (match := re.search(pattern.encode(), self.unread)):
            assert select.select([self.descriptor], [], [], 120)[0], self.unread
            self.unread += os.read(self.descriptor, 4096)
        self.unread = self.unread[match.end() :]
        return match


@contextlib.contextmanager
def chat(*flags):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    # setsid makes it the process's own terminal, so that Ctrl-C becomes a signal.
    command = ["setsid", "--ctty", BINARY, "chat", "--temperature", "0", *flags]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    try:
        terminal = Terminal(ours)
        yield terminal
        terminal.type("/exit")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_several_lines_are_one_message_and_a_reply_has_its_speed(smollm):
    messages = [{"role": "user", "content": "Count to ten:\n\n  one, two"}]
    expected = smollm.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=4)
    with chat("--url", smollm.url, "--max-tokens", "4") as terminal:
        terminal.type("/help")
        terminal.expect("/reset +Start")
        for lines in [
            ["Count to ten:\\", "\\", "  one, two"],
            ['"""', "Count to ten:", "", "  one, two", '"""'],
            ["\x1b[200~Count to ten:\r\r  one, two\x1b[201~"],
        ]:
            terminal.type(*lines)
            terminal.expect(re.escape(expected["choices"][0]["message"]["content"].replace("\n", "\r\n")))
            tokens, cached, prompt = map(int, terminal.expect(SPEED).groups())
            assert (tokens, prompt) == (4, expected["usage"]["prompt_tokens"]) and cached == (prompt - 1) // 16 * 16
            terminal.type("/reset")


def test_ctrl_c_stops_the_reply_on_the_server_too(smollm):
    aborted = smollm.metric("request_success_total", "abort")
    with chat("--url", smollm.url) as terminal:
        terminal.type("Write a very long story about a miller.")
        terminal.expect(r"\x1b\[\?2004l[^$]*?( \w+){4}")
        os.write(terminal.descriptor, b"\x03")
        terminal.expect(SPEED)
        smollm.wait_until_idle()
    assert smollm.metric("request_success_total", "abort") == aborted + 1


def test_reasoning_is_dimmed(smollm):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}<think>{% endif %}"
    flags = ["--chat-template", template, "--reasoning-parser", "qwen3", "--max-tokens", "4", "--platform", "cpu"]
    with chat(SMOLLM, *flags, "--max-model-len", "256") as terminal:
        terminal.type("Hello")
        terminal.expect(f"({re.escape(DIM)}[^\x1b]+{re.escape(PLAIN)}){{2,}}\r\n\r\n")
        assert int(terminal.expect(SPEED)[1]) == 4
