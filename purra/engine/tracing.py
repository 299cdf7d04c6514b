"""Where a tracer hooks in. With none installed, each commit pays for one check."""

from contextvars import Context
from typing import Protocol

from purra.core.journal.public_events import Payload
from purra.core.machine.state import RunState, Tree


class Trace(Protocol):
    """Follows one driver."""

    def observe(self, tree: Tree, run: RunState, event: Payload) -> Context | None:
        """See a committed event. If it announces an activity, give the context to run that in."""

    def close(self) -> None: ...


class Tracer(Protocol):
    def submitted(self, agent: str) -> str | None:
        """A trace id to store with a new Run, by which each of its drivers finds the same trace."""

    def trace(self) -> Trace: ...


tracer: Tracer | None = None
