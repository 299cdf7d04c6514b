"""The repository of one `invoke` or `stream`: its own memory, with the Agent's quotas."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from purra.core.values.errors import PurraError
from purra.core.values.quotas import Quota, QuotaChange, QuotaUsage, Reservation, Settlement
from purra.repositories.abilities import has_quotas
from purra.repositories.memory import MemoryRepository
from purra.repositories.protocol import Commit, RunRepository

# If this process dies, no other can settle its reservations, so the store does after this long.
_EXPIRES_AFTER_S = 3600.0


class UnstoredRepository(MemoryRepository):
    """Passes each commit's changes to quotas on to the `shared` repository, in order."""

    def __init__(self, shared: RunRepository, timeout_s: float) -> None:
        super().__init__()
        self._shared, self._timeout_s = shared if has_quotas(shared) else None, timeout_s
        self._unsent: list[QuotaChange] = []
        self._open: dict[int, Reservation] = {}
        self._sending = asyncio.Lock()
        self.supports_quotas = self._shared is not None

    async def append(self, commit: Commit) -> bool:
        if not (changes := commit.quota_changes):
            return await super().append(commit)
        if is_made := await super().append(replace(commit, quota_changes=())):
            await self._pass_on(changes)
        return is_made

    async def is_reserved(self, run_id: str, attempt: int) -> bool:
        assert self._shared is not None
        async with asyncio.timeout(self._timeout_s):
            await self._send()
            return await self._shared.is_reserved(run_id, attempt)

    async def quota_usage(self, quota: Quota, *, at: datetime | None = None) -> QuotaUsage:
        assert self._shared is not None
        async with asyncio.timeout(self._timeout_s):
            return await self._shared.quota_usage(quota, at=at)

    async def settle_open_calls(self) -> None:
        """Charge each call that its caller has left its upper bound, as if it had died."""
        if self._open or self._unsent:
            calls = self._open.values()
            await self._pass_on(
                [Settlement(run_id=it.run_id, attempt=it.attempt, charge=None) for it in calls]
            )

    async def _pass_on(self, changes: Sequence[QuotaChange]) -> None:
        """After a fault they are kept, and sent again before any call may be."""
        for change in changes:
            if isinstance(change, Reservation):
                self._open[change.attempt] = change
                self._unsent.append(replace(change, expires_at=change.at + _EXPIRES_AFTER_S))
            elif self._open.pop(change.attempt, None):
                self._unsent.append(change)
        with suppress(PurraError, OSError):
            async with asyncio.timeout(self._timeout_s):
                await self._send()

    async def _send(self) -> None:
        """A call's two changes never go together: if that were repeated, it would count twice."""
        async with self._sending:
            while self._shared and self._unsent:
                changes: dict[int, QuotaChange] = {}
                for change in self._unsent:
                    if changes.setdefault(change.attempt, change) is not change:
                        break
                await self._shared.change_quotas(list(changes.values()))
                del self._unsent[: len(changes)]
