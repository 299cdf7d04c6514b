"""Helpers that many tests share."""

import asyncio
import subprocess
import sys
import textwrap

from purra import Agent, Budgets
from purra.testing import ScriptedModel

UNLIMITED = Budgets(None)


def agent_of(replies, *tools, **options):
    """An agent on a scripted model, which makes no presentation call unless asked to."""
    model = replies if hasattr(replies, "capabilities") else ScriptedModel(replies)
    defaults = {"budgets": UNLIMITED, "response_presentation": "direct"}
    return Agent(model, tools=tools, **defaults | options)


def by_turn(*replies):
    """A script that goes by the conversation so far, as a real model would after a crash."""

    def reply(request):
        if request.purpose == "presentation":
            return replies[-1]
        messages = list(request.messages)
        start = max(place for place, message in enumerate(messages) if message.role == "user")
        return replies[sum(message.role == "assistant" for message in messages[start:])]

    return reply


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


async def until(condition):
    """Wait for a condition that nothing announces. The test's own timeout bounds it."""
    while not condition():
        await asyncio.sleep(0.002)


async def forever():
    await asyncio.Event().wait()


def other_tasks():
    return asyncio.all_tasks() - {asyncio.current_task()}


def run_script(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def check_history(messages):
    """What providers insist on: each call's result follows it, once, and ids are unique."""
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
