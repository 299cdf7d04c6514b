"""Calling `ar` in this process gives what a real process gives, and leaves nothing behind."""

import logging
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.cli.command import agent, ar, ar_process

MESSY = """
import logging, os, signal
from apps.replies import HELLO
from purra import Agent
from purra.testing import ScriptedModel

logging.basicConfig(level="DEBUG")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.environ["LEFT_BEHIND"] = "1"
os.chdir("apps")
agent = Agent(ScriptedModel([HELLO]))
"""


def process_state() -> list[object]:
    loggers = map(logging.getLogger, ("", "purra", "purra.faas.client"))
    return [
        *(os.getcwd(), dict(os.environ), os.fstat(0).st_ino),
        *(list(sys.path), list(sys.argv), sys.stdout, sys.stderr, sys.excepthook),
        *(sys.modules.get(name) for name in ("bot", "apps", "apps.replies", "tests.cli.command")),
        *((logger.level, list(logger.handlers)) for logger in loggers),
        logging.lastResort,
        *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGWINCH)),
    ]


def test_nothing_is_left_behind() -> None:
    Path("apps").mkdir()
    Path("apps/replies.py").write_text("HELLO = 'Hello.'")
    Path("bot.py").write_text(MESSY)
    before = process_state()
    assert ar("-v", "run", "bot:agent", stdin="hi\n", MORE="1").stdout == "Hello.\n"
    assert process_state() == before


@pytest.mark.parametrize("arguments", [["run", agent("forecaster")], ["run"], ["run", "a:b", "hi"]])
@pytest.mark.slow
def test_a_real_process_gives_the_same(arguments: list[str]) -> None:
    here, there = (run(*arguments, stdin="Weather?\n") for run in (ar, ar_process))
    assert vars(here) == vars(there)
