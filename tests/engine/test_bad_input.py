"""A host's mistake is named before any model call. A model's mistake is told to the model."""

import socket
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import pytest

from purra import (
    Agent,
    Budgets,
    Image,
    Limits,
    Message,
    PurraError,
    Retries,
    RetrieverTool,
    Run,
    SqliteRepository,
    Tool,
    ToolCall,
    ToolContext,
    tool,
)
from purra.testing import ScriptedModel, call
from tests.support import agent_of

read = tool(policy="read")


@read
async def look(n: int = 0) -> str:
    return "seen"


@dataclass
class Dangling:
    part: "Missing"  # noqa: F821


def opaque(peer: socket.socket): ...
def misspelt(peer: "socket.nothing"): ...
def nested(box: Dangling): ...
def variadic(*names: str): ...
def positional(n, /): ...
def late(n: int, ctx: ToolContext): ...


def agent(**options):
    return Agent(ScriptedModel([]), **options)


def foreign(function=lambda: None, **options):
    return Tool(function, **{"name": "it", "policy": "read", "parameters": {}, **options})


def nest(depth):
    return "[" * depth + "]" * depth


def check(caught, code, cause):
    assert caught.value.code == code
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("policy", lambda: tool()),
        ("policy", lambda: tool(opaque)),
        ("policy", lambda: foreign(policy="delete")),
        ("policy", lambda: agent(tools=[opaque])),
        ("'look'", lambda: agent(tools=[look, look])),
        ("tools", lambda: agent(tools=look)),
        ("name", lambda: read(lambda: None)),
        ("name", lambda: foreign(name="a.b")),
        ("callable", lambda: foreign(None)),
        ("callable", lambda: read("look")),
        ("description", lambda: foreign(description=None)),
        ("timeout_s", lambda: foreign(timeout_s=0)),
        ("retrieve", lambda: RetrieverTool(object(), authorize=bool)),
        ("max_run_generation_tokens", lambda: Budgets(-1)),
        ("max_run_generation_tokens", lambda: Budgets(True)),
        ("max_model_calls", lambda: Budgets(None, max_model_calls=1.5)),
        ("deadline_s", lambda: Budgets(None, deadline_s=float("nan"))),
        ("json_depth", lambda: Limits(json_depth=0)),
        ("backoff_s", lambda: Retries(backoff_s=-1)),
        ("max_retries", lambda: agent(retries=-1)),
        ("gateway", lambda: Agent("gpt-4.1-mini")),
        ("repository", lambda: agent(repository="runs.db")),
        ("response_presentation", lambda: agent(response_presentation="live")),
    ],
)
def test_a_bad_setting_is_named(cause, mistake):
    with pytest.raises(PurraError) as caught:
        mistake()
    check(caught, "invalid_argument", cause)


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("`peer`", lambda: read(opaque)),
        ("`peer`", lambda: read(misspelt)),
        ("`box`", lambda: read(nested)),
        ("names", lambda: read(variadic)),
        ("first", lambda: read(late)),
        ("`n`", lambda: foreign(positional)),
        ("object", lambda: foreign(parameters={"type": "array"})),
        ("'it'", lambda: foreign(parameters={"properties": {"n": {"type": "whole"}}})),
        ("'it'", lambda: foreign(parameters={"$ref": "#/$defs/missing"})),
    ],
)
def test_a_tool_with_no_schema_is_named(cause, mistake):
    with pytest.raises(PurraError) as caught:
        mistake()
    check(caught, "invalid_schema", cause)


HUGE_CALL = Message("assistant", "", tool_calls=[ToolCall("1", "look", "x" * 200)])


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ({"input": ""}, "invalid_argument", "empty"),
        ({"input": " \n"}, "invalid_argument", "empty"),
        ({"input": []}, "invalid_argument", "empty"),
        ({"input": None}, "invalid_argument", "input"),
        ({"input": ["hi"]}, "invalid_argument", "Message"),
        ({"input": [{"role": "robot", "content": "hi"}]}, "invalid_argument", "role"),
        ({"input": [{"role": "user", "content": 5}]}, "invalid_argument", "content"),
        ({"input": [Message("user", [Image(b"png")])]}, "capability_missing", "image"),
        ({"input": "é" * 51}, "limit_exceeded", "input_bytes"),
        ({"input": [HUGE_CALL, Message("user", "hi")]}, "limit_exceeded", "input_bytes"),
        ({"scope": [[[[]]]]}, "limit_exceeded", "json_depth"),
        ({"scope": object()}, "invalid_argument", "scope"),
        ({"budgets": 0}, "invalid_argument", "budgets"),
        ({"allowed_tools": ["pay"]}, "invalid_argument", "pay"),
        ({"allowed_tools": "look"}, "invalid_argument", "list"),
        ({"allowed_tools": look}, "invalid_argument", "list"),
        ({"max_generation_tokens": 0}, "invalid_argument", "max_generation_tokens"),
        ({"planning_mode": "planned"}, "planner_missing", "planner"),
    ],
)
async def test_a_bad_submission_is_refused_with_nothing_stored_or_sent(options, code, cause):
    it = agent(tools=[look], budgets=Budgets(None), limits=Limits(input_bytes=100, json_depth=3))
    for start in it.submit, it.invoke, lambda **options: anext(it.stream(**options)):
        with pytest.raises(PurraError) as caught:
            await start(**{"input": "go", **options})
        check(caught, code, cause)
    assert it.model.requests == await it.repository.list_runs() == []


