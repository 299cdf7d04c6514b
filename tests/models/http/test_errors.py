"""Each failure has a code, the provider's words, and no credentials."""

import errno
import json
import socket
import traceback
from base64 import b64encode

import pytest

from tests.models.provider import delta, event, failure

KEY = "sk-test/0123456789abcdef"


@pytest.mark.parametrize(
    ("status", "name", "message", "code", "retryable"),
    [
        (401, "invalid_api_key", "Incorrect API key", "authentication_failed", False),
        (403, None, "Region not supported", "authentication_failed", False),
        (400, None, "API key not valid", "authentication_failed", False),
        (404, "model_not_found", "It does not exist", "model_not_found", False),
        (404, None, "model 'x' not found, try pulling it", "model_not_found", False),
        (404, None, "File Not Found", "invalid_request", False),
        (429, "rate_limit_exceeded", "Reduce the length of the messages", "rate_limited", True),
        (429, None, "You exceeded your current quota, check billing", "rate_limited", True),
        (429, "insufficient_quota", "You exceeded your current quota", "quota_exceeded", False),
        (402, None, "Pay up", "quota_exceeded", False),
        (400, "context_length_exceeded", "Too much", "context_exceeded", False),
        (400, None, "This model's maximum context length is 8192", "context_exceeded", False),
        (400, None, "request exceeds the available context size", "context_exceeded", False),
        (400, None, "prompt is too long: 9 tokens > 8 maximum", "context_exceeded", False),
        (500, None, "Context size has been exceeded", "context_exceeded", False),
        (400, None, "max_tokens is too large", "invalid_request", False),
        (422, None, "Extra inputs are not permitted", "invalid_request", False),
        (408, None, "Too slow", "model_timeout", True),
        (500, None, "Oops", "provider_error", True),
        (529, "overloaded_error", "Overloaded", "provider_error", True),
    ],
)
async def test_classes_of_error(provider, gateway, status, name, message, code, retryable):
    report = {"error": {"message": message, "type": name, "code": status}}
    provider.send(json.dumps(report).encode(), status=status)
    error = await failure(gateway)
    assert (error.code, error.retryable) == (code, retryable)
    assert message in error.message
    assert len(provider.received) == 1

    provider.send(delta(content="a"), event(report))
    error = await failure(gateway)
    assert error.code == (code if code == "context_exceeded" else "provider_error")
    assert error.retryable == retryable
    assert message in error.message


@pytest.mark.parametrize(
    ("name", "retryable"),
    [
        ("overloaded_error", True),
        ("rate_limit_error", True),
        ("invalid_request_error", False),
        ("authentication_error", False),
        ("insufficient_quota", False),
    ],
)
async def test_an_error_in_a_stream_with_only_a_name(provider, gateway, name, retryable):
    provider.send(event({"type": "error", "error": {"type": name, "message": "No"}}))
    error = await failure(gateway)
    assert (error.code, error.retryable) == ("provider_error", retryable)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *[({"retry-after": junk}, None) for junk in ("soon", "-1", "nan", "inf")],
        ({}, None),
    ],
)
async def test_retry_after(provider, gateway, headers, seconds):
    provider.send(status=429, headers=headers)
    assert (await failure(gateway)).retry_after == seconds


async def test_an_endless_page_is_shortened(provider, gateway):
    page = b"<html><style>p {}</style><h1>Bad &amp; \x1b gateway</h1>" + b"<p>more</p>" * 20_000
    provider.send(page, status=502, then="hang")
    error = await failure(gateway)
    assert "502: Bad & gateway more" in error.message
    assert len(error.message) < 800


async def test_a_redirect_is_not_followed(provider, gateway):
    provider.send(status=307, headers={"location": provider.url})
    assert (await failure(gateway)).code == "invalid_request"
    assert len(provider.received) == 1


async def test_a_refused_connection(provider):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{reserved.getsockname()[1]}/v1?key={KEY}"
        async with provider.gateway(base_url=url) as gateway:
            error = await failure(gateway)
    assert (error.code, error.retryable) == ("connection_failed", True)
    assert f"[Errno {errno.ECONNREFUSED}]" in error.message
    assert_clean(error, gateway, "hunter2", KEY)


@pytest.mark.parametrize(
    ("steps", "status", "then", "code"),
    [
        ([], None, "drop", "connection_failed"),
        ([b"not HTTP\r\n\r\n"], None, "drop", "connection_failed"),
        ([], None, "hang", "model_timeout"),
        ([delta(content="a")], 200, "hang", "model_timeout"),
    ],
)
async def test_a_server_that_stops(provider, steps, status, then, code):
    provider.send(*steps, status=status, then=then)
    async with provider.gateway(idle_timeout_s=0.05 if then == "hang" else 60) as gateway:
        error = await failure(gateway)
        assert (error.code, error.retryable) == (code, True)
        await provider.all_closed()


def assert_clean(error, gateway, *secrets):
    assert (error.__cause__, error.__context__) == (None, None)
    shown = "".join(traceback.format_exception_only(error)) + repr([vars(error), vars(gateway)])
    for secret in secrets:
        assert secret[:12] not in shown + repr(gateway)


@pytest.mark.parametrize("status", [200, 401, None])
@pytest.mark.parametrize(
    "echo",
    [
        event({"error": {"message": f"Bad key {KEY}"}}),
        json.dumps({"error": "x" * 485 + KEY}).encode(),
        json.dumps({"error": {"odd": KEY}}).replace("/", "\\/").encode(),
        f"<html>{KEY.replace('/', '&#47;')} header-secret</html>".encode(),
        f"data: {KEY}\r\n\r\n".encode(),
    ],
    ids=lambda echo: "",
)
async def test_an_echoed_key_is_taken_out(provider, status, echo):
    provider.send(echo, status=status)
    async with provider.gateway(api_key=KEY, extra_headers={"x-a": "header-secret"}) as gateway:
        assert_clean(await failure(gateway), gateway, KEY, "header-secret")


async def test_credentials_in_the_url(provider):
    token = b64encode(b"me:p@ssword1").decode()
    provider.send(f"No p@ssword1 {token} for some".encode(), status=401)
    url = provider.url.replace("//", "//me:p%40ssword1@")
    async with provider.gateway(base_url=url) as gateway:
        error = await failure(gateway)
    assert provider.received[0].headers["authorization"] == f"Basic {token}"
    assert "No *** *** for some" in error.message
    assert_clean(error, gateway, "ssword1", token)
