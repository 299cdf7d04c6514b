"""Behaviour that all three gateways share."""

import json

import pytest

from purra.models import Anthropic, OpenAIChat, OpenAIResponses, from_name
from tests.models.provider import event, failure, request

KEY = "sk-test/0123456789abcdef"
NAMES = {"openai": OpenAIChat, "openai-responses": OpenAIResponses, "anthropic": Anthropic}


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
async def gateway(provider, name):
    options = {"base_url": provider.url, "api_key": KEY, "structured_output": True}
    async with from_name(f"{name}:m", **options, extra_body={"tool_choice": "auto"}) as gateway:
        yield gateway


async def test_it_names_its_provider(gateway, name):
    assert type(gateway) is NAMES[name]
    assert gateway.capabilities.provider == name.removesuffix("-responses")


@pytest.mark.parametrize(
    ("status", "body", "code", "said"),
    [
        (401, {"error": {"message": f"Wrong key {KEY}"}}, "authentication_failed", "Wrong key ***"),
        (404, {"error": {"message": "model: m"}}, "model_not_found", "model: m"),
        (502, f"<html><h1>Bad gateway</h1>{KEY}</html>", "provider_error", "Bad gateway ***"),
        (200, f"<html><h1>Sign in</h1>{KEY}</html>", "provider_error", "Sign in ***"),
    ],
)
async def test_bad_input(provider, gateway, status, body, code, said):
    provider.send((body if isinstance(body, str) else json.dumps(body)).encode(), status=status)
    error = await failure(gateway)
    assert error.code == code
    assert said in error.message
    assert KEY not in error.message


async def test_a_silent_server_times_out(provider, name):
    provider.send(b": hello\n\n", then="hang")
    async with from_name(f"{name}:m", base_url=provider.url, idle_timeout_s=0.05) as gateway:
        assert (await failure(gateway)).code == "model_timeout"


@pytest.mark.parametrize("spell", [json.dumps, dict, lambda cause: cause["error"]["message"]])
async def test_an_error_that_openrouter_relays(provider, gateway, spell):
    cause = {"error": {"type": "invalid_request_error", "message": f"prompt is too long {KEY}"}}
    metadata = {"raw": spell(cause), "provider_name": "Anthropic"}
    report = {"error": {"message": "Provider returned error", "code": 400, "metadata": metadata}}
    for body, status in ((json.dumps(report).encode(), 400), (event(report), 200)):
        provider.send(body, status=status)
        error = await failure(gateway)
        assert (error.code, error.retryable) == ("context_exceeded", False)
        assert "Provider returned error: prompt is too long ***." in error.message


@pytest.mark.parametrize("purpose", ["planning", "compaction"])
async def test_a_call_with_a_schema_and_no_tools(provider, gateway, name, purpose):
    steps = {"type": "array", "items": {"enum": ["look", "refund"]}, "maxItems": 3}
    schema = {"type": "object", "properties": {"steps": steps}, "required": ["steps"]}
    provider.send(status=500)
    await failure(gateway, request(purpose=purpose, output_schema=schema))
    body = provider.received[0].body
    assert not body.keys() & {"tools", "tool_choice"}
    if name == "openai":
        assert body["response_format"]["json_schema"] == {"name": "output", "schema": schema}
    elif name == "openai-responses":
        sent = body["text"]["format"]
        assert (sent["schema"], sent["strict"]) == (schema, False)
    else:
        sent = body["output_config"]["format"]["schema"]["properties"]["steps"]
        assert "maxItems" not in sent
        assert '"maxItems":3' in sent["description"]
        assert sent["items"]["enum"] == ["look", "refund"]
        assert "cache_control" not in json.dumps(body)
