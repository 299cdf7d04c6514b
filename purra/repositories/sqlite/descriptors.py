"""Descriptors of our own on a store's file, which are closed only when that is safe.

Closing any descriptor drops every POSIX lock that the process has on that file, SQLite's too. So
one is kept for reuse until the file's WAL is gone, which means that no connection has it open.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from purra.process import fork
from purra.repositories.sqlite.connection import fork_lock, is_in_use

# Each that is not lent out, with its file's path.
_idle: dict[int, str] = {}


@contextmanager
def borrow(path: str) -> Iterator[int]:
    with fork_lock:
        status = os.stat(path)
        same_file = (it for it in _idle if os.path.samestat(os.fstat(it), status))
        if (descriptor := next(same_file, None)) is None:
            descriptor = os.open(path, os.O_RDWR | getattr(os, "O_BINARY", 0))
        _idle.pop(descriptor, None)
    try:
        yield descriptor
    finally:
        _idle[descriptor] = path


def close_unneeded() -> None:
    with fork_lock:  # so that no connection is opened meanwhile
        for descriptor, path in list(_idle.items()):
            status = os.fstat(descriptor)
            may_be_locked = is_in_use(status) or os.path.exists(f"{path}-wal")
            if not status.st_nlink or not may_be_locked:
                del _idle[descriptor]
                os.close(descriptor)


def _in_child() -> None:
    """A child has no locks yet, and must not share its parent's position in a file."""
    while _idle:
        os.close(_idle.popitem()[0])


fork.register_hooks(before=lambda: None, in_parent=lambda: None, in_child=_in_child)
