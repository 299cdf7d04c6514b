"""A decision is for what was on the screen. These send the page's own forms over plain HTTP."""

import asyncio
import html
import re

import pytest

from purra import Agent, Budgets, Happened, Hooks, NotHappened
from purra.engine import journals
from purra.inspector import store_check
from purra.testing import ScriptedModel, call
from tests.inspector.shop import Shop, asks, refund_of
from tests.inspector.support import ON_THE_SHARED_LOOP, form_on, move_the_date, payloads

pytestmark = ON_THE_SHARED_LOOP

QUESTION = asks(("ask_user", {"question": "Which?"}))
EXPORT, WIRE = asks(("export", {"name": "all"})), asks(("wire", {"to": "Ann"}))
OTHER = {"order": "A2", "amount": "1"}


async def shown(desk, target=None, **options):
    """A function that sends the form of the inbox's first item, as it is now."""
    http = await desk.client(await desk.serve(target, **options))
    form = await form_on(http, "/inbox", "/act/decide")

    async def send(decision, text=""):
        reply = await http.post("/act/decide", json=form | {"decision": decision, "text": text})
        return reply.json().get("code"), reply.json()["message"]

    return send, form["call"]


async def test_a_late_decision_is_told_of_the_first_even_if_it_is_the_same(desk):
    http, agent = await desk.client(await desk.serve()), Shop().agent
    cases = [
        (refund_of(), "reject", lambda run, id: run.reject(id, by="bob"), "rejected this call"),
        (refund_of(), "reject", lambda run, id: run.approve(id, by="bob"), "approved this call."),
        (
            refund_of(),
            "approve",
            lambda run, id: run.approve(id, arguments=OTHER, by="bob"),
            "approved this call, with other arguments",
        ),
        (QUESTION, "answer", lambda run, id: run.answer(id, "x", by="bob"), "answered"),
        (EXPORT, "resolve", lambda run, id: run.resolve(id, "x", by="bob"), "resolved"),
        (WIRE, "happened", lambda run, id: run.reconcile(id, Happened("x"), by="bob"), "said"),
    ]
    for message, decision, decide_first, told in cases:
        run = await desk.submit(agent, message)
        form = await form_on(http, "/inbox", "/act/decide")
        await decide_first(run, form["call"])
        before = await run.snapshot()
        reply = await http.post("/act/decide", json=form | {"decision": decision, "text": "x"})
        assert (reply.status_code, reply.json()["code"]) == (409, "already_decided")
        assert reply.json()["message"].startswith(f"bob has already {told}")
        assert (await run.snapshot()).last_seq == before.last_seq


async def test_of_many_at_once_one_is_told_that_it_decided(desk):
    run = await desk.submit(Shop().agent, refund_of())
    names = ["ada", "bob", "cy"]
    senders = [(await shown(desk, by=name))[0] for name in names]
    replies = await asyncio.gather(*(send("approve") for send in senders))
    [approval] = await payloads(run, "approval.resolved")
    for name, (_, message) in zip(names, replies, strict=True):
        told = "Approved." if name == approval.by else f"{approval.by} has already approved"
        assert message.startswith(told)


async def test_a_new_run_under_the_same_id_is_not_decided(desk):
    agent = Shop().agent
    old = await desk.submit(agent, refund_of(), run_id="order/1")
    send, _ = await shown(desk)
    http = await desk.client(await desk.serve())
    cancel = await form_on(http, "/run?id=order/1", "/act/cancel")
    await old.cancel(by="bob")
    code, message = await send("approve")
    assert code == "run_ended" and "canceled by bob" in message
    await desk.runs.delete(old.id)
    assert (await send("approve"))[0] == "unknown_run"

    new = await desk.submit(agent, refund_of(), run_id="order/1")
    assert (await send("approve"))[0] == "run_conflict"
    for path in "/act/cancel", "/act/steer":
        reply = await http.post(path, json=cancel | {"text": "Hi", "key": "1"})
        assert reply.json()["code"] == "run_conflict"
    assert (await new.snapshot()).pending and not await payloads(new, "message.received")


@pytest.mark.parametrize("decision", ["happened", "not_happened"])
async def test_a_write_that_is_uncertain_again_needs_a_new_look(desk, decision):
    shop = Shop()
    run = await (await desk.agent(shop.agent)).submit(WIRE)
    await run.wait()
    send, call_id = await shown(desk)
    await run.reconcile(call_id, NotHappened(), by="bob")
    assert [it.call_id for it in (await run.wait()).pending] == [call_id]

    code, message = await send(decision, "W7")
    assert code == "already_decided" and "bob has already said" in message
    assert len(await payloads(run, "tool.reconciled")) == 1
    send, _ = await shown(desk)
    assert (await send(decision, "W7"))[0] is None
    assert (await payloads(run, "tool.reconciled"))[1].happened == (decision == "happened")


