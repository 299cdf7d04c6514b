"""Runs that meet other code: refusal, adoption and versions."""

import asyncio
import functools
import logging
import operator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum

import msgspec
import pydantic
import pytest

from purra import (
    Agent,
    Finish,
    Limits,
    ModelWorkPlanner,
    NotHappened,
    PurraError,
    Run,
    Stranded,
    Tool,
    tool,
)
from purra.testing import call
from purra.tools import ask_user
from tests.durability.bank import Bank, look
from tests.durability.outage import Provider, until_listed, until_snapshot
from tests.repositories.plain import PlainRepository
from tests.support import agent_of, check_history, forever, journal, until, working

PAY = call("pay", order="A"), "done"


def paying(ledger, policy="confirm", **parameters):
    """A tool `pay(order, ...)`. Each other parameter is a type, or a type and a default."""
    space, declared = {"ledger": ledger}, ["order: str"] if "order" not in parameters else []
    for name, given in parameters.items():
        hint, *default = given if isinstance(given, tuple) else [given]
        space |= {f"{name}_type": hint, f"{name}_default": next(iter(default), None)}
        declared.append(f"{name}: {name}_type" + (f" = {name}_default" if default else ""))
    exec(f"async def pay(*, {', '.join(declared)}): ledger.append(locals())", space)
    return tool(policy=policy)(space["pay"])


async def approved(agent, **options):
    """A Run of this Agent that has been approved from elsewhere, and that nobody drives."""
    async with agent:
        run = await agent.submit("go", **options)
        [item] = (await run.wait()).pending
    run = await Run.open(agent.repository, run.id)
    await run.approve(item.call_id)
    return run


async def payloads(run, kind):
    return [event.payload for event in await journal(run) if event.kind == kind]


async def mismatch(agent, run):
    with pytest.raises(PurraError) as caught:
        await agent.replace().resume(run.id)
    assert caught.value.code == "config_mismatch"
    return caught.value.message


async def test_another_model_and_a_wider_tool_finish_an_approved_refund(repository):
    ledger, turn = [], [PAY[0], Finish("tool_calls", provider_state="of the old model")]
    old = agent_of(Provider(turn, model="old"), paying(ledger), repository=repository)
    run = await approved(old)
    model, wider = Provider(*PAY, model="new"), paying(ledger, note=(str, ""))
    new = old.replace(model=model, tools=[wider, look], instructions="Be new.", on_change="adopt")
    async with new:
        assert await new.stranded() == []
        assert (await (await new.resume(run.id)).result()).output == "done"
    assert ledger == [{"order": "A", "note": ""}]
    request = model.requests[0]
    assert (request.messages[0].text, len(request.tools)) == ("Be new.", 2)
    assert [message.provider_state for message in request.messages] == [None] * 4
    assert len(await payloads(run, "run.reconfigured")) == 1


async def test_an_agent_that_has_not_changed_adopts_nothing():
    agent = agent_of(Provider(*PAY), paying([]), on_change="adopt")
    run = await approved(agent)
    await (await agent.replace(instructions="Reworded.").resume(run.id)).result()
    assert await payloads(run, "run.reconfigured") == []


async def test_a_sessions_next_run_gets_only_its_own_models_states():
    reply = ["done", Finish("stop", provider_state={"thought": 1})]
    agent = agent_of(Provider(reply, model="a"))
    other = agent.replace(model=Provider(model="b"))
    for it in agent, other, agent:
        await (await it.submit("go", session="s")).result()
    assert other.model.requests[0].messages[1].provider_state is None
    assert agent.model.requests[1].messages[1].provider_state == {"thought": 1}


class Currency(Enum):
    USD, EUR = "usd", "eur"


def union(*captures):
    kinds = [
        msgspec.defstruct(f"Kind{n}", [("capture", bool, it)], tag=True)
        for n, it in enumerate(captures)
    ]
    return functools.reduce(operator.or_, kinds)


def options(default):
    return pydantic.create_model("Options", speed=(str, "slow"), fee=(int, default))


