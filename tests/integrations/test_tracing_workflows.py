"""The spans of a workflow, as the real OpenTelemetry SDK receives them."""

import asyncio
import json

import pytest
from opentelemetry.trace import StatusCode

from purra import Happened, Hooks, Limits, PurraError, Setup, ToolError, Workflow, tool
from purra.integrations import otel
from purra.testing import call
from tests.integrations.test_tracing import traces
from tests.support import UNLIMITED, agent_of, by_turn, first, forever, until

__all__ = ["traces"]


@tool(policy="confirm")
async def pay(card: str) -> str:
    return "secret receipt"


def booking(undo):
    @tool(policy="write", undo=undo)
    async def book(room: str) -> str:
        return "secret key"

    return book


def clerk_with(book):
    return agent_of(by_turn(call("book", room="secret"), "secret"), book, name="clerk")


def named(traces, name):
    return [span for span in traces.spans if span.name == name]


def outcomes(traces, name):
    spans = named(traces, name)
    assert all(
        (it.status.status_code is StatusCode.ERROR) == ("error.type" in it.attributes)
        for it in spans
    )
    return [it.attributes.get("error.type") for it in spans]


async def test_steps_tools_and_agents_nest_under_one_span_for_each_stretch(traces):
    writer = agent_of(by_turn("secret letter"), name="writer")

    async def fetch(url: str) -> str:
        with traces.span("GET"):
            return "secret page"

    def undo() -> str:  # a plain function, with a name that a `flow.undo` has in its event
        with traces.span("SELECT"):
            return "secret row"

    async def order(flow, card: str) -> str:
        await flow.step(fetch, "secret")
        await flow.call(pay, card=card)
        await flow.step(undo)
        await flow.sleep(0.3)
        return await flow.run(writer, "secret")

    hooks = Hooks(setup=lambda ctx: Setup())
    async with Workflow(order, tools=[pay], agents=[writer], hooks=hooks) as workflow:
        run = await workflow.submit("secret", budgets=UNLIMITED)
        await run.approve((await run.wait()).pending[0].call_id)
        await run.result()
    traces.check()
    assert traces.outline()[:12] == [
        "submit order",
        "  invoke_workflow order",
        "    flow.step fetch",
        "      GET",
        "  invoke_workflow order",
        "    execute_tool pay",
        "    flow.step undo",
        "      SELECT",
        "  invoke_workflow order",
        "    execute_tool writer",
        "      invoke_agent writer",
        "        chat scripted",
    ]
    assert [dict(it.attributes) for it in named(traces, "invoke_workflow order")] == [
        {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": "order",
            "gen_ai.agent.name": "order",
            "purra.run.id": run.id,
            "purra.run.status": status,
        }
        for status in ("waiting", "sleeping", "completed")
    ]
    assert traces.values("purra.step.name") == ["fetch", "undo"]
    assert traces.values("purra.undo") == traces.values("error.type") == []


async def test_steps_side_by_side_keep_their_own_spans_and_errors(traces):
    together = asyncio.Barrier(3)

    async def fetch(page: str) -> str:
        await together.wait()
        with traces.span(f"GET {page}"):
            pass
        if errors := {"b": ToolError("secret"), "c": OSError("secret")}.get(page):
            raise errors
        return page

    async def crawl(flow, _: None) -> None:
        await asyncio.gather(*(flow.step(fetch, it) for it in "abc"), return_exceptions=True)
        raise ValueError("secret")

    async with Workflow(crawl) as workflow:
        await (await workflow.submit(None)).wait()
    traces.check()
    assert traces.outline()[2:] == [
        line for page in "abc" for line in ("    flow.step fetch", f"      GET {page}")
    ]
    assert outcomes(traces, "flow.step fetch") == [None, "tool_error", "tool_crashed"]
    assert outcomes(traces, "invoke_workflow crawl") == ["workflow_failed"]


async def test_the_calls_of_an_undo_nest_under_it_and_are_marked(traces):
    async def release(ctx, result, room):
        with traces.span("DELETE"):
            pass

    clerk = clerk_with(book := booking(release))

    async def trip(flow, _: None) -> None:
        await flow.undo()
        await flow.call(book, room="secret")
        await flow.run(clerk, "secret")
        await flow.undo()
        await flow.call(book, room="secret")

    async with Workflow(trip, tools=[book], agents=[clerk], budgets=UNLIMITED) as workflow:
        run = await workflow.submit(None)
        await run.result()
        await (await workflow.undo(run.id)).result()
    traces.check()
    outline = traces.outline()
    assert outline[2:4] == ["    flow.undo", "    execute_tool book"]
    assert outline[-12:] == [
        "    flow.undo",
        "      execute_tool clerk",
        "        invoke_agent clerk",
        "          execute_tool book",
        "            DELETE",
        "      execute_tool book",
        "        DELETE",
        "    execute_tool book",
        "submit trip",
        "  invoke_workflow trip",
        "    execute_tool book",
        "      DELETE",
    ]
    marks = [it.attributes.get("purra.undo") for it in traces.spans if "execute_tool" in it.name]
    assert marks == [None, None, None, True, True, True, None, True]
    assert outcomes(traces, "flow.undo") == [None, None]


