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

from purra import Run, tool
from purra.repositories import open_repository
from purra.testing import call
from tests import ROOT
from tests.support import agent_of, by_turn, until
from tests.web.service import frames, refusal, submit, waiting

pytestmark = pytest.mark.slow


def example():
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

    from examples import support_desk

    support_desk.agent = agent_of(script, refund, lease_s=2)
    from examples import web_service

    return web_service


def in_starlette():
    return example().app


def in_fastapi():
    from fastapi import FastAPI

    service = example()
    app = FastAPI(lifespan=service.lifespan)
    app.mount("/api", service.api)
    return app


@pytest.fixture
async def replica(tmp_path):
    """Starts a replica, and gives its process and a client."""

    async def start(factory, db):
        env = os.environ | {"PURRA_DB": db, "PYTHONPATH": str(ROOT), "DESK_TOKEN": "t0ken"}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            command = [sys.executable, "-m", "uvicorn", "--fd", str(fd), "--log-level", "warning"]
            command += ["--factory", f"{__name__}:{factory.__name__}"]
            process = subprocess.Popen(command, pass_fds=[fd], cwd=tmp_path, env=env)
        stack.callback(process.wait)
        stack.callback(process.kill)
        client = httpx.AsyncClient(base_url=url, timeout=60, trust_env=False)
        await stack.enter_async_context(client)
        assert refusal(await client.get("/pending")) == (401, "unauthorized")
        assert (await client.get("/openapi.json")).json()["servers"] == [{"url": "/api"}]
        client.headers["Authorization"] = "Bearer t0ken"
        return process, client

    async with AsyncExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("store", "stop", "one_app", "other_app"),
    [
        ("sqlite", "kill", in_starlette, in_fastapi),
        ("postgres", "terminate", in_fastapi, in_starlette),
    ],
)
async def test_a_stream_goes_on_at_another_replica(
    request, replica, tmp_path, store, stop, one_app, other_app
):
    db = request.getfixturevalue("postgres_dsn") if store == "postgres" else str(tmp_path / "db")
    (one, first), (two, second) = await asyncio.gather(replica(one_app, db), replica(other_app, db))
    run_id, path = await waiting(second, key="k1")
    assert await submit(first, key="k1") == run_id
    assert (await first.post(path, json={"decision": "approve"})).status_code == 204

    # Either's worker may have been quicker than the one that took the decision.
    driver = tmp_path / "driver"
    await until(lambda: driver.exists() and driver.read_text())
    doomed, client, other = {one.pid: (one, first, second), two.pid: (two, second, first)}[
        int(driver.read_text())
    ]
    seen = []
    with suppress(httpx.TransportError):
        async with aconnect_sse(client, "GET", f"/runs/{run_id}/events") as source:
            async for frame in source.aiter_sse():
                seen.append(frame)
                if frame.event == "output.delta":
                    getattr(doomed, stop)()
    await until(lambda: doomed.poll() is not None)
    (tmp_path / "go").touch()
    seen += await frames(other, run_id, after=seen[-1].id)

    async with open_repository(db) as runs:
        assert len(await runs.list_runs()) == 1
        stored = [event async for event in (await Run.open(runs, run_id)).events()]
    assert [(it.id, it.event, it.data) for it in seen] == [
        (str(event.seq), event.kind, event.to_json()) for event in stored
    ]
    output = [it.json()["payload"] for it in seen if it.event.startswith("output.")][:-1]
    assert [it.get("text") for it in output] == ["It is ", None, "It is ", "done."]
    assert (tmp_path / "ledger").read_text() == "A17\n"
