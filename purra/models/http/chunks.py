"""A chunked body, read from its socket by llhttp.

A model sends one chunk for each delta, and with h11 those chunks were half of a stream's CPU time.
httpcore2 still does the rest: proxies, the request, the head, and bodies of other kinds.
"""

from collections import deque
from types import SimpleNamespace

import httpcore2
import httptools

from purra.models.http.sockets import Socket

# llhttp has no entry but a head. With `close`, it objects to anything that follows the body.
_HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n"
_READ_STEP = 64 * 1024
_MAX_FRAMING_BYTES = 100 * 1024


class Chunks:
    """The chunks that follow a head, which must be all that was read from `socket`."""

    def __init__(self, socket: Socket, timeout_s: float) -> None:
        self.ready: deque[bytes] = deque()
        self._socket = socket
        self._timeout_s = timeout_s
        self._ends: list[None] = []
        self._fault = ""
        # The callbacks do not refer to `self`, so no cycle waits for the collector.
        ends = self._ends
        self._parser = httptools.HttpResponseParser(
            SimpleNamespace(
                on_body=self.ready.append, on_message_complete=lambda: ends.append(None)
            )
        )
        self._parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)
        self._parser.feed_data(_HEAD)

    @property
    def ended_cleanly(self) -> bool:
        return bool(self._ends) and not self._fault

    async def fill(self) -> bool:
        """Wait until a chunk is `ready`. False if the body has ended instead."""
        framing = 0
        while not self.ready:
            if self._ends:
                return False
            if self._fault:
                raise httpcore2.RemoteProtocolError(self._fault)
            if framing > _MAX_FRAMING_BYTES:
                raise httpcore2.RemoteProtocolError("a chunk's header or a trailer is too long")
            data = await self._socket.read(_READ_STEP, self._timeout_s)
            if not data:
                raise httpcore2.RemoteProtocolError("the server hung up before the last chunk")
            framing += len(data)
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._fault = f"malformed chunk ({error})"  # The chunks before it come first.
        return True
