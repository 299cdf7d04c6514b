"""A crash before and after each commit changes nothing that matters."""

import asyncio

import pytest

from purra import Budgets, ModelError, Retries, tool
from purra.testing import call, crash_points
from purra.tools import ask_user
from tests.durability.bank import Bank, look
from tests.support import agent_of, check_history, journal, other_tasks


async def pause():
    """Let the text so far be committed on its own."""
    await asyncio.sleep(0.003)


ANSWER = ["All ", pause, "done."]
SCENARIOS = {
    "reads": ([[call("look", order="a"), call("look", order="b")]], []),
    "writes": ([[call("pay", order=order) for order in "abc"]], ["a", "b", "c"]),
    "approval": ([call("look", order="a"), call("refund", order="a")], ["a"]),
    "rejection": ([[call("refund", order="bad"), call("pay", order="b")]], ["b"]),
    "question": ([call("ask_user", question="Sure?"), call("pay", order="a")], ["a"]),
    "retry": ([ModelError("rate_limited", "", retryable=True), call("pay", order="a")], ["a"]),
}


def shown(events):
    """The text on a reader's screen, if it drops what is retracted."""
    dropped = {event.payload.attempt for event in events if event.kind == "output.retracted"}
    deltas = [event.payload for event in events if event.kind == "output.delta"]
    return "".join(delta.text for delta in deltas if delta.attempt not in dropped)


@pytest.mark.parametrize("presentation", ["model_live", "none", "direct"])
@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_the_run_completes_with_each_write_done_once(repository, scenario, presentation):
    bank, (turns, paid) = Bank(), SCENARIOS[scenario]
    agent = agent_of(
        [*turns, ANSWER],
        *(look, bank.tool(), bank.tool("confirm", "refund"), ask_user),
        repository=repository,
        response_presentation=presentation,
        retries=Retries(backoff_s=0),
        budgets=Budgets(200),
    )
    points = []
    async for crash in crash_points(agent, "go", decide=bank.operate):
        points.append((crash.commit, crash.when))
        assert (crash.snapshot.final_output, bank.paid) == ("All done.", paid), crash
        check_history((await crash.run.result()).messages)
        assert shown(await journal(crash.run)) == ("" if presentation == "none" else "All done.")
        bank.ledger.clear()
    assert len(points) > 8
    assert points[:3] == [(1, "before"), (1, "after"), (2, "before")]
    assert points[-1][1] == "never"


async def test_a_reconcile_function_needs_no_host(repository):
    bank = Bank()
    turns = [[call("pay", order="a"), call("pay", order="b")], "done"]
    agent = agent_of(turns, bank.tool(reconcile=bank.look_up), repository=repository)
    async for crash in crash_points(agent, "go"):
        assert (crash.snapshot.status, bank.paid) == ("completed", ["a", "b"]), crash
        bank.ledger.clear()


async def test_an_idempotent_write_is_repeated_only_under_its_key(repository):
    bank, repeats = Bank(), 0
    agent = agent_of(
        [call("pay", order="a"), "done"], bank.tool(idempotent=True), repository=repository
    )
    async for crash in crash_points(agent, "go"):
        assert (crash.snapshot.status, len(set(bank.ledger))) == ("completed", 1), crash
        repeats += len(bank.ledger) - 1
        bank.ledger.clear()
    assert repeats == 1


async def test_with_no_way_to_tell_the_run_waits_and_does_not_guess(repository):
    bank, waits = Bank(), []
    agent = agent_of([call("pay", order="a"), "done"], bank.tool(), repository=repository)
    async for crash in crash_points(agent, "go"):
        if crash.snapshot.status == "waiting":
            waits.append((crash.when, [item.kind for item in crash.snapshot.pending], bank.paid))
        bank.ledger.clear()
    assert waits == [("after", ["uncertain"], []), ("before", ["uncertain"], ["a"])]


async def test_a_cancel_survives_a_crash(repository):
    bank = Bank()

    async def decide(run, item):
        await (run.cancel() if item.kind == "approval" else bank.operate(run, item))

    turns = [call("pay", order="a"), [call("refund", order="b"), call("pay", order="c")]]
    agent = agent_of(turns, bank.tool(), bank.tool("confirm", "refund"), repository=repository)
    async for crash in crash_points(agent, "go", decide=decide):
        assert (crash.snapshot.status, bank.paid) == ("canceled", ["a"]), crash
        bank.ledger.clear()


async def test_the_kit_catches_a_write_that_is_labelled_a_read():
    bank, most = Bank(), 0
    async for _ in crash_points(
        agent_of([call("pay", order="a"), "done"], bank.tool("read")), "go"
    ):
        most = max(most, len(bank.ledger))
        bank.ledger.clear()
    assert most == 2
    assert not other_tasks()


async def test_no_crash_lets_a_run_pass_its_budget():
    @tool(policy="read")
    async def again():
        return "more"

    agent = agent_of(lambda request: [*"abcd", call("again")], again)
    async for crash in crash_points(agent, "go", budgets=Budgets(23)):
        usage = crash.snapshot.usage
        assert crash.snapshot.error.code == "budget_exceeded"
        assert usage.generation_tokens + usage.estimated_generation_tokens == 23
