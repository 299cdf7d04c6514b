"""Cancellation and clean-up: no leaked task, no hang at exit, no lost cancellation."""

import asyncio
import threading
from contextlib import aclosing, suppress

import anyio
import pytest

from purra import Budgets, Limits, PurraError, RunCanceled, RunFailed, SqliteRepository, tool
from purra.testing import ScriptedModel, call
from tests.support import (
    agent_of,
    check_history,
    first,
    forever,
    kinds,
    last_work_request,
    other_tasks,
    run_script,
    until,
)


class Stuck:
    """A tool that waits until released, and takes a moment to clean up."""

    def __init__(self, policy="read"):
        self.started, self.release, self.cleaned = asyncio.Event(), asyncio.Event(), False
        self.tool = tool(policy=policy, name="stuck")(self.run)

    async def run(self):
        self.started.set()
        try:
            await self.release.wait()
            return "released"
        finally:
            await asyncio.sleep(0)
            self.cleaned = True


class OpenStream(ScriptedModel):
    open = False

    async def stream(self, request):
        self.open = True
        try:
            async for part in super().stream(request):
                yield part
        finally:
            self.open = False


async def test_cancel_stops_running_tools_and_awaits_them():
    stuck = Stuck()
    run = await agent_of([call("stuck")], stuck.tool).submit("go")
    await stuck.started.wait()
    await run.cancel(by="ana")
    assert stuck.cleaned
    assert not other_tasks()
    assert (await kinds(run))[-2:] == ["tool.failed", "run.canceled"]
    with pytest.raises(RunCanceled, match="by ana"):
        await run.result()


@pytest.mark.parametrize("error", [RuntimeError("boom"), asyncio.CancelledError(), SystemExit(2)])
async def test_one_tool_raising_settles_its_siblings_and_the_run_goes_on(error):
    stuck = Stuck()

    @tool(policy="read")
    async def broken():
        raise error

    run = await agent_of([[call("stuck"), call("broken")], "done"], stuck.tool, broken).submit("go")
    await first(run, "tool.failed")
    stuck.release.set()
    result = await run.result()
    assert [m.is_error for m in result.messages if m.role == "tool"] == [False, True]
    assert not other_tasks()


async def test_a_tool_that_cancels_its_own_task_does_not_cancel_the_run():
    @tool(policy="read")
    async def quitter():
        asyncio.current_task().cancel()
        await forever()

    assert (await agent_of([call("quitter"), "done"], quitter).invoke("go")).output == "done"


@pytest.mark.parametrize("way", ["events", "result", "wait"])
async def test_a_timeout_interrupts_each_public_await_and_leaves_the_run_going(way):
    stuck = Stuck()
    run = await agent_of([call("stuck"), "done"], stuck.tool).submit("go")
    await stuck.started.wait()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await (first(run, "run.completed") if way == "events" else getattr(run, way)())
    stuck.release.set()
    assert (await run.result()).output == "done"


async def test_cancelling_invoke_closes_the_model_stream_before_it_returns():
    model = OpenStream([["half", forever]])
    task = asyncio.create_task(agent_of(model).invoke("go"))
    await until(lambda: model.open)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not model.open
    assert not other_tasks()


async def test_an_anyio_scope_around_invoke_stops_the_work_too():
    stuck = Stuck()
    async with anyio.create_task_group() as group:
        group.start_soon(agent_of([call("stuck")], stuck.tool).invoke, "go")
        await stuck.started.wait()
        group.cancel_scope.cancel()
    assert stuck.cleaned
    assert not other_tasks()


async def test_closing_a_stream_stops_the_work():
    model = OpenStream([["half", forever]])
    async with aclosing(agent_of(model).stream("go")) as events:
        async for event in events:
            if event.kind == "output.delta":
                break
    assert not model.open
    assert not other_tasks()


async def test_a_bare_break_from_a_stream_stops_the_work():
    model = OpenStream([["half", forever]])
    async for event in agent_of(model).stream("go"):
        if event.kind == "output.delta":
            break
    await until(lambda: not model.open and not other_tasks())


async def test_a_session_goes_on_after_a_cancel_during_a_tool_call():
    stuck = Stuck()
    agent = agent_of([call("stuck"), "hello again"], stuck.tool)
    run = await agent.submit("go", session="s")
    await stuck.started.wait()
    await run.cancel()
    assert (await (await agent.submit("again", session="s")).result()).output == "hello again"
    history = last_work_request(agent).messages
    check_history(history)
    assert [m.role for m in history] == ["user", "assistant", "tool", "assistant", "user"]


