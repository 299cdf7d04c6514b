"""Each change is reported once, at its first place."""

import re
from dataclasses import dataclass

import pytest

from purra import (
    Allow,
    Budgets,
    Context,
    Deny,
    File,
    Flow,
    Happened,
    Hooks,
    Image,
    Limits,
    Message,
    ModelWorkPlanner,
    Plan,
    PlanStep,
    PurraError,
    Refused,
    Setup,
    Workflow,
    tool,
)
from purra.testing import ScriptedModel, call, replay
from tests.replay.desk import INSTRUCTIONS, REPLIES, ask_above, desk, finish, recorded
from tests.support import agent_of, other_tasks

REFUND = 'tool call ID, refund {"order_id":"A17","cents":700}'
TRACK = 'tool call ID, track {"order_id":"A17"}'
FOUND = "gives: A17 is in Tromsø \ud83c"


def told(differences):
    return [
        (re.sub(r"tool call \w+", "tool call ID", it.where), it.was, it.now) for it in differences
    ]


def refuse(*_):
    raise Refused("Not here.")


async def by_number(order_id: int) -> str:
    """Find an order."""


async def with_depot(order_id: str, depot: str = "") -> str:
    """Find an order."""


async def reworded(order_id: str) -> str:
    """Locate an order."""


CHANGES = {
    "prompt": (
        {"instructions": "You work at a support desk. Be kind."},
        ("model call 1, instructions", INSTRUCTIONS, "You work at a support desk. Be kind."),
    ),
    "no prompt": (
        {"instructions": None},
        ("model call 1, instructions", INSTRUCTIONS, "(nothing)"),
    ),
    "tenant's prompt": (
        {"hooks": {"setup": lambda ctx: Setup(instructions="Tenant.")}},
        ("model call 1, instructions", INSTRUCTIONS, "Tenant."),
    ),
    "description": (
        {"track": reworded},
        ("model call 1, tool 'track', description", "Find an order.", "Locate an order."),
    ),
    "new parameter": (
        {"track": with_depot},
        (
            "model call 1, tool 'track', parameters at properties.depot",
            "(nothing)",
            '{"type": "string", "default": ""}',
        ),
    ),
    "model": (
        {"replies": ScriptedModel([], model="newer")},
        ("model call 1, model", "scripted", "newer"),
    ),
    "limit": (
        {"replies": ScriptedModel([], max_generation_tokens=50)},
        ("model call 1, max_generation_tokens", "4096", "50"),
    ),
    "laxer review": (
        {"review": ask_above(1000)},
        (REFUND, "asks for approval: A large one.", "runs as a write"),
    ),
    "stricter review": (
        {
            "hooks": {
                "review": lambda ctx, tool, arguments: Deny("No.") if tool == "track" else None
            }
        },
        (TRACK, "runs as a read", "fails: Not run: this call is not allowed. No."),
    ),
    "policy": (
        {"policy": "confirm", "review": lambda ctx, **_: None},
        (REFUND, "asks for approval: A large one.", "asks for approval"),
    ),
    "on_input": (
        {"hooks": {"on_input": lambda ctx, messages: "Refund ***"}},
        ("model call 1, message 2", "user: Refund A17", "user: Refund ***"),
    ),
    "refused input": (
        {"hooks": {"on_input": refuse}},
        ("the input", "is taken", "is refused: Not here."),
    ),
    "on_result": (
        {"hooks": {"on_result": lambda ctx, tool, content: content.replace("A17", "***")}},
        (TRACK, FOUND, FOUND.replace("A17", "***")),
    ),
    "on_output": (
        {"hooks": {"on_output": lambda ctx, output: output.upper()}},
        ("the answer", "answers: Refunded.", "answers: REFUNDED."),
    ),
    "refused output": (
        {"hooks": {"on_output": refuse}},
        ("the answer", "answers: Refunded.", "on_output refuses it: Not here."),
    ),
    "presentation": (
        {"response_presentation": "direct"},
        ("model call 4", "has the model present its answer", "answers: Refunded."),
    ),
    "provider": (
        {"context": Context(providers=[str])},
        ("model call 1", "calls the model", "asks its context providers"),
    ),
}


@pytest.mark.parametrize(("change", "expected"), CHANGES.values(), ids=CHANGES)
async def test_one_change(change, expected):
    called = []
    assert told(await replay(desk(called, **change), await recorded())) == [expected]
    assert called == []


async def test_several_changes_come_in_order_and_read_well():
    run = await recorded()
    today = desk([], instructions="Be kind.", track=with_depot, review=lambda ctx, **_: Allow())
    prompt, schema, review = await replay(today, run)
    assert [it.kind for it in (prompt, schema, review)] == ["request", "request", "action"]
    assert prompt.run_id == run.id
    assert str(prompt) == f"model call 1, instructions: was {INSTRUCTIONS!r}, now 'Be kind.'"
    assert repr([prompt]) == f"[<Difference in {prompt}>]"


