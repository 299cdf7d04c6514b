"""What the gateway sends, and the options that shape it."""

import json
from collections import UserList
from collections.abc import Iterator
from dataclasses import replace

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pydantic import TypeAdapter

from purra.core.values.errors import PurraError
from purra.core.values.messages import Image, Message, ToolCall
from purra.core.values.model import ModelCapabilities, ModelRequest, ToolSpec
from purra.models import OpenAIChat, from_name
from tests.models.provider import STOP, ask, delta, failure, fragment, request

OFFICIAL = TypeAdapter(CompletionCreateParamsStreaming)
LOOPBACK = "http://127.0.0.1:1/v1"  # for gateways that are never called
TOOL = ToolSpec("look", "Look.", {"type": "object"})
CALLS = [ToolCall("a", "look", "{}"), ToolCall("b", "look", '{"x": ')]
HISTORY = [
    Message("system", "Be brief."),
    Message("user", ["See", Image(b"png"), Image(url="http://127.0.0.1/a.png")]),
    Message("assistant", "", tool_calls=CALLS),
    Message("tool", [Image(b"jpg", "image/jpeg")], tool_call_id="a"),
    Message("tool", "Not JSON.", tool_call_id="b", is_error=True),
    Message("assistant", "Done."),
    Message("user", ["One", "two"]),
]


def settled(value):
    # pydantic checks an Iterable only as it is read.
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items()}
    return [settled(item) for item in value] if isinstance(value, list | Iterator) else value


def official(provider):
    """The last request, which OpenAI's own types accept without dropping a field."""
    body = provider.received[-1].body
    assert settled(OFFICIAL.validate_python(body)) == body
    return body


