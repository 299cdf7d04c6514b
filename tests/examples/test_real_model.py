"""The support desk on a real model. Its wording varies, so these check what it does."""

import asyncio
import re
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest

from examples import local_model as llama
from examples import long_conversation
from examples.demo import TURNS, play
from examples.shop import Shop
from examples.sub_agents import front_desk
from examples.support_desk import lookup_order, support_agent
from purra import Agent, Allow, Budgets, Event, Hooks, Run, SqliteRepository, tool
from purra.models import OpenAIChat
from purra.operations.exports import export
from purra.testing import replay
from tests import ROOT
from tests.cli.command import ar_process
from tests.components import unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


async def journals(path: Path) -> list[list[Event]]:
    async with SqliteRepository(path) as runs:
        infos = sorted(await runs.list_runs(session="demo"), key=lambda info: info.created_at)
        handles = [await Run.open(runs, info.run_id) for info in infos]
        return [[event async for event in handle.events()] for handle in handles]


def steps(events: list[Event]) -> list[tuple[str, str]]:
    return [(event.kind, event.payload.tool) for event in events if hasattr(event.payload, "tool")]


async def test_the_demo_looks_up_asks_and_refunds_once(
    local_model: str, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    await play(partial(OpenAIChat, llama.MODEL, base_url=local_model, api_key="unused"), tmp_path)

    printed = capsys.readouterr().out
    assert "approving on the user's behalf" in printed
    assert "The worker has died, of signal 9. It had paid 1 refund" in printed
    assert printed.endswith("\nRefunds in the ledger: 1\n")
    assert Shop(tmp_path / "shop.db").refunds() == [("A1001", 4200)]

    lookup, refund = await journals(tmp_path / "runs.db")
    assert steps(lookup) == [("tool.started", "lookup_order"), ("tool.completed", "lookup_order")]
    assert steps(refund) == [
        (kind, "refund_order")
        for kind in ("approval.requested", "approval.resolved", "tool.started", "tool.completed")
    ]
    for events, fact in [(lookup, "shipped"), (refund, "refund")]:
        *_, final, completed = events
        deltas = [event.payload.text for event in events if event.kind == "output.delta"]
        assert len(deltas) > 1
        assert "".join(deltas) == final.payload.output
        assert fact in final.payload.output.lower()
        assert final.payload.output in printed
        assert completed.payload.usage.generation_tokens > len(deltas)

    async with SqliteRepository(tmp_path / "runs.db") as runs:
        await export(runs, refund[0].run_id, tmp_path / "refund.json")
    await check_its_replay(tmp_path / "refund.json", local_model)


async def check_its_replay(path: Path, base_url: str) -> None:
    """That Run has a history, an approval, a crash and a `reconcile`."""
    async with OpenAIChat(llama.MODEL, base_url=base_url, api_key="unused") as real:
        model, shop = Mock(["stream"], capabilities=real.capabilities), Mock(Shop)
    agent = support_agent(model, shop)
    assert await replay(agent, path) == []

    @tool(policy="read", name="lookup_order")
    def by_number(order_id: int) -> None:
        """Look up the status of an order."""

    tools = [by_number if it is lookup_order else it for it in agent._runtime.tools.values()]
    [prompt] = await replay(agent.replace(instructions="Be rude."), path)
    [schema] = await replay(agent.replace(tools=tools), path)
    [review] = await replay(agent.replace(hooks=Hooks(review=lambda *_: Allow())), path)
    assert (prompt.where, prompt.now) == ("model call 1, instructions", "Be rude.")
    assert str(schema) == (
        "model call 1, tool 'lookup_order', parameters at properties.order_id.type: "
        """was '"string"', now '"integer"'"""
    )
    assert re.fullmatch(r"tool call \w+, refund_order .*A1001.*", review.where)
    assert (review.was, review.now) == ("asks for approval", "runs as a write")
    assert model.mock_calls == shop.mock_calls == []


def test_ar_runs_the_example(
    local_model: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    done = ar_process(
        *("run", f"{ROOT}/examples/support_desk.py:agent", "--db", "runs.db"),
        stdin="\n".join(TURNS),
        PURRA_MODEL=f"openai:{llama.MODEL}",
        OPENAI_BASE_URL=local_model,
        OPENAI_API_KEY="unused",
    )
    assert "shipped" in done.stdout
    assert 'refund_order {"order_id": "A1001"}' in done.stderr
    assert done.returncode == 4
    assert Shop(tmp_path / ".demo" / "shop.db").refunds() == []


def test_the_server_ends_when_its_parent_is_killed() -> None:
    if not llama.is_installed():
        unavailable("the local model is not installed; `make test` downloads it (700 MB)")
    command = [sys.executable, "-m", "examples.local_model"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as parent:
        try:
            url = urlsplit(parent.stdout.readline().strip())
            assert url.hostname == "127.0.0.1"
            assert is_listening(url.port)
        finally:
            parent.kill()
    while is_listening(url.port):
        time.sleep(0.05)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_a_sub_agent_looks_an_order_up_for_its_parent(
    local_model: str, tmp_path: Path
) -> None:
    async with OpenAIChat(llama.MODEL, base_url=local_model, api_key="unused") as model:
        run = await front_desk(model, Shop(tmp_path / "shop.db")).submit(TURNS[0])
        snapshot = await run.wait()
    events = [event async for event in run.events(follow=False)]
    done = [(e.payload.tool, bool(e.child_run_id)) for e in events if e.kind == "tool.completed"]
    assert (done[0], done[-1]) == (("lookup_order", True), ("order_assistant", False))
    assert "shipped" in snapshot.final_output


async def test_a_long_conversation_is_summarised_and_carries_on(local_model: str) -> None:
    window = long_conversation.WINDOW
    async with OpenAIChat(
        llama.MODEL, base_url=local_model, api_key="unused", context_window=window
    ) as model:
        runs = await long_conversation.play(model)
    events = [event for run in runs async for event in run.events(private=True, follow=False)]
    compacted = next(e.payload for e in events if e.kind == "context.compacted")
    replies = [e.payload for e in events if e.kind == "model.completed"]
    heading, summary = compacted.messages[0].text.split("\n", 1)
    assert heading.startswith("[A summary")
    assert summary in [reply.text.strip() for reply in replies]
    assert max(reply.usage.input_tokens for reply in replies) < window
    assert [(await run.snapshot()).status for run in runs] == ["completed"] * len(runs)


async def test_a_message_in_the_middle_of_a_run_changes_its_answer(
    local_model: str, tmp_path: Path
) -> None:
    """Only that message names B2002, and only looking it up can tell that it was delivered."""
    asked, began, may_return = [], asyncio.Event(), asyncio.Event()

    @tool(policy="read")
    async def lookup_order(order_id: str) -> dict[str, str]:
        """Look up the status of an order."""
        asked.append(order_id)
        began.set()
        await may_return.wait()
        return {
            "order_id": order_id,
            "status": {"A1001": "shipped", "B2002": "delivered"}[order_id],
        }

    async with (
        OpenAIChat(llama.MODEL, base_url=local_model, api_key="unused") as model,
        SqliteRepository(tmp_path / "runs.db") as runs,
        SqliteRepository(tmp_path / "runs.db") as elsewhere,
        Agent(
            model,
            instructions="You are a support agent. Use the tools to look up orders.",
            tools=[lookup_order],
            repository=runs,
        ) as agent,
    ):
        run = await agent.submit("Where is my order A1001?", budgets=Budgets(600))
        await began.wait()
        await (await Run.open(elsewhere, run.id)).steer("Sorry, I meant order B2002.")
        may_return.set()
        result = await run.result()
    assert asked == ["A1001", "B2002"]
    assert [message.role for message in result.messages[:4]] == [
        "user",
        "assistant",
        "tool",
        "user",
    ]
    assert "B2002" in result.output
    assert "delivered" in result.output