@pytest.mark.parametrize(
    ("old", "new", "given", "goes_on"),
    [
        ({}, {"note": (str, "")}, {}, True),
        ({}, {"note": str}, {}, False),
        ({"cents": int}, {"cents": int | str}, {"cents": 5}, True),
        ({"cents": int}, {"cents": str}, {"cents": 5}, False),
        ({"cents": int}, {"dollars": (int, 0)}, {"cents": 5}, False),
        ({"cents": (int, 1)}, {"cents": (int, 2)}, {}, False),
        ({"cents": (int, 1)}, {"cents": (int, 2)}, {"cents": 5}, True),
        ({"cents": (int, 1)}, {}, {}, False),
        ({"in_": (Currency, Currency.USD)}, {"in_": (Currency, Currency.EUR)}, {}, False),
        ({"in_": (str, "usd")}, {"in_": (Currency, Currency.USD)}, {}, True),
        ({"fee": (Decimal, Decimal(1))}, {"fee": (Decimal, Decimal(2))}, {}, False),
        ({"fee": (int, pydantic.Field(1))}, {"fee": (int, pydantic.Field(2))}, {}, False),
        ({"how": list[options(1)]}, {"how": list[options(2)]}, {"how": [{"speed": "x"}]}, False),
        ({"how": options(1) | None}, {"how": options(2) | None}, {"how": {"fee": 3}}, True),
        ({"how": options(1) | None}, {"how": options(2) | None}, {"how": {}}, False),
        (
            {"by": union(False, True, False)},
            {"by": union(True, True, False)},
            {"by": {"type": "Kind0"}},
            False,
        ),
        ({"at": (datetime, datetime(2026, 1, 1))}, {"at": (datetime, datetime.now())}, {}, True),
    ],
)
async def test_an_open_call_goes_on_only_if_it_means_the_same(old, new, given, goes_on):
    ledger = []
    agent = agent_of(Provider(call("pay", order="A", **given), "done"), paying(ledger, **old))
    run = await approved(agent)
    adopter = agent.replace(tools=[paying(ledger, **new)], on_change="adopt")
    result = await (await adopter.resume(run.id)).result()
    failures = [it.code for it in await payloads(run, "tool.failed")]
    assert (len(ledger), failures) == ((1, []) if goes_on else (0, ["tool_changed"]))
    assert ("has changed" in result.messages[2].text) != goes_on


async def test_a_json_schema_tool_that_drops_a_parameter_is_not_given_the_call():
    def pay(*names):
        schema = {"type": "object", "properties": dict.fromkeys(names, True)}
        return Tool(lambda **given: pytest.fail(), name="pay", parameters=schema, policy="confirm")

    agent = agent_of(Provider(*PAY), pay("order"))
    run = await approved(agent)
    await (await agent.replace(tools=[pay("id")], on_change="adopt").resume(run.id)).result()
    assert [it.code for it in await payloads(run, "tool.failed")] == ["tool_changed"]


async def test_a_request_whose_tool_is_gone_is_withdrawn():
    turn = [PAY[0], call("ask_user", question="Sure?")]
    agent = agent_of(Provider(turn, "done"), paying([]), ask_user)
    async with agent:
        run = await agent.submit("go")
        question = next(it for it in (await run.wait()).pending if it.kind == "input")
    run = await agent.replace(tools=[ask_user], on_change="adopt").resume(run.id)
    await run.answer(question.call_id, "yes")
    check_history((await run.result()).messages)
    assert await agent.repository.pending() == []


async def cut_off(policy, ledger, **options):
    """An Agent, and a Run of it that was handed back in the middle of a call to `pay`."""

    async def pay(order: str):
        ledger.append("began")
        await forever()

    stuck = tool(policy=policy, **options)(pay)
    async with agent_of(Provider(*PAY), stuck, limits=Limits(stop_grace_s=0)) as agent:
        run = await agent.submit("go")
        await until(lambda: ledger)
    return agent, run


async def test_a_write_in_doubt_whose_tool_changed_stays_for_the_host():
    ledger = []
    agent, run = await cut_off("write", ledger, idempotent=True)

    @tool(policy="write", idempotent=True, reconcile=lambda ctx, **_: NotHappened())
    async def pay(order: str, cents: int):
        ledger.append("again")

    run = await agent.replace(tools=[pay], on_change="adopt").resume(run.id)
    [item] = (await run.wait()).pending
    assert item.kind == "uncertain"
    await run.reconcile(item.call_id, NotHappened())
    await run.result()
    assert (ledger, (await payloads(run, "tool.failed"))[0].code) == (["began"], "tool_changed")


@pytest.mark.parametrize(
    ("old", "new", "pending"),
    [("write", "read", "uncertain"), ("read", "confirm", "approval"), ("read", "write", None)],
)
async def test_an_open_call_keeps_the_stricter_policy(old, new, pending):
    ledger = []
    agent, run = await cut_off(old, ledger)
    run = await agent.replace(tools=[paying(ledger, new)], on_change="adopt").resume(run.id)
    assert [it.kind for it in (await run.wait()).pending] == ([pending] if pending else [])
    assert len(ledger) == (1 if pending else 2)


