"""Ends the pending items whose time has come, in Runs that are waiting and so have no driver."""

import asyncio
import logging
import math
import time

from purra.core.journal.errors import UNREADABLE
from purra.core.values.errors import PurraError
from purra.engine import commanding
from purra.process import clock
from purra.repositories.abilities import has_timers
from purra.repositories.protocol import RunRepository

_log = logging.getLogger("purra")

_AT_ONCE = 32
# A busy worker wakes for each of its Runs, and need not look this often.
_LEAST_PAUSE_S = 0.2
# How long a Run that cannot be read is skipped, so that it does not hide those behind it.
_SKIP_S = 300.0


class Expiries:
    """Looks for one agent's due Runs. It needs no lease, so any number of processes may."""

    def __init__(self, repository: RunRepository, agent: str) -> None:
        self._repository, self._agent = repository, agent
        self._next_at = -math.inf
        self._skipped_until: dict[str, float] = {}

    async def end_due(self) -> bool:
        """Let a page of due Runs move. Returns whether to call again at once."""
        repository, now = self._repository, time.monotonic()
        if not has_timers(repository) or now < self._next_at:
            return False
        skipped = self._skipped_until = {k: at for k, at in self._skipped_until.items() if at > now}
        due = await repository.list_due(
            self._agent, until=clock.now(), limit=_AT_ONCE, skip=list(skipped)
        )
        moved = await asyncio.gather(*map(self._end, due), return_exceptions=True)
        for outcome in moved:
            if isinstance(outcome, BaseException):
                raise outcome
        has_more = len(due) == _AT_ONCE and any(moved)
        self._next_at = now if has_more else now + _LEAST_PAUSE_S
        return has_more

    async def _end(self, run_id: str) -> bool:
        try:
            tree = await commanding.end_expired(self._repository, run_id)
        except PurraError as error:
            if error.code in UNREADABLE:
                _log.warning("Passed over Run %s with %s: %s", run_id, error.code, error)
                self._skipped_until[run_id] = time.monotonic() + _SKIP_S
            elif error.code != "unknown_run":
                raise
            return True
        return tree.status != "waiting"
