"""Runs placed by a real Temporal server, on SQLite."""

import asyncio
import hmac
import os
import signal
import socket
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowHistory
from temporalio.converter import (
    CompositePayloadConverter,
    DataConverter,
    JSONPlainPayloadConverter,
    PayloadCodec,
    WithSerializationContext,
)
from temporalio.service import RPCError
from temporalio.worker import Replayer

from purra import ModelError, PurraError, Retries, Run, SqliteRepository, tool
from purra.integrations.temporal import work
from purra.integrations.temporal_workflow import RunWorkflow
from purra.testing import ScriptedModel, call
from tests.integrations.workflows import (
    approve,
    count,
    ending,
    history,
    paused,
    raw,
    timers,
    working,
)
from tests.support import agent_of, by_turn, forever, hold_call, journal, until

SECRET = "zebra-crossing"


def payer(store, ledger, *, policy="confirm", turns=1, lease_s=1.0, gate=None):
    @tool(policy=policy)
    async def pay(to: str) -> str:
        ledger.append(to)
        if gate:
            await gate()
        return f"paid {SECRET}"

    script = by_turn(*[call("pay", to=SECRET)] * turns, f"Done, {SECRET}.")
    return agent_of(script, pay, repository=store, lease_s=lease_s)


async def test_a_decision_wakes_the_workflow_once_and_nothing_said_reaches_it(
    store, server, client, queue
):
    ledger = []
    # With so long a lease, only a signal can wake the workflow.
    agents = [payer(store, ledger, lease_s=600) for _ in range(3)]
    async with (
        working(agents[0], client, task_queue=queue),
        working(agents[1], server.address, task_queue=queue),
    ):
        run = await agents[2].submit(f"Pay {SECRET}", start=False, scope={"user": SECRET})
        await history(client, queue, run, paused)
        first = (await client.get_workflow_handle(f"{queue}/{run.id}").describe()).run_id
        await approve(await Run.open(store, run.id))
        assert await ending(client, queue, run) == "completed"
    assert ((await run.result()).output, ledger) == (f"Done, {SECRET}.", [SECRET])
    handle = client.get_workflow_handle(f"{queue}/{run.id}", run_id=first)
    events = (await handle.fetch_history()).events
    assert count(events, "workflow_execution_signaled") == 2
    assert run.id.encode() in raw(events) and SECRET.encode() not in raw(events)


async def test_a_workflow_ends_with_a_run_that_ended_elsewhere(store, client, queue):
    agent = payer(store, [])
    runs = canceled, finished, deleted = [await agent.submit("Pay", start=False) for _ in range(3)]
    async with working(agent, client, task_queue=queue):
        for run in runs:
            await history(client, queue, run, paused)
    await canceled.cancel()
    await approve(resumed := await agent.resume(finished.id))
    await resumed.result()
    await deleted.cancel()
    await store.delete(deleted.id)
    async with working(agent, client, task_queue=queue):
        endings = [await ending(client, queue, run) for run in runs]
    assert endings == ["canceled", "completed", "deleted"]


async def test_a_long_history_is_continued_as_new(store, client, queue):
    ledger = []
    agent = payer(store, ledger, turns=9, lease_s=600)
    run = await agent.submit("Pay", start=False)
    async with working(agent, client, task_queue=queue):
        for _ in range(9):
            await run.wait()
            await history(client, queue, run, lambda events: paused(events[-1:]))
            await approve(run)
        await run.result()
        events = await history(client, queue, run)
    assert events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert len(events) < 100 and len(ledger) == 9


class KnowsItsWorkflow(WithSerializationContext):
    owner = "nobody"

    def with_context(self, context):
        bound = type(self)()
        bound.owner = f"{context.namespace} {context.workflow_id}"
        return bound


