"""`Fallback`: moving on to another model."""

import random

import pytest

from purra import (
    Agent,
    Budgets,
    Finish,
    Image,
    Message,
    ModelError,
    ModelRequest,
    ModelWorkPlanner,
    PurraError,
    Retries,
    RunFailed,
    TextDelta,
)
from purra.models import Fallback
from purra.testing import ScriptedModel, call
from tests.clock import lengths
from tests.durability.bank import Bank, look
from tests.durability.outage import Provider, away
from tests.support import agent_of, first, journal

GONE = ModelError("model_not_found", "It was retired.")


def states(request):
    return [it.provider_state for it in request.messages if it.role == "assistant"]


async def asked(run):
    return [it.payload.model for it in await journal(run) if it.kind == "model.started"]


@pytest.mark.parametrize("error", [away(), GONE, ModelError("quota_exceeded", "Pay up.")])
async def test_it_moves_on_at_once_and_retracts_what_was_shown(error):
    model = Fallback(ScriptedModel([["wro", error]], model="a"), ScriptedModel(["ok"], model="b"))
    run = await agent_of(model, retries=0).submit("go")
    assert ((await run.result()).output, await asked(run)) == ("ok", ["a", "b"])
    kinds = [it.kind for it in await journal(run)]
    assert kinds[3:7] == ["output.delta", "model.failed", "output.retracted", "model.switched"]


async def test_a_fault_of_the_request_is_not_taken_to_another_model():
    spare = Provider(model="b")
    model = Fallback(Provider(error=ModelError("invalid_request", "No.")), spare)
    with pytest.raises(RunFailed, match="No"):
        await agent_of(model).invoke("go")
    assert not spare.requests


async def test_a_retry_is_a_round_of_all_the_models(clock):
    model = Fallback(Provider(error=away(), model="a"), Provider(error=GONE, model="b"))
    run = await agent_of(model, retries=2).submit("go")
    assert len(lengths(await clock.follow(run), "model.paused")) == 2
    assert (await asked(run), (await run.snapshot()).status) == (["a", "b"] * 3, "failed")


async def test_it_sleeps_only_until_the_soonest_model_is_back(clock):
    a, b = ScriptedModel([away(3000)], model="a"), ScriptedModel([away(500), "ok"], model="b")
    run = await agent_of(Fallback(a, b), retries=Retries(patience_s=3600)).submit("go")
    assert lengths(await clock.follow(run), "run.sleeping") == [pytest.approx(500)]
    assert ((await run.result()).output, len(a.requests)) == ("ok", 1)


async def test_a_model_that_keeps_failing_is_left_to_probes_until_it_is_back(clock):
    a, b = Provider("from a", error=GONE, model="a"), Provider("from b", model="b")
    agent = agent_of(Fallback(a, b))
    results = [await agent.invoke("go") for _ in range(30)]
    assert {it.output for it in results} == {"from b"}
    assert len(a.requests) < 15
    assert sum(it.usage.model_calls for it in results) == 30 + len(a.requests)
    a.error = None
    clock.skip(5)
    assert [(await agent.invoke("go")).output for _ in range(3)] == ["from a"] * 3


async def test_each_model_has_its_own_limits():
    a = Provider(error=away(), model="a", max_generation_tokens=9000, context_window=100_000)
    b = ScriptedModel(["ok"], model="b", max_generation_tokens=50, context_window=2000)
    history = [Message(role, "word " * 400) for role in ("user", "assistant") * 3]
    result = await agent_of(Fallback(a, b)).invoke([*history, Message("user", "go")])
    assert result.output == "ok"
    assert [it.max_generation_tokens for it in a.requests] == [9000]
    assert {it.purpose for it in b.requests} == {"compaction", "work"}
    assert {it.max_generation_tokens for it in b.requests} == {50}


@pytest.mark.parametrize("names", ["ab", "aa"])
async def test_a_model_gets_its_own_states_back_and_never_anothers(names):
    def turn(state):
        return [call("look", order="A"), Finish("tool_calls", provider_state=state)]

    last = ["done", Finish("stop", provider_state="a2")]
    a = ScriptedModel([turn("a1"), away(), last, away()], model=names[0])
    b = ScriptedModel([turn("b1"), "again"], model=names[1])
    agent = agent_of(Fallback(a, b), look, response_presentation="direct")
    for _ in range(2):
        await (await agent.submit("go", session="s")).result()
    assert [*map(states, a.requests)] == [[], ["a1"], ["a1", None], ["a1", None, "a2"]]
    assert [*map(states, b.requests)] == [[None], [None, "b1", None]]


async def test_a_fallback_can_be_added_to_a_waiting_run():
    bank, replies = Bank(), (call("pay", order="A"), "done")
    async with agent_of(Provider(*replies, model="a"), bank.tool("confirm")) as plain:
        run = await plain.submit("go")
        await run.wait()
    model = Fallback(Provider(error=GONE, model="a"), Provider(*replies, model="b"))
    assert await plain.replace(model=model).stranded() == []
    async with plain.replace(model=model, on_change="adopt") as agent:
        run = await agent.resume(run.id)
        await run.approve((await first(run, "approval.requested")).payload.call_id)
        assert ((await run.result()).output, bank.paid) == ("done", ["A"])


