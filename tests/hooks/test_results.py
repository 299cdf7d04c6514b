"""`on_result`: each way that a tool's text comes in."""

import asyncio
import threading

import pytest

from purra import (
    Happened,
    Hooks,
    Image,
    Later,
    Limits,
    MemoryRepository,
    Refused,
    Run,
    Setup,
    Sleep,
    SqliteRepository,
    ToolError,
    tool,
)
from purra.testing import ScriptedModel, call
from purra.tools import ask_user
from tests.hooks.support import (
    CARD,
    PAY,
    completed,
    failures,
    hanging,
    hide_in_result,
    one_turn,
    parent_of,
    payer,
    payloads,
    raises,
    saying,
    sent_text,
    stored_text,
    tool_texts,
    waiting,
)
from tests.support import agent_of, by_turn, first, journal, until

HIDING = Hooks(on_result=hide_in_result)
FETCH = call("fetch")


def fetcher(outcome, policy="read", **options):
    @tool(policy=policy, **options)
    async def fetch() -> object:
        return await saying(outcome)()

    return fetch


@pytest.mark.parametrize("is_in_a_sub_agent", [False, True])
@pytest.mark.parametrize(
    "fetch",
    [
        fetcher(CARD),
        fetcher({"cards": [CARD]}, "write"),
        fetcher(ToolError(CARD)),
        fetcher(ToolError(CARD), "write"),
        fetcher(KeyError(CARD)),
        fetcher(KeyError(CARD), "write"),
        fetcher(KeyError("x" * 1975 + CARD), "write"),
        fetcher(KeyError(), "write", reconcile=saying(Happened(CARD))),
        fetcher(Sleep(0, CARD)),
        fetcher(Sleep(0.01, [CARD]), "write"),
    ],
)
async def test_what_it_removes_is_never_stored_or_sent(fetch, is_in_a_sub_agent):
    caller = one_turn(FETCH, fetch, hooks=None if is_in_a_sub_agent else HIDING)
    async with parent_of(caller, hooks=HIDING) if is_in_a_sub_agent else caller as agent:
        await (await agent.submit("Go", session="chat")).wait()
    stored = await stored_text(agent.repository)
    assert CARD[:9] not in stored + sent_text(caller.model)
    assert "[card]" in stored


