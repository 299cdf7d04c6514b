"""The shortest support agent, run as its docstring says: each command is a new process."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

from examples import refund
from purra import MemoryRepository
from purra.testing import ScriptedModel, call, crash_points
from tests.models.provider import DONE, HELLO, Provider, delta, fragment, usage

COUNTS = usage(prompt_tokens=9, completion_tokens=3)
CALL = fragment(0, "c1", "refund_order", '{"order_id": "A17"}') + delta("tool_calls")


@pytest.mark.parametrize(("decision", "payments"), [("approve", 1), ("reject", 0)])
@pytest.mark.slow
async def test_a_new_process_decides_and_finishes(decision, payments, tmp_path):
    async def command(*words):
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, refund.__file__, *words],
            cwd=tmp_path,
            env=os.environ | {"PURRA_MODEL": "openai:m", "OPENAI_BASE_URL": provider.url},
            stdout=asyncio.subprocess.PIPE,
        )
        printed, _ = await process.communicate()
        assert process.returncode == 0
        return printed.decode().splitlines()

    async with Provider() as provider:
        provider.send(CALL, COUNTS, DONE)
        [waiting] = await command("ask", "Refund A17")
        assert waiting.startswith("Waiting (approval): refund_order {'order_id': 'A17'}")
        provider.send(COUNTS, HELLO)
        *paid, answer = await command(decision, *waiting.split()[-2:])
    assert [line.split(",")[0] for line in paid] == ["Paying 'A17'"] * payments
    assert answer == "Hello"


async def test_no_crash_pays_twice(capsys):
    model = ScriptedModel([call("refund_order", order_id="A17"), "Done."])
    agent = refund.agent.replace(model=model, repository=MemoryRepository())
    outcomes = set()
    async for crash in crash_points(agent, "Refund A17"):
        waits = [item.kind for item in crash.snapshot.pending]
        outcomes.add((crash.snapshot.status, *waits, capsys.readouterr().out.count("Paying")))
    assert outcomes == {("completed", 1), ("waiting", "uncertain", 0), ("waiting", "uncertain", 1)}


def test_it_takes_under_forty_lines():
    code = Path(refund.__file__).read_text("utf-8").split('"""', 2)[2]
    assert sum(bool(line.strip()) for line in code.splitlines()) < 40
