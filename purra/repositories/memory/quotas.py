"""The counts and reservations of a `MemoryRepository`. The rules are in `ledger`."""

from collections.abc import Sequence

from purra.core.values.quotas import Period, QuotaChange, QuotaUsage, Settlement
from purra.process import clock
from purra.repositories import ledger
from purra.repositories.ledger import Call, Count, Hold, PeriodKey


class Quotas:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, Period], dict[PeriodKey, Count]] = {}
        self._holds: dict[str, dict[int, Hold]] = {}  # by `run_id`, and then `attempt`
        self._expiring: dict[Call, Hold] = {}

    def change(self, changes: Sequence[QuotaChange]) -> None:
        now = clock.now()
        holds = {call: hold for call in ledger.calls_in(changes) if (hold := self._hold(*call))}
        holds |= self._expired(now)
        periods = ledger.periods_in(changes, holds)
        counts = {period: count for period in periods if (count := self._count(period))}
        update = ledger.apply(changes, holds, counts, now)
        for call in update.closed:
            self._close(*call)
        for call, hold in update.opened.items():
            self._open(*call, hold)
        for period, count in update.counts.items():
            self._counts.setdefault((period.name, period.per), {})[period] = count
        for period in update.new_periods:
            self._drop_old_periods(period)

    def settle_run(self, run_id: str) -> None:
        """Settle each of the Run's open reservations at its charge."""
        if attempts := self._holds.get(run_id):
            self.change([Settlement(run_id=run_id, attempt=it, charge=None) for it in attempts])

    def usage(self, period: PeriodKey) -> QuotaUsage:
        counts = {period: count} if (count := self._count(period)) else {}
        return ledger.usages(counts, [*self._expired(clock.now()).values()], period)[0]

    def usages(self) -> list[QuotaUsage]:
        counts = {key: count for kept in self._counts.values() for key, count in kept.items()}
        return ledger.usages(counts, [*self._expired(clock.now()).values()])

    def is_reserved(self, run_id: str, attempt: int) -> bool:
        hold = self._hold(run_id, attempt)
        return hold is not None and not hold.has_expired(clock.now())

    def _count(self, period: PeriodKey) -> Count | None:
        return self._counts.get((period.name, period.per), {}).get(period)

    def _hold(self, run_id: str, attempt: int) -> Hold | None:
        return self._holds.get(run_id, {}).get(attempt)

    def _expired(self, now: float) -> dict[Call, Hold]:
        return {call: hold for call, hold in self._expiring.items() if hold.has_expired(now)}

    def _open(self, run_id: str, attempt: int, hold: Hold) -> None:
        self._holds.setdefault(run_id, {})[attempt] = hold
        if hold.expires_at is None:
            self._expiring.pop((run_id, attempt), None)
        else:
            self._expiring[run_id, attempt] = hold

    def _close(self, run_id: str, attempt: int) -> None:
        self._expiring.pop((run_id, attempt), None)
        del self._holds[run_id][attempt]
        if not self._holds[run_id]:
            del self._holds[run_id]

    def _drop_old_periods(self, new: PeriodKey) -> None:
        counts = self._counts[new.name, new.per]
        for period in sorted(it for it in counts if it <= new)[: -ledger.KEPT_PERIODS]:
            if not counts[period].open_calls:
                del counts[period]
