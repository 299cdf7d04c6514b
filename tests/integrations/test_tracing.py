"""What the real OpenTelemetry SDK receives."""

import json

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from purra import (
    Ask,
    Deny,
    Finish,
    Hooks,
    Later,
    ModelError,
    Refused,
    RunFailed,
    Setup,
    Sleep,
    ToolError,
    Usage,
    tool,
)
from purra.integrations import otel
from purra.models import from_name
from purra.testing import ScriptedModel, call
from tests.models.provider import Provider
from tests.support import agent_of, first, forever, until


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.started, processor = [], SimpleSpanProcessor(self.exporter)
        processor.on_start = lambda span, **_: self.started.append(span.context.span_id)
        self.provider.add_span_processor(processor)
        self.span = self.provider.get_tracer("test").start_as_current_span
        otel.instrument(tracer_provider=self.provider)

    @property
    def spans(self):
        return sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)

    @property
    def events(self):
        return [(it.name, dict(it.attributes)) for span in self.spans for it in span.events]

    def values(self, attribute):
        return [span.attributes[attribute] for span in self.spans if attribute in span.attributes]

    def check(self):
        """Each span has ended, none after its parent, and none has private text."""
        ended = {span.context.span_id: span for span in self.spans}
        assert set(ended) == set(self.started)
        for span in self.spans:
            parent = span.parent and ended[span.parent.span_id]
            if parent and not parent.name.startswith("submit"):
                assert span.end_time <= parent.end_time, span.name
            assert "secret" not in span.to_json()

    def outline(self, parent=None, depth=0):
        return [
            line
            for span in self.spans
            if (span.parent and span.parent.span_id) == parent
            for line in ["  " * depth + span.name, *self.outline(span.context.span_id, depth + 1)]
        ]


@pytest.fixture
def traces():
    yield Traces()
    otel.uninstrument()


async def test_a_run_is_one_trace_across_a_wait_and_a_resume(traces):
    @tool(policy="confirm")
    def pay(secret: str):
        with traces.span("POST /pay"):
            return "secret receipt"

    agent = agent_of([call("pay", secret="secret"), "secret answer"], pay, instructions="secret")
    with traces.span("request"):
        run = await agent.submit("secret question", session="s")
    (item,) = (await run.wait()).pending
    run = await agent.replace().resume(run.id)
    await run.approve(item.call_id)
    await run.result()

    assert traces.outline() == [
        "request",
        "  submit agent",
        "    invoke_agent agent",
        "      chat scripted",
        "    invoke_agent agent",
        "      execute_tool pay",
        "        POST /pay",
        "      chat scripted",
        "      chat scripted",  # the presentation call
    ]
    chat = traces.spans[-1].attributes
    assert (chat["gen_ai.usage.output_tokens"], chat["gen_ai.conversation.id"]) == (1, "s")
    assert "secret" not in "".join(span.to_json() for span in traces.spans)


async def test_a_call_has_the_counts_that_the_provider_reports(traces):
    usage = Usage(input_tokens=9, generation_tokens=1, cached_input_tokens=2, cache_write_tokens=4)
    await agent_of([["Hello", Finish("stop", usage=usage)]]).invoke("Hi")
    (chat,) = (span.attributes for span in traces.spans if span.name == "chat scripted")
    assert {name: count for name, count in chat.items() if ".usage." in name} == {
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 1,
        "gen_ai.usage.cache_read.input_tokens": 2,
        "gen_ai.usage.cache_write.input_tokens": 4,
    }


