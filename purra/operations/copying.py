"""Copies every Run from one repository to another, such as from SQLite to PostgreSQL.

Runs are created oldest first, so that the target lists them alike. Those of a session are then
filled in one at a time, in the order of their turns, and all others side by side.

The counts of quotas go first, so that no Run can go on in the target without them.
"""

import asyncio
import secrets
from collections import deque

from msgspec import Struct, field

from purra.core.values.errors import PurraError
from purra.core.values.quotas import Charge, Quota, QuotaChange, QuotaUsage, Reservation, Settlement
from purra.core.values.snapshot import RunInfo
from purra.engine.listings import list_all
from purra.operations.run_copy import Place, RunCopy
from purra.repositories.abilities import has_queues, has_quotas
from purra.repositories.protocol import RunRepository
from purra.repositories.quotas import SupportsQuotas

_AT_ONCE = 64
_COUNTS_AT_ONCE = 500
_NO_LIMIT = 10**18
_ERRORS_OF_ONE_RUN = frozenset(
    {"store_damaged", "run_too_new", "run_conflict", "session_busy", "session_conflict"}
    | {"capability_missing"}
)


class Copied(Struct):
    """How many Runs were copied, how many were there already, and why any others were not."""

    copied: int = 0
    present: int = 0
    failures: dict[str, PurraError] = field(default_factory=dict)


async def copy_runs(source: RunRepository, target: RunRepository) -> Copied:
    """Leaves `source` as it is. It is safe to interrupt, and to run again."""
    infos = await list_all(source)
    for info in infos:
        if info.status == "running" and (await source.head(info.run_id)).lease_left_s:
            raise PurraError(
                "run_active",
                f"Run {info.run_id} has a live owner. Stop every process that uses the store, "
                "and wait for the leases of any that died.",
            )
    if has_quotas(source) and has_quotas(target):
        await _copy_quotas(source, target)
    return await _Copier(source, target).copy(infos[::-1])


async def _copy_quotas(source: SupportsQuotas, target: SupportsQuotas) -> None:
    """Raise each of the target's counts to the source's. Adding would count a repeat twice.

    What is reserved becomes used, since those calls may have been billed, and nobody ends them.
    """
    present = {(it.name, it.per, it.starts_at): it.used for it in await target.list_quotas()}
    missing = []
    for usage in await source.list_quotas():
        used = present.get((usage.name, usage.per, usage.starts_at), Charge())
        gap = usage.used + usage.reserved - used
        charge = Charge(max(gap.cost, Charge().cost), max(gap.tokens, 0), max(gap.requests, 0))
        if charge != Charge():
            missing.append((usage, charge))
    for start in range(0, len(missing), _COUNTS_AT_ONCE):
        some = missing[start : start + _COUNTS_AT_ONCE]
        await target.change_quotas([change for it in some for change in _use(*it)])


def _use(usage: QuotaUsage, charge: Charge) -> tuple[QuotaChange, QuotaChange]:
    """Add to a period's count. Only a settlement can, so it first reserves nothing."""
    run_id, at = f"copy {secrets.token_hex(8)}", usage.starts_at.timestamp()
    quota = Quota(usage.name, per=usage.per, requests=_NO_LIMIT)
    return (
        Reservation(run_id=run_id, attempt=0, quotas=(quota,), charge=Charge(), at=at),
        Settlement(run_id=run_id, attempt=0, charge=charge),
    )


class _Lane:
    """The Runs of a session that are still to be filled in, or one Run that has no session."""

    def __init__(self, turns: list[tuple[RunInfo, Place]]) -> None:
        self.turns = deque(turns)
        self.places = {info.run_id: place for info, place in turns}
        # The Runs that are due to be created, each with its copy if that has begun.
        self.reached: dict[str, RunCopy | None] = {}
        # Why no more can be copied: they would arrive with a gap in their history.
        self.gap: PurraError | None = None


class _Copier:
    def __init__(self, source: RunRepository, target: RunRepository) -> None:
        self._source, self._target, self._report = source, target, Copied()
        self._going: dict[_Lane, asyncio.Task[None]] = {}

    async def copy(self, infos: list[RunInfo]) -> Copied:
        members: dict[str | None, list[RunInfo]] = {}
        for info in infos:
            members.setdefault(info.session, []).append(info)
        lanes: dict[str, _Lane] = {}
        try:
            for info in infos:
                if info.session is None:
                    await self._reach(_Lane([(info, "holder")]), info)
                    continue
                if info.session not in lanes:
                    turns = await _turns(self._source, info.session, members[info.session])
                    lanes[info.session] = _Lane(turns)
                await self._reach(lanes[info.session], info)
            await asyncio.gather(*self._going.values())
        finally:
            for task in self._going.values():
                task.cancel()
            await asyncio.gather(*self._going.values(), return_exceptions=True)
        return self._report

    async def _reach(self, lane: _Lane, info: RunInfo) -> None:
        is_early = lane.turns[0][0] is not info and has_queues(self._target)
        lane.reached[info.run_id] = await self._begin_early(lane, info) if is_early else None
        while lane.turns and lane.turns[0][0].run_id in lane.reached:
            await self._take_turn(lane, *lane.turns.popleft())

    async def _begin_early(self, lane: _Lane, info: RunInfo) -> RunCopy | None:
        """Create a Run before its turn, outside its session, since a newer one goes first."""
        copy = RunCopy(self._source, self._target, info, lane.places[info.run_id])
        try:
            return copy if await copy.begin(is_early=True) else None
        except PurraError as error:
            if error.code not in _ERRORS_OF_ONE_RUN:
                raise
            return None  # its turn meets the same error, and reports it

    async def _take_turn(self, lane: _Lane, info: RunInfo, place: Place) -> None:
        going, report = self._going, self._report
        if lane in going or len(going) == _AT_ONCE:
            await going.pop(lane if lane in going else next(iter(going)))
        early = lane.reached.pop(info.run_id)
        copy = early or RunCopy(self._source, self._target, info, place)
        try:
            if lane.gap:
                raise PurraError(lane.gap.code, lane.gap.message)
            if early:
                await early.take_its_turn()
            elif not await copy.begin(is_early=False):
                report.present += 1
                return
        except PurraError as error:
            if error.code not in _ERRORS_OF_ONE_RUN:
                raise
            report.failures[info.run_id] = error
            if early:
                await early.discard()
            if place != "outside" and not lane.gap:
                reason = f"Run {info.run_id}, earlier in its session, must be copied or deleted."
                lane.gap = PurraError(error.code, reason)
            return
        going[lane] = asyncio.create_task(copy.finish())
        report.copied += 1


async def _turns(
    source: RunRepository, session: str, infos: list[RunInfo]
) -> list[tuple[RunInfo, Place]]:
    """The Runs that have held the session, then its queue, and then the rest."""
    if not has_queues(source):
        return [(info, "holder") for info in infos]
    left = {info.run_id: info for info in infos}
    holders = reversed(await source.list_holders(session, limit=len(infos)))
    turns: list[tuple[RunInfo, Place]] = [(left.pop(it.run_id), "holder") for it in holders]
    turns += [(left.pop(it.run_id), "queue") for it in await source.list_queued(session)]
    return [*turns, *((info, "outside") for info in left.values())]
