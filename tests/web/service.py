"""`purra.web` on a real socket, and clients for a few callers."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
from httpx_sse import aconnect_sse

from purra.serving.listening import Server, listen
from purra.web import Caller

CALLERS = {
    "ada": Caller("ada", labels={"tenant": "a", "user": "ada"}, scope={"customer": "SCOPE-ada"}),
    "bob": Caller("bob", labels={"tenant": "a", "user": "bob"}, scope={"customer": "SCOPE-bob"}),
    # The staff of tenant a, who see the Runs of both.
    "kim": Caller("kim", labels={"tenant": "a"}, may_decide=True),
    "lee": Caller("lee", labels={"tenant": "a"}, may_decide=True),
    # Of another tenant, with every right, and the same name and user label as ada.
    "eve": Caller("ada", labels={"tenant": "b", "user": "ada"}, may_decide=True),
}


async def authorize(request):
    return CALLERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


class Service:
    """`service.ada` is a client that signs in as that caller. `service.nobody` does not."""

    def __init__(self, url, stack):
        self.url, self._stack = url, stack

    def __getattr__(self, who):
        headers = {"Authorization": f"Bearer {who}"}
        client = httpx.AsyncClient(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )
        self._stack.push_async_callback(client.aclose)
        setattr(self, who, client)
        return client


@asynccontextmanager
async def serving(app):
    with listen("127.0.0.1", 0) as listener:
        server = Server(app)
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with AsyncExitStack() as stack:
                yield Service(f"http://127.0.0.1:{listener.getsockname()[1]}", stack)
        finally:
            server.should_exit = True
            await task


async def submit(client, message="Refund A17", *, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    response = await client.post("/runs", json={"message": message, **body}, headers=headers)
    assert response.status_code == 202, response.text
    return response.json()["run_id"]


async def frames(client, run_id, *, after=0, to=None):
    """The Run's server-sent events, up to the first of that kind, or else to the stream's end."""
    found, headers = [], {"Last-Event-ID": str(after)}
    async with aconnect_sse(client, "GET", f"/runs/{run_id}/events", headers=headers) as source:
        async for frame in source.aiter_sse():
            found.append(frame)
            if frame.event == to:
                break
    return found


async def waiting(client, message="Refund A17", **options):
    """Start a Run that will wait. Gives its id, and the path of its first pending call."""
    run_id = await submit(client, message, **options)
    item = (await frames(client, run_id, to="run.waiting"))[-1].json()["payload"]["pending"][0]
    return run_id, f"/runs/{run_id}/calls/{item['call_id']}"


def refusal(response):
    body = response.json()
    assert body.keys() == {"code", "message"}
    return response.status_code, body["code"]
