"""Finds an Agent or a Workflow by name, as `module:name` or `file.py:name`, and opens it."""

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
from typing import TYPE_CHECKING, Any, cast

from purra.core.values.errors import PurraError, describe
from purra.operations.lookup import location_of
from purra.repositories import RunRepository, open_repository
from purra.runner import Runner

if TYPE_CHECKING:
    from purra.workflow import Workflow


def load_runner(target: str) -> Runner[Any]:
    """Import the Agent or Workflow that `target` names, with the current folder on `sys.path`.

    Raises `agent_not_found` if there is none, and `import_failed` if its code raises.
    """
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise _not_found(f"{target!r} names no Agent. Write module:agent or file.py:agent.")
    module = _import(source)
    try:
        runner = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise _not_found(f"{source} has no {name!r}. {_runners_in(module)}") from None
    if not isinstance(runner, Runner):
        kind = type(runner).__name__
        raise _not_found(
            f"{target} is of type {kind}, not Agent or Workflow. {_runners_in(module)}"
        )
    return runner


def kind_of(runner: Runner[Any]) -> str:
    """The word "Agent" or "Workflow", for a message."""
    return runner._runtime.spec.kind


def as_workflow(runner: Runner[Any]) -> "Workflow[Any, Any] | None":
    """None for an Agent. Unlike `isinstance`, this does not import `purra.workflow`."""
    return cast("Workflow[Any, Any]", runner) if runner._runtime.spec.is_workflow else None


@asynccontextmanager
async def open_to_read(runner: Runner[Any], location: str | None) -> AsyncIterator[Runner[Any]]:
    """The runner on the store at `location`, or else its own, which is neither made nor migrated.

    A repository that the host wrote is used as it is.
    """
    repository = (
        without_creating(runner.repository)
        if location is None
        else open_repository(location, create=False)
    )
    if repository is None:
        yield runner
        return
    check_is_not_empty(repository)
    async with repository:
        yield runner.replace(repository=repository)


def check_is_not_empty(repository: RunRepository) -> None:
    """Opening an empty file would make it a store, even with `create=False`."""
    if (path := location_of(repository)) and os.path.isfile(path) and not os.path.getsize(path):
        raise PurraError("store_missing", f"There is no store at {path}: that file is empty.")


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


def _runners_in(module: ModuleType) -> str:
    names: dict[str, list[str]] = {}
    for name, value in vars(module).items():
        if isinstance(value, Runner):
            names.setdefault(kind_of(value), []).append(name)
    lists = (f"Its {kind}s: {', '.join(its)}." for kind, its in sorted(names.items()))
    return " ".join(lists) or "It defines no Agent or Workflow."


def _not_found(message: str) -> PurraError:
    return PurraError("agent_not_found", message)
