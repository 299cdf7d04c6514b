"""Who sees the answer, and which call writes it."""

import asyncio

import pytest

from purra import Agent, Budgets, Message, ModelError, ReasoningDelta, Run, tool
from purra.testing import ScriptedModel, call


@tool(policy="read")
async def look() -> str:
    return "seen"


def script(request):
    if request.purpose == "presentation":
        return ["fi", "nal"]
    if request.tools and request.messages[-1].role == "user":
        return ["aside", call("look")]
    return [ReasoningDelta("thought"), "dra", "ft"]


async def finished(model, mode, tools=(look,), **options):
    agent = Agent(model, tools=tools, response_presentation=mode, budgets=Budgets(None))
    run = await agent.submit("go", **options)
    return run, [event async for event in run.events()]


def deltas(events):
    return [event.payload.text for event in events if event.kind == "output.delta"]


@pytest.mark.parametrize(
    ("mode", "tools", "purposes", "shown", "output"),
    [
        ("model_live", [look], ["work", "work", "presentation"], ["fi", "nal"], "final"),
        ("model_live", [], ["work"], ["dra", "ft"], "draft"),
        ("direct", [look], ["work", "work"], ["aside", "dra", "ft"], "draft"),
        ("none", [look], ["work", "work"], [], "draft"),
        ("none", [], ["work"], [], "draft"),
    ],
)
async def test_each_mode(mode, tools, purposes, shown, output):
    model = ScriptedModel(script)
    run, events = await finished(model, mode, tools)
    assert [request.purpose for request in model.requests] == purposes
    assert deltas(events) == shown
    result = await run.result()
    assert result.output == (await run.snapshot()).final_output == output
    assert result.messages[-1] == Message("assistant", output)
    finals = [event.payload.output for event in events if event.kind == "output.final"]
    assert finals == ([] if mode == "none" else [output])


async def test_model_live_keeps_its_working_calls_private():
    model = ScriptedModel(script)
    run, events = await finished(model, "model_live")
    public = "".join(event.to_json() for event in events)
    assert not any(word in public for word in ("aside", "draft", "thought", "seen"))
    last = model.requests[-1]
    assert not last.tools
    assert {"seen", "draft"} <= {message.text for message in last.messages}
    assert [m.text for m in (await run.result()).messages] == ["go", "aside", "seen", "final"]


async def test_a_run_with_no_allowed_tools_needs_no_extra_call():
    _, events = await finished(ScriptedModel(script), "model_live", allowed_tools=[])
    assert deltas(events) == ["dra", "ft"]


async def test_the_presentation_call_runs_no_tool():
    def stubborn(request):
        return ["final", call("look")] if request.purpose == "presentation" else "draft"

    run, _ = await finished(ScriptedModel(stubborn), "model_live")
    result = await run.result()
    assert (result.output, result.usage.tool_calls) == ("final", 0)


@pytest.mark.parametrize("mode", ["model_live", "direct"])
async def test_text_is_seen_before_the_reply_ends(mode):
    seen = asyncio.Event()

    def reply(request):
        private = mode == "model_live" and request.purpose == "work"
        return "draft" if private else ["a", seen.wait, "b"]

    agent = Agent(ScriptedModel(reply), tools=[look], response_presentation=mode)
    async for event in agent.stream("go"):
        if event.kind == "output.delta":
            seen.set()
    assert event.kind == "run.completed"


async def test_under_none_the_answer_is_there_for_whoever_asks():
    agent = Agent(ScriptedModel(script), tools=[look], response_presentation="none")
    events = [event async for event in agent.stream("go")]
    assert [(event.kind, event.visibility) for event in events] == [
        ("run.started", "public"),
        ("tool.started", "public"),
        ("tool.completed", "public"),
        ("output.final", "private"),
        ("run.completed", "public"),
    ]
    assert events[-2].payload.output == "draft"
    run = await agent.submit("go", budgets=Budgets(None))
    assert (await (await Run.open(agent.repository, run.id)).result()).output == "draft"
    assert deltas([event async for event in run.events(private=True)]) == []


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (["secret"], None),
        (["secret", "secret", "secret"], "output_limit"),
        (["secret", ValueError("cannot parse 'secret'")], "gateway_error"),
        ([ModelError("provider_error", "Bad chunk: {'content': 'secret'")], "provider_error"),
    ],
)
async def test_under_none_no_public_event_or_error_carries_the_answer(reply, code):
    run, events = await finished(ScriptedModel([reply]), "none", max_generation_tokens=2)
    error = (await run.snapshot()).error
    assert (error and error.code) == code
    assert "secret" not in "".join(event.to_json() for event in events) + str(error)
