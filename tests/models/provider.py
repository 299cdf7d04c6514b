"""A scripted provider on a loopback socket, and builders for the events that it sends."""

import asyncio
import json
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from purra.core.values.errors import ModelError
from purra.core.values.messages import Message, ToolCall
from purra.core.values.model import Finish, ModelRequest, ReasoningDelta, ReplyPart, TextDelta
from purra.models import OpenAIChat

DONE = b"data: [DONE]\n\n"


def event(value: object) -> bytes:
    return b"data: %b\n\n" % json.dumps(value).encode()


def delta(finish: str | None = None, **fields: object) -> bytes:
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def fragment(index=None, id=None, name=None, arguments=None, **more) -> bytes:
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "id": id, "function": function, **more}])


def usage(**counts: object) -> bytes:
    return event({"choices": [], "usage": counts})


STOP = delta("stop") + DONE
HELLO = delta(content="Hello") + STOP


def request(**options: Any) -> ModelRequest:
    return ModelRequest([Message("user", "Hi")], **options)


@dataclass
class Script:
    """One response. Each bytes step is an HTTP chunk, which the client sees on its own."""

    steps: Sequence[bytes | asyncio.Event | asyncio.Barrier] = (HELLO,)
    status: int | None = 200  # None sends no head
    headers: dict[str, str] = field(default_factory=dict)
    then: str = "end"  # or "hang", "drop", "end and close"


@dataclass
class Received:
    target: str
    headers: dict[str, str]
    body: Any


@dataclass
class Outcome:
    parts: list[ReplyPart]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, TextDelta))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, ReasoningDelta))

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def finish(self) -> Finish:
        assert [part for part in self.parts if isinstance(part, Finish)] == self.parts[-1:]
        return self.parts[-1]


async def ask(gateway: OpenAIChat, asked: ModelRequest | None = None) -> Outcome:
    return Outcome([part async for part in gateway.stream(asked or request())])


async def failure(gateway: OpenAIChat, asked: ModelRequest | None = None) -> ModelError:
    try:
        outcome = await ask(gateway, asked)
    except ModelError as error:
        return error
    raise AssertionError(f"no error, but {outcome}")


class Provider:
    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self.script = Script()
        self.received: list[Received] = []
        self.accepted = 0
        self._tls = tls
        self._handlers: set[asyncio.Task] = set()
        self._change = asyncio.Event()

    async def __aenter__(self) -> "Provider":
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", 0, backlog=1024, ssl=self._tls
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await self.all_closed()

    @property
    def open_connections(self) -> int:
        return len(self._handlers)

    def gateway(self, model: str = "demo", **options: Any) -> OpenAIChat:
        return OpenAIChat(model, **{"base_url": self.url, **options})

    def send(self, *steps: Any, **options: Any) -> None:
        self.script = Script(steps, **options)

    async def until(self, condition) -> None:
        while not condition():
            self._change.clear()
            await self._change.wait()

    async def all_closed(self) -> None:
        await self.until(lambda: not self._handlers)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.accepted += 1
        self._handlers.add(asyncio.current_task())
        try:
            with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
                while await self._answer(reader, writer):
                    pass
        finally:
            writer.transport.abort() if self._tls else writer.close()
            with suppress(OSError, asyncio.CancelledError):
                await writer.wait_closed()
            self._handlers.discard(asyncio.current_task())
            self._change.set()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, value in (x.split(": ", 1) for x in lines)}
        body = await reader.readexactly(int(headers["content-length"]))
        self.received.append(Received(first.split()[1], headers, json.loads(body.decode())))
        self._change.set()
        script = self.script
        if script.status:
            sent = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
            head = "".join(f"{k}: {v}\r\n" for k, v in (sent | script.headers).items())
            writer.write(f"HTTP/1.1 {script.status} Status\r\n{head}\r\n".encode())
        for step in script.steps:
            if not isinstance(step, bytes):
                await step.wait()
            elif step:
                writer.write(b"%x\r\n%b\r\n" % (len(step), step))
                await writer.drain()
        if script.then == "hang":
            await reader.read()
        elif script.then != "drop":
            writer.write(b"0\r\n\r\n")
        return script.then == "end"