async def test_an_approval_is_still_needed_once_the_tool_needs_none():
    ledger = []
    agent = agent_of(Provider([PAY[0], call("pay", order="B")], "done"), paying(ledger))
    async with agent:
        run = await agent.submit("go")
        a, b = (await run.wait()).pending
    run = await agent.replace(tools=[paying(ledger, "write")], on_change="adopt").resume(run.id)
    await run.approve(a.call_id)
    assert ((await run.wait()).pending, ledger) == ([b], [{"order": "A"}])


async def test_rejecting_the_repeat_of_a_write_does_not_claim_that_it_never_ran():
    bank = Bank()
    agent, run = await cut_off("write", [], idempotent=True)
    strict = bank.tool("confirm", idempotent=True)
    run = await agent.replace(tools=[strict], on_change="adopt").resume(run.id)
    await run.reject((await run.wait()).pending[0].call_id)
    assert ([it.kind for it in (await run.wait()).pending], bank.paid) == (["uncertain"], [])


async def test_the_answer_takes_the_new_output_type():
    @dataclass
    class Receipt:
        paid: bool

    agent = agent_of(Provider(*PAY), paying([]))
    run = await approved(agent)
    typed = Provider(PAY[0], '{"paid": true}')
    adopter = agent.replace(model=typed, output_type=Receipt, on_change="adopt")
    assert (await (await adopter.resume(run.id)).result()).output == Receipt(True)


@pytest.mark.parametrize("keeps_helper", [True, False])
async def test_a_child_is_adopted_too_or_stopped_if_its_tool_is_gone(keeps_helper):
    ledger = []
    helper = agent_of(Provider(*PAY, model="old"), paying(ledger), name="helper")
    agent = agent_of(Provider(call("helper", task="pay"), "done"), helper.as_tool())
    run = await approved(agent)
    newer = helper.replace(model=Provider(*PAY, model="new"))
    tools = [agent_of([], name="first").as_tool(), *[newer.as_tool()][:keeps_helper]]
    result = await (await agent.replace(tools=tools, on_change="adopt").resume(run.id)).result()
    assert (len(ledger), len(newer.model.requests)) == (keeps_helper, keeps_helper)
    assert ("tool_changed" in result.messages[2].text) != keeps_helper


@pytest.mark.parametrize(
    "change", [{"name": "other"}, {"response_presentation": "direct"}, {"planner_factory": None}]
)
async def test_some_changes_cannot_be_adopted(change):
    agent = agent_of(Provider(*PAY), paying([]), planner_factory=ModelWorkPlanner)
    run = await approved(agent)
    adopter = agent.replace(model=Provider(model="new"), on_change="adopt", version=9, **change)
    assert "No Agent can adopt" in await mismatch(adopter, run)


async def test_adoption_goes_one_way_unless_the_version_is_raised():
    turns = PAY[0], call("pay", order="B"), call("pay", order="C"), "done"
    ledger = []
    old = agent_of(Provider(*turns, model="old"), paying(ledger), on_change="adopt")
    run = await approved(old)

    async def drive(agent):
        async with agent:
            [item] = (await (await agent.resume(run.id)).wait()).pending
        await run.approve(item.call_id)

    new = old.replace(model=Provider(*turns, model="new"))
    await drive(new)
    assert "adopted away from this Agent" in await mismatch(old, run)
    await drive(old.replace(version=1))  # a rollback
    assert "version=2" in await mismatch(new, run)
    assert (await (await old.replace().resume(run.id)).result()).output == "done"  # it fits again
    assert [it["order"] for it in ledger] == ["A", "B", "C"]


async def test_a_higher_version_that_only_drives_a_run_keeps_lower_ones_from_adopting_it():
    agent = agent_of(Provider(PAY[0], call("pay", order="B"), "done"), paying([]))
    run = await approved(agent)
    async with agent.replace(version=3) as newer:
        await (await newer.resume(run.id)).wait()
    other = agent.replace(model=Provider(model="other"), on_change="adopt", version=2)
    assert "It is at version 3" in await mismatch(other, run)