class KeyForEachWorkflow(KnowsItsWorkflow, PayloadCodec):
    async def encode(self, payloads):
        return [self.signed(payload.SerializeToString()) for payload in payloads]

    async def decode(self, payloads):
        if any(payload != self.signed(payload.data) for payload in payloads):
            raise ValueError("This payload was signed with another key.")
        return [Payload.FromString(payload.data) for payload in payloads]

    def signed(self, data):
        signature = hmac.digest(self.owner.encode(), data, "sha256")
        return Payload(metadata={"encoding": b"binary/signed", "signature": signature}, data=data)


class StampedJSON(KnowsItsWorkflow, JSONPlainPayloadConverter):
    def to_payload(self, value):
        payload = super().to_payload(value)
        payload.metadata["owner"] = self.owner.encode()
        return payload

    def from_payload(self, payload, type_hint=None):
        if payload.metadata["owner"] != self.owner.encode():
            raise ValueError("This payload belongs to another workflow.")
        return super().from_payload(payload, type_hint)


class Stamping(CompositePayloadConverter):
    def __init__(self):
        super().__init__(StampedJSON())


@pytest.mark.parametrize(
    "converter",
    [
        DataConverter(payload_codec=KeyForEachWorkflow()),
        DataConverter(payload_converter_class=Stamping),
    ],
    ids=["codec", "converter"],
)
async def test_payloads_may_depend_on_their_workflow(store, server, queue, converter):
    client = await Client.connect(server.address, data_converter=converter)
    agent = payer(store, [], lease_s=600)
    run = await agent.submit("Pay", start=False)
    async with working(agent, client, task_queue=queue):
        events = await history(
            client, queue, run, lambda it: paused(it) or count(it, "workflow_task_failed")
        )
        assert not count(events, "workflow_task_failed")
        await approve(run)
        assert await ending(client, queue, run) == "completed"


async def test_concurrency_is_kept_and_a_stop_lets_the_write_finish(store, client, queue):
    ledger, gate = [], asyncio.Event()
    agent = payer(store, ledger, gate=gate.wait, lease_s=600)
    runs = [await agent.submit("Pay") for _ in range(2)]
    for run in runs:
        await run.wait()
        await approve(await Run.open(store, run.id))
    async with working(agent, client, task_queue=queue, concurrency=1) as task:
        for run in runs:
            await history(client, queue, run, lambda e: count(e, "activity_task_scheduled"))
        await until(lambda: ledger)
        task.cancel()
        asyncio.get_running_loop().call_later(0.2, gate.set)
        await asyncio.wait([task])
    assert len(ledger) == 1
    assert [(await store.head(run.id)).lease_left_s for run in runs] == [0, 0]
    async with working(agent, client, task_queue=queue) as task:
        assert [await ending(client, queue, run) for run in runs] == ["completed"] * 2
        await agent.aclose()
        await task
    assert len(ledger) == 2


@pytest.mark.parametrize("method", ["list_runs", "list_due"])
async def test_the_store_may_be_closed_as_soon_as_the_agent_is(store, client, queue, method):
    agent = payer(store, [])
    held, release = hold_call(store, method, answered=False)
    async with working(agent, client, task_queue=queue) as task:
        await held.wait()
        await agent.aclose()
        await store.aclose()
        release.set()
        assert await task is None


async def test_a_terminated_workflow_hands_its_run_back_and_is_started_again(store, client, queue):
    reads = []
    agent = payer(store, reads, policy="read", gate=lambda: asyncio.sleep(600 * (len(reads) < 2)))
    run = await agent.submit("Pay", start=False)
    async with working(agent, client, task_queue=queue):
        await until(lambda: reads)
        await client.get_workflow_handle(f"{queue}/{run.id}").terminate()
        await run.result()
    assert len(reads) == 2


async def test_a_run_of_another_configuration_waits_for_its_worker(store, client, queue, caplog):
    right, wrong = payer(store, [], policy="read"), payer(store, [], gate=forever)
    run = await right.submit("Pay", start=False)
    async with working(wrong, client, task_queue=queue):
        events = await history(client, queue, run, lambda events: paused(events) > 2)
        # One for the Run, and one for the commit that says why it is blocked.
        assert count(events, "workflow_execution_signaled") <= 2
        assert (await run.snapshot()).last_seq == 3 and caplog.text.count("Passed over") == 1
        await client.get_workflow_handle(f"{queue}/{run.id}").terminate()
        await history(client, queue, run, lambda e: not count(e, "workflow_execution_terminated"))
    async with working(right, client, task_queue=queue):
        assert await ending(client, queue, run) == "completed"


