"""Servers that are awkward, broken or dying."""

import asyncio
import json
import os
import signal
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from purra import Happened, MemoryRepository, PurraError
from purra.testing import call
from purra.tools import McpTools
from tests.support import agent_of, by_turn, journal, other_tasks, run_script, until
from tests.tools.mcp.server import answer_over_http
from tests.tools.mcp.support import Script, free_port, is_gone, listed, page, said, use

SECRET = "tok-5f1c9a77e2"


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture
async def skip_time(monkeypatch):
    """A function that moves the event loop's clock forward."""
    loop, skipped = asyncio.get_running_loop(), []
    monkeypatch.setattr(loop, "time", lambda time=loop.time: time() + sum(skipped))
    return skipped.append


async def refusal(tools):
    with pytest.raises(PurraError) as caught:
        async with tools:
            pass
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert not other_tasks()
    return caught.value


async def test_only_the_host_grants(script):
    script.set(pages={"": page(listed("act"), listed("wipe"))})
    async with script.tools("confirm") as tools:
        assert [(tool.name, tool.policy) for tool in tools] == [("act", "confirm")]
        assert "no tool 'wipe'" in (await use(tools, "wipe")).text
    assert script.calls == []
    error = await refusal(script.tools(policies={"akt": "read"}))
    assert error.code == "unknown_tool" and "['act', 'wipe']" in error.message
    assert is_gone(script.pid)


@pytest.mark.parametrize("last", [{}, {"nextCursor": "2"}], ids=["ends", "cursor repeats"])
async def test_every_page_is_listed(script, last):
    first, empty = page(listed("a"), nextCursor="2"), page(nextCursor="3")
    script.set(pages={"": first, "2": empty, "3": page(listed("b"), **last)})
    async with script.tools(policies={"a": "read", "b": "read"}) as tools:
        assert (await use(tools, "b")).text == "done"


async def test_names_are_legal_unique_stable_and_mapped_back(script):
    names = ["a.b", "a/b", "a_b", "x" * 70, "x" * 71]
    script.set(pages={"": page(*map(listed, names))})
    async with script.tools(policies=dict.fromkeys(names, "read")) as tools:
        shown = [tool.name for tool in tools]
        for name in shown:
            await use(tools, name)
    assert [call["name"] for call in script.calls] == names
    async with script.tools(policies={"a.b": "read"}) as alone:
        assert [tool.name for tool in alone] == shown[:1]


async def test_name_clashes(script):
    async with script.tools() as one, script.tools() as same, script.tools(prefix="b_") as other:
        with pytest.raises(PurraError, match="Two tools are named 'act'"):
            agent_of([], *one, *same)
        assert (await use([*one, *other], "b_act")).text == "done"
    script.set(pages={"": page(listed("act"), listed("act", x={}))})
    assert (await refusal(script.tools())).code == "invalid_schema"


async def test_a_schema_without_properties_still_takes_any_argument(script):
    arguments = {"ctx": 1, "self": 2, "function": 3, "a-b": 4}
    async with script.tools() as tools:
        assert [tool.parameters for tool in tools] == [{"type": "object", "properties": {}}]
        await use(tools, **arguments)
    assert script.calls[0]["arguments"] == arguments
    assert len(script.calls[0]["_meta"]["purra/idempotency_key"]) == 32


@pytest.mark.parametrize("policy", ["read", "write"])
async def test_an_error_result_keeps_its_flag_text_and_data(script, policy):
    script.set(reply=said("No funds", isError=True, structuredContent={"short": 5}))
    async with script.tools(policy) as tools:
        message = await use(tools)
    assert message.is_error and message.text.startswith('No funds\n{"short":5}')
    assert ("Check what took effect" in message.text) == (policy == "write")


async def test_content_that_no_provider_takes_becomes_a_note(script):
    blocks = [
        {"type": "image", "data": "AAAA", "mimeType": "image/svg+xml"},
        {"type": "image", "data": "A", "mimeType": "image/png"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "a://b", "text": "hi"}},
    ]
    script.set(reply={"result": {"content": blocks}})
    async with script.tools("write") as tools:
        text = (await use(tools)).text
    assert text.count("left out") == 3 and text.endswith("[a://b]\nhi")


@pytest.mark.parametrize("now", [page(listed("act", force={})), page()], ids=["changed", "gone"])
async def test_an_approved_call_is_not_sent_to_a_tool_that_has_changed(script, now):
    async with script.tools("confirm") as tools, agent_of([call("act"), "ok"], *tools) as agent:
        run = await agent.submit("go")
        [pending] = (await run.wait()).pending
        script.set(pages={"": now})
        await run.approve(pending.call_id)
        assert "changed or removed" in (await run.result()).messages[2].text
    assert script.calls == []


async def test_a_schema_that_changed_over_a_restart_blocks_the_resume(script):
    runs, model = MemoryRepository(), by_turn(call("act"), "ok")
    async with script.tools("confirm") as tools, agent_of(model, *tools, repository=runs) as agent:
        run = await agent.submit("go")
        await run.wait()
    script.set(pages={"": page(listed("act", force={}))})
    async with script.tools("confirm") as tools, agent_of(model, *tools, repository=runs) as agent:
        with pytest.raises(PurraError) as caught:
            await agent.resume(run.id)
    assert caught.value.code == "config_mismatch"


