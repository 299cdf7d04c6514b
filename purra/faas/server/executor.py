"""The main script of an instance's process: loads one handler, and runs each call in a thread.

It is run by path and does not import Purra, so a plain handler starts quickly. The server passes
a separate socket for each call, so a slow reader does not block other calls.
"""

import importlib.util
import json
import logging
import os
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# A message to the server is a header (kind, payload size) followed by the payload. The kind is one
# of the three constants below, or a platform error code.
HEADER = struct.Struct("!iI")
RESULT, WRITE, NOT_LOADED = 0, -1, -2

_MAX_WRITE = 4 * 1024 * 1024
_MAX_RESULT = 6 * 1024 * 1024


class Stream:
    """What `context.get_stream()` returns. Each write becomes one frame of the reply."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._lock = threading.Lock()

    def write(self, data: str) -> None:
        if not isinstance(data, str):
            raise TypeError(f"a stream takes a str, not {type(data).__name__}")
        if data == "yuanrong_event_EOF":
            raise ValueError(f"{data} is reserved")
        if len(payload := data.encode()) > _MAX_WRITE:
            raise ValueError(f"a write takes at most {_MAX_WRITE} bytes, not {len(payload)}")
        if payload:
            self._send(WRITE, payload)

    def _send(self, kind: int, payload: bytes) -> None:
        with self._lock:
            self._channel.sendall(HEADER.pack(kind, len(payload)) + payload)


class Context:
    """The subset of the platform's `context` object that makes sense on a single machine."""

    def __init__(self, call: dict[str, Any], stream: Stream) -> None:
        self._call = call
        self._stream = stream

    def get_stream(self) -> Stream:
        return self._stream

    def get_session_id(self) -> str:
        return str(self._call["session_id"])

    def get_trace_id(self) -> str:
        return str(self._call["trace_id"])

    getRequestID = get_trace_id

    def getFunctionName(self) -> str:
        return str(self._call["function"])

    def getUserData(self, key: str, default: str | None = None) -> str | None:
        return os.environ.get(key, default)

    def getLogger(self) -> logging.Logger:
        return logging.getLogger("function")


Handler = Callable[[Any, Context], object]


def load(path: str, name: str) -> Handler | str:
    """Return the handler, or an error message if it cannot be loaded.

    As on the platform, the module is not added to `sys.modules`.
    """
    try:
        spec = importlib.util.spec_from_file_location(os.path.basename(path)[:-3], path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        handler: Handler = getattr(module, name)
    except BaseException as error:
        traceback.print_exc()
        return f"Fail to load user call handler. err: {type(error).__name__}: {error}."
    return handler


def run(handler: Handler, body: bytes, context: Context) -> tuple[int, str]:
    """Call the handler. Return RESULT and its JSON, or a platform error code and a message."""
    try:
        event = json.loads(body or b"null")
        event = json.loads(event) if isinstance(event, str) else event
    except (ValueError, RecursionError) as error:
        return 4001, f"failed to loads event body err: {error}"
    try:
        result = handler({} if event is None else event, context)
    except SystemExit:
        return 4001, "Fail to run user call handler. err: user code sys.exit()."
    except BaseException as error:
        traceback.print_exc()
        return 4001, f"Fail to run user call handler. err: {error}."
    try:
        text = json.dumps("" if result is None else result)
    except (TypeError, ValueError, RecursionError) as error:
        return 4007, f"failed to convert the result to a JSON string, err:{error}"
    if len(text) > _MAX_RESULT:
        return 4004, f"response body size {len(text)} exceeds the limit of {_MAX_RESULT}"
    return RESULT, text


def serve_call(handler: Handler | str, channel: socket.socket) -> None:
    # The server closes the channel of a call that it has given up on.
    with suppress(OSError), channel, channel.makefile("rb") as reader:
        call = json.loads(reader.readline())
        body = reader.read(call["size"])
        stream = Stream(channel)
        if isinstance(handler, str):
            kind, text = NOT_LOADED, handler
        else:
            kind, text = run(handler, body, Context(call, stream))
        stream._send(kind, text.encode(errors="backslashreplace"))


def main(control_fd: str, path: str, name: str) -> None:
    control = socket.socket(fileno=int(control_fd))
    control.set_inheritable(False)
    sys.path.insert(0, os.getcwd())
    handler = load(path, name)
    while fds := socket.recv_fds(control, 1, 1)[1]:
        channel = socket.socket(fileno=fds[0])
        channel.set_inheritable(False)
        channel.setblocking(True)  # in case the handler has set a default socket timeout
        threading.Thread(target=serve_call, args=(handler, channel), daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
