"""`ar exec`, `ar serve` and the handler together, with a scripted model."""

import json
from pathlib import Path

import pytest

from tests.cli.command import ar, started, stored_runs
from tests.cli.serving import URN, serving

pytestmark = pytest.mark.slow

FUNCTION = r'''
import asyncio, os
import purra.faas
from purra import Agent, ModelError, Retries, SqliteRepository, tool
from purra.testing import ScriptedModel, call
from purra.tools import ask_user

@tool(policy="confirm")
def pay(order: str) -> str:
    """Pay."""
    return f"已付 {order}"

async def hold():
    while not os.path.exists("go"):
        await asyncio.sleep(0.02)

SCRIPT = {
    "pay": call("pay", order="茶壶"),
    "ask": call("ask_user", question="哪个城市?"),
    "fail": ModelError("quota_exceeded", "没钱."),
    "slow": "slowly",
    "busy": ModelError("rate_limited", "Later.", retryable=True, retry_after=3600),
}

def reply(request):
    if request.purpose == "presentation":
        draft = request.messages[-2].text
        return ["start\n", hold, "end"] if draft == "slowly" else draft
    return SCRIPT.get(text := request.messages[-1].text, f"said\n\n{text}")

runs = SqliteRepository("runs.db")
handler = purra.faas.handler(
    Agent(
        ScriptedModel(reply),
        tools=[pay, ask_user],
        repository=runs,
        lease_s=2,
        retries=Retries(patience_s=7200),
    )
)
'''


def chat(server):
    target = "--agent", URN, "--server", server.address
    return "exec", *target, "--session-ctx", "会话", "--output", "text"


def test_a_conversation_with_an_approval_a_question_and_a_failure(server):
    Path("demo.py").write_text(FUNCTION)
    server.deploy()
    done = ar(*chat(server), stdin="pay\nwell?\n/approve\nask\n北京\nfail\n你好\n")
    assert done.returncode == 1
    assert done.stdout == "said\n\n已付 茶壶\nsaid\n\n北京\nsaid\n\n你好\n"
    assert "The message was not taken. pay needs approval" in done.stderr
    assert "The agent asks: 哪个城市?\n" in done.stderr
    assert done.stderr.count("哪个城市") == 1
    assert done.stderr.count("没钱") == 1


def test_a_sleeping_run_frees_the_call_and_says_until_when(server):
    Path("demo.py").write_text(FUNCTION)
    server.deploy()
    done = ar(*chat(server), stdin="busy\n/cancel\n")
    asleep, notice, canceled = done.stderr.splitlines()
    assert asleep.startswith("[model] asleep until ") and asleep.endswith("after rate_limited")
    assert ("Send /wait" in notice, canceled) == (True, "The Run was canceled.")
    assert (done.returncode, done.stdout) == (0, "")


def test_a_run_cut_off_in_a_model_call_is_finished_before_the_next_message(tmp_path):
    Path("demo.py").write_text(FUNCTION)
    with serving(tmp_path) as server:
        server.deploy()
        with started(*chat(server), "--args", json.dumps({"message": "slow"})) as first:
            assert first.stdout.readline() == "start\n"
            server.process.kill()
            assert first.wait() == 3
    Path("go").touch()
    with serving(tmp_path) as server:
        done = ar(*chat(server), stdin="next\n")
    assert done.returncode == 0
    assert done.stdout.endswith("start\nend\nsaid\n\nnext\n")
    assert [run.status for run in stored_runs()] == ["completed"] * 2