@pytest.mark.parametrize(
    ("lack", "options"),
    [
        ("tools", {"tools": [look]}),
        ("reports_usage", {"budgets": Budgets(100)}),
        ("streaming", {"planner_factory": ModelWorkPlanner}),
    ],
)
def test_a_model_that_cannot_do_what_the_agent_needs_is_refused_when_it_is_made(lack, options):
    model = Fallback(Provider(), Fallback(Provider(), Provider(model="weak", **{lack: False})))
    with pytest.raises(PurraError, match="weak") as caught:
        Agent(model, **options)
    assert caught.value.code == "capability_missing"
    assert Agent(model).model is model


async def test_an_image_needs_every_model_to_take_it():
    model = Fallback(Provider(images=True), Provider())
    with pytest.raises(PurraError) as caught:
        await Agent(model).invoke([Message("user", [Image(b"png")])])
    assert caught.value.code == "capability_missing"


def test_only_gateways_are_taken():
    with pytest.raises(PurraError, match="must be a gateway"):
        Fallback(Provider(), "openai:gpt-5")


async def test_it_serves_other_callers_and_closes_its_gateways():
    closed = []

    class Closing(Provider):
        async def aclose(self):
            closed.append(self)

    a, b = Closing(error=away()), Closing("ok", max_generation_tokens=5)
    async with Fallback(a, Provider(error=GONE), b) as model:
        text, finish = [it async for it in model.stream(ModelRequest([Message("user", "go")]))]
    assert (text, finish.applied_max_generation_tokens) == (TextDelta("ok"), 5)
    assert set(closed) == {a, b}


@pytest.mark.parametrize("long_role", ["user", "system"])
@pytest.mark.parametrize(
    "spare",
    [
        {"context_window": 100},
        {"error": ModelError("context_exceeded", "Too long.")},
        {"error": ModelError("authentication_failed", "The key has expired.")},
    ],
)
async def test_a_spare_that_is_of_no_use_is_passed_by(spare, long_role):
    messages = [Message("user", "go"), Message(long_role, "word " * 400)]
    model = Fallback(ScriptedModel([away(), "ok"]), Provider(model="b", **spare))
    assert (await agent_of(model, retries=Retries(backoff_s=0)).invoke(messages)).output == "ok"
    model = Fallback(Provider(error=GONE), Provider(model="b", **spare), Provider("third"))
    assert (await agent_of(model).invoke(messages)).output == "third"


async def test_a_model_that_was_failing_is_asked_once_the_others_have_failed_too():
    a = Provider("from a", error=away(), model="a")
    agent = agent_of(Fallback(a, Provider(error=away(), model="b")), retries=0)
    for _ in range(4):  # the last is a probe, so the next is not due
        await (await agent.submit("go")).wait()
    a.error = None
    agent = agent.replace(retries=Retries(max_retries=1, backoff_s=0))
    assert (await agent.invoke("go")).output == "from a"


async def test_a_compaction_for_a_spare_that_never_answers_is_dropped():
    a = ScriptedModel([away(), "ok"], model="a")
    model = Fallback(a, Provider(error=GONE, model="b", context_window=2000))
    history = [Message(role, "word " * 400) for role in ("user", "assistant") * 3]
    agent = agent_of(model, retries=Retries(backoff_s=0))
    assert (await agent.invoke([*history, Message("user", "go")])).output == "ok"
    assert [len(it.messages) for it in a.requests] == [7, 7]


async def test_the_call_after_a_plan_begins_with_the_first_model_again():
    plan = '{"steps": [{"id": "1", "goal": "Do it.", "tools": [], "depends_on": []}]}'
    model = Fallback(ScriptedModel([away(), "ok"], model="a"), ScriptedModel([plan], model="b"))
    agent = agent_of(model, planner_factory=ModelWorkPlanner)
    run = await agent.submit("go", planning_mode="planned")
    assert ((await run.result()).output, await asked(run)) == ("ok", ["a", "b", "a"])


@pytest.mark.parametrize("seed", range(40))
async def test_the_tries_run_out_whatever_becomes_of_the_compactions(seed):
    draw, too_long = random.Random(seed).choice, ModelError("context_exceeded", "Too long.")

    def model(name):
        work = draw([away(), away(), GONE, too_long])
        summary = draw([away(), GONE, too_long, "In short.", "word " * 5000])
        return ScriptedModel(
            lambda request: summary if request.purpose == "compaction" else work,
            model=name,
            context_window=draw([None, 1000, 3500, 100_000]),
        )

    history = [Message(role, "word " * 400) for role in ("user", "assistant") * 3]
    agent = agent_of(Fallback(*map(model, "abc")), retries=Retries(max_retries=1, backoff_s=0))
    run = await agent.submit([*history, Message("user", "go")])
    assert (await run.wait()).error.code != "budget_exceeded"
