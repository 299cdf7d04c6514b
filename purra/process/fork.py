"""Fork safety: keeping a child process away from its parent's connections.

A child has copies of its parent's sockets, event loops and locks, but none of its other threads.
The sockets and each loop's epoll are shared, so closing one properly, as a finalizer does, would
end it for the parent too. The child therefore leaks them on purpose, and opens its own.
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


# Hold this lock to postpone any fork. Use it for short work that a child must not inherit half
# done. An import, for example, would leave its lock held by a thread that the child does not have.
postponed = RLock()

_registered: WeakValueDictionary[int, Inheritable] = WeakValueDictionary()


def register(it: Inheritable) -> None:
    """Have `it._after_fork()` called in each child, for as long as `it` lives."""
    _registered[id(it)] = it


def keep(*inherited: object) -> None:
    """Leak these, so that they are never finalized. A global would be cleared at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def let_go(socket: HasDescriptor) -> None:
    """Drop a child's copy of a socket, so that it closes when the parent closes it or dies.

    The descriptor is pointed at the null device, since its owner may still use or close it.
    Call this only once: by the next fork, the number may belong to another file.
    """
    if (descriptor := socket.fileno()) >= 0:
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, descriptor, inheritable=False)
        os.close(null)


def register_hooks(
    *, before: Callable[[], object], in_parent: Callable[[], object], in_child: Callable[[], object]
) -> None:
    """Register functions to run around each fork, on platforms that have one."""
    if hasattr(os, "register_at_fork"):  # Windows cannot fork
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def _in_child() -> None:
    postponed.release()
    for it in list(_registered.values()):
        it._after_fork()


register_hooks(before=postponed.acquire, in_parent=postponed.release, in_child=_in_child)
