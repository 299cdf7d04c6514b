"""Follows docs/tutorial.md in an empty folder, on a terminal, as a reader would.

The words after a code block's language say what to do with it. GitHub does not show them.

    python title="NAME"   save it as that file; the same for json
    sh                    run it, and expect exit code 0
    sh exit=N             run it, and expect exit code N
    sh background         leave it running, as in another terminal
    sh manual             skip it, since it installs something or needs a person

A `text` block is the output of the block before it. There, `...` matches any text in a line, and a
line of `...` alone matches any number of lines.
"""

import html
import os
import re
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.api.test_docs import Block, blocks_of
from tests.cli.command import PATIENCE_S
from tests.cli.terminal import Terminal

ADDRESS = re.compile(r"127\.0\.0\.1:\d+")


def assert_shows(screen: str, expected: str) -> None:
    pattern = ""
    for line in expected.splitlines():
        words = (re.escape(word).replace(r"\.\.\.", ".*") for word in line.split())
        pattern += r"(.*\n)*" if line == "..." else " +".join(words) + r"\n"
    assert re.fullmatch(pattern, screen), f"The page has:\n{expected}\nThe terminal has:\n{screen}"


def approve_in_the_inbox(link: str) -> None:
    """Send what the browser sends when the reader clicks Approve."""
    with httpx.Client(
        base_url=link.partition("?")[0], trust_env=False, timeout=PATIENCE_S
    ) as browser:
        browser.headers["Purra-Key"] = browser.get(link).headers["location"].partition("=")[2]
        inbox = browser.get("/inbox").text
        form = re.search(r'action="/act/decide"(.*?)>Approve</button>', inbox, re.DOTALL)[1]
        fields = re.findall(r'name="(\w+)" value="([^"]*)"', form)
        values = {name: html.unescape(value) for name, value in fields}
        browser.post("/act/decide", json=values).raise_for_status()


class Reader:
    """Carries out blocks in order. Each server gets a free port in place of the page's."""

    def __init__(self, stack: ExitStack) -> None:
        self.servers: list[Terminal] = []
        self._stack = stack
        self._exports = ""
        self._addresses: dict[str, str] = {}

    def follow(self, block: Block) -> None:
        if block.title:
            Path(block.title).write_text(block.source, "utf-8")
        elif block.options == "background":
            self._start(block)
        elif block.options != "manual":
            assert block.language == "sh", f"No test runs this block:\n{block.source}"
            self._run(block)

    def _run(self, block: Block) -> None:
        commands = self._with_real_ports(block.source)
        # The last `exit` keeps the shell alive, so that it reports a kill as 128 + the signal.
        with Terminal("sh", "-ec", f"{self._exports}{commands}exit") as terminal:
            code = terminal.exit_code()
        assert code == int(block.options.removeprefix("exit=") or 0), terminal.screen
        if block.output is not None:
            assert_shows(terminal.screen, block.output)
        self._exports += "".join(re.findall(r"^export .*\n", commands, re.MULTILINE))

    def _start(self, block: Block) -> None:
        command = f"exec {block.source.strip()} --port 0"
        terminal = self._stack.enter_context(Terminal("sh", "-c", command))
        self.servers.append(terminal)
        terminal.expect("\n")
        line = terminal.screen.partition("\n")[0]
        assert ADDRESS.search(line), terminal.screen
        self._addresses[ADDRESS.search(block.output)[0]] = ADDRESS.search(line)[0]
        assert_shows(f"{line}\n", self._with_real_ports(block.output))
        if block.source.startswith("ar ui"):
            approve_in_the_inbox(line)

    def _with_real_ports(self, text: str) -> str:
        return ADDRESS.sub(lambda found: self._addresses[found[0]], text)


@pytest.mark.slow
def test_the_tutorial_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*os.environ]:
        if name.startswith(("PURRA_", "YR_")) or name in ("CRASH", "PYTHONPATH"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("TERM", "dumb")

    with ExitStack() as stack:
        reader = Reader(stack)
        for block in blocks_of("docs/tutorial.md"):
            reader.follow(block)
        for server in reader.servers:
            server.type("\x03")
        assert {server.exit_code() for server in reader.servers} <= {0, 130}

    payments = Path("payments.txt").read_text().splitlines()
    assert [line.split()[0] for line in payments] == ["A1", "A2", "A3", "A4"]
