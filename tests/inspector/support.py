"""`ar ui`'s server on a real store, and what the tests of its pages share.

The server, any worker and the browser's driver all run on the session's event loop, so that one
browser serves every test. Give each module `pytestmark = ON_THE_SHARED_LOOP`.
"""

import asyncio
import html
import json
import re
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from purra import Budgets, SqliteRepository
from purra.inspector.server import serve
from tests.components import unavailable

ON_THE_SHARED_LOOP = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.xdist_group("browser")]
PATIENCE_S = 30
TOKEN = "a-token-for-the-tests-0123456789"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>bold</b>'

_AXE = Path(__file__).parents[2] / ".cache/web/node_modules/axe-core/axe.min.js"


class Server:
    """One `ar ui`. After `stop`, `start` brings it back on the same port."""

    def __init__(self, db, target=None, *, read_only=False, by="ada"):
        self._db, self._target, self._options = db, target, {"read_only": read_only, "by": by}
        self.port, self._task = 0, None

    async def start(self, token=TOKEN):
        ready = asyncio.get_running_loop().create_future()
        options = {"port": self.port, "token": token, "on_ready": ready.set_result}
        self._task = asyncio.create_task(serve(self._db, self._target, **options, **self._options))
        await asyncio.wait([ready, self._task], return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            task, self._task = self._task, None
            await task
        self.link = ready.result()
        self.port = urlsplit(self.link).port
        self.origin = f"http://127.0.0.1:{self.port}"

    async def stop(self):
        task, self._task = self._task, None
        if task:
            await _cancel(task)

    async def open(self, page, path="/"):
        """Sign the page in, and go to `path`, which may have a query."""
        query = urlsplit(self.link).query
        await page.goto(f"{self.origin}{path}{'&' if '?' in path else '?'}{query}")


class Desk:
    """A new SQLite store. Each server and worker on it has connections of its own."""

    def __init__(self, path, stack: AsyncExitStack):
        self.path, self._stack = path, stack
        self.runs = SqliteRepository(path)
        stack.push_async_callback(self.runs.aclose)

    async def serve(self, target=None, *, db=None, **options) -> Server:
        await self.runs.list_runs(limit=1)  # which makes the store
        server = Server(db or str(self.path), target, **options)
        self._stack.push_async_callback(server.stop)
        await server.start()
        return server

    async def agent(self, agent):
        """The Agent or Workflow on this store. It drives what it submits."""
        return await self._stack.enter_async_context(agent.replace(repository=self.runs))

    async def submit(self, agent, message="Go", *, start=True, **options):
        """A Run that has been driven until it ends or waits, or else is left to a worker."""
        options = {"budgets": agent.budgets or Budgets(None), **options}
        run = await (await self.agent(agent)).submit(message, start=start, **options)
        if start:
            await run.wait()
        return await run.open(self.runs, run.id)  # a handle that drives nothing

    async def work(self, agent):
        """Start a worker."""
        runs = await self._stack.enter_async_context(SqliteRepository(self.path))
        worker = await self._stack.enter_async_context(agent.replace(repository=runs))
        self._stack.push_async_callback(_cancel, asyncio.create_task(worker.work()))

    async def client(self, server, *, signed_in=True) -> httpx.AsyncClient:
        """Plain HTTP. Once signed in, it has the cookie, and the key that a POST needs."""
        http = httpx.AsyncClient(
            base_url=server.origin, trust_env=False, verify=False, timeout=PATIENCE_S
        )
        await self._stack.enter_async_context(http)
        if signed_in:
            reply = await http.get(server.link)
            http.headers["Purra-Key"] = reply.headers["location"].partition("#key=")[2]
        return http


async def _cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def check_accessible(page):
    """Fail if axe finds a serious or critical violation."""
    if not _AXE.exists():
        unavailable("axe-core is not installed; `make test` installs it with npm")
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(_AXE.read_text())
    found = (await page.evaluate("axe.run({resultTypes: ['violations']})"))["violations"]
    serious = {
        it["id"]: [(node["html"], node["failureSummary"]) for node in it["nodes"]]
        for it in found
        if it["impact"] in ("serious", "critical")
    }
    assert not serious, json.dumps(serious, indent=1)


async def form_on(http, path, action):
    """The hidden fields of the page's first form that is sent to `action`."""
    text = (await http.get(path)).text
    form = text.partition(f'action="{action}"')[2].partition("</form>")[0]
    fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form)
    assert fields, text
    return {name: html.unescape(value) for name, value in fields}


async def payloads(run, kind):
    return [it.payload async for it in run.events(private=True, follow=False) if it.kind == kind]


def move_the_date(monkeypatch, seconds):
    """Unlike the fixture `clock`, this leaves alone the timers of the loop that tests share."""
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + seconds)
