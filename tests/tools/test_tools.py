"""Tools: schemas, policies, results and failures."""

import asyncio
import json
import threading
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated, Literal

import msgspec
import pytest

from purra import (
    Agent,
    Budgets,
    Document,
    Finish,
    Happened,
    Image,
    Limits,
    NotHappened,
    PurraError,
    RetrieverTool,
    Run,
    RunFailed,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    tool,
)
from purra.testing import ScriptedModel, call

Context = ToolContext[dict]
ORDER = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}


@dataclass
class Line:
    sku: str
    count: int = 1


def agent_for(tools, *turns, images=False, **options):
    """An agent whose model makes these calls, then answers "done"."""
    model = ScriptedModel([*turns, "done"], images=images)
    return Agent(model, tools=tools, budgets=Budgets(None), **options)


def results(result):
    return [message for message in result.messages if message.role == "tool"]


async def result_of(it, /, **arguments):
    [message] = results(await agent_for([it], call(it.name, **arguments)).invoke("go"))
    return message


def ledger_tool(policy, ledger):
    @tool(policy=policy)
    async def pay(cents: int) -> str:
        ledger.append(cents)
        return "paid"

    return pay


async def test_schema_and_arguments_follow_the_signature():
    @tool(policy="read")
    async def quote(
        ctx: ToolContext,
        lines: list[Line],
        day: date,
        cents: Annotated[int, msgspec.Meta(gt=0, description="Price")] = 5,
        speed: Literal["slow", "fast"] = "slow",
    ) -> str:
        """Price an order."""
        assert (lines, day, cents, speed) == ([Line("a")], date(2030, 1, 2), 5, "slow")
        return "ok"

    agent = agent_for([quote], call("quote", lines=[{"sku": "a"}], day="2030-01-02"))
    assert results(await agent.invoke("go"))[0].content == "ok"
    [spec] = agent.model.requests[0].tools
    assert (spec.name, spec.description) == ("quote", "Price an order.")
    assert spec.parameters["required"] == ["lines", "day"]
    assert list(spec.parameters["properties"]) == ["lines", "day", "cents", "speed"]
    assert spec.parameters["properties"]["cents"]["description"] == "Price"
    assert await quote(ToolContext(), [Line("a")], date(2030, 1, 2)) == "ok"


async def test_a_quoted_annotation_may_name_a_local_type():
    @dataclass
    class Point:
        x: int

    @tool(policy="read")
    def move(to: "Point") -> "OnlyForTheTypeChecker":  # noqa: F821
        return to.x

    assert (await result_of(move, to={"x": 3})).content == "3"


def aliased(c: "Context"):
    return c.run_id


def optional(c: ToolContext | None = None):
    return c.run_id


def keyword_only(*, c: ToolContext):
    return c.run_id


def unresolved(c: "ToolContext[OnlyForTheTypeChecker]"):  # noqa: F821
    return c.run_id


def bare(ctx):
    return ctx.run_id


@pytest.mark.parametrize("function", [aliased, optional, keyword_only, unresolved, bare])
async def test_the_context_is_recognised_however_it_is_spelled(function):
    it = tool(policy="read", name="it")(function)
    assert it.parameters["properties"] == {}
    run = await agent_for([it], call("it")).submit("go", run_id="r1")
    assert results(await run.result())[0].content == "r1"


class Counter:
    """Count a line."""

    async def __call__(self, line: "Line", tenant: str = "own"):
        return f"{tenant} {line.count}"

    def method(self, line: "Line", tenant: str = "own"):
        """Count a line."""
        return f"{tenant} {line.count}"


@pytest.mark.parametrize(
    "function", [Counter(), Counter().method, partial(Counter().method, tenant="own")]
)
async def test_any_callable_can_be_a_tool(function):
    it = tool(policy="read", name="count")(function)
    assert it.description == "Count a line."
    assert (await result_of(it, line={"sku": "a"})).content == "own 1"


async def test_the_model_cannot_override_what_a_partial_binds():
    function = partial(Counter().method, tenant="own")
    typed = tool(policy="read")(function)
    assert (typed.name, list(typed.parameters["properties"])) == ("method", ["line"])
    for it in typed, Tool(function, name="count", parameters={}, policy="read"):
        message = await result_of(it, line={"sku": "a"}, tenant="other")
        assert message.is_error and "tenant" in message.content


@pytest.mark.parametrize(
    ("arguments", "said"),
    [({"id": "A"}, "shipped A"), ({"id": 1}, "$.id"), ({}, "id"), ({"id": "A", "x": 1}, "`x`")],
)
async def test_a_json_schema_tool_runs_only_with_arguments_that_it_can_take(arguments, said):
    ship = Tool(lambda ctx, id: f"shipped {id}", name="ship", parameters=ORDER, policy="write")
    message = await result_of(ship, **arguments)
    assert said in message.content
    assert message.is_error == (said != "shipped A")


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ('say "hi"', 'say "hi"'),
        ("\ud800\0", "\ud800\0"),
        (None, "null"),
        ({"é": [1, True]}, '{"é":[1,true]}'),
        (Line("a"), '{"sku":"a","count":1}'),
        (date(2030, 1, 2), '"2030-01-02"'),
        (Image(b"png"), (Image(b"png"),)),
    ],
    ids=ascii,
)
async def test_a_result_reaches_the_model_as_text_json_or_an_image(value, content):
    agent = agent_for([tool(policy="read", name="get")(lambda: value)], call("get"), images=True)
    await agent.invoke("go")
    assert agent.model.requests[1].messages[-1].content == content


