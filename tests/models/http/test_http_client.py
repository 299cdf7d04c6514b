"""A gateway sends through the application's own httpx or httpx2 client."""

import asyncio
import gzip
import hashlib
import json
import logging
import socket
import ssl
from dataclasses import replace

import httpx
import httpx2
import pytest

from purra import Agent, Limits, Message, ModelRequest, PurraError
from purra.models import OpenAIChat, from_name
from purra.testing.gateway_suite import Scene
from tests.models.http.test_errors import KEY, assert_clean
from tests.models.provider import HELLO, Provider, ask, delta, failure, request
from tests.models.test_conformance import chat, messages, responses

MOCKED = "http://127.0.0.1:1/v1"  # only ever given to a MockTransport


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def library(request):
    return request.param


@pytest.fixture
async def new_client(library):
    """Builds clients that ignore the environment, and load no certificates unless given some."""
    made = []

    def build(**options):
        options.setdefault("verify", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        made.append(library.AsyncClient(trust_env=False, **options))
        return made[-1]

    yield build
    for client in made:
        await client.aclose()


@pytest.mark.parametrize(
    ("name", "events"), [("openai", chat), ("openai-responses", responses), ("anthropic", messages)]
)
async def test_a_run_on_a_mock_transport(library, new_client, name, events):
    def answer(sent):
        assert json.loads(sent.content)["model"] == "demo"
        return library.Response(200, content=b"".join(events(Scene(text=["Hel", "lo"]))))

    client = new_client(transport=library.MockTransport(answer))
    async with Agent(from_name(f"{name}:demo", base_url=MOCKED, http_client=client)) as agent:
        assert (await agent.invoke("Hi")).output == "Hello"


async def test_a_mock_that_streams_and_then_fails(library, new_client):
    async def body():
        yield delta(content="a")
        yield b""
        raise library.ReadError(f"lost {KEY}")

    transport = library.MockTransport(lambda sent: library.Response(200, content=body()))
    client = new_client(transport=transport)
    gateway = OpenAIChat("demo", base_url=MOCKED, api_key=KEY, http_client=client)
    error = await failure(gateway)
    assert (error.code, "lost ***" in error.message) == ("truncated_stream", True)
    assert_clean(error, gateway, KEY)


async def test_the_client_stays_open_and_keeps_its_connection(provider, new_client):
    client = new_client()
    for _ in range(2):
        async with provider.gateway(http_client=client) as gateway:
            assert (await ask(gateway)).text == "Hello"
    assert (await client.post(provider.url, json={})).content == HELLO
    assert provider.accepted == 1


async def test_a_closed_client(provider, new_client):
    await (client := new_client()).aclose()
    error = await failure(provider.gateway(http_client=client))
    assert (error.code, error.retryable) == ("connection_failed", False)
    assert "http_client" in error.message


def test_anything_but_an_async_client_is_refused(library):
    with library.Client(transport=library.MockTransport(print)) as blocking:
        for wrong in blocking, library.AsyncClient, "client":
            with pytest.raises(PurraError, match="http_client must be") as caught:
                OpenAIChat("demo", base_url=MOCKED, http_client=wrong)
            assert caught.value.code == "invalid_argument"


async def test_mutual_tls_with_a_private_ca(new_client, server_certificate, client_certificate):
    anonymous, known = (ssl.create_default_context(cafile=server_certificate.path) for _ in "ab")
    known.load_cert_chain(client_certificate.path, client_certificate.key)
    async with Provider(server_certificate.server_context(clients=client_certificate)) as provider:
        for client in new_client(), new_client(verify=anonymous):
            assert (await failure(provider.gateway(http_client=client))).code == "connection_failed"
        assert (await ask(provider.gateway(http_client=new_client(verify=known)))).text == "Hello"
        assert len(provider.received) == 1


async def test_an_auth_flow_signs_the_body_and_may_send_it_again(provider, library, new_client):
    class Signing(library.Auth):
        def auth_flow(self, sent):
            if (yield sent).status_code == 401:
                provider.send(HELLO)
                sent.headers["authorization"] = hashlib.sha256(sent.content).hexdigest()
                yield sent

    provider.send(status=401)
    gateway = provider.gateway(http_client=new_client(auth=Signing()))
    assert (await ask(gateway, ModelRequest([Message("user", "x" * 300_000)]))).text == "Hello"
    first, second = provider.received
    body = json.dumps(first.body, separators=(",", ":")).encode()
    assert second.body == first.body
    assert second.headers["authorization"] == hashlib.sha256(body).hexdigest()


async def test_the_client_may_authenticate_in_place_of_a_key(provider, new_client, monkeypatch):
    monkeypatch.setattr(OpenAIChat, "_service", replace(OpenAIChat._service, host="127.0.0.1"))
    await ask(provider.gateway(http_client=new_client(auth=("me", "secret"))))
    assert provider.received[0].headers["authorization"].startswith("Basic ")


async def test_the_clients_own_credentials_are_redacted(provider, new_client):
    def sign(sent):
        sent.headers["authorization"] = f"Bearer {KEY}"
        return sent

    client = new_client(auth=sign, headers={"x-a": "header-secret"}, params={"key": "in-query"})
    provider.send(f"No {KEY} header-secret in-query for application/json".encode(), status=401)
    gateway = provider.gateway(http_client=client)
    assert "No *** *** *** for application/json" in (await failure(gateway)).message


async def test_its_headers_and_params_join_the_gateways(provider, new_client):
    client = new_client(headers={"x-a": "client", "x-b": "client"}, params={"tenant": "a"})
    options = {"base_url": f"{provider.url}?api-version=1", "extra_headers": {"x-b": "gateway"}}
    await ask(provider.gateway(http_client=client, **options))
    [sent] = provider.received
    assert sent.target == "/v1/chat/completions?tenant=a&api-version=1"
    assert (sent.headers["x-a"], sent.headers["x-b"]) == ("client", "gateway")


async def test_a_mount_takes_the_request(provider, library, new_client):
    mock = library.MockTransport(lambda sent: library.Response(200, content=HELLO))
    client = new_client(mounts={"http://127.0.0.1": mock})
    assert (await ask(provider.gateway(http_client=client))).text == "Hello"
    assert provider.accepted == 0


async def test_its_proxy_is_used(provider, new_client):
    async with Provider() as proxy:
        await ask(provider.gateway(http_client=new_client(proxy=f"http://127.0.0.1:{proxy.port}")))
        assert [sent.target for sent in proxy.received] == [f"{provider.url}/chat/completions"]


async def test_event_hooks_run_and_may_read_the_body(provider, new_client):
    seen = []

    async def before(sent):
        sent.headers["traceparent"] = "1"

    async def after(response):
        seen.append(await response.aread())

    client = new_client(event_hooks={"request": [before], "response": [after]})
    assert (await ask(provider.gateway(http_client=client))).text == "Hello"
    assert (provider.received[0].headers["traceparent"], seen) == ("1", [HELLO])


async def test_a_hook_that_raises_for_the_status(provider, new_client):
    async def check(response):
        response.raise_for_status()

    provider.send(status=429, headers={"retry-after": "7"})
    client = new_client(event_hooks={"response": [check]})
    error = await failure(provider.gateway(http_client=client))
    assert (error.code, error.retry_after) == ("rate_limited", 7)


async def test_a_bug_in_a_hook_is_not_taken_for_a_network_error(provider, new_client):
    async def broken(sent):
        raise LookupError

    with pytest.raises(LookupError):
        await ask(provider.gateway(http_client=new_client(event_hooks={"request": [broken]})))


@pytest.mark.parametrize(
    ("steps", "status", "then", "code"),
    [
        ([], None, "drop", "connection_failed"),
        ([b"not HTTP\r\n\r\n"], None, "drop", "connection_failed"),
        ([], None, "hang", "model_timeout"),
        ([delta(content="a")], 200, "hang", "model_timeout"),
        ([delta(content="a")], 200, "drop", "truncated_stream"),
    ],
)
async def test_network_errors_have_the_usual_codes(provider, new_client, steps, status, then, code):
    provider.send(*steps, status=status, then=then)
    idle_s = 0.02 if then == "hang" else 60
    gateway = provider.gateway(http_client=new_client(timeout=None), idle_timeout_s=idle_s)
    error = await failure(gateway)
    assert (error.code, error.retryable) == (code, True)
    await provider.all_closed()


async def test_a_refused_connection(provider, new_client):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1?key={KEY}"
        gateway = provider.gateway(base_url=url, http_client=new_client())
        error = await failure(gateway)
    assert (error.code, error.retryable) == ("connection_failed", True)
    assert_clean(error, gateway, KEY)


async def test_a_full_pool_times_out(provider, library, new_client):
    client = new_client(limits=library.Limits(max_connections=1))
    provider.send(delta(content="a"), then="hang")
    await anext(first := provider.gateway(http_client=client).stream(request()))
    error = await failure(provider.gateway(http_client=client, idle_timeout_s=0.02))
    assert (error.code, "http_client" in error.message) == ("connection_failed", True)
    await first.aclose()
    await provider.all_closed()


async def test_cancelling_closes_the_response(provider, new_client):
    provider.send(delta(content="a"), then="hang")
    stream = provider.gateway(http_client=new_client()).stream(request())
    await anext(stream)
    reading = asyncio.create_task(anext(stream))
    await asyncio.sleep(0)
    reading.cancel()
    await provider.all_closed()


async def test_a_redirect_is_never_followed(provider, new_client):
    provider.send(status=307, headers={"location": provider.url})
    gateway = provider.gateway(http_client=new_client(follow_redirects=True))
    assert ((await failure(gateway)).code, len(provider.received)) == ("invalid_request", 1)


@pytest.mark.parametrize("own", [False, True])
async def test_a_compressed_body_is_not_expanded(provider, new_client, own):
    bomb = gzip.compress(b"data: " + b"x" * 2_000_000)
    provider.send(bomb, headers={"content-encoding": "gzip"})
    async with provider.gateway(http_client=new_client() if own else None) as gateway:
        error = await failure(gateway, request(limits=Limits(stream_event_bytes=100_000)))
    assert error.code == "provider_error"
    assert provider.received[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize("own", [False, True])
async def test_a_key_in_the_query_stays_out_of_the_log(provider, new_client, caplog, own):
    caplog.set_level(logging.DEBUG)
    options = {
        "base_url": f"{provider.url}?key={KEY}",
        "http_client": new_client() if own else None,
    }
    async with provider.gateway(**options) as gateway:
        await ask(gateway)
    assert "/chat/completions?key=***" in caplog.text
    assert KEY[-12:] not in caplog.text


@pytest.mark.parametrize("value", ["SECRET+SECRET/abc=", "SECRET/SECRET%3D%3D", "SECRET%2fSECRET"])
@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_a_key_in_the_query_is_removed_however_it_is_spelled(caplog, library, value):
    def echo(request):
        return library.Response(404, text=f"Nothing at {request.url}")

    caplog.set_level(logging.INFO)
    transport = library.MockTransport(echo)
    for params in None, {"team": "OTHER/SECRET"}:
        async with library.AsyncClient(transport=transport, params=params) as client:
            url = f"{MOCKED}?sig={value}"
            error = await failure(OpenAIChat("m", base_url=url, http_client=client))
        assert "Nothing at" in error.message and "HTTP Request" in caplog.text
        assert "SECRET" not in error.message + caplog.text
