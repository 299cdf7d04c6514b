"""Getting a plan: the modes, the planners, streaming, validation and repair."""

import asyncio
import threading

import pytest

from purra import (
    Budgets,
    Limits,
    Message,
    ModelError,
    Plan,
    PlanStep,
    PurraError,
    ReasoningDelta,
    Retries,
)
from purra.testing import ScriptedModel, call
from tests.planning.support import (
    offered_tools,
    payloads,
    plan,
    plan_history,
    planner_of,
    planner_prompts,
    planning_agent,
    run_planned,
    step,
)
from tests.support import check_history, first, forever, kinds, other_tasks

ONE = plan(step("a"))


async def test_auto_does_not_plan_unless_asked():
    agent, ran = planning_agent([call("look"), "Done."])
    run = await agent.submit("Help me")
    assert ((await run.result()).output, ran, await plan_history(run)) == ("Done.", ["look"], [])
    assert offered_tools(agent)[0] == ["look", "pay", "broken", "make_plan"]


@pytest.mark.parametrize("calls", [["make_plan"], ["pay"], ["look", "pay"]])
async def test_auto_plans_before_any_call_of_the_turn_runs(calls):
    agent, ran = planning_agent(
        [list(map(call, calls)), plan(step("a", "pay")), call("pay"), "Done."]
    )
    run = await agent.submit("Help me")
    check_history((await run.result()).messages)
    assert (ran, await plan_history(run)) == (["pay"], ["start", "+a"])
    public = [event async for event in run.events()]
    assert [event.kind for event in public[:2]] == ["run.started", "planning.started"]
    assert not any("make_plan" in str(event.to_json()) for event in public)


@pytest.mark.parametrize(
    ("mode", "options"), [("reactive", {}), ("auto", {"planner_factory": None})]
)
async def test_a_reactive_run_neither_offers_nor_runs_what_needs_a_plan(mode, options):
    agent, ran = planning_agent([[call("pay"), call("make_plan")], "Done."], **options)
    run = await agent.submit("Help me", planning_mode=mode)
    await run.result()
    assert (ran, await plan_history(run), offered_tools(agent)[0]) == ([], [], ["look", "broken"])
    assert [it.code for it in await payloads(run, "tool.failed")] == ["unknown_tool"] * 2


async def test_planned_needs_a_planner():
    agent, _ = planning_agent([], planner_factory=None)
    with pytest.raises(PurraError) as raised:
        await run_planned(agent)
    assert raised.value.code == "planner_missing"
    assert not await agent.repository.list_runs()


async def test_the_model_planner_needs_a_gateway_that_streams():
    agent, _ = planning_agent(ScriptedModel([], streaming=False))
    _, snapshot = await run_planned(agent)
    assert (snapshot.error.code, agent.model.requests) == ("capability_missing", [])


@pytest.mark.parametrize("structured", [True, False])
async def test_structured_output_is_used_where_the_gateway_has_it(structured):
    agent, _ = planning_agent(ScriptedModel([ONE, "Done."], structured_output=structured))
    await run_planned(agent, allowed_tools=["look"])
    request = agent.model.requests[0]
    assert "look: Look at the order." in request.messages[0].text
    assert "broken" not in request.messages[0].text + str(request.output_schema)
    assert ("'enum': ['look']" in str(request.output_schema), request.tools) == (structured, ())


@pytest.mark.parametrize(
    "reply",
    [
        f"```json\n{plan(step('1'), indent=2)}\n```",
        f"Here is the plan:\n{plan(step('1'))}\nGood luck!",
        f"It has the form {{notes, steps}}:\n```json\n{plan(step('1'))}\n```\nSee {{above}}.",
        '{"steps": [{"id": 1, "goal": "Do it", "tools": null, "why": "because"}]}',
    ],
)
async def test_a_plan_is_read_as_real_models_write_it(reply):
    run, _ = await run_planned(planning_agent([reply, "Done."])[0])
    assert await plan_history(run) == ["start", "+1"]


async def test_a_note_is_published_once_it_is_complete_and_reasoning_never():
    text, go = plan(step("a"), notes=['Check "A]1" é', "Then reply"]), asyncio.Event()
    cut = text.index("Then") + 2
    agent, _ = planning_agent(
        [[ReasoningDelta("hidden"), *text[:cut], go.wait, *text[cut:]], "Done."]
    )
    run = await agent.submit("Help me", planning_mode="planned")
    await first(run, "planning.progress")
    assert [it.text for it in await payloads(run, "planning.progress")] == ['Check "A]1" é']
    go.set()
    await run.result()
    assert [it.text for it in await payloads(run, "planning.progress")][1:] == ["Then reply"]
    assert [it.text for it in await payloads(run, "planning.delta")] == list(text)
    assert "hidden" not in str([event async for event in run.events()])


