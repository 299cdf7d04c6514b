"""Sub-agents: durable child Runs that share their root's budget, lease and order of writes."""

import asyncio
import json
from dataclasses import dataclass

import pytest

from purra import Budgets, Limits, ModelError, PurraError, Run, RunCanceled, ToolContext, tool
from purra.testing import call, crash_points
from tests.durability.bank import Bank, look
from tests.support import agent_of, by_turn, first, forever, journal, kinds, other_tasks

# Each mode, and the number of model calls that it adds to a tree.
PRESENTATIONS = [("model_live", 1), ("direct", 0)]


def named(name, *replies, tools=(), **options):
    return agent_of(by_turn(*replies), *tools, name=name, **options)


def three_generations(bank, **options):
    """A root, a child, and a grandchild that needs an approval."""
    clerk = named("clerk", call("pay", order="a"), "clerk's secret", tools=[bank.tool("confirm")])
    desk = named(
        "desk",
        [call("pay", order="fee"), call("look", order="a")],
        call("clerk", task="pay a"),
        "desk's secret",
        tools=[bank.tool(), look, clerk.as_tool()],
    )
    return named("root", call("desk", task="settle"), "done", tools=[desk.as_tool()], **options)


def tool_results(result):
    return [message.text for message in result.messages if message.role == "tool"]


@pytest.mark.parametrize(("presentation", "extra"), PRESENTATIONS)
async def test_a_grandchilds_approval_is_decided_at_the_root(repository, presentation, extra):
    bank = Bank()
    root = three_generations(bank, response_presentation=presentation, repository=repository)
    run = await root.submit("go")
    (item,) = (await run.wait()).pending
    assert await repository.pending() == [item]
    assert (item.run_id, item.arguments) == (run.id, {"order": "a"})
    await (await Run.open(repository, run.id)).approve(item.call_id)
    result = await (await root.replace().resume(run.id)).result()

    assert (tool_results(result), bank.paid) == (["desk's secret"], ["fee", "a"])
    usage = result.usage
    assert (usage.model_calls, usage.tool_calls, usage.generation_tokens) == (
        7 + extra,
        5,
        8 + extra,
    )
    public = [event async for event in run.events()]
    assert "secret" not in "".join(event.to_json() for event in public)
    assert [e.kind for e in await journal(run)].count("run.completed") == 1
    desk, clerk = [e.payload.child_run_id for e in public if e.kind == "child.started"]
    asked = await first(run, "approval.requested")
    assert (asked.run_id, json.loads(asked.to_json())["child_run_id"]) == (run.id, clerk)

    child = await Run.open(repository, desk)
    own = await journal(child)
    assert [event.seq for event in own] == list(range(1, (await child.snapshot()).last_seq + 1))
    assert (own[0].payload.agent, own[-1].kind) == ("desk", "run.completed")
    assert "approval.requested" in await kinds(child)
    assert ((await child.result()).output, (await child.wait()).usage.model_calls) == (
        "desk's secret",
        5,
    )
    with pytest.raises(PurraError, match="no Run"):
        await Run.open(repository, f"{run.id}.nonesuch")


@pytest.mark.parametrize(("presentation", "extra"), PRESENTATIONS)
async def test_a_tree_survives_a_crash_at_every_commit(repository, presentation, extra):
    bank, crashes = Bank(), 0
    root = three_generations(
        bank, response_presentation=presentation, repository=repository, budgets=Budgets(2000)
    )
    async for crash in crash_points(root, "go", decide=bank.operate):
        assert (crash.snapshot.final_output, bank.paid) == ("done", ["fee", "a"]), crash
        events = await journal(crash.run)
        inner = [e.payload.event if e.kind == "child.event" else e.payload for e in events]
        names = [type(payload).__name__ for payload in inner]
        assert (names.count("ChildStarted"), names.count("ModelCompleted")) == (2, 7 + extra)
        bank.ledger.clear()
        crashes += 1
    assert crashes > 20


async def test_children_run_side_by_side_but_write_one_at_a_time():
    both, writing, most = asyncio.Barrier(2), 0, 0

    @tool(policy="write")
    async def pay():
        nonlocal writing, most
        most = max(most, writing := writing + 1)
        await asyncio.sleep(0.002)
        writing -= 1

    child = named("child", [both.wait, call("pay")], "paid", tools=[pay])
    root = named("root", [call("child", task="x")] * 2, "done", tools=[child.as_tool()])
    assert (tool_results(await root.invoke("go")), most) == (["paid", "paid"], 1)


async def test_dedupe_holds_across_a_tree():
    bank = Bank()
    child = named(
        "child", call("pay", order="a"), "ok", tools=[bank.tool(dedupe=lambda order: order)]
    )
    await named("root", [call("child", task="x")] * 3, "done", tools=[child.as_tool()]).invoke("go")
    assert bank.paid == ["a"]


