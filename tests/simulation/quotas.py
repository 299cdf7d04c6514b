"""The quotas that `setup` gives, and the periods in which calls count."""

from dataclasses import dataclass, replace
from decimal import Decimal

from purra import Quota
from purra.core.values.quotas import Reservation

PERIOD_S = {"minute": 60, "hour": 3600, "day": 86_400}


@dataclass(frozen=True)
class QuotaPlan:
    """Each tenant has a `cap` of its own, and all share the `rate`.

    Tenant b and the sub-agents name that count too, but with a lower limit.
    """

    cap: Quota | None
    rate: Quota | None

    def for_tenant(self, tenant):
        cap = self.cap and replace(self.cap, name=f"tenant {tenant}")
        return [it for it in (cap, self.rate if tenant == "a" else self._lower_rate()) if it]

    def for_sub_agent(self):
        return [self._lower_rate()] if self.rate else []

    def _lower_rate(self):
        requests = self.rate and self.rate.requests
        return replace(self.rate, requests=requests - 1) if requests else self.rate


def draw_quotas(random):
    """Only a quota that is by the minute waits, or no history would be long enough."""
    waits = random.random() < 0.4
    per = "minute" if waits else random.choice(list(PERIOD_S))
    cost = Decimal(random.choice([90, 150, 300] if waits else [15, 50, 90, 600])) / 1000
    cap = Quota("tenant", per=per, cost=cost, wait=waits)
    tokens, requests = random.choice([5000, 8000, 15_000]), random.randint(4, 10)
    limits = random.choice([{"tokens": tokens}, {"requests": requests}, None])
    limits = limits or {"tokens": tokens, "requests": requests}
    rate = Quota("provider", per="minute", wait=random.random() < 0.7, **limits)
    return QuotaPlan(*random.choice([(cap, None), (None, rate), (cap, rate), (cap, rate)]))


def covering(scenario, run):
    """The quotas of the named Run, and of those above it."""
    if not (plan := scenario.quotas):
        return []
    has_own = "/" in run and scenario.has("sub-agent hooks")
    return plan.for_tenant(scenario.job_of(run).tenant) + plan.for_sub_agent() * has_own


def count_of(quota, unix_time):
    """The name, the `per` and the start of the period in which a call at that time counts."""
    return quota.name, quota.per, unix_time // PERIOD_S[quota.per] * PERIOD_S[quota.per]


def reservations_in(changes):
    return [it for it in changes if isinstance(it, Reservation)]
