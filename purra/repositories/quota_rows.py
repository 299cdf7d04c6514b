"""The rows of `quotas` and `reservations`, in SQL and values that SQLite and PostgreSQL both take.

An amount goes in as text, since no integer column holds every sum.
"""

import json
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from purra.core.values.quotas import Charge, QuotaUsage
from purra.repositories import ledger
from purra.repositories.ledger import Call, Count, Hold, PeriodKey

PERIOD = "name, per, starts_at"
COUNT = "open_calls, cost, tokens, requests, reserved_cost, reserved_tokens, reserved_requests"
CALL = "run_id, attempt"
HOLD = "periods, expires_at, cost, tokens, requests"

# One statement, so that it sees an expired reservation either before its sweep or after.
USAGES = f"""
    SELECT {PERIOD}, {COUNT} FROM {{schema}}quotas {{where}}
    UNION ALL
    SELECT periods, NULL, NULL, NULL, cost, tokens, requests, NULL, NULL, NULL
    FROM {{schema}}reservations WHERE expires_at <= {{now}}
"""


def pack_count(period: PeriodKey, count: Count) -> tuple[object, ...]:
    return *period, count.open_calls, *_pack(count.used), *_pack(count.reserved)


def pack_hold(call: Call, hold: Hold) -> tuple[object, ...]:
    return *call, json.dumps(hold.periods), hold.expires_at, *_pack(hold.charge)


def unpack_counts(rows: Iterable[Sequence[Any]]) -> dict[PeriodKey, Count]:
    return {
        PeriodKey(name, per, starts_at): Count(_charge(*sums[:3]), _charge(*sums[3:]), open_calls)
        for name, per, starts_at, open_calls, *sums in rows
    }


def unpack_holds(rows: Iterable[Sequence[Any]]) -> dict[Call, Hold]:
    return {
        (run_id, attempt): Hold(_periods(periods), _charge(*amounts), expires_at)
        for run_id, attempt, periods, expires_at, *amounts in rows
    }


def unpack_usages(rows: Sequence[Sequence[Any]], asked: PeriodKey | None) -> list[QuotaUsage]:
    """Read the result of `USAGES`, in which a row with no `per` is an expired reservation."""
    counts = unpack_counts(row for row in rows if row[1] is not None)
    expired = [Hold(_periods(row[0]), _charge(*row[4:7])) for row in rows if row[1] is None]
    return ledger.usages(counts, expired, asked)


def _pack(charge: Charge) -> tuple[str, str, str]:
    return f"{charge.cost:f}", str(charge.tokens), str(charge.requests)


def _charge(cost: str | Decimal, tokens: str | Decimal, requests: str | Decimal) -> Charge:
    return Charge(Decimal(cost), int(tokens), int(requests))


def _periods(text: str) -> tuple[PeriodKey, ...]:
    return tuple(PeriodKey(*period) for period in json.loads(text))
