"""The main script of an instance's process: loads one function, and runs its calls and hooks.

It is run by path and does not import Purra, so a plain handler starts quickly. The server passes
a separate socket for each request, so a slow reader does not block other calls. The first request
starts the function, or only checks its imports. Each later one is a call, or the pre-stop hook, and
runs in a thread.
"""

import importlib.util
import json
import logging
import os
import socket
import struct
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

# A message to the server is a header (kind, payload size) followed by the payload. The kind is one
# of the two constants below, or a platform error code.
HEADER = struct.Struct("!iI")
RESULT, WRITE = 0, -1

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


# The handler and the hooks, by role: "handler", "initializer" or "pre_stop".
Functions = dict[str, Callable[..., object]]
# RESULT and the result's JSON, or a platform error code and a message.
Outcome = tuple[int, str]

_LABELS = {"initializer": "init", "handler": "call", "pre_stop": "shutdown"}


def start(functions: Functions, entries: dict[str, list[str]], context: Context) -> Outcome:
    """Load each entry, a file and a name, into `functions`. Then run the initializer.

    As on the platform, entries in one file share its module, which is not added to `sys.modules`.
    """
    modules: dict[str, ModuleType] = {}
    for role, (path, name) in entries.items():
        try:
            if path not in modules:
                modules[path] = load_module(path)
            functions[role] = getattr(modules[path], name)
        except BaseException as error:
            traceback.print_exc()
            cause = f"{type(error).__name__}: {error}"
            return 4001, f"Fail to load user {_LABELS[role]} handler. err: {cause}."
    return run_hook(functions, "initializer", 4201, context)


def check_imports(entries: dict[str, list[str]]) -> Outcome:
    """Import each entry's file, and look for the handler. No hook runs."""
    modules: dict[str, ModuleType] = {}
    for role, (path, name) in entries.items():
        try:
            if path not in modules:
                modules[path] = load_module(path)
            if role == "handler" and not callable(getattr(modules[path], name, None)):
                return (
                    4001,
                    f"{path} has no function {name!r}, which the spec names as its handler.",
                )
        except BaseException as error:
            traceback.print_exc()
            cause = (
                f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
            )
            return 4001, f"Importing {path} failed{place_of(error, path)}: {cause}"
    return RESULT, ""


def place_of(error: BaseException, entry_file: str) -> str:
    """The last line that was being run or compiled in the function's own code, not a library's."""
    places = [(it.filename, it.lineno) for it in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "<unknown>", error.lineno))
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    purra = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))  # it may be a checkout
    libraries = "<", *(os.path.join(it, "") for it in (*folders, purra))
    for file, line in reversed(places):
        if line and (file == entry_file or not file.startswith(libraries)):
            return f" at {file}, line {line}"
    return ""


def load_module(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(os.path.basename(path)[:-3], path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_hook(functions: Functions, role: str, error_code: int, *arguments: object) -> Outcome:
    try:
        if role in functions:
            functions[role](*arguments)
    except BaseException as error:
        traceback.print_exc()
        return error_code, f"Fail to run user {_LABELS[role]} handler. err: {error!r}."
    return RESULT, ""


def run_handler(handler: Callable[..., object], body: bytes, context: Context) -> Outcome:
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


def serve_request(functions: Functions, channel: socket.socket) -> None:
    # The server closes the channel of a request that it has given up on.
    with suppress(OSError), channel, channel.makefile("rb") as reader:
        request = json.loads(reader.readline())
        body = reader.read(request["size"])
        stream = Stream(channel)
        context = Context(request, stream)
        match request["action"]:
            case "start":
                kind, text = start(functions, json.loads(body), context)
            case "check":
                kind, text = check_imports(json.loads(body))
            case "pre_stop":
                kind, text = run_hook(functions, "pre_stop", 4203)
            case _:
                kind, text = run_handler(functions["handler"], body, context)
        stream._send(kind, text.encode(errors="backslashreplace"))


def receive_channels(control: socket.socket) -> Iterator[socket.socket]:
    while fds := socket.recv_fds(control, 1, 1)[1]:
        channel = socket.socket(fileno=fds[0])
        channel.set_inheritable(False)
        channel.setblocking(True)  # in case the handler has set a default socket timeout
        yield channel


def main(control_fd: str) -> None:
    control = socket.socket(fileno=int(control_fd))
    control.set_inheritable(False)
    sys.path.insert(0, os.getcwd())
    functions: Functions = {}
    for number, channel in enumerate(receive_channels(control)):
        if number == 0:  # on the main thread, so that the user's code can set signal handlers
            serve_request(functions, channel)
        else:
            threading.Thread(target=serve_request, args=(functions, channel), daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