async def test_an_unreadable_run_stops_no_other(store, client, queue, tmp_path, caplog):
    agent = payer(store, [], policy="read")
    broken = await agent.submit("Pay", start=False)
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db, db:
        db.execute("UPDATE segments SET data = ?", (SECRET.encode(),))
    sound = await agent.submit("Pay", start=False)
    async with working(agent, client, task_queue=queue, concurrency=1):
        await sound.result()
        events = await history(client, queue, broken, paused)
    assert b"stuck" in raw(events) and SECRET.encode() not in raw(events)
    assert not count(events, "activity_task_failed") and broken.id in caplog.text


async def test_two_stores_share_a_namespace_with_the_same_names(store, server, client, tmp_path):
    ledgers = [], []
    async with SqliteRepository(tmp_path / "other.db") as other:
        one, two = payer(store, ledgers[0]), payer(other, ledgers[1])
        async with working(one, server.address), working(two, server.address):
            runs = [await agent.submit("Pay", run_id="twin", start=False) for agent in (one, two)]
            await runs[1].wait()
            await approve(runs[0])
            await runs[0].result()
            assert ledgers == ([SECRET], []) and (await runs[1].snapshot()).status == "waiting"
        ids = set()
        while len(ids) < 2:
            ids = {flow.id async for flow in client.list_workflows() if flow.id.endswith("/twin")}


AGENT = """
import asyncio, os, pathlib
from purra import Happened, tool
from purra.testing import call
from tests.support import agent_of, by_turn

@tool(policy="confirm", reconcile=lambda ctx: Happened("paid"))
async def pay() -> str:
    with pathlib.Path(__file__).with_name("ledger").open("a") as ledger:
        ledger.write("paid ")
    os.kill(os.getpid(), 9)

agent = agent_of(by_turn(call("pay"), "Done."), pay, lease_s=1)
"""


async def test_ar_worker_takes_over_from_a_killed_one(store, server, client, queue, tmp_path):
    (source := tmp_path / "desk.py").write_text(AGENT)
    exec(AGENT, module := {})
    run = await module["agent"].replace(repository=store).submit("Pay", start=False)
    command = [sys.executable, "-c", "import ar_cli; ar_cli.main()", "worker", f"{source}:agent"]
    command += ["--db", tmp_path / "runs.db", "--temporal", server.address]
    command += ["--temporal-namespace", "default", "--temporal-task-queue", queue]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    workers = [await asyncio.create_subprocess_exec(*command, env=env) for _ in range(2)]
    try:
        await approve(run)
        assert await ending(client, queue, run) == "completed"
    finally:
        for worker in workers:
            if worker.returncode is None:
                worker.terminate()
        codes = {await worker.wait() for worker in workers}
    assert codes == {0, -signal.SIGKILL}
    assert (tmp_path / "ledger").read_text() == "paid "


async def test_bad_input_gets_a_coded_error(store, server, client):
    agent = payer(store, [])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for target, options, code in [
            (f"127.0.0.1:{deaf.getsockname()[1]}", {}, "server_unreachable"),
            (f"http://me:{SECRET}@{server.address}", {}, "invalid_argument"),
            (None, {}, "invalid_argument"),
            (server.address, {"namespace": "nowhere"}, "invalid_argument"),
            (client, {"namespace": "default"}, "invalid_argument"),
            (client, {"concurrency": 0}, "invalid_argument"),
            (client, {"task_queue": ""}, "invalid_argument"),
        ]:
            with pytest.raises(PurraError) as caught:
                await work(agent, target, **options)
            assert caught.value.code == code and SECRET not in str(caught.value)