@pytest.mark.parametrize("way", ["answer", "resolve", "error", "reconcile"])
async def test_the_hosts_own_results_pass_it_too(way, tmp_path, styled):
    fetch = fetcher(KeyError() if way == "reconcile" else Later(), "write")
    asked = call("ask_user", question="Card?") if way == "answer" else FETCH
    hooks = Hooks(on_result=styled(hide_in_result))
    async with SqliteRepository(tmp_path / "runs.db") as runs:
        async with one_turn(asked, fetch, ask_user, hooks=hooks, repository=runs) as agent:
            run, item = await waiting(agent, session="chat")
            for _ in range(2):
                match way:
                    case "error":
                        await run.resolve(item.call_id, error=CARD)
                    case "reconcile":
                        await run.reconcile(item.call_id, Happened(CARD))
                    case _:
                        await getattr(run, way)(item.call_id, CARD)
            assert await tool_texts(run) == ["[card]"]
        assert not any(CARD.encode() in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("way", ["answer", "resolve"])
async def test_a_result_that_cannot_pass_it_is_refused_and_changes_nothing(way):
    asked = call("ask_user", question="Card?") if way == "answer" else FETCH
    agent = parent_of(one_turn(asked, fetcher(Later()), ask_user), hooks=HIDING)
    run, item = await waiting(agent)
    before = await journal(run)
    with raises("config_mismatch"):
        await getattr(await Run.open(agent.repository, run.id), way)(item.call_id, CARD)
    for fault, code in (KeyError(CARD), "hook_failed"), (Refused("No."), "input_refused"):
        broken = await agent.replace(hooks=Hooks(on_result=saying(fault))).resume(run.id)
        with raises(code) as caught:
            await getattr(broken, way)(item.call_id, CARD)
        assert CARD not in str(caught.value)
    assert await journal(run) == before


async def test_it_is_not_shown_an_answer_to_a_call_that_asked_nothing():
    hook = saying(None)
    run, item = await waiting(one_turn(PAY, payer()[0], hooks=Hooks(on_result=hook)))
    with raises("not_pending"):
        await run.answer(item.call_id, "Paid 700.")
    assert hook.calls == []


async def test_an_operator_with_no_code_can_still_reconcile():
    agent = one_turn(FETCH, fetcher(KeyError(), "write"), hooks=Hooks(on_result=saying("Hidden")))
    run, item = await waiting(agent)
    await (await Run.open(agent.repository, run.id)).reconcile(item.call_id, Happened("It went."))
    assert await tool_texts(run) == ["It went."]


async def test_it_gets_the_deps_of_setup_even_for_the_hosts_results():
    hooks = Hooks(setup=saying(Setup(deps="tenant")), on_result=lambda ctx, *_: ctx.deps)
    agent = one_turn([FETCH, PAY], fetcher(Later()), payer("read")[0], hooks=hooks, deps="shared")
    run, item = await waiting(agent)
    await run.resolve(item.call_id, "Ready.")
    assert await tool_texts(run) == ["tenant", "tenant"]


class LosingLeases(MemoryRepository):
    is_losing = False

    async def renew(self, lease, lease_s):
        if self.is_losing:
            await self.release(lease)
        await super().renew(lease, lease_s)


@pytest.mark.parametrize("outcome", [CARD, ToolError(CARD), Sleep(0, CARD)])
async def test_a_late_report_passes_it(outcome, clock):
    began, may_end = threading.Event(), threading.Event()

    @tool(policy="write")
    def fetch() -> object:
        began.set()
        may_end.wait()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    repository = LosingLeases()
    options = {"limits": Limits(stop_grace_s=0), "lease_s": 300, "repository": repository}
    async with one_turn(FETCH, fetch, hooks=HIDING, **options) as agent:
        run = await Run.open(repository, (await agent.submit("Go")).id)
        await until(began.is_set)
        repository.is_losing = True
        clock.skip(150)  # to its next renewal
        await first(run, "tool.reported")
        may_end.set()
        reports = (
            it.payload async for it in run.events(private=True) if it.kind == "tool.reported"
        )
        report = await anext(it async for it in reports if it.outcome != "running")
    assert report.content == "[card]"
    assert CARD not in await stored_text(repository)


@pytest.mark.parametrize("fault", [KeyError(CARD), Refused(CARD)])
@pytest.mark.parametrize(("outcome", "codes"), [(CARD, []), (ToolError(CARD), ["tool_error"])])
async def test_a_hook_that_raises_withholds_the_text_and_keeps_the_outcome(fault, outcome, codes):
    agent = one_turn(FETCH, fetcher(outcome, "write"), hooks=Hooks(on_result=saying(fault)))
    run = await completed(agent)
    assert "withheld" in (await tool_texts(run))[0]
    assert await failures(run) == codes
    assert CARD not in await stored_text(agent.repository)


@pytest.mark.parametrize("fault", [asyncio.CancelledError(CARD), SystemExit(CARD), "hangs"])
async def test_a_write_whose_hook_never_answers_is_not_called_a_failure_or_made_again(fault):
    (pay, paid), hook = payer("write"), hanging() if fault == "hangs" else saying(fault)
    agent = one_turn(PAY, pay, hooks=Hooks(on_result=hook), limits=Limits(stop_grace_s=0))
    run = await agent.submit("Go")
    if fault == "hangs":
        await hook.entered.wait()
        await run.cancel()
    assert [it.kind for it in (await run.wait()).pending] == ["uncertain"]
    assert len(paid) == 1
    assert "Paid" not in (stored := await stored_text(agent.repository)) and CARD not in stored


@pytest.mark.parametrize(
    ("returned", "read"), [(None, "Paid 700."), ("", ""), ({"ok": True}, '{"ok":true}'), (0, "0")]
)
async def test_what_it_returns_is_read_as_a_tools_result_is(returned, read):
    hook = saying(returned)
    run = await completed(one_turn(PAY, payer("read")[0], hooks=Hooks(on_result=hook)))
    assert await tool_texts(run) == [read]
    assert [it[1:] for it in hook.calls] == [("pay", "Paid 700.")]


async def test_it_can_take_an_image_out_and_cannot_exceed_the_limit():
    hooks = Hooks(on_result=lambda ctx, tool, parts: [it * 999 for it in parts if type(it) is str])
    model = ScriptedModel(by_turn(FETCH, "Done."), images=True)
    fetch = fetcher(["A scan.", Image(b"\x89PNG\r\n\x1a\n")])
    run = await completed(agent_of(model, fetch, hooks=hooks, limits=Limits(tool_result_bytes=500)))
    [result] = await payloads(run, "tool.result")
    assert "A scan." in result.content and len(result.content) < 700


async def test_an_edit_in_place_changes_nothing():
    def edit(ctx, tool, parts):
        if isinstance(parts, list):
            parts.clear()

    model = ScriptedModel(by_turn(FETCH, "Done."), images=True)
    fetch = fetcher(["A scan.", Image(b"\x89PNG\r\n\x1a\n")])
    run = await completed(agent_of(model, fetch, hooks=Hooks(on_result=edit)))
    assert await tool_texts(run) == ["A scan."]


async def test_a_hook_that_parent_and_child_share_sees_each_result_once():
    hooks = Hooks(on_result=lambda ctx, tool, content: content + "!")
    child = one_turn(PAY, payer("read")[0], hooks=hooks)
    await completed(parent_of(child, hooks=hooks))
    assert child.model.requests[-1].messages[-1].text == "Paid 700.!"


async def test_a_childs_hook_goes_first_and_the_roots_also_sees_the_childs_answer():
    def marking(mark):
        return Hooks(on_result=lambda ctx, tool, content: f"{content} {mark}:{tool}")

    child = one_turn(PAY, payer("read")[0], hooks=marking("child"))
    run = await completed(parent_of(child, hooks=marking("root")))
    assert child.model.requests[-1].messages[-1].text == "Paid 700. child:pay root:pay"
    assert await tool_texts(run) == ["Done. root:clerk"]


async def test_a_repeat_gets_the_result_as_it_was_stored():
    hooks = Hooks(on_result=lambda ctx, tool, content: content + "!")
    pay, _ = payer("write", dedupe=lambda order, cents: order)
    run = await completed(one_turn([PAY, PAY], pay, hooks=hooks))
    assert await tool_texts(run) == ["Paid 700.!"] * 2


@pytest.mark.parametrize("way", ["retry", "session"])
async def test_a_stop_does_not_get_a_sub_agents_answer_past_it(way):
    hook = hanging()
    agent = parent_of(agent_of(lambda request: CARD), hooks=Hooks(on_result=hook))
    run = await agent.submit("Go", session="chat")
    await hook.entered.wait()
    await run.cancel()
    agent = agent.replace(hooks=HIDING)
    await (
        await (agent.retry(run.id) if way == "retry" else agent.submit("Go", session="chat"))
    ).wait()
    assert CARD not in sent_text(agent.model)
    assert ("[card]" if way == "retry" else "withheld") in sent_text(agent.model)
