"""An `api_key` function is called before each model call, and its keys stay secret."""

import asyncio
import threading
from contextvars import ContextVar
from functools import partial

import pytest

from purra import Agent, Retries
from purra.models import from_name
from tests.models.http.test_errors import KEY, assert_clean
from tests.models.provider import ask, event, failure


def plain(keys):
    return lambda: next(keys)


def coroutine(keys):
    async def fetch():
        return next(keys)

    return fetch


def returning_an_awaitable(keys):
    return lambda: coroutine(keys)()


@pytest.mark.parametrize("kind", [plain, coroutine, returning_an_awaitable])
@pytest.mark.parametrize(
    ("name", "header", "prefix"),
    [
        ("openai", "authorization", "Bearer "),
        ("openai-responses", "authorization", "Bearer "),
        ("anthropic", "x-api-key", ""),
    ],
)
async def test_keys_rotate(provider, monkeypatch, kind, name, header, prefix):
    for variable in "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN":
        monkeypatch.setenv(variable, "unused")
    provider.send(status=500)
    api_key = kind(iter(["one", "two\n", ""]))
    async with from_name(f"{name}:m", base_url=provider.url, api_key=api_key) as gateway:
        for _ in range(3):
            assert (await failure(gateway)).code == "provider_error"
    sent = [received.headers.get(header) for received in provider.received]
    assert sent == [f"{prefix}one", f"{prefix}two", None]
    assert "unused" not in repr(provider.received)
    assert provider.accepted == 1


async def test_concurrent_calls_each_send_their_own_key(provider):
    tenant, together = ContextVar("tenant"), threading.Barrier(3, timeout=30)

    def fetch():
        together.wait()  # It would time out if the function ran on the event loop.
        return tenant.get()

    async def call(name):
        tenant.set(name)
        await ask(gateway)

    async with provider.gateway(api_key=fetch) as gateway:
        await asyncio.gather(*map(call, "abc"))
    sent = sorted(received.headers["authorization"] for received in provider.received)
    assert sent == ["Bearer a", "Bearer b", "Bearer c"]


async def test_a_call_can_be_cancelled_while_the_function_blocks(provider):
    started, release = threading.Event(), threading.Event()
    gateway = provider.gateway(api_key=lambda: started.set() or release.wait(30))
    call = asyncio.create_task(ask(gateway))
    await asyncio.to_thread(started.wait)
    call.cancel()
    await asyncio.wait([call])
    release.set()
    assert (call.cancelled(), provider.accepted) == (True, 0)


async def test_extra_headers_replace_the_key(provider):
    options = {"api_key": lambda: KEY, "extra_headers": {"Authorization": "Other"}}
    async with provider.gateway(**options) as gateway:
        await ask(gateway)
    assert provider.received[0].headers["authorization"] == "Other"


@pytest.mark.parametrize("status", [200, 401, None])
async def test_an_echoed_key_is_redacted(provider, status):
    provider.send(event({"error": {"message": f"Bad key {KEY}"}}), status=status)
    async with provider.gateway(api_key=partial(str, KEY)) as gateway:
        assert_clean(await failure(gateway), gateway, KEY)


def raises(error):
    def fetch():
        raise error

    return fetch


@pytest.mark.parametrize(
    ("fetch", "reason", "retryable"),
    [
        (raises(ValueError(KEY)), "raised ValueError", False),
        (raises(ConnectionError(KEY)), "raised ConnectionError", True),
        (lambda: KEY.encode(), "not bytes", False),
        (lambda: None, "not NoneType", False),
        (lambda: f"{KEY}\r\nx-other: 1", "printable ASCII", False),
        (lambda: f"{KEY}…", "printable ASCII", False),
    ],
)
async def test_a_function_that_gives_no_usable_key(provider, caplog, fetch, reason, retryable):
    gateway = provider.gateway(api_key=fetch)
    error = await failure(gateway)
    assert (error.code, error.retryable) == ("authentication_failed", retryable)
    assert "api_key" in error.message
    assert reason in error.message
    assert_clean(error, gateway, KEY)
    assert (provider.accepted, caplog.text) == (0, "")


async def test_a_run_outlasts_an_outage_of_the_token_service(provider):
    outcomes = iter([raises(TimeoutError()), lambda: KEY, lambda: KEY])
    async with (
        provider.gateway(api_key=lambda: next(outcomes)()) as gateway,
        Agent(gateway, retries=Retries(backoff_s=0)) as agent,
    ):
        assert (await agent.invoke("Hi")).output == "Hello"
