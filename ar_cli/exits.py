"""Exit codes, error messages and logging. An error is printed as one line, with no traceback."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from enum import IntEnum
from typing import TYPE_CHECKING

from ar_cli.output.console import Console

if TYPE_CHECKING:
    from purra import PurraError


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NETWORK = 3
    WAITING = 4
    # The codes that a shell reports for a program killed by SIGINT or SIGPIPE.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


_USAGE_CODES = {"agent_not_found", "ambiguous_id", "invalid_argument"}
_NETWORK_CODES = {"reply_cut", "server_timeout", "server_unreachable"}


def exit_for_status(status: str) -> Exit:
    """For a Run that has been driven as far as it can go."""
    exits = {"completed": Exit.OK, "waiting": Exit.WAITING, "running": Exit.WAITING}
    return exits.get(status, Exit.FAILED)


@contextmanager
def command(*, tracebacks: bool = False) -> Iterator[Console]:
    """Wrap the body of a command: provide its Console, and turn exceptions into exit codes.

    With `tracebacks`, an exception that is logged, such as a tool's, is printed with its own.
    """
    console = Console(sys.stdout, sys.stderr)
    # Not a root handler, so an agent that configures logging itself still gets its tracebacks.
    logging.lastResort = _ConsoleHandler(console, tracebacks=tracebacks)
    # The library's logger is silent by default, but it is the only place that says why a tool
    # raised.
    logging.getLogger("purra").addHandler(logging.lastResort)
    try:
        # A print() in a tool must not mix with the data on stdout, or overwrite the checklist.
        with redirect_stdout(console.print_target), redirect_stderr(console.print_target):
            try:
                yield console
            finally:
                console.unpin()
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except BrokenPipeError:
        sys.exit(Exit.PIPE_CLOSED)
    except Exception as error:
        sys.exit(report_error(console, error))


@contextmanager
def as_usage_error(console: Console) -> Iterator[None]:
    """Wrap the reading of an argument, where even `limit_exceeded` is a usage error."""
    from purra.core.values.errors import PurraError

    try:
        yield
    except PurraError as error:
        console.error(error.code, error.message)
        sys.exit(Exit.USAGE)


def log_requests() -> None:
    """Log each request to openYuanrong on stderr, for `ar -v`."""
    logger = logging.getLogger("purra.faas.client")
    logger.setLevel(logging.DEBUG)
    if not any(isinstance(it, _ConsoleHandler) for it in logger.handlers):  # -v may come twice
        logger.addHandler(_ConsoleHandler(Console(sys.stdout, sys.stderr), logging.DEBUG))


def report_error(console: Console, error: Exception) -> Exit:
    """Print an error, and return its exit code."""
    from purra.core.values.errors import PurraError, describe

    if not isinstance(error, PurraError):
        console.error("unexpected", describe(error))
        return Exit.FAILED
    console.error(error.code, error.message)
    return exit_code(error)


def exit_code(error: "PurraError") -> Exit:
    if error.code in _NETWORK_CODES:
        return Exit.NETWORK
    return Exit.USAGE if error.code in _USAGE_CODES else Exit.FAILED


class _ConsoleHandler(logging.Handler):
    """Prints each log record as one line on stderr, and its traceback if asked to."""

    def __init__(
        self, console: Console, level: int = logging.WARNING, *, tracebacks: bool = False
    ) -> None:
        super().__init__(level)
        self._console, self._tracebacks = console, tracebacks

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        cause = f" ({_quote(error)})" if error else ""
        self._console.note(f"{record.levelname.lower()}: {record.getMessage()}{cause}")
        if error and self._tracebacks:
            # The margin keeps a line of the exception's text from passing for a line of the log.
            for line in "".join(traceback.format_exception(error)).rstrip("\n").split("\n"):
                self._console.note(f"  | {line}")


def _quote(error: BaseException) -> str:
    try:
        return repr(error)
    except Exception:  # it would be raised in the engine, which is only logging a tool's crash
        return type(error).__name__
