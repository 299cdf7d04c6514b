"""Each kind of step, and what a workflow has because it is a Run."""

import asyncio
import threading
from datetime import timedelta
from itertools import groupby

import pytest

from purra import (
    Ask,
    Budgets,
    Deny,
    Happened,
    Later,
    Limits,
    MemoryRepository,
    PurraError,
    Run,
    Sleep,
    ToolError,
    Workflow,
    tool,
)
from purra.testing import Clock, crash_points
from purra.tools import ask_user
from tests.support import forever, journal, kinds, other_tasks, until, working
from tests.workflows.shop import Seat, approving, ended, error_of, output_of, same


async def test_each_kind_of_step_has_its_public_events(shop):
    async def book(flow, flight: str):
        await flow.call(shop.reserve, flight=flight)
        await flow.step(same, 1)
        await flow.sleep(-5)  # a time that has passed
        await flow.undo()

    async with shop.workflow(book) as workflow:
        run = await workflow.submit("SK")
        await run.result()
        tool_call = ["tool.started", "tool.completed"]
        assert await kinds(run) == [
            *("run.started", *tool_call, "step.started", "step.completed"),
            *("run.sleeping", "run.woken", "step.started", *tool_call, "step.completed"),
            *("output.final", "run.completed"),
        ]


@pytest.mark.parametrize(("kind", "each"), [("step", 1), ("price", 1), ("reserve", 2)])
async def test_a_read_takes_one_commit_and_a_write_two(shop, kind, each):
    async def repeat(flow, times: int):
        for _ in range(times):
            await (flow.step(same, 1) if kind == "step" else flow.call(getattr(shop, kind), "SK"))

    async with shop.workflow(repeat) as workflow:
        commits = []
        for times in 1, 11:
            await (run := await workflow.submit(times)).result()
            commits.append(len(list(groupby(await journal(run), lambda event: event.at))))
    assert commits[1] - commits[0] == 10 * each


async def test_a_settled_step_is_not_run_again_by_a_replay(shop):
    calls, starts = [], []

    def count() -> int:
        calls.append(threading.current_thread())
        return len(calls)

    async def book(flow, _):
        starts.append(flow.run_id)
        return [await flow.step(count), await flow.call(shop.charge, 5), await flow.step(count)]

    async with shop.workflow(book) as workflow:
        assert (await ended(workflow, run_id="r")).final_output == [1, 5, 2]
    assert starts == ["r", "r"]
    assert threading.current_thread() not in calls


@pytest.mark.parametrize(
    ("raised", "code", "message"),
    [
        (ToolError("sold out"), "tool_error", "sold out"),
        (ToolError("404"), "tool_error", "404"),
        (KeyError("seat"), "tool_crashed", "KeyError: 'seat'"),
    ],
)
@pytest.mark.parametrize("method", ["call", "step"])
async def test_a_failure_is_the_same_tool_error_after_a_restart(
    shop, method, raised, code, message
):
    async def fail():
        raise raised

    failing, seen = tool(policy="read")(fail), []

    async def book(flow, _):
        try:
            await (flow.call(failing) if method == "call" else flow.step(fail))
        except ToolError as error:
            seen.append((error.code, str(error)))
        await flow.call(shop.charge, 1)

    async with shop.workflow(book, failing) as workflow:
        await ended(workflow)
    assert seen == [(code, message)] * 2


async def test_an_exception_fails_the_run_and_its_text_stays_private():
    async def book(flow, _):
        raise KeyError("sk-secret")

    async with Workflow(book) as workflow:
        run = await workflow.submit(None)
        error = (await run.wait()).error
        public = [event.to_json() async for event in run.events()]
    assert error.code == "workflow_failed"
    assert error.message == "The workflow raised KeyError. 'sk-secret'"
    assert "sk-secret" not in "".join(public)


@pytest.mark.parametrize("raised", [SystemExit(1), asyncio.CancelledError()])
async def test_an_exit_or_a_cancellation_of_its_own_fails_only_the_run(raised):
    async def book(flow, _):
        await flow.step(same, 1)
        raise raised

    assert (await error_of(book)).code == "workflow_failed"


async def test_an_amended_call_gives_its_result_in_its_type(shop):
    async def book(flow, _) -> int:
        return await flow.call(shop.charge, cents=900) + 1

    async with shop.workflow(book) as workflow:
        run = await workflow.submit(None)
        await run.approve((await run.wait()).pending[0].call_id, arguments={"cents": 500})
        assert (await run.result()).output == 501