async def test_plain_tools_run_side_by_side_off_the_loop():
    barrier = threading.Barrier(3, timeout=30)

    @tool(policy="read")
    def meet():
        barrier.wait()
        return threading.current_thread() is threading.main_thread()

    result = await agent_of([[call("meet")] * 3, "done"], meet).invoke("go")
    assert [m.content for m in result.messages if m.role == "tool"] == ["false"] * 3


async def test_a_write_in_flight_ends_and_is_recorded_and_no_new_one_starts():
    stuck = Stuck("write")
    run = await agent_of([[call("stuck"), call("stuck")]], stuck.tool).submit("go")
    await stuck.started.wait()
    await run.cancel()
    stuck.release.set()
    assert (await run.wait()).pending == []
    assert (await kinds(run))[1:] == [
        "tool.started",
        "tool.completed",
        "tool.failed",
        "run.canceled",
    ]


@pytest.mark.parametrize("deadline_s", [None, 0.05])
async def test_a_write_that_outlasts_its_grace_is_recorded_as_uncertain(deadline_s):
    stuck = Stuck("write")
    agent = agent_of([call("stuck")], stuck.tool, limits=Limits(stop_grace_s=0))
    run = await agent.submit("go", budgets=Budgets(None, deadline_s=deadline_s))
    await stuck.started.wait()
    if deadline_s is None:
        await run.cancel()
    snapshot = await run.wait()
    assert snapshot.status == ("canceled" if deadline_s is None else "failed")
    assert [item.kind for item in snapshot.pending] == ["uncertain"]
    assert not other_tasks()


async def test_a_tool_that_ignores_cancellation_cannot_hold_the_run():
    started, release = asyncio.Event(), asyncio.Event()

    @tool(policy="read")
    async def stubborn():
        started.set()
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await release.wait()

    run = await agent_of([call("stubborn")], stubborn, limits=Limits(stop_grace_s=0)).submit("go")
    await started.wait()
    await run.cancel()
    assert (await run.snapshot()).status == "canceled"
    release.set()
    await until(lambda: not other_tasks())
    assert (await kinds(run))[-1] == "run.canceled"


async def test_an_endless_stream_cannot_starve_a_cancel(tmp_path):
    class Endless(ScriptedModel):
        async def stream(self, request):
            while True:
                yield await anext(ScriptedModel(["x"]).stream(request))

    async with SqliteRepository(tmp_path / "runs.db") as repository:
        run = await agent_of(Endless([]), repository=repository).submit("go")
        await first(run, "output.delta")
        await run.cancel()
        assert (await run.snapshot()).status == "canceled"


async def test_closing_the_agent_leaves_no_task_and_a_resumable_run():
    stuck = Stuck()
    async with agent_of([call("stuck"), "done"], stuck.tool) as agent:
        run = await agent.submit("go")
        await stuck.started.wait()
    assert not other_tasks()
    with pytest.raises(PurraError) as raised:
        await run.result()
    assert raised.value.code == "closed"
    stuck.release.set()
    assert (await (await agent.replace().resume(run.id)).result()).output == "done"


async def test_a_deadline_interrupts_a_silent_model():
    with pytest.raises(RunFailed) as raised:
        await agent_of([forever]).invoke("go", budgets=Budgets(None, deadline_s=0.01))
    assert raised.value.code == "deadline_exceeded"
    assert not other_tasks()


def test_a_program_that_closes_nothing_exits_at_once_and_quietly(tmp_path):
    script = """
        import asyncio, sys, threading
        from purra import Agent, Budgets, SqliteRepository, tool
        from purra.testing import ScriptedModel, call

        entered = threading.Event()

        @tool(policy="read")
        def blocked():
            entered.set()
            threading.Event().wait()

        repository = SqliteRepository(sys.argv[1])
        agent = Agent(ScriptedModel([call("blocked")]), tools=[blocked], repository=repository)

        async def main():
            await agent.submit("go", budgets=Budgets(None))
            await asyncio.to_thread(entered.wait)

        asyncio.run(main())
    """
    done = run_script(script, tmp_path / "runs.db")
    assert (done.returncode, done.stderr) == (0, "")


async def test_a_tool_that_times_out_may_await_as_it_cleans_up():
    stuck = Stuck()
    slow = tool(policy="read", name="stuck", timeout_s=0.01)(stuck.run)
    result = await agent_of([call("stuck"), "done"], slow).invoke("go")
    assert stuck.cleaned
    assert "timed out" in result.messages[2].content
