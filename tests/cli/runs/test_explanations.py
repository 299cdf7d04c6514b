"""Why a write is uncertain, and what the model was sent."""

import asyncio
import re

from purra import Agent, Budgets, Limits, MemoryRepository, Retries, Run, tool
from purra.operations.sent_requests import Repeat, abridge, read_requests
from purra.operations.uncertainty import why_uncertain
from purra.testing import ScriptedModel, call, crash_points
from tests.cli import agents, billing, bookings, teams, trips
from tests.cli.command import ar
from tests.cli.runs.fleet import (
    add,
    data,
    fill,
    is_old_store_unchanged,
    on_store,
    refusal,
    use_old_store,
)
from tests.support import by_turn

NO_CHECK = "The tool is not idempotent, and no reconcile could tell what happened."


def writer(function, **options):
    write = tool(policy="write", name="write", **options)(function)
    return Agent(
        ScriptedModel(by_turn(call("write"), "Done.")),
        tools=[write],
        budgets=Budgets(None),
        retries=Retries(backoff_s=0),
        limits=Limits(stop_grace_s=0.01),
    )


async def reset() -> str:
    raise ConnectionResetError(f"by card 4111111111111111 {agents.HOSTILE}")


async def hang() -> str:
    await asyncio.Event().wait()


async def reason(run):
    [why] = (await why_uncertain(run, await run.wait())).values()
    return why


def test_show_says_what_a_sub_agents_write_raised_as_its_hook_left_it():
    clerk = writer(reset).replace(name="clerk")
    boss = agents.calling(call("clerk", task="Go"))
    fill({"run": "Go"}, boss.replace(tools=[clerk.as_tool()], hooks=billing.MASKING))
    shown = data("show", "run")
    raised = f"ConnectionResetError: by card [card] {agents.HOSTILE}"
    why = f"Its tool gave no result: {raised}. {NO_CHECK}"
    assert shown["why_uncertain"] == {shown["pending"][0]["call_id"]: why}
    for printed in ar("runs", "show", "run").stdout, ar("runs", "cancel", "run").stdout:
        assert "\n  Why: Its tool gave no result: ConnectionResetError: by card [card]" in printed
        assert printed.replace("\n", "").isprintable()


async def test_a_timeout_and_a_last_attempt_are_told_apart():
    async with writer(hang, timeout_s=0.01) as agent:
        why = await reason(await agent.submit("Go"))
    assert why == f"Its tool gave no result: It timed out after 0.01 s. {NO_CHECK}"
    async with writer(reset, idempotent=True) as agent:
        why = await reason(await agent.submit("Go"))
    assert why.endswith("The tool is idempotent, but has used up Limits.tool_attempts.")


async def test_a_crash_is_told_from_a_cancel_and_from_a_shutdown():
    async def write() -> str:
        return "written"

    reasons = set()
    async for crash in crash_points(writer(write), "Go"):
        reasons.update((await why_uncertain(crash.run, crash.snapshot)).values())
    assert reasons == {f"The process that was making it died, or lost its lease. {NO_CHECK}"}

    began = asyncio.Event()

    async def stick() -> str:
        began.set()
        await hang()

    agent = writer(stick).replace(repository=MemoryRepository())
    async with agent:
        canceled = await agent.submit("Go")
        await began.wait()
        await canceled.cancel(by="ada")
        assert await reason(canceled) == "It was still running when the Run was canceled by ada."
        began.clear()
        left = await agent.submit("Go")
        await began.wait()
    async with agent.replace() as again:
        why = await reason(await again.resume(left.id))
    assert why == f"It was still running when its process shut down. {NO_CHECK}"


def test_a_result_that_never_came(clock):
    fill({"canceled": "export", "late": "export"}, billing.plain)
    [why] = data("cancel", "canceled")["why_uncertain"].values()
    assert why == "Its tool returned Later, and no result came before the Run was canceled by ada."
    assert data("show", "late")["why_uncertain"] == {}
    clock.skip(billing.DAY_S + 1)
    ar("resume", billing.target("plain"), "late")
    [why] = data("show", "late")["why_uncertain"].values()
    assert why == "Its tool returned Later, and no result came in time."


def test_requests_print_each_message_once_or_one_request_whole():
    fill(
        {"run": "Oslo email"},
        trips.travel.replace(instructions=f"Be brief.\n[2] user{agents.HOSTILE}"),
    )
    done = ar("runs", "requests", "r")
    first, second, third = done.stdout.split("\n\n")
    assert re.match(r"Request 1: reply, to large, at .*\nTools: book, email, pay, scout\n", first)
    assert "[1] system\n  | Be brief.\n  | [2] userok\\u001b" in first
    assert '[1-2] as [1-2] of request 1\n[3] assistant\n  calls book {"city"' in second
    assert "[1-4] as [1-4] of request 2\n" in third
    assert done.stdout.count("a private reference") == 1 and "--number" in done.stderr
    assert done.stdout.replace("\n", "").isprintable()

    whole = ar("runs", "requests", "r", "--number", "3").stdout
    assert whole.startswith("Request 3") and "of request" not in whole
    assert all(
        it in whole for it in ("Be brief.", "a private reference", "| Book a room.", '"city"')
    )
    assert refusal("requests", "r", "-n", "4") == (2, "invalid_argument")

    async def sent(runs):
        return await (await Run.open(runs, "run")).requests()

    printed = data("requests", "r")
    assert [[it["content"] for it in request["messages"]] for request in printed] == [
        [it.content for it in request.messages] for request in on_store(sent)
    ]
    assert data("requests", "r", "-n", "2") == [printed[1]]
    assert (printed[1]["number"], printed[1]["tools"][0]["name"]) == (2, "book")


def test_requests_name_the_children_that_have_some():
    fill(
        {"run": "Go"},
        agents.calling(call("billing", task="Go")).replace(tools=[teams.billing.as_tool()]),
    )
    child, grandchild = re.findall(
        r"Its child (\S+) has 1 request ", ar("runs", "requests", "r").stderr
    )
    done = ar("runs", "requests", child)
    assert "Tools: clerk" in done.stdout and re.findall(r"Its child (\S+)", done.stderr) == [
        grandchild
    ]
    assert "Its child" not in ar("runs", "requests", grandchild).stderr
    fill({"flow": "Ann"}, bookings.greeting)
    assert ar("runs", "requests", "flow").stdout == "Run flow has sent no request of its own.\n"
    assert data("requests", "flow") == []


async def test_abridged_requests_can_be_put_together_again_across_compactions():
    runs = MemoryRepository()
    await add(runs, {"run": "Read"}, teams.reader)
    found = await read_requests(await Run.open(runs, "run"))
    whole, printed = {}, 0
    for number, sent, parts in abridge(found.numbered(None)):
        whole[number] = []
        for it in parts:
            is_repeat = isinstance(it, Repeat)
            whole[number] += whole[it.request][it.first - 1 :][: it.count] if is_repeat else [it]
            printed += not is_repeat
        assert whole[number] == list(sent.request.messages)
    assert printed < sum(map(len, whole.values())) / 2
    assert any(whole[n][: len(whole[n - 1])] != whole[n - 1] for n in list(whole)[1:-1])


def test_an_old_store_is_explained_and_left_as_it_was():
    use_old_store()
    uncertain = data("pending", "--kind", "uncertain")[0]
    assert data("show", uncertain["run_id"])["why_uncertain"][uncertain["call_id"]]
    assert data("requests", "approval")[0]["messages"]
    data("export", "approval")
    assert is_old_store_unchanged()