async def test_a_large_result_is_cut_with_a_mark():
    get = tool(policy="write", name="get")(lambda: "é" * 100)
    agent = agent_for([get], call("get"), limits=Limits(tool_result_bytes=11))
    [message] = results(await agent.invoke("go"))
    assert message.content.startswith("ééééé\n[cut") and not message.is_error


async def test_scope_and_deps_reach_the_tool_and_not_the_model():
    seen, pool = [], object()

    @tool(policy="write")
    async def note(ctx: ToolContext[object]) -> None:
        seen.append((ctx.scope, ctx.deps, ctx.idempotency_key))

    agent = agent_for([note], [call("note"), call("note")], deps=pool)
    await agent.invoke("go", scope={"tenant": "acme"})
    assert [item[:2] for item in seen] == [({"tenant": "acme"}, pool)] * 2
    assert seen[0][2] != seen[1][2]
    assert "acme" not in repr(agent.model.requests)


async def test_reads_run_side_by_side_whether_plain_or_async():
    threads, tasks = threading.Barrier(2, timeout=30), asyncio.Barrier(2)

    @tool(policy="read")
    def plain(n: int) -> int:
        threads.wait()
        return n

    @tool(policy="read")
    async def waits(n: int) -> int:
        await tasks.wait()
        return n

    turn = [call(name, n=n) for n, name in enumerate(["plain", "waits"] * 2)]
    result = await agent_for([plain, waits], turn).invoke("go")
    assert [message.content for message in results(result)] == ["0", "1", "2", "3"]


async def test_writes_run_alone_in_order_and_after_their_claim():
    log = []

    @tool(policy="write")
    async def put(ctx: ToolContext, n: int) -> None:
        log.append(n)
        reader = await Run.open(agent.repository, ctx.run_id)
        last = [event async for event in reader.events(follow=False)][-1]
        assert (last.kind, last.payload.call_id) == ("tool.started", ctx.call_id)
        await asyncio.sleep(0)
        log.append(n)

    agent = agent_for([put], [call("put", n=n) for n in range(3)])
    assert (await (await agent.submit("go")).wait()).status == "completed"
    assert log == [0, 0, 1, 1, 2, 2]


async def test_each_call_is_decided_alone_and_writes_keep_their_order():
    ledger = []
    turn = [call("pay", cents=n) for n in (1, 2, 3)]
    run = await agent_for([ledger_tool("confirm", ledger)], turn).submit("go")
    first, second, third = (await run.wait()).pending
    assert (first.kind, first.tool, first.arguments) == ("approval", "pay", {"cents": 1})
    first.arguments["cents"] = 999
    await run.approve(third.call_id)
    await run.reject(second.call_id, "too much")
    assert (await run.wait()).status == "waiting" and ledger == []
    await run.approve(first.call_id)
    refusal = results(await run.result())[1]
    assert ledger == [1, 3]
    assert refusal.is_error and "too much" in refusal.content
    await run.approve(first.call_id)
    for contradiction in run.reject(first.call_id), run.approve(second.call_id):
        with pytest.raises(PurraError) as caught:
            await contradiction
        assert caught.value.code == "already_decided"


async def agrees(pending):
    return pending.arguments == {"cents": 5}


@pytest.mark.parametrize(("approver", "paid"), [(agrees, [5]), (lambda pending: False, [])])
@pytest.mark.parametrize("streams", [False, True])
async def test_invoke_and_stream_ask_the_approver(approver, paid, streams):
    ledger = []
    agent = agent_for([ledger_tool("confirm", ledger)], call("pay", cents=5))
    if streams:
        kinds = [event.kind async for event in agent.stream("go", approver=approver)]
        assert kinds[-1] == "run.completed"
    else:
        assert (await agent.invoke("go", approver=approver)).output == "done"
    assert ledger == paid
    assert await agent.repository.list_runs() == []


@pytest.mark.parametrize(
    ("policy", "code"), [("confirm", "approval_required"), ("write", "outcome_uncertain")]
)
async def test_invoke_and_stream_fail_where_a_run_would_wait(policy, code):
    pay = tool(policy=policy, name="pay")(lambda: 1 / 0)
    with pytest.raises(RunFailed) as caught:
        await agent_for([pay], call("pay")).invoke("go")
    ending = [event async for event in agent_for([pay], call("pay")).stream("go")][-1]
    for failure in caught.value, ending.payload:
        assert (failure.code, failure.pending.tool) == (code, "pay")


