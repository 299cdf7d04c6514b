"""Has functions load their code again when its Python files change, for `ar serve --reload`."""

import asyncio
import logging
import os
from contextlib import aclosing
from pathlib import Path

from watchfiles import Change, PythonFilter, awatch

from purra.faas.server.registry import Registry
from purra.faas.server.replies import PlatformError
from purra.faas.server.scheduler import InstanceScheduler
from purra.faas.server.spec import Spec

_log = logging.getLogger("purra.faas")
_is_python = PythonFilter()


class Reloader:
    """Watches each folder that code has been loaded from.

    Only Python files count, since a function writes its store and other data in that folder too.
    """

    def __init__(self, registry: Registry, scheduler: InstanceScheduler, home: Path) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._home = home
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._checks: dict[str, asyncio.Task[None]] = {}
        self._stop = asyncio.Event()

    def watch(self, spec: Spec) -> None:
        """Call it before the function's code is loaded, so that no later change is missed."""
        folder = self._folder_of(spec)
        is_watched = folder in self._watchers and not self._watchers[folder].done()
        if not (is_watched or self._stop.is_set()) and os.path.isdir(folder):
            self._watchers[folder] = asyncio.create_task(self._watch(folder))

    async def aclose(self) -> None:
        self._stop.set()
        await asyncio.gather(*self._watchers.values())
        for check in self._checks.values():
            check.cancel()
        await asyncio.gather(*self._checks.values(), return_exceptions=True)

    async def _watch(self, folder: str) -> None:
        def matters(change: Change, path: str) -> bool:
            is_removed = (change, path) == (Change.deleted, folder)
            # Relative, since the filter also ignores what is under a parent such as `.tox`.
            return is_removed or _is_python(change, os.path.relpath(path, folder))

        batches = awatch(
            folder, watch_filter=matters, stop_event=self._stop, ignore_permission_denied=True
        )
        try:
            async with aclosing(batches):
                async for changes in batches:
                    self._reload(folder, min(path for _, path in changes))
                    if (Change.deleted, folder) in changes:
                        return  # a new folder of that name needs a new watcher
        except (OSError, RuntimeError) as error:
            _log.warning("Changes in %s cannot be watched: %s", folder, error)

    def _reload(self, folder: str, changed: str) -> None:
        for function in self._registry.functions.values():
            if self._folder_of(function.spec) == folder:
                self._scheduler.retire(function)
                _log.warning("%s: reloading, since %s has changed.", function.spec.name, changed)
                self._check_again(function.spec)

    def _check_again(self, spec: Spec) -> None:
        """In a task, so that a slow import does not delay the next reload."""
        if outdated := self._checks.get(spec.name):
            outdated.cancel()
        self._checks[spec.name] = asyncio.create_task(self._report_imports(spec))

    async def _report_imports(self, spec: Spec) -> None:
        try:
            await self._scheduler.check_imports(spec)
        except PlatformError as error:
            _log.warning("%s: %s", spec.name, error.message)

    def _folder_of(self, spec: Spec) -> str:
        """With links resolved, as in the paths that a watcher reports."""
        path = str(self._home / spec.code_path)
        return path if "\0" in path else os.path.realpath(path)
