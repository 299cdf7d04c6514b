"""Calls the `ar` entry point in this process, isolated as if it had a process of its own."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import typer.main

import ar_cli
from ar_cli.archiver import is_archiver_call

# Typer builds every command anew on each call, which takes longer than most commands do.
_get_command_once = cache(typer.main.get_command)


def run_main(arguments: list[str], stdin: bytes, env: dict[str, str]) -> tuple[int, bytes, bytes]:
    """Return the exit code, stdout and stderr."""
    assert not is_archiver_call(arguments), "this would exec the archiver: use ar_process"
    encoding = env.get("PYTHONIOENCODING", "utf-8")
    with (
        tempfile.TemporaryFile("w+", encoding=encoding) as out,
        tempfile.TemporaryFile("w+", encoding=encoding, errors="backslashreplace") as err,
    ):
        with (
            redirect_stdout(out),
            redirect_stderr(err),
            _piped_stdin(stdin),
            patch.dict(os.environ, env),
            patch.object(sys, "argv", ["ar", *arguments]),
            patch.object(sys, "excepthook", sys.excepthook),  # typer replaces it
            patch.object(typer.main, "get_command", _get_command_once),
            _isolated_imports(),
            _isolated_logging(),
            _isolated_signals(),
            chdir(os.getcwd()),
        ):
            try:
                ar_cli.main()
                code = 0
            except SystemExit as exit:
                code = int(exit.code or 0)
        out.seek(0)
        err.seek(0)
        return code, out.buffer.read(), err.buffer.read()


@contextmanager
def _piped_stdin(data: bytes) -> Iterator[None]:
    """`ar` reads file descriptor 0, and not `sys.stdin`."""
    saved = os.dup(0)
    if len(data) <= 4096:
        read, write = os.pipe()
        os.write(write, data)
        os.close(write)
    else:  # this might not fit in a pipe's buffer
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.seek(0)
            read = os.dup(file.fileno())
    os.dup2(read, 0)
    os.close(read)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)


@contextmanager
def _isolated_imports() -> Iterator[None]:
    """Import the agent's code afresh, and forget it afterwards. Libraries stay imported."""
    path = list(sys.path)
    # An Agent in tests/ holds state, such as the place in its script, so it must not be reused.
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_test_code(name)}
    hidden["__main__"] = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")  # or typer would call us "python -m pytest"
    before = set(sys.modules)
    try:
        with patch.dict(sys.path_importer_cache):
            yield
    finally:
        added = set(sys.path) - set(path)
        new = sys.modules.keys() - before
        for name in [it for it in new if _is_test_code(it) or _is_under(sys.modules[it], added)]:
            del sys.modules[name]
        sys.modules.update(hidden)
        sys.path[:] = path


def _is_test_code(module: str) -> bool:
    return module.partition(".")[0] in ("tests", "examples")


def _is_under(module: ModuleType, folders: set[str]) -> bool:
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(Path(it).is_relative_to(folder) for it in places if it for folder in folders)


@contextmanager
def _isolated_logging() -> Iterator[None]:
    """Start without pytest's handlers, which would keep `logging.lastResort` from being used."""
    before = {logger: (logger.level, list(logger.handlers)) for logger in _loggers()}
    logging.root.handlers = []
    logging.root.setLevel(logging.WARNING)
    try:
        with patch.object(logging, "lastResort", logging.lastResort):
            yield
    finally:
        for logger in _loggers():
            # A library that was first imported just now keeps the NullHandler that it added.
            silent = [it for it in logger.handlers if isinstance(it, logging.NullHandler)]
            level, logger.handlers = before.get(logger, (logging.NOTSET, silent))
            if logger.level != level:
                logger.setLevel(level)


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(it for it in named if isinstance(it, logging.Logger))]


def _isolated_signals() -> ExitStack:
    stack = ExitStack()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGWINCH:
        if (handler := signal.getsignal(number)) is not None:  # None: installed by C code
            stack.callback(signal.signal, number, handler)
    return stack
