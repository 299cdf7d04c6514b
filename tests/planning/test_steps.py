"""Carrying a plan out: order, authority, replanning, the answer, and crashes."""

from collections import Counter
from dataclasses import dataclass

import pytest

from purra import Limits, Plan, PlanStep, tool
from purra.testing import ScriptedModel, call, crash_points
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
from tests.support import agent_of, check_history, journal

TWO = plan(step("a", "look"), step("b", "pay", after=["a"]))


async def test_steps_run_in_dependency_order_each_with_its_own_tools():
    steps = step("c", after=["b"]), step("b", "pay", after=["a"]), step("a", "look")
    agent, ran = planning_agent(
        [plan(*steps), call("look"), "Seen.", call("pay"), "Paid.", "Done."]
    )
    run, snapshot = await run_planned(agent)
    assert (snapshot.final_output, ran) == ("Done.", ["look", "pay"])
    assert await plan_history(run) == ["start", "+a", "+b", "+c"]
    assert [it.id for it in (await payloads(run, "planning.completed"))[0].steps] == list("abc")
    assert offered_tools(agent) == [["look"], ["look"], ["pay"], ["pay"], []]
    assert "secret-result" in [message.text for message in agent.model.requests[-1].messages]


@pytest.mark.parametrize("name", ["pay", "make_plan"])
async def test_a_call_outside_the_step_is_refused_and_the_model_is_told(name):
    agent, ran = planning_agent([TWO, call(name), call("look"), "Seen.", "Done."])
    run, _ = await run_planned(agent)
    told = agent.model.requests[2].messages[-1]
    assert (ran, told.is_error, await plan_history(run)) == (["look"], True, ["start", "+a", "+b"])
    assert "Tools: look." in told.text


@pytest.mark.parametrize("failure", [["FAILED: no"], ["**FAILED**"], [call("broken"), "All well."]])
async def test_a_failed_step_leads_to_a_plan_for_the_rest(failure):
    first = plan(step("a", "look"), step("b", "broken"), step("c"))
    again = plan(step("a", "look"), step("d", "pay", after=["a"]))
    agent, ran = planning_agent(
        [first, call("look"), "Seen.", *failure, again, call("pay"), "Done."]
    )
    run, snapshot = await run_planned(agent)
    assert (snapshot.final_output, ran) == ("Done.", ["look", "pay"])
    assert await plan_history(run) == ["start", "+a", "-b", "replan", "+d"]
    assert all(
        it in planner_prompts(agent)[1] for it in ("'a' is done", "'b' failed", "secret-result")
    )


@pytest.mark.parametrize("replans", [0, 2])
async def test_replans_are_bounded(replans):
    agent, _ = planning_agent([plan(step("a")), "FAILED"] * 3, limits=Limits(replans=replans))
    run, snapshot = await run_planned(agent)
    assert snapshot.error.code == "plan_failed"
    assert await plan_history(run) == ["start", "-a", *["replan", "-a"] * replans]


@pytest.mark.parametrize("answer", ["I could not.", "FAILED: the shop is shut."])
async def test_a_planner_that_gives_up_has_the_user_told(answer):
    run, snapshot = await run_planned(
        planning_agent([plan(step("a")), "FAILED", plan(), answer])[0]
    )
    assert snapshot.final_output == answer
    assert await plan_history(run) == ["start", "-a", "replan", "+wrap-up"]


async def test_a_step_waits_for_approval_and_a_rejection_fails_it():
    @tool(policy="confirm")
    async def pay() -> str:
        raise AssertionError("it was rejected")

    planner = planner_of(
        lambda it: Plan([] if it.failed else [PlanStep("a", "Pay", tools=["pay"])])
    )
    agent = agent_of([call("pay"), "Refused.", "Not paid."], pay, planner_factory=planner)
    run, snapshot = await run_planned(agent)
    await run.reject(snapshot.pending[0].call_id, "no")
    assert (await run.result()).output == "Not paid."
    assert await plan_history(run) == ["start", "-a", "replan", "+wrap-up"]
    assert not await payloads(run, "tool.started")


@pytest.mark.parametrize(
    ("presentation", "shown", "presented"),
    [("model_live", ["Done."], 1), ("direct", ["Seen.", "Done."], 0), ("none", [], 0)],
)
async def test_presentation(presentation, shown, presented):
    replies = [TWO, "Seen.", "FAILED", plan(step("c")), "Done."]
    agent, _ = planning_agent(replies, response_presentation=presentation)
    run, snapshot = await run_planned(agent)
    gone = {it.attempt for it in await payloads(run, "output.retracted")}
    deltas = await payloads(run, "output.delta")
    assert [it.text for it in deltas if it.attempt not in gone] == shown
    assert sum(it.purpose == "presentation" for it in agent.model.requests) == presented
    assert snapshot.final_output == "Done."
    assert ("Done." in str([event async for event in run.events()])) == bool(shown)


async def test_with_no_tools_only_the_last_step_streams():
    planner = planner_of(lambda _: Plan([PlanStep("a", "Think"), PlanStep("b", "Write")]))
    agent = agent_of(["Hm.", "Done."], planner_factory=planner, response_presentation="model_live")
    events = [event async for event in agent.stream("Help me", planning_mode="planned")]
    assert [it.payload.text for it in events if it.kind == "output.delta"] == ["Done."]


@dataclass
class Receipt:
    cents: int


async def test_only_the_last_step_gives_typed_output():
    model = ScriptedModel([TWO, "Seen.", "Paid.", '{"cents": 5}'], structured_output=True)
    run, snapshot = await run_planned(planning_agent(model, output_type=Receipt)[0])
    assert (snapshot.final_output, await plan_history(run)) == (Receipt(5), ["start", "+a", "+b"])
    assert [bool(it.output_schema) for it in model.requests[1:]] == [False, True, True]


@pytest.mark.parametrize("presentation", ["model_live", "direct"])
@pytest.mark.parametrize("mode", ["planned", "auto"])
@pytest.mark.slow
async def test_no_finished_step_runs_again_after_a_crash_at_any_commit(mode, presentation):
    first = plan(step("a", "pay"), step("b", "broken"), notes=["Paying"])
    replies = ["nonsense", [first[:20], first[20:]], call("pay"), "Paid.", call("broken"), "Oh."]
    replies += [plan(step("c", "look", after=["a"])), call("look"), "Done."]
    agent, ran = planning_agent(
        [call("pay")] * (mode == "auto") + replies, response_presentation=presentation
    )
    crashes = 0
    async for crash in crash_points(agent, "Help me", planning_mode=mode):
        assert crash.snapshot.final_output == "Done.", crash
        check_history((await crash.run.result()).messages)
        assert [it for it in await plan_history(crash.run) if it[0] in "+-"] == ["+a", "-b", "+c"]
        events = await journal(crash.run)
        counts = Counter(event.kind for event in events)
        assert (counts["step.started"], counts["planning.completed"]) == (3, 2), crash
        # Only the call that the crash cut short is made again.
        extra = (mode == "auto") + (presentation == "model_live")
        assert counts["model.completed"] == len(replies) + extra, crash
        assert ran in (["pay", "look"], ["pay", "pay", "look"], ["pay", "look", "look"])
        assert len({it.call_id for it in await payloads(crash.run, "tool.started")}) == 3
        ran.clear()
        crashes += 1
    assert crashes > 20
