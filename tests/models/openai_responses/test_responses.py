import json
from collections.abc import Iterator

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from purra import Agent, Budgets, PurraError
from purra.core.values.limits import Limits
from purra.core.values.messages import Image, Message, ToolCall
from purra.core.values.model import ModelRequest, ToolSpec, Usage
from purra.models import OpenAIResponses, from_name
from tests.models.provider import DONE, ask, event, failure, request

OFFICIAL = TypeAdapter(ResponseCreateParamsStreaming)
KEY = "sk-not-a-real-key"
TOOL = ToolSpec("look", "Look.", {"type": "object"})


def told(name, **fields):
    return event({"type": f"response.{name}", **fields})


def added(item, **where):
    return told("output_item.added", item=item, **where)


def done(item, **where):
    return told("output_item.done", item=item, **where)


def text(delta, **where):
    return told("output_text.delta", delta=delta, **where)


def arguments(delta, **where):
    return told("function_call_arguments.delta", delta=delta, **where)


def end(*output, name="completed", **fields):
    return told(name, response={"status": name, "output": output, **fields})


def message(words, **more):
    return {"type": "message", "content": [{"type": "output_text", "text": words}], **more}


def call(call_id, arguments="", **more):
    return {
        "type": "function_call",
        "call_id": call_id,
        "name": "look",
        "arguments": arguments,
        **more,
    }


def reasoning(id, secret=None, **more):
    return {"type": "reasoning", "id": id, "summary": [], "encrypted_content": secret, **more}


def settled(value):
    # pydantic checks an Iterable only as it is read.
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items()}
    return [settled(item) for item in value] if isinstance(value, list | Iterator) else value


async def sent(provider, gateway, asked):
    """The request's body, which OpenAI's own types accept without dropping a field."""
    provider.send(end(message("Hello")))
    await ask(gateway, asked)
    body = provider.received[-1].body
    assert settled(OFFICIAL.validate_python(body)) == body
    return body


@pytest.fixture
async def gateway(provider):
    options = {"base_url": provider.url, "api_key": KEY, "structured_output": True}
    async with OpenAIResponses("demo", **options) as gateway:
        yield gateway