class OutOfStock(ToolError):
    """It does not call its parent's __init__."""

    def __init__(self, sku):
        self.sku = sku


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("policy", "error", "said"),
    [
        ("write", ToolError("no such order"), "no such order"),
        ("write", OutOfStock("A17"), "A17"),
        ("read", KeyError("x"), "KeyError"),
        ("read", TimeoutError("upstream"), "upstream"),
        ("read", SystemExit(2), "SystemExit"),
        ("read", StopIteration(), "StopIteration"),
        ("read", Unprintable(), "Unprintable"),
    ],
)
async def test_a_failure_goes_to_the_model(policy, error, said):
    @tool(policy=policy, timeout_s=60)
    def fails() -> None:
        raise error

    message = await result_of(fails)
    assert message.is_error and said in message.content


async def hangs():
    await asyncio.Event().wait()


async def test_a_read_that_times_out_tells_the_model():
    message = await result_of(tool(policy="read", timeout_s=0.01)(hangs))
    assert message.is_error and "timed out" in message.content


@pytest.mark.parametrize("times_out", [False, True])
@pytest.mark.parametrize(
    ("outcome", "content", "runs"), [(Happened({"id": 7}), '{"id":7}', 1), (NotHappened(), "ok", 2)]
)
async def test_an_uncertain_write_waits_for_the_host(times_out, outcome, content, runs):
    keys, ledger = [], []

    @tool(policy="write", timeout_s=0.01 if times_out else None)
    async def send(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            await hangs() if times_out else 1 / 0
        return "ok"

    turn = [call("send"), call("pay", cents=1)]
    run = await agent_for([send, ledger_tool("write", ledger)], turn).submit("go")
    [pending] = (await run.wait()).pending
    assert (pending.kind, pending.tool, len(keys), ledger) == ("uncertain", "send", 1, [])
    await run.reconcile(pending.call_id, outcome)
    assert results(await run.result())[0].content == content
    assert (keys, ledger) == ([keys[0]] * runs, [1])


async def test_progress_is_published_from_a_task_or_a_thread():
    @tool(policy="write")
    async def task(ctx: ToolContext) -> None:
        await ctx.progress("half", fraction=0.5)

    @tool(policy="write")
    def thread(ctx: ToolContext) -> None:
        asyncio.run(ctx.progress("nearly"))

    events = agent_for([task, thread], [call("task"), call("thread")]).stream("go")
    reports = [event.payload async for event in events if event.kind == "tool.progress"]
    assert [(report.tool, report.message, report.fraction) for report in reports] == [
        ("task", "half", 0.5),
        ("thread", "nearly", None),
    ]


async def test_call_ids_are_unique_whatever_the_provider_sent():
    turn = [ToolCall(id, "get", "") for id in ("0", "0", "")]
    agent = agent_for([tool(policy="read", name="get")(lambda: 1)], [*turn, Finish("stop")], turn)
    run = await agent.submit("go")
    ids = {e.payload.call_id async for e in run.events() if e.kind == "tool.completed"}
    result = await run.result()
    asked = [request.id for message in result.messages for request in message.tool_calls]
    assert len(ids) == len(set(asked)) == 6
    assert [message.tool_call_id for message in results(result)] == asked


@pytest.mark.parametrize("plans", [False, True])
async def test_a_tool_that_is_not_allowed_is_neither_offered_nor_run(plans):
    ledger = []
    pay = tool(policy="write", name="pay", requires_planning=plans)(lambda: ledger.append(1))
    agent = agent_for([pay, tool(policy="read", name="get")(lambda: 1)], call("pay"))
    result = await agent.invoke("go", allowed_tools=None if plans else ["get"])
    assert [spec.name for spec in agent.model.requests[0].tools] == ["get"]
    assert results(result)[0].is_error and ledger == []


class Index:
    async def retrieve(self, query, *, scope, limit):
        return [Document(str(n), f"{query} {scope}") for n in range(limit + 1)]


class LazyIndex:
    def retrieve(self, query, *, scope, limit):
        assert threading.current_thread() is not threading.main_thread()
        yield from (Document(str(n), f"{query} {scope}") for n in range(limit + 1))


@pytest.mark.parametrize("index", [Index(), LazyIndex()])
async def test_a_search_is_authorised_each_time_and_takes_only_a_query(index):
    verdicts = {"acme": [True, False]}
    search = RetrieverTool(index, authorize=lambda scope: verdicts[scope].pop(0), limit=2)
    assert list(search.parameters["properties"]) == ["query"]
    ask = call("search", query="tea")
    agent = agent_for([search], ask, ask, call("search", query="tea", scope="other"))
    found, denied, widened = results(await agent.invoke("go", scope="acme"))
    assert json.loads(found.content) == [{"id": id, "text": "tea acme"} for id in "01"]
    assert denied.is_error and "not allowed" in denied.content
    assert widened.is_error and "scope" in widened.content