async def test_a_subclass_of_str_is_text():
    class Markup(str):
        pass

    it = Agent(ScriptedModel(["hi"]), name=Markup("a"), instructions=Markup("Be brief."))
    run = await it.submit(Markup("go"), budgets=Budgets(None), scope={"user": Markup("ana")})
    assert (await run.result()).output == "hi"


@pytest.mark.parametrize("is_sqlite", [False, True])
async def test_a_file_that_is_not_our_database_is_refused_and_left_alone(tmp_path, is_sqlite):
    path = tmp_path / "notes.db"
    if is_sqlite:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE notes (text)")
    else:
        path.write_text("Dear diary. " * 100)
    before = path.read_bytes()
    with pytest.raises(PurraError, match=r"notes\.db"):
        async with SqliteRepository(path) as repository:
            await agent(repository=repository).submit("go", budgets=Budgets(None))
    assert path.read_bytes() == before


async def test_a_bad_decision_is_named():
    it = Agent(ScriptedModel([call("it")]), tools=[foreign(policy="confirm")])
    run = await it.submit("go", budgets=Budgets(None))
    [pending] = (await run.wait()).pending
    for code, mistake in [
        ("unknown_run", lambda: Run.open(it.repository, "other")),
        ("unknown_call", lambda: run.approve("other")),
        ("not_pending", lambda: run.answer(pending.call_id, "yes")),
        ("invalid_argument", lambda: run.reconcile(pending.call_id, True)),
        ("invalid_argument", lambda: anext(run.events(after=-1))),
        ("invalid_argument", lambda: it.invoke("go", approver=True)),
    ]:
        with pytest.raises(PurraError) as caught:
            await mistake()
        assert caught.value.code == code
    assert (await run.snapshot()).pending == [pending]


@pytest.mark.parametrize(
    ("name", "arguments", "code", "cause"),
    [
        ("look", '{"n": ', "invalid_arguments", "not valid JSON"),
        ("look", '{"n": NaN}', "invalid_arguments", "not valid JSON"),
        ("look", "[1]", "invalid_arguments", "object"),
        ("look", '{"n": "one"}', "invalid_arguments", "$.n"),
        ("look", '{"m": 1}', "invalid_arguments", "`m`"),
        ("peek", "{}", "unknown_tool", "Tools: look"),
        ("no such.tool", "{}", "unknown_tool", "no such.tool"),
        ("look", f'{{"n": {nest(200)}}}', "limit_exceeded", "json_depth"),
        ("look", f'{{"n": {nest(100_000)}}}', "limit_exceeded", "json_depth"),
        ("look", f'{{"n": "{"x" * 300_000}"}}', "limit_exceeded", "arguments_bytes"),
    ],
    ids=lambda value: value[:20],
)
async def test_a_model_is_told_of_its_mistake_and_the_run_goes_on(name, arguments, code, cause):
    model = ScriptedModel([[ToolCall("1", name, arguments), call("look")], "done"])
    it = Agent(model, tools=[look], limits=Limits(arguments_bytes=250_000))
    events = [event async for event in it.stream("go")]
    assert [event.payload.code for event in events if event.kind == "tool.failed"] == [code]
    assert events[-1].kind == "run.completed"
    told, sibling = model.requests[1].messages[-2:]
    assert told.is_error and told.tool_call_id == "1" and cause in told.content
    assert sibling.content == "seen"


def test_the_default_limits():
    limits, mib = Limits(), 2**20
    assert (limits.input_bytes, limits.tool_result_bytes, limits.json_depth) == (32 * mib, mib, 200)
    assert limits.stream_event_bytes == limits.arguments_bytes == 16 * mib


@pytest.mark.parametrize("option", ["priority", "session"])
async def test_invoke_refuses_an_option_that_only_submit_has(option):
    with pytest.raises(TypeError, match=f"no option '{option}'"):
        await agent_of(["Hi."]).invoke("Hi", **{option: 3})
