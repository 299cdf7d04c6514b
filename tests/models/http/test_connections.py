"""The default client reuses connections, and closes each one that is no longer needed."""

import asyncio
import gc
import subprocess
import sys

import anyio
import pytest

from purra.core.values.model import TextDelta
from purra.models.http import default_client
from tests.models.provider import HELLO, STOP, Provider, ask, delta, failure, request

A = delta(content="a")


async def test_one_connection_serves_calls_in_a_row(provider, gateway):
    for status in (200, 429, 200):
        provider.send(HELLO, status=status)
        await (ask if status == 200 else failure)(gateway)
    assert provider.accepted == 1


async def test_a_connection_that_the_server_closed_is_not_used(provider, gateway):
    provider.send(HELLO, then="end and close")
    for _ in range(3):
        assert (await ask(gateway)).text == "Hello"
        await provider.all_closed()


async def test_llama_cpp_is_known_to_hang_up_after_a_stream(provider, gateway):
    provider.send(HELLO, headers={"Server": "llama.cpp"})
    for _ in range(3):
        assert (await ask(gateway)).text == "Hello"
    assert provider.accepted == 3


async def test_streams_are_not_capped(provider, gateway):
    provider.send(asyncio.Barrier(250), HELLO)
    outcomes = await asyncio.gather(*(ask(gateway) for _ in range(250)))
    assert {outcome.text for outcome in outcomes} == {"Hello"}


async def test_a_second_burst_reuses_the_connections_of_the_first(provider, gateway):
    provider.send(asyncio.Barrier(70), HELLO)
    for _ in range(2):
        await asyncio.gather(*(ask(gateway) for _ in range(70)))
    assert provider.accepted == 70


async def test_the_connections_of_a_burst_close_once_they_expire(provider, gateway, monkeypatch):
    monkeypatch.setattr(default_client, "_KEEP_ALIVE_S", 0)
    provider.send(asyncio.Barrier(70), HELLO)
    await asyncio.gather(*(ask(gateway) for _ in range(70)))
    provider.send(HELLO)
    await ask(gateway)
    await provider.until(lambda: provider.open_connections <= 32)


async def test_the_end_marker_ends_the_reply(provider, gateway):
    provider.send(HELLO, then="hang")
    assert (await ask(gateway)).finish.reason == "stop"
    await provider.all_closed()


async def test_a_delta_comes_at_once_and_opens_no_task(provider, gateway, monkeypatch):
    gates = [asyncio.Event() for _ in range(3)]
    provider.send(A, *(step for gate in gates for step in (gate, A)), STOP)
    stream = gateway.stream(request())
    assert await anext(stream) == TextDelta("a")
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "create_task", None)
        patch.setattr(asyncio.Timeout, "__aenter__", None)
        for gate in gates:
            gate.set()
            assert await anext(stream) == TextDelta("a")
    await stream.aclose()


async def test_closing_the_iterator_closes_the_response(provider, gateway):
    provider.send(A, then="hang")
    stream = gateway.stream(request())
    await anext(stream)
    await stream.aclose()
    await provider.all_closed()


@pytest.mark.parametrize("status", [None, 200, 500])
async def test_cancelling_at_any_point_closes_the_response(provider, gateway, status):
    provider.send(*([A] if status else []), status=status, then="hang")
    for turns in range(25):
        task = asyncio.create_task(ask(gateway))
        for _ in range(turns):
            await asyncio.sleep(0)
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
    provider.send(HELLO, then="end and close")
    assert (await ask(gateway)).text == "Hello"
    await provider.all_closed()


async def test_one_cancellation_at_any_point_is_enough(provider, gateway):
    await ask(gateway)
    provider.send(A, then="hang")
    for turns in range(40):
        task = asyncio.create_task(ask(gateway))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    await provider.all_closed()


async def test_a_cancel_scope_closes_the_response(provider, gateway):
    provider.send(A, then="hang")
    with anyio.CancelScope() as scope:
        async for _ in gateway.stream(request()):
            scope.cancel()
    assert scope.cancelled_caught
    await provider.all_closed()


async def test_closing_the_gateway_fails_its_calls_and_allows_new_ones(provider, gateway):
    provider.send(status=None, then="hang")
    call = asyncio.create_task(failure(gateway))
    await provider.until(lambda: provider.received)
    await gateway.aclose()
    assert "closed" in (await call).message
    await provider.all_closed()
    provider.send(HELLO)
    assert (await ask(gateway)).text == "Hello"


async def test_closing_the_gateway_at_any_point_of_a_call(provider, gateway):
    await ask(gateway)  # so that no later call waits for the libraries to load
    provider.send(status=None, then="hang")
    for turns in range(1, 25):
        call = asyncio.create_task(failure(gateway))
        for _ in range(turns):
            await asyncio.sleep(0)
        await gateway.aclose()
        assert "the gateway was closed" in (await call).message
        await provider.all_closed()