async def test_a_schema_that_refuses_the_recorded_call():
    schema, refusal = told(await replay(desk([], track=by_number), await recorded()))
    place = "model call 1, tool 'track', parameters at properties.order_id.type"
    assert schema == (place, '"string"', '"integer"')
    assert refusal[:2] == (TRACK, "runs as a read")
    assert refusal[2].startswith("fails: Invalid arguments")


async def test_tools_that_come_and_go():
    extra = tool(policy="read", name="extra")(reworded)
    differences = told(await replay(desk([], tools=[extra]), await recorded()))
    assert differences[0] == ("model call 1, tool 'track'", "offered", "not offered")
    assert differences[3] == ("model call 1, tool 'extra'", "not offered", "offered")
    assert differences[4][2].startswith("fails: There is no tool 'track'")


async def test_a_long_prompt_is_cut_to_the_change_and_the_limit_that_it_moves_is_left_out():
    def build(word):
        model = ScriptedModel(["Hello."], context_window=9000)
        return agent_of(model, instructions=f"{'before ' * 500}{word}{' after' * 500}")

    [it] = await replay(build("a much longer word"), await finish(await build("old").submit("Hi")))
    assert re.fullmatch(r"\.\.\..{0,60} old after.{0,140}\.\.\.", it.was)
    assert "before a much longer word after" in it.now


async def test_a_filter_that_is_gone_or_a_lower_limit_on_results():
    run = await recorded(hooks={"on_result": lambda *_: None})
    assert told(await replay(desk([]), run))[0][1:] == (
        "is filtered by on_result",
        "has no such hook",
    )
    [cut] = await replay(desk([], limits=Limits(tool_result_bytes=10)), await recorded())
    assert "tool_result_bytes" in cut.now


def returning(result, *, q="", limits=None, hooks=None, **abilities):
    look = tool(policy="read", name="look")(lambda q="": result)
    model = ScriptedModel([call("look", q=q), "Ok."], **abilities)
    return agent_of(model, look, limits=limits or Limits(), hooks=hooks)


PDF = File(b"%PDF", "application/pdf", name="a.pdf")


@pytest.mark.parametrize(
    ("result", "was", "now", "words"),
    [
        ("x" * 10, {"limits": Limits(tool_result_bytes=9)}, {}, "has tool_result_bytes="),
        ("x", {"limits": Limits(arguments_bytes=20), "q": "y" * 50}, {}, "has arguments_bytes="),
        (Image(b"png"), {"images": True}, {}, "an image, left out"),
        (Image(b"png"), {}, {"images": True}, "gives its images too"),
        (PDF, {"files": True}, {}, "a.pdf, left out"),
        (PDF, {}, {"files": True}, "gives its files too"),
        ("x", {}, {"hooks": Hooks(on_result=lambda *_: "masked")}, "gives: masked"),
    ],
)
async def test_a_result_that_would_reach_the_model_otherwise(result, was, now, words):
    run = await finish(await returning(result, **was).submit("Go"))
    assert await replay(returning(result, **was), run) == []
    [difference] = await replay(returning(result, **now), run)
    assert difference.where.startswith("tool call")
    assert words in difference.now


async def test_a_higher_limit_or_a_new_ability_that_the_run_had_no_use_for():
    run = await finish(await returning(PDF, limits=Limits(tool_result_bytes=99)).submit("Go"))
    assert await replay(returning(PDF, images=True), run) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [({}, "has an image"), ({"images": True, "limits": Limits(input_bytes=2)}, "input_bytes")],
)
async def test_input_that_would_now_be_refused(change, words):
    run = await finish(await returning("x", images=True).submit([Message("user", [Image(b"png")])]))
    [difference] = await replay(returning("x", **change), run)
    assert (difference.where, words in difference.now) == ("the input", True)


async def test_a_write_in_doubt_that_would_be_settled_in_another_way():
    def build(**options):
        failures = [ConnectionError()]

        @tool(policy="write", **options)
        async def pay() -> str:
            if failures:
                raise failures.pop()
            return "paid"

        return agent_of([call("pay"), "Ok."], pay)

    ways = {
        "runs again": {"idempotent": True},
        "is put to its reconcile": {"reconcile": lambda ctx: Happened("paid")},
        "waits for the host": {},
    }
    for was, former in ways.items():
        async with build(**former) as agent:
            await (run := await agent.submit("Pay")).wait()
        for now, options in ways.items():
            found = [(it.was, it.now) for it in await replay(build(**options), run)]
            # A new reconcile is not called, and may be as unable to tell.
            is_same = was == now or (not former and "reconcile" in options)
            assert found == (
                [] if is_same else [tuple(f"is in doubt, and {it}" for it in (was, now))]
            )


async def test_a_later_message_that_differs_after_many_that_do_not():
    replies = [*(call("look", q=str(it)) for it in range(5)), "Ok."]
    look = tool(policy="confirm", name="look")(lambda q: "found")
    async with agent_of(replies, look) as agent:
        run = await agent.submit("Go")
        for number in range(5):
            [item] = (await run.wait()).pending
            if number == 3:
                await run.steer("Hurry.")
            await run.approve(item.call_id)
        await run.result()
    hooks = Hooks(on_input=lambda ctx, messages: messages[0].text.replace("Hurry", "Wait"))
    assert told(await replay(agent.replace(hooks=hooks), run)) == [
        ("model call 5, message 10", "user: Hurry.", "user: Wait.")
    ]