async def test_a_client_takes_one_worker_for_a_queue(store, client, queue):
    agent = payer(store, [], policy="read")
    async with working(agent, client, task_queue=queue):
        await (await agent.submit("Pay", start=False)).result()
        with pytest.raises(PurraError, match="multiple workers") as caught:
            await work(agent, client, task_queue=queue)
    assert caught.value.code == "temporal_failed"


async def test_runs_go_on_when_temporal_is_back(store, server, client, queue, caplog):
    ledger = []
    agent = payer(store, ledger)
    old = await agent.submit("Pay", start=False)
    async with working(agent, client, task_queue=queue):
        await history(client, queue, old, paused)
        server.kill()
        try:
            await approve(old)
            new = await agent.submit("Pay", start=False)
            await until(lambda: "Cannot pass Runs to Temporal" in caplog.text)
        finally:
            await asyncio.to_thread(server.start)
        await approve(new)
        assert [await ending(client, queue, run) for run in (old, new)] == ["completed"] * 2
    assert len(ledger) == 2


async def test_a_run_that_temporal_never_places_is_not_stranded(store, client, queue, caplog):
    ledger = []
    agent = payer(store, ledger, policy="write", lease_s=0.2)
    # Its workflow exists, but on a queue that nobody polls, as if its task had been lost.
    await client.start_workflow("purra.run", id=f"{queue}/lost", task_queue="nowhere")
    run = await agent.submit("go", run_id="lost", start=False)
    async with working(agent, client, task_queue=queue):
        await run.result()
    assert ledger == [SECRET]
    assert "has not placed Run lost" in caplog.text


async def test_a_history_of_release_0_1_replays():
    """Its Run was stuck, had another owner, waited, and then completed."""
    recorded = Path(__file__).with_name("temporal-history-0.1.json").read_text()
    replayer = Replayer(workflows=[RunWorkflow])
    await replayer.replay_workflow(WorkflowHistory.from_json("desk/refund", recorded))


def sleeper(store, seconds):
    """The first call for "nap" fails, and its Run then sleeps for between half of this and all."""
    failures = [ModelError("provider_error", "busy", retryable=True)]

    def reply(request):
        return failures.pop() if request.messages[-1].text == "nap" and failures else "Done."

    retries = Retries(max_retries=0, backoff_s=seconds, max_wait_s=seconds, patience_s=10 * seconds)
    return agent_of(reply, repository=store, retries=retries, lease_s=600)


async def fall_asleep(agent):
    """Put a Run to sleep outside Temporal, and leave it."""
    async with agent.replace() as service:
        run = await service.submit("nap")
        while not (await run.snapshot()).wake_at:
            await asyncio.sleep(0.01)
    return await Run.open(agent.repository, run.id)


async def test_a_sleep_is_a_timer_that_outlasts_its_worker(any_store, client, queue):
    agent = sleeper(any_store, 2)
    run = await agent.submit("nap", start=False)
    async with working(agent, client, task_queue=queue):
        events = await history(client, queue, run, paused)
    assert timers(events)[0] < 2.2  # and not the length of a lease
    await history(client, queue, run, lambda events: count(events, "timer_fired"))
    async with working(agent, client, task_queue=queue):
        assert await ending(client, queue, run) == "completed"
    assert len(agent.model.requests) == 2


async def test_a_sleeper_holds_no_slot_and_a_cancel_ends_it(any_store, client, queue):
    agent = sleeper(any_store, 7200)
    run = await agent.submit("nap", start=False)
    async with working(agent, client, task_queue=queue, concurrency=1):
        await history(client, queue, run, paused)
        await (await agent.submit("go", start=False)).result()
        events = await history(client, queue, run)
        assert count(events, "workflow_execution_signaled") == 1
        assert count(events, "activity_task_scheduled") == 1 and timers(events)[0] > 3000
        await run.cancel()
        assert (await run.wait()).status == "canceled"
        assert await ending(client, queue, run) == "canceled"


