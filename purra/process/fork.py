"""What the child of a fork does with its parent's connections.

A child has copies of its parent's sockets, event loops and locks, but none of its other threads.
The sockets and each loop's epoll are shared, so closing one properly, as a finalizer does, would
end it for the parent too. The child therefore sets them aside for good, and opens its own.
"""

import ctypes
import os
from collections.abc import Callable
from threading import RLock
from typing import Protocol
from weakref import WeakValueDictionary


class Inheritable(Protocol):
    def _after_fork(self) -> None:
        """Runs in the child, before anything else does. It must not block or use a loop."""


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


# A fork waits until nobody holds this. It is for short work that a child must not inherit half
# done, such as an import: its lock would stay with a thread that the child does not have.
postponed = RLock()

_registered: WeakValueDictionary[int, Inheritable] = WeakValueDictionary()


def register(it: Inheritable) -> None:
    """Have `it._after_fork()` called in each child, for as long as `it` lives."""
    _registered[id(it)] = it


def keep(*inherited: object) -> None:
    """Keep these from ever being finalized. A global would not do, as those are cleared at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def let_go(socket: HasDescriptor) -> None:
    """Drop this process's hold on a socket, so that it ends when the parent closes it or dies.

    The descriptor stays taken, by the null device, since its owner may yet use or close it.
    Call this once: by the next fork, the number may be another file's.
    """
    if (descriptor := socket.fileno()) >= 0:
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, descriptor, inheritable=False)
        os.close(null)


def around(
    *, before: Callable[[], object], in_parent: Callable[[], object], in_child: Callable[[], object]
) -> None:
    if hasattr(os, "register_at_fork"):  # Windows cannot fork
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def _in_child() -> None:
    postponed.release()
    for it in list(_registered.values()):
        it._after_fork()


around(before=postponed.acquire, in_parent=postponed.release, in_child=_in_child)