async def test_a_handle_follows_a_run_that_has_been_adopted_away():
    turns = PAY[0], call("pay", order="B"), "done"
    async with agent_of(Provider(*turns, model="old"), paying([])) as old:
        run = await old.submit("go")
        new = old.replace(model=Provider(*turns, model="new"), on_change="adopt")
        [item] = (await run.wait()).pending
        async with new:
            taken = await new.resume(run.id)
            await taken.approve(item.call_id)
            [item] = (await taken.wait()).pending
        await run.approve(item.call_id)
        await until_snapshot(run, lambda it: it.blocked)
        async with new, working(new):
            assert (await run.result()).output == "done"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"note": (str, "")}, "schema of the tool 'pay': 'note' is new."),
        ({"order": int}, """'order.type' was "string", and is now "integer"."""),
    ],
)
async def test_a_mismatch_names_the_difference_and_the_remedy_in_a_line(change, words):
    agent = agent_of(Provider(*PAY), paying([]))
    run = await approved(agent)
    before = await journal(run)
    changed = agent.replace(tools=[paying([], **change)])
    message = await mismatch(changed, run)
    assert words in message
    assert 'on_change="adopt"' in message
    assert len(message) < 250
    assert await changed.stranded() == [Stranded(run.id, f"config_mismatch: {message}")]
    assert await journal(run) == before


async def test_stranded_lists_only_unended_runs_of_this_name(repository):
    agent = agent_of(Provider(*PAY), paying([]), repository=repository)
    async with agent:
        waiting, ended = await agent.submit("go"), await agent.submit("go")
        await waiting.wait()
        await ended.cancel()
    queued = await agent.replace().submit("go", start=False)
    await agent.replace(name="other").submit("go", start=False)
    changed = agent.replace(tools=[])
    assert [it.run_id for it in await changed.stranded()] == [waiting.id, queued.id]
    assert await agent.stranded() == []


async def test_a_worker_marks_each_run_that_it_passes_over_once(either_repository, caplog):
    ledger = []
    old = agent_of(Provider(*PAY), paying(ledger), repository=either_repository)
    runs = [await approved(old) for _ in range(7)]
    new = old.replace(model=Provider(*PAY, model="new"))
    for _ in range(2):  # the second is a restart
        async with new, working(new, concurrency=2):
            for run in runs:
                snapshot = await until_snapshot(run, lambda it: it.blocked)
            own = await new.submit("go", start=False)
            assert (await own.wait()).status == "waiting"
    assert snapshot.status == "running"
    assert snapshot.blocked == (await new.stranded())[-1].reason
    assert [len(await payloads(run, "run.blocked")) for run in runs] == [1] * 7
    warnings = [it.getMessage() for it in caplog.records if it.levelno == logging.WARNING]
    assert all(any(f"Passed over Run {run.id}" in it for it in warnings) for run in runs)
    await runs[0].cancel()
    async with working(new.replace(on_change="adopt")):
        snapshots = [await run.wait() for run in runs]
    assert ({it.blocked for it in snapshots}, len(ledger)) == ({None}, 6)


async def test_a_listing_says_that_a_run_is_blocked_until_it_is_driven(repository):
    old = agent_of(Provider(*PAY), paying([]), repository=repository)
    run = await approved(old)
    async with working(old.replace(tools=[])):
        [info] = await until_listed(repository, lambda infos: infos[0].blocked)
    assert info.blocked == (await run.snapshot()).blocked
    async with working(old.replace()):
        await run.result()
    assert (await repository.list_runs())[0].blocked is None


async def test_an_old_worker_still_drives_its_own_runs_beside_an_adopted_one(either_repository):
    turns = PAY[0], call("pay", order="B"), "done"
    old = agent_of(Provider(*turns, model="old"), paying([]), repository=either_repository)
    adopted = await approved(old)
    async with old.replace(model=Provider(*turns, model="new"), on_change="adopt") as new:
        [item] = (await (await new.resume(adopted.id)).wait()).pending
    await adopted.approve(item.call_id)
    async with old, working(old):
        await until_snapshot(adopted, lambda it: it.blocked)
        for _ in range(2):
            assert (await (await old.submit("go", start=False)).wait()).status == "waiting"


@pytest.mark.parametrize("bad", [{"on_change": "ignore"}, {"version": -1}, {"version": "2"}])
def test_bad_options_are_refused(bad):
    with pytest.raises(PurraError, match=next(iter(bad))):
        Agent(Provider(), **bad)


@pytest.mark.parametrize("by_schema", [False, True])
async def test_an_agent_that_fits_does_not_pay_under_another_hidden_default(by_schema):
    def pay(default):
        if not by_schema:
            return paying(ledger, currency=(Currency, default))

        def function(order, currency=default.value):
            ledger.append({"currency": Currency(currency)})

        return Tool(function, name="pay", parameters={"type": "object"}, policy="confirm")

    ledger = []
    agent = agent_of(Provider(PAY[0], *PAY), pay(Currency.EUR), version=2)
    run = await approved(agent)
    changed = agent.replace(tools=[pay(Currency.USD)])
    assert "another default" in await mismatch(changed.replace(version=1), run)
    run = await changed.resume(run.id)
    [asked_again] = (await run.wait()).pending
    assert ([it.code for it in await payloads(run, "tool.failed")], ledger) == (
        ["tool_changed"],
        [],
    )
    await run.approve(asked_again.call_id)
    await run.result()
    assert [it["currency"] for it in ledger] == [Currency.USD]