@pytest.mark.parametrize(
    ("verdict", "code"), [(Deny("no"), "denied"), (Ask(expires_s=60), "rejected")]
)
async def test_a_review_can_deny_a_call_or_let_its_approval_expire(verdict, code):
    @tool(policy="write", review=lambda ctx: verdict)
    async def pay():
        pytest.fail("it was not approved")

    async def book(flow, _):
        try:
            await flow.call(pay)
        except ToolError as error:
            return error.code

    async with Workflow(book, tools=[pay]) as workflow:
        with Clock(workflow) as clock:
            run = await workflow.submit(None)
            await clock.advance(61)
            assert (await run.result()).output == code


@pytest.mark.parametrize("answer", ["yes", "42", 42, {"seat": "12A"}, None])
async def test_ask_user_gives_the_answer_as_it_was_given(answer):
    async def book(flow, _):
        return await flow.call(ask_user, question="Which seat?")

    async with Workflow(book, tools=[ask_user]) as workflow:
        run = await workflow.submit(None)
        (item,) = (await run.wait()).pending
        await run.answer(item.call_id, answer)
        assert (item.kind, (await run.result()).output) == ("input", answer)


@pytest.mark.parametrize(
    "given", [Seat("1A", 5), {"number": "1A", "cents": 5}, '{"number":"1A","cents":5}']
)
async def test_later_is_resolved_into_the_tool_s_type(given):
    @tool(policy="write")
    async def book_by_phone() -> Seat | Later:
        return Later()

    async def book(flow, _) -> Seat:
        return await flow.call(book_by_phone)

    async with Workflow(book, tools=[book_by_phone]) as workflow:
        run = await workflow.submit(None)
        await run.resolve((await run.wait()).pending[0].call_id, given)
        assert (await run.result()).output == Seat("1A", 5)


async def test_a_result_from_the_host_that_does_not_fit_is_refused_and_can_be_given_again():
    @tool(policy="write")
    async def by_phone() -> Seat | Later:
        return Later()

    @tool(policy="write")
    async def count() -> int:
        raise OSError

    @tool(policy="write")
    async def email() -> None:
        raise OSError

    async def book(flow, _):
        return [await flow.call(it) for it in (by_phone, count, email)]

    async with Workflow(book, tools=[by_phone, count, email]) as workflow:
        run = await workflow.submit(None)
        opened = await Run.open(workflow.repository, run.id)
        call_id = (await run.wait()).pending[0].call_id
        with pytest.raises(PurraError, match=r"return type of the tool by_phone.*cents"):
            await opened.resolve(call_id, {"number": "1A"})
        await run.resolve(call_id, {"number": "1A", "cents": 5, "extra": 1})
        call_id = (await run.wait()).pending[0].call_id
        with pytest.raises(PurraError, match="return type of the tool count"):
            await opened.reconcile(call_id, Happened("done"))
        await run.reconcile(call_id, Happened("7"))
        await run.reconcile((await run.wait()).pending[0].call_id, Happened("done"))
        assert (await run.result()).output == [{"number": "1A", "cents": 5}, 7, None]


async def test_a_sleeping_run_holds_no_task_and_wakes_on_time():
    @tool(policy="read")
    async def nap() -> int | Sleep:
        return Sleep(3600, 7)

    async def remind(flow, _):
        await flow.sleep(86_400)
        return await flow.call(nap)

    before = other_tasks()
    async with Workflow(remind, tools=[nap]) as workflow:
        with Clock(workflow) as clock:
            run = await workflow.submit(None, start_at=(due := clock.now() + timedelta(hours=1)))
            await clock.advance(3601)
            snapshot = await run.snapshot()
            assert timedelta(days=1) <= snapshot.wake_at - due < timedelta(days=1, seconds=30)
            await until(lambda: other_tasks() == before)
            await clock.advance(86_400 + 3600)
            assert (await run.result()).output == 7


async def test_a_loop_of_short_sleeps_is_not_replayed_after_each():
    starts = []

    async def poll(flow, _):
        starts.append(1)
        for _ in range(50):
            await flow.step(same, 1)
            await flow.sleep(0.001)

    await output_of(poll)
    assert len(starts) == 1


async def test_being_put_out_of_memory_is_no_exception_and_takes_no_step(shop):
    seen = []

    async def book(flow, _):
        try:
            await flow.call(shop.charge, 5)
        except Exception:
            seen.append("except")
        finally:
            seen.append("finally")
            await flow.call(shop.email, "done")
            seen.append("sent")

    async with shop.workflow(book) as workflow:
        run = await workflow.submit(None)
        await run.wait()
        assert (seen, shop.effects) == (["finally"], [])
        await approving(run)
    assert (seen, shop.effects) == (["finally", "finally", "sent"], ["charge 5", "email done"])