async def test_a_sleeper_canceled_between_two_listings_ends_its_workflow(
    any_store, client, queue, monkeypatch
):
    agent, canceled, list_runs = sleeper(any_store, 7200), asyncio.Event(), any_store.list_runs
    run, listings = await agent.submit("nap", start=False), []

    async def list_once_until_canceled(**filters):
        if listings and not filters.get("after"):  # a later page is part of the same listing
            await canceled.wait()
        listings.append(filters)
        return await list_runs(**filters)

    monkeypatch.setattr(any_store, "list_runs", list_once_until_canceled)
    async with working(agent, client, task_queue=queue):
        await history(client, queue, run, paused)
        await run.cancel()
        assert (await run.wait()).status == "canceled"
        canceled.set()
        assert await ending(client, queue, run) == "canceled"


async def test_the_dispatcher_leaves_a_sleeper_alone(store, client, queue, monkeypatch):
    agent, asked, head = sleeper(store, 7200), Counter(), store.head
    run = await fall_asleep(agent)
    monkeypatch.setattr(store, "head", lambda id: asked.update([id]) or head(id))
    async with working(agent, client, task_queue=queue):
        for _ in range(3):
            await (await agent.submit("go", start=False)).result()
    assert asked and run.id not in asked
    with pytest.raises(RPCError, match="not found"):
        await client.get_workflow_handle(f"{queue}/{run.id}").describe()


async def test_a_sleeper_with_no_workflow_gets_one_when_due(any_store, client, queue):
    agent = sleeper(any_store, 1)
    run = await fall_asleep(agent)
    async with working(agent, client, task_queue=queue):
        await run.result()
        assert await ending(client, queue, run) == "completed"


async def test_a_failing_gateway_gets_only_probes(store, client, queue):
    outage = [ModelError("provider_error", "away", retryable=True)]
    retries = Retries(max_retries=0, backoff_s=0.1, max_wait_s=1, patience_s=600)
    agent = agent_of(lambda _: outage[0] if outage else "Done.", repository=store, retries=retries)
    async with working(agent, client, task_queue=queue, concurrency=4):
        early = [await agent.submit("early", start=False) for _ in range(3)]
        await until(lambda: len(agent.model.requests) >= 3)
        runs = [await agent.submit("go", start=False) for _ in range(20)]
        for run in runs:
            await history(client, queue, run, lambda e: count(e, "activity_task_scheduled"))
        calls = len(agent.model.requests)
        await until(lambda: len(agent.model.requests) >= calls + 2)
        started = [run for run in runs if (await run.snapshot()).last_seq > 2]
        assert len(started) < 15
        outage.clear()
        await asyncio.gather(*(run.result() for run in early + runs))


async def test_a_failed_run_is_logged(store, client, queue, caplog):
    agent = agent_of([ModelError("quota_exceeded", "No credit.")], repository=store)
    run = await agent.submit("go", start=False)
    async with working(agent, client, task_queue=queue):
        await run.wait()
        assert await ending(client, queue, run) == "failed"
    assert f"Run {run.id} failed with quota_exceeded" in caplog.text


async def test_a_blocked_run_rests_until_a_worker_can_adopt_it(any_store, server, client, queue):
    ledger = []
    began = payer(any_store, ledger, policy="write", lease_s=600)
    script = by_turn(call("pay", to=SECRET), "Done.")
    one, two, three = [began.replace(model=ScriptedModel(script, model=it)) for it in "123"]
    run = await began.submit("Pay", start=False)
    async with (
        working(one, server.address, task_queue=queue),
        working(two, server.address, task_queue=queue),
    ):
        events = await history(client, queue, run, lambda e: max(timers(e), default=0) >= 4)
        reasons = [it.kind for it in await journal(run)].count("run.blocked")
        assert 1 <= reasons <= 2 and count(events, "workflow_execution_signaled") <= 1 + reasons
        # Temporal is never asked to place it on this one, which has a queue of its own.
        async with working(three.replace(on_change="adopt"), client, task_queue=f"{queue}-new"):
            await run.result()
        assert await ending(client, queue, run) == "completed"
    assert ledger == [SECRET]
    with pytest.raises(RPCError, match="not found"):
        await client.get_workflow_handle(f"{queue}-new/{run.id}").describe()