async def test_a_waiting_run_shows_a_changed_review():
    async with desk([], REPLIES[1:]) as agent:
        await (run := await agent.submit("Refund A17")).wait()
    [difference] = await replay(desk([], review=ask_above(1000)), run)
    assert difference.now == "runs as a write"


async def test_a_sub_agent_is_named_and_reported_once_for_all_its_runs():
    def build(instructions):
        child = agent_of(lambda _: "Found.", name="clerk", instructions=instructions)
        return agent_of(
            [[call("clerk", task="A"), call("clerk", task="B")], "Ok."], child.as_tool()
        )

    run = await finish(await build("Look.").submit("Go"))
    [difference] = await replay(build("Search."), run)
    assert difference.where == "sub-agent 'clerk', model call 2, instructions"
    assert difference.run_id.startswith(f"{run.id}.")


async def test_a_typed_output_is_checked_by_todays_type():
    @dataclass
    class Verdict:
        refund: bool

    run = await finish(await agent_of(['{"refund": true}'], output_type=Verdict).submit("Go"))

    @dataclass
    class Verdict:
        refund: bool
        reason: str

    schema, answer = told(await replay(agent_of([], output_type=Verdict), run))
    assert schema[0] == "model call 1, output schema at properties.reason"
    assert answer == ("the answer", 'answers: {"refund": true}', "calls the model")


async def test_planners_are_todays_code():
    class Fixed:
        def __init__(self, tasks):
            self._tasks = tasks

        async def plan(self, request):
            await self._tasks.call([Message("user", "Think.")])
            return Plan([PlanStep("1", "Say hello.")])

    plan = '{"steps": [{"id": "1", "goal": "Greet."}]}'
    agent = agent_of([plan, "Hello."], planner_factory=ModelWorkPlanner, instructions="Be brief.")
    run = await finish(await agent.submit("Go", planning_mode="planned"))
    assert await replay(agent, run) == []
    [prompt] = await replay(agent.replace(instructions="Be kind."), run)
    assert prompt.where.startswith("model call 1,")
    *_, step = await replay(agent.replace(planner_factory=Fixed), run)
    assert ("Greet." in step.was, "Say hello." in step.now) == (True, True)
    [none] = await replay(agent.replace(planner_factory=None), run)
    assert none.now == "has no planner"


async def test_a_planner_that_is_left_waiting_is_stopped():
    run = await finish(await agent_of(["Hello."]).submit("Go"))
    planned = agent_of(['{"steps": []}'], planner_factory=ModelWorkPlanner)
    stopped = await finish(await planned.submit("Go", planning_mode="planned", budgets=Budgets(1)))
    tasks = other_tasks()
    assert await replay(planned.replace(model=ScriptedModel([], context_window=10)), stopped)
    assert await replay(planned, run)
    assert other_tasks() <= tasks


def booking(called, *, cents=700, closing="Bye", instructions="Write.", replies=()):
    @tool(policy="confirm")
    async def charge(cents: int) -> str:
        called.append("charge")
        return "charged"

    async def forecast(city: str) -> str:
        called.append("forecast")
        return "rain"

    writer = agent_of(replies, name="writer", instructions=instructions)

    async def book(flow: Flow, city: str) -> str:
        weather = await flow.step(forecast, city)
        await flow.call(charge, cents=cents)
        return f"{await flow.run(writer, weather)} {closing}"

    return Workflow(book, tools=[charge], agents=[writer], budgets=Budgets(None))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        (
            {"cents": 5},
            (
                "step 2",
                'asks for flow.call(charge) {"cents":700}',
                'asks for flow.call(charge) {"cents":5}',
            ),
        ),
        ({"closing": "Ciao"}, ("the answer", "answers: Wet. Bye", "answers: Wet. Ciao")),
        (
            {"instructions": "Sing."},
            ("sub-agent 'writer', model call 1, instructions", "Write.", "Sing."),
        ),
    ],
)
async def test_a_workflow(change, expected):
    run, called = await finish(await booking([], replies=["Wet."]).submit("Oslo")), []
    assert told(await replay(booking(called, **change), run)) == [expected] * bool(expected)
    assert called == []


async def test_a_workflow_that_fails_with_another_exception():
    def build(error):
        async def book(flow: Flow, city: str) -> str:
            raise error

        return Workflow(book, budgets=Budgets(None))

    run = await finish(await build(KeyError("Oslo")).submit("Oslo"))
    assert await replay(build(KeyError("Reworded")), run) == []
    [difference] = await replay(build(TypeError()), run)
    assert ("KeyError" in difference.was, "TypeError" in difference.now) == (True, True)


async def test_an_agents_run_is_not_for_a_workflow():
    with pytest.raises(PurraError, match="its Agent 'agent' is no Workflow") as raised:
        await replay(booking([]), await recorded())
    assert raised.value.code == "not_replayable"