async def test_a_canceled_run_stops_its_step_and_takes_no_more(shop):
    began = asyncio.Event()

    async def hang():
        began.set()
        await forever()

    async def book(flow, _):
        try:
            await flow.step(hang)
        finally:
            await flow.call(shop.email, "done")

    async with shop.workflow(book) as workflow:
        run = await workflow.submit(None)
        await began.wait()
        await run.cancel()
        assert ((await run.wait()).status, shop.effects) == ("canceled", [])


async def test_a_write_that_was_cut_off_waits_for_the_host(shop):
    async def book(flow, _) -> Seat:
        return await flow.call(shop.reserve, "SK")

    async def decide(run, item):
        asked.append(item.kind)
        await shop.decide(run, item)

    asked = []
    async for crash in crash_points(shop.workflow(book), None, decide=decide):
        assert (crash.snapshot.final_output, shop.effects) == (Seat("SK-1", 900), ["reserve SK"])
        shop.effects.clear()
    assert set(asked) == {"uncertain"}


async def test_a_step_that_is_always_cut_off_is_given_up():
    began = []

    async def hang():
        began.append(1)
        await forever()

    async def book(flow, _):
        await flow.step(hang)

    workflow = Workflow(book, limits=Limits(tool_attempts=2))
    for attempt in 1, 2:
        async with workflow:
            await workflow.submit(None, run_id="r")
            await until(lambda: len(began) == attempt)  # noqa: B023
    async with workflow:
        error = (await (await workflow.resume("r")).wait()).error
    assert "hang was interrupted 2 times" in error.message


async def test_flow_has_the_run_s_id_scope_and_deps():
    async def book(flow, _):
        flow.scope["tenant"] = "changed"
        return flow.run_id, flow.scope, flow.deps

    async with Workflow(book, deps="db") as workflow:
        snapshot = await ended(workflow, run_id="r", scope={"tenant": "a"}, labels={"t": "a"})
        assert snapshot.final_output == ["r", {"tenant": "a"}, "db"]
        (info,) = await workflow.repository.list_runs(labels={"t": "a"})
        assert (info.agent, info.usage.cost) == ("book", 0)


async def test_a_repeated_submit_gives_the_same_run_and_a_worker_drives_it(shop):
    async def book(flow, flight: str):
        await flow.call(shop.reserve, flight)

    async with shop.workflow(book) as workflow:
        for _ in range(2):
            run = await workflow.submit("SK", run_id="r", start=False)
        with pytest.raises(PurraError, match="another input"):
            await workflow.submit("LH", run_id="r")
        async with working(workflow):
            await run.result()
    assert shop.effects == ["reserve SK"]


async def test_calls_count_toward_the_budget_and_other_steps_do_not(shop):
    async def book(flow, _):
        while True:
            await flow.step(same, 1)
            await flow.call(shop.email, "hi")

    async with shop.workflow(book) as workflow:
        snapshot = await ended(workflow, budgets=Budgets(None, max_tool_calls=3))
    assert (snapshot.error.code, len(shop.effects)) == ("budget_exceeded", 3)


async def test_a_deadline_ends_a_step():
    async def book(flow, _):
        await flow.step(forever)

    error = await error_of(book, budgets=Budgets(None, deadline_s=0.02))
    assert error.code == "deadline_exceeded"


async def test_dedupe_gives_a_repeat_the_first_result():
    paid = []

    @tool(policy="write", dedupe=lambda order: order)
    async def pay(order: str) -> str:
        paid.append(order)
        return str(len(paid))

    async def book(flow, _):
        return [await flow.call(pay, order) for order in "aba"]

    assert await output_of(book, tools=[pay]) == ["1", "2", "1"]


async def test_a_workflow_s_run_cannot_be_steered(shop):
    async def book(flow, _):
        await flow.call(shop.charge, 1)

    async with shop.workflow(book) as workflow:
        run = await Run.open(workflow.repository, (await workflow.submit(None)).id)
        with pytest.raises(PurraError, match="is a workflow, so no model"):
            await run.steer("Hurry")


async def test_resume_does_not_go_on_from_a_run_that_has_just_been_replaced(shop):
    class Replacing(MemoryRepository):
        async def claim(self, run_id, lease_s):
            if replacements:
                flight = replacements.pop()
                await (await Run.open(self, run_id)).cancel()
                await self.delete(run_id)
                await workflow.submit(flight, run_id=run_id, start=False)
            return await super().claim(run_id, lease_s)

    async def book(flow, flight: str):
        await flow.call(shop.reserve, flight)

    async with shop.workflow(book, repository=Replacing()) as workflow:
        replacements = []
        await workflow.submit("old", run_id="r", start=False)
        replacements.append("new")
        await (await workflow.resume("r")).result()
    assert shop.effects == ["reserve new"]
