"""Each limit at its default size, just under and just over, in a process with capped resources.

Most sizes are such that work which grew with their square would run into the cap on CPU time.
"""

import json
import sys
from typing import Any

import pytest

from purra import Budgets, Limits, PurraError, ToolCall, tool
from purra.faas.frames import Frames
from purra.faas.spec import read_spec
from purra.models import Anthropic, OpenAIChat, OpenAIResponses
from purra.testing import call
from tests.models.openai_responses import test_responses as responses
from tests.models.provider import STOP, Provider, ask, delta, event, fragment
from tests.planning.support import plan, planning_agent, step
from tests.support import agent_of, journal, run_script

LIMITS, MIB, MANY = Limits(), 2**20, 5000
ROOMY = Budgets(None, max_model_calls=None, max_tool_calls=None)
CAPPED = """
    import asyncio, resource, sys
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    from tests.engine import test_limits_at_size as cases
    for name in sys.argv[1:]:
        asyncio.run(getattr(cases, name)())
"""


async def at_edge(limit, attempt, most=None):
    most = most or getattr(LIMITS, limit)
    await attempt(most)
    with pytest.raises(PurraError, match=limit) as refusal:
        await attempt(most + 1)
    assert refusal.value.code == "limit_exceeded"


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def padded(size):
    return '{"a":"%s"}' % ("x" * (size - 8))


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@tool(policy="read")
async def look(a: Any = None) -> str:
    return "x" * a if isinstance(a, int) else "seen"


@tool(policy="write")
async def pay() -> str:
    return "paid"


async def use(calls, *tools):
    """The results of one turn's calls. A refusal is raised."""
    async with agent_of([calls, "Done."], *tools, budgets=ROOMY) as agent:
        await (run := await agent.submit("Go")).result()
        events = await journal(run)
    results = [it.payload for it in events if it.kind == "tool.result"]
    if codes := [it.payload.code for it in events if it.kind == "tool.failed"]:
        raise PurraError(codes[0], next(it.content for it in results if it.is_error))
    return [it.content for it in results]


