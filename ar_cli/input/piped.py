"""Reads all of stdin, or of a file, in place of an argument."""

import os

from ar_cli.output.console import Console
from purra.core.values.errors import invalid

_STDIN = 0


def read_stdin(console: Console, most: int) -> bytes:
    """Up to one byte more than `most`, so that the caller can tell that there was too much."""
    if os.isatty(_STDIN):
        console.note("Reading from the terminal. Ctrl-D on an empty line ends the input.")
    return _read(_STDIN, "stdin", most)


def read_file(path: str, most: int) -> bytes:
    """As `read_stdin`."""
    return _read(os.path.expanduser(path), f"the file {path!r:.300}", most)


def _read(source: int | str, name: str, most: int) -> bytes:
    try:
        with open(source, "rb", closefd=source != _STDIN) as stream:
            return stream.read(most + 1)
    except OSError as error:
        raise invalid(f"Cannot read {name}: {error.strerror}.") from None