async def test_content_is_there_when_asked_for_and_errors_are_marked(traces):
    otel.instrument(tracer_provider=traces.provider, content=True)

    @tool(policy="read")
    async def look(order: str):
        raise ToolError("no such order")

    with pytest.raises(RunFailed):
        await agent_of([call("look", order="a"), ModelError("quota_exceeded", "")], look).invoke(
            "go"
        )
    _, run, asked, looked, second = traces.spans
    errors = [span.attributes.get("error.type") for span in (run, asked, looked, second)]
    assert errors == ["quota_exceeded", None, "tool_error", "quota_exceeded"]
    assert run.status.status_code is StatusCode.ERROR
    assert looked.attributes["gen_ai.tool.call.result"] == "no such order"
    sent = json.loads(second.attributes["gen_ai.input.messages"])
    assert [m["parts"][0]["type"] for m in sent] == ["text", "tool_call", "tool_call_response"]


async def test_nothing_is_traced_unless_asked(traces):
    otel.uninstrument()
    await agent_of(["hi"]).invoke("go")
    assert traces.spans == []


async def test_a_run_with_a_child_is_one_connected_trace(traces):
    @tool(policy="read")
    async def look(): ...

    child = agent_of([call("look"), "found"], look, name="child")
    await agent_of([call("child", task="look"), "done"], child.as_tool()).invoke("go")
    assert len({span.context.trace_id for span in traces.spans}) == 1
    assert traces.outline() == [
        "submit agent",
        "  invoke_agent agent",
        "    chat scripted",
        "    execute_tool child",
        "      invoke_agent child",
        "        chat scripted",
        "        execute_tool look",
        "        chat scripted",
        "    chat scripted",
        "    chat scripted",  # the presentation call, which a child does not make
    ]


async def test_a_calls_span_ends_when_its_tool_returns_later_or_sleep(traces):
    @tool(policy="read")
    async def export():
        return Later()

    @tool(policy="read")
    async def rest():
        return Sleep(3600, "secret")

    @tool(policy="read")
    async def look():
        await until(lambda: len(traces.values("purra.tool.status")) == 2)

    agent = agent_of([[call("export"), call("rest"), call("look")], "done"], export, rest, look)
    run = await agent.submit("go")
    await until(lambda: traces.values("purra.run.status"))
    await run.resolve((await run.snapshot()).pending[0].call_id, "secret", by="secret")
    await run.steer("secret", by="secret")
    await run.result()
    assert traces.values("purra.tool.status") == ["deferred", "sleeping"]
    assert traces.values("purra.run.status")[0] == "sleeping"
    assert traces.events == [("purra.message.read", {})] and not traces.values("error.type")
    traces.check()


async def test_a_call_that_never_ran_is_an_event_of_its_run(traces):
    @tool(policy="write")
    async def pay(to: str): ...

    def review(ctx, tool, arguments):
        return Deny("secret") if arguments["to"] == "secret" else Ask("secret", expires_s=0.01)

    script = [[call("pay", to="secret"), call("pay", to="b")], call("pay", to="c"), call("secret")]
    options = {"hooks": Hooks(review=review), "after_failed_write": "skip"}
    await (await agent_of([*script, "done"], pay, **options).submit("go")).result()
    assert [
        (name, it.get("gen_ai.tool.name"), it["error.type"], it.get("purra.expired"))
        for name, it in traces.events
    ] == [
        ("purra.tool.failed", "pay", "denied", None),
        ("purra.tool.failed", "pay", "skipped", None),
        ("purra.tool.failed", "pay", "rejected", True),
        ("purra.tool.failed", None, "unknown_tool", None),
    ]
    traces.check()


async def test_a_hooks_own_spans_nest_under_its_run_and_its_text_stays_out(traces, clock):
    faults, refusals = [ConnectionError("secret")], [Refused("secret")]

    def setup(ctx):
        if faults:
            raise faults.pop()
        with traces.span("GET /tenant"):
            return Setup(ScriptedModel(lambda _: "secret", model="own"), "secret")

    def on_output(ctx, output):
        if refusals:
            raise refusals.pop()

    agent = agent_of([], hooks=Hooks(setup=setup, on_output=on_output), lease_s=600)
    await clock.follow(await agent.submit("go"))
    assert traces.outline()[1:5] == [
        "  invoke_agent agent",
        "  invoke_agent agent",
        "    GET /tenant",
        "    chat own",
    ]
    assert traces.spans[2].attributes["gen_ai.request.model"] == "own"
    assert traces.events == [
        ("purra.setup.failed", {"error.type": "hook_failed"}),
        ("purra.output.refused", {}),
    ]
    traces.check()


