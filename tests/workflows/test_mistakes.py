"""What a workflow is told when it breaks a rule."""

import asyncio
import contextlib
import socket
import time

import pytest

from purra import Limits, PurraError, Workflow, tool
from tests.support import agent_of, first, journal, other_tasks, run_script, until
from tests.workflows.shop import ended, error_of, output_of, same


@tool(policy="write")
async def unlisted():
    pytest.fail("it is not listed")


STEPS = {
    "List it in Workflow(tools=...)": lambda flow, shop: flow.call(unlisted),
    "Make it one with @tool": lambda flow, shop: flow.call(same, value=1),
    "List it in Workflow(agents=...)": lambda flow, shop: flow.run(agent_of([]), "Hi"),
    "whose policy it would skip": lambda flow, shop: flow.step(shop.email, "hi"),
    "needs a function": lambda flow, shop: flow.step(5),
    "Expected `int`, got `str`": lambda flow, shop: flow.call(shop.charge, cents="5"),
    "missing required field `cents`": lambda flow, shop: flow.call(shop.charge),
    "unknown field `euros`": lambda flow, shop: flow.call(shop.charge, cents=1, euros=1),
    "too many": lambda flow, shop: flow.call(shop.charge, 1, 2),
    "no JSON form": lambda flow, shop: flow.call(shop.email, text=object()),
    "arguments_bytes": lambda flow, shop: flow.call(shop.email, text="x" * 200),
    "a number of seconds": lambda flow, shop: flow.sleep("1d"),
    "at most 100 years": lambda flow, shop: flow.sleep(1e12),
}


@pytest.mark.parametrize("cause", STEPS)
async def test_a_mistaken_step_is_named_and_nothing_runs(shop, cause):
    async def book(flow, _):
        await flow.step(same, 1)
        await STEPS[cause](flow, shop)

    async with shop.workflow(book, limits=Limits(arguments_bytes=100)) as workflow:
        snapshot = await ended(workflow)
    assert snapshot.error.code == "workflow_failed"
    assert "failed at its step 2 (flow." in snapshot.error.message
    assert cause in snapshot.error.message
    assert (snapshot.usage.tool_calls, shop.effects) == (0, [])


async def test_a_step_that_was_called_and_not_passed_is_named():
    async def book(flow, _):
        await flow.step(same(1))

    assert "Write flow.step(function, *arguments)" in (await error_of(book)).message


async def test_flow_cannot_be_used_inside_a_step():
    async def book(flow, _):
        await flow.step(flow.sleep, 1)

    assert "not inside a step or a tool" in (await error_of(book)).message


def _plain(flow, input): ...
async def _one(flow): ...
async def _three(flow, input, other): ...
async def _formless(flow, input: socket.socket): ...
async def _fine(flow, input): ...


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (_plain, {}, "async function of"),
        (None, {}, "async function of"),
        (_one, {}, "too many positional"),
        (_three, {}, "missing a required argument"),
        (_formless, {}, "has no JSON form"),
        (_fine, {"tools": [same]}, "is not a tool"),
        (_fine, {"agents": [same]}, "must be an Agent"),
        (_fine, {"agents": [agent_of([]), agent_of([])]}, "named 'agent'"),
        (_fine, {"repository": "runs.db"}, "repository must be"),
        (_fine, {"name": ""}, "name must be"),
    ],
    ids=range(10),
)
def test_a_mistaken_workflow_is_refused(function, options, cause):
    with pytest.raises(PurraError, match=cause):
        Workflow(function, **options)


async def _poll(flow):
    while True:
        await asyncio.sleep(0)


async def _read_a_socket(flow):
    left, right = socket.socketpair()
    with left, right:
        left.setblocking(False)
        await asyncio.get_running_loop().sock_recv(left, 1)


async def _time_out(flow):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.02):
            await flow.step(asyncio.sleep, 0.2)


