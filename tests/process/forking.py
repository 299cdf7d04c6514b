"""`python -m tests.process.forking KIND ARGUMENT` forks in each state that a `KIND` can be in.

It prints nothing if the children and the parent all went on working.
"""

import asyncio
import gc
import logging
import os
import sys
import threading
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

from purra import Agent, Budgets, MemoryRepository
from purra.faas import FaasClient, agent_handler, handler
from purra.models import OpenAIChat
from purra.repositories import open_repository
from purra.testing import ScriptedModel, call

TIMEOUT_S = 30


def agent_of(model, **options):
    return Agent(model, budgets=Budgets(None), **options)


class Subject:
    async def connections(self):
        """The ids of the open connections, if the server can list them."""
        return set()

    async def aclose(self):
        pass


class Store(Subject):
    def __init__(self, location):
        self.location = location
        self.repository = open_repository(location) if location else MemoryRepository()
        self.first = agent_of(ScriptedModel(lambda request: "Hello"), repository=self.repository)
        self.agents = {}

    @property
    def agent(self):
        """One for each process, so that only the repository is inherited."""
        return self.agents.setdefault(os.getpid(), self.first.replace())

    async def use(self):
        run = await self.agent.submit("Hi")
        events = [event.kind async for event in run.events()]
        assert events[-1] == "run.completed"
        assert (await self.repository.head(run.id)).status == "completed"

    async def connections(self):
        if "://" not in self.location:
            return set()
        import asyncpg

        db = await asyncpg.connect(self.location)
        rows = await db.fetch("SELECT pid FROM pg_stat_activity WHERE query = 'COMMIT'")
        await db.close()
        return {pid for (pid,) in rows}

    async def aclose(self):
        await self.agent.aclose()
        await self.repository.aclose()


class StoredAgent(Store):
    @property
    def agent(self):
        return self.first


class Handler(StoredAgent):
    def __init__(self, location):
        super().__init__(location)
        self.handle = handler(self.agent)

    async def use(self):
        context = SimpleNamespace(get_stream=lambda: SimpleNamespace(write=len))
        assert self.handle({"message": "Hi"}, context)["status"] == "completed"

    async def aclose(self):
        agent_handler._await(super().aclose())  # on the handler's own loop


class Gateway(Subject):
    def __init__(self, url):
        self.gateway = OpenAIChat("demo", base_url=url, api_key="none")
        self.agent = agent_of(self.gateway)

    async def use(self):
        assert (await self.agent.invoke("Hi")).output == "Hello"

    async def aclose(self):
        await self.gateway.aclose()


class Platform(Subject):
    def __init__(self, url):
        self.client = FaasClient(url, token="")

    async def use(self):
        assert len([payload async for payload in self.client.invoke("urn", {})]) == 2


class Mcp(Subject):
    def __init__(self, folder):
        from tests.tools.mcp.support import Script

        self.script = Script(Path(folder))
        self.tools, self.open, self.pids = self.script.tools(), False, set()

    async def use(self):
        if not self.open:
            await self.tools.__aenter__()
            self.open, self.pids = True, {self.script.pid}
        await call_tool(self.tools)

    async def connections(self):
        from tests.tools.mcp.support import is_gone

        return {pid for pid in self.pids if not is_gone(pid)}

    async def aclose(self):
        await self.tools.aclose()


class McpOverHttp(Subject):
    def __init__(self, url):
        from purra.tools import McpTools

        logging.getLogger("mcp").setLevel(logging.ERROR)  # the server cannot end a session
        headers = {"Authorization": "Bearer right"}
        self.tools = McpTools.http(url, policies={"act": "write"}, headers=headers)
        self.opened_in = None

    async def use(self):
        if self.opened_in != os.getpid():  # a child may open what its parent has open
            await self.tools.__aenter__()
            self.opened_in = os.getpid()
        await call_tool(self.tools)

    async def aclose(self):
        await self.tools.aclose()


async def call_tool(tools):
    async with agent_of(ScriptedModel([call("act"), "ok"]), tools=tools) as agent:
        assert (await agent.invoke("Go")).messages[2].text == "done"


async def use(subject, times=1):
    async with asyncio.timeout(TIMEOUT_S):
        for _ in range(times):
            await subject.use()


async def use_and_close(subject, times):
    await use(subject, times)
    await subject.aclose()


def fork(subject, *, leave=sys.exit):
    """One child only exits, one only closes, and two work side by side."""
    children = []
    for times in None, 0, 3, 3:
        if pid := os.fork():
            children.append(pid)
            continue
        try:
            if times is not None:
                asyncio.run(use_and_close(subject, times))
            vars(subject).clear()
            gc.collect()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        leave(0)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4


def unused(subject):
    fork(subject)
    asyncio.run(use_and_close(subject, 1))


def after_a_loop(subject):
    asyncio.run(use(subject))
    fork(subject)
    # Python warns of a fork with threads, and only a handler has to keep any.
    assert isinstance(subject, Handler) or threading.active_count() == 1
    asyncio.run(use_and_close(subject, 1))


async def busy(subject, meanwhile):
    await use(subject)
    before, over = await subject.connections(), False

    async def keep_busy():
        while not over:
            await use(subject)
            await asyncio.sleep(0.01)

    working = asyncio.create_task(keep_busy())
    await asyncio.sleep(0)
    await meanwhile()
    over = True
    await working
    await use(subject)
    assert before <= await subject.connections()
    await subject.aclose()


def on_the_loop(subject):
    async def meanwhile():
        fork(subject, leave=os._exit)  # a child must not return into its parent's loop

    asyncio.run(busy(subject, meanwhile))


def beside_the_loop(subject):
    begun, forked = threading.Event(), threading.Event()

    async def meanwhile():
        begun.set()
        while not forked.is_set():
            await asyncio.sleep(0.01)

    thread = threading.Thread(target=lambda: asyncio.run(busy(subject, meanwhile)), daemon=True)
    thread.start()
    assert begun.wait(TIMEOUT_S)
    fork(subject)
    forked.set()
    thread.join()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    kind = globals()[sys.argv[1]]
    for state in unused, after_a_loop, on_the_loop, beside_the_loop:
        # Each child collects garbage. It need not scan, and so copy, what predates its subject.
        gc.collect()
        gc.freeze()
        state(kind(sys.argv[2]))
