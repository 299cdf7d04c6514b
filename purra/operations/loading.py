"""Finding an Agent by name: `module:agent` or `file.py:agent`, and opening it to read."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from purra.agent import Agent
from purra.core.values.errors import PurraError, describe
from purra.operations.lookup import location_of
from purra.repositories import RunRepository, open_repository


def load_agent(target: str) -> Agent[Any]:
    """Import the Agent that `target` names, with the current folder on `sys.path`.

    Raises `agent_not_found` if there is none, and `import_failed` if its code raises.
    """
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise _not_found(f"{target!r} names no Agent. Write module:agent or file.py:agent.")
    module = _import(source)
    try:
        agent = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise _not_found(f"{source} has no {name!r}. {_agents_in(module)}") from None
    if not isinstance(agent, Agent):
        kind = type(agent).__name__
        raise _not_found(f"{target} is of type {kind}, not Agent. {_agents_in(module)}")
    return agent


@asynccontextmanager
async def open_to_read(agent: Agent[Any], location: str | None) -> AsyncIterator[Agent[Any]]:
    """The Agent on the store at `location`, or else its own, which is neither made nor migrated.

    A repository that the host wrote is used as it is.
    """
    repository = (
        without_creating(agent.repository)
        if location is None
        else open_repository(location, create=False)
    )
    if repository is None:
        yield agent
        return
    # Opening an empty file would make it a store, even with `create=False`.
    if (path := location_of(repository)) and os.path.isfile(path) and not os.path.getsize(path):
        raise PurraError("store_missing", f"There is no store at {path}: that file is empty.")
    async with repository:
        yield agent.replace(repository=repository)


def without_creating(repository: RunRepository) -> RunRepository | None:
    """A new repository on the same SQLite or PostgreSQL store, with `create=False`."""
    reopen = getattr(repository, "_without_creating", None)
    return reopen() if reopen else None


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not os.path.isfile(source):
        raise _not_found(f"There is no file {source} (looked from {Path.cwd()}).")
    if not is_file and ("/" in source or not all(source.split("."))):
        raise _not_found(f"{source!r} is neither a module's name nor the path of a .py file.")
    _search_first(Path.cwd())
    try:
        return _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        # A missing dependency of the module raises the same type, under another name.
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise _not_found(f"There is no module {source} (looked from {Path.cwd()}).") from None
        message = f"Importing {source} failed{_place(error)}: {_cause(error)}"
        raise PurraError("import_failed", message) from error


def _import_file(path: Path) -> ModuleType:
    root, package = path.parent, list[str]()
    while root.name.isidentifier() and (root / "__init__.py").is_file():
        root, package = root.parent, [root.name, *package]
    _search_first(root)
    name = ".".join([*package, path.stem.replace(".", "_")])
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"  # a file called queue.py must not displace the module of that name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    # Registered before it runs, as dataclasses and type hints look their module up by name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _place(error: BaseException) -> str:
    """The last line that was running at the top level of a module: the one to go and look at."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    return f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""


def _cause(error: BaseException) -> str:
    return f"{error.message} [{error.code}]" if isinstance(error, PurraError) else describe(error)


def _agents_in(module: ModuleType) -> str:
    names = [name for name, value in vars(module).items() if isinstance(value, Agent)]
    return f"Its Agents: {', '.join(names)}." if names else "It defines no Agent."


def _not_found(message: str) -> PurraError:
    return PurraError("agent_not_found", message)