async def test_an_undo_that_waits_has_a_span_in_each_stretch_and_its_failure_is_marked(traces):
    async def release(ctx, result, room):
        raise OSError("secret") if room == "b" else ToolError("secret")

    book = booking(release)

    async def trip(flow, _: None) -> None:
        for room in "ab":
            await flow.call(book, room=room)
        await flow.undo()

    async with Workflow(trip, tools=[book]) as workflow:
        run = await workflow.submit(None)
        await run.reconcile((await run.wait()).pending[0].call_id, Happened(""))
        assert (await run.wait()).status == "failed"
    traces.check()
    undo = ["    flow.undo", "      execute_tool book"]
    assert traces.outline()[4:] == [*undo, "  invoke_workflow trip", *undo]
    assert outcomes(traces, "flow.undo") == [None, "undo_failed"]
    assert len(set(traces.values("purra.step.id"))) == 1


@pytest.mark.parametrize("stop", ["cancel", "close"])
@pytest.mark.parametrize("step", ["flow.step hang", "flow.undo"])
async def test_a_stop_leaves_no_span_open(traces, stop, step):
    begun = []

    async def hang(*_, **__) -> None:
        begun.append(True)
        await forever()

    clerk = clerk_with(booking(hang))

    async def trip(flow, _: None) -> None:
        await flow.run(clerk, "go")
        await (flow.undo() if step == "flow.undo" else flow.step(hang))

    limits = Limits(stop_grace_s=0.01)
    agents = [clerk := clerk.replace(limits=limits)]
    async with Workflow(trip, agents=agents, budgets=UNLIMITED, limits=limits) as workflow:
        run = await workflow.submit(None)
        await until(lambda: begun)
        if stop == "cancel":
            await run.cancel()
            await first(run, "run.canceled")
    traces.check()
    is_handed_back = (step, stop) == ("flow.undo", "close")  # the next driver goes on with it
    assert outcomes(traces, step) == [None if is_handed_back else "interrupted"]


async def test_a_step_that_is_out_of_attempts_is_an_event(traces):
    begun = []

    async def hang() -> None:
        begun.append(True)
        await forever()

    async def job(flow, _: None) -> None:
        await flow.step(hang)

    async with Workflow(job, limits=Limits(tool_attempts=1)) as workflow:
        run = await workflow.submit(None)
        await until(lambda: begun)
    async with workflow:
        await (await workflow.resume(run.id)).wait()
    traces.check()
    attributes = {"purra.step.id": "step-1", "error.type": "interrupted"}
    assert traces.events == [("purra.step.failed", attributes)]


async def test_a_blocked_run_closes_its_span(traces):
    async def order(flow, card: str) -> None:
        await flow.call(pay, card=card)

    async def changed(flow, card: str) -> None:
        await flow.call(pay, card="another")

    async with Workflow(order, tools=[pay]) as old:
        run = await old.submit("secret")
        [item] = (await run.wait()).pending
    async with old.replace(function=changed, name="order") as new:
        run = await new.resume(run.id)
        await run.approve(item.call_id)
        with pytest.raises(PurraError, match="other arguments"):
            await run.result()
    traces.check()
    assert traces.outline() == ["submit order", *["  invoke_workflow order"] * 2]
    assert traces.values("purra.run.status") == ["waiting", "blocked"]
    assert outcomes(traces, "invoke_workflow order") == [None, "workflow_changed"]


async def test_content_is_there_when_asked_for(traces):
    otel.instrument(tracer_provider=traces.provider, content=True)

    async def double(number: int) -> int:
        return 2 * number

    async def job(flow, number: int) -> list[int]:
        return [await flow.step(double, number)]

    async with Workflow(job) as workflow:
        await (await workflow.submit(21)).result()
    [[given]], [[output]] = (
        map(json.loads, traces.values(f"gen_ai.{it}.messages")) for it in ("input", "output")
    )
    assert (given["parts"][0]["content"], output["parts"][0]["content"]) == ("21", "[42]")
    assert traces.values("purra.step.result") == ["42"]