async def inputs():
    def invoke(input="Hi", **options):
        return agent_of(["Done."]).invoke(input, **options)

    def pieces(size):
        return [{"role": "user", "content": text} for text in cut("x" * size, 1000)]

    await at_edge("input_bytes", lambda size: invoke("é" * (size // 2) + "x" * (size % 2)))
    await at_edge("input_bytes", lambda size: invoke(pieces(size)))
    await at_edge("input_bytes", lambda size: invoke(scope="x" * (size - 2)))
    await at_edge("json_depth", lambda depth: invoke(scope=json.loads(nested(depth))))


async def tool_calls():
    await at_edge("arguments_bytes", lambda size: use(ToolCall("", "look", padded(size)), look))
    await at_edge("json_depth", lambda depth: use(ToolCall("", "look", nested(depth)), look))
    with pytest.raises(PurraError, match="json_depth"):
        await use(ToolCall("", "look", nested(10**6)), look)
    whole, shortened = await use([call("look", a=MIB), call("look", a=MIB + 1)], look)
    assert whole == "x" * MIB
    assert whole + "x" not in shortened and shortened.strip("x")
    assert await use([call("look")] * MANY, look) == ["seen"] * MANY
    assert await use([call("pay")] * 500, pay) == ["paid"] * 500


async def trees_and_plans():
    async def chain(depth):
        agent = agent_of(["Done."])
        for _ in range(depth - 1):
            agent = agent_of(relay, agent.as_tool("next"))
        if "tree_depth" in (output := (await agent.invoke("Go", budgets=ROOMY)).output):
            raise PurraError("limit_exceeded", output)

    def relay(request):
        results = [message.text for message in request.messages if message.role == "tool"]
        return results[-1] if results else call("next", task="Go")

    child = agent_of(lambda _: "Done.").as_tool("child")
    await at_edge("children", lambda count: use([call("child", task="Go")] * count, child))
    await at_edge("tree_depth", chain)

    def steps(count):
        text = plan(*(step(str(id), after=[str(id - 1)] * bool(id)) for id in range(count)))
        agent, _ = planning_agent(lambda it: cut(text, 64) if it.purpose == "planning" else "Done.")
        return agent.invoke("Go", planning_mode="planned", budgets=ROOMY)

    await steps(LIMITS.plan_steps)
    for count in LIMITS.plan_steps + 1, MANY:
        with pytest.raises(PurraError, match="plan_steps"):
            await steps(count)


def chat_calls(calls):
    named = enumerate(calls)
    return [fragment(at, f"c{at}", "look", it) for at, pieces in named for it in pieces] + [STOP]


def anthropic_calls(calls):
    events = []
    for at, pieces in enumerate(calls):
        block = {"type": "tool_use", "id": f"c{at}", "name": "look"}
        events.append({"type": "content_block_start", "index": at, "content_block": block})
        deltas = [{"type": "input_json_delta", "partial_json": it} for it in pieces]
        events += [{"type": "content_block_delta", "index": at, "delta": it} for it in deltas]
    return [*map(event, events), event({"type": "message_stop"})]


def responses_calls(calls):
    events, items = [], []
    for at, pieces in enumerate(calls):
        events.append(responses.added(responses.call(f"c{at}"), output_index=at))
        events += [responses.arguments(it, output_index=at) for it in pieces]
        if len(calls) > 1:  # one call at the limit would not fit in one event
            items.append(responses.call(f"c{at}", "".join(pieces)))
            events.append(responses.done(items[-1], output_index=at))
    return [*events, responses.end(*items)]


async def gateway_calls():
    encoders = {OpenAIChat: chat_calls, Anthropic: anthropic_calls}
    for kind, encode in (encoders | {OpenAIResponses: responses_calls}).items():
        await _gateway_calls(kind, encode)


async def _gateway_calls(kind, encode):
    async with Provider() as provider, kind("demo", base_url=provider.url, api_key="") as gateway:

        async def send(*calls):
            provider.send(b"".join(encode(calls)))
            assert [it.arguments for it in (await ask(gateway)).calls] == list(map("".join, calls))

        await at_edge("arguments_bytes", lambda size: send(cut(padded(size), 4096)))
        await at_edge("json_depth", lambda depth: send(nested(depth)))
        await send(*[["{}"]] * 2 * MANY)


async def stream_events():
    async with Provider() as provider, provider.gateway() as gateway:

        async def send(body, step=65536):
            provider.send(*cut(body + STOP, step))
            return await ask(gateway)

        def line(size):
            return delta(content="x" * (size - len(delta(content="").strip())))

        def lines(size):
            blank = b"data:" + b" " * 123 + b"\n"
            count, rest = divmod(size - 11, 128)
            return b"data:{\n" + blank * count + b"data:" + b" " * (rest - 1) + b"}\n\n"

        await at_edge("stream_event_bytes", lambda size: send(line(size), step=512))
        await at_edge("stream_event_bytes", lambda size: send(lines(size)))
        await at_edge("json_depth", lambda depth: send(b"data: %b\n\n" % nested(depth).encode()))
        assert (await send(delta(content="x") * 10 * MANY)).text == "x" * 10 * MANY
        with pytest.raises(PurraError, match="json_depth"):
            await send(b"data: %b\n\n" % nested(10**6).encode())


async def platform():
    async def spec(size):
        assert read_spec(padded(size))["a"]

    async def frame(size):
        frames = Frames(may_fail=True, max_bytes=LIMITS.stream_event_bytes)
        chunks = cut(b"data: %b\n\n" % (b"x" * size), 128)
        assert [len(piece) for chunk in chunks for piece in frames.feed(chunk)] == [size]

    await at_edge("max_spec_bytes", spec, MIB)
    await at_edge("stream_event_bytes", frame)
    with pytest.raises(PurraError, match="not valid JSON"):
        read_spec(nested(10**5))


GROUPS = {
    "runs": [inputs, tool_calls, trees_and_plans],
    "wires": [gateway_calls, stream_events, platform],
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_under_works_and_over_is_refused(group, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    ended = run_script(CAPPED, *(case.__name__ for case in GROUPS[group]))
    assert ended.returncode == 0, ended.stderr[-3000:]
