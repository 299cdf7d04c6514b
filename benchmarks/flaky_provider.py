"""A Chat Completions provider on loopback, which can be away, or limit its rate.

It asks for one call to the tool `pay`, and answers once it has the result.
"""

import asyncio
import json
import math
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

LATENCY_S = 0.05


class Provider:
    def __init__(self, calls_a_second: float = math.inf) -> None:
        self.answered = self.refused = 0
        # While it is not None, each call gets a 503 with these headers.
        self.outage: dict[str, str] | None = None
        self._limit, self._second, self._used = calls_a_second, 0, 0
        self._socket = _bound(0)
        self._port = self._socket.getsockname()[1]
        self.base_url = f"http://127.0.0.1:{self._port}/v1"

    def close(self) -> None:
        self._socket.close()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Outside this block, connections are refused. The port stays ours until `close`."""
        app = Starlette(routes=[Route("/v1/chat/completions", self._complete, methods=["POST"])])
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=600))
        self._socket.listen(2048)
        serving = asyncio.create_task(server.serve([self._socket]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving
            self._socket.close()
            self._socket = _bound(self._port)

    async def _complete(self, request: Request) -> Response:
        last = (await request.json())["messages"][-1]
        if self.outage is not None:
            return self._refuse(503, "The server is overloaded.", self.outage)
        if (second := int(time.monotonic())) != self._second:
            self._second, self._used = second, 0
        if self._used >= self._limit:
            return self._refuse(429, "Too many requests.", {"retry-after": "1"})
        self._used += 1
        self.answered += 1
        await asyncio.sleep(LATENCY_S)
        return Response(_stream(last), media_type="text/event-stream")

    def _refuse(self, status: int, message: str, headers: dict[str, str]) -> Response:
        self.refused += 1
        return JSONResponse({"error": {"message": message}}, status, headers)


def _bound(port: int) -> socket.socket:
    bound = socket.socket(proto=socket.IPPROTO_TCP)  # or asyncio would not set TCP_NODELAY
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind(("127.0.0.1", port))
    return bound


def _stream(last: dict[str, str]) -> str:
    if last["role"] == "tool":
        choice = {"delta": {"content": "Paid."}, "finish_reason": "stop"}
    else:
        function = {"name": "pay", "arguments": json.dumps({"order": last["content"]})}
        call = {"index": 0, "id": "call_1", "type": "function", "function": function}
        choice = {"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
    usage = {"prompt_tokens": 8, "completion_tokens": 4}
    chunk = {"choices": [{"index": 0, **choice}], "usage": usage}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
