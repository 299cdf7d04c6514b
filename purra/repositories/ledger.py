"""The rules of quotas, which our three stores share. A store only loads and saves.

To make some changes, a store holds off other writers while it:

1. loads the open reservations of `calls_in(changes)`, and up to `SWEPT_AT_ONCE` expired ones;
2. loads the counts of `periods_in(changes, holds)`;
3. saves what `apply` returns, and drops the old periods before each new one.

A count has the sum of its open reservations, so a change costs the same however many there are.
Expiry only moves a charge from reserved to used, so no decision depends on when it is swept.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import Struct

from purra.core.values.checks import check_type
from purra.core.values.errors import invalid
from purra.core.values.quotas import (
    Charge,
    Period,
    Quota,
    QuotaChange,
    QuotaUsage,
    Reservation,
    passed_limit,
    period_at,
)
from purra.process import clock

# A new period is kept with the latest before it, this many in all, and any with a call still open.
KEPT_PERIODS = 100
SWEPT_AT_ONCE = 100

# A `run_id` and an `attempt`.
Call = tuple[str, int]


class PeriodKey(NamedTuple):
    name: str
    per: Period
    starts_at: int


class Hold(Struct, frozen=True):
    """An open reservation."""

    periods: tuple[PeriodKey, ...]
    charge: Charge
    expires_at: float | None = None

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class Count(Struct, frozen=True):
    """One period of a quota. `open_calls` is apart from `reserved`, as a call may reserve zero."""

    used: Charge = Charge()
    reserved: Charge = Charge()
    open_calls: int = 0

    def with_reserved(self, charge: Charge) -> "Count":
        return Count(self.used, self.reserved + charge, self.open_calls + 1)

    def with_settled(self, reserved: Charge, used: Charge) -> "Count":
        return Count(self.used + used, self.reserved - reserved, self.open_calls - 1)


class Update(Struct, frozen=True):
    """What a store must save. `opened` may replace a reservation, and `counts` a count."""

    opened: dict[Call, Hold]
    closed: list[Call]
    counts: dict[PeriodKey, Count]
    new_periods: list[PeriodKey]


def calls_in(changes: Iterable[QuotaChange]) -> set[Call]:
    return {(change.run_id, change.attempt) for change in changes}


def periods_in(changes: Iterable[QuotaChange], holds: Mapping[Call, Hold]) -> set[PeriodKey]:
    periods = {period for hold in holds.values() for period in hold.periods}
    for change in changes:
        if isinstance(change, Reservation):
            periods.update(_period(quota, change.at) for quota in change.quotas)
    return periods


def apply(
    changes: Iterable[QuotaChange],
    holds: Mapping[Call, Hold],
    counts: Mapping[PeriodKey, Count],
    now: float,
) -> Update:
    """Settle the reservations that have expired, and then make the changes in order."""
    ledger = _Ledger(dict(holds), dict(counts))
    for call in holds:
        ledger.settle_if_expired(call, now)
    for change in changes:
        call = change.run_id, change.attempt
        if isinstance(change, Reservation):
            ledger.reserve(call, change)
            ledger.settle_if_expired(call, now)
        else:
            ledger.settle(call, change.charge)
    return Update(
        opened={call: hold for call, hold in ledger.holds.items() if hold != holds.get(call)},
        closed=[call for call in holds if call not in ledger.holds],
        counts={key: count for key, count in ledger.counts.items() if count != counts.get(key)},
        new_periods=[key for key in ledger.counts if key not in counts],
    )


class _Ledger(Struct):
    holds: dict[Call, Hold]
    counts: dict[PeriodKey, Count]

    def reserve(self, call: Call, reservation: Reservation) -> None:
        if call in self.holds:
            return
        # Rounded as a sum is, so that settling takes away exactly what is added here.
        charge = Charge() + reservation.charge
        counts = {}
        for quota in reservation.quotas:
            period = _period(quota, reservation.at)
            count = counts[period] = self.counts.get(period, Count()).with_reserved(charge)
            if passed_limit(quota, count.used + count.reserved):
                return
        self.counts.update(counts)
        self.holds[call] = Hold(tuple(counts), charge, reservation.expires_at)

    def settle(self, call: Call, charge: Charge | None) -> None:
        if hold := self.holds.pop(call, None):
            _settle(self.counts, hold, hold.charge if charge is None else charge)

    def settle_if_expired(self, call: Call, now: float) -> None:
        if call in self.holds and self.holds[call].has_expired(now):
            self.settle(call, None)


def _settle(counts: dict[PeriodKey, Count], hold: Hold, used: Charge) -> None:
    for period in hold.periods:
        if period in counts:  # a read loads only the counts that it was asked for
            counts[period] = counts[period].with_settled(hold.charge, used)


def _period(quota: Quota, unix_time: float) -> PeriodKey:
    return PeriodKey(quota.name, quota.per, period_at(quota.per, unix_time)[0])


def asked_period(quota: Quota, at: datetime | None) -> PeriodKey:
    """Check the arguments of `quota_usage`, and return the period that they name."""
    check_type("quota", quota, Quota, "a Quota")
    if at is None:
        return _period(quota, clock.now())
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise invalid(f"at must be a datetime with a time zone, not {at!r:.80}.")
    if not datetime.min.year < at.year < datetime.max.year:  # or no `datetime` may hold its period
        raise invalid(f"at must be in the years 2 to 9998, not {at.year}.")
    return _period(quota, at.timestamp())


def usages(
    counts: Mapping[PeriodKey, Count], expired: Sequence[Hold], asked: PeriodKey | None = None
) -> list[QuotaUsage]:
    """The counts in order, as they will be once swept. A period that was `asked` for is listed."""
    swept = dict(counts)
    for hold in expired:
        _settle(swept, hold, hold.charge)
    if asked:
        swept.setdefault(asked, Count())
    return [_usage(period, swept[period]) for period in sorted(swept)]


def _usage(period: PeriodKey, count: Count) -> QuotaUsage:
    start, end = period_at(period.per, period.starts_at)
    return QuotaUsage(
        name=period.name,
        per=period.per,
        starts_at=datetime.fromtimestamp(start, UTC),
        resets_at=datetime.fromtimestamp(end, UTC),
        used=count.used,
        reserved=count.reserved,
    )
