"""What a type checker makes of a workflow."""

import subprocess
import sys

import pytest

from tests import ROOT

PROGRAM = """
import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, assert_type

from purra import Agent, Flow, Later, Run, Sleep, Tool, ToolContext, Undone, Workflow, tool
from purra.testing import Clock, ScriptedModel, crash_points
from purra.tools import ask_user

@dataclass
class Seat:
    cents: int

@tool(policy="write")
async def reserve(flight: str, window: bool = False) -> Seat: return Seat(1)
@tool(policy="confirm")
async def charge(ctx: ToolContext[list[int]], cents: int) -> str: return ""
@tool(policy="read")
def plain(word: str) -> int: return 1
@tool(policy="read")
def plain_with_context(ctx: ToolContext, word: str) -> bytes: return b""
@tool(policy="write")
async def by_phone() -> Seat | Later: return Later()
@tool(policy="read")
async def nap() -> int | Sleep: return 1
@tool(policy="write")
async def only_later() -> Later: return Later()
async def forecast(city: str) -> list[float]: return []
by_schema = Tool(print, name="raw", parameters={}, policy="read")
writer, picker = Agent(ScriptedModel([])), Agent(ScriptedModel([]), output_type=Seat)

async def book(flow: Flow[list[int]], flight: str) -> Seat:
    assert_type(flow.deps, list[int])
    assert_type(await flow.call(reserve, flight=flight), Seat)
    assert_type(await flow.call(charge, cents=1), str)
    assert_type(await flow.call(plain, "a"), int)
    assert_type(await flow.call(plain_with_context, word="a"), bytes)
    assert_type(await flow.call(by_phone), Seat)
    assert_type(await flow.call(nap), int)
    assert_type(await flow.call(only_later), Any)
    assert_type(await flow.call(by_schema, anything=1), Any)
    assert_type(await flow.call(ask_user, question="Which?"), Any)
    await flow.call(reserve, flight=1)  # type: ignore[call-overload]
    await flow.call(reserve)  # type: ignore[call-overload]
    await flow.call(charge, euros=1)  # type: ignore[call-overload]
    await flow.call(forecast, city="Oslo")  # type: ignore[call-overload]
    assert_type(await flow.step(forecast, "Oslo"), list[float])
    assert_type(await flow.step(datetime.now, UTC), datetime)
    await flow.step(forecast, 1)  # type: ignore[call-overload]
    assert_type(await flow.run(writer, "Write"), str)
    assert_type(await flow.undo(), Undone)
    both = await asyncio.gather(flow.call(plain, "a"), flow.run(picker, "Pick"))
    assert_type(both, tuple[int, Seat])
    return both[1]

async def main() -> None:
    async with Workflow(book, tools=[reserve, charge], agents=[writer, picker]) as booking:
        assert_type(booking, Workflow[str, Seat])
        assert_type((await (await booking.submit("SK")).result()).output, Seat)
        await booking.submit(1)  # type: ignore[arg-type]
        assert_type(await booking.resume("r"), Run[Seat])
        assert_type(await booking.retry("r"), Run[Seat])
        assert_type(await booking.undo("r"), Run[Undone])
        assert_type(booking.replace(), Workflow[str, Seat])
        Clock(booking, writer)
        async for crash in crash_points(booking, "SK"):
            assert_type(crash.snapshot.final_output, Seat | None)
"""


@pytest.mark.slow
def test_types_carry_through_and_mistakes_are_errors(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", str(program)]
    mypy = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert mypy.returncode == 0, mypy.stdout + mypy.stderr
