"""The reference filesystem and everything servers, from npm."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from purra import Agent, Happened, Image, Run, SqliteRepository
from purra.testing import ScriptedModel, call
from purra.tools import McpTools
from tests import ROOT
from tests.components import unavailable
from tests.support import agent_of, first, journal, until
from tests.tools.mcp.editor import editor
from tests.tools.mcp.support import HERE, free_port, use

SLOW = "trigger-long-running-operation"


def program(name):
    path = ROOT / ".cache/mcp/node_modules/.bin" / f"mcp-server-{name}"
    if not (path.exists() and shutil.which("node")):
        unavailable("the MCP servers are not installed; `make test` installs them, given npm")
    return path


@asynccontextmanager
async def everything_on(port):
    def listens():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # It would listen on every interface, and it has a tool that shows its environment.
    command = ["node", "-r", HERE / "loopback.cjs", program("everything"), "streamableHttp"]
    with subprocess.Popen(command, env={"PATH": os.environ["PATH"], "PORT": str(port)}) as server:
        try:
            await until(listens)
            yield server
        finally:
            server.kill()


@pytest.mark.slow
async def test_filesystem(tmp_path):
    (root := tmp_path / "root").mkdir()
    policies = {"read_text_file": "read", "write_file": "write"}
    async with McpTools.stdio(program("filesystem"), [root], policies=policies) as tools:
        await use(tools, "write_file", path=str(root / "a"), content="héllo")
        assert (await use(tools, "read_text_file", path=str(root / "a"))).text == "héllo"
        assert "Invalid arguments" in (await use(tools, "write_file", path=7)).text
        denied = await use(tools, "write_file", path=str(tmp_path / "b"), content="")
    assert denied.is_error and "Access denied" in denied.text


@pytest.mark.slow
async def test_everything_over_stdio(monkeypatch):
    monkeypatch.setenv("NOT_FOR_SERVERS", "1")
    policies = dict.fromkeys(["get-tiny-image", "get-env", SLOW], "read")
    server = McpTools.stdio(program("everything"), ["stdio"], policies=policies, env={"A": "$b"})
    async with server as tools:
        env = json.loads((await use(tools, "get-env")).text)
        assert env["A"] == "$b" and "NOT_FOR_SERVERS" not in env
        calls = [call("get-tiny-image"), call(SLOW, duration=0.4, steps=2)]
        async with Agent(ScriptedModel([calls, "ok"], images=True), tools=tools) as agent:
            events = [event async for event in agent.stream("go")]
        async with agent_of(ScriptedModel([calls[0], "ok"], images=True), *tools) as agent:
            parts = (await agent.invoke("go")).messages[2].content
    assert [part.data[:4] for part in parts if isinstance(part, Image)] == [b"\x89PNG"]
    assert 0.5 in [event.payload.fraction for event in events if event.kind == "tool.progress"]


@pytest.mark.slow
async def test_everything_over_http_dies_in_a_write_and_comes_back(monkeypatch):
    monkeypatch.setattr("mcp.client.streamable_http.DEFAULT_RECONNECTION_DELAY_MS", 10)
    port = free_port()
    tools = McpTools.http(f"http://127.0.0.1:{port}/mcp", policies={"echo": "write", SLOW: "write"})
    replies = [call(SLOW, duration=100, steps=1000), "ok"]
    async with everything_on(port) as server, tools, agent_of(replies, *tools) as agent:
        run = await agent.submit("go")
        await first(run, "tool.progress")
        server.kill()
        assert [item.kind for item in (await run.wait()).pending] == ["uncertain"]
        async with everything_on(port):
            assert (await use(tools, "echo", message="hi")).text == "Echo: hi"
        assert "The call was not made" in (await use(tools, "echo", message="hi")).text


@pytest.mark.parametrize("moment", ["waiting", "written", "recorded"])
@pytest.mark.slow
async def test_an_approved_write_survives_sigkill_and_is_made_once(tmp_path, moment):
    server = program("filesystem")
    (ledger := tmp_path / "ledger").write_text("end")
    command = sys.executable, "-m", "tests.tools.mcp.editor", server, tmp_path, moment
    host = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert host.returncode == -signal.SIGKILL, host.stderr
    assert ledger.read_text().count("paid") == (moment != "waiting")
    async with (
        SqliteRepository(tmp_path / "runs.db") as runs,
        editor(server, tmp_path, runs) as agent,
    ):
        if moment == "waiting":
            [pending] = await runs.pending()
            await (await Run.open(runs, "edit")).approve(pending.call_id)
        run = await agent.resume("edit")
        if moment == "written":
            [pending] = (await run.wait()).pending
            assert pending.kind == "uncertain"
            await run.reconcile(pending.call_id, Happened("edited"))
        assert (await run.result()).output == "ok"
        assert [event.kind for event in await journal(run)].count("approval.requested") == 1
    assert ledger.read_text() == "paid\nend"