A, B = '{"x": "é"}', '{"x": 2}'
BOTH = ("", [("a", A), ("b", B)], "tool_calls")
SPENT = {"input_tokens": 5, "output_tokens": 50}
REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
STREAMS = {
    "text told three times": (
        [
            added(message("")),
            text("Hé"),
            text("llo"),
            done(message("Héllo")),
            end(message("Héllo")),
        ],
        ("Héllo", [], "stop"),
    ),
    "text that the deltas left out": ([text("He"), end(message("Hello"))], ("Hello", [], "stop")),
    "a split surrogate pair": (
        [text("\ud83d"), text("\ude00"), end(message("😀"))],
        ("😀", [], "stop"),
    ),
    "no stream": (
        [json.dumps({"status": "completed", "output": [message("Hi")], "error": None}).encode()],
        ("Hi", [], "stop"),
    ),
    "interleaved calls, by index": (
        [
            *(added(call("a"), output_index=0), added(call("b"), output_index=1)),
            *(arguments(A[:3], output_index=0), arguments(B, output_index=1)),
            *(arguments(A[3:], output_index=0), end()),
        ],
        BOTH,
    ),
    "llama.cpp: no indexes, and no arguments.done": (
        [
            *(added(call("a")), arguments(A, item_id="a"), added(call("b"))),
            *(arguments(B, item_id="b"), done(call("b", B)), done(call("a", A))),
            end(call("a", A), call("b", B)),
        ],
        BOTH,
    ),
    "a reused index and no ids": (
        [
            *(added(call(""), output_index=0), arguments(A, output_index=0)),
            *(added(call(""), output_index=0), arguments(B, output_index=0), end()),
        ],
        ("", [("", A), ("", B)], "tool_calls"),
    ),
    "arguments.done alone": (
        [
            *(added(call("a")), told("function_call_arguments.done", arguments=A), done(call("a"))),
            *(added(call("b", B)), end()),
        ],
        BOTH,
    ),
    "ids that change": (
        [
            added(call("a", id="1")),
            done(call("a", A, id="2")),
            end(call("a", A, id="3"), call("b", B)),
        ],
        BOTH,
    ),
    "a repeated item, and [DONE]": (
        [done(call("a", A)), done(call("a", A)), done(call("b", B)), DONE],
        BOTH,
    ),
    "empty arguments": ([end(call("a"))], ("", [("a", "{}")], "tool_calls")),
    "completed at the limit": (
        [end(call("a", A), call("b", "{"), usage=SPENT)],
        ("", [], "length"),
    ),
    "an incomplete item": ([end(call("a", "{", status="incomplete"))], ("", [], "length")),
    "incomplete": (
        [
            done(call("a", A)),
            end(name="incomplete", incomplete_details={"reason": "max_output_tokens"}),
        ],
        ("", [], "length"),
    ),
    "filtered": (
        [text("So"), end(name="incomplete", incomplete_details={"reason": "content_filter"})],
        ("So", [], "refusal"),
    ),
    "a streamed refusal": ([told("refusal.delta", delta="No."), end()], ("No.", [], "refusal")),
    "a whole refusal": ([end(REFUSAL, call("a"))], ("No.", [], "refusal")),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("size", [1, 7, 100_000])
async def test_a_stream_however_it_is_split(provider, gateway, name, size):
    events, expected = STREAMS[name]
    body = b"".join(events)
    provider.send(*[body[at : at + size] for at in range(0, len(body), size)])
    outcome = await ask(gateway, request(max_generation_tokens=50))
    calls = [(each.id, each.arguments) for each in outcome.calls]
    assert (outcome.text, calls, outcome.finish.reason) == expected
    assert outcome.finish.applied_max_generation_tokens == 50


def failed(code):
    return end(name="failed", error={"code": code, "message": f"Sorry, {KEY}"})


@pytest.mark.parametrize(
    ("ending", "code", "retryable"),
    [
        (b"", "truncated_stream", True),
        (DONE, "truncated_stream", True),
        (failed("server_error"), "provider_error", True),
        (failed("insufficient_quota"), "provider_error", False),
        (failed("bio_policy"), "provider_error", False),
        (failed("context_length_exceeded"), "context_exceeded", False),
        (
            event({"type": "error", "code": "rate_limit_exceeded", "message": "Sorry"}),
            "provider_error",
            True,
        ),
        (added(call("a")) + arguments("x" * 101), "limit_exceeded", False),
        (end(call("a", "x" * 101)), "limit_exceeded", False),
    ],
)
async def test_a_stream_that_fails(provider, gateway, ending, code, retryable):
    provider.send(text("Hel"), ending)
    error = await failure(gateway, request(limits=Limits(arguments_bytes=100)))
    assert (error.code, error.retryable) == (code, retryable)
    assert ("Sorry" in error.message) == (b"Sorry" in ending)
    assert KEY not in error.message


@pytest.mark.parametrize(
    ("status", "body", "code", "said"),
    [
        (401, {"message": f"Incorrect API key: {KEY}"}, "authentication_failed", "Incorrect"),
        (400, {"message": "No demo", "code": "model_not_found"}, "model_not_found", "No demo"),
        (429, {"message": "Pay up", "code": "insufficient_quota"}, "quota_exceeded", "Pay up"),
        (400, {"message": "Unsupported: max_output_tokens"}, "invalid_request", "Unsupported"),
        (502, f"<html><h1>Bad Gateway</h1>{KEY}</html>", "provider_error", "Bad Gateway"),
    ],
)
async def test_an_error_response(provider, gateway, status, body, code, said):
    page = body if isinstance(body, str) else json.dumps({"error": body})
    provider.send(page.encode(), status=status)
    error = await failure(gateway, request(max_generation_tokens=16))
    assert error.code == code
    assert said in error.message
    assert KEY not in error.message


async def test_a_budget_below_the_least_limit_is_spent_and_not_exceeded(provider, gateway):
    complaint = "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16"
    provider.send(json.dumps({"error": {"message": complaint}}).encode(), status=400)
    async with Agent(gateway, budgets=Budgets(max_run_generation_tokens=15)) as agent:
        with pytest.raises(PurraError) as raised:
            await agent.invoke("Hi")
    assert raised.value.code == "budget_exceeded"
    assert [each.body["max_output_tokens"] for each in provider.received] == [15]


async def test_usage(provider, gateway):
    details = {
        "input_tokens_details": {"cached_tokens": 3},
        "output_tokens_details": {"reasoning_tokens": 20},
    }
    provider.send(end(message("Hi"), usage=SPENT | details))
    assert (await ask(gateway)).finish.usage == Usage(
        input_tokens=5, generation_tokens=50, reasoning_tokens=20, cached_input_tokens=3
    )


async def test_reasoning_comes_back_in_order_under_new_call_ids(provider, gateway):
    first = reasoning("rs_1", "one", summary=[{"type": "summary_text", "text": "Hm"}])
    rest = [
        message("Wait.", id="msg_1", phase="commentary"),
        call("", A, id="fc_1"),
        reasoning("rs_2", "two"),
        call("", B, id="fc_2"),
    ]
    thought = told("reasoning_summary_text.delta", delta="Hm")
    provider.send(added(reasoning("rs_1", "o")), thought, done(first), end(first, *rest))
    outcome = await ask(gateway)
    assert (outcome.reasoning, outcome.text) == ("Hm", "Wait.")
    state = json.loads(json.dumps(outcome.finish.provider_state))
    calls = [ToolCall("x", "look", A), ToolCall("y", "look", B)]
    history = [Message("assistant", "Wait.", tool_calls=calls, provider_state=state)]

    items = (await sent(provider, gateway, ModelRequest(history)))["input"]
    assert [item["id"] for item in items] == ["rs_1", "msg_1", "fc_1", "rs_2", "fc_2"]
    assert (items[0], items[1]["phase"], items[3]) == (first, "commentary", rest[2])
    assert [items[2], items[4]] == [call("x", A, id="fc_1"), call("y", B, id="fc_2")]

    async with OpenAIResponses("other", base_url=provider.url) as other:
        items = (await sent(provider, other, ModelRequest(history)))["input"]
    assert [item.get("id") for item in items] == [None] * 3


async def test_reasoning_that_is_only_an_id_is_not_replayed(provider, gateway):
    provider.send(end(reasoning("rs_1"), call("a", A, id="fc_1")))
    assert (await ask(gateway)).finish.provider_state is None


async def test_a_full_request(provider, monkeypatch):
    calls = [ToolCall("a", "look", "{}"), ToolCall("b", "look", '{"x": ')]
    history = [
        Message("system", "Be brief."),
        Message("user", "One"),
        Message("user", ["See", Image(url="http://127.0.0.1/a.png")]),
        Message("assistant", "", tool_calls=calls, provider_state={"gateway": "openai:demo"}),
        Message("tool", [Image(b"jpg", "image/jpeg")], tool_call_id="a"),
        Message("tool", "Not JSON.", tool_call_id="b", is_error=True),
        Message("assistant", "", provider_state=["purra"]),
        Message("assistant", "Done."),
    ]
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    extra = {"reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}, "tool_choice": "auto"}
    options = {"reasoning_effort": "low", "extra_body": extra, "extra_headers": {"X-A": "b"}}
    async with from_name("openai-responses:demo", structured_output=True, **options) as gateway:
        bare = await sent(provider, gateway, ModelRequest(history))
        asked = ModelRequest(history, tools=[TOOL], output_schema={"type": "object"})
        body = await sent(provider, gateway, asked)
    received = provider.received[-1]
    assert received.target == "/v1/responses"
    assert (received.headers["authorization"], received.headers["x-a"]) == (f"Bearer {KEY}", "b")
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert body["text"].keys() == {"verbosity", "format"}
    assert body.keys() - bare.keys() == {"tools", "tool_choice"}
    *_, broken, picture, error, said = body["input"]
    assert len(body["input"]) == 8
    assert json.loads(broken["arguments"]) == {"invalid_arguments": '{"x": '}
    assert picture["output"][0]["image_url"] == "data:image/jpeg;base64,anBn"
    assert (error["output"], said["content"]) == ("Error: Not JSON.", "Done.")


def closed(**properties):
    rules = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **rules}


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (closed(a={"type": "array", "items": closed(b={"type": ["string", "null"]})}), True),
        (closed(a={"type": "string"}) | {"required": []}, False),
        (closed(a=closed() | {"additionalProperties": True}), False),
        (closed(a={"oneOf": [{"type": "string"}]}), False),
        (closed(a={"type": "string", "enum": ['"']}), False),
        (closed(a={}), False),
    ],
)
async def test_a_schema_is_strict_only_as_written(provider, gateway, schema, strict):
    asked = request(tools=[ToolSpec("look", "Look.", schema)], output_schema=schema)
    body = await sent(provider, gateway, asked)
    (tool,), output = body["tools"], body["text"]["format"]
    assert (tool["parameters"], tool["strict"]) == (schema, strict)
    assert (output["schema"], output["strict"]) == (schema, strict)


async def test_schemas_that_openai_would_refuse(provider, gateway):
    tools = [TOOL, ToolSpec("sum", "Add.", {"properties": {"all": {"type": "array"}}})]
    body = await sent(provider, gateway, request(tools=tools, output_schema={"type": "integer"}))
    assert [tool["parameters"] for tool in body["tools"]] == [
        {"type": "object", "properties": {}},
        {"type": "object", "properties": {"all": {"type": "array", "items": {}}}},
    ]
    assert "text" not in body
    assert '{"type":"integer"}' in body["input"][0]["content"]


async def test_a_model_that_cannot_reason_is_not_asked_to(provider):
    async with OpenAIResponses("gpt-4.1-mini", base_url=provider.url) as gateway:
        assert "include" not in await sent(provider, gateway, request())


@pytest.mark.parametrize("name", ["max_output_tokens", "input", "previous_response_id", "text"])
def test_a_bad_extra_body(name):
    with pytest.raises(PurraError, match=name) as raised:
        OpenAIResponses("demo", base_url="http://127.0.0.1:1/v1", extra_body={name: 1})
    assert raised.value.code == "invalid_argument"