async def test_a_childs_failure_is_a_tool_error_that_admits_its_writes():
    fault = ModelError("quota_exceeded", "No credit.")
    child = named("child", call("pay", order="a"), fault, tools=[Bank().tool()])
    result = await named("root", call("child", task="x"), "sorry", tools=[child.as_tool()]).invoke(
        "go"
    )
    (told,) = tool_results(result)
    assert result.messages[2].is_error
    assert "quota_exceeded" in told
    assert 'pay {"order":"a"} -> paid a' in told


async def test_cancel_spreads_down_and_an_uncertain_write_stays_pending():
    bank = Bank()
    bank.faults = ["after"]
    payer = named("payer", call("pay", order="a"), tools=[bank.tool()])
    sleeper = named("sleeper", forever)
    tools = [payer.as_tool(), sleeper.as_tool()]
    run = await named(
        "root", [call("payer", task="x"), call("sleeper", task="y")], tools=tools
    ).submit("go")
    await first(run, "tool.uncertain")
    await run.cancel()
    with pytest.raises(RunCanceled):
        await run.result()
    assert [e.payload.status for e in await journal(run) if e.kind == "child.completed"] == [
        "canceled"
    ] * 2
    (item,) = (await run.snapshot()).pending
    await bank.operate(run, item)
    assert ((await run.snapshot()).pending, other_tasks()) == ([], set())


@pytest.mark.parametrize("how", ["deadline", "cancel"])
async def test_one_child_can_be_stopped_while_its_parent_goes_on(how):
    budgets = Budgets(None, deadline_s=0.01 if how == "deadline" else None)
    root = named(
        "root",
        call("slow", task="x"),
        "done",
        tools=[named("slow", forever).as_tool(budgets=budgets)],
    )
    run = await root.submit("go")
    if how == "cancel":
        started = await first(run, "child.started")
        await (await Run.open(root.repository, started.payload.child_run_id)).cancel()
    assert how in tool_results(await run.result())[0]


async def test_a_child_inherits_scope_and_deps_and_may_give_a_typed_answer():
    @dataclass
    class Found:
        n: int

    seen = []

    @tool(policy="read")
    async def peek(ctx: ToolContext):
        seen.append((ctx.scope, ctx.deps))

    child = named("child", call("peek"), '```{"n": 1}```', tools=[peek], output_type=Found)
    root = named("root", call("child", task="x"), "done", tools=[child.as_tool()], deps="pool")
    assert tool_results(await root.invoke("go", scope={"t": 1})) == ['{"n":1}']
    assert seen == [({"t": 1}, "pool")]


@pytest.mark.parametrize(
    ("root_allows", "tool_allows", "offered"),
    [
        (None, None, ["pay", "look"]),
        (["child", "look"], None, ["look"]),
        (None, ["pay"], ["pay"]),
        (["child", "look"], ["pay"], []),
    ],
)
async def test_allowed_tools_only_narrow(root_allows, tool_allows, offered):
    bank = Bank()
    child = named("child", call("pay", order="a"), "ok", tools=[bank.tool(), look])
    root = named(
        "root", call("child", task="x"), "done", tools=[child.as_tool(allowed_tools=tool_allows)]
    )
    await root.invoke("go", allowed_tools=root_allows)
    assert [spec.name for spec in child.model.requests[0].tools] == offered
    assert bool(bank.paid) == ("pay" in offered)


async def test_what_a_child_leaves_of_its_share_comes_back():
    child = named("child", "ok")
    root = named("root", [call("child", task="x")] * 2, "done", tools=[child.as_tool()])
    await root.invoke("go", budgets=Budgets(102))
    assert [r.max_generation_tokens for r in child.model.requests] == [37, 37]
    assert [r.max_generation_tokens for r in root.model.requests] == [
        102,
        98,
        97,
    ]


async def test_an_agent_that_calls_itself_stops_at_the_depth_limit():
    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("agent", task="again")

    agent = agent_of(reply, response_presentation="direct")
    agent.add_tools(agent.as_tool())
    result = await agent.invoke("go", budgets=Budgets(8192))
    assert "tree_depth (8)" in result.output
    assert result.usage.model_calls == 16
    with pytest.raises(PurraError, match="before an Agent's first Run"):
        agent.add_tools(look)


async def test_fan_out_is_bounded_and_an_empty_task_starts_nothing():
    turn = [call("child", task=task) for task in ("a", " ", "b", "c")]
    root = named(
        "root", turn, "done", tools=[named("child", "ok").as_tool()], limits=Limits(children=2)
    )
    a, empty, b, c = tool_results(await root.invoke("go"))
    assert (a, b, "is empty" in empty, "children (2)" in c) == ("ok", "ok", True, True)


async def test_a_changed_sub_agent_is_a_config_mismatch():
    child = named("child", tools=[Bank().tool("confirm")])
    root = named("root", tools=[child.as_tool()])
    run = await root.submit("go", start=False)
    changed = child.replace(tools=[Bank().tool("write")]).as_tool()
    with pytest.raises(PurraError, match="policy of the tool 'pay' in its sub-agent 'child'"):
        await root.replace(tools=[changed]).resume(run.id)
