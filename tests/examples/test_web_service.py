"""examples/web_service.py, as real uvicorn processes on one store."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx
import pytest
from httpx_sse import aconnect_sse

from examples import web_service
from purra import Run, tool
from purra.repositories import open_repository
from purra.testing import call
from tests import ROOT
from tests.support import agent_of, by_turn, until

pytestmark = pytest.mark.slow

ASK = {"input": "Refund A17"}


def replica_app():
    """Runs in each replica. Its answer stops half way until the file `go` exists."""

    @tool(policy="confirm")
    async def refund(order_id: str) -> str:
        with open("ledger", "a") as ledger:
            print(order_id, file=ledger)
        return "refunded"

    async def gate():
        Path("driver").write_text(str(os.getpid()))
        await until(Path("go").exists)

    def script(request):
        if request.purpose == "presentation":
            return ["It is ", gate, "done."]
        return by_turn(call("refund", order_id="A17"), "It is done.")(request)

    return web_service.from_environment(agent_of(script, refund, lease_s=2))


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_dsn")
    return str(tmp_path / "runs.db")


@pytest.fixture
async def replica(db, tmp_path):
    """Starts a replica, and gives its process and a client."""
    env = os.environ | {"PURRA_DB": db, "PYTHONPATH": str(ROOT)}

    async def start():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-m", "uvicorn", "--fd", str(fd), "--log-level", "warning"]
            command += ["--factory", f"{__name__}:replica_app"]
            process = subprocess.Popen(command, pass_fds=[fd], cwd=tmp_path, env=env)
        stack.callback(process.wait)
        stack.callback(process.kill)
        client = httpx.AsyncClient(base_url=url, timeout=60, trust_env=False)
        await stack.enter_async_context(client)
        assert (await client.get("/approvals")).status_code == 200
        return process, client

    async with AsyncExitStack() as stack:
        yield start


async def read(client, *, after=0, to="run.completed"):
    frames, headers = [], {"Last-Event-ID": str(after)}
    async with aconnect_sse(client, "GET", "/runs/r1/events", headers=headers) as source:
        async for frame in source.aiter_sse():
            frames.append(frame)
            if frame.event == to:
                break
    return frames


async def submit(client):
    response = await client.post("/runs", json=ASK, headers={"Idempotency-Key": "r1"})
    assert (response.status_code, response.json()) == (202, {"run_id": "r1"})


async def approval_path(client):
    await read(client, to="run.waiting")
    (item,) = (await client.get("/approvals")).json()
    assert (item["tool"], item["arguments"]) == ("refund", {"order_id": "A17"})
    return f"/runs/{item['run_id']}/approvals/{item['call_id']}"


@pytest.mark.parametrize("stop", ["kill", "terminate"])
async def test_a_stream_goes_on_at_another_replica(replica, db, tmp_path, stop):
    (one, first), (two, second) = await asyncio.gather(replica(), replica())
    await submit(first)
    await submit(second)
    approved = await second.post(await approval_path(first), json={"approved": True})
    assert approved.status_code == 204

    driver = tmp_path / "driver"
    await until(lambda: driver.exists() and driver.read_text())
    doomed, client, other = {one.pid: (one, first, second), two.pid: (two, second, first)}[
        int(driver.read_text())
    ]
    frames = []
    with suppress(httpx.TransportError):
        async with aconnect_sse(client, "GET", "/runs/r1/events") as source:
            async for frame in source.aiter_sse():
                frames.append(frame)
                if frame.event == "output.delta":
                    getattr(doomed, stop)()
    await until(lambda: doomed.poll() is not None)
    (tmp_path / "go").touch()
    frames += await read(other, after=frames[-1].id)

    async with open_repository(db) as runs:
        assert len(await runs.list_runs()) == 1
        stored = [event async for event in (await Run.open(runs, "r1")).events()]
    assert [(f.id, f.event, f.data) for f in frames] == [
        (str(event.seq), event.kind, event.to_json()) for event in stored
    ]
    output = [f for f in frames if f.event in ("output.delta", "output.retracted")]
    assert [f.json()["payload"].get("text") for f in output] == ["It is ", None, "It is ", "done."]
    assert (tmp_path / "ledger").read_text() == "A17\n"
    ended = await other.get("/runs/r1/events", headers={"Last-Event-ID": frames[-1].id})
    assert ended.status_code == 204


async def test_a_rejection_holds_and_bad_requests_get_their_statuses(replica, tmp_path):
    (tmp_path / "go").touch()
    _, client = await replica()
    await submit(client)
    path = await approval_path(client)
    rejected = await client.post(path, json={"approved": False, "reason": "Too late."})
    assert rejected.status_code == 204

    yes, invalid = {"approved": True}, (400, "invalid_argument")
    for request, expected in [
        (client.post("/runs", content=b"{"), invalid),
        (client.post("/runs", content=b'{"input": "\xff"}'), invalid),
        (client.post("/runs", json=ASK | {"session": ""}), invalid),
        (client.post("/runs", json=ASK, headers={"Idempotency-Key": "a/b"}), invalid),
        (client.get("/runs/r1/events", headers={"Last-Event-ID": "-1"}), invalid),
        (client.post(path, json={"approved": "no"}), invalid),
        (client.get("/runs/r2/events"), (404, "unknown_run")),
        (client.post("/runs/r1/approvals/none", json=yes), (404, "unknown_call")),
        (client.post(path, json=yes), (409, "already_decided")),
        (
            client.post("/runs", json={"input": "Else"}, headers={"Idempotency-Key": "r1"}),
            (409, "run_conflict"),
        ),
    ]:
        response = await request
        assert (response.status_code, response.json()["code"]) == expected

    (resolved,) = [frame for frame in await read(client) if frame.event == "approval.resolved"]
    assert resolved.json()["payload"]["reason"] == "Too late."
    assert (await client.get("/approvals")).json() == []
    assert not (tmp_path / "ledger").exists()
