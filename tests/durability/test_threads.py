"""Plain functions queue for a bounded number of threads. A queued write is never uncertain."""

import asyncio
import threading

import pytest

from purra import Happened, Run, tool
from purra.process import threads
from purra.testing import call
from tests.durability.test_resume import PAY
from tests.support import agent_of, by_turn, first, kinds, until


class BlockingPayment:
    def __init__(self):
        self.release, self.entered = threading.Event(), []

    def pay(self, order: str):
        self.entered.append(threading.current_thread())
        self.release.wait()
        return "paid"

    def tool(self, policy="write", **options):
        return tool(policy=policy, **options)(self.pay)


@pytest.fixture
def payment():
    payment = BlockingPayment()
    yield payment
    payment.release.set()


@pytest.fixture
def one_thread(monkeypatch):
    monkeypatch.setattr(threads, "MOST_THREADS", 1)


async def test_writes_past_the_bound_wait_without_a_claim(payment):
    agent = agent_of(PAY, payment.tool())
    runs = [await agent.submit("go") for _ in range(140)]
    for run in runs:
        await first(run, "model.completed")
    await until(lambda: len(payment.entered) >= 128)
    claimed = ["tool.started" in await kinds(run) for run in runs]
    assert (sum(claimed), len(payment.entered)) == (128, 128)
    payment.release.set()
    assert {(await run.result()).output for run in runs} == {"done"}
    assert len(payment.entered) == 140


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_a_write_that_is_stopped_in_the_queue_is_not_uncertain(one_thread, payment, how):
    agent = agent_of(PAY, payment.tool())
    ahead = await agent.submit("go")
    await until(lambda: payment.entered)
    other = agent.replace()
    await first(queued := await other.submit("go"), "model.completed")
    await (queued.cancel() if how == "cancel" else other.aclose())
    assert (await queued.snapshot()).pending == []
    payment.release.set()
    await ahead.result()
    await (await agent.resume(queued.id)).wait()
    await agent.invoke("go")  # so the thread was not lost
    assert len(payment.entered) == (2 if how == "cancel" else 3)


async def test_a_write_that_is_not_claimed_after_all_gives_its_place_back(one_thread, payment):
    @tool(policy="read")
    def look():
        return "shipped"

    await agent_of(PAY, payment.tool()).submit("go")
    await until(lambda: payment.entered)
    child = agent_of(PAY, payment.tool()).as_tool("child")
    agent = agent_of([call("child", task="x"), call("look"), "done"], child, look)
    run = await agent.submit("go")
    queued = await Run.open(
        agent.repository, (await first(run, "child.started")).payload.child_run_id
    )
    await first(queued, "model.completed")
    await queued.cancel()
    await first(run, "tool.failed")
    payment.release.set()
    assert ((await run.result()).output, len(payment.entered)) == ("done", 1)


async def test_a_timeout_does_not_count_the_queue(one_thread, payment):
    @tool(policy="read", timeout_s=0.3)
    def look():
        return "shipped"

    await agent_of(PAY, payment.tool()).submit("go")
    await until(lambda: payment.entered)
    run = await agent_of([call("look"), "done"], look).submit("go")
    asyncio.get_running_loop().call_later(0.4, payment.release.set)
    assert (await run.result()).messages[2].text == "shipped"


async def test_the_timeout_of_reconcile_does_not_count_the_queue(one_thread, payment):
    @tool(policy="write", timeout_s=0.3, reconcile=lambda ctx, order: Happened("paid"))
    async def pay(order: str):
        raise ConnectionError

    await agent_of(PAY, payment.tool()).submit("go")
    await until(lambda: payment.entered)
    run = await agent_of(PAY, pay).submit("go")
    asyncio.get_running_loop().call_later(0.4, payment.release.set)
    assert (await run.wait()).status == "completed"


async def test_a_plain_function_can_wait_for_a_plain_function_of_another_agent(one_thread, payment):
    loop, inner = asyncio.get_running_loop(), agent_of(PAY, payment.tool())
    payment.release.set()

    @tool(policy="read")
    def ask():
        return asyncio.run_coroutine_threadsafe(inner.invoke("go"), loop).result().output

    assert (await agent_of([call("ask"), "ok"], ask).invoke("go")).messages[2].text == "done"


async def test_a_thread_that_timed_out_holds_up_no_other(one_thread, payment):
    agent = agent_of(PAY, payment.tool("read", timeout_s=0.01))
    for _ in range(3):
        await agent.invoke("go")
    await until(lambda: len(payment.entered) == 3)


async def test_an_awaitable_from_a_plain_function_holds_no_thread(one_thread):
    meeting = asyncio.Barrier(3)
    meet = tool(policy="read", name="meet")(lambda: meeting.wait())
    result = await agent_of(by_turn([call("meet")] * 3, "done"), meet).invoke("go")
    assert sorted(message.text for message in result.messages[2:5]) == ["0", "1", "2"]


def refuse_threads(monkeypatch):
    refusals = []

    def start(thread):
        refusals.append(thread)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    return refusals


async def test_a_write_waits_if_the_system_has_no_thread_to_spare(monkeypatch, payment):
    agent = agent_of(PAY, payment.tool())
    await agent.submit("go")
    await until(lambda: payment.entered)
    refusals = refuse_threads(monkeypatch)
    run = await agent.submit("go")
    await until(lambda: len(refusals) > 2)
    monkeypatch.undo()
    payment.release.set()
    assert (await run.result()).messages[2].text == "paid"


async def test_a_write_that_can_get_no_thread_at_all_did_not_happen(monkeypatch, payment):
    refuse_threads(monkeypatch)
    monkeypatch.setattr(threading, "enumerate", list)  # none that other tests left running
    agent = agent_of(PAY, payment.tool())
    run = await Run.open(agent.repository, (await agent.submit("go")).id)
    assert ((await run.wait()).status, payment.entered) == ("completed", [])
    assert (await first(run, "tool.failed")).payload.code == "tool_crashed"