async def test_a_full_request(provider):
    asked = ModelRequest(UserList(HISTORY), tools=[TOOL], max_generation_tokens=50)
    options = {"temperature": 0, "reasoning_effort": "low", "extra_body": {"seed": 1}}
    async with provider.gateway(structured_output=True, **options) as gateway:
        await ask(gateway, asked)
    body = official(provider)
    assert (body["temperature"], body["reasoning_effort"], body["seed"]) == (0, "low", 1)
    assert body["stream_options"] == {"include_usage": True}
    assert body["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {}}
    messages = body["messages"]
    assert " ".join(m["role"] for m in messages) == (
        "system user assistant tool tool user assistant user"
    )
    broken = messages[2]["tool_calls"][1]["function"]["arguments"]
    assert json.loads(broken) == {"invalid_arguments": '{"x": '}
    assert messages[4]["content"] == "Error: Not JSON."
    assert messages[5]["content"][1]["image_url"] == {"url": "data:image/jpeg;base64,anBn"}


async def test_presentation_keeps_the_calls_and_offers_no_tools(provider):
    extras = {"parallel_tool_calls": False}
    async with provider.gateway(extra_body=extras, reports_usage=False) as gateway:
        await ask(gateway, ModelRequest(HISTORY[:5], purpose="presentation"))
    body = official(provider)
    assert set(body) == {"model", "messages", "stream"}
    assert len(body["messages"][2]["tool_calls"]) == 2


@pytest.mark.parametrize("field", [None, "max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("limit", [None, 77])
async def test_the_confirmed_limit_is_the_one_sent(provider, field, limit):
    asked = request(max_generation_tokens=limit, result_capacity_target_tokens=5)
    async with provider.gateway(token_limit_field=field, max_generation_tokens=999) as gateway:
        outcome = await ask(gateway, asked)
    sent = {key: value for key, value in official(provider).items() if key.startswith("max_")}
    assert sent == ({field or "max_tokens": limit} if limit else {})
    assert outcome.finish.applied_max_generation_tokens == limit


async def test_lone_surrogates_are_replaced(provider, gateway):
    await ask(gateway, ModelRequest([Message("user", "a\udcff\x00🌞")]))
    assert official(provider)["messages"][0]["content"] == "a\ufffd\x00🌞"


async def test_a_large_request(provider, gateway):
    await ask(gateway, ModelRequest([Message("user", "x" * 20_000_000)]))
    assert len(provider.received[0].body["messages"][0]["content"]) == 20_000_000


async def replayed(provider, gateway, *wire, to=None):
    """The assistant message that a reply becomes, after the journal and with new call ids."""
    provider.send(*wire, STOP)
    outcome = await ask(gateway)
    calls = [ToolCall(f"new{n}", c.name, c.arguments) for n, c in enumerate(outcome.calls)]
    state = json.loads(json.dumps(outcome.finish.provider_state))
    message = Message("assistant", outcome.text, tool_calls=calls, provider_state=state)
    await ask(to or gateway, ModelRequest([message]))
    return provider.received[-1].body["messages"][0]


SIGNATURE = {"google": {"thought_signature": "c2ln"}}
SIGNED = fragment(0, "", "f", "{}") + fragment(1, "", "f", "{}", extra_content=SIGNATURE)


async def test_signatures_go_back_by_position(provider, gateway):
    message = await replayed(provider, gateway, SIGNED)
    assert [call.get("extra_content") for call in message["tool_calls"]] == [None, SIGNATURE]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_goes_back_in_its_own_field(provider, gateway, field):
    message = await replayed(
        provider, gateway, delta(**{field: "a"}), delta(**{field: "b"}), SIGNED
    )
    assert {key: value for key, value in message.items() if "reason" in key} == {field: "ab"}


async def test_signed_blocks_go_back_whole_and_in_order(provider, gateway):
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "xx"}
    pieces = [{"text": "a"}, {"text": "b"}, {"signature": "s1"}, {"text": "c", "signature": "s2"}]
    wire = [delta(reasoning_details=[block]) for block in [*(text | p for p in pieces), sealed]]
    assert (await replayed(provider, gateway, *wire))["reasoning_details"] == [
        text | {"text": "ab", "signature": "s1"},
        text | {"text": "c", "signature": "s2"},
        sealed,
    ]


async def test_foreign_state_is_ignored(provider, gateway):
    async with provider.gateway("other") as other:
        await replayed(provider, gateway, delta(reasoning_content="a"), SIGNED, to=other)
    official(provider)
    for state in ("text", [1], {"fields": {"x": 1}}, {"gateway": "openai:demo", "fields": 1}):
        await ask(gateway, ModelRequest([Message("assistant", "a", provider_state=state)]))
        assert official(provider)["messages"] == [{"role": "assistant", "content": "a"}]


async def test_settings_from_the_environment(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url + "/?api-version=1")
    monkeypatch.setenv("OPENAI_API_KEY", "from-environment\n")
    for key in (None, "given", ""):
        async with from_name("openai:qwen3:8b", api_key=key, extra_headers={"X-A": "b"}) as gateway:
            await ask(gateway)
    keys = [received.headers.get("authorization") for received in provider.received]
    assert keys == ["Bearer from-environment", "Bearer given", None]
    first = provider.received[0]
    assert first.target == "/v1/chat/completions?api-version=1"
    assert (first.body["model"], first.headers["x-a"]) == ("qwen3:8b", "b")


async def test_openai_needs_a_key_at_the_first_call(provider, monkeypatch):
    monkeypatch.setattr(OpenAIChat, "_service", replace(OpenAIChat._service, host="127.0.0.1"))
    error = await failure(provider.gateway())
    assert (error.code, error.retryable) == ("authentication_failed", False)
    assert "OPENAI_API_KEY" in error.message
    assert provider.accepted == 0


def test_capabilities():
    options = {"context_window": 9, "max_generation_tokens": 3, "images": True, "tools": False}
    gateway = OpenAIChat("m", base_url=LOOPBACK, **options)
    assert gateway.capabilities == ModelCapabilities("m", **options, provider="openai")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("model", ""),
        ("base_url", ""),
        ("base_url", "127.0.0.1:8080/v1"),
        ("base_url", "http://me:hunter2@127.0.0.1:port"),
        ("base_url", "http://me:hunter2/@127.0.0.1"),
        ("api_key", "hunter2\nx"),
        ("api_key", "hunter2…"),
        ("api_key", b"hunter2"),
        ("context_window", 0),
        ("tools", [TOOL]),
        ("temperature", float("nan")),
        ("idle_timeout_s", 0),
        ("token_limit_field", "limit"),
        ("extra_headers", {"a b": "hunter2"}),
        ("extra_headers", {"Content-Length": "1"}),
        ("extra_body", {"max_tokens": 1}),
        ("extra_body", {"max_completion_tokens": None}),
        ("extra_body", {"n_predict": -1}),
        ("extra_body", {"n": 2}),
        ("extra_body", {"x": object()}),
    ],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(PurraError, match=option) as caught:
        OpenAIChat(**{"model": "m", "base_url": LOOPBACK, option: value})
    assert caught.value.code == "invalid_argument"
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


@pytest.mark.parametrize("name", ["gpt-4.1-mini", "openai:", "nobody:model", None])
def test_a_bad_name(name):
    with pytest.raises(PurraError, match="provider:model"):
        from_name(name, base_url=LOOPBACK)
