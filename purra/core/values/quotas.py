"""Quotas: limits that all the Runs on a store share, for each minute, hour, day or month."""

from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, get_args

from msgspec import Struct

from purra.core.values import money
from purra.core.values.checks import check_choice, check_count, check_name, check_type
from purra.core.values.errors import invalid
from purra.core.values.money import Amount

Period = Literal["minute", "hour", "day", "month"]

# The code of a Run that a quota has stopped, and the reason of one that it has put to sleep.
QUOTA_SPENT = "shared_quota_spent"

_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}
_LARGEST_COUNT = 10**18
QuotaLimit = Literal["cost", "tokens", "requests"]
_LIMITS: tuple[QuotaLimit, ...] = get_args(QuotaLimit)


class Charge(Struct, frozen=True):
    """An amount of usage under a `Quota`: money, input plus output tokens, and model calls."""

    cost: Decimal = Decimal(0)
    tokens: int = 0
    requests: int = 0

    def __add__(self, other: "Charge") -> "Charge":
        cost = money.add(self.cost, other.cost)
        return Charge(cost, self.tokens + other.tokens, self.requests + other.requests)

    def __sub__(self, other: "Charge") -> "Charge":
        return self + Charge(other.cost.copy_negate(), -other.tokens, -other.requests)


@dataclass(frozen=True, slots=True)
class Quota:
    """A rate limit or spending limit that many Runs share, across processes.

    Give it to a Run through `Setup(quotas=...)`. Runs on one store share a count if their quotas
    have the same `name` and `per`. The count resets at the start of each period, in UTC. `tokens`
    is input plus output, `requests` is model calls, and at least one limit must be set.

    If there is no room for a model call, the Run fails with `shared_quota_spent`. With `wait=True`
    it sleeps until there is room. See `docs/money.md`.
    """

    name: str
    _: KW_ONLY
    per: Period
    cost: Decimal | None = None
    tokens: int | None = None
    requests: int | None = None
    wait: bool = False

    if TYPE_CHECKING:

        def __init__(
            self,
            name: str,
            *,
            per: Period,
            cost: Amount | None = None,
            tokens: int | None = None,
            requests: int | None = None,
            wait: bool = False,
        ) -> None: ...

    def __post_init__(self) -> None:
        check_name("A Quota's name", self.name)
        check_choice("Quota.per", self.per, get_args(Period))
        check_type("Quota.wait", self.wait, bool, "True or False")
        if self.cost is not None:
            object.__setattr__(self, "cost", money.check_amount("Quota.cost", self.cost))
        for name in "tokens", "requests":
            if (count := getattr(self, name)) is not None:
                check_count(f"Quota.{name}", count)
                if count > _LARGEST_COUNT:
                    raise invalid(f"Quota.{name} must be at most 10^18. For no limit, pass None.")
        if self.cost is None and self.tokens is None and self.requests is None:
            raise invalid(f"The Quota {self.name!r} has no limit. Give cost, tokens or requests.")


class QuotaUsage(Struct, frozen=True, kw_only=True):
    """The usage of a `Quota` in one period, as `repository.quota_usage` returns it.

    `used` is what finished model calls have used. `reserved` is set aside for calls in progress.
    """

    name: str
    per: Period
    starts_at: datetime
    resets_at: datetime
    used: Charge = Charge()
    reserved: Charge = Charge()


class Reservation(Struct, frozen=True, kw_only=True):
    """A request to set `charge` aside in each of the `quotas`, for one model call.

    `run_id` and `attempt` identify the call, and the Unix time `at` selects the periods. If it is
    still open at the Unix time `expires_at`, the whole `charge` counts as used.
    """

    run_id: str
    attempt: int
    quotas: tuple[Quota, ...]
    charge: Charge
    at: float
    expires_at: float | None = None


class Settlement(Struct, frozen=True, kw_only=True):
    """Ends a `Reservation`, and records what the call used. A `charge` of None means all of it."""

    run_id: str
    attempt: int
    charge: Charge | None


QuotaChange = Reservation | Settlement


def passed_limit(quota: Quota, total: Charge) -> QuotaLimit | None:
    """The name of the first of its limits that this total is above, if it is above any."""
    for name in _LIMITS:
        if (limit := getattr(quota, name)) is not None and getattr(total, name) > limit:
            return name
    return None


def describe(quota: Quota, limit: str | None) -> str:
    """The quota in words, with the amount of that one of its limits."""
    amount = f"{limit}={money.as_text(getattr(quota, limit))} " if limit else ""
    return f"the quota {quota.name!r} ({amount}per {quota.per})"


def period_at(per: Period, unix_time: float) -> tuple[int, int]:
    """The Unix times at which the period that holds this moment starts and ends."""
    if seconds := _SECONDS.get(per):
        start = int(unix_time // seconds) * seconds
        return start, start + seconds
    day = datetime.fromtimestamp(period_at("day", unix_time)[0], UTC)
    first = day.replace(day=1)
    return int(first.timestamp()), int((first + timedelta(days=31)).replace(day=1).timestamp())
