"""How a command ends: with an exit code and at most one line of error, never a traceback."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from enum import IntEnum

from ar_cli.output.console import Console


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NETWORK = 3
    WAITING = 4
    # What a shell reports for a program that SIGINT or SIGPIPE ended.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


_USAGE_CODES = {"agent_not_found", "ambiguous_id", "invalid_argument"}
_NETWORK_CODES = {"reply_cut", "server_timeout", "server_unreachable"}


@contextmanager
def command() -> Iterator[Console]:
    """Wrap the body of a command."""
    console = Console(sys.stdout, sys.stderr)
    # Only the fallback: an agent that sets up logging for itself gets its tracebacks.
    logging.lastResort = _Notes(console)
    # The library is silent by default, but only its log says why a tool raised.
    logging.getLogger("purra").addHandler(logging.lastResort)
    try:
        # A print() in a tool must not land among the data, nor on the checklist.
        with redirect_stdout(console.aside), redirect_stderr(console.aside):
            try:
                yield console
            finally:
                console.unpin()
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except BrokenPipeError:
        sys.exit(Exit.PIPE_CLOSED)
    except Exception as error:
        sys.exit(report(console, error))


def log_requests() -> None:
    """Show each request to the platform on stderr."""
    logger = logging.getLogger("purra.faas.client")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_Notes(Console(sys.stdout, sys.stderr), logging.DEBUG))


def report(console: Console, error: Exception) -> Exit:
    """Print an error, and give the exit code that it calls for."""
    from purra.core.values.errors import PurraError, describe

    if not isinstance(error, PurraError):
        console.error("unexpected", describe(error))
        return Exit.FAILED
    console.error(error.code, error.message)
    if error.code in _NETWORK_CODES:
        return Exit.NETWORK
    return Exit.USAGE if error.code in _USAGE_CODES else Exit.FAILED


class _Notes(logging.Handler):
    def __init__(self, console: Console, level: int = logging.WARNING) -> None:
        super().__init__(level)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        cause = f" ({error!r})" if error else ""
        self._console.note(f"{record.levelname.lower()}: {record.getMessage()}{cause}")
