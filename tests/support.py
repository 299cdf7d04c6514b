"""Helpers that many tests share."""

import asyncio
import subprocess
import sys
import textwrap
from contextlib import asynccontextmanager

from purra import Agent, Budgets
from purra.testing import ScriptedModel

UNLIMITED = Budgets(None)


def agent_of(replies, *tools, **options):
    """An Agent on a gateway or a script, with no token budget and otherwise the defaults."""
    model = replies if hasattr(replies, "capabilities") else ScriptedModel(replies)
    return Agent(model, tools=tools, **{"budgets": UNLIMITED} | options)


def by_turn(*replies):
    """A script that picks its reply by the number of turns so far, so it survives a resume."""

    def reply(request):
        if request.purpose == "presentation":
            return replies[-1]
        messages = list(request.messages)
        start = max(place for place, message in enumerate(messages) if message.role == "user")
        return replies[sum(message.role == "assistant" for message in messages[start:])]

    return reply


def last_work_request(agent):
    """The scripted model's latest request, other than a presentation call or a summary."""
    return [request for request in agent.model.requests if request.purpose == "work"][-1]


async def journal(run):
    return [event async for event in run.events(private=True, follow=False)]


async def kinds(run):
    return [event.kind async for event in run.events(follow=False)]


async def first(run, kind):
    events = run.events(private=True)
    try:
        return await anext(event async for event in events if event.kind == kind)
    finally:
        await events.aclose()


async def until(condition, every_s=0.002):
    """Poll until `condition()` is true. The test's own timeout bounds the wait."""
    while not condition():
        await asyncio.sleep(every_s)


@asynccontextmanager
async def working(agent, **options):
    """Run a worker for as long as the block lasts."""
    task = asyncio.create_task(agent.work(**options))
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()


def hold_call(repository, method, *, answered):
    """Hold up calls of a method, before or after the store answers, until `release` is set."""
    held, release, real = asyncio.Event(), asyncio.Event(), getattr(repository, method)

    async def call(*args, **options):
        result = await real(*args, **options) if answered else None
        held.set()
        await release.wait()
        return result if answered else await real(*args, **options)

    setattr(repository, method, call)
    return held, release


async def forever():
    await asyncio.Event().wait()


def other_tasks():
    return asyncio.all_tasks() - {asyncio.current_task()}


def run_script(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def check_history(messages):
    """Assert what providers require: each call's result follows it, once, and ids are unique."""
    unanswered, seen = [], set()
    for message in messages:
        if message.role == "tool":
            assert unanswered.pop(0) == message.tool_call_id
            continue
        assert not unanswered
        unanswered = [call.id for call in message.tool_calls]
        assert len(seen | set(unanswered)) == len(seen) + len(unanswered)
        seen.update(unanswered)
    assert not unanswered