async def test_an_expired_approval_says_so(desk, monkeypatch):
    shop = Shop()
    runs = []
    for _ in range(2):
        async with shop.agent.replace(repository=desk.runs) as agent:  # so that nobody notices
            runs.append(await agent.submit(asks(("hurry", {"seconds": 600}))))
            await runs[-1].wait()
    send, _ = await shown(desk, shop.agent)
    http = await desk.client(await desk.serve(shop.agent))
    assert "Be quick." in (await http.get("/inbox")).text
    move_the_date(monkeypatch, 601)

    assert (await send("approve"))[0] == "approval_expired"
    text = (await http.get("/inbox")).text
    assert "This approval has expired" in text and "/act/decide" not in text
    await http.post("/act/clear-expired", json=await form_on(http, "/inbox", "/act/clear-expired"))
    for run in runs:
        result = await (await run.open(desk.runs, run.id)).result()
        assert "Hurried." not in result.output


async def test_text_that_a_hook_must_see_needs_the_target(desk):
    hooks = Hooks(on_result=lambda ctx, tool, text: text.upper(), on_input=lambda ctx, given: None)
    shop = Shop(hooks=hooks)
    run = await desk.submit(shop.agent, QUESTION)
    with_target = await desk.client(await desk.serve(shop.agent))
    answer = await form_on(with_target, "/inbox", "/act/decide") | {"decision": "answer"}
    steer = await form_on(with_target, f"/run?id={run.id}", "/act/steer") | {"key": "1"}
    for target in None, Shop().agent:
        http = await desk.client(await desk.serve(target))
        text = (await http.get(f"/run?id={run.id}")).text
        assert "must see the text first" in text and "must see each message first" in text
        assert "/act/decide" not in text and "/act/steer" not in text
        for path, form in ("/act/decide", answer), ("/act/steer", steer):
            assert "TARGET" in (await http.post(path, json=form | {"text": "x"})).json()["message"]

    await with_target.post("/act/decide", json=answer | {"text": "blue"})
    assert (await run.result()).output == "The tool said: BLUE"


async def test_a_sub_agents_call_is_decided_on_its_own_page(desk):
    shop = Shop()
    model = ScriptedModel([call("shop", task=refund_of()), "Done."])
    boss = Agent(model, name="boss", tools=[shop.agent.as_tool()], budgets=Budgets(None))
    run = await desk.submit(boss)
    [child] = await payloads(run, "child.started")
    http = await desk.client(await desk.serve(boss))
    form = await form_on(http, f"/run?id={child.child_run_id}", "/act/decide")
    assert (await http.post("/act/decide", json=form | {"decision": "approve"})).is_success
    await run.result()
    assert len(shop.done) == 1
    again = await http.post("/act/decide", json=form | {"decision": "approve"})
    assert again.json()["message"].startswith("ada has already approved")


async def test_the_inbox_is_paged_oldest_first(desk):
    agent, ids = await desk.agent(Shop().agent), [f"run-{99 - n}" for n in range(27)]
    runs = [await agent.submit(refund_of(), run_id=id) for id in ids]
    await asyncio.gather(*(run.wait() for run in runs))
    http = await desk.client(await desk.serve())
    first = (await http.get("/inbox")).text
    [address] = re.findall(r'rel="next" href="([^"]+)"', first)
    second = (await http.get(html.unescape(address))).text
    assert re.findall(r">(run-\d+)<", first) == ids[:25]
    assert re.findall(r">(run-\d+)<", second) == ids[25:] and 'rel="next"' not in second
    assert "Nothing of this kind waits" in (await http.get("/inbox?kind=input")).text
    wrong = await http.get("/inbox?kind=other")
    assert wrong.status_code == 400 and ">kind must be one of" in wrong.text


async def test_a_question_cannot_be_made_to_read_backward(desk):
    await desk.submit(Shop().agent, asks(("ask_user", {"question": "Pay \u202e001?"})))
    text = (await (await desk.client(await desk.serve())).get("/inbox")).text
    assert r"Pay <mark>\u202e</mark>001?" in text and "\u202e" not in text


async def test_an_open_inbox_folds_no_journal_again(desk, monkeypatch):
    agent = Shop().agent
    for message in QUESTION, WIRE:
        await desk.submit(agent, message)
    http = await desk.client(await desk.serve())
    await http.get("/inbox")
    monkeypatch.delattr(journals, "read")
    text = (await http.get("/inbox", headers={"Purra-Live": "none"})).text
    assert "Which?" in text and "the bank hung up" in text


async def test_a_decision_on_postgresql_which_goes_away(
    desk, postgres, postgres_store, monkeypatch
):
    shop = Shop()
    ui = await desk.serve(shop.agent, db=postgres_store)
    http = await desk.client(ui)
    await http.post("/act/send", json={"text": refund_of(), "key": "0" * 20, "session": "s"})
    while "/act/decide" not in (text := (await http.get("/inbox")).text):
        pass
    assert "postgresql://" not in text
    form = await form_on(http, "/inbox", "/act/decide") | {"decision": "approve"}

    postgres.stop()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(store_check, "PATIENCE_S", 0.05)
            page, refusal = await http.get("/inbox"), await http.post("/act/decide", json=form)
    finally:
        postgres.start()
    assert page.status_code == 503 and "The store does not answer" in page.text
    assert "refresh" in page.headers
    assert refusal.json()["code"] == "storage_failed"

    assert (await http.post("/act/decide", json=form)).is_success
    while "refunded A1" not in (await http.get("/chat?session=s")).text:
        pass
    assert len(shop.done) == 1