async def test_no_cookie_is_sent_back(provider, gateway):
    provider.send(HELLO, headers={"set-cookie": "session=1"})
    await ask(gateway)
    await ask(gateway)
    assert "cookie" not in provider.received[1].headers


async def test_a_dropped_gateway_closes_its_connections(provider):
    await ask(provider.gateway())
    gc.collect()
    await provider.all_closed()


async def test_one_gateway_on_several_loops_at_once(provider, gateway):
    provider.send(asyncio.Barrier(3), HELLO)
    threads = [asyncio.to_thread(asyncio.run, ask(gateway)) for _ in range(2)]
    assert {o.text for o in await asyncio.gather(ask(gateway), *threads)} == {"Hello"}


PROGRAM = """
import asyncio, gc, sys, threading
import purra.models.gateway
assert "purra.models.openai_chat" not in sys.modules
from purra.core.values.messages import Message
from purra.core.values.model import ModelRequest
from purra.models import OpenAIChat

shared = OpenAIChat("demo", base_url=sys.argv[1])
assert not {"httpx", "httpx2", "httpx_sse", "httpcore2", "h11"} & set(sys.modules)
request = ModelRequest([Message("user", "Hi")])
kept = []

async def whole(gateway):
    print(len([part async for part in gateway.stream(request)]))

async def half(keep):
    stream = shared.stream(request)
    print((await anext(stream)).text)
    if keep:
        kept.append(stream)

async def in_a_cycle():
    cycle = [shared.stream(request)]
    cycle.append(cycle)
    await anext(cycle[0])
    del cycle
    gc.collect()

class NoSlowImportOnTheLoop:
    def find_spec(self, name, *_):
        if name.startswith(("http", "h11", "anyio")):
            assert threading.current_thread() is not threading.main_thread(), name

sys.meta_path.insert(0, NoSlowImportOnTheLoop())
asyncio.run(whole(shared))
asyncio.run(in_a_cycle())
asyncio.run(half(keep=True))
asyncio.run(half(keep=False))
asyncio.run(whole(OpenAIChat("demo", base_url=sys.argv[1])))
asyncio.run(shared.aclose())
by_hand = asyncio.new_event_loop()
by_hand.run_until_complete(whole(shared))
by_hand.run_until_complete(shared.aclose())
by_hand.close()
asyncio.run(whole(shared))
"""


async def forget_to_close(url):
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", PROGRAM, url]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    # Development mode also reports slow callbacks, which depend on the machine.
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("Executing <")]
    assert (complaints, done.stdout.split()) == ([], ["2", "Hello", "Hello", "2", "2", "2"])
    assert done.returncode == 0


async def test_a_program_that_never_closes_anything(provider):
    await forget_to_close(provider.url)


async def test_tls(server_certificate, monkeypatch):
    async with Provider(server_certificate.server_context()) as provider:
        async with provider.gateway() as gateway:
            error = await failure(gateway)
        assert (error.code, "certificate" in error.message) == ("connection_failed", True)

        monkeypatch.setenv("SSL_CERT_FILE", str(server_certificate.path))
        async with provider.gateway() as gateway:
            for size in (1, 3_000_000):
                provider.send(delta(content="x" * size), STOP)
                assert len((await ask(gateway)).text) == size
        assert provider.accepted == 1
        provider.send(HELLO)
        await forget_to_close(provider.url)


async def test_a_handshake_that_stalls(provider):
    url = provider.url.replace("http", "https")
    async with provider.gateway(base_url=url, connect_timeout_s=0.05) as gateway:
        error = await failure(gateway)
        assert (error.code, "connect_timeout_s" in error.message) == ("connection_failed", True)
        await provider.all_closed()


async def test_a_proxy_from_the_environment(provider, monkeypatch):
    async with Provider() as proxy:
        monkeypatch.setenv("http_proxy", f"http://me:secret@127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "")
        await ask(provider.gateway())
        assert proxy.received == []

        monkeypatch.setattr(default_client, "is_loopback", lambda host: False)
        await ask(provider.gateway())
        assert proxy.received[0].target == f"{provider.url}/chat/completions"
        assert "proxy-authorization" in proxy.received[0].headers

        monkeypatch.setenv("no_proxy", "127.0.0.1")
        await ask(provider.gateway())
        assert (len(proxy.received), len(provider.received)) == (1, 2)


@pytest.mark.parametrize("address", ["socks5://me:hunter2@127.0.0.1:1", "http://me:hunter2@:x"])
async def test_an_unusable_proxy_setting(provider, monkeypatch, address):
    monkeypatch.setenv("http_proxy", address)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr(default_client, "is_loopback", lambda host: False)
    error = await failure(provider.gateway())
    assert (error.code, error.retryable, provider.accepted) == ("connection_failed", False, 0)
    assert "HTTP_PROXY" in error.message
    assert "hunter2" not in error.message
