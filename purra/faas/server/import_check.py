"""Imports a function's code in a process of its own, to find out whether it can be loaded."""

import asyncio
import json
import os
from pathlib import Path

from purra.core.values.secrets import redact
from purra.faas.errors import IMPORT_FAILED
from purra.faas.masking import is_secret_name, mask_text
from purra.faas.server.process import HandlerProcess
from purra.faas.server.replies import PlatformError
from purra.faas.server.spec import Spec

_LONGEST_S = 20  # well within the 60 s that `ar deploy` waits by default
_AT_ONCE = 4
_SHORTEST_SECRET = 8
# Code that reads its session context as it is imported must find one.
_CONTEXT = "ar-import-check"


class ImportCheck:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._processes: set[HandlerProcess] = set()
        self._closed = False

    async def run(self, spec: Spec) -> list[str]:
        """Return any warnings, or raise PlatformError with the file and line that failed.

        A file that is missing is left to the spec's warnings, since it may be put there later.
        """
        entries = spec.entry_files(self._folder)
        present = {role: entry for role, entry in entries.items() if os.path.isfile(entry[0])}
        seconds = min(spec.timeout, _LONGEST_S)
        try:
            if present:
                async with self._turns, asyncio.timeout(seconds):
                    await self._import(spec, present)
        except TimeoutError:
            return [f"the code was still being imported after {seconds} s, so it may yet fail."]
        return []

    def close(self) -> None:
        """Fail the checks that are running, and any later one."""
        self._closed = True
        for process in self._processes:
            process.kill()

    async def _import(self, spec: Spec, entries: dict[str, tuple[str, str]]) -> None:
        self._check_is_open()
        process = HandlerProcess(spec, self._folder, _CONTEXT if spec.enable_session_ctx else "")
        self._processes.add(process)
        try:
            await process.request("check", json.dumps(entries).encode())
        except (OSError, EOFError):
            self._check_is_open()
            files = " or ".join(dict.fromkeys(path for path, _ in entries.values()))
            raise _failed(f"Importing {files} ended the process, with no exception.") from None
        except PlatformError as error:
            variables = os.environ | spec.environment
            raise _failed(_without_secrets(error.message, variables)) from None
        finally:
            self._processes.remove(process)
            process.kill()

    def _check_is_open(self) -> None:
        if self._closed:
            raise PlatformError(500, 500, "the server is stopping")


def _without_secrets(text: str, variables: dict[str, str]) -> str:
    """A short value is kept, or MAX_TOKENS=12 would hide that the fault is in line 12."""
    secrets = [
        value
        for name, value in variables.items()
        if is_secret_name(name) and len(value) >= _SHORTEST_SECRET
    ]
    return mask_text(redact(text, secrets))


def _failed(message: str) -> PlatformError:
    return PlatformError(400, 4001, IMPORT_FAILED + message)
