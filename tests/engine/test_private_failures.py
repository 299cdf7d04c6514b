"""What the host's own code raises reaches the host, and never the public."""

import json
from dataclasses import dataclass

import pytest

from purra import (
    Context,
    Limits,
    Message,
    ModelError,
    PurraError,
    Run,
    RunFailed,
    SqliteRepository,
    ToolContext,
    ToolError,
    faas,
    tool,
)
from purra.testing import call
from tests.support import agent_of, journal

SECRET = "row 7 says hush"


def raising(error):
    async def function(*args):
        raise error

    return function


class Asking:
    def __init__(self, tasks):
        self.tasks = tasks

    async def plan(self, request):
        await self.tasks.call([Message("user", "think")])


@dataclass
class Checked:
    cents: int

    def __post_init__(self):
        raise ValueError(SECRET)


def planning(factory, replies=()):
    return agent_of([call("make_plan"), *replies], planner_factory=factory)


FAILURES = {
    "context_failed": lambda: agent_of([], context=Context(providers=[raising(KeyError(SECRET))])),
    "gateway_error": lambda: agent_of([OSError(SECRET)]),
    "tool_error in a gateway": lambda: agent_of([ToolError(SECRET)]),
    "tool_error in a planner's gateway": lambda: planning(Asking, [ToolError(SECRET)]),
    "planner_failed": lambda: planning(raising(RuntimeError(SECRET))),
    "no_plan_today": lambda: planning(raising(PurraError("no_plan_today", SECRET))),
    "gateway_error in a planner": lambda: planning(Asking, [OSError(SECRET)]),
    "invalid_output": lambda: agent_of(lambda request: '{"cents": 1}', output_type=Checked),
}


@pytest.mark.parametrize("cause", FAILURES)
async def test_the_text_of_an_exception_is_for_the_host_alone(cause, caplog):
    agent = FAILURES[cause]()
    run = await agent.submit("go")
    with pytest.raises(RunFailed, match=SECRET) as raised:
        await run.result()
    assert raised.value.code == cause.split()[0]
    told = {it.visibility for it in await journal(run) if SECRET in it.to_json()}
    assert (told, SECRET in caplog.text) == ({"private"}, True)
    assert SECRET in (await (await Run.open(agent.repository, run.id)).snapshot()).error.message


async def test_any_gateway_error_is_private_because_format_1_gave_host_exceptions_that_code():
    run = await agent_of([ModelError("gateway_error", SECRET)]).submit("go")
    assert SECRET in (await run.wait()).error.message
    assert {it.visibility for it in await journal(run) if SECRET in it.to_json()} == {"private"}


async def test_a_parents_model_is_not_told_the_text_of_an_exception():
    child = FAILURES["context_failed"]().as_tool("child")
    result = await agent_of([call("child", task="x"), "done"], child).invoke("go")
    assert "context_failed" in result.messages[2].text
    assert SECRET not in result.messages[2].text


def test_the_caller_of_a_function_is_not_told_the_text_of_an_exception(tmp_path):
    class Platform:
        def get_stream(self):
            return self

        def write(self, line):
            assert SECRET not in line

    repository = SqliteRepository(tmp_path / "runs.db")
    handle = faas.handler(FAILURES["context_failed"]().replace(repository=repository))
    with pytest.raises(RunFailed, match=r"context_failed: A context provider failed\.$"):
        handle({"message": "go"}, Platform())


@pytest.mark.parametrize("planned", [False, True])
async def test_a_providers_refusal_stays_public(planned):
    refusal = ModelError("quota_exceeded", "Top up your account.")
    run = await (planning(Asking, [refusal]) if planned else agent_of([refusal])).submit("go")
    ending = [event async for event in run.events()][-1]
    assert ending.payload.message == "Top up your account."


@pytest.mark.parametrize("error", [TypeError("a bug"), KeyError("a bug")], ids=repr)
@pytest.mark.parametrize("place", ["engine.driver.decide", "core.machine.fold.apply"])
async def test_a_bug_in_the_engine_is_not_called_damage(monkeypatch, place, error):
    def broken(*args, **options):
        raise error

    agent = agent_of(["done"], lease_s=0.05)
    run_id = (await agent.submit("go", start=False)).id
    monkeypatch.setattr(f"purra.{place}", broken)
    with pytest.raises(PurraError) as raised:
        await (await agent.resume(run_id)).result()
    assert (raised.value.code, raised.value.__cause__) == ("internal_error", error)
    assert "backup" not in raised.value.message
    monkeypatch.undo()
    assert (await (await agent.resume(run_id)).result()).output == "done"


async def test_json_depth_has_a_ceiling_at_which_everything_works():
    @tool(policy="confirm")
    async def keep(ctx: ToolContext, data: dict):
        return ctx.scope == {"a": data}

    def nested(depth):
        return json.loads('{"a":' * depth + "1" + "}" * depth)

    limits, context = Limits(json_depth=10_000), Context(providers=[lambda request: None])
    agent = agent_of([call("keep", data=nested(399)), "done"], keep, limits=limits, context=context)
    with pytest.raises(PurraError, match=r"json_depth \(400\).*cannot be raised"):
        await agent.submit("go", scope=nested(401))
    run = await agent.submit("go", scope=nested(400))
    await run.approve((await run.wait()).pending[0].call_id)
    assert (await run.result()).messages[2].text == "true"
    assert (await run.snapshot()).scope == nested(400)
    assert all(event.to_json() for event in await journal(run))
