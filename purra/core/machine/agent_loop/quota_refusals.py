"""What follows when a quota has no room for a model call: a stop, a sleep, or another try."""

from collections.abc import Sequence
from datetime import UTC, datetime

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import quotas
from purra.core.machine.agent_loop import retries
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.state import Tree
from purra.core.values import money
from purra.core.values.quotas import (
    QUOTA_SPENT,
    Charge,
    Quota,
    QuotaUsage,
    describe,
    passed_limit,
    period_at,
)

# A call may find that there is room again as soon as it has been refused. It tries this often.
_MOST_RACES = 5
# Open calls give back most of what they have reserved, and soon. These are the sleeps for that.
_FIRST_SLEEP_S, _LONGEST_SLEEP_S = 0.25, 30.0
# The Runs that wait for a new period wake over this long.
_SPREAD_S = 1.0


def stop_if_too_large(covering: Sequence[Quota], bound: Charge) -> list[Payload]:
    """A call that would not fit even in a new period fails, whether or not its quota waits."""
    for quota in covering:
        if name := passed_limit(quota, bound):
            needed = money.as_text(getattr(bound, name))
            detail = (
                f"The call needs room for {name}={needed}, which is more than "
                f"all of {describe(quota, name)}. Raise that, send less, or lower "
                "max_generation_tokens or Limits.reserved_tokens."
            )
            return [_stop(detail)]
    return []


def explain(
    attempt: int, bound: Charge, counts: Sequence[tuple[Quota, QuotaUsage]]
) -> private.QuotaRefused:
    """The event for a call that was not reserved, given each quota's count just afterwards.

    Of several that lack room, it names the one that decides. A spent quota that does not wait ends
    the Run. Otherwise one that waits comes first, since the others may have room after the sleep.
    """
    refusals = [
        private.QuotaRefused(
            attempt, quota, spent or held, bool(spent), usage.resets_at.timestamp()
        )
        for quota, usage in counts
        if (held := passed_limit(quota, usage.used + usage.reserved + bound))
        for spent in [passed_limit(quota, usage.used + bound)]
    ]
    return max(refusals, key=_weight, default=private.QuotaRefused(attempt))


def _weight(refusal: private.QuotaRefused) -> tuple[bool, bool, bool, float]:
    waits = refusal.quota is not None and refusal.quota.wait
    return refusal.is_spent and not waits, waits, refusal.is_spent, refusal.resets_at


def after_refusal(tree: Tree, run: AgentRunState, refusal: private.QuotaRefused) -> list[Payload]:
    """The events that stop the Run or put it to sleep. With none, the call is announced again."""
    times = run.program.times_refused
    if (quota := refusal.quota) is None:
        covering = quotas.covering(tree, run)
        if times < _MOST_RACES or not covering:
            return []
        quota = max(covering, key=lambda it: it.wait)
    resets_at = refusal.resets_at or period_at(quota.per, tree.now)[1]
    if not quota.wait:
        return [_stop(f"It is {describe(quota, refusal.limit)}. {_explanation(refusal)}")]
    jitter = retries.jitter(tree, run)
    due_at = resets_at + _SPREAD_S * jitter
    if not refusal.is_spent:
        sleep_s = min(_FIRST_SLEEP_S * 2 ** min(times - 1, 30), _LONGEST_SLEEP_S)
        due_at = min(due_at, tree.now + sleep_s * (1 - jitter / 2))
    return [public.RunSleeping(datetime.fromtimestamp(due_at, UTC), QUOTA_SPENT)]


def _stop(detail: str) -> private.RunStopping:
    """A quota may be shared between tenants, so its name and its limits are for the host alone."""
    return private.RunStopping(QUOTA_SPENT, "A quota has no room for a model call.", detail=detail)


def _explanation(refusal: private.QuotaRefused) -> str:
    if refusal.is_spent:
        resets_at = datetime.fromtimestamp(refusal.resets_at, UTC)
        return f"It starts again at {resets_at:%Y-%m-%d %H:%M} UTC."
    if refusal.quota:
        return "Calls in flight have reserved the rest of it for now. To wait, pass wait=True."
    return (
        "It had room each time that it was read. If the repository wraps another, check that it "
        "passes Commit.quota_changes on."
    )
