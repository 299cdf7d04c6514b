"""Starts, calls and stops an instance: a subprocess that runs one function's handler."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from purra.faas.server import executor
from purra.faas.server.registry import Function
from purra.faas.server.replies import PlatformError

Write = Callable[[bytes], Awaitable[None]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """One invocation of a function, with the session settings from its request headers."""

    function: Function
    body: bytes
    trace_id: str
    context: str
    session_id: str
    session_ttl_s: int
    concurrency: int

    @property
    def owner(self) -> tuple[str, str]:
        """The (session context, instance session) whose instance must run this call.

        At most one is set. If both are empty, any idle instance with no owner can run it.
        """
        return (self.context, "") if self.context else ("", self.session_id)


class Instance:
    """The server's handle on one handler process. Creating it starts the process."""

    def __init__(self, call: Call, folder: Path) -> None:
        self.function = call.function
        self.owner = call.owner
        self.calls: set[Call] = set()
        self.retired = False  # takes no new calls, and is stopped when its current ones end
        try:
            with ExitStack() as stack:
                self._control, theirs = map(stack.enter_context, socket.socketpair())
                self._control.setblocking(False)
                self._process = _start(call, folder, theirs.fileno())
                theirs.close()
                stack.callback(_kill_group, self._process)
                stack.callback(_kill_group, stack.enter_context(_start_watchdog(self._process)))
                self._resources = stack.pop_all()
        except (OSError, ValueError) as error:
            raise PlatformError(500, 4001, f"Fail to start an instance. err: {error}.") from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def run(self, call: Call, write: Write) -> bytes:
        """Run one call, passing the handler's stream writes to `write`. Return its JSON result."""
        try:
            kind, payload = await self._exchange(call, write)
        except (OSError, EOFError):
            self.retired = True
            message = "Fail to run user call handler. err: its instance ended."
            raise PlatformError(500, 4001, message) from None
        except asyncio.CancelledError:
            self.retired = True  # only killing the process can stop the handler's thread
            raise
        if kind == executor.NOT_LOADED:
            self.retired, kind = True, 4001  # the next call reads the file again
        if kind != executor.RESULT:
            raise PlatformError(500, kind, payload.decode())
        return payload

    async def _exchange(self, call: Call, write: Write) -> tuple[int, bytes]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            reader, writer = await asyncio.open_connection(sock=ours.dup())
        try:
            head = {
                "function": call.function.spec.name,
                "session_id": call.session_id,
                "trace_id": call.trace_id,
                "size": len(call.body),
            }
            writer.write(json.dumps(head).encode() + b"\n" + call.body)
            while True:
                kind, size = executor.HEADER.unpack(await reader.readexactly(executor.HEADER.size))
                payload = await reader.readexactly(size)
                if kind != executor.WRITE:
                    return kind, payload
                await write(payload)
        finally:
            writer.transport.abort()

    def stop(self) -> None:
        """Kill the process, and any that the handler started."""
        self._resources.close()


def _kill_group(leader: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # the latter on macOS, for only zombies
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def _start_watchdog(leader: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
    """Start a shell that kills the instance's process group when the server exits.

    The shell waits for its stdin to close, which happens even if the server gets SIGKILL. A thread
    in the instance could not do this, since a handler stuck in C code may hold the GIL.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", f"read line; kill -s KILL -- -{leader.pid}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _start(call: Call, folder: Path, control_fd: int) -> subprocess.Popen[bytes]:
    spec = call.function.spec
    withheld = "YR_JWT_TOKEN", "YR_SESSION_CTX_ID"
    env = {key: value for key, value in os.environ.items() if key not in withheld}
    env |= spec.environment | ({"YR_SESSION_CTX_ID": call.context} if call.context else {})
    entry = str(spec.entry_file(folder)), spec.handler.rpartition(".")[2]
    return subprocess.Popen(
        # -B, as cached bytecode would hide an edit of the same size made in the same second.
        [sys.executable, "-BPu", executor.__file__, str(control_fd), *entry],
        stdin=subprocess.DEVNULL,
        stdout=2,
        cwd=folder / spec.code_path,
        env=env,
        pass_fds=[control_fd],
        start_new_session=True,
    )
