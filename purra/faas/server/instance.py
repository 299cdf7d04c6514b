"""Starts, calls and stops an instance: a subprocess that runs one function's handler and hooks."""

import asyncio
import json
import logging
from dataclasses import dataclass
from pathlib import Path

from purra.faas.server.process import HandlerProcess, Write
from purra.faas.server.registry import Function
from purra.faas.server.replies import PlatformError

_log = logging.getLogger("purra.faas")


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
        self._abandoned = False  # a call has timed out, and its thread may still be running
        self._process = HandlerProcess(call.function.spec, folder, call.context)
        self._starting = asyncio.create_task(self._initialize(folder))

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive

    @property
    def needs_pre_stop(self) -> bool:
        """Whether there is a hook to run. It never runs beside a handler, or without a start."""
        has_started = self._starting.done() and self._starting.result() is None
        has_hook = "pre_stop" in self.function.spec.entries
        return has_hook and has_started and self.is_alive and not self._abandoned

    async def wait_until_started(self) -> None:
        """Wait for the code to load and the initializer to return, or raise why they did not."""
        if error := await asyncio.shield(self._starting):
            raise error

    async def run(self, call: Call, write: Write) -> bytes:
        """Run one call, passing the handler's stream writes to `write`. Return its JSON result."""
        try:
            await self.wait_until_started()
            return await self._process.request(
                "call", call.body, write, session_id=call.session_id, trace_id=call.trace_id
            )
        except (OSError, EOFError):
            self.retired = True
            raise _ended(4001, "call") from None
        except asyncio.CancelledError:
            # Only killing the process can stop the handler's thread.
            self.retired = self._abandoned = True
            raise

    async def run_pre_stop(self) -> None:
        """Run the hook for as long as the spec allows. No caller is waiting, so log a failure."""
        spec = self.function.spec
        try:
            async with asyncio.timeout(spec.pre_stop_timeout_s):
                await self._process.request("pre_stop")
        except TimeoutError:
            _log.warning("%s: pre_stop timed out after %ds.", spec.name, spec.pre_stop_timeout_s)
        except (OSError, EOFError):
            _log.warning("%s: the instance ended before pre_stop returned.", spec.name)
        except PlatformError as error:
            _log.warning("%s: %s", spec.name, error.message)

    async def _initialize(self, folder: Path) -> PlatformError | None:
        """Load the code and run the initializer. Return the error for the calls that wait."""
        spec = self.function.spec
        entries = spec.entry_files(folder)
        has_initializer = "initializer" in entries
        try:
            async with asyncio.timeout(spec.initializer_timeout_s if has_initializer else None):
                await self._process.request("start", json.dumps(entries).encode())
            return None
        except TimeoutError:
            message = f"runtime initialization timed out after {spec.initializer_timeout_s}s"
            failure = PlatformError(500, 4211, message)
        except (OSError, EOFError):
            failure = _ended(4201, "init") if has_initializer else _ended(4001, "call")
        except PlatformError as error:
            failure = error
        self.retired = True  # the next call starts afresh, and reads the files again
        return failure

    def kill(self) -> None:
        """Kill the process, and any that the handler started."""
        self._process.kill()


def _ended(code: int, stage: str) -> PlatformError:
    return PlatformError(500, code, f"Fail to run user {stage} handler. err: its instance ended.")