async def test_a_late_subscriber_replays_the_same_fragments_with_attempts_told_apart():
    died = ['{"notes": ["one", "hal', ModelError("provider_error", "cut", retryable=True)]
    bad, good = plan(notes=["two"]), plan(step("a"), notes=["three"])
    agent, _ = planning_agent(
        [died, [bad[:9], bad[9:]], list(good), "Done."], retries=Retries(backoff_s=0)
    )
    run = await agent.submit("Help me", planning_mode="planned")
    live = [event async for event in run.events()]
    assert [event async for event in run.events()] == live
    texts = {}
    for delta in await payloads(run, "planning.delta"):
        texts[delta.attempt] = texts.get(delta.attempt, "") + delta.text
    assert texts == {1: died[0], 2: bad, 3: good}
    notes = [(it.attempt, it.text) for it in await payloads(run, "planning.progress")]
    assert notes == [(1, "one"), (2, "two"), (3, "three")]


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ("I would rather not.", "not the JSON"),
        ("", "not the JSON"),
        pytest.param('{"steps":' + "[" * 100_000 + "}", "not the JSON", id="deep"),
        ('{"steps": [{"id": "a"}]}', "goal"),
        (plan(), "no steps"),
        (plan(step("")), "short id"),
        (plan(step("a") | {"goal": " "}), "needs a goal"),
        (plan(step("a", "look"), step("b", "rob")), "'rob'"),
        (plan(step("a", "make_plan")), "'make_plan'"),
        (plan(step("a", "broken")), "'broken'"),
        (plan(step("a", after=["z"])), "depends on 'z'"),
        (plan(step("a", after=["a"])), "cycle"),
        (plan(step("a", after=["b"]), step("b", after=["a"])), "cycle"),
        (plan(step("a"), step("a")), "already taken"),
        (plan(*map(step, "abcd")), "plan_steps (3)"),
    ],
)
async def test_an_invalid_plan_runs_nothing(reply, problem):
    agent, ran = planning_agent([reply] * 3, limits=Limits(plan_steps=3))
    run, snapshot = await run_planned(agent, allowed_tools=["look", "pay"])
    assert (snapshot.error.code, ran, offered_tools(agent)) == ("invalid_plan", [], [])
    assert await plan_history(run) == ["start", "repair", "repair"]
    assert problem in snapshot.error.message
    assert problem in planner_prompts(agent)[1]
    assert "planning.completed" not in await kinds(run)


@pytest.mark.parametrize(("repairs", "status"), [(0, "failed"), (1, "completed")])
async def test_repairs_are_bounded(repairs, status):
    agent, _ = planning_agent(["nonsense", ONE, "Done."], limits=Limits(repairs=repairs))
    assert (await run_planned(agent))[1].status == status


async def test_a_plain_planner_runs_off_the_event_loop():
    seen = []

    class Plain:
        def __init__(self, tasks):
            self.tasks = tasks

        def plan(self, request):
            seen.extend([threading.current_thread(), request.messages[-1].text])
            self.tasks.progress("Thinking")
            return Plan([PlanStep("a", "Look \ud83d", tools=["look"])])

    agent, ran = planning_agent([call("look"), "Done."], planner_factory=Plain)
    run, snapshot = await run_planned(agent)
    assert (snapshot.final_output, ran, seen[1]) == ("Done.", ["look"], "Help me")
    assert seen[0] is not threading.current_thread()
    assert [it.text for it in await payloads(run, "planning.progress")] == ["Thinking"]


class Asking:
    """A planner that asks the model for two goals at once."""

    def __init__(self, tasks):
        self.tasks = tasks

    async def plan(self, request):
        goals = await asyncio.gather(*(self.tasks.call([Message("user", id)]) for id in "ab"))
        return Plan([PlanStep(id, goal) for id, goal in zip("ab", goals, strict=True)])


async def test_an_async_planner_calls_the_model_on_the_runs_budget():
    agent, _ = planning_agent(
        ["First", "Second", "ok", "Done."], planner_factory=Asking, response_presentation="direct"
    )
    run, snapshot = await run_planned(agent)
    assert [it.goal for it in await payloads(run, "step.started")] == ["First", "Second"]
    assert (snapshot.usage.model_calls, snapshot.usage.generation_tokens) == (4, 4)


@pytest.mark.parametrize(
    ("make_plan", "code"),
    [
        (lambda _: None, "invalid_plan"),
        (lambda _: Plan(["a"]), "invalid_plan"),
        (lambda _: Plan([PlanStep("a", "Go", tools="look")]), "invalid_plan"),
        (lambda _: 1 / 0, "planner_failed"),
    ],
)
async def test_a_faulty_planner_fails_the_run_with_a_code(make_plan, code):
    agent, _ = planning_agent([], planner_factory=planner_of(make_plan))
    assert ((await run_planned(agent))[1].error.code, agent.model.requests) == (code, [])


async def test_a_model_error_while_planning_keeps_its_code():
    _, snapshot = await run_planned(planning_agent([ModelError("auth_failed", "Bad key")])[0])
    assert (snapshot.error.code, snapshot.error.message) == ("auth_failed", "Bad key")


@pytest.mark.parametrize(
    ("budgets", "replies"),
    [
        (Budgets(5), [list(ONE)]),
        (Budgets(None, max_model_calls=2), ["bad", "bad"]),
        (Budgets(None, max_model_calls=1), [plan(step("a", "pay"))]),
    ],
)
async def test_planning_draws_on_the_budget(budgets, replies):
    agent, ran = planning_agent(replies)
    _, snapshot = await run_planned(agent, budgets=budgets)
    assert (snapshot.error.code, ran) == ("budget_exceeded", [])
    assert len(agent.model.requests) == len(replies)
    assert 0 < snapshot.usage.generation_tokens <= 5


async def stuck(request):
    await forever()


@pytest.mark.parametrize("options", [{}, {"planner_factory": planner_of(stuck)}])
@pytest.mark.parametrize("deadline_s", [None, 0.05])
async def test_a_cancel_or_a_deadline_stops_planning(options, deadline_s):
    agent, _ = planning_agent(
        [["{", forever]], budgets=Budgets(None, deadline_s=deadline_s), **options
    )
    async with agent:
        run = await agent.submit("Help me", planning_mode="planned")
        if deadline_s is None:
            await first(run, "planning.started" if options else "planning.delta")
            await run.cancel()
            assert (await run.wait()).status == "canceled"
        else:
            assert (await run.wait()).error.code == "deadline_exceeded"
    assert "planning.completed" not in await kinds(run)
    assert not other_tasks()