async def test_no_span_outlasts_its_parent_when_a_child_waits_or_is_canceled(traces):
    @tool(policy="confirm")
    async def pay(): ...

    child = agent_of([call("pay"), ["half", forever]], pay, name="child")
    run = await agent_of([call("child", task="secret")], child.as_tool()).submit("go")
    await run.approve((await run.wait()).pending[0].call_id)
    await until(lambda: len(child.model.requests) == 2)
    await run.cancel()
    await first(run, "run.canceled")
    assert traces.values("purra.run.status") == ["waiting", "waiting", "canceled", "canceled"]
    assert traces.values("error.type") == ["interrupted"]
    traces.check()


async def test_a_compatible_server_is_not_called_openai(traces):
    async with Provider() as provider:
        url = provider.url.replace("//", "//me:hunter2@") + "?key=swordfish"
        async with provider.gateway(base_url=url) as gateway:
            await agent_of(gateway).invoke("go")
    _, run, chat = (span.attributes for span in traces.spans)
    assert run["gen_ai.provider.name"] == chat["gen_ai.provider.name"] == "openai_compatible"
    assert (chat["server.address"], chat["server.port"]) == ("127.0.0.1", provider.port)
    exported = "".join(span.to_json() for span in traces.spans)
    assert "hunter2" not in exported
    assert "swordfish" not in exported


@pytest.mark.parametrize(
    ("api", "host", "name"),
    [
        ("openai", "api.openai.com", "openai"),
        ("openai-responses", "eu.api.openai.com", "openai"),
        ("anthropic", "api.anthropic.com", "anthropic"),
        ("openai", "acme.openai.azure.us", "azure.ai.openai"),
        ("openai", "eastus.api.cognitive.microsoft.com", "azure.ai.openai"),
        ("anthropic", "acme.services.ai.azure.com", "azure.ai.inference"),
        ("openai", "bedrock-runtime.us-west-2.amazonaws.com", "aws.bedrock"),
        ("openai", "generativelanguage.googleapis.com", "gcp.gemini"),
        ("openai", "us-central1-aiplatform.googleapis.com", "gcp.vertex_ai"),
        ("anthropic", "api.deepseek.com", "deepseek"),
        ("openai", "api.groq.com", "groq"),
        ("openai", "api.mistral.ai", "mistral_ai"),
        ("openai", "api.x.ai", "x_ai"),
        ("openai", "api.minimax.ai", "openai_compatible"),
        ("openai", "api.openai.com.example", "openai_compatible"),
        ("anthropic", "[::1]", "anthropic_compatible"),
    ],
)
async def test_the_host_names_the_provider(traces, api, host, name):
    transport = httpx.MockTransport(lambda request: httpx.Response(401))
    async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
        gateway = from_name(f"{api}:m", base_url=f"https://{host}/v1", http_client=client)
        with pytest.raises(RunFailed):
            await agent_of(gateway).invoke("go")
    chat = traces.spans[-1].attributes
    assert chat["gen_ai.provider.name"] == name
    assert (chat["server.address"], chat["server.port"]) == (host.strip("[]"), 443)


@pytest.mark.parametrize("server", [None, ("api.groq.com", 443)])
async def test_a_gateway_of_ones_own_keeps_its_name(traces, server):
    await agent_of(ScriptedModel(["hi"], provider="acme", server=server)).invoke("go")
    chat = traces.spans[-1].attributes
    assert chat["gen_ai.provider.name"] == "acme"
    assert chat.get("server.address") == (server and server[0])
