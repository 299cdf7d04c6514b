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


def narrowing(kinds):
    """A kind that the union lacks fails strict equality; one too many fails assert_never."""
    lines = [f"    if event.kind in {tuple(kind for _, kind in kinds)}:"]
    for payload, kind in kinds:
        lines += [
            f"        if event.kind == {kind!r}:",
            f"            assert_type(event.payload, {payload.__module__}.{payload.__name__})",
            "            return",
        ]
    return "\n".join([*lines, "        assert_never(event)", ""])


@pytest.mark.slow
def test_mypy_narrows_every_kind_of_event(tmp_path):
    # In groups, because mypy takes far longer over each comparison in a large union.
    kinds = list(KINDS.items())
    branches = "".join(narrowing(kinds[first : first + 20]) for first in range(0, len(kinds), 20))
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