@pytest.mark.parametrize("change", ["name", "grant"])
async def test_a_childs_call_does_not_go_on_under_another_agent_or_outside_its_grant(change):
    ledger = []
    helper = agent_of(Provider(*PAY), paying(ledger), look, name="us")
    agent = agent_of(Provider(call("helper", task="pay"), "done"), helper.as_tool("helper"))
    run = await approved(agent)
    renamed = helper.replace(name="eu").as_tool("helper")
    other = renamed if change == "name" else helper.as_tool("helper", allowed_tools=["look"])
    adopter = agent.replace(tools=[other], on_change="adopt", version=1)
    assert ((await (await adopter.resume(run.id)).result()).output, ledger) == ("done", [])


async def test_a_parent_that_now_needs_another_call_takes_it_from_its_childs_share():
    ledger, turn = [], [PAY[0], call("helper", task="pay"), call("helper", task="pay")]
    helper = agent_of(Provider(*PAY), paying(ledger), name="helper", budgets=None).as_tool()
    agent = agent_of(Provider(turn, "true"), paying(ledger), helper, output_type=bool)
    async with agent:
        run = await agent.submit("go")
        await run.wait()
    run = await agent.replace(output_type=None, on_change="adopt").resume(run.id)
    while not (snapshot := await run.wait()).ended:
        await run.approve(snapshot.pending[0].call_id)
    assert (snapshot.final_output, len(ledger)) == ("true", 3)


@pytest.mark.slow
async def test_an_old_worker_does_not_keep_an_adopted_run_from_a_new_one():
    turns = PAY[0], call("pay", order="B"), "done"
    old = agent_of(
        Provider(*turns, model="old"), paying([]), repository=PlainRepository(), lease_s=3600
    )
    run = await approved(old)
    async with old.replace(model=Provider(*turns, model="new"), on_change="adopt") as new:
        [item] = (await (await new.resume(run.id)).wait()).pending
    await run.approve(item.call_id)
    async with old, working(old):
        await until_snapshot(run, lambda it: it.blocked)
        while not 0 < (await old.repository.head(run.id)).lease_left_s < 2:
            await asyncio.sleep(0.01)
    async with new, working(new):
        assert (await run.result()).output == "done"


async def test_the_order_of_a_sets_default_is_no_change():
    def pay(*tags):
        schema = {"properties": {"tags": {"uniqueItems": True, "default": list(tags)}}}
        return Tool(lambda **_: ledger.append(1), name="pay", parameters=schema, policy="confirm")

    ledger = []
    agent = agent_of(Provider(*PAY), pay("a", "b"))
    run = await approved(agent)
    await (await agent.replace(tools=[pay("b", "a")], version=1).resume(run.id)).result()
    assert ledger == [1]


async def test_a_run_of_the_first_release_is_not_held_to_defaults_that_it_never_recorded(
    monkeypatch,
):
    def function(order, currency=None):
        ledger.append(order)

    ledger, schema = [], {"properties": {"currency": {"default": "usd"}}}
    agent = agent_of(
        Provider(*PAY), Tool(function, name="pay", parameters=schema, policy="confirm")
    )
    with monkeypatch.context() as first_release:
        first_release.setattr("purra.core.values.config.SCHEMA_VERSION", 1)
        first_release.setattr("purra.tools.hidden_defaults.digests", lambda _: None)
        run = await approved(agent)
    await (await agent.replace(on_change="adopt", version=1).resume(run.id)).result()
    assert ledger == ["A"]


async def test_a_draft_that_becomes_the_answer_keeps_its_state_from_the_new_model():
    presenting = asyncio.Event()

    class Drafting(Provider):
        async def stream(self, request):
            if request.purpose == "presentation":
                presenting.set()
                await asyncio.Event().wait()
            async for part in super().stream(request):
                yield part

    draft = ["draft", Finish("stop", provider_state="of the old model")]
    async with agent_of(Drafting(draft, model="old"), look) as old:
        run = await old.submit("go", session="s")
        await presenting.wait()
    async with old.replace(model=(model := Provider("", model="new")), on_change="adopt") as new:
        assert (await (await new.resume(run.id)).result()).output == "draft"
        await (await new.submit("again", session="s")).wait()
    assert [it.provider_state for it in model.requests[1].messages] == [None] * 3
