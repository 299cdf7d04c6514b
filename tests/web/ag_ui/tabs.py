"""The real `@ag-ui/client`, with its verifier, in one Node process. A `Tab` is one `HttpAgent`."""

import asyncio
import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

from tests import ROOT
from tests.components import unavailable

MODULES = ROOT / ".cache/web/node_modules"
ENVIRONMENT = os.environ | {"NODE_PATH": str(MODULES)}


@contextmanager
def running_node():
    if not (shutil.which("node") and (MODULES / "@ag-ui/client").exists()):
        unavailable("it needs Node and @ag-ui/client")
    command = ["node", Path(__file__).with_name("client.cjs")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as process:
        node = Node(process)
        reader = threading.Thread(target=node.read)
        reader.start()
        try:
            yield node
        finally:
            process.stdin.close()
            reader.join()


class Node:
    def __init__(self, process):
        self._process, self._listeners, self._ids = process, {}, count()

    def read(self):
        for line in self._process.stdout:
            news = json.loads(line)
            loop, queue = self._listeners[news["id"]]
            with suppress(RuntimeError):  # its test has failed, and the loop is closed
                loop.call_soon_threadsafe(queue.put_nowait, news)

    def send(self, **order):
        id, queue = next(self._ids), asyncio.Queue()
        self._listeners[id] = asyncio.get_running_loop(), queue
        self._process.stdin.write(json.dumps({"id": id, **order}).encode() + b"\n")
        self._process.stdin.flush()
        return queue


class Tab:
    def __init__(self, node, service, who="kim", *, thread="t", messages=()):
        self.node, self.id, self.messages, self.interrupts = node, uuid4().hex, list(messages), []
        self._config = {
            "url": f"{service.url}/ag-ui",
            "headers": {"Authorization": f"Bearer {who}"},
            "threadId": thread,
            "initialMessages": self.messages,
        }

    def run(self, *said, cut=None, **parameters):
        """Add these messages, and call `runAgent`. Await the result for the stream's end."""
        add = [user(it) if isinstance(it, str) else it for it in said]
        order = {"config": self._config, "add": add, "parameters": parameters, "cut": cut}
        return Stream(self, self.node.send(tab=self.id, **order))

    def answer(self, *payloads, say=()):
        """Resume with a payload for each open interrupt, or None to send it as cancelled."""
        pairs = zip(self.interrupts, payloads, strict=True)
        return self.run(*say, resume=[entry(it["id"], payload) for it, payload in pairs])

    def cancel(self):
        resume = [entry(it["id"], None) for it in self.interrupts]
        return self.run(forwardedProps={"cancel": True}, resume=resume)

    @property
    def lines(self):
        return [line(it) for it in self.messages]


class Stream:
    def __init__(self, tab, queue):
        self._tab, self._queue, self.events = tab, queue, []

    def __await__(self):
        return self.finish().__await__()

    async def until(self, kind, **fields):
        while True:
            news = await self._queue.get()
            assert "event" in news, f"no {kind} in {self.events}: {news['warnings']}"
            self.events.append(event := news["event"])
            if event["type"] == kind and fields.items() <= event.items():
                return event

    async def abort(self):
        self._tab.node.send(tab=self._tab.id, abort=True)
        return await self

    async def finish(self, on_event=lambda event: None):
        while "event" in (news := await self._queue.get()):
            self.events.append(news["event"])
            on_event(news["event"])
        assert news["warnings"] == []
        self._tab.messages, self._tab.interrupts = news["messages"], news["interrupts"]
        return self

    @property
    def kinds(self):
        return [it["type"] for it in self.events]

    @property
    def ending(self):
        """The outcome's type, or the error's code. `runAgent` is content with no ending at all."""
        last = self.events[-1]
        return last["code"] if last["type"] == "RUN_ERROR" else last.get("outcome", {}).get("type")

    @property
    def text(self):
        return "".join(it["delta"] for it in self.events if it["type"] == "TEXT_MESSAGE_CONTENT")


def user(content, id=None):
    return {"id": id or str(uuid4()), "role": "user", "content": content}


def entry(id, payload):
    if payload is None:
        return {"interruptId": id, "status": "cancelled"}
    return {"interruptId": id, "status": "resolved", "payload": payload}


def line(message):
    if calls := message.get("toolCalls"):
        [function] = (it["function"] for it in calls)
        return f"{function['name']}{function['arguments']}"
    if message["role"] == "tool":
        return "= " + " ".join(json.loads(message["content"]).values())
    return f"{message['role']}: {message['content']}"


async def post(client, *messages, thread="t", **fields):
    """The reply's bytes, for a request that the real client would not send, or sends only once."""
    body = {"threadId": thread, "runId": "r", "messages": list(messages), **fields}
    response = await client.post("/ag-ui", content=json.dumps(body), headers=JSON)
    assert response.status_code == 200, response.text
    return response.text


JSON = {"Content-Type": "application/json"}


def events_in(text):
    return [json.loads(it[5:]) for it in text.split("\n") if it.startswith("data:")]
