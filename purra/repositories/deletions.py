"""What our stores do on `delete` beyond the protocol: marking later Runs, and scrubbing a file."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Protocol

Scrub = Callable[[], Awaitable[None]]

# A list, so that a task which outlives the block sees that it has ended.
_postponed: ContextVar[list[Scrub]] = ContextVar("postponed")


class MarksDeletions(Protocol):
    """A store whose deletion marks can be read and set, as copying a Run requires.

    `delete` marks each later Run of the session and of the lineage, and erases their copies of its
    text. `history` withholds a marked Run's `whole` transcript, and a commit that ends a marked Run
    erases it again. The mark is not in the journal, so it must be copied separately.
    """

    _keeps_marks: bool

    async def _follows_deleted(self, run_id: str) -> bool: ...
    async def _mark_follows_deleted(self, run_id: str) -> None: ...

    async def _scrub(self) -> None:
        """Remove all deleted text from the store's files, as each `delete` does last."""
        ...


@asynccontextmanager
async def postponing(scrub: Scrub) -> AsyncIterator[None]:
    """Call `scrub` once, as the block is left, in place of once for each `delete` in it."""
    token = _postponed.set(scrubs := [scrub])
    try:
        yield
    except Exception:  # but not on a cancellation, which must not be kept waiting
        await scrub()
        raise
    else:
        await scrub()
    finally:
        scrubs.clear()
        _postponed.reset(token)


def is_postponed(scrub: Scrub) -> bool:
    return scrub in _postponed.get([])