WAITS = {
    "sleep": (lambda flow: asyncio.sleep(1e-9), "asyncio.sleep"),
    "beside a step": (
        lambda flow: asyncio.gather(flow.sleep(9), asyncio.sleep(9)),
        "asyncio.sleep",
    ),
    "thread": (lambda flow: asyncio.to_thread(time.sleep, 0.05), "asyncio.to_thread"),
    "wait_for": (lambda flow: asyncio.wait_for(flow.sleep(9), 9), "asyncio.wait_for with a"),
    "poll": (_poll, "asyncio.sleep"),
    "event": (lambda flow: asyncio.Event().wait(), "something other than flow"),
    "socket": (_read_a_socket, "something other than flow"),
    "timeout": (_time_out, "something other than flow"),
}


@pytest.mark.parametrize("kind", WAITS)
async def test_awaiting_anything_else_fails_the_run_before_its_next_step(shop, kind):
    wait, named = WAITS[kind]

    async def book(flow, _):
        await wait(flow)
        await flow.call(shop.email, "hi")

    before = other_tasks()
    async with shop.workflow(book) as workflow:
        error = (await ended(workflow)).error
    assert (error.code, shop.effects) == ("workflow_failed", [])
    assert error.message.startswith(f"The workflow awaited {named}")
    await until(lambda: other_tasks() == before)


@pytest.mark.parametrize(
    "step",
    [lambda flow: flow.step(same, 1), lambda flow: flow.call(unlisted)],
    ids=["steps", "mistakes"],
)
async def test_a_loop_meets_the_limit_even_if_it_catches_everything(step):
    rounds = []

    async def book(flow, _):
        while True:
            with contextlib.suppress(Exception):
                await step(flow)
            rounds.append(1)

    error = await error_of(book, limits=Limits(workflow_steps=20))
    assert (error.code, len(rounds)) == ("limit_exceeded", 20)
    assert "workflow_steps (20)" in error.message


async def test_a_workflow_may_take_exactly_its_limit_of_steps():
    async def book(flow, _):
        return [await flow.step(same, n) for n in range(3)]

    assert await output_of(book, limits=Limits(workflow_steps=3)) == [0, 1, 2]


async def test_a_write_or_an_agent_that_is_called_without_flow_does_nothing():
    agent = agent_of([], budgets=None)

    async def book(flow, n: int):
        await (agent.invoke("Hi") if n else unlisted())

    assert "must not call the write unlisted itself" in (await error_of(book, 0)).message
    assert "must not start or drive a Run itself" in (await error_of(book, 1)).message


async def test_a_tool_may_still_call_a_write_and_an_agent():
    agent = agent_of(["Hello."])

    @tool(policy="write")
    async def inner():
        return (await agent.invoke("Hi")).output

    @tool(policy="write")
    async def outer():
        return await inner()

    async def book(flow, _):
        return await flow.call(outer)

    assert await output_of(book, tools=[outer]) == "Hello."


def test_a_loop_with_a_bare_except_does_not_hold_up_the_process():
    done = run_script("""
        import asyncio, gc
        from purra import Limits, Workflow, tool

        @tool(policy="confirm")
        async def pay():
            return "paid"

        async def book(flow, _):
            while True:
                try:
                    return await flow.call(pay)
                except:
                    continue

        async def main():
            async with Workflow(book, tools=[pay], limits=Limits(workflow_steps=9)) as workflow:
                run = await workflow.submit(None)
                await run.approve((await run.wait()).pending[0].call_id)
                print((await run.result()).output)
            gc.collect()

        asyncio.run(main())
    """)
    assert done.stdout == "paid\n"


async def test_a_broken_rule_does_not_cut_off_a_write():
    began, may_end = asyncio.Event(), asyncio.Event()

    @tool(policy="write")
    async def pay():
        began.set()
        await may_end.wait()

    async def book(flow, _):
        async with asyncio.TaskGroup() as group:
            group.create_task(flow.call(pay))
            await flow.step(began.wait)
            await asyncio.sleep(1)

    async with Workflow(book, tools=[pay], limits=Limits(stop_grace_s=0)) as workflow:
        run = await workflow.submit(None)
        await first(run, "workflow.raised")
        assert "run.stopping" not in [it.kind for it in await journal(run)]
        may_end.set()
        assert (await run.wait()).pending == []
