"""Starts a subprocess that runs `executor.py` for one function, and sends it requests."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from purra.faas.server import executor
from purra.faas.server.replies import PlatformError
from purra.faas.server.spec import Spec

Write = Callable[[bytes], Awaitable[None]]


class HandlerProcess:
    """Creating it starts the process, with `context` as its session context."""

    def __init__(self, spec: Spec, folder: Path, context: str) -> None:
        self._name = spec.name
        try:
            with ExitStack() as stack:
                self._control, theirs = map(stack.enter_context, socket.socketpair())
                self._control.setblocking(False)
                self._process = _start(spec, folder, context, theirs.fileno())
                theirs.close()
                stack.callback(_kill_group, self._process)
                stack.callback(_kill_group, stack.enter_context(_start_watchdog(self._process)))
                self._resources = stack.pop_all()
        except (OSError, ValueError) as error:
            raise PlatformError(500, 4001, f"Fail to start an instance. err: {error}.") from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def request(
        self,
        action: str,
        body: bytes = b"",
        write: Write | None = None,
        *,
        session_id: str = "",
        trace_id: str = "",
    ) -> bytes:
        """Send one request to the process. Return its result, or raise the error it reports."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            reader, writer = await asyncio.open_connection(sock=ours.dup())
        try:
            head = {
                "action": action,
                "function": self._name,
                "session_id": session_id,
                "trace_id": trace_id,
                "size": len(body),
            }
            writer.write(json.dumps(head).encode() + b"\n" + body)
            while True:
                kind, size = executor.HEADER.unpack(await reader.readexactly(executor.HEADER.size))
                payload = await reader.readexactly(size)
                if kind == executor.RESULT:
                    return payload
                if kind != executor.WRITE:
                    raise PlatformError(500, kind, payload.decode())
                if write:
                    await write(payload)
        finally:
            writer.transport.abort()

    def kill(self) -> None:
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


def _start(spec: Spec, folder: Path, context: str, control_fd: int) -> subprocess.Popen[bytes]:
    withheld = "YR_JWT_TOKEN", "YR_SESSION_CTX_ID"
    env = {key: value for key, value in os.environ.items() if key not in withheld}
    env |= spec.environment | ({"YR_SESSION_CTX_ID": context} if context else {})
    return subprocess.Popen(
        # -B, as cached bytecode would hide an edit of the same size made in the same second.
        [sys.executable, "-BPu", executor.__file__, str(control_fd)],
        stdin=subprocess.DEVNULL,
        stdout=2,
        cwd=folder / spec.code_path,
        env=env,
        pass_fds=[control_fd],
        start_new_session=True,
    )