@pytest.mark.parametrize(
    "reply",
    ["die", None, {"error": {"code": -32603, "message": SECRET}}, {"result": {"content": SECRET}}],
    ids=["dies", "is silent", "protocol error", "nonsense"],
)
@pytest.mark.slow
async def test_no_result_fails_a_read_and_leaves_a_write_uncertain(
    script, reply, caplog, skip_time
):
    script.set(pages={"": page(listed("act"), listed("look"))}, reply=reply)
    options = {"env": {"TOKEN": SECRET}, "timeout_s": 60 if reply else 3}
    replies = [call("look"), call("act"), "ok"]
    async with (
        script.tools(policies={"look": "read", "act": "write"}, **options) as tools,
        agent_of(replies, *tools) as agent,
    ):
        run = await agent.submit("go")
        if not reply:
            for count in 1, 2:
                await until(lambda count=count: len(script.calls) >= count)
                skip_time(options["timeout_s"])
        [pending] = (await run.wait()).pending
        assert (pending.kind, pending.tool) == ("uncertain", "act")
        await run.reconcile(pending.call_id, Happened("done"))
        assert "gave no result" in (await run.result()).messages[2].text
        assert SECRET not in repr(await journal(run)) + caplog.text
    assert [call["name"] for call in script.calls] == ["look", "act"]


async def test_a_dead_server_is_restarted_or_else_the_write_is_known_not_to_be_made(script):
    async with script.tools("write") as tools:
        os.kill(script.pid, signal.SIGKILL)
        messages = await asyncio.gather(use(tools), use(tools))
        assert [message.text for message in messages] == ["done", "done"]
        script.set(pages={})
        assert "The call was not made" in (await use(tools)).text
    assert "are closed" in (await use(tools)).text
    assert len(script.calls) == 2


async def test_closing_in_any_order_and_from_any_task(script):
    first = await asyncio.create_task(script.tools().__aenter__())
    second = await script.tools().__aenter__()
    await first.aclose()
    assert (await use(second)).text == "done"
    await asyncio.gather(second.aclose(), second.aclose())
    assert not other_tasks()


@pytest.mark.parametrize("after", ["", "; wait"], ids=["wrapper exits", "wrapper stays"])
@pytest.mark.slow
async def test_closing_ends_the_whole_process_tree(script, tmp_path, after, monkeypatch):
    if after:  # `mcp` waits for the wrapper to exit, and again after SIGTERM
        monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
        monkeypatch.setattr("mcp.client.stdio.FORCE_KILL_TIMEOUT", 0.1)
    wrapper = f'sleep 600 & echo $! > "$0"; "$@"{after}'
    args = ["-c", wrapper, tmp_path / "child", sys.executable, *script.args]
    async with McpTools.stdio("sh", args, policies={}):
        pids = script.pid, int((tmp_path / "child").read_text())
        assert not any(map(is_gone, pids))
    await until(lambda: all(map(is_gone, pids)))


async def test_secrets_are_taken_out_of_what_a_server_says_is_wrong(script):
    script.set(reply=said(f"Bad token {SECRET}", isError=True))
    async with script.tools(env={"TOKEN": SECRET}) as tools:
        assert (await use(tools)).text == "Bad token ***"
    script.set(pages={"": {"error": {"code": 1, "message": f"Bad token {SECRET}"}}})
    assert "Bad token ***" in (await refusal(script.tools(env={"TOKEN": SECRET}))).message


@pytest.fixture
def web(script):
    """The scripted server over HTTP, with sessions and a key."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, reply = answer_over_http(script.path, request, self.headers, server.session)
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("mcp-session-id", server.session)
            self.end_headers()
            self.wfile.write(
                json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **reply}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.session, server.url = "1", f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


async def test_a_forgotten_session_is_begun_again(script, web):
    headers = {"Authorization": "Bearer right"}
    async with McpTools.http(web.url, policies={"act": "write"}, headers=headers) as tools:
        web.session = "2"
        assert (await use(tools)).text == "done"
    assert len(script.calls) == 1


async def test_a_server_that_cannot_be_reached(web):
    headers = {"Authorization": f"Bearer {SECRET}"}
    for tools, cause in [
        (McpTools.http(web.url, policies={}, headers=headers), "Bearer ***). It answered HTTP 401"),
        (McpTools.http(f"http://127.0.0.1:{free_port()}/?key={SECRET}", policies={}), "running"),
        (McpTools.stdio(f"no-such-server --key {SECRET}", policies={}), "no such program"),
        (McpTools.stdio("false", [SECRET], policies={}), "Connection closed"),
        (McpTools.stdio("sh", ["-c", "cat >/dev/null"], policies={}, timeout_s=0.1), "timeout_s"),
    ]:
        error = await refusal(tools)
        assert error.code == "mcp_failed" and cause in error.message


@pytest.mark.parametrize(
    "make",
    [
        lambda: McpTools.stdio("x", f"--key {SECRET}", policies={}),
        lambda: McpTools.stdio("x", policies={"a": "allow"}),
        lambda: McpTools.stdio("x", policies=["a"]),
        lambda: McpTools.stdio("x", policies={}, env={"A": SECRET, "B": None}),
        lambda: McpTools.stdio("x", policies={}, prefix="a."),
        lambda: McpTools.http(f"http://me:{SECRET}@127.0.0.1", policies={}),
        lambda: McpTools.http("127.0.0.1/mcp", policies={}),
        lambda: McpTools.http("http://127.0.0.1", policies={}, headers={"a": f"{SECRET}\nb: c"}),
        lambda: list(McpTools.stdio("x", policies={})),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(PurraError) as caught:
        make()
    assert caught.value.code == "invalid_argument" and SECRET not in caught.value.message


def test_the_extra_is_loaded_late_and_named_when_missing():
    done = run_script("""
        import sys, purra.tools
        assert "mcp" not in sys.modules
        sys.modules["mcp"] = None
        try:
            from purra.tools import McpTools
        except purra.PurraError as error:
            print(error.code, error)
    """)
    assert done.stdout.startswith("missing_extra") and 'pip install ".[mcp]"' in done.stdout
