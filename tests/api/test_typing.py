"""What a type checker makes of the public API."""

import subprocess
import sys

import pytest

from purra.core.journal.events import KINDS
from tests import ROOT

PROGRAM = """
from dataclasses import dataclass
from typing import assert_never, assert_type

import purra.core.journal.public_events
import purra.core.journal.private_events
import purra.core.journal.workflow_events
from purra import Agent, Budgets, Event, ToolContext, tool
from purra.testing import ScriptedModel

@tool(policy="read")
async def count(ctx: ToolContext[list[str]], word: str) -> int:
    assert_type(ctx.deps, list[str])
    return ctx.deps.count(word)

async def main() -> None:
    assert_type(await count(ToolContext(deps=[]), "a"), int)
    await count(ToolContext(deps=[]), 1)  # type: ignore[arg-type]
    agent = Agent(ScriptedModel([]), tools=[count])
    run = await agent.submit("go", budgets=Budgets(None))
    assert_type((await run.result()).output, str)
    async for event in run.events():
        event.payload.call_id  # type: ignore[union-attr]
        if event.kind == "approval.requested":
            await run.approve(event.payload.call_id)
    async for event in agent.stream("go"):
        if event.kind == "output.delta":
            assert_type(event.payload.text, str)

@dataclass
class Verdict:
    ok: bool

async def typed() -> None:
    agent = Agent(ScriptedModel([]), output_type=Verdict)
    assert_type((await agent.invoke("go")).output, Verdict)
    assert_type((await (await agent.resume("r")).result()).output, Verdict)
    assert_type((await (await agent.submit("go")).wait()).final_output, Verdict | None)
    many = Agent(ScriptedModel([]), output_type=list[Verdict])
    assert_type((await many.invoke("go")).output, list[Verdict])
    either = Agent[Verdict | int](ScriptedModel([]), output_type=Verdict | int)
    assert_type((await either.invoke("go")).output, Verdict | int)

def narrow(event: Event) -> None:
"""


@pytest.mark.slow
def test_mypy_narrows_every_kind_of_event(tmp_path):
    # A kind that the union lacks fails strict equality; one too many fails assert_never.
    branches = "".join(
        f"    if event.kind == {kind!r}:\n"
        f"        assert_type(event.payload, {payload.__module__}.{payload.__name__})\n"
        "        return\n"
        for payload, kind in KINDS.items()
    )
    program = tmp_path / "program.py"
    program.write_text(f"{PROGRAM}{branches}    assert_never(event)\n")
    mypy = subprocess.run(
        # With the same options as `make lint`, each can use the cache that the other wrote.
        [sys.executable, "-m", "mypy", "--strict", str(program)],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert mypy.returncode == 0, mypy.stdout + mypy.stderr
